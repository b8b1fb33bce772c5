//! The Network Block Device protocol, from both ends.
//!
//! - [`Nbd`] is a [`bdev::Bdev`] on any server's export. Its channels pipeline their requests over
//!   one connection, on their own threads. It reconnects by itself, and first writes again what the
//!   server had not flushed. It can be [handed over](Nbd::hand_over) to another process.
//! - A [`Server`] serves [`Exports`] on the polling cores of `queue-runtime`, with block status and
//!   the blocks that have changed since a snapshot.
//!
//! Both can use TLS 1.3. Neither needs a C compiler.
//!
//! ```
//! use std::os::unix::net::UnixListener;
//! use std::sync::Arc;
//! use bdev::{BlockSize, Ram};
//! use conformance::User;
//! use nbd::{Export, Nbd, Server};
//!
//! let dir = tempfile::tempdir()?;
//! let path = dir.path().join("nbd.sock");
//! let ram = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
//! let _server = Server::options().serve_unix(UnixListener::bind(&path)?, Export::new(ram.clone()))?;
//!
//! let disk = Nbd::options().open(&format!("nbd+unix:///?socket={}", path.display()).parse()?)?;
//! User::new(&disk, true).write(0, &[7; 512])?;
//! assert_eq!(User::new(&*ram, true).read(0, 512)?, [7; 512]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod buffer;
mod client;
mod error;
mod server;
mod stream;
mod tls;
mod uri;
mod wire;
mod words;

pub use client::{Nbd, Options, Past, Status};
pub use error::Error;
pub use server::{Changes, Export, Exports, Server, ServerOptions, ServerStatus, WriteCount};
pub use tls::{ClientTls, ServerTls, Trust};
pub use uri::Uri;
