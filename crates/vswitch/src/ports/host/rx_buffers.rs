//! Buffers for frames that the kernel copies to us, each after an offload header.

use std::time::Instant;

use super::sys::{BATCH, Received};
use crate::frame::{ADDRESS_BYTES, MAX_FRAME};
use crate::vlan::{TAG_BYTES, TAG_SHIFT};
use crate::{Frame, Ingress, Offload, Reason};

/// A slot is one byte too long, so that a frame which was cut short is known by its length.
const SLOT: usize = Offload::BYTES + MAX_FRAME + 1;

pub(super) struct RxBuffers(Vec<u8>);

impl RxBuffers {
    /// The buffers take memory only once frames reach them.
    pub(super) fn new() -> Self {
        Self(vec![0; BATCH * SLOT])
    }

    pub(super) fn slots(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.0.chunks_exact_mut(SLOT)
    }

    /// Forwards the frames in the first slots.
    pub(super) fn forward(&mut self, received: &[Received], ingress: &mut Ingress, now: Instant) {
        let mut cut_short = 0;
        let frames = self.slots().zip(received).filter_map(|(slot, received)| {
            let bytes = slot.get_mut(..received.len).filter(|bytes| bytes.len() < SLOT);
            cut_short += u64::from(bytes.is_none());
            bytes.map(|bytes| frame(bytes, received.tag))
        });
        ingress.forward(frames, now);
        if cut_short > 0 {
            ingress.count_drops(Reason::TooBig, cut_short);
        }
    }
}

/// Puts a tag back where it was, by moving the addresses into the header's place.
fn frame(bytes: &mut [u8], tag: Option<[u16; 2]>) -> Frame<'_> {
    const ADDRESSES_END: usize = Offload::BYTES + ADDRESS_BYTES;
    let Some(&header) = bytes.first_chunk().filter(|_| bytes.len() >= ADDRESSES_END) else {
        return Frame::new(&[]);
    };
    let offload = Offload::from_bytes(header);
    let Some(tag) = tag else {
        return Frame::from(&mut bytes[Offload::BYTES..]).with_offload(offload);
    };
    let start = Offload::BYTES - TAG_BYTES;
    bytes.copy_within(Offload::BYTES..ADDRESSES_END, start);
    bytes[start + ADDRESS_BYTES..ADDRESSES_END]
        .copy_from_slice(tag.map(u16::to_be_bytes).as_flattened());
    Frame::from(&mut bytes[start..]).with_offload(offload.shifted(TAG_SHIFT))
}
