//! A `vxlan` port that runs: opened afresh, or taken over from the last daemon.

use engine::topology::Problem;
use vswitch::tunnel::{Binding, Tunnel, TunnelConfig, TunnelError, TunnelState, Underlay};
use vswitch::{Port, Saved};

use super::sockets::{SharedSocket, Tunnels};
use super::{VxlanSpec, may_pass};
use crate::key_file::guard_secrets;
use crate::port::{RunningPort, decode, encode, host};
use crate::{Context, HandoverState};

/// The folders of the keys' records: in the state directory, and beside the key file.
const RECORDS: &str = "esp";
const SECOND_RECORDS: &str = "esp-used";

pub(super) struct OpenTunnel {
    pub(super) tunnel: Tunnel,
    sockets: Sockets,
}

struct Sockets {
    plain: SharedSocket,
    protected: Option<SharedSocket>,
}

impl OpenTunnel {
    pub(super) fn start(spec: &VxlanSpec, cx: &Context) -> Result<Self, Problem> {
        let tunnels = cx.engine.shared::<Tunnels>();
        let saved = host::handover(cx).map(decode::<TunnelState>).transpose()?;
        let socket = |binding: Binding| {
            let open = || {
                saved.as_ref().map_or_else(|| Underlay::bind(binding), |it| it.underlay(binding))
            };
            tunnels.socket(binding, cx.cores, || open().map_err(|error| spec.explain(error)))
        };
        let (plain, protected) = (socket(spec.plain())?, spec.protected().map(socket).transpose()?);
        let (sockets, port) = (Sockets { plain, protected }, spec.wiring().join(cx)?);
        let tunnel = sockets.with_config(spec, cx, saved.as_ref(), |config| {
            let config = config.maintenance(&tunnels.maintenance);
            match &saved {
                Some(saved) => Tunnel::adopt(port, &config, saved),
                None => Tunnel::open(port, &config),
            }
        })?;
        if tunnel.status().peers.iter().any(|peer| peer.has_second_record == Some(false)) {
            tracing::warn!(
                "{}: no folder {SECOND_RECORDS} can be written beside key_file, so replace the \
                 keys if the state directory is ever lost",
                cx.id
            );
        }
        Ok(Self { tunnel, sockets })
    }

    /// Gives the tunnel the settings of `spec`, and the keys that its key file has now.
    pub(super) fn configure(&self, spec: &VxlanSpec, cx: &Context) -> Result<(), Problem> {
        self.sockets.with_config(spec, cx, None, |config| self.tunnel.configure(&config))
    }
}

impl Sockets {
    /// Gives `apply` the settings of a tunnel on these sockets. The keys come from `saved` if there
    /// is one, and otherwise from the key file.
    fn with_config<T>(
        &self,
        spec: &VxlanSpec,
        cx: &Context,
        saved: Option<&Saved<TunnelState>>,
        apply: impl FnOnce(TunnelConfig) -> Result<T, TunnelError>,
    ) -> Result<T, Problem> {
        let explain = |error| spec.explain(error);
        let config = TunnelConfig::new(self.plain.underlay(), spec.vni.0).peers(spec.peers.clone());
        let Some((socket, file)) = self.protected.as_ref().zip(spec.secret()) else {
            return apply(config).map_err(explain);
        };
        guard_secrets();
        let keys =
            saved.map_or_else(|| file.read().map_err(may_pass), |it| it.keys().map_err(explain))?;
        let (records, second) =
            (cx.state_dir.join(RECORDS), file.path.with_file_name(SECOND_RECORDS));
        let esp = spec.esp(&keys, &records).second_records(&second);
        apply(config.protect(socket.underlay(), esp)).map_err(explain)
    }
}

impl RunningPort for OpenTunnel {
    fn port(&self) -> &Port {
        self.tunnel.port()
    }

    fn warnings(&self) -> Vec<String> {
        self.tunnel.status().warnings
    }

    fn set_cpus(&self, cpus: &[usize]) {
        let Sockets { plain, protected } = &self.sockets;
        protected.iter().chain([plain]).for_each(|socket| socket.set_cpus(cpus));
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        encode(self.tunnel.save())
    }

    fn save_final(&self) -> Result<HandoverState, Problem> {
        encode(Ok(Saved { state: self.tunnel.save_final(), fds: Vec::new() }))
    }

    fn restore_final(&self, state: HandoverState) -> Result<(), Problem> {
        decode(&state).map(|saved| self.tunnel.restore_final(&saved.state))
    }
}
