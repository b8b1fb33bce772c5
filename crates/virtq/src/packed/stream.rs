//! A packed ring under a [`Stream`](crate::Stream).

use std::sync::atomic::Ordering::Release;

use guest_mem::{DirtyLog, GuestAddr, Span, View};

use super::{Cursor, DESCRIPTORS_PER_LINE, Packed};
use crate::RingError;
use crate::descriptor::{Cell, Descriptor};
use crate::queue::Ring;
use crate::stream::{Entry, Fetched};

/// Reading a line that the driver is yet to fill takes it from the driver. So a fetch looks only as
/// far ahead as the last release reached, and then this many lines ahead of itself.
const LINES_AHEAD: usize = 4;

impl Packed {
    #[inline(always)]
    pub(crate) fn fetch(
        &mut self,
        more: usize,
        fetched: &mut Fetched,
        memory: &View,
        mut found: impl FnMut(Span<'_>),
    ) -> Result<(), RingError> {
        if !self.has_available() {
            return Ok(());
        }
        let (ring, mut at, mut vacant) = (&self.ring, self.next_avail, self.vacant);
        for line in 1..=(self.last_release.min(more) / DESCRIPTORS_PER_LINE).max(LINES_AHEAD) {
            ring.prefetch(at.index() + line * DESCRIPTORS_PER_LINE);
        }
        let mut result = Ok(());
        for _ in 0..more {
            let descriptor = Descriptor::load(&ring[at.index()]);
            let flags = descriptor.packed_flags();
            if !at.sees_available(flags) || vacant == 0 {
                break;
            }
            if at.index().is_multiple_of(DESCRIPTORS_PER_LINE) {
                ring.prefetch(at.index() + LINES_AHEAD * DESCRIPTORS_PER_LINE);
            }
            if flags.is_plain(fetched.writable)
                && let Some(span) = fetched.push_plain(descriptor.packed_id(), descriptor)
            {
                found(span);
                (at, vacant) = (at.advanced(1), vacant - 1);
                continue;
            }
            let mut next = at;
            let load = move || {
                let descriptor = Descriptor::load(&ring[next.index()]);
                next = next.advanced(1);
                descriptor
            };
            let indirect = self.indirect;
            match fetched
                .push_walked(move |chain| Self::walk(indirect, vacant, chain, memory, load))
            {
                Ok(Some((slots, span))) => {
                    found(span);
                    (at, vacant) = (at.advanced(slots), vacant - slots);
                }
                other => {
                    result = other.map(drop);
                    break;
                }
            }
        }
        (self.next_avail, self.vacant) = (at, vacant);
        result
    }

    /// Marks every place as used, also those that the driver skips, from the last to the first.
    /// The driver polls the first, so it sees all or nothing, and `find_position` relies on both.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "a ring's size fits")]
    pub(crate) fn release(&mut self, entries: &[Entry], batches: bool, dirty: Option<&DirtyLog>) {
        let slots: u16 = entries.iter().map(|entry| entry.slots).sum();
        let start = self.next_used;
        self.next_used = start.advanced(slots);
        (self.next_avail, self.vacant) = (self.next_used, self.ring.len() as u16);
        self.unannounced = self.unannounced.saturating_add(slots.into());
        let Some(last) = entries.last() else { return };
        self.last_release = slots.into();

        let (ring, mut at) = (&self.ring[..], self.next_used);
        for entry in entries.iter().rev() {
            let id = if batches { last.id } else { entry.id };
            at = at.previous();
            set_used(ring, at, id, entry.written);
            for _ in 1..entry.slots {
                at = at.previous();
                set_used(ring, at, id, entry.written);
            }
        }
        if let Some(dirty) = dirty {
            self.mark(dirty, start, slots);
        }
    }

    pub(super) fn mark(&self, dirty: &DirtyLog, start: Cursor, slots: u16) {
        for nth in 0..slots {
            let offset = (start.advanced(nth).index() * size_of::<Cell>()) as u64;
            dirty.mark(GuestAddr(self.areas.descriptors.0 + offset), size_of::<Cell>());
        }
    }
}

#[inline(always)]
pub(super) fn set_used(ring: &[Cell], at: Cursor, id: u16, written: u32) {
    let rest = Descriptor::packed_rest(written, id, at.used_flags(written > 0));
    ring[at.index()][1].store(rest.to_le(), Release);
}
