//! Recognising the disk of another device on this host, as when two servers have traded addresses.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use super::History;
use super::record::{Field, Flag, Record};
use super::samples::{Sample, Samples, blank_sum};
use super::verify::{ProbeResults, WITNESSES, sum_at};
use crate::wire::Order;

/// For each other device, the latest samples of data that it has flushed.
pub(in crate::client) struct Neighbours(Vec<Vec<Sample>>);

impl Neighbours {
    /// Reads the samples beside a device's `own`. A file that cannot be read is skipped.
    pub(in crate::client) fn of(own: &Path) -> Self {
        let files = own.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten();
        let paths = files.flatten().map(|file| file.path());
        let others = paths.filter(|path| path.extension() == own.extension() && path != own);
        Self(others.filter_map(|path| latest_data(&path)).collect())
    }

    pub(in crate::client) fn probes(&self) -> Vec<Order> {
        self.0.iter().flatten().map(Sample::order).collect()
    }

    /// Whether the disk has all the samples of one other device.
    pub(in crate::client) fn recognise(&self, results: &ProbeResults) -> bool {
        self.0.iter().any(|samples| samples.iter().all(|it| sum_at(results, it) == Some(it.sum)))
    }
}

fn latest_data(path: &Path) -> Option<Vec<Sample>> {
    let bytes = fs::read(path).ok()?;
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let samples = Samples::new(Record::in_memory().ok()?);
    samples.record.fill(words.get(Field::Flags as usize..)?);
    let is_data = |it: &Sample| samples.is_durable(it) && it.sum != blank_sum(it);
    let mut latest: Vec<_> = samples.all().filter(is_data).collect();
    latest.sort_by_key(|sample| Reverse(sample.flush));
    latest.truncate(WITNESSES);
    (!latest.is_empty()).then_some(latest)
}

impl History {
    /// The file of this device's samples, if the disk has none of the writes by which it is known.
    pub(in crate::client) fn samples_if_all_differ(
        &self,
        results: &ProbeResults,
    ) -> Option<PathBuf> {
        let witnesses = self.witnesses();
        let differs = |(it, sums, _): &(_, [u64; 2], _)| {
            sum_at(results, it).is_some_and(|sum| !sums.contains(&sum))
        };
        let all_differ = !witnesses.is_empty() && witnesses.iter().all(differs);
        self.file.as_ref().filter(|_| all_differ).map(|file| file.with_extension("samples"))
    }

    /// Accepts only the device's own disk from now on.
    pub(in crate::client) fn refuse_other_disks(&mut self) {
        self.samples.record.set(Flag::Refused, true);
    }
}
