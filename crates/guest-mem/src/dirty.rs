//! The page bitmap that live migration reads (vhost-user, "Migration").

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::{GuestAddr, Mapping, OutOfRange, Scatter, Shared, Span, View};

/// The bytes that one bit stands for, whatever the host's page size.
const PAGE: u64 = 4096;

/// One bit for each 4 KiB of guest memory, set once that page has been written.
///
/// Mark a page *after* writing it: the VMM may copy it as soon as it sees the bit.
#[derive(Clone, Debug)]
pub struct DirtyLog(Shared<AtomicU8>);

impl DirtyLog {
    /// Uses all of a writable mapping as the bitmap.
    pub fn new(bitmap: &Arc<Mapping>) -> Result<Self, OutOfRange> {
        Shared::new(bitmap, 0, bitmap.size()).map(Self)
    }

    /// Marks the pages under a range, as far as the bitmap reaches.
    pub fn mark(&self, addr: GuestAddr, len: usize) {
        let Some(last) = (len as u64).checked_sub(1) else { return };
        for page in addr.0 / PAGE..=addr.0.saturating_add(last) / PAGE {
            let Some(byte) = usize::try_from(page / 8).ok().and_then(|i| self.0.get(i)) else {
                return;
            };
            byte.fetch_or(1 << (page % 8), Ordering::Release);
        }
    }

    /// Marks the pages that are marked in `other`, as far as the bitmap reaches.
    #[doc(hidden)]
    pub fn absorb(&self, other: &Self) {
        for (ours, theirs) in self.0.iter().zip(other.0.iter()) {
            if let bits @ 1.. = theirs.load(Ordering::Acquire) {
                ours.fetch_or(bits, Ordering::Release);
            }
        }
    }

    /// Marks the pages under a part of a list, as far as the list reaches.
    #[doc(hidden)]
    pub fn mark_part(&self, list: &Scatter, part: Range<usize>) {
        list.for_each_guest_range(part, |addr, len| self.mark(addr, len));
    }

    /// Marks the pages under a span, if it is in `memory`.
    #[doc(hidden)]
    pub fn mark_span(&self, memory: &View, span: Span<'_>) {
        if let Some(addr) = memory.guest_address(span.start()) {
            self.mark(addr, span.len());
        }
    }
}
