//! Sealing with no socket and no disk, so that it can be timed.

use std::net::IpAddr;

use arrayvec::ArrayVec;

use super::{Association, Sealer, Unsealed, key_list};
use crate::frame::BURST;
use crate::tunnel::wire::{Udp, Vxlan};
use crate::tunnel::{Esp, TunnelError};

/// A burst of packets, for this project's benchmarks. It is no part of the API.
pub struct SealingBench {
    sealer: Sealer,
    association: Association,
    payload: usize,
    buffer: Vec<u8>,
}

impl SealingBench {
    /// A burst of frames of `frame_len` bytes, under the first key between two `ends`.
    pub fn new(esp: &Esp<'_>, ends: [IpAddr; 2], frame_len: usize) -> Result<Self, TunnelError> {
        let association = key_list::parse(esp, ends[0], &ends[1..])?.swap_remove(0).association;
        let payload = size_of::<Udp>() + size_of::<Vxlan>() + frame_len;
        let buffer = vec![0; BURST * esp.cipher.sealed_len(payload)];
        Ok(Self { sealer: Sealer::new()?, association, payload, buffer })
    }

    /// Seals all the packets, `at_once` in each call. Returns how many were sealed.
    pub fn run(&mut self, at_once: usize) -> usize {
        let (association, payload) = (&self.association, self.payload);
        let packets = self.buffer.chunks_exact_mut(association.cipher.sealed_len(payload)).zip(1..);
        let mut packets: ArrayVec<_, BURST> = packets
            .map(|(packet, sequence)| Unsealed { association, sequence, payload, packet })
            .collect();
        let seal = |some: &mut [Unsealed<'_>]| self.sealer.seal(some).map_or(0, |()| some.len());
        packets.chunks_mut(at_once).map(seal).sum()
    }
}
