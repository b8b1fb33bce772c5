//! Datagrams from an underlay: told apart by VNI or SPI, opened together, and given to their ports.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use arrayvec::ArrayVec;
use zerocopy::FromBytes;

use super::esp::{self, Sealed};
use super::sys::{self, BATCH};
use super::table::TunnelTable;
use super::wire::{EspHeader, Udp, Vxlan};
use super::{Binding, TunnelError, Underlay};
use crate::frame::BURST;
use crate::offload::{self, ip};
use crate::port::Queues;
use crate::{Frame, Ingress, Offload, Quota, Reason, Source};

/// A slot holds any message. It is an odd number of cache lines, so that the slots spread over the
/// cache.
const SLOT: usize = (64 << 10) + 64;

/// About how much one call is to bring, as that is a port's turn on a core.
const TURN_BYTES: usize = 128 << 10;

/// The MTU that a receiver is taken to have when nothing says less.
const USUAL_MTU: usize = 1500;

/// The datagram that keeps a NAT's mapping alive (RFC 3948, 2.3).
const KEEPALIVE: [u8; 1] = [0xff];

/// The tunnels on an underlay.
pub(super) struct Demux {
    index: Index,
    /// One ingress for each tunnel, in the order of the index.
    ingresses: Vec<Ingress>,
    /// The kernel's count of the socket's drops, when it was last seen.
    pub(super) overruns: u32,
}

#[derive(Default)]
struct Index {
    /// The tunnels, sorted by VNI.
    tables: Vec<Arc<TunnelTable>>,
    /// Sorted by SPI and sender: each inbound key's origin, and its place among that peer's.
    keys: Vec<((u32, IpAddr), Origin, usize)>,
}

/// A tunnel, and one of its peers.
#[derive(Clone, Copy, PartialEq)]
struct Origin {
    tunnel: usize,
    peer: usize,
}

impl Demux {
    pub(super) fn new(overruns: u32) -> Self {
        Self { index: Index::default(), ingresses: Vec::new(), overruns }
    }

    pub(super) fn insert(
        &mut self,
        binding: Binding,
        table: &Arc<TunnelTable>,
        ingress: Ingress,
    ) -> Result<(), TunnelError> {
        let is_other = |other: &TunnelTable| !Arc::ptr_eq(&other.queues, &table.queues);
        if matches!(binding, Binding::Vxlan(_)) {
            if self.index.tables.iter().any(|other| is_other(other) && other.vni == table.vni) {
                return Err(TunnelError::VniTaken(binding));
            }
        } else {
            for ((spi, peer), ..) in keys_of(0, table) {
                if self
                    .index
                    .key(spi, peer)
                    .is_some_and(|(at, _)| is_other(&self.index.tables[at.tunnel]))
                {
                    return Err(TunnelError::SpiTaken { spi, peer });
                }
            }
        }
        self.remove(&table.queues);
        let place = self.index.tables.partition_point(|other| other.vni < table.vni);
        self.index.tables.insert(place, table.clone());
        self.ingresses.insert(place, ingress);
        self.index.sort_keys();
        Ok(())
    }

    pub(super) fn remove(&mut self, queues: &Arc<Queues>) {
        if let Some(nth) = self.index.tables.iter().position(|own| Arc::ptr_eq(&own.queues, queues))
        {
            self.index.tables.remove(nth);
            self.ingresses.remove(nth);
            self.index.sort_keys();
        }
    }

