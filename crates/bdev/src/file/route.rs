//! Chooses where each system call is made.

use executor::FileOp;

use super::forecast::{Flushed, LARGE_WRITE};
use super::probe::Medium;

/// Up to this size, a tmpfs transfer is done at once: io_uring would hand it to another thread.
const MAX_INLINE: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// On the core, for a call that cannot wait for storage.
    Inline,
    /// Through io_uring if that takes the call, and otherwise as `Thread`.
    Ring,
    /// As `Ring`, for a direct write that also syncs. The flush after it then needs no call, which
    /// saves a thread's work and a sleep of the core.
    Durable,
    /// In a batch, on the thread that makes the channel's changes in order.
    Serial { write_back: bool },
    /// On a thread of its own.
    Thread,
}

impl Route {
    /// The route of a call that moves `len` bytes. `forecast` is asked once, about a write.
    #[inline]
    pub(super) fn of(
        op: FileOp,
        len: usize,
        medium: Medium,
        forecast: impl FnOnce() -> Flushed,
    ) -> Self {
        match op {
            FileOp::CheckLength { .. } if medium.is_local => Self::Inline,
            FileOp::PunchHole { .. } | FileOp::ZeroRange { .. } if medium.is_local => {
                Self::Serial { write_back: false }
            }
            FileOp::Sync if medium.is_tmpfs() => Self::Inline,
            _ if medium.is_tmpfs() && (1..=MAX_INLINE).contains(&len) => Self::Inline,
            FileOp::Write { .. } if medium.batches_writes() => {
                let write_back = medium.is_local && forecast() >= Flushed::Soon;
                let is_quick = medium.has_nowait_writes && len < LARGE_WRITE && !write_back;
                if is_quick { Self::Ring } else { Self::Serial { write_back } }
            }
            // A flush on a network filesystem also checks the length, so it is never spared.
            FileOp::Write { .. }
                if medium.direct.is_some()
                    && (medium.is_local || medium.is_device())
                    && forecast() == Flushed::Next =>
            {
                Self::Durable
            }
            _ => Self::Ring,
        }
    }
}
