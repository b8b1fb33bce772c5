//! A `vf` port that runs.

use crate::section;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use sriov::Pf;
use virtio_devices::{HostPort, NicServer};
use vswitch::host::{Interface, OpenError};
use vswitch::{Port, PortConfig, PortStats, Switch, SwitchConfig};

use super::VfSpec;
use super::filters::{self, Keeper};
use crate::Context;
use crate::sriov::problem;
use engine::topology::Problem;

pub struct VfPort {
    /// An uplink's. It shares `host`, so it goes first.
    keeper: Option<Keeper>,
    pub(in crate::port) nic: Option<NicServer>,
    pub(in crate::port) host: Arc<HostPort>,
    target: Arc<Target>,
}

/// The VF. Its interface is looked up each time, since binding it again can change the name.
pub(super) struct Target {
    pf: String,
    vf: usize,
    mtu: Mutex<Option<u16>>,
}

pub(super) fn find(pf: &str, vf: usize) -> Result<sriov::Interface, sriov::Error> {
    Pf::find(pf)?.vf_interface(vf)
}

impl Target {
    pub(super) fn interface(&self) -> Result<sriov::Interface, sriov::Error> {
        find(&self.pf, self.vf)
    }

    fn prepare(&self, is_wired: bool) -> Result<sriov::Interface, sriov::Error> {
        let interface = self.interface()?;
        interface.dedicate(*self.mtu.lock().unwrap_or_else(PoisonError::into_inner))?;
        if is_wired {
            filters::accept(&interface, &[])?;
        }
        Ok(interface)
    }
}

impl VfPort {
    pub(super) fn start(spec: &VfSpec, cx: &Context) -> Result<Self, Problem> {
        let (keys, name) = (&spec.keys, cx.id.name.as_str());
        let (pf, mtu) = (keys.pf.as_str().into(), keys.mtu.map(|mtu| mtu.0).into());
        let target = Arc::new(Target { pf, vf: spec.vf(), mtu });
        let (driver, is_wired) = (keys.driver.driver(), spec.nic.is_some());
        target.prepare(is_wired).map_err(|error| problem(error).under("vf"))?;
        let serve = |port| {
            let target = target.clone();
            let open = move |port: &_| {
                let interface = target.prepare(is_wired).map_err(|error| OpenError::Io {
                    action: "opening the VF".into(),
                    cause: io::Error::other(error),
                })?;
                Interface::netdev(port, interface.name(), driver)
            };
            let host = HostPort::serve(port, cx.cores, open);
            host.map(Arc::new).map_err(|error| Problem::from_error(error).under("vf"))
        };
        let Some(nic) = &spec.nic else {
            let host = serve(keys.wiring().join(cx)?)?;
            let switch =
                cx.base::<crate::switch::OpenSwitch>(&section::SWITCH.id(&keys.switch))?.0.clone();
            let keeper = Keeper::start(switch, name.into(), host.clone(), target.clone())?;
            return Ok(Self { keeper: Some(keeper), nic: None, host, target });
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
        Ok(Self { keeper: None, nic: Some(nic.serve(inner, cx)?), host, target })
    }

    /// The one that the topology's keys describe.
    pub fn port(&self) -> &Port {
        self.nic.as_ref().map_or(self.host.port(), NicServer::port)
    }

    /// Those of [`Self::port`], with what is dropped at the wire's other end.
    pub fn stats(&self) -> PortStats {
        let mut stats = self.port().stats();
        if self.nic.is_some() {
            let outer = self.host.port().stats();
            stats.drops.iter_mut().for_each(|(why, count)| *count += outer.dropped(*why));
        }
        stats
    }

    pub fn warnings(&self) -> Vec<String> {
        self.keeper.iter().filter_map(Keeper::warning).collect()
    }

    pub(super) fn set_mtu(&self, mtu: Option<u16>) -> Result<(), Problem> {
        let mut own = self.target.mtu.lock().unwrap_or_else(PoisonError::into_inner);
        // An interface that is away gets it when it returns.
        if let Some(interface) = self.target.interface().ok().filter(|_| *own != mtu) {
            interface.dedicate(mtu).map_err(|error| problem(error).under("mtu"))?;
        }
        *own = mtu;
        Ok(())
    }
}
