//! Tells a new ring from one that has run under another back end.

use virtq::{Layout, Position};

use super::{DESCRIPTOR, Environment, USED_ELEMENT, Vrings, areas};

/// Where a new packed ring starts. Some front ends say 0 for that too.
const PACKED_START: Position = Position(0x8000);

/// The bytes of a used ring before its first element.
const USED_HEADER: usize = 4;

impl Vrings {
    /// Whether the ring is new, if it is about to start from where the front end has said.
    pub(in crate::vhost_user) fn take_start(
        &mut self,
        index: u32,
        environment: &Environment,
    ) -> Option<bool> {
        let ring = self.rings.get_mut(index as usize).filter(|ring| ring.started)?;
        let (last, addresses) = (usize::from(ring.size?.saturating_sub(1)), ring.addresses?);
        let position = ring.position.filter(|_| std::mem::take(&mut ring.is_placed))?;
        let layout = Layout::of(environment.features);
        let is_at_start =
            position == Position(0) || (position, layout) == (PACKED_START, Layout::Packed);
        // An index comes round to its start again, but the ring's last place is then not blank.
        let has_come_round = || {
            let [descriptors, _, used] = areas(addresses, &environment.memory).ok()?;
            let (mut place, offset) = match layout {
                Layout::Split => (used, USED_HEADER + USED_ELEMENT * last),
                Layout::Packed => (descriptors, DESCRIPTOR * last),
            };
            place.0 = place.0.checked_add(offset as u64)?;
            Some(environment.memory.map.lease().read::<u64>(place).ok()? != 0)
        };
        Some(is_at_start && has_come_round() != Some(true))
    }
}
