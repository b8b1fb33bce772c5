//! The wanted settings of a VF.

/// The wanted settings, driver and owner of one VF.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct VfConfig {
    pub(crate) settings: Settings,
    pub(crate) driver: Driver,
    pub(crate) owner: Option<Owner>,
    pub(crate) user: Option<String>,
}

impl VfConfig {
    /// A VF on the kernel's own driver, with the spoof check on and nothing else set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The VF's address. With none, its driver picks one.
    pub fn mac(mut self, mac: [u8; 6]) -> Self {
        self.settings.mac = Some(mac);
        self
    }

    /// Has the card tag the VF's frames with this VLAN and priority.
    pub fn vlan(mut self, id: u16, qos: u8) -> Self {
        (self.settings.vlan, self.settings.qos) = (id, qos);
        self
    }

    /// Whether the VLAN tag is 802.1ad's, and not 802.1Q's.
    pub fn service_tag(mut self, on: bool) -> Self {
        self.settings.service_tag = on;
        self
    }

    /// Whether the VF may send only from its own address.
    pub fn spoof_check(mut self, on: bool) -> Self {
        self.settings.spoof_check = on;
        self
    }

    /// Whether the VF may be promiscuous, and take other addresses.
    pub fn trust(mut self, on: bool) -> Self {
        self.settings.trust = on;
        self
    }

    /// The Mbit/s that are kept for the VF to send, and the most that it may, or 0 for any.
    pub fn tx_rate(mut self, min: u32, max: u32) -> Self {
        (self.settings.min_tx_rate, self.settings.max_tx_rate) = (min, max);
        self
    }

    /// The state of the VF's link.
    pub fn link_state(mut self, state: LinkState) -> Self {
        self.settings.link_state = state;
        self
    }

    /// The driver that the function is bound to.
    pub fn driver(self, driver: Driver) -> Self {
        Self { driver, ..self }
    }

    /// Who may open the VF through VFIO: this user, and this group unless it is root's. Otherwise
    /// that is left to the host.
    pub fn owner(self, uid: u32, gid: u32) -> Self {
        Self { owner: Some(Owner { uid, gid }), ..self }
    }

    /// The part of the calling program that has the VF's interface, in words for an error message.
    /// The VF is not destroyed while that stays the same, and is reset when it goes.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Whether the VF's driver [is VFIO's](Driver::is_vfio).
    pub fn is_vfio(&self) -> bool {
        self.driver.is_vfio()
    }
}

/// The settings that a physical function keeps for one VF, whatever the VF's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The VF's address. With none, its driver picks one.
    pub mac: Option<[u8; 6]>,
    /// The VLAN that the card tags the VF's frames with, or 0.
    pub vlan: u16,
    /// The VLAN tag's priority.
    pub qos: u8,
    /// Whether the tag is 802.1ad's, and not 802.1Q's.
    pub service_tag: bool,
    /// Whether the VF may send only from its own address. This is on by default.
    pub spoof_check: bool,
    /// Whether the VF may be promiscuous, and take other addresses.
    pub trust: bool,
    /// The Mbit/s that are kept for the VF to send.
    pub min_tx_rate: u32,
    /// The most Mbit/s that the VF may send, or 0.
    pub max_tx_rate: u32,
    /// The state of the VF's link.
    pub link_state: LinkState,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mac: None,
            vlan: 0,
            qos: 0,
            service_tag: false,
            spoof_check: true,
            trust: false,
            min_tx_rate: 0,
            max_tx_rate: 0,
            link_state: LinkState::Auto,
        }
    }
}

/// The state of a VF's link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// The link follows the wire's.
    #[default]
    Auto,
    /// The link is up even with no wire, so that VFs still reach each other.
    Up,
    /// The link is down.
    Down,
}

/// The driver that a VF is bound to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// The kernel's network driver for the VF, if there is one.
    #[default]
    Kernel,
    /// No driver.
    Unbound,
    /// The driver of this name.
    Named(String),
}

impl Driver {
    /// `vfio-pci`, through which a VMM passes the VF to a guest.
    pub fn vfio() -> Self {
        Self::Named("vfio-pci".into())
    }

    /// Whether the driver is `vfio-pci`, or a card's own variant of that.
    pub fn is_vfio(&self) -> bool {
        matches!(self, Self::Named(name) if is_vfio(name))
    }

    /// The choice that keeps a function on the driver `bound`.
    pub(crate) fn of(bound: Option<&str>) -> Self {
        match bound {
            None => Self::Unbound,
            Some(name) if is_vfio(name) || name.contains("uio") || name == "pci-stub" => {
                Self::Named(name.into())
            }
            Some(_) => Self::Kernel,
        }
    }

    pub(crate) fn is_met_by(&self, bound: Option<&str>) -> bool {
        matches!(self, Self::Named(name) if Some(&**name) == bound) || *self == Self::of(bound)
    }
}

pub(crate) fn is_vfio(driver: &str) -> bool {
    driver.contains("vfio")
}

/// The owner of a VFIO device node. The default is root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

/// One request to a physical function. Cards take or refuse each as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setting {
    Mac(Option<[u8; 6]>),
    Vlan { id: u16, qos: u8, service_tag: bool },
    SpoofCheck(bool),
    Trust(bool),
    Rate { min: u32, max: u32 },
    LinkState(LinkState),
}

impl Settings {
    /// The address comes before the spoof check, which some cards refuse without one.
    pub(crate) fn requests(&self) -> [Setting; 6] {
        [
            Setting::LinkState(self.link_state),
            Setting::Rate { min: self.min_tx_rate, max: self.max_tx_rate },
            Setting::Vlan { id: self.vlan, qos: self.qos, service_tag: self.service_tag },
            Setting::Trust(self.trust),
            Setting::Mac(self.mac),
            Setting::SpoofCheck(self.spoof_check),
        ]
    }
}

impl Setting {
    /// The request's name, and what to try if a card refuses it.
    pub(crate) fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Mac(_) => ("mac", "give an address that no other function of the card has"),
            Self::Vlan { service_tag: true, .. } => {
                ("vlan_protocol", "not every card has 802.1ad, so use 802.1q")
            }
            Self::Vlan { .. } => ("vlan", "leave it out, and tag in the guest or on a switch"),
            Self::SpoofCheck(_) => ("spoof_check", "leave it out, or give the VF a mac"),
            Self::Trust(_) => ("trust", "set it to false"),
            Self::Rate { min: 1.., .. } => {
                ("min_tx_rate", "not every card can keep a rate for a VF, so leave it out")
            }
            Self::Rate { .. } => {
                ("max_tx_rate", "give at most the link's speed while it is up, or leave it out")
            }
            Self::LinkState(_) => ("link_state", "not every card can set it, so leave it out"),
        }
    }
}
