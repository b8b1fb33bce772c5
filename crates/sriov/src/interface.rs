//! A VF's interface, when it carries guests' frames and not the host's.

use std::io;
use std::path::PathBuf;

use crate::Error;
use crate::netlink::{filter, link};
use crate::pci::Device;
use crate::system::{number, text};

/// The sysctls that keep the host's own stack from answering or routing frames that are meant for a
/// guest. With no address of its own, strict reverse-path filtering refuses every IPv4 packet.
const ALOOF: [(&str, &str, &str); 3] =
    [("ipv6", "disable_ipv6", "1"), ("ipv4", "forwarding", "0"), ("ipv4", "rp_filter", "1")];

/// The interface of a VF that is on its kernel driver. What is done to it lasts until the VF is reset.
#[derive(Clone, Debug)]
pub struct Interface {
    device: Device,
    name: String,
    index: u32,
}

impl Interface {
    pub(crate) fn of(device: &Device) -> Option<Self> {
        let name = device.interface()?;
        let index = number(device.path("net").join(&name).join("ifindex"))?;
        Some(Self { device: device.clone(), name, index })
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets the interface up, with `mtu` if there is one, and keeps the host's own stack off it.
    /// Only what differs is changed.
    pub fn dedicate(&self, mtu: Option<u16>) -> Result<(), Error> {
        for (family, key, value) in ALOOF {
            let path = format!("proc/sys/net/{family}/conf/{}/{key}", self.name);
            let path = self.device.system.path(&path);
            if text(&path).is_some_and(|now| now != value) {
                self.attempt("keeping the host off", self.device.system.write(&path, value))?;
            }
        }
        if let Some(mtu) = mtu.filter(|&mtu| number(self.path("mtu")) != Some(mtu)) {
            link::set_mtu(self.index, mtu).map_err(|cause| {
                let action = format!("setting the MTU of {} to {mtu}", self.name);
                Error::io_with(action, cause, "raise the physical function's MTU first")
            })?;
        }
        let flags = link::UP | link::NO_ARP;
        if self.attempt("reading", link::flags(self.index))? & flags != flags {
            self.attempt("setting up", link::set_flags(self.index, flags, true))?;
        }
        Ok(())
    }

    /// How many unicast [`filters`](Self::filters) the VF's driver is known to take. Given more,
    /// some drivers silently program none.
    pub fn max_filters(&self) -> usize {
        match self.device.driver().as_deref() {
            Some("igbvf") => 3,
            Some("ixgbevf") => 10,
            _ => 64,
        }
    }

    /// The interface's own address, which needs no filter.
    pub fn address(&self) -> Result<[u8; 6], Error> {
        self.attempt("reading", link::address(self.index))
    }

    /// The other addresses whose frames the card gives the interface, unicast and multicast.
    pub fn filters(&self) -> Result<Vec<[u8; 6]>, Error> {
        self.attempt("listing the addresses of", filter::list(self.index))
    }

    /// Adds or removes one of the [`filters`](Self::filters).
    pub fn set_filter(&self, address: [u8; 6], accept: bool) -> Result<(), Error> {
        self.attempt("changing the addresses of", filter::set(self.index, address, accept))
    }

    fn path(&self, attribute: &str) -> PathBuf {
        self.device.path("net").join(&self.name).join(attribute)
    }

    fn attempt<T>(&self, action: &str, result: io::Result<T>) -> Result<T, Error> {
        result.map_err(|cause| Error::io(format!("{action} {}", self.name), cause))
    }
}
