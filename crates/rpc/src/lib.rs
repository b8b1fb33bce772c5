//! JSON-RPC 2.0 over Unix stream sockets: a tokio server and a blocking client.
//!
//! A [`Handler`] turns a method name and its [`Params`] into a value or an [`Error`]. [`serve`]
//! does the rest of the protocol on a listener that the caller has bound: ids, notifications,
//! batches and the standard error codes. A [`Client`] makes one call at a time.
//!
//! ```
//! use rpc::{Client, Error, Handler, Limits, Params};
//! use serde_json::Value;
//! use std::os::unix::net::UnixListener;
//!
//! struct Adder;
//!
//! impl Handler for Adder {
//!     async fn call(&self, method: &str, params: Params) -> Result<Value, Error> {
//!         match method {
//!             "add" => params.parse().map(|[a, b]: [u8; 2]| a.saturating_add(b).into()),
//!             _ => Err(Error::method_not_found(method)),
//!         }
//!     }
//! }
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let dir = tempfile::tempdir()?;
//! let path = dir.path().join("adder.sock");
//! let listener = UnixListener::bind(&path)?;
//! let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
//! let server = rpc::serve(listener, Adder, Limits::default(), std::future::pending::<()>());
//! std::thread::spawn(move || runtime.block_on(server));
//!
//! let sum: u8 = Client::connect(&path)?.call("add", [2, 3])?;
//! assert_eq!(sum, 5);
//! # Ok(()) }
//! ```
//!
//! # Framing
//!
//! A request ends where its JSON value ends, so it may span lines and needs no terminator. Each
//! byte is scanned once however the request is cut up. A reply is one line, ending in a newline.
//! One connection's requests are answered in order; connections are served concurrently.
//!
//! # Descriptors
//!
//! A request may come with one file descriptor, as `SCM_RIGHTS` on a `sendmsg` that has no bytes of
//! another request. The handler finds it in [`Params::descriptor`], and it is closed after the call.
//! The calls of a batch share it.
//!
//! # Peers that misbehave
//!
//! [`Limits`] bounds what a peer can cost. A peer that passes a limit, or sends bytes in which no
//! request boundary can be found, gets an error with a null id and is disconnected. An idle
//! connection sets no timer and may stay open until its place is needed for a new one.
//!
//! The server keeps a few descriptors in reserve, so it answers when the process has no more.

#![forbid(unsafe_code)]

mod accept;
mod client;
mod connection;
mod error;
mod frame;
mod limits;
mod message;
mod server;
mod socket;

pub use client::{CallError, Client};
pub use error::Error;
pub use limits::Limits;
pub use message::Params;
pub use server::{Handler, serve};
