//! Moves queues off overloaded cores, and towards their memory when there is room.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use executor::Local;
use futures_channel::mpsc::UnboundedReceiver;
use futures_lite::StreamExt;

use super::device::Command;
use super::placement::{Distance, PlacedQueue};
use super::pool::Pool;

const PERIOD: Duration = Duration::from_millis(500);
const MOST_MOVES: usize = 8;

// Fractions of a core's time.
/// A queue with less load is not worth the pause of a move.
const SLIGHT: f64 = 0.005;
/// A core with less load gives up no queue.
const LOADED: f64 = 0.7;
/// A core with less load gives up no queue to a core that is farther from the queue's memory.
const SATURATED: f64 = 0.9;
/// A queue returns to a nearer core whose load would then be at most this. It is under [`LOADED`],
/// or the queue would leave again.
const ROOMY: f64 = 0.6;
/// Cores whose loads differ by less count as even.
const UNEVEN: f64 = 0.25;

/// Balances twice a second. The task sleeps while there is one core, or balancing is off.
pub(super) async fn run(local: Local, pool: Weak<Pool>, mut changes: UnboundedReceiver<()>) {
    let is_needed = || pool.upgrade().is_some_and(|pool| pool.lock().needs_balancing());
    while changes.next().await.is_some() {
        // A period counts only if no queue was moved or held up in it.
        let mut is_calm = false;
        while is_needed() {
            let start = Instant::now();
            local.sleep(PERIOD).await;
            let Some(pool) = pool.upgrade() else { return };
            let state = pool.lock();
            let (places, may_move) = (state.places(), state.needs_balancing());
            let may_move = may_move && state.freezes.is_empty();
            drop(state);
            let queues = places.iter().map(|place| Load::of(place, start.elapsed())).collect();
            let moves = if is_calm && may_move { plan(queues) } else { Vec::new() };
            is_calm = moves.is_empty() && may_move;
            for (index, cpu) in moves {
                let PlacedQueue { device, queue, cpu: from, .. } = &*places[index];
                tracing::debug!("{}: queue {queue} moves from core {from} to {cpu}", device.name);
                device.send(Command::Move { queue: *queue, cpu });
            }
        }
    }
}

/// One queue's use of its core.
struct Load<'a> {
    cpu: usize,
    share: f64,
    choices: &'a BTreeMap<usize, Distance>,
}

impl<'a> Load<'a> {
    fn of(place: &'a Arc<PlacedQueue>, period: Duration) -> Self {
        let total = u64::try_from(place.group.busy_time().as_nanos()).unwrap_or(u64::MAX);
        let busy = Duration::from_nanos(total.saturating_sub(place.counted.swap(total, Relaxed)));
        Self { cpu: place.cpu, share: busy.div_duration_f64(period), choices: &place.choices }
    }

    /// How much better the queue would run on `cpu`, if at all.
    fn gain(&self, cpu: usize, cores: &BTreeMap<usize, f64>) -> Option<f64> {
        let [here, there] = [self.cpu, cpu].map(|cpu| cores.get(&cpu).copied().unwrap_or(0.0));
        let (near, far) = (self.choices.get(&self.cpu)?, self.choices.get(&cpu)?);
        let limit = if far > near { SATURATED } else { LOADED };
        let gap = here - there;
        // A queue that is most of the gap would only take the overload with it.
        let relieves = here >= limit && gap >= UNEVEN && self.share <= gap * 0.8;
        let comes_home = far < near && there + self.share <= ROOMY;
        let evening = self.share.min(gap - self.share).max(0.0);
        (self.share >= SLIGHT && (relieves || comes_home))
            .then(|| f64::from(*near) - f64::from(*far) + evening)
    }
}

/// Which of `queues` to move, each at most once, and to which CPU.
fn plan(queues: Vec<Load>) -> Vec<(usize, usize)> {
    let mut cores = BTreeMap::new();
    queues.iter().for_each(|queue| *cores.entry(queue.cpu).or_default() += queue.share);
    let mut queues: Vec<_> = queues.into_iter().enumerate().collect();
    let mut moves = Vec::new();
    while moves.len() < MOST_MOVES {
        let options = queues.iter().enumerate().flat_map(|(at, (_, queue))| {
            let cores = &cores;
            queue.choices.keys().filter_map(move |&cpu| Some((queue.gain(cpu, cores)?, at, cpu)))
        });
        let Some((_, at, cpu)) = options.max_by(|a, b| a.0.total_cmp(&b.0)) else { break };
        let (index, queue) = queues.remove(at);
        *cores.entry(queue.cpu).or_default() -= queue.share;
        *cores.entry(cpu).or_default() += queue.share;
        moves.push((index, cpu));
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each queue's CPU and share, where CPU `n` is at `distances[n]`.
    fn moves(distances: &[Distance], queues: &[(usize, f64)]) -> Vec<(usize, usize)> {
        let choices = &distances.iter().copied().enumerate().collect();
        plan(queues.iter().map(|&(cpu, share)| Load { cpu, share, choices }).collect())
    }

    #[test]
    fn two_busy_queues_on_one_core_are_parted() {
        assert_eq!(moves(&[0, 0], &[(0, 0.5), (1, 0.0), (0, 0.45)]).len(), 1);
    }

    #[test]
    fn a_queue_that_fills_a_core_is_left_alone_and_its_neighbour_leaves() {
        assert_eq!(moves(&[0, 0], &[(0, 1.0)]), []);
        assert_eq!(moves(&[0, 0], &[(0, 0.9), (0, 0.1)]), [(1, 1)]);
    }

    #[test]
    fn nothing_moves_while_every_core_has_room_or_none_has() {
        assert_eq!(moves(&[0, 0], &[(0, 0.3), (0, 0.3)]), []);
        assert_eq!(moves(&[0, 0], &[(0, 0.5), (0, 0.5), (1, 0.9)]), []);
    }

    #[test]
    fn many_small_queues_move_a_few_at_a_time() {
        assert_eq!(moves(&[0, 0], &[(0, 0.0135); 72]).len(), MOST_MOVES);
    }

    #[test]
    fn a_near_core_is_preferred_and_a_far_one_relieves_only_a_saturated_one() {
        assert_eq!(moves(&[0, 2, 0], &[(0, 0.6), (0, 0.35), (2, 0.2)]), [(1, 2)]);
        assert_eq!(moves(&[0, 2], &[(0, 0.4), (0, 0.4)]), []);
        assert_eq!(moves(&[0, 2], &[(0, 0.7), (0, 0.3)]).len(), 1);
    }

    #[test]
    fn a_queue_returns_to_its_node_once_there_is_room() {
        assert_eq!(moves(&[0, 2], &[(0, 0.5), (1, 0.3)]), []);
        assert_eq!(moves(&[0, 2], &[(0, 0.2), (1, 0.3)]), [(1, 0)]);
    }

    #[test]
    fn any_steady_load_comes_to_rest() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..500 {
            let distances: Vec<_> = (0..rng.usize(2..6)).map(|_| rng.u8(..3)).collect();
            let queue = |_| (rng.usize(..distances.len()), rng.f64().powi(3));
            let mut queues: Vec<_> = (0..12).map(queue).collect();
            let settled = (0..20).any(|_| {
                let moves = moves(&distances, &queues);
                moves.iter().for_each(|&(index, cpu)| queues[index].0 = cpu);
                moves.is_empty()
            });
            assert!(settled, "{distances:?} {queues:?}");
        }
    }
}
