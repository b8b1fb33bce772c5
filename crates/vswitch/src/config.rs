//! The settings of a switch and of its ports, all of which can change while frames flow.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::MacAddr;
use crate::vlan::MAX_VLAN;

/// The largest MTU, which is also a port's default.
pub const MAX_MTU: u16 = 9000;
const MIN_MTU: u16 = 68;

pub(crate) const MAX_PORTS: usize = 4096;
const MAX_LEARNED: u32 = 1 << 20;
const MAX_STATIC: usize = 256;

/// Why a setting is refused. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum ConfigError {
    #[error("a VLAN is 1 to {MAX_VLAN}, not {0}")]
    Vlan(u16),
    #[error("untagged frames cannot be both in VLAN {0} and in the default network, 0")]
    TwoUntagged(u16),
    #[error("an MTU is {MIN_MTU} to {MAX_MTU}, not {0}")]
    Mtu(u16),
    #[error("at most {MAX_LEARNED} addresses can be learned, not {0}")]
    TooManyLearned(u32),
    #[error("a port has at most {MAX_STATIC} static addresses")]
    TooManyStatic,
    #[error("{0} is a group's address or all zeros, which no station has")]
    NotAStation(MacAddr),
    #[error("{mac} belongs to port {port:?} already, which shares a VLAN with this one")]
    MacTaken { mac: MacAddr, port: String },
    #[error("a locked port needs an address to be locked to")]
    LockedToNothing,
    #[error("the switch has a port named {0:?} already")]
    NameTaken(String),
    #[error("a switch has at most {MAX_PORTS} ports")]
    TooManyPorts,
}

/// A switch's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct SwitchConfig {
    pub(crate) max_macs: u32,
    pub(crate) ageing: Duration,
    pub(crate) is_hub: bool,
}

impl Default for SwitchConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl SwitchConfig {
    /// Learns up to 32,768 addresses, and forgets each after five silent minutes.
    pub fn new() -> Self {
        Self { max_macs: 32_768, ageing: Duration::from_secs(300), is_hub: false }
    }

    /// The most addresses that the switch learns. A change forgets them all.
    pub fn max_macs(self, max_macs: u32) -> Self {
        Self { max_macs, ..self }
    }

    /// How long a silent address is remembered, to the second.
    pub fn ageing(self, ageing: Duration) -> Self {
        Self { ageing, ..self }
    }

    /// Makes the switch a hub, which looks at no address: each frame goes to every other port in
    /// its VLAN. With two ports, that is a wire.
    pub fn hub(self, is_hub: bool) -> Self {
        Self { is_hub, ..self }
    }

    /// Whether a switch would take these settings.
    pub fn check(&self) -> Result<(), ConfigError> {
        check_learned(self.max_macs)
    }
}

/// A port's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct PortConfig {
    pub(crate) vlan: Option<u16>,
    pub(crate) trunk: Vec<u16>,
    pub(crate) macs: Vec<MacAddr>,
    pub(crate) locked: bool,
    pub(crate) isolated: bool,
    pub(crate) up: bool,
    pub(crate) mtu: u16,
    pub(crate) max_macs: u32,
    pub(crate) frame_rate: Option<NonZeroU64>,
    pub(crate) byte_rate: Option<NonZeroU64>,
    pub(crate) flood_rate: Option<NonZeroU64>,
    pub(crate) mirrored: Vec<String>,
}

impl Default for PortConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl PortConfig {
    /// A port in the default network, which may learn 16,384 addresses and has no other limit.
    pub fn new() -> Self {
        Self {
            vlan: None,
            trunk: Vec::new(),
            macs: Vec::new(),
            locked: false,
            isolated: false,
            up: true,
            mtu: MAX_MTU,
            max_macs: 16_384,
            frame_rate: None,
            byte_rate: None,
            flood_rate: None,
            mirrored: Vec::new(),
        }
    }

    /// The VLAN of the port's untagged frames: its only one, or a trunk's native one.
    pub fn vlan(self, id: u16) -> Self {
        Self { vlan: Some(id), ..self }
    }

