//! How the commit thread learns that every request which could have seen an old map has ended.
//!
//! A channel publishes the oldest epoch in which it looked up a request that is still in flight.
//! Whoever has changed a map starts a new epoch, and waits until no channel is in an older one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::task::Waker;

use parking_lot::Mutex;

const IDLE: u64 = u64::MAX;

/// What other threads see of a channel. Each has its own cache lines.
#[repr(align(128))]
pub(crate) struct Participant {
    volume: u64,
    oldest: AtomicU64,
    notified: AtomicBool,
    waker: Waker,
}

impl Participant {
    /// Has the channel try its waiting requests again.
    pub(crate) fn notify(&self) {
        self.notified.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    pub(crate) fn was_notified(&self) -> bool {
        self.notified.load(Ordering::Relaxed) && self.notified.swap(false, Ordering::Acquire)
    }
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Epochs {
    now: AtomicU64,
    channels: Mutex<Vec<Arc<Participant>>>,
}

impl Epochs {
    /// Ends the present epoch, and returns it.
    pub(crate) fn advance(&self) -> u64 {
        let ended = self.now.fetch_add(1, Ordering::SeqCst);
        // Pairs with the fence in `Pin::catch_up`: we see the channel, or it sees the new map.
        fence(Ordering::SeqCst);
        ended
    }

    /// Whether the channels of the chosen volumes have left `epoch` behind.
    pub(crate) fn has_passed(&self, epoch: u64, is_chosen: impl Fn(u64) -> bool) -> bool {
        let has_left = |channel: &Participant| channel.oldest.load(Ordering::Acquire) > epoch;
        self.channels.lock().iter().all(|channel| has_left(channel) || !is_chosen(channel.volume))
    }
}

/// Which of a channel's two counts a request is in.
#[derive(Clone, Copy)]
pub(crate) struct EpochSlot(bool);

/// A channel's own side of the protocol. It costs one fence each time that the channel stops being
/// idle.
pub(crate) struct Pin {
    epochs: Arc<Epochs>,
    participant: Arc<Participant>,
    /// The epoch of the requests in the `current` slot.
    epoch: u64,
    published: u64,
    current: bool,
    counts: [usize; 2],
}

impl Pin {
    pub(crate) fn new(epochs: &Arc<Epochs>, volume: u64, waker: &Waker) -> Self {
        let (oldest, notified, waker) = (IDLE.into(), false.into(), waker.clone());
        let participant = Arc::new(Participant { volume, oldest, notified, waker });
        epochs.channels.lock().push(participant.clone());
        let epochs = epochs.clone();
        Self { epochs, participant, epoch: IDLE, published: IDLE, current: false, counts: [0; 2] }
    }

    pub(crate) fn participant(&self) -> &Arc<Participant> {
        &self.participant
    }

    /// Called before any lookup, whose result is then valid until [`settle`](Self::settle).
    #[inline]
    pub(crate) fn enter(&mut self) {
        let now = self.epochs.now.load(Ordering::Acquire);
        if now != self.epoch {
            self.catch_up(now);
        }
    }

    fn catch_up(&mut self, now: u64) {
        if self.epoch == IDLE {
            (self.epoch, self.published) = (now, now);
            self.participant.oldest.store(now, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        } else if self.counts[usize::from(!self.current)] == 0 {
            (self.epoch, self.current) = (now, !self.current);
        }
    }

    /// Keeps a lookup valid until its request has ended.
    #[inline]
    pub(crate) fn hold(&mut self) -> EpochSlot {
        self.counts[usize::from(self.current)] += 1;
        EpochSlot(self.current)
    }

    #[inline]
    pub(crate) fn release(&mut self, epoch_slot: EpochSlot) {
        self.counts[usize::from(epoch_slot.0)] -= 1;
    }

    /// Publishes the oldest epoch in which the channel still has a request.
    #[inline]
    pub(crate) fn settle(&mut self) {
        if self.counts == [0; 2] {
            self.epoch = IDLE;
        }
        if self.published != self.epoch && self.counts[usize::from(!self.current)] == 0 {
            self.published = self.epoch;
            self.participant.oldest.store(self.epoch, Ordering::Release);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.epochs.channels.lock().retain(|other| !Arc::ptr_eq(other, &self.participant));
    }
}
