//! Holds one queue's requests back until their limits let them go.
//!
//! A request books its place in each bucket, and goes when the last of those is due. A queue books
//! only a little ahead, so a deeper queue wins no more of a limit that it shares.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bdev::{Bdev, Op, Request};

use super::debt::Debt;
use super::limit::{Charge, book};
use super::{Direction, Limit};

/// Waiting requests are looked at this often at most.
pub(super) const TICK: Duration = Duration::from_millis(2);

/// How much of a limit's time a queue books ahead. It is over a tick, or a shared bucket would fill
/// between ticks, and the first queue to wake would take it all.
pub(super) const HORIZON: Duration = Duration::from_millis(3);

struct Booking {
    due: Instant,
    cost: Duration,
}

/// Requests of one direction, oldest first. The first of them have bookings.
#[derive(Default)]
struct Line {
    requests: VecDeque<Request>,
    bookings: VecDeque<Booking>,
    booked: Duration,
    /// When the last request to go was due.
    last_due: Option<Instant>,
}

impl Line {
    /// Books the next request, if there is one without a booking.
    fn book(&mut self, limits: &[Limit], now: Instant) -> Option<()> {
        let request = self.requests.get(self.bookings.len())?;
        let (wait, cost) = book(limits, Charge::of(request), now);
        self.booked += cost;
        self.bookings.push_back(Booking { due: now + wait, cost });
        Some(())
    }

    /// With a `debt` to run up, nothing waits.
    fn pop(&mut self, limits: &[Limit], now: Instant, debt: &mut Option<Debt>) -> Option<Request> {
        match debt {
            None => while self.booked < HORIZON && self.book(limits, now).is_some() {},
            Some(debt) if self.bookings.is_empty() => {
                return self.requests.pop_front().inspect(|request| debt.add(Charge::of(request)));
            }
            Some(_) => {}
        }
        let booking = self.bookings.pop_front_if(|booking| debt.is_some() || booking.due <= now)?;
        self.booked -= booking.cost;
        self.last_due = Some(booking.due);
        self.requests.pop_front()
    }
}

/// Reads and writes wait apart, so that a limit on one does not hold up the other.
#[derive(Default)]
pub(super) struct Throttle {
    limits: Vec<Limit>,
    lines: [Line; 2],
    /// From a hurry on.
    debt: Option<Debt>,
    counts_zeroes: bool,
}

impl Throttle {
    /// Zeros through a cipher are data, and would be a way round a limit on bytes.
    pub(super) fn of(bdev: &dyn Bdev) -> Self {
        Self { counts_zeroes: bdev.ciphertext().is_some(), ..Self::default() }
    }

    /// Whether requests must pass through here.
    #[inline(always)]
    pub(super) fn is_active(&self) -> bool {
        !self.limits.is_empty() || self.lines.iter().any(|line| !line.requests.is_empty())
    }

    /// Whether any new request would have to wait if some do, so that it may as well stay in the ring.
    pub(super) fn holds_all_alike(&self) -> bool {
        self.limits.iter().all(|limit| limit.direction == Direction::Both)
    }

    /// Has the waiting requests book again, under `limits`.
    pub(super) fn set_limits(&mut self, limits: &[Limit]) {
        self.limits = limits.into();
        self.limits.iter_mut().for_each(|limit| limit.counts_zeroes = self.counts_zeroes);
        for line in &mut self.lines {
            line.bookings.clear();
            (line.booked, line.last_due) = (Duration::ZERO, None);
        }
    }

    /// Lets everything go from now on. It is still paid for.
    pub(super) fn hurry(&mut self) {
        self.debt.get_or_insert_default();
    }

    /// What has gone without a booking.
    pub(super) fn take_debt(&mut self) -> Debt {
        self.debt.take().unwrap_or_default().owed_to(&self.limits)
    }

    /// When all that has gone with a booking would have gone without a hurry.
    pub(super) fn settled_at(&self) -> Option<Instant> {
        self.lines.iter().filter_map(|line| line.last_due).max()
    }

    /// Takes a request other than a flush, and gives it back if it need not wait.
    pub(super) fn admit(&mut self, request: Request, now: Instant) -> Option<Request> {
        let line = &mut self.lines[usize::from(request.op() == Op::Read)];
        line.requests.push_back(request);
        (line.requests.len() == 1).then(|| line.pop(&self.limits, now, &mut self.debt))?
    }

    /// Passes on up to `most` requests of each direction that are due. Returns when the next is.
    pub(super) fn release(
        &mut self,
        now: Instant,
        most: usize,
        mut go: impl FnMut(Request),
    ) -> Option<Instant> {
        let next_of = |line: &mut Line| {
            for _ in 0..most {
                let Some(request) = line.pop(&self.limits, now, &mut self.debt) else {
                    return line.bookings.front().map(|booking| booking.due);
                };
                go(request);
            }
            Some(now)
        };
        self.lines.iter_mut().filter_map(next_of).min()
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

    /// What each guest completes in its second second.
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
    fn a_drain_does_not_wait_and_is_paid_for() {
        let (mut throttle, limit, now) = backlog();
        throttle.hurry();
        assert_eq!(released(&mut throttle, now), 3);
        assert_eq!(throttle.settled_at(), Some(now + Duration::from_millis(990)));
        let mut debt = throttle.take_debt();
        assert_eq!([(); 2].map(|()| debt.pay(now).as_millis()), [1990, 2990]);
        assert!(debt.is_paid());
        assert_eq!(limit.bucket.reserve(0, now).as_millis(), 3990);
    }
}
