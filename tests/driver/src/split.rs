//! The driver's side of a split ring (virtio 1.2, section 2.7).

use std::collections::VecDeque;

use crate::{Buffer, F_NEXT, Place, Used};

#[derive(Debug)]
pub(crate) struct Split {
    free: VecDeque<u16>,
    /// Each descriptor's successor in its chain.
    next: Vec<Option<u16>>,
    in_flight: Vec<bool>,
    avail: u16,
    kicked: u16,
    used: u16,
}

impl Split {
    pub(crate) fn new(size: u16) -> Self {
        let (next, in_flight) = (vec![None; size.into()], vec![false; size.into()]);
        Self { free: (0..size).collect(), next, in_flight, avail: 0, kicked: 0, used: 0 }
    }

    pub(crate) fn offer(&mut self, place: &Place, buffers: &[Buffer]) -> Option<u16> {
        let head = *self.free.front().filter(|_| buffers.len() <= self.free.len())?;
        for (nth, &buffer) in buffers.iter().enumerate() {
            let index = self.free.pop_front()?;
            let next = self.free.front().copied().filter(|_| nth + 1 < buffers.len());
            let fields = next.map_or([buffer.flags, 0], |next| [buffer.flags | F_NEXT, next]);
            place.put_descriptor(place.descriptors, index, buffer, fields);
            self.next[usize::from(index)] = next;
        }
        self.in_flight[usize::from(head)] = true;
        place.put(place.driver + 4 + 2 * u64::from(self.avail % place.size), head.to_le());
        self.avail = self.avail.wrapping_add(1);
        place.put(place.driver + 2, self.avail.to_le());
        Some(head)
    }

    pub(crate) fn must_kick(&mut self, place: &Place) -> bool {
        let before = std::mem::replace(&mut self.kicked, self.avail);
        if !place.event_idx {
            return u16::from_le(place.get(place.device)) & 1 == 0;
        }
        let event = u16::from_le(place.get(place.device + 4 + 8 * u64::from(place.size)));
        self.avail.wrapping_sub(event).wrapping_sub(1) < self.avail.wrapping_sub(before)
    }

    pub(crate) fn peek(&self, place: &Place) -> Option<Used> {
        if u16::from_le(place.get(place.device + 2)) == self.used {
            return None;
        }
        let element = place.device + 4 + 8 * u64::from(self.used % place.size);
        let [id, len] = place.get::<[u32; 2]>(element).map(u32::from_le);
        Some(Used { id: u16::try_from(id).unwrap(), len })
    }

    pub(crate) fn retire(&mut self, id: u16) {
        assert!(std::mem::take(&mut self.in_flight[usize::from(id)]), "{id} was not in flight");
        self.free.extend(std::iter::successors(Some(id), |&index| self.next[usize::from(index)]));
        self.used = self.used.wrapping_add(1);
    }

    pub(crate) fn want_interrupts(&self, place: &Place, wanted: bool) {
        if place.event_idx {
            let event = if wanted { self.used } else { self.used.wrapping_sub(1) };
            place.put(place.driver + 4 + 2 * u64::from(place.size), event.to_le());
        } else {
            place.put(place.driver, u16::from(!wanted).to_le());
        }
    }
}
