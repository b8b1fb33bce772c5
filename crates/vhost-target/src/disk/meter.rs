//! The channel that a disk's requests all pass through, to be limited, timed and counted.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, Channel, Op, Opening, Request};
use executor::{Alarm, Local};

use super::histogram::UNIT_NANOS;
use super::stats::Counters;
use super::throttle::{TICK, Throttle};
use super::{DiskStats, Limit};

/// A request's tag has this many bits for its submitter. The rest hold the time of its arrival,
/// and wrap after 19 hours.
const TAG_BITS: u32 = 24;

/// The waiting requests that one poll lets go, so that a backlog takes turns with other devices.
const RELEASE_BURST: usize = 16;

/// How long a request, which may be a flush, is left in the ring behind others that wait.
const LONGEST_UNSEEN: Duration = Duration::from_millis(20);

/// Shared by all disks, so that those on one core wake at the same ticks.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// One disk's counters and limits.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    state: Mutex<State>,
    /// Counts the changes of limits.
    version: AtomicU64,
}

#[derive(Debug, Default)]
struct State {
    limits: Vec<Limit>,
    /// When the requests that drains let through early would have been due.
    settled_at: Option<Instant>,
    /// As many as there have been channels at once. One whose counters no one shares is free.
    seats: Vec<(Arc<Counters>, Waker)>,
}

impl Meter {
    /// Opens a channel to `bdev`, behind the meter. Its requests' tags must be below 2²⁴.
    pub(crate) fn open(
        self: &Arc<Self>,
        bdev: &dyn Bdev,
        opening: &Opening<'_>,
    ) -> io::Result<Metered> {
        let channel = bdev.open(opening)?;
        let mut state = self.lock();
        let free = state.seats.iter().position(|(counters, _)| Arc::strong_count(counters) == 1);
        let counters = free.map_or_else(Arc::default, |free| state.seats.swap_remove(free).0);
        state.seats.push((counters.clone(), opening.waker().clone()));
        drop(state);
        let mut metered = Metered {
            channel,
            counters,
            meter: self.clone(),
            version: 0,
            is_throttled: false,
            throttle: Throttle::of(bdev),
            alarm: Alarm::new(opening.local(), opening.waker()),
            opening: Alarm::new(opening.local(), opening.waker()),
            local: opening.local().clone(),
            epoch: *EPOCH,
            arrival: None,
            opens_at: None,
        };
        metered.take_limits();
        Ok(metered)
    }

    /// Replaces the limits, also for the requests that are waiting.
    pub(crate) fn set_limits(&self, limits: &[Limit]) {
        let mut state = self.lock();
        if state.limits != limits {
            (state.limits, state.settled_at) = (limits.into(), None);
            self.version.fetch_add(1, Relaxed);
            state.seats.iter().for_each(|(_, waker)| waker.wake_by_ref());
        }
    }

    pub(crate) fn stats(&self) -> DiskStats {
        let mut total = DiskStats::default();
        self.lock().seats.iter().for_each(|(counters, _)| counters.add_to(&mut total));
        total
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A channel behind a [`Meter`]. It counts the requests that succeed; failures are counted by the
/// device, which also knows of those that never got this far.
pub(crate) struct Metered {
    channel: Box<dyn Channel>,
    counters: Arc<Counters>,
    meter: Arc<Meter>,
    version: u64,
    is_throttled: bool,
    throttle: Throttle,
    alarm: Alarm,
    opening: Alarm,
    local: Local,
    epoch: Instant,
    /// The stamp of the requests submitted since the last poll.
    arrival: Option<u64>,
    opens_at: Option<Instant>,
}

impl Metered {
    pub(crate) fn count_error(&self) {
        self.counters.count_error();
    }

    /// Whether to take requests from the ring. They stay there until the next tick while others
    /// wait, and after a drain until what it let through is paid for, since a guest can cause drains.
    #[inline]
    pub(crate) fn is_open(&mut self) -> bool {
        self.opens_at = self.opens_at.filter(|&time| time > self.local.now());
        self.opens_at.inspect(|&time| self.opening.set(time)).is_none()
    }

    #[cold]
    fn take_limits(&mut self) {
        let state = self.meter.lock();
        self.version = self.meter.version.load(Relaxed);
        self.opens_at = state.settled_at;
        self.throttle.set_limits(&state.limits);
        self.is_throttled = self.throttle.is_active();
    }

    #[inline(never)]
    fn submit_throttled(&mut self, request: Request) {
        match self.throttle.admit(request, self.local.now()) {
            Some(request) => self.channel.submit(request),
            None => self.counters.count_throttled(),
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        let now = self.local.now();
        let next = self.throttle.release(now, RELEASE_BURST, |r| self.channel.submit(r));
        self.is_throttled = self.throttle.is_active();
        match next {
            Some(due) if due <= now => self.alarm.set(now),
            Some(due) => {
                let tick = self.tick_after(due);
                self.alarm.set(tick);
                // One batch a tick is cheaper than taking each request as it comes.
                if self.throttle.holds_all_alike() && tick - now <= LONGEST_UNSEEN {
                    self.opens_at = self.opens_at.max(Some(tick));
                }
            }
            None => self.alarm.clear(),
        }
    }

    fn tick_after(&self, time: Instant) -> Instant {
        let into_tick = (time - self.epoch).subsec_nanos() % TICK.subsec_nanos();
        time + (TICK - Duration::from_nanos(into_tick.into()))
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        let mut state = self.meter.lock();
        if self.meter.version.load(Relaxed) == self.version {
            state.settled_at = state.settled_at.max(self.throttle.settled_at());
        }
    }
}

/// A time in the histogram's units, placed above a tag.
#[inline(always)]
fn stamp(since_epoch: Duration) -> u64 {
    let units = since_epoch.as_secs() * u64::from(1_000_000_000 / UNIT_NANOS)
        + u64::from(since_epoch.subsec_nanos() / UNIT_NANOS);
    units << TAG_BITS
}

impl Channel for Metered {
    #[inline(always)]
    fn submit(&mut self, mut request: Request) {
        debug_assert!(request.tag() >> TAG_BITS == 0);
        let arrival = *self.arrival.get_or_insert_with(|| stamp(self.local.now() - self.epoch));
        request.set_tag(request.tag() | arrival);
        if self.is_throttled && request.op() != Op::Flush {
            self.submit_throttled(request);
        } else {
            self.channel.submit(request);
        }
    }

    #[inline(always)]
    fn poll(&mut self, done: &mut Vec<Request>) {
        self.arrival = None;
        if self.meter.version.load(Relaxed) != self.version {
            self.take_limits();
        }
        if self.is_throttled {
            self.release();
        }
        let before = done.len();
        self.channel.poll(done);
        if done.len() == before {
            return;
        }
        let now = stamp(self.epoch.elapsed());
        for request in &mut done[before..] {
            let tag = request.tag() % (1 << TAG_BITS);
            if request.result().is_ok() {
                self.counters.count(request, now.wrapping_sub(request.tag() - tag) >> TAG_BITS);
            }
            request.set_tag(tag);
        }
    }

    fn hurry(&mut self) {
        self.throttle.hurry();
        self.channel.hurry();
    }
}
