//! A split ring under a [`Stream`](crate::Stream).

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use guest_mem::{DirtyLog, Span, View};

use super::{HEADER_BYTES, INDEX, Split, UsedElement, used_offset};
use crate::RingError;
use crate::descriptor::{Descriptor, Flags};
use crate::fetched::{Entry, Fetched};

#[expect(clippy::cast_possible_truncation, reason = "no count is above the ring's size")]
impl Split {
    #[inline(always)]
    pub(crate) fn fetch(
        &mut self,
        more: usize,
        fetched: &mut Fetched,
        memory: &View,
        mut found: impl FnMut(Span<'_>),
    ) -> Result<(), RingError> {
        let (count, start) = (self.on_offer(more)?, self.next_avail);
        let (avail, table, mask) = (&self.avail[..], &self.table[..], usize::from(self.mask));
        let head_at =
            move |nth: usize| u16::from_le(avail[(usize::from(start) + nth) & mask].load(Relaxed));
        (0..count).for_each(|nth| self.table.prefetch(head_at(nth).into()));

        let kind = Flags::plain(fetched.writable);
        let nth_chain = move |nth| {
            let head = head_at(nth);
            let descriptor = Descriptor::load(table.get(usize::from(head))?);
            (descriptor.split_flags().0 & Flags::KIND == kind.0).then_some((head, descriptor))
        };
        let run = fetched.push_run(count, nth_chain, &mut found);
        self.next_avail = start.wrapping_add(run as u16);
        for head in (run..count).map(head_at) {
            let walked =
                fetched.push_walked(|chain| self.walk(head, chain, memory).map(|()| (head, 1)));
            let Some((_, span)) = walked? else { break };
            found(span);
            self.next_avail = self.next_avail.wrapping_add(1);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn release(&mut self, entries: &[Entry], batches: bool, dirty: Option<&DirtyLog>) {
        let start = self.next_used;
        self.next_used = start.wrapping_add(entries.len() as u16);
        self.next_avail = self.next_used;
        let Some(last) = entries.len().checked_sub(1) else { return };
        let listed = if batches { &entries[last..] } else { entries };
        let (used, mask) = (&self.used[..], usize::from(self.mask));
        for (index, entry) in (usize::from(start)..).zip(listed) {
            let [head, written] = &used[index & mask];
            update(head, entry.id().into());
            update(written, entry.written());
        }
        self.used_header[INDEX].store(self.next_used.to_le(), Release);
        self.unsignalled = self.unsignalled.saturating_add(entries.len());
        if let Some(dirty) = dirty {
            for nth in 0..listed.len() as u16 {
                let offset = used_offset(self.slot(start.wrapping_add(nth)));
                self.mark(dirty, offset, size_of::<UsedElement>());
            }
            self.mark(dirty, 0, HEADER_BYTES);
        }
    }
}

/// In steady traffic an element often holds the same from lap to lap. Left unwritten, its cache
/// line stays with the driver.
#[inline(always)]
fn update(field: &AtomicU32, value: u32) {
    if field.load(Relaxed) != value.to_le() {
        field.store(value.to_le(), Relaxed);
    }
}
