//! ESP in transport mode (RFC 4303), with keys that are exchanged by hand.
//!
//! | File | Job |
//! |---|---|
//! | [`key_list`] | Reads the keys |
//! | [`seal`], [`open`](mod@open) | A burst of packets, each way |
//! | [`counter`] | Gives out sequence numbers, none of them twice |
//! | [`window`], [`replay`] | Refuse replays, also after a restart |
//! | [`record`] | Keeps a number for a key on the disk |

mod bench;
mod counter;
pub(super) mod key_list;
mod open;
mod record;
mod replay;
mod seal;
mod window;

use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

use mbuf_crypto::{AesKey, GcmKey, Hash, HmacKey};
use zeroize::Zeroizing;

pub use self::bench::SealingBench;
use self::counter::Counter;
pub(super) use self::counter::SavedCounter;
pub(super) use self::open::{Sealed, open};
use self::replay::ReplayGuard;
pub(super) use self::replay::SavedGuard;
pub(super) use self::seal::{Sealer, Unsealed};
pub(super) use self::window::SavedWindow;
use super::table::Peer;
use super::wire::{EspHeader, EspTrailer};
use super::{Esp, TunnelError, TunnelState};
use crate::Saved;

/// The secret part of a GCM nonce, which ends its key (RFC 4106, 8.1).
const SALT_BYTES: usize = 4;

const MAX_TAG_BYTES: usize = 16;

/// How packets are encrypted and authenticated. The length of a key chooses AES-128, -192 or -256.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cipher {
    /// AES-GCM with a tag of 16 bytes (RFC 4106).
    AesGcm,
    /// AES-CBC (RFC 3602) with HMAC-SHA-1-96 (RFC 2404).
    AesCbcHmacSha1,
    /// AES-CBC with HMAC-SHA-256-128 (RFC 4868).
    AesCbcHmacSha256,
}

impl Cipher {
    fn hash(self) -> Option<Hash> {
        match self {
            Self::AesGcm => None,
            Self::AesCbcHmacSha1 => Some(Hash::Sha1),
            Self::AesCbcHmacSha256 => Some(Hash::Sha256),
        }
    }

    /// The length of the ESP header with the IV.
    #[inline]
    pub(super) fn header_len(self) -> usize {
        size_of::<EspHeader>() + if self == Self::AesGcm { 8 } else { 16 }
    }

    /// The power of two of which the encrypted part's length is a multiple.
    #[inline]
    fn block(self) -> usize {
        if self == Self::AesGcm { 4 } else { 16 }
    }

    #[inline]
    fn tag_len(self) -> usize {
        if self == Self::AesCbcHmacSha1 { 12 } else { MAX_TAG_BYTES }
    }

    #[inline]
    pub(super) fn sealed_len(self, payload: usize) -> usize {
        let body = (payload + size_of::<EspTrailer>() + self.block() - 1) & !(self.block() - 1);
        self.header_len() + body + self.tag_len()
    }

    /// The longest payload of a packet of at most `len` bytes.
    pub(super) fn capacity(self, len: usize) -> usize {
        let body = len.saturating_sub(self.header_len() + self.tag_len()) & !(self.block() - 1);
        body.saturating_sub(size_of::<EspTrailer>())
    }
}

enum Keys {
    Gcm(GcmKey, Zeroizing<[u8; SALT_BYTES]>),
    Cbc(AesKey, HmacKey),
}

/// A security association: how the packets of one direction are protected.
pub(crate) struct Association {
    pub(super) spi: u32,
    cipher: Cipher,
    is_extended: bool,
    keys: Keys,
}

impl Association {
    /// GCM's nonce and associated data, with the length of that (RFC 4106, 4 and 5).
    #[inline]
    fn gcm_inputs(&self, salt: &[u8], iv: &[u8], sequence: u64) -> ([u8; 12], [u8; 12], usize) {
        let (mut nonce, mut associated) = ([0; 12], [0; 12]);
        nonce[..SALT_BYTES].copy_from_slice(salt);
        nonce[SALT_BYTES..].copy_from_slice(iv);
        let (spi, number) = associated.split_at_mut(size_of::<u32>());
        spi.copy_from_slice(&self.spi.to_be_bytes());
        let (shift, len) = if self.is_extended { (0, 12) } else { (u32::BITS, 8) };
        number.copy_from_slice(&(sequence << shift).to_be_bytes());
        (nonce, associated, len)
    }

