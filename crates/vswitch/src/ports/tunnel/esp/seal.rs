//! Encrypts and signs a burst of packets.

use arrayvec::ArrayVec;
use mbuf_crypto::{AesKey, CbcHmacSeal, Error, InOut};
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use super::counter::END;
use super::{Association, Keys, MAX_TAG_BYTES};
use crate::frame::BURST;
use crate::offload::ip::UDP;
use crate::tunnel::wire::{EspHeader, EspTrailer};
use crate::tunnel::{TunnelError, sys};

/// A packet of its final length, with only its payload filled in: a UDP datagram.
pub(crate) struct Unsealed<'a> {
    pub(crate) association: &'a Association,
    pub(crate) sequence: u64,
    pub(crate) payload: usize,
    pub(crate) packet: &'a mut [u8],
}

/// The source of IVs.
pub(crate) struct Sealer {
    /// A GCM IV is the sequence number, which makes it unique, under these random bits. They keep
    /// it so, but for one chance in 2²⁴, where a whole machine was cloned or set back.
    gcm_prefix: u64,
    /// A CBC IV must not be predictable (RFC 3602, 3), so it is a count under a random key.
    iv_key: AesKey,
    iv_count: u128,
}

impl Sealer {
    pub(crate) fn new() -> Result<Self, TunnelError> {
        let (mut key, mut prefix) = (Zeroizing::new([0; 16]), [0; 8]);
        let drawn = sys::fill_randomly(&mut *key).and_then(|()| sys::fill_randomly(&mut prefix));
        let iv_key = drawn.and_then(|()| AesKey::new(&*key).map_err(std::io::Error::other));
        let iv_key = iv_key.map_err(TunnelError::of("getting random bytes"))?;
        Ok(Self { gcm_prefix: u64::from_ne_bytes(prefix) & !(END - 1), iv_key, iv_count: 0 })
    }

    /// Seals up to [`BURST`] packets in place. After an error, none of them may be sent.
    pub(crate) fn seal(&mut self, packets: &mut [Unsealed<'_>]) -> Result<(), Error> {
        let mut ivs = ArrayVec::<[u8; 16], BURST>::new();
        for one in &mut *packets {
            one.frame();
            let Keys::Gcm(key, salt) = &one.association.keys else {
                self.iv_count += 1;
                ivs.push(self.iv_count.to_ne_bytes());
                continue;
            };
            let iv = (self.gcm_prefix | one.sequence).to_be_bytes();
            let (nonce, associated, len) = one.association.gcm_inputs(&**salt, &iv, one.sequence);
            let (header, rest) = one.packet.split_at_mut(one.association.cipher.header_len());
            header[size_of::<EspHeader>()..].copy_from_slice(&iv);
            let (body, tag) = rest.split_at_mut(rest.len() - MAX_TAG_BYTES);
            key.seal(&nonce, &associated[..len], body, tag)?;
        }
        if ivs.is_empty() {
            return Ok(());
        }
        self.iv_key.encrypt_blocks(&mut ivs);
        seal_chained(packets, &mut ivs)
    }
}

/// Seals the packets that use CBC, side by side. Each packet's tag takes the place of its IV in
/// `blocks`, since its own place holds the high half of the sequence number until then.
fn seal_chained(packets: &mut [Unsealed<'_>], blocks: &mut [[u8; 16]]) -> Result<(), Error> {
    let is_chained = |one: &&mut Unsealed<'_>| matches!(one.association.keys, Keys::Cbc(..));
    let mut outcome = Ok(());
    let jobs =
        packets.iter_mut().filter(is_chained).zip(&mut *blocks).filter_map(|(one, block)| {
            let (association, iv) = (one.association, *block);
            let Keys::Cbc(key, mac) = &association.keys else { return None };
            let (header_len, tag_len) =
                (association.cipher.header_len(), association.cipher.tag_len());
            let end = one.packet.len() - tag_len;
            one.packet[size_of::<EspHeader>()..header_len].copy_from_slice(&iv);
            let trailer = association.append_high_half(&mut one.packet[end..], one.sequence);
            InOut::prefix(one.packet, end)
                .and_then(|data| {
                    CbcHmacSeal::new(key, mac, iv, data, header_len, &mut block[..tag_len])
                })
                .and_then(|job| job.with_trailer(trailer))
                .map_err(|error| outcome = Err(error))
                .ok()
        });
    mbuf_crypto::batch(jobs);
    for (one, tag) in packets.iter_mut().filter(is_chained).zip(blocks) {
        let (end, len) = (one.packet.len(), one.association.cipher.tag_len());
        one.packet[end - len..].copy_from_slice(&tag[..len]);
    }
    outcome
}

impl Unsealed<'_> {
    /// Writes the header, the padding and the trailer.
    #[inline]
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the low half is sent, and under a block pads"
    )]
    fn frame(&mut self) {
        let Association { spi, cipher, .. } = *self.association;
        let header = EspHeader { spi: spi.into(), sequence: (self.sequence as u32).into() };
        self.packet[..size_of::<EspHeader>()].copy_from_slice(header.as_bytes());
        let end = self.packet.len() - cipher.tag_len();
        let tail = &mut self.packet[cipher.header_len() + self.payload..end];
        let (padding, place) = tail.split_at_mut(tail.len() - size_of::<EspTrailer>());
        padding.iter_mut().zip(1..).for_each(|(byte, count)| *byte = count);
        let trailer = EspTrailer { padding: padding.len() as u8, next_header: UDP };
        place.copy_from_slice(trailer.as_bytes());
    }
}
