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
mod handover;
mod path;
mod receive;
mod send;
mod status;
mod sys;
mod table;
mod task;
mod underlay;
mod wire;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::config::{Esp, TunnelConfig};
pub use self::error::TunnelError;
pub use self::esp::Cipher;
#[doc(hidden)]
pub use self::esp::SealingBench;
pub use self::handover::{TunnelFinalState, TunnelState};
use self::send::Sender;
pub use self::status::{PeerStatus, TunnelStatus};
use self::table::TunnelTable;
use self::task::TunnelTask;
pub use self::underlay::{Binding, Underlay};
use crate::{Attached, Maintenance, Port, Saved};

/// A port whose frames go to other hosts. A [`Maintenance`] task does what must not hold up a frame.
/// Dropping the tunnel waits for that task, and removes the port.
pub struct Tunnel {
    /// Held throughout a change.
    sender: Mutex<Option<Attached<Sender>>>,
    task: TunnelTask,
    port: Port,
}

impl Tunnel {
    /// Makes `port` a tunnel. With ESP, this waits for the disk.
    pub fn open(port: Port, config: &TunnelConfig<'_>) -> Result<Self, TunnelError> {
        Self::start(port, config, None)
    }

    /// Makes `port` the tunnel that another process has [saved](Self::save). `config` must have the
    /// underlays and keys that `saved` gives. Call [`restore_final`](Self::restore_final) before the
    /// underlays are polled.
    pub fn adopt(
        port: Port,
        config: &TunnelConfig<'_>,
        saved: &Saved<TunnelState>,
    ) -> Result<Self, TunnelError> {
        Self::start(port, config, Some(saved))
    }

    fn start(
        port: Port,
        config: &TunnelConfig<'_>,
        saved: Option<&Saved<TunnelState>>,
    ) -> Result<Self, TunnelError> {
        let pool = config.maintenance.cloned().unwrap_or_else(|| Maintenance::new("tunnel", 1));
        let tunnel =
            Self { sender: Mutex::new(None), task: TunnelTask::start(&port, &pool)?, port };
        tunnel.apply(config, saved).map(|()| tunnel)
    }

    /// Replaces the tunnel's settings and keys with no frame lost, or else leaves them as they are.
    /// It also takes up changes to the port's `mtu` and `max_macs`.
    pub fn configure(&self, config: &TunnelConfig<'_>) -> Result<(), TunnelError> {
        self.apply(config, None)
    }

    fn apply(
        &self,
        config: &TunnelConfig<'_>,
        saved: Option<&Saved<TunnelState>>,
    ) -> Result<(), TunnelError> {
        let mut attached = self.sender.lock();
        let old = self.task.table();
        let new = Arc::new(TunnelTable::new(&self.port, config, old.as_deref(), saved)?);
        let sender = Sender::new(new.clone(), self.task.waker())?;
        if let Err(error) = self.listen(Some(&new), old.as_ref()) {
            // The old table's VNI and SPIs were ours a moment ago.
            let _ = self.listen(old.as_ref(), Some(&new));
            return Err(error);
        }
        *attached = Some(self.port.attach(0, sender));
        self.task.set_table(new);
        Ok(())
    }

    /// Has the underlays deliver by `table`, in place of `other`.
    fn listen(
        &self,
        table: Option<&Arc<TunnelTable>>,
        other: Option<&Arc<TunnelTable>>,
    ) -> Result<(), TunnelError> {
        if let Some(table) = table {
            table.underlays().try_for_each(|underlay| underlay.join(table, &self.port))?;
        }
        for underlay in other.iter().flat_map(|other| other.underlays()) {
            if !table.is_some_and(|table| table.underlays().any(|own| own.is(underlay))) {
                underlay.leave(&self.port);
            }
        }
        Ok(())
    }

    /// The tunnel's port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The state of the tunnel and its peers.
    pub fn status(&self) -> TunnelStatus {
        self.task.table().map(|table| TunnelStatus::of(&table)).unwrap_or_default()
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        // The task stops after this, so what it saves last is final.
        let _ = self.listen(None, self.task.table().as_ref());
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").field("port", &self.port).finish_non_exhaustive()
    }
}
