//! Which VLANs a port carries, and how (IEEE 802.1Q).
//!
//! VLAN 0 is the default network. A port with no VLAN settings is in that alone, and its tags are
//! payload like any other: they pass between such ports, and lead into no VLAN.

use std::sync::Arc;

pub(crate) const MAX_VLAN: u16 = 4094;
pub(crate) const TAG_BYTES: usize = TAG_SHIFT as usize;

/// How far a tag moves what follows it.
pub(crate) const TAG_SHIFT: i16 = 4;

/// The EtherTypes of a customer tag and of a service tag.
pub(crate) const C_TAG: u16 = 0x8100;
const S_TAG: u16 = 0x88a8;

/// The VLAN's part of a tag. The rest is its priority.
pub(crate) const ID_MASK: u16 = 0xfff;

/// No frame is in this VLAN.
const NONE: u16 = u16::MAX;

#[inline]
pub(crate) fn is_tag(ether_type: u16) -> bool {
    ether_type == C_TAG || ether_type == S_TAG
}

/// One port's VLANs.
#[derive(Clone, Debug)]
pub(crate) struct Vlans {
    /// The VLAN whose frames have no tag on this port.
    untagged: u16,
    /// Whether the port looks at tags.
    is_aware: bool,
    tagged: Arc<[u64; 64]>,
}

impl Vlans {
    /// All numbers are at most [`MAX_VLAN`].
    pub(crate) fn new(native: Option<u16>, trunk: &[u16]) -> Self {
        let mut tagged = [0; 64];
        for &id in trunk.iter().filter(|&&id| id != 0) {
            tagged[usize::from(id / 64)] |= 1 << (id % 64);
        }
        let default = (trunk.is_empty() || trunk.contains(&0)).then_some(0);
        let is_aware = native.is_some() || !trunk.is_empty();
        Self { untagged: native.or(default).unwrap_or(NONE), is_aware, tagged: Arc::new(tagged) }
    }

    /// A mirror's VLANs: all of them, with tags as they were.
    pub(crate) fn all() -> Self {
        Self { untagged: 0, is_aware: false, tagged: Arc::new([u64::MAX; 64]) }
    }

    #[inline]
    pub(crate) fn is_aware(&self) -> bool {
        self.is_aware
    }

    #[inline]
    pub(crate) fn untagged(&self) -> Option<u16> {
        Some(self.untagged).filter(|&id| id != NONE)
    }

    #[inline]
    pub(crate) fn is_untagged(&self, id: u16) -> bool {
        id == self.untagged
    }

    #[inline]
    pub(crate) fn is_tagged(&self, id: u16) -> bool {
        self.tagged[usize::from(id / 64 % 64)] >> (id % 64) & 1 == 1
    }

    #[inline]
    pub(crate) fn carries(&self, id: u16) -> bool {
        self.is_untagged(id) || self.is_tagged(id)
    }

    /// The tag of a frame that came with `tag`, unless its VLAN is not let in.
    #[inline]
    pub(crate) fn admit(&self, tag: u16) -> Option<u16> {
        match tag & ID_MASK {
            // The tag gives a priority and no VLAN.
            0 => self.untagged().map(|id| tag | id),
            id => self.is_tagged(id).then_some(tag),
        }
    }

    /// Whether some VLAN is on both ports.
    pub(crate) fn meets(&self, other: &Self) -> bool {
        (0..=MAX_VLAN).any(|id| self.carries(id) && other.carries(id))
    }

    pub(crate) fn carried(&self) -> impl Iterator<Item = u16> {
        (0..=MAX_VLAN).filter(|&id| self.carries(id))
    }
}
