//! A blocking client, for command lines and tests.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::message::{Outcome, VERSION};

const MAX_REPLY_BYTES: u64 = 256 << 20;

/// Why [`Client::call`] has no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The server answered with an error.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The connection failed. The call may or may not have been carried out.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// No reply came within the timeout. The call may yet be carried out.
    #[error("no reply came in time")]
    TimedOut,
    /// The server hung up. The call may or may not have been carried out.
    #[error("the connection closed before the reply")]
    Closed,
    /// The parameters or the reply have the wrong shape.
    #[error("malformed message: {0}")]
    Malformed(#[from] serde_json::Error),
    /// The reply answers another call, such as an earlier one that timed out.
    #[error("the reply is to another call")]
    WrongId,
}

/// A connection to a server whose replies end in a newline.
#[derive(Debug)]
pub struct Client {
    stream: BufReader<UnixStream>,
    last_id: u64,
}

#[derive(Serialize)]
struct Call<'a> {
    jsonrpc: &'static str,
    id: u64,
    method: &'a str,
    #[serde(skip_serializing_if = "Value::is_null")]
    params: Value,
}

#[derive(Deserialize)]
struct Reply {
    id: Option<u64>,
    #[serde(flatten)]
    outcome: Outcome,
}

impl Client {
    /// Connects to the server that listens at `path`.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self { stream: BufReader::new(UnixStream::connect(path)?), last_id: 0 })
    }

    /// Bounds each wait for the server. There is no bound at first.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.stream.get_ref().set_read_timeout(timeout)?;
        self.stream.get_ref().set_write_timeout(timeout)
    }

    /// Calls `method` and waits for its result. `()` stands for no parameters.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: impl Serialize,
    ) -> Result<T, CallError> {
        self.call_with(method, params, None)
    }

    /// Like [`call`](Self::call), and passes `descriptor` to the server with the request.
    pub fn call_with<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<T, CallError> {
        self.last_id += 1;
        let params = serde_json::to_value(params)?;
        let call = Call { jsonrpc: VERSION, id: self.last_id, method, params };
        match self.send(&serde_json::to_vec(&call)?, descriptor.as_slice()) {
            // A server that hangs up on a request leaves its reason to be read.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(classify(error)),
            _ => {}
        }

        let mut line = Vec::new();
        self.stream
            .by_ref()
            .take(MAX_REPLY_BYTES)
            .read_until(b'\n', &mut line)
            .map_err(classify)?;
        if line.is_empty() {
            return Err(CallError::Closed);
        }
        match serde_json::from_slice(&line)? {
            Reply { id: Some(id), .. } if id != self.last_id => Err(CallError::WrongId),
            Reply { outcome: Outcome::Error(error), .. } => Err(error.into()),
            Reply { outcome: Outcome::Result(value), .. } => Ok(serde_json::from_value(value)?),
        }
    }

    fn send(&mut self, mut bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let stream = self.stream.get_mut();
        if !descriptors.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            let send =
                || sendmsg(&*stream, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
            bytes = &bytes[retry_on_intr(send)?..];
        }
        stream.write_all(bytes)
    }
}

fn classify(error: io::Error) -> CallError {
    match error.kind() {
        io::ErrorKind::WouldBlock => CallError::TimedOut,
        io::ErrorKind::ConnectionReset => CallError::Closed,
        _ => error.into(),
    }
}
