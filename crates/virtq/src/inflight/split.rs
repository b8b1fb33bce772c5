//! A split ring's log: a mark on each head in flight. Its descriptors stay in the driver's table.

use super::{InflightLog, PROGRESS, field, get, set};
use crate::QueueConfig;

#[derive(Debug)]
pub(crate) struct SplitLog {
    log: InflightLog,
    order: u64,
    /// Heads to pop again, oldest last.
    replay: Vec<u16>,
}

impl SplitLog {
    /// Opens the log, and returns with it the number of chains in flight. `used_head` reads the used
    /// ring.
    pub(crate) fn open(
        log: &InflightLog,
        config: &QueueConfig,
        used_index: u16,
        used_head: impl Fn(u16) -> u32,
    ) -> (Self, u16) {
        let logged = field(get(&log.header[PROGRESS]), 0);
        let unlogged = used_index.wrapping_sub(logged);
        if log.describes(config) && unlogged <= config.size {
            // The crash came between publishing these and clearing their marks.
            for index in (0..unlogged).map(|n| logged.wrapping_add(n)) {
                log.set_order(used_head(index) as usize, 0);
            }
            set(&log.header[PROGRESS], used_index.into());
        } else {
            log.begin(config, used_index.into());
        }
        let (replay, order) = log.heads(config.size);
        let in_flight = u16::try_from(replay.len()).unwrap_or(config.size);
        (Self { log: log.clone(), order, replay }, in_flight)
    }

    #[inline]
    pub(crate) fn replays(&self) -> usize {
        self.replay.len()
    }

    #[inline]
    pub(crate) fn next_replay(&self) -> Option<u16> {
        self.replay.last().copied()
    }

    /// Records a pop: of the next replay if there is one, which keeps its old place in the order.
    #[inline]
    pub(crate) fn popped(&mut self, head: u16) {
        if self.replay.pop().is_none() {
            self.order = self.order.saturating_add(1);
            self.log.set_order(head.into(), self.order);
        }
    }

    /// The heads that are still to be popped again, oldest first.
    pub(crate) fn take_replays(&mut self) -> impl Iterator<Item = u16> {
        self.replay.drain(..).rev()
    }

    /// Clears `heads`, which are in the ring again. The last is cleared first, so that after a crash
    /// the ring goes on with just those that the log no longer has.
    pub(crate) fn put_back(&self, heads: &[u16]) {
        heads.iter().rev().for_each(|&head| self.log.set_order(head.into(), 0));
    }

    /// Called after the used index is stored, and before anything more is popped.
    #[inline]
    pub(crate) fn published(&self, heads: impl Iterator<Item = u16>, used_index: u16) {
        heads.for_each(|head| self.log.set_order(head.into(), 0));
        set(&self.log.header[PROGRESS], used_index.into());
    }
}
