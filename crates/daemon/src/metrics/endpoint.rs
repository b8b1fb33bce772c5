//! `[metrics.NAME]`: an HTTP endpoint for Prometheus.

use std::net::{Ipv4Addr, SocketAddr};

use control_api::status::{Details, MetricsStatus};
use control_api::{Section, SectionInfo};
use engine::topology::spec::{Folder, spec};
use engine::topology::value::{Value, parsed};
use engine::topology::{Problem, schema};
use engine::{Context, Kind, ResourceSpec, Running, SectionKinds};
use parking_lot::Mutex;
use serde_json::Value as Json;

use super::http::{self, Server};

/// `[metrics.NAME]`.
const METRICS: Section = Section::new(&SectionInfo {
    key: "metrics",
    about: "An HTTP endpoint for Prometheus",
    rank: 100,
    is_device: false,
    stores_data: false,
});

pub(crate) fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<MetricsSpec>()];
    SectionKinds::new(METRICS, kinds)
}

spec! {
    struct MetricsSpec {
        /// An IP address and a port, such as [::]:9464, or a port of 127.0.0.1
        listen: Listen,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Listen(SocketAddr);

impl Value for Listen {
    const PLACEHOLDER: &'static str = "ADDRESS";
    const EXPECTED: &'static str = "a port, or an IP address with one such as \"0.0.0.0:9464\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| {
            let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
            let local = port.map(|port| (Ipv4Addr::LOCALHOST, port).into());
            local.or_else(|_| text.parse()).ok().map(Self)
        })
    }

    fn write(&self) -> Json {
        self.0.to_string().into()
    }

    fn schema() -> Json {
        let address = r"^\s*(localhost|[0-9.]+|\[.+\]):[0-9]+\s*$";
        schema::either([schema::whole(0, u16::MAX.into()), schema::text(address)])
    }
}

/// A running endpoint. It has no server only while it moves to another address, or has failed to.
struct Endpoint(Mutex<Option<(Listen, Server)>>);

impl Endpoint {
    /// Stops the server outside the lock, for which a scrape that is under way may be waiting.
    fn close(&self) {
        let served = self.0.lock().take();
        served.into_iter().for_each(|(_, server)| server.stop());
    }
}

impl Running for Endpoint {
    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.close();
        Ok(())
    }
}

impl MetricsSpec {
    fn serve(&self, cx: &Context) -> Result<(Listen, Server), Problem> {
        let engine = cx.engine.downgrade();
        let page =
            move || engine.upgrade().and_then(|it| super::text(&it.status(), &it.stats()).ok());
        let server = Server::start(self.listen.0, page);
        server.map(|server| (self.listen, server)).map_err(|error| {
            let remedy = match error.kind() {
                std::io::ErrorKind::AddrInUse => "stop what listens there, or choose another port",
                std::io::ErrorKind::PermissionDenied => "choose a port from 1024 up",
                _ => "choose an address that this host has",
            };
            let cause = format!("cannot listen on {}: {error}", self.listen.0);
            let may_pass = error.kind() != std::io::ErrorKind::PermissionDenied;
            Problem { may_pass, ..Problem::new(cause, remedy).under("listen") }
        })
    }
}

impl ResourceSpec for MetricsSpec {
    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        Ok(Box::new(Endpoint(Mutex::new(Some(self.serve(cx)?)))))
    }

    /// The address changes in place, since the old address and the new may overlap.
    fn live_keys(&self) -> &'static [&'static str] {
        &["listen"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(endpoint) = cx.own::<Endpoint>() else { return Ok(()) };
        if endpoint.0.lock().as_ref().is_none_or(|(listen, _)| *listen != self.listen) {
            endpoint.close();
            let served = self.serve(cx)?;
            *endpoint.0.lock() = Some(served);
        }
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let address = cx.own::<Endpoint>().and_then(|own| Some(own.0.lock().as_ref()?.1.address()));
        MetricsStatus { url: address.map(|address| format!("http://{address}{}", http::PATH)) }
            .into()
    }
}
