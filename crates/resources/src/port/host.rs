//! What `tap`, `netdev` and `vf` ports share: a host interface that stays open through upgrades.

use engine::topology::Problem;
use serde::{Deserialize, Serialize};
use virtio_devices::HostPort;
use vswitch::host::{Driver, Interface, NetdevState, OpenError};
use vswitch::{Port, Saved};

use super::{RunningPort, decode, encode};
use crate::{Context, HandoverState};

/// An interface's facts in a handover. An open TAP device has none, and only its queues.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Facts {
    Netdev(NetdevState),
    /// The interface is not open, for this reason.
    Closed(String),
}

impl RunningPort for HostPort {
    fn port(&self) -> &Port {
        self.port()
    }

    fn host(&self) -> Option<&HostPort> {
        Some(self)
    }
}

pub(super) fn problem(error: OpenError) -> Problem {
    Problem { may_pass: error.may_pass(), ..Problem::from_error(error) }
}

pub(super) fn save(host: &HostPort) -> Result<HandoverState, Problem> {
    match host.interface() {
        None => {
            let state = Facts::Closed(host.status().why_down.unwrap_or_default());
            encode(Ok(Saved { state, fds: Vec::new() }))
        }
        Some(open) if open.driver() == Driver::Tap => HandoverState::of(open.tap_queues()),
        Some(open) if !open.can_be_adopted() => Ok(HandoverState::default()),
        Some(open) => encode(
            open.save_netdev()
                .map(|Saved { state, fds }| Saved { state: Facts::Netdev(state), fds }),
        ),
    }
}

/// The handover that `cx` has, unless the last daemon has closed the port and passed nothing.
pub(super) fn handover<'a>(cx: &'a Context) -> Option<&'a HandoverState> {
    cx.handover.as_ref().filter(|state| !state.is_empty())
}

/// Serves the interface that the last daemon has passed on, or else the one that `open` gives.
/// `tap` names the device of a `tap` port.
pub(super) fn serve(
    port: Port,
    cx: &Context,
    tap: Option<&str>,
    open: impl Fn(&Port) -> Result<Interface, OpenError> + Send + Sync + 'static,
) -> Result<HostPort, Problem> {
    let Some(handover) = handover(cx) else {
        return HostPort::serve(port, cx.cores, open).map_err(problem);
    };
    let Saved { state, fds } = decode::<Option<Facts>>(handover)?;
    let interface = match state {
        None => Ok(Interface::adopt_tap(&port, tap.unwrap_or_default(), fds).map_err(problem)?),
        Some(Facts::Netdev(state)) => {
            Ok(Interface::adopt_netdev(&port, &Saved { state, fds }).map_err(problem)?)
        }
        Some(Facts::Closed(why)) => Err(why),
    };
    Ok(HostPort::adopt(port, cx.cores, interface, open))
}
