//! Rates and percentiles between two samples.

use std::collections::BTreeMap;
use std::time::Instant;

use control_api::methods::{STATS, STATUS};
use control_api::stats::{CoreStats, Counters, DiskStats, Latency};
use control_api::{ReportOf, Stats, Status};

use crate::remote::{Remote, RemoteError};
use crate::tables::other_counters;

/// The daemon at one moment.
pub(super) struct Sample {
    pub(super) status: Status,
    pub(super) stats: Stats,
    pub(super) taken: Instant,
}

impl Sample {
    pub(super) fn fetch(remote: &Remote) -> Result<Self, RemoteError> {
        let (status, stats) = (remote.report(STATUS)?, remote.report(STATS)?);
        Ok(Self { status, stats, taken: Instant::now() })
    }
}

pub(super) struct Interval<'a> {
    /// The earlier counters, unless they were another process's.
    before: Option<&'a Stats>,
    pub(super) now: &'a Sample,
    pub(super) seconds: f64,
}

/// A report's counters at both ends of an interval. What is absent counts as zeros.
pub(super) struct Change<'a, T> {
    before: Option<&'a T>,
    now: Option<&'a T>,
    seconds: f64,
}

impl<'a> Interval<'a> {
    pub(super) fn new(before: &'a Sample, now: &'a Sample) -> Self {
        let seconds = now.taken.saturating_duration_since(before.taken).as_secs_f64();
        let before = (before.status.pid == now.status.pid).then_some(&before.stats);
        Self { before, now, seconds }
    }

    fn change<T>(&self, find: impl Fn(&'a Stats) -> Option<&'a T>) -> Change<'a, T> {
        let (before, now) = (self.before.and_then(&find), find(&self.now.stats));
        Change { before, now, seconds: self.seconds }
    }

    pub(super) fn core(&self, cpu: usize) -> Change<'a, CoreStats> {
        self.change(|stats| stats.cores.iter().find(|core| core.cpu == cpu))
    }

    /// A resource's counters, if they are a `T`.
    pub(super) fn of<T: ReportOf<Counters>>(&self, section: &str, name: &str) -> Change<'a, T> {
        self.change(|stats| T::of(stats.resources.get(section, name)?))
    }

    /// A resource's disks, each with its address if it is a LUN.
    pub(super) fn disks(
        &self,
        section: &str,
        name: &str,
    ) -> Vec<(Option<String>, Change<'a, DiskStats>)> {
        let Change { before, now, seconds } = self.change(|it| it.resources.get(section, name));
        let earlier: BTreeMap<_, _> = before.into_iter().flat_map(Counters::disks).collect();
        let change = |(lun, disk)| {
            let before = earlier.get(&lun).copied();
            (lun, Change { before, now: Some(disk), seconds })
        };
        now.into_iter().flat_map(Counters::disks).map(change).collect()
    }

    /// The rates of a resource's counters that have no column.
    pub(super) fn other_rates(&self, section: &str, name: &str) -> Vec<(String, f64)> {
        self.change(|stats| stats.resources.get(section, name)).rates(other_counters)
    }
}

/// How much a counter has grown. A counter that went back has started again from zero.
fn growth(before: f64, now: f64) -> f64 {
    if now >= before { now - before } else { now }
}

impl<T> Change<'_, T> {
    fn per_second(&self, before: f64, now: f64) -> f64 {
        if self.seconds > 0.0 { growth(before, now) / self.seconds } else { 0.0 }
    }

    /// A counter's value at the end of the interval.
    pub(super) fn total(&self, counter: fn(&T) -> u64) -> f64 {
        self.now.map_or(0, counter) as f64
    }

    /// A counter's growth in a second.
    pub(super) fn rate(&self, counter: fn(&T) -> u64) -> f64 {
        self.per_second(self.before.map_or(0, counter) as f64, self.total(counter))
    }

    /// The rates of those of the named `counters` that have grown, the highest first.
    pub(super) fn rates(&self, counters: fn(&T) -> Vec<(String, f64)>) -> Vec<(String, f64)> {
        let earlier: BTreeMap<_, _> = self.before.into_iter().flat_map(counters).collect();
        let rates = self.now.into_iter().flat_map(counters).map(|(name, count)| {
            let rate = self.per_second(earlier.get(&name).copied().unwrap_or_default(), count);
            (name, rate)
        });
        let mut rates: Vec<_> = rates.filter(|&(_, rate)| rate > 0.0).collect();
        rates.sort_by(|a, b| b.1.total_cmp(&a.1));
        rates
    }
}

impl Change<'_, CoreStats> {
    /// The share of the interval in which the core worked.
    pub(super) fn useful(&self) -> f64 {
        let [before, now] = [self.before, self.now].map(|it| it.map_or(0.0, |it| it.busy_seconds));
        self.per_second(before, now).min(1.0)
    }
}

/// Picks the latencies of one kind of request.
pub(super) type Operation = fn(&DiskStats) -> &Latency;

impl Change<'_, DiskStats> {
    /// The nanoseconds that `fraction` of the interval's `operations` stayed under, if there were any.
    pub(super) fn percentile(&self, operations: &[Operation], fraction: f64) -> Option<f64> {
        let requests = |buckets: &[(u64, u64)]| buckets.iter().map(|it| it.1 as f64).sum::<f64>();
        let mut counts = BTreeMap::<u64, f64>::new();
        for operation in operations {
            let [before, now] = [self.before, self.now]
                .map(|disk| disk.map_or(&[][..], |disk| &operation(disk).histogram));
            let has_restarted = requests(now) < requests(before);
            let earlier: BTreeMap<_, _> =
                before.iter().copied().filter(|_| !has_restarted).collect();
            for &(end, count) in now {
                let before = earlier.get(&end).copied().unwrap_or_default();
                *counts.entry(end).or_default() += growth(before as f64, count as f64);
            }
        }
        let (wanted, mut seen) = (counts.values().sum::<f64>() * fraction, 0.0);
        counts.into_iter().find_map(|(end, count)| {
            seen += count;
            (seen > 0.0 && seen >= wanted).then_some(end as f64)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rate and the median of reads between two histograms.
    fn between(before: &[(u64, u64)], now: &[(u64, u64)], seconds: f64) -> (f64, Option<f64>) {
        let [before, now] = [before, now].map(|histogram| {
            let reads = histogram.iter().map(|(_, count)| count).sum();
            let mut disk = DiskStats { reads, ..DiskStats::default() };
            disk.latency.reads.histogram = histogram.to_vec();
            disk
        });
        let change = Change { before: Some(&before), now: Some(&now), seconds };
        (change.rate(|disk| disk.reads), change.percentile(&[|disk| &disk.latency.reads], 0.5))
    }

    #[test]
    fn only_the_requests_of_the_interval_count() {
        let now = [(100, 1001), (900, 9)];
        assert_eq!(between(&[(100, 1000)], &now, 2.0), (5.0, Some(900.0)));
        assert_eq!(between(&now, &now, 2.0), (0.0, None));
    }

    #[test]
    fn a_disk_that_was_replaced_counts_from_zero() {
        let (before, now) = ([(100, 1000), (900, 8)], [(100, 2), (900, 8)]);
        assert_eq!(between(&before, &now, 1.0), (10.0, Some(900.0)));
    }
}
