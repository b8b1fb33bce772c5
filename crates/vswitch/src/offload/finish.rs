//! Does in software what a receiver does not take on.
//!
//! The frame is first copied whole, so that its sender cannot change what is being parsed.

use std::mem::offset_of;

use guest_mem::Span;
use zerocopy::{FromBytes, IntoBytes};

use super::ip::{self, Ip, Ipv4, Ipv6, Tcp, Version};
use super::{ECN, Offload, Offloads, TCPV4};
use crate::frame::{Body, MAX_FRAME};
use crate::vlan::TAG_BYTES;
use crate::{Packet, Reason};

/// The most bytes of headers that are repeated in each segment.
const MAX_HEADERS: usize = 512;

/// Room to finish one frame in.
#[derive(Debug)]
pub(crate) struct Finisher(Vec<u8>);

impl Finisher {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(MAX_FRAME + TAG_BYTES))
    }

    /// Gives `emit` what a receiver that takes only `offloads` is to get for a checked packet.
    pub(crate) fn finish(
        &mut self,
        packet: &Packet<'_>,
        offloads: Offloads,
        mut emit: impl FnMut(&Packet<'_>) -> Result<(), Reason>,
    ) -> Result<(), Reason> {
        if !packet.offload.needs_checksum() {
            return emit(&Packet { offload: Offload::default(), ..*packet });
        }
        if self.0.len() < packet.size() {
            self.0.resize(packet.size(), 0);
        }
        let frame = &mut self.0[..packet.size()];
        packet.read(frame);
        let request = packet.offload.header();
        let start = usize::from(request.csum_start.get());
        if request.gso_type == 0 {
            let summed = frame.get_mut(start..).ok_or(Reason::BadOffload)?;
            complete(summed, request.csum_offset.get().into()).ok_or(Reason::BadOffload)?;
            return emit(&Packet {
                offload: Offload::default(),
                head: frame,
                body: Body::default(),
            });
        }

        let version = if request.gso_type & !ECN == TCPV4 { Version::V4 } else { Version::V6 };
        let table = TunnelTable::new(frame, version, start).ok_or(Reason::BadOffload)?;
        let (template, payload) = frame.split_at_mut(table.headers);
        let (size, total) = (usize::from(request.gso_size.get()).max(1), payload.len());
        let offload = match offloads.checksum {
            true => Offload::checksum(request.csum_start.get(), request.csum_offset.get()),
            false => Offload::default(),
        };
        let head = &mut [0; MAX_HEADERS][..table.headers];
        for nth in 0..total.div_ceil(size).max(1) {
            let part = nth * size..total.min((nth + 1) * size);
            let place = Place { nth, offset: part.start, is_last: part.end == total };
            head.copy_from_slice(template);
            let data = &mut payload[part];
            table.rewrite(head, data, &place, !offloads.checksum).ok_or(Reason::BadOffload)?;
            emit(&Packet { offload, head, body: Body::of(Span::from(data)) })?;
        }
        Ok(())
    }
}

/// Sums `bytes`, whose field at `offset` holds the pseudo-header's sum, into that field.
fn complete(bytes: &mut [u8], offset: usize) -> Option<()> {
    let sum = internet_checksum::checksum(bytes);
    // To UDP, zero means that there is no sum. To all others the two are the same.
    *bytes.get_mut(offset..)?.first_chunk_mut()? = if sum == [0; 2] { [0xff; 2] } else { sum };
    Some(())
}

/// Where a TSO frame has its headers.
struct TunnelTable {
    ip: Ip,
    tcp: usize,
    headers: usize,
}

/// A segment's place in its frame.
struct Place {
    nth: usize,
    offset: usize,
    is_last: bool,
}

impl TunnelTable {
    fn new(frame: &[u8], version: Version, tcp: usize) -> Option<Self> {
        let ip = ip::locate(frame).filter(|ip| ip.version == version && !ip.is_fragment)?;
        let headers = tcp + Tcp::ref_from_prefix(frame.get(tcp..)?).ok()?.0.header_len();
        // Only IPv6 may have headers of its own in between. A tunnel's are not ours to repeat.
        let leads_to_tcp = match ip.protocol {
            ip::TCP => tcp == ip.end,
            HOP_BY_HOP | DESTINATION_OPTIONS => version == Version::V6 && tcp > ip.end,
            _ => false,
        };
        let fits = (tcp + size_of::<Tcp>()..=frame.len().min(MAX_HEADERS)).contains(&headers);
        (leads_to_tcp && fits).then_some(Self { ip, tcp, headers })
    }

    /// Turns the frame's headers into one segment's.
    #[expect(clippy::cast_possible_truncation, reason = "identifiers and sequence numbers wrap")]
    fn rewrite(&self, head: &mut [u8], data: &[u8], place: &Place, sums: bool) -> Option<()> {
        let after = |start: usize| u16::try_from(self.headers + data.len() - start).ok();
        let mut sum = self.ip.pseudo_header(head, ip::TCP, after(self.tcp)?);
        let (network, transport) = head.split_at_mut(self.tcp);
        let network = &mut network[self.ip.start..];
        match self.ip.version {
            Version::V4 => {
                let ip = Ipv4::mut_from_prefix(network).ok()?.0;
                ip.total_length.set(after(self.ip.start)?);
                ip.id.set(ip.id.get().wrapping_add(place.nth as u16));
                ip.checksum = [0; 2];
                let sum = internet_checksum::checksum(network);
                sum.write_to_prefix(&mut network[offset_of!(Ipv4, checksum)..]).ok()?;
            }
            Version::V6 => {
                Ipv6::mut_from_prefix(network).ok()?.0.payload_length.set(after(self.ip.end)?);
            }
        }

        let tcp = Tcp::mut_from_prefix(transport).ok()?.0;
        tcp.sequence.set(tcp.sequence.get().wrapping_add(place.offset as u32));
        if !place.is_last {
            tcp.flags &= !(Tcp::FIN | Tcp::PSH);
        }
        if place.nth > 0 {
            tcp.flags &= !Tcp::CWR;
        }
        tcp.checksum = [0; 2];
        let field = if sums {
            sum.add_bytes(transport);
            sum.add_bytes(data);
            sum.checksum()
        } else {
            sum.checksum().map(|byte| !byte)
        };
        field.write_to_prefix(&mut transport[offset_of!(Tcp, checksum)..]).ok()
    }
}

/// IPv6's extension headers that leave the pseudo-header as it is (RFC 8200, 4.3 and 4.6).
const HOP_BY_HOP: u8 = 0;
const DESTINATION_OPTIONS: u8 = 60;
