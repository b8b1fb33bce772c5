//! The times of the protocol, which all follow from the heartbeat's interval.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub(crate) interval: Duration,
    /// Whether the host's page cache may lie between the holder and the storage.
    pub(crate) is_cached: bool,
}

impl Timing {
    /// The most time between reading the block and having claimed it, for a short wait to do.
    pub(crate) fn claim(self) -> Duration {
        self.interval / 4
    }

    /// How long the last holder may go on after a claim that a rival may be making too.
    pub(crate) fn probation(self) -> Duration {
        2 * self.claim()
    }

    /// How long a new holder waits before it reads its claim back. That outlasts a probation.
    pub(crate) fn settle(self) -> Duration {
        3 * self.claim()
    }

    /// How long a holder may go on after the start of a heartbeat.
    pub(crate) fn validity(self) -> Duration {
        5 * self.interval
    }

    /// How long without a heartbeat before another may take over. Linux writes a stalled process's
    /// dirty pages back within 35 seconds by default, and they must land first.
    pub(crate) fn takeover(self) -> Duration {
        self.interval * if self.is_cached { 40 } else { 8 }
    }
}