    /// Takes up to [`BURST`] datagrams to their ports.
    fn deliver<'a>(
        &mut self,
        binding: Binding,
        datagrams: impl Iterator<Item = (IpAddr, &'a mut [u8])>,
        now: Instant,
    ) {
        let index = &self.index;
        let mut frames = ArrayVec::<(Origin, &mut [u8]), BURST>::new();
        if matches!(binding, Binding::Vxlan(_)) {
            frames.extend(datagrams.filter_map(|(from, bytes)| index.admit_plain(from, bytes)));
        } else {
            let (mut origins, mut packets) = (ArrayVec::<_, BURST>::new(), ArrayVec::new());
            for (origin, packet) in
                datagrams.filter_map(|(from, bytes)| index.admit_sealed(from, bytes))
            {
                origins.push(origin);
                packets.push(packet);
            }
            esp::open(&mut packets);
            for (origin, packet) in origins.into_iter().zip(packets) {
                let table = &index.tables[origin.tunnel];
                match packet.into_datagram().and_then(|datagram| unwrap(table, datagram)) {
                    Ok(frame) => frames.push((origin, frame)),
                    Err(reason) => table.count(reason, 1),
                }
            }
        }

        for run in frames.chunk_by_mut(|(a, _), (b, _)| a == b) {
            let (Origin { tunnel, peer }, count) = (run[0].0, run.len() as u64);
            let (table, ingress) = (&index.tables[tunnel], &mut self.ingresses[tunnel]);
            // The socket cannot hold them back for one tunnel alone.
            if ingress.quota(now).is_err() {
                table.count(Reason::RateLimit, count);
                continue;
            }
            table.peers[peer].path.frames_in.fetch_add(count, Relaxed);
            let time = table.time(now);
            let mtu = table.mtu_to(&table.peers[peer]).unwrap_or(USUAL_MTU);
            let mtu = mtu.min(USUAL_MTU).min(table.mtu.into());
            let frames = run.iter_mut().map(|(_, bytes)| {
                table.learn(bytes, peer, time);
                let offload = table.cipher.is_none().then(|| left_undone(bytes, mtu)).flatten();
                Frame::from(&mut **bytes).with_offload(offload.unwrap_or_default())
            });
            ingress.forward(frames, now);
        }
    }
}

fn keys_of(
    tunnel: usize,
    table: &TunnelTable,
) -> impl Iterator<Item = ((u32, IpAddr), Origin, usize)> {
    table.peers.iter().enumerate().flat_map(move |(peer, own)| {
        let keys = own.inbound.iter().enumerate();
        keys.map(move |(nth, key)| ((key.association.spi, own.ip()), Origin { tunnel, peer }, nth))
    })
}

impl Index {
    fn sort_keys(&mut self) {
        self.keys =
            self.tables.iter().enumerate().flat_map(|(n, table)| keys_of(n, table)).collect();
        self.keys.sort_unstable_by_key(|key| key.0);
    }

    #[inline]
    fn key(&self, spi: u32, from: IpAddr) -> Option<(Origin, usize)> {
        let (_, origin, nth) =
            self.keys[self.keys.binary_search_by_key(&(spi, from), |key| key.0).ok()?];
        Some((origin, nth))
    }

    /// Counts a packet that matches no tunnel: at the first tunnel whose peer sent it, or else at
    /// the first of all.
    #[cold]
    fn count_unmatched<T>(&self, from: IpAddr, reason: Reason) -> Option<T> {
        match self.tables.iter().find(|table| table.find(from).is_some()) {
            Some(table) => table.count(reason, 1),
            None => self.tables.first()?.count(Reason::UnknownPeer, 1),
        }
        None
    }

    #[inline]
    fn admit_plain<'a>(&self, from: IpAddr, bytes: &'a mut [u8]) -> Option<(Origin, &'a mut [u8])> {
        let Some(vni) = Vxlan::vni_of(bytes) else {
            return self.count_unmatched(from, Reason::BadHeader);
        };
        let Ok(tunnel) = self.tables.binary_search_by_key(&vni, |table| table.vni) else {
            return self.count_unmatched(from, Reason::UnknownVni);
        };
        let table = &self.tables[tunnel];
        match table.find(from) {
            _ if table.cipher.is_some() => table.count(Reason::Unprotected, 1),
            None => table.count(Reason::UnknownPeer, 1),
            Some(peer) => return Some((Origin { tunnel, peer }, &mut bytes[size_of::<Vxlan>()..])),
        }
        None
    }

    #[inline]
    fn admit_sealed<'a>(
        &'a self,
        from: IpAddr,
        bytes: &'a mut [u8],
    ) -> Option<(Origin, Sealed<'a>)> {
        let spi = match EspHeader::ref_from_prefix(bytes) {
            Ok((header, _)) => header.spi.get(),
            Err(_) if *bytes == KEEPALIVE => return None,
            Err(_) => return self.count_unmatched(from, Reason::BadHeader),
        };
        let Some((origin, nth)) = self.key(spi, from) else {
            return self.count_unmatched(from, Reason::UnknownSpi);
        };
        let table = &self.tables[origin.tunnel];
        let sealed = Sealed::new(&table.peers[origin.peer].inbound[nth], bytes);
        Some((origin, sealed.inspect_err(|&reason| table.count(reason, 1)).ok()?))
    }
}

