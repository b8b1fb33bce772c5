//! Makes unfinished chains available again on a split ring.
//!
//! As many slots of the available ring lie between the used index and the next one to pop as there
//! are chains in flight. The driver does not reuse those slots yet, so they can take the heads.

use std::sync::atomic::Ordering::Relaxed;

use guest_mem::{DirtyLog, GuestAddr};

use super::{Split, avail_offset};

impl Split {
    pub(super) fn offer_again(&mut self, mut heads: Vec<u16>, dirty: Option<&DirtyLog>) {
        heads.extend(self.log.iter_mut().flat_map(|log| log.take_replays()));
        let mut index = self.next_used;
        for &head in &heads {
            let slot = self.slot(index);
            self.avail[slot].store(head.to_le(), Relaxed);
            if let Some(dirty) = dirty {
                dirty.mark(
                    GuestAddr(self.avail_addr.0 + avail_offset(slot) as u64),
                    size_of::<u16>(),
                );
            }
            index = index.wrapping_add(1);
        }
        self.log.iter().for_each(|log| log.put_back(&heads));
        self.next_avail = self.next_used;
    }
}
