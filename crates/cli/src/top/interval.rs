//! Rates and percentiles between two samples.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use control_api::CoreStats;
use daemon::metrics::disk::{self, Disk};
use daemon::metrics::{Entry, Sample, members};

pub(super) struct Interval<'a> {
    /// None, if it was another process's: the counters have started again since.
    before: Option<&'a Sample>,
    pub(super) now: &'a Sample,
    pub(super) seconds: f64,
}

/// Some counters, at both ends of an interval.
#[derive(Clone, Copy)]
pub(super) struct Change<'a> {
    before: &'a Json,
    now: &'a Json,
    seconds: f64,
}

impl<'a> Interval<'a> {
    pub(super) fn new(before: &'a Sample, now: &'a Sample) -> Self {
        let seconds = now.taken.saturating_duration_since(before.taken).as_secs_f64();
        let before = Some(before).filter(|before| before.status.pid == now.status.pid);
        Self { before, now, seconds }
    }

    /// The share of its time that a core worked, and its sleeps a second.
    pub(super) fn core(&self, cpu: usize) -> (f64, f64) {
        let read = |sample: &Sample| {
            let CoreStats { busy_seconds, sleeps, .. } =
                *sample.stats.cores.iter().find(|core| core.cpu == cpu)?;
            Some((busy_seconds, sleeps as f64))
        };
        let (before, now) = (self.before.and_then(read), read(self.now));
        let (before, now) = (before.unwrap_or_default(), now.unwrap_or_default());
        (rate(before.0, now.0, self.seconds).min(1.0), rate(before.1, now.1, self.seconds))
    }

    pub(super) fn of(&self, entry: Entry) -> Change<'a> {
        let counters = |sample: &'a Sample| &sample.stats.sections[entry.section][entry.name];
        let before = self.before.map_or(&Json::Null, counters);
        Change { before, now: counters(self.now), seconds: self.seconds }
    }

    /// A resource's disks, each with its address if it is a LUN.
    pub(super) fn disks(&self, entry: Entry<'a>) -> Vec<(Option<String>, Change<'a>)> {
        let Change { before, now, seconds } = self.of(entry);
        let disks = |members| Disk::all_of(Entry { members, ..entry });
        let earlier: BTreeMap<_, _> = disks(before).map(|disk| (disk.lun, disk.counters)).collect();
        let change = |Disk { lun, counters }| {
            let before = earlier.get(&lun).copied().unwrap_or(&Json::Null);
            (lun, Change { before, now: counters, seconds })
        };
        disks(now).map(change).collect()
    }
}

/// A counter that went back has started again from zero.
fn growth(before: f64, now: f64) -> f64 {
    if now >= before { now - before } else { now }
}

fn rate(before: f64, now: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { growth(before, now) / seconds } else { 0.0 }
}

impl<'a> Change<'a> {
    pub(super) fn total(&self, key: &str) -> f64 {
        self.now[key].as_f64().unwrap_or_default()
    }

    pub(super) fn rate(&self, key: &str) -> f64 {
        rate(self.before[key].as_f64().unwrap_or_default(), self.total(key), self.seconds)
    }

    /// The counters in the table at `key`.
    pub(super) fn within(&self, key: &str) -> Self {
        Self { before: &self.before[key], now: &self.now[key], ..*self }
    }

    /// The rates that are not zero, highest first.
    pub(super) fn moving(&self) -> Vec<(&'a str, f64)> {
        let rates = members(self.now).map(|(key, _)| (key, self.rate(key)));
        let mut rates: Vec<_> = rates.filter(|&(_, rate)| rate > 0.0).collect();
        rates.sort_by(|a, b| b.1.total_cmp(&a.1));
        rates
    }

    /// The nanoseconds that this fraction of a disk's `operations` stayed under, if there were any.
    pub(super) fn percentile(&self, operations: &[&str], fraction: f64) -> Option<f64> {
        let mut counts = BTreeMap::<u64, f64>::new();
        for operation in operations {
            let mut earlier: BTreeMap<_, _> = disk::buckets(self.before, operation).collect();
            if self.total(operation) < self.before[operation].as_f64().unwrap_or_default() {
                earlier.clear();
            }
            for (end, count) in disk::buckets(self.now, operation) {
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
    use serde_json::json;

    use super::*;

    fn reads(histogram: &[(u64, u64)]) -> Json {
        let count: u64 = histogram.iter().map(|(_, count)| count).sum();
        json!({ "reads": count, "latency": { "reads": { "histogram": histogram } } })
    }

    #[test]
    fn only_the_requests_of_the_interval_count() {
        let (before, now) = (reads(&[(100, 1000)]), reads(&[(100, 1001), (900, 9)]));
        let change = Change { before: &before, now: &now, seconds: 2.0 };
        assert_eq!((change.rate("reads"), change.percentile(&["reads"], 0.5)), (5.0, Some(900.0)));
        assert_eq!(Change { before: &now, ..change }.percentile(&["reads"], 0.5), None);
    }

    #[test]
    fn a_disk_that_was_replaced_counts_from_zero() {
        let (before, now) = (reads(&[(100, 1000), (900, 8)]), reads(&[(100, 2), (900, 8)]));
        let change = Change { before: &before, now: &now, seconds: 1.0 };
        assert_eq!((change.rate("reads"), change.percentile(&["reads"], 0.5)), (10.0, Some(900.0)));
    }
}
