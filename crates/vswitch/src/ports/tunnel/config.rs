//! A tunnel's settings.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use super::esp::key_list;
use super::{Binding, Cipher, TunnelError, Underlay};
use crate::Maintenance;

pub(super) const MAX_VNI: u32 = (1 << 24) - 1;

/// The most peers of a tunnel. Each gets its own copy of a flooded frame.
pub(super) const MAX_PEERS: usize = 256;

/// A tunnel's settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct TunnelConfig<'a> {
    pub(super) underlay: &'a Underlay,
    pub(super) vni: u32,
    pub(super) peers: Vec<IpAddr>,
    pub(super) esp: Option<(&'a Underlay, Esp<'a>)>,
    pub(super) maintenance: Option<&'a Maintenance>,
}

impl<'a> TunnelConfig<'a> {
    /// The network `vni` on `underlay`, whose UDP port is also that of the peers.
    pub fn new(underlay: &'a Underlay, vni: u32) -> Self {
        Self { underlay, vni, peers: Vec::new(), esp: None, maintenance: None }
    }

    /// The other ends. Nothing is sent to any other address, or taken from one.
    pub fn peers(self, peers: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { peers: peers.into_iter().collect(), ..self }
    }

    /// Has all packets go by `underlay`, as ESP. What comes for the VNI by the other is dropped.
    pub fn protect(self, underlay: &'a Underlay, esp: Esp<'a>) -> Self {
        Self { esp: Some((underlay, esp)), ..self }
    }

    /// The pool for the periodic work of a tunnel that is opened. By default it gets its own thread.
    pub fn maintenance(self, pool: &'a Maintenance) -> Self {
        Self { maintenance: Some(pool), ..self }
    }

    /// Whether a tunnel at `local` could have these peers.
    #[doc(hidden)]
    pub fn check_peers(local: IpAddr, peers: &[IpAddr]) -> Result<(), TunnelError> {
        if !(1..=MAX_PEERS).contains(&peers.len()) {
            return Err(TunnelError::PeerCount(peers.len()));
        }
        for (nth, &peer) in peers.iter().enumerate() {
            let cause = match peer {
                _ if peer.is_ipv4() != local.is_ipv4() => {
                    "a tunnel's addresses are all IPv4 or all IPv6"
                }
                _ if peer.is_multicast() || peer.is_unspecified() => "list each host by itself",
                IpAddr::V4(ip) if ip.is_broadcast() => "list each host by itself",
                IpAddr::V6(ip) if ip.is_unicast_link_local() => "give one that is not link-local",
                _ if peer != peer.to_canonical() => "write it as an IPv4 address",
                _ if peer == local => "it is the tunnel's own address",
                _ if peers[..nth].contains(&peer) => "it is listed twice",
                _ => continue,
            };
            return Err(TunnelError::Peer { peer, cause });
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), TunnelError> {
        let binding = self.underlay.binding();
        if self.vni > MAX_VNI {
            return Err(TunnelError::Vni(self.vni));
        }
        if !matches!(binding, Binding::Vxlan(_)) {
            return Err(TunnelError::Underlay(binding, "give one for VXLAN"));
        }
        if let Some(esp) = self.esp.map(|(underlay, _)| underlay.binding())
            && (matches!(esp, Binding::Vxlan(_)) || esp.address().ip() != binding.address().ip())
        {
            return Err(TunnelError::Underlay(esp, "give one for ESP, on the same address"));
        }
        Self::check_peers(binding.address().ip(), &self.peers)
    }
}

/// How a tunnel is protected: by ESP in transport mode, with keys that are exchanged by hand.
#[derive(Clone, Copy)]
#[must_use]
pub struct Esp<'a> {
    pub(super) keys: &'a [u8],
    pub(super) cipher: Cipher,
    pub(super) is_extended: bool,
    pub(super) records: &'a Path,
    pub(super) second_records: Option<&'a Path>,
}

impl<'a> Esp<'a> {
    /// `keys` is text, with a line `FROM TO SPI KEY` for each key, and then an HMAC key if the
    /// cipher has one. Of those to a peer, the first is used until it runs out of sequence numbers.
    ///
    /// The folder `records` keeps track of the numbers that each key has used. **It must last for
    /// as long as the keys do.**
    pub fn new(keys: &'a [u8], records: &'a Path) -> Self {
        Self { keys, cipher: Cipher::AesGcm, is_extended: true, records, second_records: None }
    }

    /// The cipher, which is AES-GCM by default.
    pub fn cipher(self, cipher: Cipher) -> Self {
        Self { cipher, ..self }
    }

    /// Whether sequence numbers are extended (RFC 4303, 2.2.1), as they are by default.
    pub fn extended_sequence(self, is_extended: bool) -> Self {
        Self { is_extended, ..self }
    }

    /// A folder that stands in for `records` should that be lost or set back. It is passed over if
    /// nothing can be made there.
    pub fn second_records(self, folder: &'a Path) -> Self {
        Self { second_records: Some(folder), ..self }
    }

    /// Whether the keys are well formed, and all there for a tunnel from `local` to `peers`.
    #[doc(hidden)]
    pub fn check(&self, local: IpAddr, peers: &[IpAddr]) -> Result<(), TunnelError> {
        key_list::parse(self, local, peers).map(drop)
    }
}

impl fmt::Debug for Esp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Esp").field("cipher", &self.cipher).finish_non_exhaustive()
    }
}
