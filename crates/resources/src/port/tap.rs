//! `kind = "tap"`: a TAP device, by which the host is on a switch.

use control_api::status::Details;
use vswitch::host::Interface;

use super::keys::{InterfaceName, QueueCount};
use super::{AnyPort, PortSpec, Wiring, host, report};
use crate::{Context, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::value::Whole;
use engine::topology::{Id, Problem};

port_spec! {
    struct TapSpec {
        /// The TAP device, which is made if there is none [default: the port's name]
        interface: Option<InterfaceName>,
        /// The TAP device's queues [default: 1]
        queues: QueueCount = Whole(1),
    }
}

impl TapSpec {
    fn device<'a>(&'a self, id: &'a Id) -> &'a str {
        self.interface.as_ref().map_or(id.name.as_str(), |name| &name.0)
    }
}

impl PortSpec for TapSpec {
    fn on_switch(&self) -> Option<Wiring<'_>> {
        Some(self.wiring())
    }

    fn interface<'a>(&'a self, id: &'a Id) -> Option<&'a str> {
        Some(self.device(id))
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
            (self.device(cx.id).to_owned(), self.queues.0, self.mtu.map(|mtu| mtu.0));
        let open = move |port: &_| Interface::tap(port, &name, queues, mtu);
        let server = host::serve(self.wiring().join(cx)?, cx, Some(self.device(cx.id)), open);
        server.map(AnyPort::boxed).map_err(|problem| problem.under("interface"))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        self.wiring().update(cx)
    }

    fn status(&self, cx: &Context) -> Details {
        report::host_status(&self.wiring(), cx, self.device(cx.id)).into()
    }
}
