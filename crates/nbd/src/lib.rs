//! The Network Block Device protocol.

#![forbid(unsafe_code)]
#![allow(dead_code)]

mod buffer;
mod client;
mod error;
mod stream;
mod tls;
mod uri;
mod wire;

pub use client::{Nbd, Options, Status};
pub use error::Error;
pub use tls::{ClientTls, ServerTls};
pub use uri::Uri;
