//! The channel that a disk's requests all pass through, to be limited, timed and counted.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, Channel, IoError, Op, Opening, Request, Retry, WriteClaim};
use executor::{Alarm, Local};

use super::{DeferredChargeTask, EPOCH, Meter, TAG_BITS, stamp, units};
use crate::Admission;
use crate::limit::throttle::{TICK, Throttle};
use crate::meter::stall_detector::{COLOUR_BIT, Finding, StallDetector};
use crate::meter::stats::Counters;

/// The waiting requests that one poll lets go, so that a backlog takes turns with other devices.
const RELEASE_BURST: usize = 16;

/// How long a request, which may be a flush, is left in the ring behind others that wait.
const LONGEST_UNSEEN: Duration = Duration::from_millis(20);

impl Meter {
    /// Opens a channel to `bdev`, behind the meter. Its requests' tags must be below 2²³.
    pub fn open(self: &Arc<Self>, bdev: &dyn Bdev, opening: &Opening<'_>) -> io::Result<Metered> {
        let channel = Retry::new(bdev.open(opening)?, self.policy.clone(), opening);
        self.claim(bdev);
        let mut state = self.lock();
        let free = state.channels.iter().position(|(counters, _)| Arc::strong_count(counters) == 1);
        let counters = free.map_or_else(Arc::default, |free| state.channels.swap_remove(free).0);
        state.channels.push((counters.clone(), opening.waker().clone()));
        drop(state);
        let mut metered = Metered {
            channel,
            counters,
            meter: self.clone(),
            version: 0,
            limits_version: 0,
            is_diverted: false,
            admission: Admission::Open,
            refused: Vec::new(),
            is_throttled: false,
            throttle: Throttle::of(bdev),
            next_release: None,
            alarm: Alarm::new(opening.local(), opening.waker()),
            reopening: Alarm::new(opening.local(), opening.waker()),
            local: opening.local().clone(),
            epoch: *EPOCH,
            arrival: None,
            opens_at: None,
            awaits_deferred: false,
            awaited_claim: bdev.claim_writing().map(|claim| (claim, opening.waker().clone())),
            stalls: StallDetector::default(),
        };
        metered.take_settings();
        Ok(metered)
    }
}

/// A channel behind a [`Meter`]. It counts the requests that succeed. The front end counts
/// failures, since it also knows of the requests that never reach the channel.
pub struct Metered {
    channel: Retry,
    counters: Arc<Counters>,
    meter: Arc<Meter>,
    version: u64,
    limits_version: u64,
    /// Whether `admission`, `refused` or `is_throttled` keeps requests from going straight to the bdev.
    is_diverted: bool,
    admission: Admission,
    refused: Vec<Request>,
    is_throttled: bool,
    throttle: Throttle,
    /// The tick for which waiting requests are kept, and `alarm` is set. To let each go as it
    /// falls due would keep a polling core awake.
    next_release: Option<Instant>,
    alarm: Alarm,
    reopening: Alarm,
    local: Local,
    epoch: Instant,
    /// The stamp of the requests submitted since the last poll.
    arrival: Option<u64>,
    opens_at: Option<Instant>,
    awaits_deferred: bool,
    /// The claim to write, until it is granted.
    awaited_claim: Option<(WriteClaim, Waker)>,
    stalls: StallDetector,
}

impl Metered {
    /// Counts a request that has failed, is malformed or is not supported.
    pub fn count_error(&self) {
        self.counters.count_error();
    }

    /// Takes back, unstarted, the requests that wait for a limit. A front end that can keep them
    /// itself does this before it drains, so that a drain lets nothing past the limits.
    pub fn recall_throttled(&mut self, recalled: &mut Vec<Request>) {
        recalled.extend(self.throttle.recall().map(|mut request| {
            request.set_tag(request.tag() % (1 << COLOUR_BIT));
            request
        }));
        self.next_release = None;
    }

    /// Does what [`Channel::hurry`] does to requests that wait for the storage, and keeps the limits.
    pub fn stop_holding(&mut self) {
        self.channel.hurry();
    }

