//! Judging the disk behind a new connection, before anything is written to it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use super::lease::Lease;
use super::record::{Field, Flag};
use super::samples::{Sample, blank_sum};
use super::{History, checksum};
use crate::wire::Order;

/// The most samples that are read only to recognise the disk.
pub(super) const WITNESSES: usize = 16;

/// The data of the reads that succeeded, by offset and length.
pub(in crate::client) type ProbeResults = BTreeMap<(u64, u32), Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::client) enum Verdict {
    /// Nothing speaks against using the disk.
    Same,
    /// A lease's blocks could not be read.
    Unreadable,
    /// A lease is another writer's. The unflushed changes have been dropped.
    Taken,
    /// Flushed writes are not there. The unflushed changes are kept for the right disk.
    Other,
}

pub(super) fn sum_at(results: &ProbeResults, sample: &Sample) -> Option<u64> {
    let order = sample.order();
    results.get(&(order.offset, order.len)).map(|data| checksum(data))
}

impl History {
    /// The newest samples that tell which disk this is, with what each expects and its period.
    pub(super) fn witnesses(&self) -> Vec<(Sample, [u64; 2], u64)> {
        if self.is_trusting || self.samples.record.has(Flag::Leased) {
            return Vec::new();
        }
        let expect = |it| self.samples.expected(&it).map(|(sums, period)| (it, sums, period));
        let mut all: Vec<_> = self.samples.all().filter_map(expect).collect();
        all.sort_by_key(|(sample, _, period)| Reverse((*period, sample.flush)));
        all.truncate(WITNESSES);
        all
    }

    /// The samples of the writes that the last process had not flushed.
    fn left_unflushed(&self) -> impl Iterator<Item = Sample> {
        let are_any = self.is_inherited || self.is_restored;
        self.samples.all().filter(move |sample| are_any && !self.samples.is_durable(sample))
    }

    /// The reads whose results [`judge`](Self::judge) needs.
    pub(in crate::client) fn probes(&self) -> Vec<Order> {
        let samples = self.witnesses().into_iter().map(|it| it.0).chain(self.left_unflushed());
        self.leases.iter().map(Lease::order).chain(samples.map(|sample| sample.order())).collect()
    }

    pub(in crate::client) fn judge(&mut self, results: &ProbeResults) -> io::Result<Verdict> {
        let mut is_taken = false;
        for lease in &mut self.leases {
            let read = lease.order();
            let Some(found) = results.get(&(read.offset, read.len)) else {
                return Ok(Verdict::Unreadable);
            };
            if !lease.accepts(found) {
                is_taken = true;
            } else if self.unflushed.is_empty() {
                lease.confirm(read, found);
            }
        }
        if is_taken {
            // The unflushed changes do not say whose they are, so one lease costs all of them.
            if self.reset()? {
                self.note_loss();
            }
            return Ok(if self.holds_lease() { Verdict::Taken } else { Verdict::Same });
        }
        let witnesses = self.witnesses();
        let is_other = self.is_other(&witnesses, results);
        self.samples.record.set(Flag::Refused, is_other);
        if is_other {
            return Ok(Verdict::Other);
        }
        // With nothing to go by, other data than ours may be what another writer has put there.
        let is_unknown = witnesses.is_empty() && self.leases.is_empty();
        let is_lost = |sample: Sample| match sum_at(results, &sample) {
            Some(sum) if sum == sample.sum => false,
            found => self.is_inherited || is_unknown && found != Some(blank_sum(&sample)),
        };
        if self.left_unflushed().any(is_lost) {
            self.lose_inherited();
        }
        Ok(Verdict::Same)
    }

    /// While the device had no user, its guest may have run elsewhere and changed anything. Then
    /// only a blank disk is refused, unless there are changes to replay.
    fn is_other(&self, witnesses: &[(Sample, [u64; 2], u64)], results: &ProbeResults) -> bool {
        let Some(&(_, _, newest)) = witnesses.first() else { return false };
        let is_strict = newest == self.samples.record.get(Field::Period)
            || self.samples.record.has(Flag::Refused)
            || self.was_left && !self.unflushed.is_empty();
        let has_changed = witnesses.iter().any(|(sample, sums, period)| {
            *period == newest && sum_at(results, sample).is_some_and(|sum| !sums.contains(&sum))
        });
        let with_data = witnesses.iter().filter(|(it, sums, _)| !sums.contains(&blank_sum(it)));
        let mut with_data = with_data.map(|it| &it.0).peekable();
        let is_blank = with_data.peek().is_some()
            && with_data.all(|sample| sum_at(results, sample) == Some(blank_sum(sample)));
        is_strict && has_changed || is_blank
    }
}