    /// Puts in the tag's place what an HMAC covers and no packet carries (RFC 4303, 3.3.2.1).
    /// Returns its length.
    #[inline]
    fn append_high_half(&self, tag: &mut [u8], sequence: u64) -> usize {
        let high = &sequence.to_be_bytes()[..size_of::<u32>()];
        tag[..high.len()].copy_from_slice(high);
        if self.is_extended { high.len() } else { 0 }
    }
}

/// A key to a peer.
pub(super) struct Outbound {
    pub(super) association: Association,
    pub(super) counter: Arc<Counter>,
}

impl Outbound {
    #[inline]
    fn end(&self) -> u64 {
        if self.association.is_extended { counter::END } else { 1 << u32::BITS }
    }

    /// How many more packets the key can send.
    #[inline]
    pub(super) fn left(&self) -> u64 {
        self.end().saturating_sub(self.counter.peek())
    }

    /// The first of `keys` that is not used up, and its next sequence number.
    #[inline]
    pub(super) fn next(keys: &[Self], top_up: &Waker) -> Option<(usize, u64)> {
        let nth = keys.iter().position(|key| key.left() > 0)?;
        Some((nth, keys[nth].counter.take(keys[nth].end(), top_up)?))
    }
}

/// A key from a peer.
pub(crate) struct Inbound {
    pub(super) association: Association,
    pub(super) guard: Arc<ReplayGuard>,
}

/// Gives `peers` their keys, and returns the text of those keys. A key that `old` or `saved` has too
/// goes on with the same sequence numbers.
pub(super) fn assign_keys(
    esp: &Esp<'_>,
    local: IpAddr,
    peers: &mut [Peer],
    old: &[Peer],
    saved: Option<&Saved<TunnelState>>,
) -> Result<Zeroizing<Vec<u8>>, TunnelError> {
    let addresses: Vec<_> = peers.iter().map(Peer::ip).collect();
    let keys = key_list::parse(esp, local, &addresses)?;
    let text = key_list::text_of(esp, &keys);
    for key_list::Key { line, owner, peer, association } in keys {
        let placed = |record::Error { path, cause, may_pass, .. }| TunnelError::Record {
            line,
            path,
            cause,
            may_pass,
        };
        let not_adopted = TunnelError::of("taking over a key's sequence numbers");
        let folders = (esp.records, esp.second_records);
        if owner.sender == local {
            let mut known = old.iter().flat_map(|peer| &peer.outbound).map(|key| &key.counter);
            let counter = if let Some(counter) = known.find(|counter| counter.owner == owner) {
                let kept = esp.second_records.map(|folder| counter.keep_record_in(folder));
                kept.transpose().map_err(placed)?;
                counter.clone()
            } else if let Some(from) = saved
                && let Some(counter) = from.state.sent.get(&owner.name())
            {
                Counter::adopt(owner, folders, counter, from).map_err(not_adopted)?.into()
            } else {
                Counter::open(owner, folders.0, folders.1).map_err(placed)?.into()
            };
            peers[peer].outbound.push(Outbound { association, counter });
        } else {
            let mut known = old.iter().flat_map(|peer| &peer.inbound).map(|key| &key.guard);
            let guard = if let Some(guard) = known.find(|guard| guard.owner == owner) {
                guard.clone()
            } else if let Some(from) = saved
                && let Some(guard) = from.state.seen.get(&owner.name())
            {
                ReplayGuard::adopt(owner, esp.records, guard, from).map_err(not_adopted)?.into()
            } else {
                ReplayGuard::open(owner, esp.records).map_err(placed)?.into()
            };
            peers[peer].inbound.push(Inbound { association, guard });
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests;