    /// Whether to take new requests. They stay with the client until the next tick while others
    /// wait, and after a drain until its requests are charged, since a guest can cause drains.
    /// After a migration, they also wait until the storage has been handed over and checked.
    #[inline]
    pub fn is_open(&mut self) -> bool {
        if self.awaited_claim.is_some() && self.still_awaits_claim()
            || self.admission == Admission::Closed && self.is_still_closed()
            || self.awaits_deferred && self.still_awaits_deferred()
        {
            return false;
        }
        self.opens_at = self.opens_at.filter(|&time| time > self.local.now());
        self.opens_at.inspect(|&time| self.reopening.set(time)).is_none()
    }

    #[cold]
    fn still_awaits_claim(&mut self) -> bool {
        self.awaited_claim.take_if(|(claim, waker)| claim.is_granted(waker));
        self.awaited_claim.is_some()
    }

    #[cold]
    fn is_still_closed(&mut self) -> bool {
        self.take_settings();
        self.admission == Admission::Closed
    }

    #[cold]
    fn still_awaits_deferred(&mut self) -> bool {
        let state = self.meter.lock();
        (self.opens_at, self.awaits_deferred) = (state.charged_until, state.deferred_tasks > 0);
        self.awaits_deferred
    }

    #[cold]
    fn take_settings(&mut self) {
        let state = self.meter.lock();
        (self.version, self.limits_version) =
            (self.meter.version.load(Relaxed), state.limits_version);
        (self.opens_at, self.awaits_deferred) = (state.charged_until, state.deferred_tasks > 0);
        self.throttle.set_limits(&state.limits);
        self.next_release = None;
        self.is_throttled = self.throttle.is_active();
        // The admission control may hold its own lock while it refreshes the meter.
        drop(state);
        self.admission = self.meter.admission();
        self.is_diverted = true;
    }

    #[inline(never)]
    fn submit_diverted(&mut self, mut request: Request) {
        let is_flush = request.op() == Op::Flush;
        let error = match self.admission {
            Admission::Closed | Admission::Failing => IoError::Fenced,
            Admission::FailsFlush if is_flush && self.meter.take_lost_writes() => {
                IoError::WritesLost
            }
            _ if self.is_throttled && !is_flush => return self.submit_throttled(request),
            _ => return self.channel.submit(self.stalls.send(request)),
        };
        request.set_result(Err(error));
        self.refused.push(self.stalls.send(request));
    }

    #[inline(never)]
    fn poll_diverted(&mut self, done: &mut Vec<Request>) {
        if self.is_throttled {
            self.release();
        }
        done.append(&mut self.refused);
        self.is_diverted = self.is_throttled || self.admission != Admission::Open;
    }

    fn submit_throttled(&mut self, request: Request) {
        match self.throttle.admit(request, self.local.now()) {
            Some(request) => self.channel.submit(self.stalls.send(request)),
            None => {
                self.counters.count_throttled();
                self.next_release = None;
            }
        }
    }

