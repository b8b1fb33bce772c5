//! A running port of any kind.

use std::any::Any;
use std::io;

use bdev::WriteClaim;
use control_api::stats::Counters;
use engine::topology::Problem;
use serde::Serialize;
use serde::de::DeserializeOwned;
use virtio_devices::{HostPort, NicServer};
use vswitch::{Port, PortStats, Saved};

use super::report;
use crate::{Context, HandoverState, Running};

/// A kind of port while it runs. The methods that [`Running`] has too mean the same here.
pub(crate) trait RunningPort: Any + Send + Sync {
    /// The switch's port, which the topology's keys describe.
    fn port(&self) -> &Port;

    /// The guest's NIC that the port serves.
    fn nic(&self) -> Option<&NicServer> {
        None
    }

    /// The host's interface that the port serves.
    fn host(&self) -> Option<&HostPort> {
        None
    }

    fn stats(&self) -> PortStats {
        self.port().stats()
    }

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    fn set_cpus(&self, cpus: &[usize]) {
        self.host().iter().for_each(|host| host.set_cpus(cpus));
        self.nic().iter().for_each(|nic| nic.set_cpus(cpus));
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        self.host().map_or_else(|| Ok(HandoverState::default()), super::host::save)
    }

    fn save_final(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState::default())
    }

    fn restore_final(&self, _: HandoverState) -> Result<(), Problem> {
        Ok(())
    }
}

/// The one type by which the engine knows every running port.
pub(crate) struct AnyPort(Box<dyn RunningPort>);

impl AnyPort {
    pub(super) fn boxed(port: impl RunningPort) -> Box<dyn Running> {
        Box::new(Self(Box::new(port)))
    }

    /// The port that `cx` is for, if it runs.
    pub(super) fn own<'a>(cx: &'a Context) -> Option<&'a dyn RunningPort> {
        Some(&*cx.own::<Self>()?.0)
    }

    /// The port that `cx` is for, if it runs and is a `T`.
    pub(super) fn own_as<'a, T: RunningPort>(cx: &'a Context) -> Option<&'a T> {
        (Self::own(cx)? as &dyn Any).downcast_ref()
    }

    pub(crate) fn port(&self) -> &Port {
        self.0.port()
    }
}

impl Running for AnyPort {
    fn is_connected(&self) -> bool {
        self.0.nic().is_some_and(|server| server.status().connected)
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    fn stats(&self) -> Option<Counters> {
        Some(report::stats(&*self.0))
    }

    fn set_cpus(&self, cpus: &[usize]) {
        self.0.set_cpus(cpus);
    }

    fn can_overlap(&self) -> bool {
        self.0.host().and_then(HostPort::interface).is_none_or(|open| open.can_be_adopted())
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        self.0.save()
    }

    fn save_final(&self) -> Result<HandoverState, Problem> {
        self.0.save_final()
    }

    fn restore_final(&self, state: HandoverState) -> Result<Option<WriteClaim>, Problem> {
        self.0.restore_final(state).map(|()| None)
    }
}

/// A switch's or a port's saved state, as the engine passes it on.
pub(crate) fn encode<T: Serialize>(saved: io::Result<Saved<T>>) -> Result<HandoverState, Problem> {
    let Saved { state, fds } = saved.map_err(|error| {
        let cause = format!("cannot pass the port to the new daemon: {error}");
        Problem::new(cause, "check the limit on open files, and that /proc is mounted")
    })?;
    let facts = serde_json::to_value(state).map_err(Problem::from_error)?;
    Ok(HandoverState { facts, fds })
}

/// The reverse of [`encode`]. The descriptors are duplicated.
pub(crate) fn decode<T: DeserializeOwned>(handover: &HandoverState) -> Result<Saved<T>, Problem> {
    let state = T::deserialize(&handover.facts).map_err(|error| {
        let cause = format!("the old daemon's description of it cannot be read: {error}");
        Problem::new(cause, "upgrade to a newer version")
    })?;
    Ok(Saved { state, fds: HandoverState::of(&handover.fds)?.fds })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use serde_json::Value as Json;
    use vswitch::tunnel::{TunnelFinalState, TunnelState};
    use vswitch::{PortConfig, SavedMacs, Switch, SwitchConfig};

    use super::super::host::Facts;
    use super::*;

    /// Reads a member of the golden file, and checks that it would be written as it is.
    fn golden<T: Serialize + DeserializeOwned>(key: &str) -> T {
        let all: Json = serde_json::from_str(include_str!("handover-v1.json")).unwrap();
        let read = || decode::<T>(&all[key].clone().into()).unwrap();
        assert_eq!(encode(Ok(read())).unwrap().facts, all[key], "{key}");
        read().state
    }

    #[test]
    fn the_golden_handover_is_read_and_written_as_it_is() {
        assert!(matches!(golden("netdev"), Facts::Netdev(_)));
        assert!(matches!(golden("closed"), Facts::Closed(_)));
        golden::<TunnelState>("vxlan");
        golden::<TunnelFinalState>("vxlan_final");

        let (switch, now) = (Switch::new(SwitchConfig::new()).unwrap(), Instant::now());
        let _port = switch.add_port("uplink", PortConfig::new().vlan(10)).unwrap();
        switch.restore_macs(&golden::<SavedMacs>("switch"), now);
        let entry = switch.fdb(now).remove(0);
        assert_eq!(entry.mac.to_string(), "02:00:00:00:00:00");
        assert_eq!((entry.vlan, entry.age), (Some(10), Some(Duration::from_secs(17))));
    }
}
