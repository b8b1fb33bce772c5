//! `kind = "tap"`: a TAP device, by which the host is on a switch.

use std::sync::Mutex;

use control_api::status::Details;
use virtio_devices::HostPort;
use vswitch::host::Interface;

use super::keys::{InterfaceName, QueueCount};
use super::{Served, Wiring, report};
use crate::{Context, HandoverState, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::value::Whole;
use engine::topology::{Id, Problem};

port_spec! {
    struct TapSpec {
        /// The TAP device, which is made if there is none [default: the port's name]
        interface: Option<InterfaceName>,
        /// Its queues [default: 1]
        queues: QueueCount = Whole(1),
    }
}

impl TapSpec {
    pub(super) fn interface<'a>(&'a self, id: &'a Id) -> &'a str {
        self.interface.as_ref().map_or(id.name.as_str(), |name| &name.0)
    }
}

impl ResourceSpec for TapSpec {
    fn check(&self) -> Result<(), Problem> {
        self.wiring().check()
    }

    fn uses(&self) -> Vec<Use> {
        self.wiring().uses()
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (name, queues, mtu) =
            (self.interface(cx.id).to_owned(), self.queues.0, self.mtu.map(|mtu| mtu.0));
        let inherited =
            Mutex::new(cx.handover.as_ref().map(|it| HandoverState::of(&it.fds)).transpose()?);
        let open = move |port: &_| match inherited.lock().ok().and_then(|mut once| once.take()) {
            Some(HandoverState { fds, .. }) if !fds.is_empty() => {
                Interface::adopt_tap(port, &name, fds)
            }
            _ => Interface::tap(port, &name, queues, mtu),
        };
        let server = HostPort::serve(self.wiring().join(cx)?, cx.cores, open);
        Ok(Box::new(Served::Host(server.map_err(|e| Problem::from_error(e).under("interface"))?)))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        self.wiring().update(cx)
    }

    fn status(&self, cx: &Context) -> Details {
        report::host_status(&self.wiring(), cx, self.interface(cx.id)).into()
    }
}