    fn release(&mut self) {
        let now = self.local.now();
        if self.next_release.is_some_and(|tick| tick > now) {
            return;
        }
        let submit = |request| self.channel.submit(self.stalls.send(request));
        let next = self.throttle.release(now, RELEASE_BURST, submit);
        self.is_throttled = self.throttle.is_active();
        match next {
            Some(due) if due <= now => self.alarm.set(now),
            Some(due) => {
                let tick = self.tick_after(due);
                self.alarm.set(tick);
                self.next_release = Some(tick);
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
        self.counters.waiting_since.store(0, Relaxed);
        let mut state = self.meter.lock();
        let limits_version = self.limits_version;
        if state.limits_version != limits_version {
            return;
        }
        state.charged_until = state.charged_until.max(self.throttle.charged_until());
        let mut deferred = self.throttle.take_deferred();
        if let Some(wait) = state.charge(&mut deferred, self.local.now()) {
            state.deferred_tasks += 1;
            let task = DeferredChargeTask { meter: Arc::downgrade(&self.meter), limits_version };
            self.local.spawn(task.charge(self.local.clone(), deferred, wait));
        }
    }
}

impl Channel for Metered {
    #[inline(always)]
    fn submit(&mut self, mut request: Request) {
        debug_assert!(request.tag() >> COLOUR_BIT == 0);
        let arrival = *self.arrival.get_or_insert_with(|| stamp(self.local.now() - self.epoch));
        request.set_tag(request.tag() | arrival);
        if self.is_diverted {
            self.submit_diverted(request);
        } else {
            self.channel.submit(self.stalls.send(request));
        }
    }

    #[inline(always)]
    fn poll(&mut self, done: &mut Vec<Request>) {
        self.arrival = None;
        if self.meter.version.load(Relaxed) != self.version {
            self.take_settings();
        }
        let before = done.len();
        if self.is_diverted {
            self.poll_diverted(done);
        }
        self.channel.poll(done);
        if done.len() > before {
            let now = units(self.epoch.elapsed());
            for request in &mut done[before..] {
                let tag = request.tag();
                if request.data().is_faulted() {
                    request.set_result(Err(IoError::Os(rustix::io::Errno::FAULT.raw_os_error())));
                } else if request.result().is_ok() {
                    let arrival = tag >> TAG_BITS << TAG_BITS;
                    let latency = (now << TAG_BITS).wrapping_sub(arrival) >> TAG_BITS;
                    self.counters.count(request, latency, now);
                }
                self.stalls.take_back(tag);
                request.set_tag(tag % (1 << COLOUR_BIT));
            }
        }
        let since = match self.stalls.look() {
            Finding::NothingOut => 0,
            Finding::Fresh => stamp(self.local.now() - self.epoch) | 1,
            Finding::Unchanged => return,
        };
        self.counters.waiting_since.store(since, Relaxed);
    }

    fn hurry(&mut self) {
        self.throttle.begin_drain();
        self.next_release = None;
        self.channel.hurry();
    }
}

#[cfg(test)]
mod tests {
    use bdev::{BlockSize, ErrorPolicy, Null, OnError};
    use conformance::User;
    use executor::{Executor, PollMode};

    use super::*;
    use crate::{Direction, Limit};

    #[test]
    fn a_change_of_admission_does_not_cancel_what_a_drain_has_left_to_charge() {
        let executor = Executor::without_io_uring(PollMode::Busy).unwrap();
        let meter = Meter::new(ErrorPolicy::new(OnError::Wait, drop));
        let rate = 1.try_into().unwrap();
        meter.set_limits(&[Limit::requests(Direction::Both, rate, Duration::ZERO)]);
        let disk = Null::new(1 << 20, BlockSize::default()).unwrap();
        let open = || meter.open(&disk, &Opening::new(executor.local(), Waker::noop(), 256));
        let (mut channel, mut done) = (open().unwrap(), Vec::new());
        (0..256).for_each(|_| channel.submit(User::request(Op::Read, 0, &[0; 512])));
        channel.hurry();
        while done.len() < 256 {
            channel.poll(&mut done);
        }
        drop(channel);
        meter.refresh();
        assert!(!open().unwrap().is_open());
        meter.set_limits(&[]);
        assert!(open().unwrap().is_open());
    }

    #[test]
    fn a_core_that_keeps_polling_lets_waiting_requests_go_only_on_ticks() {
        let mut executor = Executor::without_io_uring(PollMode::Busy).unwrap();
        let (meter, start) = (Meter::new(ErrorPolicy::new(OnError::Wait, drop)), Instant::now());
        let rate = 5000.try_into().unwrap();
        meter.set_limits(&[Limit::requests(Direction::Both, rate, Duration::ZERO)]);
        let disk = Null::new(1 << 20, BlockSize::default()).unwrap();
        let opening = Opening::new(executor.local(), Waker::noop(), 256);
        let mut channel = meter.open(&disk, &opening).unwrap();
        for _ in 0..256 {
            channel.submit(User::request(Op::Read, 0, &[0; 4096]));
        }
        let (mut done, mut batches) = (Vec::new(), 0);
        while done.len() < 256 {
            executor.turn();
            let before = done.len();
            channel.poll(&mut done);
            batches += u128::from((1..RELEASE_BURST).contains(&(done.len() - before)));
        }
        let ticks = start.elapsed().as_nanos() / TICK.as_nanos();
        assert!(batches <= ticks + 3, "{batches} batches in {ticks} ticks");
    }
}
