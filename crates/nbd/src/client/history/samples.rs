//! Checksums of a few recent writes. The unflushed ones tell whether a server has lost its
//! cache, and the others whether it still has the same disk.
//!
//! A sample covers what a write puts in its first page. Each page has one slot that it can use, so
//! that a change finds the samples that it outdates without a search.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::record::{Field, Flag, Record, SLOT_WORDS, SLOTS};
use super::{SECTOR, checksum};
use crate::wire::{Order, command};

const PAGE: u64 = ZEROS.len() as u64;
static ZEROS: [u8; 4096] = [0; 4096];

/// The indices of the words of a slot that change by themselves.
const PLACE: usize = 0;
const SUM: usize = 1;
const FLUSH: usize = 2;

/// The flush number of a write that has not been answered.
const PENDING: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// The offset plus the number of sectors, or 0 in an empty slot.
    place: u64,
    pub(super) sum: u64,
    /// The number of the flush that makes the write durable.
    pub(super) flush: u64,
    period: u64,
    /// The checksum that was durable there before this write, or 0, and the period of that.
    before: u64,
    before_period: u64,
}

impl Sample {
    /// The read that fetches the sampled bytes.
    pub(super) fn order(&self) -> Order {
        let range = range_of(self.place);
        let len = u32::try_from(range.end - range.start).unwrap_or(0);
        Order { command: command::READ, flags: 0, offset: range.start, len }
    }
}

#[inline]
fn range_of(place: u64) -> Range<u64> {
    let sectors = place % SECTOR as u64;
    place - sectors..(place - sectors).saturating_add(PAGE.min(sectors * SECTOR as u64))
}

/// Where a change is sampled, and how many bytes.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "it is at most a page")]
fn place_of(order: Order) -> (u64, usize) {
    let len = u64::from(order.len).min(PAGE - order.offset % PAGE);
    (order.offset + len / SECTOR as u64, len as usize)
}

/// Fibonacci hashing spreads the writes of any stride.
#[inline]
fn slot_of(offset: u64) -> usize {
    ((offset / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOTS.ilog2())) as usize
}

/// The checksum of as many zeros as a sample covers.
pub(super) fn blank_sum(sample: &Sample) -> u64 {
    checksum(&ZEROS[..sample.order().len as usize])
}

pub(super) struct Samples {
    pub(super) record: Record,
}

impl Samples {
    pub(super) fn new(record: Record) -> Self {
        Self { record }
    }

