//! A packed ring under a [`Stream`](crate::Stream).

use std::sync::atomic::Ordering::Release;

use guest_mem::{DirtyLog, GuestAddr, Span, View};

use super::{Cursor, DESCRIPTORS_PER_LINE, Packed};
use crate::RingError;
use crate::descriptor::{Cell, Descriptor, Flags};
use crate::fetched::{Entry, Fetched};
use crate::ring::Ring;

/// Reading a line that the driver is yet to fill takes it from the driver. So a fetch looks only as
/// far ahead as the last release reached, and then this many lines ahead of itself.
const LINES_AHEAD: usize = 4;

#[expect(clippy::cast_possible_truncation, reason = "a ring's size fits")]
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
        let (mut left, mut result) = (more, Ok(()));
        let kind = Flags::plain(fetched.writable);
        while left > 0 && vacant > 0 {
            let (start, lap) = (at.index(), &ring[at.index()..]);
            let (run, (mask, wanted)) =
                (&lap[..left.min(vacant.into()).min(lap.len())], at.offer_of(kind));
            let nth_chain = move |nth: usize| {
                let descriptor = Descriptor::load(run.get(nth)?);
                let is_plain = descriptor.packed_flags().0 & mask == wanted;
                is_plain.then(|| {
                    ring.prefetch(start + nth + LINES_AHEAD * DESCRIPTORS_PER_LINE);
                    (descriptor.packed_id(), descriptor)
                })
            };
            if let count @ 1.. = fetched.push_run(run.len(), nth_chain, &mut found) {
                (at, vacant, left) =
                    (at.advanced(count as u16), vacant - count as u16, left - count);
                continue;
            }
            if !at.sees_available(Descriptor::load(&lap[0]).packed_flags()) {
                break;
            }
            ring.prefetch(start + LINES_AHEAD * DESCRIPTORS_PER_LINE);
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
                    (at, vacant, left) = (at.advanced(slots), vacant - slots, left - 1);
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
    pub(crate) fn release(
        &mut self,
        entries: &[Entry],
        are_plain: bool,
        batches: bool,
        dirty: Option<&DirtyLog>,
    ) {
        let slots: u16 = match are_plain {
            true => entries.len() as u16,
            false => entries.iter().map(|entry| entry.slots()).sum(),
        };
        let start = self.next_used;
        self.next_used = start.advanced(slots);
        (self.next_avail, self.vacant) = (self.next_used, self.ring.len() as u16);
        self.unsignalled = self.unsignalled.saturating_add(slots.into());
        let Some(last) = entries.last() else { return };
        self.last_release = slots.into();

        let (ring, mut at) = (&self.ring[..], self.next_used);
        if are_plain && start.index() + entries.len() <= ring.len() {
            let places = ring[start.index()..][..entries.len()].iter().zip(entries).rev();
            if batches {
                let rest = used(start, last.id(), 0);
                places.for_each(|([_, place], _)| place.store(rest, Release));
            } else {
                for ([_, place], entry) in places {
                    place.store(used(start, entry.id(), entry.written()), Release);
                }
            }
        } else {
            for entry in entries.iter().rev() {
                let id = if batches { last.id() } else { entry.id() };
                for _ in 0..entry.slots() {
                    at = at.previous();
                    set_used(ring, at, id, entry.written());
                }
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

/// The second half of a descriptor that is used in the lap of `at`.
#[inline(always)]
fn used(at: Cursor, id: u16, written: u32) -> u64 {
    Descriptor::packed_rest(written, id, at.used_flags(written > 0)).to_le()
}

#[inline(always)]
pub(super) fn set_used(ring: &[Cell], at: Cursor, id: u16, written: u32) {
    ring[at.index()][1].store(used(at, id, written), Release);
}
