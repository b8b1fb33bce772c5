//! Authenticates and decrypts a burst of packets (RFC 4303, 3.4).
//!
//! Until a packet has proved authentic, only its SPI and sequence number are read, and nothing that
//! is remembered changes but a count of failures.

use std::ops::Range;

use arrayvec::ArrayVec;
use mbuf_crypto::{CbcHmacOpen, Error, InOut, Job};
use zerocopy::FromBytes;

use super::{Inbound, Keys, MAX_TAG_BYTES};
use crate::Reason;
use crate::frame::{BURST, MAX_FRAME};
use crate::offload::ip::UDP;
use crate::tunnel::wire::{EspHeader, EspTrailer};

/// A packet of a possible length, that was no replay when it was looked at.
pub(crate) struct Sealed<'a> {
    key: &'a Inbound,
    packet: &'a mut [u8],
    /// The encrypted part.
    body: Range<usize>,
    sequence: u64,
    tag: [u8; MAX_TAG_BYTES],
    verdict: Result<(), Error>,
}

impl<'a> Sealed<'a> {
    #[inline]
    pub(crate) fn new(key: &'a Inbound, packet: &'a mut [u8]) -> Result<Self, Reason> {
        let (cipher, is_extended) = (key.association.cipher, key.association.is_extended);
        let body = cipher.header_len()..packet.len().saturating_sub(cipher.tag_len());
        if body.is_empty() || body.len() & (cipher.block() - 1) != 0 {
            return Err(Reason::BadHeader);
        }
        let low =
            EspHeader::ref_from_prefix(packet).map_err(|_| Reason::BadHeader)?.0.sequence.get();
        let (sequence, resync) = key.guard.expect(low, is_extended);
        let mut tag = [0; MAX_TAG_BYTES];
        tag[..cipher.tag_len()].copy_from_slice(&packet[body.end..]);
        let mut sealed = Self { key, packet, body, sequence: 0, tag, verdict: Err(Error::Forged) };
        let found = resync.filter(|&other| sealed.would_open_as(other));
        sealed.sequence = found.or(sequence).ok_or(Reason::Replayed)?;
        Ok(sealed)
    }

    /// Tries a copy, since GCM wipes what fails.
    #[cold]
    #[inline(never)]
    fn would_open_as(&self, sequence: u64) -> bool {
        let mut copy = [0; MAX_FRAME];
        let Some(packet) = copy.get_mut(..self.packet.len()) else { return false };
        packet.copy_from_slice(self.packet);
        let (key, body, tag, verdict) = (self.key, self.body.clone(), self.tag, self.verdict);
        let mut trial = Sealed { key, packet, body, sequence, tag, verdict };
        trial.begin().into_iter().for_each(Job::run);
        trial.verdict.is_ok()
    }

    /// Opens the packet if it uses GCM, and otherwise returns the job that does.
    #[inline]
    fn begin(&mut self) -> Option<CbcHmacOpen<'_>> {
        let (association, body) = (&self.key.association, self.body.clone());
        let tag = &self.tag[..association.cipher.tag_len()];
        let iv = &self.packet[size_of::<EspHeader>()..body.start];
        match &association.keys {
            Keys::Gcm(key, salt) => {
                let (nonce, associated, len) = association.gcm_inputs(&**salt, iv, self.sequence);
                self.verdict = key.open(&nonce, &associated[..len], &mut self.packet[body], tag);
                None
            }
            Keys::Cbc(key, mac) => {
                let iv = iv.try_into().ok()?;
                let trailer =
                    association.append_high_half(&mut self.packet[body.end..], self.sequence);
                let data = InOut::prefix(self.packet, body.end).ok()?;
                let job = CbcHmacOpen::new(key, mac, iv, data, body.start, tag, &mut self.verdict);
                job.and_then(|job| job.with_trailer(trailer)).ok()
            }
        }
    }

    /// After [`open`], records the packet's sequence number and returns its UDP datagram.
    #[inline]
    pub(crate) fn into_datagram(self) -> Result<&'a mut [u8], Reason> {
        if self.verdict.is_err() {
            self.key.guard.note_forgery();
            return Err(Reason::Forged);
        }
        // A duplicate in the same burst has passed the first check too.
        self.key.guard.accept(self.sequence)?;
        let body = &mut self.packet[self.body];
        let (rest, trailer) = EspTrailer::mut_from_suffix(body).map_err(|_| Reason::BadHeader)?;
        let len = rest.len().checked_sub(trailer.padding.into());
        Ok(&mut rest[..len.filter(|_| trailer.next_header == UDP).ok_or(Reason::BadHeader)?])
    }
}

/// Finds out which packets are authentic, and decrypts those.
pub(crate) fn open(packets: &mut ArrayVec<Sealed<'_>, BURST>) {
    mbuf_crypto::batch(packets.iter_mut().filter_map(Sealed::begin));
}
