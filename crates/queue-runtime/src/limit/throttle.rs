//! Holds one queue's requests back until their limits let them go.
//!
//! A request reserves its place in each bucket, and goes when the last reservation is due.
//! A queue reserves only a little ahead, so a deeper queue wins no more of a shared limit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bdev::{Bdev, Op, Request};

use super::deferred_charge::DeferredCharges;
use super::{Charge, reserve};
use super::{Direction, Limit};

/// Waiting requests are looked at this often at most.
pub(crate) const TICK: Duration = Duration::from_millis(2);

/// How much of a limit's time a queue reserves ahead. It is over a tick, or a shared bucket
/// would fill between ticks, and the first queue to wake would take it all.
pub(crate) const HORIZON: Duration = Duration::from_millis(3);

struct Reservation {
    due: Instant,
    cost: Duration,
}

/// Requests of one direction, oldest first. Only the oldest few have reservations.
#[derive(Default)]
struct WaitQueue {
    requests: VecDeque<Request>,
    reservations: VecDeque<Reservation>,
    reserved: Duration,
    /// When the last request to go was due.
    last_due: Option<Instant>,
}

impl WaitQueue {
    /// Reserves the next request, if there is one without a reservation.
    fn reserve(&mut self, limits: &[Limit], now: Instant) -> Option<()> {
        let request = self.requests.get(self.reservations.len())?;
        let (wait, cost) = reserve(limits, Charge::of(request), now);
        self.reserved += cost;
        self.reservations.push_back(Reservation { due: now + wait, cost });
        Some(())
    }

    /// While charges are `deferred`, nothing waits.
    fn pop(
        &mut self,
        limits: &[Limit],
        now: Instant,
        deferred: &mut Option<DeferredCharges>,
    ) -> Option<Request> {
        match deferred {
            None => while self.reserved < HORIZON && self.reserve(limits, now).is_some() {},
            Some(deferred) if self.reservations.is_empty() => {
                return self
                    .requests
                    .pop_front()
                    .inspect(|request| deferred.add(Charge::of(request)));
            }
            Some(_) => {}
        }
        let reservation = self
            .reservations
            .pop_front_if(|reservation| deferred.is_some() || reservation.due <= now)?;
        self.reserved -= reservation.cost;
        self.last_due = Some(reservation.due);
        self.requests.pop_front()
    }
}

/// Reads and writes wait apart, so that a limit on one does not hold up the other.
#[derive(Default)]
pub(crate) struct Throttle {
    limits: Vec<Limit>,
    queues: [WaitQueue; 2],
    /// Collects the charges once the queue drains.
    deferred: Option<DeferredCharges>,
    counts_zeroes: bool,
}

impl Throttle {
    /// Zeros through a cipher are data, and would be a way round a limit on bytes.
    pub(crate) fn of(bdev: &dyn Bdev) -> Self {
        Self { counts_zeroes: bdev.ciphertext().is_some(), ..Self::default() }
    }

    /// Whether requests must pass through the throttle.
    #[inline(always)]
    pub(crate) fn is_active(&self) -> bool {
        !self.limits.is_empty() || self.queues.iter().any(|queue| !queue.requests.is_empty())
    }

    /// Whether any new request would have to wait if some do, so that it may as well stay in the ring.
    pub(crate) fn holds_all_alike(&self) -> bool {
        self.limits.iter().all(|limit| limit.direction == Direction::Both)
    }

    /// Has the waiting requests reserve again, under `limits`.
    pub(crate) fn set_limits(&mut self, limits: &[Limit]) {
        self.limits = limits.into();
        self.limits.iter_mut().for_each(|limit| limit.counts_zeroes = self.counts_zeroes);
        for queue in &mut self.queues {
            queue.reservations.clear();
            (queue.reserved, queue.last_due) = (Duration::ZERO, None);
        }
    }

    /// Lets every request go from now on, and defers its charge.
    pub(crate) fn begin_drain(&mut self) {
        self.deferred.get_or_insert_default();
    }

    /// Takes out the requests that wait. What they have reserved stays charged.
    pub(crate) fn recall(&mut self) -> impl Iterator<Item = Request> {
        self.queues.iter_mut().flat_map(|queue| {
            queue.reservations.clear();
            queue.reserved = Duration::ZERO;
            queue.requests.drain(..)
        })
    }

    /// Takes the charges of the requests that have gone without a reservation.
    pub(crate) fn take_deferred(&mut self) -> DeferredCharges {
        self.deferred.take().unwrap_or_default().charged_to(&self.limits)
    }

    /// When the last reserved request that has gone would have been due without a drain.
    pub(crate) fn charged_until(&self) -> Option<Instant> {
        self.queues.iter().filter_map(|queue| queue.last_due).max()
    }

    /// Takes a request other than a flush, and gives it back if it need not wait.
    pub(crate) fn admit(&mut self, request: Request, now: Instant) -> Option<Request> {
        let queue = &mut self.queues[usize::from(request.op() == Op::Read)];
        queue.requests.push_back(request);
        (queue.requests.len() == 1).then(|| queue.pop(&self.limits, now, &mut self.deferred))?
    }

    /// Passes on up to `most` requests of each direction that are due. Returns the next due time.
    pub(crate) fn release(
        &mut self,
        now: Instant,
        most: usize,
        mut go: impl FnMut(Request),
    ) -> Option<Instant> {
        let next_of = |queue: &mut WaitQueue| {
            for _ in 0..most {
                let Some(request) = queue.pop(&self.limits, now, &mut self.deferred) else {
                    return queue.reservations.front().map(|reservation| reservation.due);
                };
                go(request);
            }
            Some(now)
        };
        self.queues.iter_mut().filter_map(next_of).min()
    }
}

