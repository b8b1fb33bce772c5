//! The driver's side of a packed ring (virtio 1.2, section 2.8).

use crate::{Buffer, F_NEXT, F_WRITE, Place, Used};

const F_AVAIL: u16 = 1 << 7;
const F_USED: u16 = 1 << 15;

/// Event suppression flags.
const ENABLE: u32 = 0;
const DISABLE: u32 = 1;
const AT_DESCRIPTOR: u32 = 2;

#[derive(Debug)]
pub(crate) struct Packed {
    free_ids: Vec<u16>,
    /// For each id, the descriptors of its chain, or 0 if it is not in flight.
    lengths: Vec<u64>,
    /// Descriptors ever offered, and ever taken back.
    offered: u64,
    taken: u64,
}

/// The index and the wrap counter after `count` descriptors.
fn locate(place: &Place, count: u64) -> (u16, bool) {
    let size = u64::from(place.size);
    (u16::try_from(count % size).unwrap(), (count / size).is_multiple_of(2))
}

impl Packed {
    pub(crate) fn new(size: u16) -> Self {
        Self { free_ids: (0..size).collect(), lengths: vec![0; size.into()], offered: 0, taken: 0 }
    }

    pub(crate) fn offer(&mut self, place: &Place, buffers: &[Buffer]) -> Option<u16> {
        let count = buffers.len() as u64;
        if self.offered - self.taken + count > place.size.into() {
            return None;
        }
        let id = self.free_ids.pop()?;
        // Backwards, so that the head becomes available last. Only the tail carries the id.
        for (nth, &buffer) in buffers.iter().enumerate().rev() {
            let (index, wrap) = locate(place, self.offered + nth as u64);
            let flags = buffer.flags | if wrap { F_AVAIL } else { F_USED };
            let fields =
                if nth + 1 == buffers.len() { [id, flags] } else { [u16::MAX, flags | F_NEXT] };
            place.put_descriptor(place.descriptors, index, buffer, fields);
        }
        self.lengths[usize::from(id)] = count;
        self.offered += count;
        Some(id)
    }

    pub(crate) fn must_kick(&self, place: &Place) -> bool {
        u32::from_le(place.get(place.device)) >> 16 != DISABLE
    }

    pub(crate) fn peek(&self, place: &Place) -> Option<Used> {
        let (index, wrap) = locate(place, self.taken);
        let at = place.descriptors + 16 * u64::from(index);
        let flags = u16::from_le(place.get(at + 14));
        if flags & (F_AVAIL | F_USED) != if wrap { F_AVAIL | F_USED } else { 0 } {
            return None;
        }
        let id = u16::from_le(place.get(at + 12));
        // The length counts only where the device says that it wrote.
        let len = if flags & F_WRITE == 0 { 0 } else { u32::from_le(place.get(at + 8)) };
        Some(Used { id, len })
    }

    pub(crate) fn retire(&mut self, id: u16) {
        let count = std::mem::take(&mut self.lengths[usize::from(id)]);
        assert!(count > 0, "{id} was not in flight");
        self.taken += count;
        self.free_ids.push(id);
    }

    pub(crate) fn want_interrupts(&self, place: &Place, wanted: bool) {
        let (index, wrap) = locate(place, self.taken);
        let event = match (wanted, place.event_idx) {
            (false, _) => DISABLE << 16,
            (true, false) => ENABLE << 16,
            (true, true) => AT_DESCRIPTOR << 16 | u32::from(wrap) << 15 | u32::from(index),
        };
        place.put(place.driver, event.to_le());
    }
}
