//! Lets a front end keep a client's requests from a disk that is not the one which it had.

use std::fmt::Debug;

use bdev::{IoError, OnError};

/// What a meter's channels do with a client's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Requests are let in.
    Open,
    /// Requests are let in, except for one flush, which fails.
    FailsFlush,
    /// Requests stay with the client: [`Metered::is_open`](crate::Metered::is_open) is false.
    Closed,
    /// Every request fails.
    Failing,
}

/// Decides a meter's [`Admission`]. Channels ask when they are opened and after
/// [`Meter::refresh`](crate::Meter::refresh), and never for each request.
pub trait AdmissionControl: Debug + Send + Sync {
    /// What to do with requests now, on a disk whose error policy is `on_error`.
    fn admission(&self, on_error: OnError) -> Admission;

    /// Whether a flush is the one that must fail under [`Admission::FailsFlush`].
    fn take_lost_writes(&self) -> bool;

    /// Why the client is not served, if it is not.
    fn refusal(&self) -> Option<Refusal>;
}

/// Why a disk does not serve the guest that is attached to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The guest has reconnected, and had another disk before. Its requests fail until it resets
    /// the device. For the other causes, they wait or fail as the disk's [`OnError`] says.
    #[error("it had another disk before the restart, or a RAM disk whose data is gone")]
    Replaced,
    /// The guest has arrived by migration or restore, and the disk is not as it left it.
    #[error(
        "it was migrated or restored, and this is another disk than it left, or was written since"
    )]
    Different,
    /// The guest has arrived without writes that the host which it left could not flush.
    #[error(
        "it was migrated or restored, and the host that it left could not flush its last writes"
    )]
    Unflushed,
    /// The guest has arrived from a disk of this many bytes, which is more than this one has.
    #[error("it was migrated or restored from a larger disk, of {0} bytes")]
    Smaller(u64),
    /// The guest has arrived, and the disk cannot be read to check it.
    #[error("it was migrated or restored, and its disk cannot be checked yet: {0}")]
    Unreadable(IoError),
}
