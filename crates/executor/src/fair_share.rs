//! Equal time for the groups that want a core, whatever one of their polls costs.
//!
//! Each group has an account of the time that it has had while others wanted the core too. One that
//! is well ahead of the least served sits out. A core with one busy group keeps no accounts.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::SchedulingGroup;

/// How far ahead a group may get before it sits out, in nanoseconds.
const SLACK: u64 = 50_000;

/// How far behind a group is counted after a pause, and so the most that it can save up.
const CREDIT: u64 = 1_000_000;

/// A longer poll was probably preempted, which is not its group's doing.
const LONGEST_POLL: Duration = Duration::from_millis(1);

/// Reading the clock costs as much as a frame. So polls that are likely to be shorter than this
/// are timed in only one of [`SAMPLING`] turns, at random.
pub(crate) const SLOW_POLL: Duration = Duration::from_micros(4);
const SAMPLING: u32 = 8;

/// Accounts are kept for this long after groups last contended. Otherwise one group's work during
/// another's short pause would be free.
const CONTENTION_WINDOW: Duration = Duration::from_millis(1);

/// The groups that wanted the core in one turn.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The identity of the first group, and the least account of all.
    least: Option<(usize, u64)>,
    is_contended: bool,
}

#[derive(Default)]
pub(crate) struct FairShare {
    demand: Cell<Demand>,
    /// A group whose account is over this sits out the turn.
    ceiling: u64,
    /// The highest that the least account has been, or more if the core has been kept idle.
    pace: u64,
    /// When groups last contended, until [`CONTENTION_WINDOW`] has passed.
    contended_at: Option<Instant>,
    /// Whether a group has sat out this turn.
    has_held: Cell<bool>,
    is_sampled: bool,
    random: u32,
}

impl FairShare {
    #[inline]
    pub(crate) fn begin_turn(&mut self, now: Instant, has_worked: bool) {
        let Demand { least, is_contended } = self.demand.take();
        // If the core idles while a group is held back, the idle time is taken off that group's
        // lead. In a chain of VMs all others wait for that group, and would never catch up with it.
        if let Some(then) = self.contended_at.filter(|_| self.has_held.take() && !has_worked) {
            self.pace += u64::from((now - then).min(LONGEST_POLL).subsec_nanos());
        }
        let least = least.map_or(0, |(_, account)| account);
        self.pace = self.pace.max(least);
        if is_contended {
            (self.ceiling, self.contended_at) = (least + SLACK, Some(now));
        } else {
            self.ceiling = u64::MAX;
            self.contended_at.take_if(|contended_at| now - *contended_at > CONTENTION_WINDOW);
        }
        if self.contended_at.is_some() {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            self.is_sampled = self.random < u32::MAX / SAMPLING;
        }
    }

    #[inline]
    pub(crate) fn is_ahead(&self, group: &SchedulingGroup) -> bool {
        let is_ahead = group.account() > self.ceiling;
        self.has_held.update(|has_held| has_held | is_ahead);
        is_ahead
    }

    /// If the next poll is to be timed, how many it stands for.
    #[inline]
    pub(crate) fn weight(&self, is_slow: bool) -> Option<u32> {
        let weight = if is_slow { Some(1) } else { self.is_sampled.then_some(SAMPLING) };
        self.contended_at.and(weight)
    }

    /// Notes that `group` has work, or may have.
    #[inline]
    pub(crate) fn wanted_by(&self, group: &SchedulingGroup) {
        let (id, account) = (group.id(), group.account().max(self.pace.saturating_sub(CREDIT)));
        group.set_account(account);
        let Demand { least, is_contended } = self.demand.get();
        let (first, least) = least.unwrap_or((id, account));
        let is_contended = is_contended || first != id;
        self.demand.set(Demand { least: Some((first, least.min(account))), is_contended });
    }

    pub(crate) fn charge(&self, group: &SchedulingGroup, time: Duration, weight: u32) {
        let nanos = u64::from(time.min(LONGEST_POLL).subsec_nanos()) * u64::from(weight);
        group.set_account(group.account() + nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that each group gets, when one of its polls takes this many microseconds.
    fn contend<const N: usize>(
        shares: &mut FairShare,
        groups: [(&SchedulingGroup, u64); N],
    ) -> [u64; N] {
        let mut had = [0; N];
        while had.iter().sum::<u64>() < 1_000_000 {
            shares.begin_turn(Instant::now(), true);
            for (&(group, cost), had) in groups.iter().zip(&mut had) {
                if !shares.is_ahead(group) {
                    *had += cost;
                    let time = Duration::from_micros(cost);
                    if let Some(weight) = shares.weight(time > SLOW_POLL) {
                        shares.charge(group, time, weight);
                    }
                }
                shares.wanted_by(group);
            }
        }
        had
    }

    #[test]
    fn groups_get_equal_time_whatever_a_poll_costs_and_whenever_they_came() {
        let (mut shares, [a, b, late]) = (FairShare::default(), <[SchedulingGroup; 3]>::default());
        let had = contend(&mut shares, [(&a, 2), (&b, 40)]);
        assert!(had.iter().all(|&time| time > 475_000), "{had:?}");
        let had = contend(&mut shares, [(&a, 2), (&b, 40), (&late, 7)]);
        assert!(had.iter().all(|&time| time > 310_000), "{had:?}");
    }

    #[test]
    fn idle_time_is_taken_off_the_lead_of_one_that_is_held_back() {
        let (mut shares, [ahead, waiting]) =
            (FairShare::default(), <[SchedulingGroup; 2]>::default());
        ahead.set_account(500_000);
        let start = Instant::now();
        let mut held = (0..10_000).filter(|&micros| {
            shares.begin_turn(start + Duration::from_micros(micros), false);
            [&ahead, &waiting].into_iter().for_each(|group| shares.wanted_by(group));
            shares.is_ahead(&ahead)
        });
        assert!(held.nth(1400).is_some() && held.count() < 100);
    }

    #[test]
    fn a_group_alone_is_never_timed_or_held_back() {
        let (mut shares, group) = (FairShare::default(), SchedulingGroup::default());
        group.set_account(u64::MAX / 2);
        for _ in 0..100 {
            shares.begin_turn(Instant::now(), true);
            assert!(shares.weight(true).is_none() && !shares.is_ahead(&group));
            shares.wanted_by(&group);
        }
    }
}