    /// The VLANs that the port carries with tags. 0 adds the default network, untagged.
    pub fn trunk(self, ids: impl IntoIterator<Item = u16>) -> Self {
        Self { trunk: ids.into_iter().collect(), ..self }
    }

    /// Addresses that are always at this port, in all its VLANs. No other port may send from them.
    pub fn macs(self, macs: impl IntoIterator<Item = MacAddr>) -> Self {
        Self { macs: macs.into_iter().collect(), ..self }
    }

    /// Lets the port send only from its own [`macs`](Self::macs).
    pub fn locked(self, locked: bool) -> Self {
        Self { locked, ..self }
    }

    /// Keeps the port from exchanging frames with other isolated ports.
    pub fn isolated(self, isolated: bool) -> Self {
        Self { isolated, ..self }
    }

    /// A port that is not up neither sends nor receives.
    pub fn up(self, up: bool) -> Self {
        Self { up, ..self }
    }

    /// The largest payload of a frame, or of a TSO frame's segments, either way.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// The most addresses learned at this port. Frames to the rest are flooded.
    pub fn max_macs(self, max_macs: u32) -> Self {
        Self { max_macs, ..self }
    }

    /// The most frames that the port sends a second. The rest wait with the sender.
    pub fn frame_rate(self, per_second: Option<NonZeroU64>) -> Self {
        Self { frame_rate: per_second, ..self }
    }

    /// The most bytes that the port sends a second. The rest wait with the sender.
    pub fn byte_rate(self, per_second: Option<NonZeroU64>) -> Self {
        Self { byte_rate: per_second, ..self }
    }

    /// The most frames a second that the port has flooded, which are broadcasts, multicasts and
    /// frames to unknown addresses. The rest are dropped.
    pub fn flood_rate(self, per_second: Option<NonZeroU64>) -> Self {
        Self { flood_rate: per_second, ..self }
    }

    /// Makes the port a mirror, which gets a copy of what the named ports send and receive, or with
    /// `"*"` all ports. A mirror takes no other part in the switch.
    pub fn mirror(self, ports: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { mirrored: ports.into_iter().map(Into::into).collect(), ..self }
    }

    /// Whether a switch would take these settings, other ports aside.
    pub fn check(&self) -> Result<(), ConfigError> {
        if let Some(&id) = self.vlan.iter().chain(&self.trunk).find(|&&id| id > MAX_VLAN) {
            return Err(ConfigError::Vlan(id));
        }
        match self.vlan {
            Some(0) => return Err(ConfigError::Vlan(0)),
            Some(id) if self.trunk.contains(&0) => return Err(ConfigError::TwoUntagged(id)),
            _ => {}
        }
        if !(MIN_MTU..=MAX_MTU).contains(&self.mtu) {
            return Err(ConfigError::Mtu(self.mtu));
        }
        if self.macs.len() > MAX_STATIC {
            return Err(ConfigError::TooManyStatic);
        }
        if let Some(&mac) = self.macs.iter().find(|mac| !mac.is_station()) {
            return Err(ConfigError::NotAStation(mac));
        }
        if self.locked && self.macs.is_empty() {
            return Err(ConfigError::LockedToNothing);
        }
        check_learned(self.max_macs)
    }

    /// A static address that keeps a port with these settings and one with `other` from being on
    /// one switch. Both must pass [`check`](Self::check).
    pub(crate) fn clash(&self, other: &Self) -> Option<MacAddr> {
        let both = self.macs.iter().copied().find(|mac| other.macs.contains(mac));
        let is_valid = || self.check().and(other.check()).is_ok();
        both.filter(|_| is_valid() && self.vlans().meets(&other.vlans()))
    }

    pub(crate) fn is_mirror(&self) -> bool {
        !self.mirrored.is_empty()
    }

    pub(crate) fn vlans(&self) -> crate::vlan::Vlans {
        use crate::vlan::Vlans;
        if self.is_mirror() { Vlans::all() } else { Vlans::new(self.vlan, &self.trunk) }
    }
}

fn check_learned(count: u32) -> Result<(), ConfigError> {
    if count <= MAX_LEARNED { Ok(()) } else { Err(ConfigError::TooManyLearned(count)) }
}
