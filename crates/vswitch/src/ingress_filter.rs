//! Ingress filtering: checks a frame's VLAN, size and source, and looks up its destination.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::fdb::{FdbValue, HashSlot, Index, Key, LearnPolicy, Learned};
use crate::frame::{ETHERNET_BYTES, Head, MAX_FRAME, StagedFrame};
use crate::table::{PortEntry, PortId, Table};
use crate::vlan::{C_TAG, TAG_BYTES, TAG_SHIFT};
use crate::{MacAddr, Reason, offload};

/// Where a frame goes.
pub(crate) enum Route {
    To(PortId),
    Flood,
}

/// Checks and routes the frames of one burst from one port.
pub(crate) struct IngressFilter<'a> {
    table: &'a Table,
    index: Index<'a>,
    port: &'a PortEntry,
    now: Instant,
    /// The entry of an address that has been heard here in this second.
    here: FdbValue,
    /// Entries from before this second have aged.
    oldest: u32,
    mtu: usize,
    is_locked: bool,
}

impl<'a> IngressFilter<'a> {
    #[inline]
    pub(crate) fn new(table: &'a Table, port: &'a PortEntry, now: Instant, second: u32) -> Self {
        Self {
            table,
            index: table.fdb.index(),
            port,
            now,
            here: FdbValue::new(port.id, second),
            oldest: second.saturating_sub(table.ageing),
            mtu: port.config.mtu.into(),
            is_locked: port.config.locked,
        }
    }

    /// Puts a frame in its VLAN, with its tag taken out, and checks its size and its offload.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "it is within the MTU")]
    pub(crate) fn admit(&self, head: &mut Head, frame: &mut StagedFrame<'_>) -> Result<(), Reason> {
        let mut len = usize::from(frame.head_len) + frame.body.len;
        let mut overhead = ETHERNET_BYTES;
        if head.has_tag() {
            (len, overhead) = self.admit_tagged(head, frame, len)?;
        } else {
            frame.tag = self.port.vlans.untagged().ok_or(Reason::Vlan)?;
        }
        if len < overhead {
            return Err(Reason::Runt);
        }
        if !frame.offload.is_none() {
            if len > MAX_FRAME {
                return Err(Reason::TooBig);
            }
            (frame.offload, len) = offload::check(&frame.packet(head)).ok_or(Reason::BadOffload)?;
        }
        if len - overhead > self.mtu {
            return Err(Reason::TooBig);
        }
        frame.mtu = (len - overhead) as u16;
        Ok(())
    }

    /// Returns the frame's length now, and how much of that does not count against an MTU.
    #[expect(clippy::cast_possible_truncation, reason = "a tag is four bytes")]
    fn admit_tagged(
        &self,
        head: &mut Head,
        frame: &mut StagedFrame<'_>,
        len: usize,
    ) -> Result<(usize, usize), Reason> {
        const TAGGED_BYTES: usize = ETHERNET_BYTES + TAG_BYTES;
        if len < TAGGED_BYTES {
            return Err(Reason::Runt);
        }
        if !self.port.vlans.is_aware() {
            return Ok((len, TAGGED_BYTES));
        }
        if head.ether_type() != C_TAG {
            return Err(Reason::Vlan);
        }
        frame.tag = self.port.vlans.admit(head.pop_tag()).ok_or(Reason::Vlan)?;
        frame.head_len -= TAG_BYTES as u8;
        frame.offload = frame.offload.shifted(-TAG_SHIFT);
        Ok((len - TAG_BYTES, if head.has_tag() { TAGGED_BYTES } else { ETHERNET_BYTES }))
    }

    /// Starts looking up an admitted frame's source and destination.
    #[inline(always)]
    pub(crate) fn prefetch(&self, head: &Head, vlan: u16) -> [HashSlot; 2] {
        let (source, destination) =
            (Key::new(head.source(), vlan), Key::new(head.destination(), vlan));
        [self.index.prefetch(source), self.index.prefetch(destination)]
    }

    /// Checks the source address, and learns it.
    #[inline(always)]
    pub(crate) fn learn(&self, source: MacAddr, vlan: u16, slot: HashSlot) -> Result<(), Reason> {
        if self.is_locked && !self.port.config.macs.contains(&source) {
            return Err(if source.is_station() { Reason::Spoofed } else { Reason::BadSource });
        }
        let key = Key::new(source, vlan);
        match self.index.find(key, slot) {
            Some(seen) if seen == self.here => Ok(()),
            seen => self.learn_anew(key, seen),
        }
    }

    #[cold]
    #[inline(never)]
    fn learn_anew(&self, key: Key, seen: Option<FdbValue>) -> Result<(), Reason> {
        if let Some(seen) = seen.filter(|seen| seen.port() == self.port.id) {
            // Another core's clock may be ahead of ours.
            if seen.second() < self.here.second() {
                self.table.fdb.refresh(key, seen, self.here);
            }
            return Ok(());
        }
        if !key.mac().is_station() {
            return Err(Reason::BadSource);
        }
        let owner = self.table.owner(key.mac(), key.vlan());
        if owner.is_some_and(|owner| owner != self.port.id) {
            return Err(Reason::Spoofed);
        }
        let (generation, max_macs) = (self.table.generation, self.port.config.max_macs);
        let policy = LearnPolicy { generation, max_macs, oldest: self.oldest };
        let events = &self.port.queues.events;
        match self.table.fdb.learn(key, self.here, &policy) {
            Learned::Moved => _ = events.moves.fetch_add(1, Relaxed),
            Learned::NoRoom if owner.is_none() => _ = events.unlearned.fetch_add(1, Relaxed),
            Learned::NoRoom | Learned::Stored => {}
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn route(
        &self,
        destination: MacAddr,
        vlan: u16,
        slot: HashSlot,
    ) -> Result<Route, Reason> {
        match self.index.find(Key::new(destination, vlan), slot) {
            Some(seen) if seen.second() >= self.oldest => self.to(seen.port()),
            _ => self.route_unlearned(destination, vlan),
        }
    }

    #[cold]
    #[inline(never)]
    fn route_unlearned(&self, destination: MacAddr, vlan: u16) -> Result<Route, Reason> {
        match self.table.owner(destination, vlan) {
            Some(owner) => self.to(owner),
            None if destination.is_link_local() => Err(Reason::LinkLocal),
            None if self.port.limits.may_flood(self.now) => Ok(Route::Flood),
            None => Err(Reason::FloodLimit),
        }
    }

    #[inline(always)]
    fn to(&self, port: PortId) -> Result<Route, Reason> {
        if port == self.port.id { Err(Reason::SamePort) } else { Ok(Route::To(port)) }
    }
}
