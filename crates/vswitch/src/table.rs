//! A switch's configuration at one moment. Cores keep their own reference to it, and a change makes
//! a new one.

use std::sync::Arc;

use crate::capture::CaptureWriter;
use crate::fdb::{Fdb, Key};
use crate::limit::Limits;
use crate::port::Queues;
use crate::vlan::Vlans;
use crate::{MacAddr, PortConfig};

/// A port's index in its switch, which a later port may reuse.
pub(crate) type PortId = u16;

/// One port in a switch's table.
#[derive(Clone, Debug)]
pub(crate) struct PortEntry {
    pub(crate) id: PortId,
    pub(crate) name: Arc<str>,
    pub(crate) config: Arc<PortConfig>,
    pub(crate) vlans: Vlans,
    pub(crate) queues: Arc<Queues>,
    pub(crate) limits: Arc<Limits>,
    /// The mirrors that get copies of the port's frames.
    pub(crate) mirrors: Vec<PortId>,
    pub(crate) captures: Vec<Arc<CaptureWriter>>,
}

impl PortEntry {
    pub(crate) fn is_isolated_from(&self, other: &Self) -> bool {
        self.config.isolated && other.config.isolated
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub(crate) generation: u64,
    pub(crate) ports: Vec<Option<PortEntry>>,
    pub(crate) fdb: Arc<Fdb>,
    /// How long a silent address is remembered, in seconds.
    pub(crate) ageing: u32,
    pub(crate) is_hub: bool,
    /// The static addresses, sorted. They are searched only when the learned addresses have no
    /// answer.
    statics: Vec<(u64, PortId)>,
}

impl Table {
    pub(crate) fn new(fdb: Fdb) -> Self {
        let (ports, statics) = Default::default();
        Self { generation: 0, ports, fdb: Arc::new(fdb), ageing: 0, is_hub: false, statics }
    }

    #[inline(always)]
    pub(crate) fn port(&self, id: PortId) -> Option<&PortEntry> {
        self.ports.get(usize::from(id))?.as_ref()
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &PortEntry> {
        self.ports.iter().flatten()
    }

    /// The port at which `mac` is static in `vlan`.
    pub(crate) fn owner(&self, mac: MacAddr, vlan: u16) -> Option<PortId> {
        let from = self.statics.partition_point(|&(other, _)| other < mac.0);
        let owners = self.statics[from..].iter().take_while(|&&(other, _)| other == mac.0);
        owners.map(|&(_, id)| id).find(|&id| self.port(id).is_some_and(|p| p.vlans.carries(vlan)))
    }

    /// Whether the settings let the address `key` be at `port`.
    pub(crate) fn may_learn(&self, port: &PortEntry, key: Key) -> bool {
        let owner = self.owner(key.mac(), key.vlan());
        port.vlans.carries(key.vlan())
            && !port.config.is_mirror()
            && owner.map_or(!port.config.locked, |owner| owner == port.id)
    }

    /// Rebuilds the static addresses and each port's mirrors from the ports' settings.
    pub(crate) fn derive(&mut self) {
        let ordinary = self.entries().filter(|port| !port.config.is_mirror());
        let statics = ordinary.flat_map(|port| port.config.macs.iter().map(|mac| (mac.0, port.id)));
        self.statics = statics.collect();
        self.statics.sort_unstable();

        let mirrors = self.entries().filter(|port| port.config.is_mirror());
        let mirrors: Vec<_> = mirrors.map(|port| (port.id, port.config.clone())).collect();
        for port in self.ports.iter_mut().flatten() {
            let watches = |mirror: &PortConfig| {
                mirror.mirrored.iter().any(|name| name == "*" || **name == *port.name)
            };
            let watching = mirrors.iter().filter(|(_, mirror)| watches(mirror));
            port.mirrors =
                watching.filter(|_| !port.config.is_mirror()).map(|(id, _)| *id).collect();
        }
    }
}