/// The frame in a UDP datagram that came out of ESP.
#[inline]
fn unwrap<'a>(table: &TunnelTable, datagram: &'a mut [u8]) -> Result<&'a mut [u8], Reason> {
    let packet = Udp::payload(datagram, table.local.port()).ok_or(Reason::BadHeader)?;
    match Vxlan::vni_of(packet).ok_or(Reason::BadHeader)? {
        vni if vni == table.vni => Ok(&mut packet[size_of::<Vxlan>()..]),
        _ => Err(Reason::UnknownVni),
    }
}

/// Linux's VXLAN leaves checksums and segments to the NIC. Across a veth or a virtual NIC there is
/// none, and a socket gets the frame with that work undone and unannounced.
#[inline]
fn left_undone(frame: &[u8], mtu: usize) -> Option<Offload> {
    let checksum = offload::unfinished_checksum(frame, frame.len())?;
    let segments = || {
        let ip = ip::locate(frame)
            .filter(|ip| ip.protocol == ip::TCP && frame.len() - ip.start > mtu)?;
        let tcp = ip::Tcp::ref_from_prefix(frame.get(ip.end..)?).ok()?.0;
        let size = mtu.checked_sub(ip.end - ip.start + tcp.header_len())?;
        Some(checksum.in_segments(ip.version, size.try_into().ok()?))
    };
    segments().or(Some(checksum))
}

/// Polls an underlay for all of its tunnels.
pub(super) struct Receiver {
    underlay: Underlay,
    /// The buffers, which take memory only once datagrams reach them.
    slots: Vec<u8>,
    /// How many messages to ask for, going by the size of the last ones.
    wanted: usize,
}

impl Receiver {
    pub(super) fn new(underlay: Underlay) -> Self {
        Self { underlay, slots: vec![0; BATCH * SLOT], wanted: BATCH }
    }
}

impl Source for Receiver {
    fn pull(&mut self, _: &mut Ingress, _: Quota, now: Instant) -> bool {
        let slots = self.slots.chunks_exact_mut(SLOT).take(self.wanted);
        let received = match sys::receive(self.underlay.socket(), slots) {
            Ok(received) => received,
            // Any other error is reported once, and datagrams may wait behind it.
            Err(error) => return error.kind() != std::io::ErrorKind::WouldBlock,
        };
        let longest = received.iter().map(|message| message.len).max().unwrap_or(0);
        self.wanted = (TURN_BYTES / longest.max(1)).clamp(2, BATCH);

        let (binding, mut demux) = (self.underlay.binding(), self.underlay.demux().lock());
        if let Some(total) = received.last().and_then(|last| last.drops) {
            let new = total.wrapping_sub(std::mem::replace(&mut demux.overruns, total));
            demux
                .index
                .tables
                .iter()
                .take(1)
                .for_each(|own| own.count(Reason::Overrun, new.into()));
        }
        let messages = self.slots.chunks_exact_mut(SLOT).zip(&received);
        let datagrams = messages.flat_map(|(slot, message)| {
            // A raw IPv4 socket has the IP header too, whose first byte has its length in words.
            let has_header = matches!(binding, Binding::Esp(IpAddr::V4(_)));
            let start = if has_header { usize::from(slot[0] & 0xf) * 4 } else { 0 };
            let bytes = slot.get_mut(start..message.len).unwrap_or_default();
            bytes.chunks_mut(message.segment.max(1)).map(|datagram| (message.from, datagram))
        });
        let mut datagrams = datagrams.peekable();
        while datagrams.peek().is_some() {
            demux.deliver(binding, datagrams.by_ref().take(BURST), now);
        }
        !received.is_empty()
    }

    fn needs_syscall(&self) -> bool {
        true
    }
}
