//! What an engine's tunnels share: a socket for each address, and their maintenance threads.

use std::collections::HashMap;
use std::sync::Arc;

use engine::topology::Problem;
use parking_lot::Mutex;
use virtio_devices::{Cores, HostPort};
use vswitch::host::Interface;
use vswitch::tunnel::{Binding, Underlay};
use vswitch::{Maintenance, PortConfig, Switch, SwitchConfig};

/// So many tunnels can wait for their records' storage before another is delayed.
const MAX_THREADS: usize = 16;

pub(super) struct Tunnels {
    /// Held while a socket opens or closes, since an address can be bound only once.
    sockets: Mutex<HashMap<Binding, Arc<PolledSocket>>>,
    pub(super) maintenance: Maintenance,
}

impl Default for Tunnels {
    fn default() -> Self {
        Self { sockets: Mutex::default(), maintenance: Maintenance::new("tunnel", MAX_THREADS) }
    }
}

struct PolledSocket {
    underlay: Underlay,
    server: HostPort,
}

/// A tunnel's use of a socket, which is open and polled for as long as any tunnel uses it.
pub(super) struct SharedSocket {
    // The fields are dropped in this order.
    socket: Arc<PolledSocket>,
    _closer: Closer,
}

/// Closes the socket for a binding, if no tunnel uses it any longer.
struct Closer(Arc<Tunnels>, Binding);

impl Tunnels {
    /// The socket for `binding`, which `open` gives unless a tunnel has it already.
    pub(super) fn socket(
        self: &Arc<Self>,
        binding: Binding,
        cores: &Cores,
        open: impl FnOnce() -> Result<Underlay, Problem>,
    ) -> Result<SharedSocket, Problem> {
        let mut sockets = self.sockets.lock();
        let socket = match sockets.get(&binding) {
            Some(socket) => socket.clone(),
            None => Arc::new(PolledSocket::serve(open()?, cores)?),
        };
        sockets.insert(binding, socket.clone());
        Ok(SharedSocket { socket, _closer: Closer(self.clone(), binding) })
    }
}

impl PolledSocket {
    /// The socket gets a port of its own, so that no tunnel's limit or removal holds up the others.
    fn serve(underlay: Underlay, cores: &Cores) -> Result<Self, Problem> {
        let port = Switch::new(SwitchConfig::new().max_macs(0))
            .and_then(|switch| switch.add_port(&underlay.binding().to_string(), PortConfig::new()));
        let polled = underlay.clone();
        let interface = move |_: &_| Ok(Interface::tunnels(&polled));
        let server = HostPort::serve(port.map_err(Problem::from_error)?, cores, interface);
        Ok(Self { underlay, server: server.map_err(Problem::from_error)? })
    }
}

impl SharedSocket {
    pub(super) fn underlay(&self) -> &Underlay {
        &self.socket.underlay
    }

    /// Tunnels that share the socket share its cores too, and the last call decides.
    pub(super) fn set_cpus(&self, cpus: &[usize]) {
        self.socket.server.set_cpus(cpus);
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let mut sockets = self.0.sockets.lock();
        if sockets.get(&self.1).is_some_and(|socket| Arc::strong_count(socket) == 1) {
            sockets.remove(&self.1);
        }
    }
}
