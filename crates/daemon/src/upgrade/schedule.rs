//! Decides when each stack moves to the successor, so that no guest waits long for another's stack.
//!
//! A stack's guests wait from its move until the commit, which needs all stacks moved. How long a
//! move takes is known only afterwards. So all stacks move at once, and one that has then waited
//! about as long as its own move took returns to the predecessor, which serves it meanwhile. It
//! moves again once the slower stacks are ready.

use std::time::{Duration, Instant};

/// How much longer than its own move took a stack waits for the others.
const GRACE: Duration = Duration::from_millis(100);

/// What a stack is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Pause and close here, and open in the successor.
    Move,
    /// Close in the successor, and open and resume here.
    Return,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Serving,
    Busy(Step),
    Ready,
}

#[derive(Debug)]
struct Stack {
    state: State,
    since: Instant,
    /// How long its last move took, or `None` if that could be any time.
    cost: Option<Duration>,
    returns: u32,
}

impl Stack {
    /// How long the stack waits for others. This doubles with each return, so that returns end.
    fn allowance(&self) -> Duration {
        (GRACE + self.cost.unwrap_or_default()).saturating_mul(2_u32.saturating_pow(self.returns))
    }

    fn is_busy(&self) -> bool {
        matches!(self.state, State::Busy(_))
    }
}

/// The state of each stack, by its index.
#[derive(Debug)]
pub(super) struct Schedule(Vec<Stack>);

impl Schedule {
    /// Takes, for each stack, whether it has storage. One that has none is quick, and moves last.
    pub(super) fn new(has_storage: impl IntoIterator<Item = bool>, now: Instant) -> Self {
        let stack = |has_storage: bool| {
            let cost = (!has_storage).then_some(Duration::ZERO);
            Stack { state: State::Serving, since: now, cost, returns: 0 }
        };
        Self(has_storage.into_iter().map(stack).collect())
    }

    /// Whether every stack is open in the successor.
    pub(super) fn is_ready(&self) -> bool {
        self.0.iter().all(|stack| stack.state == State::Ready)
    }

    /// Begins the steps that are due, and returns them.
    pub(super) fn begin_steps(&mut self, now: Instant) -> Vec<(usize, Step)> {
        let step = if self.0.iter().any(Stack::is_busy) { Step::Return } else { Step::Move };
        let cost = |stack: &Stack| stack.cost.unwrap_or(Duration::MAX);
        let slowest = self.0.iter().filter(|it| it.state == State::Serving).map(cost).max();
        let mut begun = Vec::new();
        for (index, stack) in self.0.iter_mut().enumerate() {
            let is_due = match (step, stack.state) {
                (Step::Return, State::Ready) => now - stack.since >= stack.allowance(),
                (Step::Move, State::Serving) => {
                    Some(cost(stack).saturating_add(stack.allowance())) >= slowest
                }
                // The stacks that move now are quicker than this one, so they get a new wait.
                (Step::Move, State::Ready) => {
                    stack.since = now;
                    false
                }
                _ => false,
            };
            if is_due {
                (stack.state, stack.since) = (State::Busy(step), now);
                stack.returns += u32::from(step == Step::Return);
                begun.push((index, step));
            }
        }
        begun
    }

    /// Notes that a stack has done its step.
    pub(super) fn end_step(&mut self, index: usize, now: Instant) {
        let stack = &mut self.0[index];
        if stack.state == State::Busy(Step::Move) {
            (stack.state, stack.cost) = (State::Ready, Some(now - stack.since));
        } else {
            stack.state = State::Serving;
        }
        stack.since = now;
    }

    /// The time until a stack is due to return, or until a step has taken `step_timeout`.
    pub(super) fn time_left(&self, step_timeout: Duration, now: Instant) -> Duration {
        let left = self.0.iter().filter_map(|stack| {
            let limit = match stack.state {
                State::Serving => return None,
                State::Busy(_) => step_timeout,
                State::Ready => stack.allowance(),
            };
            Some(limit.saturating_sub(now - stack.since))
        });
        left.min().unwrap_or_default()
    }

    /// The stacks whose steps have taken `step_timeout`.
    pub(super) fn overdue(&self, step_timeout: Duration, now: Instant) -> Vec<usize> {
        let is_overdue = |stack: &Stack| stack.is_busy() && now - stack.since >= step_timeout;
        (0..self.0.len()).filter(|&index| is_overdue(&self.0[index])).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs stacks whose steps take these many milliseconds. Returns each one's pauses.
    fn pauses(costs: &[u64]) -> Vec<Vec<u64>> {
        let start = Instant::now();
        let mut schedule = Schedule::new(costs.iter().map(|&cost| cost > 0), start);
        let (mut ends, mut paused_at) = (vec![None; costs.len()], vec![0; costs.len()]);
        let mut pauses = vec![Vec::new(); costs.len()];
        for clock in 0.. {
            let now = start + Duration::from_millis(clock);
            for (index, end) in ends.iter_mut().enumerate() {
                if let Some((_, step)) = end.take_if(|(end, _)| *end <= clock) {
                    schedule.end_step(index, now);
                    pauses[index].extend((step == Step::Return).then(|| clock - paused_at[index]));
                }
            }
            if schedule.is_ready() {
                pauses.iter_mut().zip(paused_at).for_each(|(all, at)| all.push(clock - at));
                break;
            }
            for (index, step) in schedule.begin_steps(now) {
                ends[index] = Some((clock + costs[index], step));
                paused_at[index] = if step == Step::Move { clock } else { paused_at[index] };
            }
        }
        pauses
    }

    #[test]
    fn stacks_of_about_the_same_speed_move_once_and_side_by_side() {
        assert_eq!(pauses(&[10, 30, 90]), [[90], [90], [90]]);
        assert_eq!(pauses(&[3000, 4000]), [[4000], [4000]]);
    }

    #[test]
    fn a_quick_stack_is_served_while_a_slow_one_moves() {
        assert_eq!(pauses(&[10, 9000, 0]), [vec![130, 10], vec![9010], vec![10]]);
    }

    #[test]
    fn no_pause_grows_with_a_slower_stack_and_the_slowest_moves_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let costs = [(); 5].map(|()| (1 << random.u64(0..13)) + random.u64(0..50));
            let slowest = costs.into_iter().max().unwrap();
            for (cost, pauses) in costs.into_iter().zip(pauses(&costs)) {
                assert!(pauses.iter().all(|&it| it <= 8 * (cost + 100)), "{costs:?}: {pauses:?}");
                assert!(cost < slowest || pauses.len() == 1, "{costs:?}: {pauses:?}");
            }
        }
    }

    #[test]
    fn a_step_that_does_not_end_is_overdue() {
        let (start, limit) = (Instant::now(), Duration::from_secs(60));
        let mut schedule = Schedule::new([false, true], start);
        assert_eq!(schedule.begin_steps(start), [(1, Step::Move)]);
        assert_eq!(
            (schedule.time_left(limit, start), schedule.overdue(limit, start)),
            (limit, vec![])
        );
        assert_eq!(schedule.overdue(limit, start + limit), [1]);
    }
}
