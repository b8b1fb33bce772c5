//! Why a disk or a NIC cannot be served.

use std::io;

use crate::blk::{ID_BYTES, MAX_QUEUES};

/// Why a device cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServeError {
    /// The number of queues is out of range.
    #[error("a disk has 1 to {MAX_QUEUES} queues, not {0}")]
    Queues(u16),
    /// The number of a NIC's queue pairs is out of range.
    #[error("a NIC has 1 to {most} queue pairs, not {0}", most = vswitch::MAX_QUEUES)]
    QueuePairs(u16),
    /// The serial number cannot be given to a guest.
    #[error("the serial {0:?} is not valid; give at most {ID_BYTES} printable ASCII characters")]
    Serial(String),
    /// The socket cannot be watched.
    #[error("cannot watch the socket: {0}")]
    Socket(io::Error),
}
