//! The sockets that tunnels share. Each is open, and polled, for as long as any tunnel uses it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use virtio_devices::{Cores, HostPort};
use vswitch::host::Interface;
use vswitch::tunnel::{Binding, TunnelError, Underlay};
use vswitch::{PortConfig, Switch, SwitchConfig};

use engine::topology::Problem;

/// An address can be bound only once, so these belong to the process.
static OPEN: Mutex<Vec<(Binding, Weak<Polled>)>> = Mutex::new(Vec::new());

pub(super) struct Polled {
    pub(super) underlay: Underlay,
    pub(super) server: HostPort,
}

impl Polled {
    pub(super) fn share(
        binding: Binding,
        cores: &Cores,
        explain: impl FnOnce(TunnelError) -> Problem,
    ) -> Result<Arc<Self>, Problem> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|(_, socket)| socket.strong_count() > 0);
        let same = open.iter().find(|(other, _)| *other == binding);
        if let Some(socket) = same.and_then(|(_, socket)| socket.upgrade()) {
            return Ok(socket);
        }
        let underlay = Underlay::bind(binding).map_err(explain)?;
        // Under a port of its own, so that no one tunnel's limit or removal holds up the others.
        let port = Switch::new(SwitchConfig::new().max_macs(0))
            .and_then(|switch| switch.add_port(&binding.to_string(), PortConfig::new()));
        let polled = underlay.clone();
        let interface = move |_: &_| Ok(Interface::tunnels(&polled));
        let server = HostPort::serve(port.map_err(Problem::from_error)?, cores, interface);
        let socket = Arc::new(Self { underlay, server: server.map_err(Problem::from_error)? });
        open.push((binding, Arc::downgrade(&socket)));
        Ok(socket)
    }
}
