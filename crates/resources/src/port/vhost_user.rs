//! `kind = "vhost-user"`: a guest's NIC.

use crate::ContextExt;
use control_api::status::{Details, PortStatus};
use std::path::PathBuf;

use virtio_devices::{DeviceStatus, Nic, NicServer};
use vswitch::{MAX_QUEUES, MacAddr, Port};

use super::keys::QueueCount;
use super::{AnyPort, PortSpec, RunningPort, Wiring, report};
use crate::device::{Role, SocketKeys, attachment, with_socket};
use crate::{Context, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::{Name, Problem};

with_socket! { port_spec! {
    struct NicSpec {
        /// The vhost-user socket
        socket: PathBuf,
        /// The most queue pairs a VM may use, which vmm-args then asks for [default: 64]
        queues: Option<QueueCount>,
        /// Offer checksum offload and TSO [default: true]
        offloads: bool = true,
        /// Offer the link's state and the MTU to a VMM that reads them from us, as QEMU does not
        config_space: bool = false,
    }
}}

impl NicSpec {
    /// The MAC address for the port's guest. VMMs would give every guest the same, or a new one
    /// each time.
    pub fn mac(&self, name: &Name) -> MacAddr {
        const LOCALLY_ADMINISTERED: u8 = 2;
        let [a, b, c, d, e, ..] = name.fingerprint().to_le_bytes();
        self.macs.first().map(|mac| mac.0).unwrap_or([LOCALLY_ADMINISTERED, a, b, c, d, e].into())
    }

    pub(super) fn serve(&self, port: Port, cx: &Context) -> Result<NicServer, Problem> {
        let server = Nic::new(port)
            .queue_pairs(self.queues.map_or(MAX_QUEUES, |count| count.0))
            .offloads(self.offloads)
            .config_space(self.config_space)
            .serve(cx.id.name.as_str(), cx.cores, cx.endpoint(self.socket_keys())?);
        server.map_err(Problem::from_error)
    }
}

impl PortSpec for NicSpec {
    fn on_switch(&self) -> Option<Wiring<'_>> {
        Some(self.wiring())
    }
}

impl RunningPort for NicServer {
    fn port(&self) -> &Port {
        self.port()
    }

    fn nic(&self) -> Option<&NicServer> {
        Some(self)
    }
}

impl ResourceSpec for NicSpec {
    fn check(&self) -> Result<(), Problem> {
        self.wiring().check()
    }

    fn uses(&self) -> Vec<Use> {
        self.wiring().uses()
    }

    fn socket(&self) -> Option<SocketKeys<'_>> {
        Some(self.socket_keys())
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        self.serve(self.wiring().join(cx)?, cx).map(AnyPort::boxed)
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        self.wiring().update(cx)?;
        if let Some(server) = AnyPort::own(cx).and_then(RunningPort::nic) {
            server.refresh();
        }
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let device = AnyPort::own(cx).and_then(RunningPort::nic).map(NicServer::status);
        let why_down = device.as_ref().and_then(|device| why_down(device, self.mode));
        let attachment = Some(attachment(self.socket_keys(), device));
        PortStatus { attachment, ..report::status(&self.wiring(), cx, why_down) }.into()
    }
}

fn why_down(device: &DeviceStatus, role: Role) -> Option<String> {
    if !device.connected {
        return Some(match role {
            Role::Server => "no VMM has connected to its socket".into(),
            Role::Client => "no VMM is listening on its socket".into(),
        });
    }
    if let Some((queue, why)) =
        device.queues.iter().find_map(|q| Some((q.index, q.error.as_ref()?)))
    {
        return Some(format!("queue {queue} has stopped: {why}"));
    }
    let has = |parity| device.queues.iter().any(|queue| queue.index % 2 == parity);
    (!has(0) || !has(1)).then(|| "the guest's driver has not started its queues".into())
}
