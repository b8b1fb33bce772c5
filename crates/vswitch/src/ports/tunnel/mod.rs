//! VXLAN tunnels to other hosts (RFC 7348), plain or protected by ESP (RFC 4303).
//!
//! An [`Underlay`] is a socket, which tunnels with different VNIs share. A [`Tunnel`] is a port that
//! sends to its peers from whichever thread has frames for it. What arrives waits until the
//! underlay is polled, as an [`Interface`](crate::host::Interface::tunnels).
//!
//! ```
//! use std::net::Ipv4Addr;
//! use vswitch::tunnel::{Binding, Tunnel, TunnelConfig, Underlay};
//! use vswitch::{PortConfig, Switch, SwitchConfig};
//!
//! let switch = Switch::new(SwitchConfig::new())?;
//! let underlay = Underlay::bind(Binding::Vxlan((Ipv4Addr::LOCALHOST, 0).into()))?;
//! let config = TunnelConfig::new(&underlay, 42).peers([Ipv4Addr::new(127, 0, 0, 2).into()]);
//! let tunnel = Tunnel::open(switch.add_port("overlay", PortConfig::new())?, &config)?;
//! assert_eq!(tunnel.status().peers[0].frames_out, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod error;
mod esp;
mod keeper;
mod path;
mod plan;
mod receive;
mod send;
mod status;
mod sys;
mod underlay;
mod wire;

use std::fmt;
use std::sync::{Arc, Mutex};

pub use self::config::{Esp, TunnelConfig};
pub use self::error::TunnelError;
pub use self::esp::Cipher;
#[doc(hidden)]
pub use self::esp::SealingBench;
use self::keeper::Keeper;
use self::plan::Plan;
use self::send::Sender;
pub use self::status::{PeerStatus, TunnelStatus};
pub use self::underlay::{Binding, Underlay};
use crate::{Attached, Port, lock};

/// A port whose frames go to other hosts. It has a thread for what must not hold up a frame.
/// Dropping it waits for that thread, and removes the port.
pub struct Tunnel {
    /// Held throughout a change.
    sender: Mutex<Option<Attached<Sender>>>,
    keeper: Keeper,
    port: Port,
}

impl Tunnel {
    /// Makes `port` a tunnel. With ESP, this waits for the disk.
    pub fn open(port: Port, config: &TunnelConfig<'_>) -> Result<Self, TunnelError> {
        let tunnel = Self { sender: Mutex::new(None), keeper: Keeper::start(&port)?, port };
        tunnel.configure(config).map(|()| tunnel)
    }

    /// Replaces its settings and keys with no frame lost, or else leaves them as they are. It also
    /// takes up changes to the port's `mtu` and `max_macs`.
    pub fn configure(&self, config: &TunnelConfig<'_>) -> Result<(), TunnelError> {
        let mut attached = lock(&self.sender);
        let old = self.keeper.plan();
        let new = Arc::new(Plan::new(&self.port, config, old.as_deref())?);
        let sender = Sender::new(new.clone(), self.keeper.bell())?;
        if let Err(error) = self.listen(Some(&new), old.as_ref()) {
            // The old plan's VNI and SPIs were ours a moment ago.
            let _ = self.listen(old.as_ref(), Some(&new));
            return Err(error);
        }
        *attached = Some(self.port.attach(0, sender));
        self.keeper.follow(new);
        Ok(())
    }

    /// Has the underlays deliver by `plan`, in place of `other`.
    fn listen(
        &self,
        plan: Option<&Arc<Plan>>,
        other: Option<&Arc<Plan>>,
    ) -> Result<(), TunnelError> {
        if let Some(plan) = plan {
            plan.underlays().try_for_each(|underlay| underlay.join(plan, &self.port))?;
        }
        for underlay in other.iter().flat_map(|other| other.underlays()) {
            if !plan.is_some_and(|plan| plan.underlays().any(|own| own.is(underlay))) {
                underlay.leave(&self.port);
            }
        }
        Ok(())
    }

    /// Its port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// How it and its peers are doing.
    pub fn status(&self) -> TunnelStatus {
        self.keeper.plan().map(|plan| TunnelStatus::of(&plan)).unwrap_or_default()
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        // The keeper stops after this, so what it saves last is final.
        let _ = self.listen(None, self.keeper.plan().as_ref());
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").field("port", &self.port).finish_non_exhaustive()
    }
}