    /// Opens the file of samples, or makes it.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let this = Self::new(Record::open(path)?);
        let boot = checksum(durable_file::boot_id_line()?.as_bytes());
        if this.record.get(Field::Boot) != boot {
            this.keep_only_flushed();
            this.record.put(Field::Boot, boot);
        }
        Ok(this)
    }

    /// No guest outlives its host, so after a reboot none is owed its unflushed writes. The flushed
    /// ones still tell a blank disk from the right one.
    fn keep_only_flushed(&self) {
        for slot in (0..SLOTS).filter(|&slot| !self.is_durable(&self.get(slot))) {
            self.record.set_word(slot, PLACE, 0);
        }
        self.record.set(Flag::WritesLost, false);
        self.record.set(Flag::AbandonedWrites, false);
        // The file's pages may have been written back at different times.
        let periods = self.all().map(|sample| sample.period);
        self.record.put(Field::Period, periods.fold(self.record.get(Field::Period), u64::max));
    }

    #[inline]
    fn get(&self, slot: usize) -> Sample {
        let [place, sum, flush, period, before, before_period]: [u64; SLOT_WORDS] =
            std::array::from_fn(|index| self.record.word(slot, index));
        Sample { place, sum, flush, period, before, before_period }
    }

    /// The samples whose writes have been answered.
    pub(super) fn all(&self) -> impl Iterator<Item = Sample> {
        let all = (0..SLOTS).map(|slot| self.get(slot));
        all.filter(|sample| sample.order().len > 0 && sample.flush != PENDING)
    }

    #[inline]
    pub(super) fn is_durable(&self, sample: &Sample) -> bool {
        sample.flush <= self.record.get(Field::Flushed)
    }

    pub(super) fn has_unflushed(&self) -> bool {
        self.all().any(|sample| !self.is_durable(&sample))
    }

    /// The checksums that a sample's place can have whatever the server has lost, if those are
    /// known, and the period since which no one else must have written it.
    pub(super) fn expected(&self, sample: &Sample) -> Option<([u64; 2], u64)> {
        match self.is_durable(sample) {
            true => Some(([sample.sum; 2], sample.period)),
            false if sample.before == 0 => None,
            false => Some(([sample.sum, sample.before], sample.before_period)),
        }
    }

    /// Takes up the record of the last process, whose unanswered writes may or may not have landed.
    pub(super) fn resume(&mut self) {
        for slot in (0..SLOTS).filter(|&slot| self.record.word(slot, FLUSH) == PENDING) {
            self.record.set_word(slot, PLACE, 0);
        }
        self.begin_period();
    }

    pub(super) fn begin_period(&mut self) {
        self.record.put(Field::Period, self.record.get(Field::Period).wrapping_add(1));
    }

    /// Empties the slots whose samples overlap `range`, but for one.
    #[inline]
    pub(super) fn clear(&mut self, range: &Range<u64>, spared: Option<usize>) {
        let clear = |slot| {
            let sampled = range_of(self.record.word(slot, PLACE));
            if sampled.start < range.end && range.start < sampled.end && Some(slot) != spared {
                self.record.set_word(slot, PLACE, 0);
            }
        };
        let pages = range.start / PAGE..range.end.div_ceil(PAGE);
        if pages.end.saturating_sub(pages.start) < SLOTS as u64 {
            pages.map(|page| slot_of(page * PAGE)).for_each(clear);
        } else {
            (0..SLOTS).for_each(clear);
        }
    }

    /// Notes a change that is being sent, and returns the checksum of its sample.
    #[inline]
    pub(super) fn begin(&mut self, order: Order, data: &[u8], is_sampled: bool) -> u64 {
        let (slot, (place, len)) = (slot_of(order.offset), place_of(order));
        let old = self.get(slot);
        self.clear(&order.range(), None);
        if !is_sampled || order.command == command::TRIM {
            return 0;
        }
        let sum = checksum(data.get(..len).unwrap_or(&ZEROS[..len]));
        let before = if old.place == place && self.is_durable(&old) { old.sum } else { 0 };
        let words = [place, sum, PENDING, self.record.get(Field::Period), before, old.period];
        self.record.set_word(slot, PLACE, 0);
        (0..SLOT_WORDS).rev().for_each(|index| self.record.set_word(slot, index, words[index]));
        sum
    }

    /// Notes the end of a change, with what [`begin`](Self::begin) gave if it has succeeded. It may
    /// have landed after a write that was sent later, so it outdates that one's sample too.
    #[inline]
    pub(super) fn settle(&mut self, order: Order, sum: Option<u64>, is_durable: bool) {
        let slot = slot_of(order.offset);
        let is_own = self.record.word(slot, PLACE) == place_of(order).0
            && Some(self.record.word(slot, SUM)) == sum;
        self.clear(&order.range(), is_own.then_some(slot));
        if is_own {
            let next = self.record.get(Field::Flushes).wrapping_add(1);
            let flush = if is_durable { self.record.get(Field::Flushed) } else { next };
            self.record.set_word(slot, FLUSH, flush);
        }
    }

    pub(super) fn begin_flush(&mut self) {
        self.record.put(Field::Flushes, self.record.get(Field::Flushes).wrapping_add(1));
    }

    pub(super) fn end_flush(&mut self) {
        self.record.put(Field::Flushed, self.record.get(Field::Flushes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_its_words_where_the_format_says() {
        let mut samples = Samples::new(Record::in_memory().unwrap());
        let order = Order { command: command::WRITE, flags: 0, offset: 4096 + 512, len: 8192 };
        let write = |samples: &mut Samples, byte| {
            let sum = samples.begin(order, &[byte; 8192], true);
            samples.settle(order, Some(sum), false);
            samples.begin_period();
        };
        samples.begin_period();
        write(&mut samples, 1);
        samples.begin_flush();
        samples.end_flush();
        write(&mut samples, 2);

        let (words, sum) = (samples.record.words(), |byte| checksum(&[byte; 3584]));
        assert_eq!(words[..6], [0, 1, 1, 3, 0, 0]);
        assert_eq!(words[6 + 79 * 6..][..6], [4096 + 512 + 7, sum(2), 2, 2, sum(1), 1]);
    }
}
