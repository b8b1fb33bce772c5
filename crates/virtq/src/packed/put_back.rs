//! Makes unfinished chains available again on a packed ring.
//!
//! As many places lie between the used position and the next one to pop as the chains in flight
//! have descriptors. The driver does not reuse those places yet, so they can take the descriptors.

use std::iter;
use std::sync::atomic::Ordering::{Relaxed, Release};

use guest_mem::{DirtyLog, GuestAddr};

use super::Packed;
use crate::Chain;
use crate::descriptor::{Cell, Descriptor};

impl Packed {
    pub(super) fn offer_again<'a>(
        &mut self,
        chains: impl Iterator<Item = &'a Chain>,
        dirty: Option<&DirtyLog>,
    ) {
        let (mut logged, mut descriptors) = (Vec::new(), Vec::new());
        match &mut self.log {
            Some(log) => {
                logged.extend(chains.map(|chain| (chain.log_entry, chain.ring_slots)));
                logged.extend(log.take_replays());
                for &(entry, count) in &logged {
                    descriptors.extend(iter::repeat_with(log.reader(entry)).take(count.into()));
                }
            }
            None => descriptors.extend(chains.flat_map(|chain| &chain.descriptors)),
        }
        let mut at = self.next_used;
        for descriptor in descriptors {
            let (flags, [addr, rest]) =
                (at.offering(descriptor.packed_flags()), &self.ring[at.index()]);
            let fields = Descriptor::packed_rest(descriptor.len(), descriptor.packed_id(), flags);
            addr.store(descriptor.addr.0.to_le(), Relaxed);
            rest.store(fields.to_le(), Release);
            if let Some(dirty) = dirty {
                let offset = (at.index() * size_of::<Cell>()) as u64;
                dirty.mark(GuestAddr(self.areas.descriptors.0 + offset), size_of::<Cell>());
            }
            at = at.advanced(1);
        }
        self.log.iter().for_each(|log| log.put_back(&logged));
        self.next_avail = self.next_used;
    }
}
