//! What a front end can get wrong.

use std::io;

use guest_mem::MapError;
use virtq::RingError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the socket failed: {0}")]
    Socket(io::Error),
    #[error("the peer does not speak vhost-user version 1 (flags {0:#x})")]
    Version(u32),
    #[error("a payload of {0} bytes is over the limit of 4096")]
    Oversized(u32),
    #[error("the peer sent only part of a message")]
    Incomplete,
    #[error("it does not read the replies")]
    Unread,
    #[error("the message carries too many descriptors, or this process may open no more")]
    DescriptorsLost,
    #[error("it is not supported")]
    Unsupported,
    #[error("its payload of {0} bytes is too short")]
    Short(usize),
    #[error("it carries {got} descriptors, not {wanted}; is guest memory shared (share=on)?")]
    Descriptors { got: usize, wanted: usize },
    #[error("its descriptor is no eventfd")]
    NotEventFd,
    #[error("there is no queue {index}; this device has {count}")]
    NoQueue { index: u32, count: usize },
    #[error("a queue size of {0} is not 1 to 32768")]
    QueueSize(u32),
    #[error("protocol features {0:#x} were not offered")]
    ProtocolFeatures(u64),
    #[error("those bytes of the configuration space are out of range or read-only")]
    Config,
    #[error("an MTU of {mtu} is over the port's {most}; raise its mtu, or lower the VMM's")]
    Mtu { mtu: u64, most: u16 },
    #[error("there are more than {0} memory regions")]
    TooManyRegions(usize),
    #[error("{0} may take at most {gibibytes} GiB", gibibytes = .1 >> 30)]
    TooLarge(&'static str, u64),
    #[error("its memory cannot be mapped: {0}")]
    Mapping(io::Error),
    #[error(transparent)]
    Map(#[from] MapError),
    #[error(transparent)]
    Ring(#[from] RingError),
}

impl Error {
    /// Whether the front end has shrunk, sealed or overwritten memory that was once accepted, so that
    /// no process could take it up.
    pub(super) fn is_bad_memory(&self) -> bool {
        use io::ErrorKind::{InvalidInput, PermissionDenied};
        match self {
            Self::Mapping(cause) => matches!(cause.kind(), InvalidInput | PermissionDenied),
            Self::Ring(RingError::Inflight) => true,
            _ => false,
        }
    }
}
