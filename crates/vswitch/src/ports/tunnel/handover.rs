//! What a tunnel passes to the process that takes over: its sockets, keys and sequence numbers.
//!
//! The new process opens no path and waits for no disk. If it fails, this one need undo nothing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::esp::{SavedCounter, SavedGuard, SavedWindow};
use super::{Binding, Tunnel, TunnelError, Underlay};
use crate::handover::{memfd, pass};
use crate::{Saved, SavedMacs};

/// The part of a tunnel that is passed while it still moves frames. Numbers index the descriptors.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TunnelState {
    vxlan: Option<SavedUnderlay>,
    esp: Option<SavedUnderlay>,
    /// The socket that sends to each peer.
    pub(super) peers: BTreeMap<IpAddr, usize>,
    /// A memfd with the lines of the keys in use.
    keys: Option<usize>,
    /// The outbound keys, by fingerprint.
    pub(super) sent: BTreeMap<String, SavedCounter>,
    /// The inbound keys, by fingerprint.
    pub(super) seen: BTreeMap<String, SavedGuard>,
}

#[derive(Debug, Deserialize, Serialize)]
struct SavedUnderlay {
    socket: usize,
    /// The kernel's count of drops, as far as it has been reported.
    overruns: u32,
}

/// The part of a tunnel that changes with each frame, and is passed once it moves none.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TunnelFinalState {
    macs: SavedMacs,
    /// The inbound keys' replay windows, by fingerprint.
    windows: BTreeMap<String, SavedWindow>,
}

impl Tunnel {
    /// What another process needs to [`adopt`](Self::adopt) the tunnel. This waits for no disk.
    pub fn save(&self) -> io::Result<Saved<TunnelState>> {
        let (mut state, mut fds) = (TunnelState::default(), Vec::new());
        let Some(table) = self.task.table() else { return Ok(Saved { state, fds }) };
        for underlay in table.underlays() {
            let overruns = underlay.demux().lock().overruns;
            let saved =
                Some(SavedUnderlay { socket: pass(&mut fds, underlay.socket())?, overruns });
            match underlay.binding() {
                Binding::Vxlan(_) => state.vxlan = saved,
                Binding::EspInUdp(_) | Binding::Esp(_) => state.esp = saved,
            }
        }
        for peer in &table.peers {
            // With ESP, all peers share the underlay's socket.
            let shared = state.esp.as_ref().map(|esp| Ok(esp.socket));
            let socket = shared.unwrap_or_else(|| pass(&mut fds, peer.path.socket()))?;
            state.peers.insert(peer.ip(), socket);
        }
        if table.cipher.is_some() {
            let keys = memfd("esp-keys", table.key_lines.len())?;
            keys.write_all_at(&table.key_lines, 0)?;
            state.keys = Some(pass(&mut fds, keys)?);
        }
        for counter in table.outbound().map(|key| &key.counter) {
            state.sent.insert(counter.owner.name(), counter.save(&mut fds)?);
        }
        for guard in table.inbound().map(|key| &key.guard) {
            state.seen.insert(guard.owner.name(), guard.save(&mut fds)?);
        }
        Ok(Saved { state, fds })
    }

    /// The learned addresses and the replay windows. Call this once the tunnel moves no frames.
    pub fn save_final(&self) -> TunnelFinalState {
        let Some(table) = self.task.table() else { return TunnelFinalState::default() };
        let windows = table.inbound().map(|key| (key.guard.owner.name(), key.guard.save_window()));
        TunnelFinalState { macs: table.save_macs(), windows: windows.collect() }
    }

    /// Takes up another process's [`save_final`](Self::save_final), before this one moves a frame.
    pub fn restore_final(&self, state: &TunnelFinalState) {
        let Some(table) = self.task.table() else { return };
        table.restore_macs(&state.macs);
        for guard in table.inbound().map(|key| &key.guard) {
            guard.restore_window(state.windows.get(&guard.owner.name()));
        }
    }
}

impl Saved<TunnelState> {
    /// The tunnel's socket for `binding`. Tunnels that shared a socket must share one [`Underlay`].
    pub fn underlay(&self, binding: Binding) -> Result<Underlay, TunnelError> {
        let saved = match binding {
            Binding::Vxlan(_) => &self.state.vxlan,
            Binding::EspInUdp(_) | Binding::Esp(_) => &self.state.esp,
        };
        let Some(saved) = saved else { return Underlay::bind(binding) };
        let socket = self.fd(saved.socket).map_err(TunnelError::of("taking over a socket"))?;
        Ok(Underlay::new(binding, socket, saved.overruns))
    }

    /// The text of the keys in use, for [`Esp::new`](super::Esp::new).
    pub fn keys(&self) -> Result<Zeroizing<Vec<u8>>, TunnelError> {
        let read = || {
            let file = File::from(self.fd(self.state.keys.ok_or(io::ErrorKind::NotFound)?)?);
            let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
            let mut keys = Zeroizing::new(vec![0; len]);
            file.read_exact_at(&mut keys, 0).map(|()| keys)
        };
        read().map_err(TunnelError::of("taking over the keys"))
    }
}
