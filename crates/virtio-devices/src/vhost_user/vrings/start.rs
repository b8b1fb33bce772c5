//! Tells a new ring from one that has run under another back end, or has been stopped.

use guest_mem::GuestAddr;
use vhost::vhost_user::message::VhostUserVringAddr;
use virtq::{Layout, Position};

use super::{DESCRIPTOR, Environment, USED_ELEMENT, Vrings, areas};

/// Where a new packed ring starts. Some front ends say 0 for that too.
const PACKED_START: Position = Position(0x8000);

/// The bytes of a used ring before its first element.
const USED_HEADER: usize = 4;

pub(super) fn is_at_start(position: Position, environment: &Environment) -> bool {
    let is_packed = Layout::of(environment.features) == Layout::Packed;
    position == Position(0) || is_packed && position == PACKED_START
}

impl Vrings {
    /// If the ring is about to start from where the front end has said, takes its token, and returns
    /// whether the ring is new. This may leave rings paused.
    pub(in crate::vhost_user) async fn take_start(
        &mut self,
        index: u32,
        environment: &Environment,
    ) -> Option<bool> {
        let ring = self.rings.get_mut(index as usize).filter(|ring| ring.started)?;
        let (size, addresses) = (ring.size?, ring.addresses?);
        let position = ring.position.filter(|_| std::mem::take(&mut ring.is_placed))?;
        let token = ring.token_area(environment).map(|area| area.take()).unwrap_or_default();
        let is_new = is_at_start(position, environment)
            && has_come_round(size, addresses, environment) != Some(true);

        let records = self.migration.read_token(&token);
        if std::mem::take(&mut ring.was_used) && is_new {
            self.migration.seems_reset();
        }
        if !records.is_empty() {
            self.outdate_all().await;
            self.migration.receive(records);
        }
        Some(is_new)
    }
}

/// An index comes round to its start again, but the ring's last place is then not blank.
fn has_come_round(
    size: u16,
    addresses: VhostUserVringAddr,
    environment: &Environment,
) -> Option<bool> {
    let [descriptors, _, used] = areas(addresses, &environment.memory).ok()?;
    let (last, memory) = (usize::from(size.saturating_sub(1)), environment.memory.map.lease());
    let at = |area: GuestAddr, offset: usize| area.0.checked_add(offset as u64).map(GuestAddr);
    Some(match Layout::of(environment.features) {
        Layout::Split => {
            memory.read::<u64>(at(used, USED_HEADER + USED_ELEMENT * last)?).ok()? != 0
        }
        Layout::Packed => memory.read::<u128>(at(descriptors, DESCRIPTOR * last)?).ok()? != 0,
    })
}