#[cfg(test)]
mod tests {
    use guest_mem::Scatter;

    use super::*;

    fn iops(direction: Direction, rate: u64) -> Limit {
        Limit::requests(direction, rate.try_into().unwrap(), Duration::ZERO)
    }

    fn request(op: Op, bytes: usize) -> Request {
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate(bytes).unwrap();
        request.prepare(op, 0);
        request
    }

    /// A guest that keeps some requests in flight, on a device that takes no time.
    struct Guest {
        throttle: Throttle,
        idle: Vec<Request>,
    }

    impl Guest {
        fn new(limits: &[Limit], depth: usize, op: Op, bytes: usize) -> Self {
            let mut throttle = Throttle::default();
            throttle.set_limits(limits);
            Self { throttle, idle: (0..depth).map(|_| request(op, bytes)).collect() }
        }

        /// Returns the requests that completed.
        fn run(&mut self, now: Instant) -> usize {
            let mut done = 0;
            loop {
                let waiting = self.idle.drain(..).filter_map(|r| self.throttle.admit(r, now));
                let mut finished: Vec<_> = waiting.collect();
                self.throttle.release(now, 16, |request| finished.push(request));
                if finished.is_empty() {
                    return done;
                }
                done += finished.len();
                self.idle = finished;
            }
        }
    }

    /// What each guest completes from the first second to the next.
    fn rates<const N: usize>(guests: &mut [Guest; N]) -> [usize; N] {
        let (start, mut totals) = (Instant::now(), [0; N]);
        for tick in 0..1000 {
            for (guest, total) in guests.iter_mut().zip(&mut totals) {
                *total += guest.run(start + TICK * tick) * usize::from(tick >= 500);
            }
        }
        totals
    }

    #[test]
    fn the_rate_is_exact_at_any_depth() {
        for (depth, rate) in [(1, 10_000), (32, 10_000), (256, 10_000), (4, 50), (8, 100_000)] {
            let guest = Guest::new(&[iops(Direction::Both, rate)], depth, Op::Read, 512);
            assert_eq!(rates(&mut [guest]).map(|done| done as u64), [rate], "depth {depth}");
        }
    }

    #[test]
    fn the_tightest_limit_holds() {
        let mebibyte = Limit::bytes(Direction::Writes, (1 << 20).try_into().unwrap(), TICK);
        let limits = [mebibyte, iops(Direction::Both, 1000), iops(Direction::Reads, 1)];
        assert_eq!(rates(&mut [Guest::new(&limits, 8, Op::Write, 65536)]), [16]);
    }

    #[test]
    fn a_group_is_shared_about_equally_by_queues_of_different_depths() {
        let group = [iops(Direction::Both, 9000)];
        let done = rates(&mut [256, 64, 32].map(|depth| Guest::new(&group, depth, Op::Read, 512)));
        assert_eq!(done.iter().sum::<usize>(), 9000);
        assert!(done.iter().all(|done| done.abs_diff(3000) < 450), "{done:?}");
    }

    #[test]
    fn what_a_limited_member_leaves_goes_to_the_rest_of_its_group() {
        let group = iops(Direction::Both, 1000);
        let limits = [vec![group.clone(), iops(Direction::Both, 100)], vec![group]];
        let done = rates(&mut limits.map(|limits| Guest::new(&limits, 64, Op::Read, 512)));
        assert_eq!(done, [100, 900]);
    }

    /// A write has just used up a limit of one a second, and three more wait.
    fn backlog() -> (Throttle, Limit, Instant) {
        let limit = iops(Direction::Writes, 1);
        let (mut guest, now) =
            (Guest::new(std::slice::from_ref(&limit), 3, Op::Write, 512), Instant::now());
        assert_eq!(guest.run(now), 1);
        (guest.throttle, limit, now)
    }

    fn released(throttle: &mut Throttle, now: Instant) -> usize {
        let mut count = 0;
        throttle.release(now, 16, |_| count += 1);
        count
    }

    #[test]
    fn bandwidth_counts_a_small_request_as_4_kib_and_zeros_that_fill_in_full() {
        let rate = |op, bytes| {
            let limit = Limit::bandwidth((4 << 20).try_into().unwrap(), Duration::ZERO);
            rates(&mut [Guest::new(&[limit], 8, op, bytes)])
        };
        assert_eq!(rate(Op::Read, 512), [1024]);
        assert_eq!(rate(Op::WriteZeroes { len: 1 << 18, unmap: true }, 512), [1024]);
        assert_eq!(rate(Op::WriteZeroes { len: 1 << 18, unmap: false }, 512), [16]);
    }

    #[test]
    fn reads_pass_waiting_writes() {
        let (mut throttle, _, now) = backlog();
        assert!(throttle.admit(request(Op::Read, 512), now).is_some());
    }

    #[test]
    fn lifting_a_limit_frees_what_waited_for_it() {
        let (mut throttle, _, now) = backlog();
        throttle.set_limits(&[]);
        assert!(throttle.is_active());
        assert_eq!(released(&mut throttle, now), 3);
        assert!(!throttle.is_active());
    }

    #[test]
    fn a_drain_does_not_wait_and_is_charged_later() {
        let (mut throttle, limit, now) = backlog();
        throttle.begin_drain();
        assert_eq!(released(&mut throttle, now), 3);
        assert_eq!(throttle.charged_until(), Some(now + Duration::from_millis(990)));
        let mut deferred = throttle.take_deferred();
        assert_eq!([(); 2].map(|()| deferred.charge(now).as_millis()), [1990, 2990]);
        assert!(deferred.is_empty());
        assert_eq!(limit.bucket.reserve(0, now).as_millis(), 3990);
    }
}
