//! A `vf` port that runs.

use crate::section;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sriov::Pf;
use virtio_devices::{HostPort, NicServer};
use vswitch::host::{Interface, OpenError};
use vswitch::{Port, PortConfig, PortStats, Switch, SwitchConfig};

use super::VfSpec;
use super::filters::{self, FilterSync};
use crate::Context;
use crate::port::{RunningPort, host};
use crate::sriov::problem;
use engine::topology::Problem;

pub(super) struct VfPort {
    /// An uplink's filters. Their task shares `host`, so they are dropped first.
    filters: Option<FilterSync>,
    nic: Option<NicServer>,
    host: Arc<HostPort>,
    target: Arc<VfTarget>,
}

/// The VF. Its interface is looked up each time, since binding it again can change the name.
pub(super) struct VfTarget {
    pf: String,
    vf: usize,
    mtu: Mutex<Option<u16>>,
}

pub(super) fn find(pf: &str, vf: usize) -> Result<sriov::Interface, sriov::Error> {
    Pf::find(pf)?.vf_interface(vf)
}

impl VfTarget {
    pub(super) fn interface(&self) -> Result<sriov::Interface, sriov::Error> {
        find(&self.pf, self.vf)
    }

    fn prepare(&self, is_wired: bool) -> Result<sriov::Interface, sriov::Error> {
        let interface = self.interface()?;
        interface.dedicate(*self.mtu.lock())?;
        if is_wired {
            filters::accept(&interface, &[])?;
        }
        Ok(interface)
    }
}

impl VfPort {
    pub(super) fn start(spec: &VfSpec, cx: &Context) -> Result<Self, Problem> {
        let keys = &spec.keys;
        let (pf, mtu) = (keys.pf.as_str().into(), keys.mtu.map(|mtu| mtu.0).into());
        let target = Arc::new(VfTarget { pf, vf: spec.vf(), mtu });
        let (driver, is_wired) = (keys.driver.driver(), spec.nic.is_some());
        if host::handover(cx).is_none() {
            target.prepare(is_wired).map_err(|error| problem(error).under("vf"))?;
        }
        let serve = |port| {
            let target = target.clone();
            let open = move |port: &_| {
                let interface = target.prepare(is_wired).map_err(|error| OpenError::Io {
                    action: "opening the VF".into(),
                    cause: io::Error::other(error),
                })?;
                Interface::netdev(port, interface.name(), driver)
            };
            host::serve(port, cx, None, open).map(Arc::new).map_err(|problem| problem.under("vf"))
        };
        let Some(nic) = &spec.nic else {
            let host = serve(keys.wiring().join(cx)?)?;
            let switch =
                cx.base::<crate::switch::OpenSwitch>(&section::SWITCH.id(&keys.switch))?.0.clone();
            let filters = FilterSync::start(cx, switch, host.clone(), target.clone())?;
            return Ok(Self { filters: Some(filters), nic: None, host, target });
        };
        let wire = Switch::new(SwitchConfig::new().hub(true).max_macs(0));
        let ends = wire.and_then(|wire| {
            Ok((
                wire.add_port("vf", PortConfig::new())?,
                wire.add_port("guest", nic.wiring().config())?,
            ))
        });
        let (outer, inner) = ends.map_err(Problem::from_error)?;
        let host = serve(outer)?;
        Ok(Self { filters: None, nic: Some(nic.serve(inner, cx)?), host, target })
    }

    pub(super) fn set_mtu(&self, mtu: Option<u16>) -> Result<(), Problem> {
        let mut own = self.target.mtu.lock();
        // An interface that is away gets it when it returns.
        if let Some(interface) = self.target.interface().ok().filter(|_| *own != mtu) {
            interface.dedicate(mtu).map_err(|error| problem(error).under("mtu"))?;
        }
        *own = mtu;
        Ok(())
    }
}

impl RunningPort for VfPort {
    fn port(&self) -> &Port {
        self.nic.as_ref().map_or(self.host.port(), NicServer::port)
    }

    fn nic(&self) -> Option<&NicServer> {
        self.nic.as_ref()
    }

    fn host(&self) -> Option<&HostPort> {
        Some(&self.host)
    }

    /// The counters of a wired guest include what is dropped at the VF's end.
    fn stats(&self) -> PortStats {
        let mut stats = self.port().stats();
        if self.nic.is_some() {
            let outer = self.host.port().stats();
            stats.drops.iter_mut().for_each(|(why, count)| *count += outer.dropped(*why));
        }
        stats
    }

    fn warnings(&self) -> Vec<String> {
        self.filters.iter().filter_map(FilterSync::warning).collect()
    }
}
