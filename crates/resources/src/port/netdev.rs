//! `kind = "netdev"`: an interface that exists already, such as a NIC or a veth.

use bdev::Info;
use control_api::status::Details;
use vswitch::host::{Driver, Interface, OpenError};

use super::keys::InterfaceName;
use super::{AnyPort, PortSpec, Wiring, host, report};
use crate::{Context, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::value::words;
use engine::topology::{Id, Problem};

words! {
    enum Choice { Auto = "auto", Xdp = "af_xdp", Packet = "af_packet" }
}

impl Choice {
    pub(super) fn driver(self) -> Option<Driver> {
        match self {
            Self::Auto => None,
            Self::Xdp => Some(Driver::Xdp),
            Self::Packet => Some(Driver::Packet),
        }
    }
}

port_spec! {
    struct NetdevSpec {
        /// The interface
        interface: InterfaceName,
        /// "af_xdp", "af_packet", or "auto" for AF_XDP where it works [default: auto]
        driver: Choice = Choice::Auto,
    }
}

impl PortSpec for NetdevSpec {
    fn on_switch(&self) -> Option<Wiring<'_>> {
        Some(self.wiring())
    }

    fn interface<'a>(&'a self, _: &'a Id) -> Option<&'a str> {
        Some(&self.interface.0)
    }
}

impl ResourceSpec for NetdevSpec {
    fn check(&self) -> Result<(), Problem> {
        self.wiring().check()
    }

    fn uses(&self) -> Vec<Use> {
        self.wiring().uses()
    }

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        match Interface::check_netdev(&self.interface.0) {
            // Whoever checks a file need not have the daemon's privileges.
            Ok(()) | Err(OpenError::Privilege { .. }) => Ok(None),
            Err(error) => Err(host::problem(error).under("interface")),
        }
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (name, driver) = (self.interface.0.clone(), self.driver.driver());
        let open = move |port: &_| Interface::netdev(port, &name, driver);
        let server = host::serve(self.wiring().join(cx)?, cx, None, open);
        server.map(AnyPort::boxed).map_err(|problem| problem.under("interface"))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        self.wiring().update(cx)
    }

    fn status(&self, cx: &Context) -> Details {
        report::host_status(&self.wiring(), cx, &self.interface.0).into()
    }
}
