//! Why a connection, an address or a certificate is refused.

use std::fmt::Display;
use std::io::{self, ErrorKind};

/// A cause and its remedy, in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Error {
    cause: String,
    remedy: &'static str,
}

impl Error {
    pub(crate) fn new(cause: impl Display, remedy: &'static str) -> Self {
        Self { cause: cause.to_string(), remedy }
    }

    pub(crate) fn closed() -> Self {
        Self::new("the device is closed", "open it again")
    }

    pub(crate) fn ending() -> Self {
        Self::new("the server is ending", "start the server again")
    }

    pub(crate) fn unsaved(error: &io::Error) -> Self {
        let cause = format!("cannot save the writes that the server has not flushed: {error}");
        Self::new(cause, "check the state directory; if they are lost, the next flush fails")
    }

    /// The error for a failure to talk to a server.
    pub(crate) fn of_link(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Self::new(
                format_args!("no server is listening: {error}"),
                "start it, or correct the URI",
            ),
            ErrorKind::PermissionDenied => Self::new(
                format_args!("cannot connect: {error}"),
                "give this user access to the socket",
            ),
            ErrorKind::TimedOut => Self::new(
                "the server does not answer",
                "check it, the network, and that it takes another client",
            ),
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                Self::new("the server closed the connection", "see its log")
            }
            ErrorKind::InvalidData => {
                Self::new(format_args!("TLS failed: {error}"), "check both sides' certificates")
            }
            _ => Self::new(
                format_args!("the connection failed: {error}"),
                "check the URI and the network",
            ),
        }
    }
}
