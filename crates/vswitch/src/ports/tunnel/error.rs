//! Why a tunnel cannot be opened or changed.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use super::Binding;
use super::config::{MAX_PEERS, MAX_VNI};

/// Why a tunnel cannot be opened or changed. No message has any part of a key in it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum TunnelError {
    #[error("a VNI is at most {MAX_VNI}, not {0}")]
    Vni(u32),
    #[error("another tunnel on {0} has this VNI; give each its own VNI, or its own UDP port")]
    VniTaken(Binding),
    #[error("a tunnel has 1 to {MAX_PEERS} peers, not {0}")]
    PeerCount(usize),
    #[error("{peer} cannot be a peer: {cause}")]
    #[non_exhaustive]
    Peer { peer: IpAddr, cause: &'static str },
    #[error("cannot listen on {binding}: {cause}; {remedy}")]
    #[non_exhaustive]
    Bind { binding: Binding, cause: io::Error, remedy: &'static str },
    #[error("{0} does not suit this tunnel; {1}")]
    Underlay(Binding, &'static str),
    #[error("line {line}: {cause}")]
    #[non_exhaustive]
    Key { line: usize, cause: String },
    #[error("there is no key from {from} to {to}; add a line for one")]
    #[non_exhaustive]
    NoKey { from: IpAddr, to: IpAddr },
    #[error("another tunnel takes SPI {spi:#x} from {peer}; give each key its own SPI")]
    #[non_exhaustive]
    SpiTaken { spi: u32, peer: IpAddr },
    #[error("line {line}: the key's record {path:?} {cause}")]
    #[non_exhaustive]
    Record { line: usize, path: PathBuf, cause: String, may_pass: bool },
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    Io { action: &'static str, cause: io::Error },
}

impl TunnelError {
    /// Whether a later attempt may succeed with nothing changed in the tunnel's settings or keys.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Bind { cause, .. } => cause.kind() != io::ErrorKind::PermissionDenied,
            Self::Record { may_pass, .. } => *may_pass,
            Self::Io { .. } => true,
            _ => false,
        }
    }

    pub(super) fn of(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, cause }
    }
}
