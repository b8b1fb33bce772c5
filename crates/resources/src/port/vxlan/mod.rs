//! `kind = "vxlan"`: a tunnel to switches on other hosts, plain or protected by ESP.

mod report;
mod rules;
mod running;
mod sockets;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use bdev::Info;
use control_api::status::Details;
use vswitch::tunnel::{Binding, Cipher, Esp, TunnelConfig, TunnelError};

use self::running::OpenTunnel;
use super::{AnyPort, PortSpec, Wiring};
use crate::key_file::KeyFile;
use crate::{Context, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::value::{Whole, words};
use engine::topology::{Problem, Resource, Topology};

/// IANA's, for VXLAN and for ESP in UDP.
const VXLAN_PORT: u16 = 4789;
const ESP_PORT: u16 = 4500;

type UdpPort = Whole<1, { u16::MAX as u32 }, u16>;

words! {
    enum EspCipher { Gcm = "aes-gcm", Sha1 = "aes-cbc-hmac-sha1", Sha256 = "aes-cbc-hmac-sha256" }
}

words! {
    enum Carrier { Udp = "udp", Ip = "ip" }
}

port_spec! {
    struct VxlanSpec {
        /// The number of the network, which all of its ends share
        vni: Whole<0, { (1 << 24) - 1 }>,
        /// The addresses of the other ends
        peers: Vec<IpAddr>,
        /// This end's address, which ESP needs [default: all of the host's]
        local: Option<IpAddr>,
        /// VXLAN's UDP port, at every end [default: 4789]
        udp_port: UdpPort = Whole(VXLAN_PORT),
        /// Protect the tunnel by ESP, with a line "FROM TO SPI KEY" in this file for each direction
        key_file: Option<PathBuf>,
        /// "aes-gcm", "aes-cbc-hmac-sha1" or "aes-cbc-hmac-sha256" [default: aes-gcm]
        cipher: Option<EspCipher>,
        /// Use extended sequence numbers, so that a key lasts beyond 2^32 packets [default: true]
        esn: Option<bool>,
        /// Send ESP in "udp", or in bare "ip", which needs CAP_NET_RAW [default: udp]
        esp_over: Option<Carrier>,
        /// The UDP port of ESP, at every end [default: 4500]
        esp_port: Option<UdpPort>,
    }
}

impl VxlanSpec {
    fn local(&self) -> IpAddr {
        self.local.unwrap_or(match self.peers.first() {
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        })
    }

    fn plain(&self) -> Binding {
        Binding::Vxlan((self.local(), self.udp_port.0).into())
    }

    fn protected(&self) -> Option<Binding> {
        let port = self.esp_port.map_or(ESP_PORT, |port| port.0);
        self.key_file.is_some().then(|| match self.esp_over {
            Some(Carrier::Ip) => Binding::Esp(self.local()),
            Some(Carrier::Udp) | None => Binding::EspInUdp((self.local(), port).into()),
        })
    }

    fn secret(&self) -> Option<KeyFile<'_>> {
        self.key_file.as_deref().map(|path| KeyFile { key: "key_file", path })
    }

    fn esp<'a>(&self, keys: &'a [u8], records: &'a Path) -> Esp<'a> {
        let cipher = match self.cipher {
            Some(EspCipher::Gcm) | None => Cipher::AesGcm,
            Some(EspCipher::Sha1) => Cipher::AesCbcHmacSha1,
            Some(EspCipher::Sha256) => Cipher::AesCbcHmacSha256,
        };
        Esp::new(keys, records).cipher(cipher).extended_sequence(self.esn != Some(false))
    }

    fn configure(&self, cx: &Context) -> Result<(), Problem> {
        AnyPort::own_as::<OpenTunnel>(cx).map_or(Ok(()), |own| own.configure(self, cx))
    }

    fn explain(&self, error: TunnelError) -> Problem {
        Problem { may_pass: error.may_pass(), ..self.place(error) }
    }

    /// Puts an error under the key that it is about.
    fn place(&self, error: TunnelError) -> Problem {
        let key = match &error {
            TunnelError::Vni(_) | TunnelError::VniTaken(_) => "vni",
            TunnelError::Peer { .. } | TunnelError::PeerCount(_) => "peers",
            TunnelError::Bind { binding, cause, .. } => match binding {
                _ if cause.kind() == std::io::ErrorKind::AddrNotAvailable => "local",
                Binding::Vxlan(_) => "udp_port",
                Binding::EspInUdp(_) => "esp_port",
                _ => "esp_over",
            },
            TunnelError::Io { .. } => return Problem::from_error(error),
            _ => {
                let path = self.key_file.as_deref().unwrap_or(Path::new(""));
                return Problem::from_error(format_args!("{path:?}: {error}")).under("key_file");
            }
        };
        Problem::from_error(error).under(key)
    }
}

/// A key file that cannot be read may be on a filesystem that is yet to be mounted.
fn may_pass(problem: Problem) -> Problem {
    Problem { may_pass: true, ..problem }
}

impl PortSpec for VxlanSpec {
    fn on_switch(&self) -> Option<Wiring<'_>> {
        Some(self.wiring())
    }

    fn conflicts(topology: &Topology) -> Vec<Problem> {
        rules::conflicts(topology)
    }
}

impl ResourceSpec for VxlanSpec {
    fn check(&self) -> Result<(), Problem> {
        self.wiring().check()?;
        TunnelConfig::check_peers(self.local(), &self.peers).map_err(|e| self.explain(e))?;
        self.check_protection()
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

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        if let Some(file) = self.secret() {
            file.preflight().map_err(may_pass)?;
            let checked = self.esp(&file.read()?, Path::new("")).check(self.local(), &self.peers);
            checked.map_err(|error| self.explain(error))?;
        }
        Ok(None)
    }

    fn warnings(&self) -> Vec<Problem> {
        self.secret().and_then(KeyFile::exposure).into_iter().collect()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        OpenTunnel::start(self, cx).map(AnyPort::boxed)
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn can_update_in_place(&self, next: &Resource, _: &Context) -> bool {
        let fixed = |spec: &Self| (spec.switch.clone(), spec.plain(), spec.protected());
        next.spec::<Self>().is_some_and(|next| fixed(next) == fixed(self))
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        self.wiring().update(cx)?;
        self.configure(cx)
    }

    /// A request that names the port has its key file read again, which no rollback could undo.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        if self.key_file.is_some() { self.configure(cx) } else { Ok(()) }
    }

    fn status(&self, cx: &Context) -> Details {
        report::status(self, cx)
    }
}
