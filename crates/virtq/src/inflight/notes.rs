//! Words that a device keeps in the in-flight log, about the disks that its guest has.
//!
//! They take the spare words of the headers, and then whatever follows the last queue.

use std::sync::atomic::AtomicU64;

use guest_mem::Shared;

use super::{DEVICE_STATE, HEADER_WORDS, InflightRegion, PROGRESS, get, set};
use crate::token::checksum;

const VERSION: u64 = 1;

impl InflightRegion {
    /// The bytes to add to the [size](Self::size) of a new region, for notes on a thousand disks.
    #[doc(hidden)]
    pub const NOTES_BYTES: usize = 32 << 10;

    /// The notes that were last [set](Self::set_notes). There are none in a new region, and in a
    /// damaged one.
    #[doc(hidden)]
    pub fn notes(&self) -> Vec<u64> {
        let parts = self.note_parts();
        let mut words = parts.iter().flat_map(|part| part.iter()).map(get);
        let first = words.next().unwrap_or(0);
        let notes: Vec<_> = words.take((first >> 16 & 0xffff) as usize).collect();
        if first == header(&notes) { notes } else { Vec::new() }
    }

    /// The most words that [`set_notes`](Self::set_notes) keeps.
    #[doc(hidden)]
    pub fn notes_room(&self) -> usize {
        self.note_parts().iter().map(|part| part.len()).sum::<usize>().saturating_sub(1)
    }

    /// Keeps these words across a crash.
    #[doc(hidden)]
    pub fn set_notes(&self, notes: &[u64]) {
        let parts = self.note_parts();
        let values = [header(notes)].into_iter().chain(notes.iter().copied());
        parts.iter().flat_map(|part| part.iter()).zip(values).for_each(|(word, it)| set(word, it));
    }

    fn note_parts(&self) -> Vec<Shared<AtomicU64>> {
        let spare = |start: usize, last_used: usize| {
            (start + (last_used + 1) * size_of::<u64>(), HEADER_WORDS - last_used - 1)
        };
        let queues = (0..self.queues).map(|nth| spare(Self::size(nth, self.queue_size), PROGRESS));
        let end = Self::size(self.queues, self.queue_size);
        let rest = (self.mapping.size() - end).min(Self::NOTES_BYTES) / size_of::<u64>();
        let parts = [spare(0, DEVICE_STATE)].into_iter().chain(queues).chain([(end, rest)]);
        parts.filter_map(|(start, words)| Shared::new(&self.mapping, start, words).ok()).collect()
    }
}

fn header(notes: &[u64]) -> u64 {
    VERSION | (notes.len() as u64) << 16 | u64::from(checksum(0, notes)) << 32
}
