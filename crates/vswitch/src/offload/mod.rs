//! Checksums and TCP segmentation that a sender leaves undone (virtio 1.2, 5.1.6.2).
//!
//! The request travels with the frame. It is [finished](finish) only for a receiver that does not
//! take it, so between two that do, 64 KiB cross as one frame that no one sums.

pub(crate) mod finish;
pub(crate) mod ip;

use std::mem::offset_of;

use virtio_bindings::virtio_net as net;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use self::ip::Tcp;
use crate::Packet;
use crate::frame::ETHERNET_BYTES;

#[expect(clippy::cast_possible_truncation, reason = "they are fields of one byte")]
mod bits {
    use super::net;

    pub(super) const NEEDS_CSUM: u8 = net::VIRTIO_NET_HDR_F_NEEDS_CSUM as u8;
    pub(super) const DATA_VALID: u8 = net::VIRTIO_NET_HDR_F_DATA_VALID as u8;
    pub(super) const TCPV4: u8 = net::VIRTIO_NET_HDR_GSO_TCPV4 as u8;
    pub(super) const TCPV6: u8 = net::VIRTIO_NET_HDR_GSO_TCPV6 as u8;
    pub(super) const ECN: u8 = net::VIRTIO_NET_HDR_GSO_ECN as u8;
}
use bits::{DATA_VALID, ECN, NEEDS_CSUM, TCPV4, TCPV6};

/// Bounds the work that one frame can ask for. Linux's smallest segments, of 48 bytes, are within it.
const MAX_SEGMENTS: usize = 2048;

/// Making a segment, however small, takes about as long as copying this many bytes.
const LEAST_WEIGHT: usize = 512;

/// The work that is left to do on a frame: a `virtio_net_hdr` (5.1.6). The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// The header's bytes as two words, so that it is moved and tested in registers.
    first: u64,
    last: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    flags: u8,
    gso_type: u8,
    hdr_len: U16,
    gso_size: U16,
    csum_start: U16,
    csum_offset: U16,
}

/// The work that a receiver takes on. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    checksum: bool,
    tso4: bool,
    tso6: bool,
    ecn: bool,
}

impl Offloads {
    /// Checksums, and TCP segmentation of every kind.
    pub const ALL: Self = Self { checksum: true, tso4: true, tso6: true, ecn: true };

    /// The offloads that a driver with these negotiated virtio-net features takes.
    pub fn of_driver(features: u64) -> Self {
        let has = |bit: u32| features >> bit & 1 == 1;
        Self {
            checksum: has(net::VIRTIO_NET_F_GUEST_CSUM),
            tso4: has(net::VIRTIO_NET_F_GUEST_TSO4),
            tso6: has(net::VIRTIO_NET_F_GUEST_TSO6),
            ecn: has(net::VIRTIO_NET_F_GUEST_ECN),
        }
    }

    #[inline]
    pub(crate) fn covers(self, offload: Offload) -> bool {
        let header = offload.header();
        let segments = match header.gso_type & !ECN {
            TCPV4 => self.tso4,
            TCPV6 => self.tso6,
            _ => true,
        };
        self.checksum && segments && (self.ecn || header.gso_type & ECN == 0)
    }
}

impl Offload {
    /// The length of the header, without `num_buffers`.
    pub const BYTES: usize = size_of::<Header>();

    /// Takes any bytes. The switch drops a frame whose request does not fit it.
    #[inline(always)]
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [first @ .., low, high] = bytes;
        Self { first: u64::from_le_bytes(first), last: u16::from_le_bytes([low, high]) }
    }

    /// The request as a header's bytes.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let ([a, b, c, d, e, f, g, h], [i, j]) =
            (self.first.to_le_bytes(), self.last.to_le_bytes());
        [a, b, c, d, e, f, g, h, i, j]
    }

    /// The header as two words.
    #[inline(always)]
    pub(crate) fn words(self) -> (u64, u16) {
        (self.first, self.last)
    }

    #[inline(always)]
    fn of(header: Header) -> Self {
        Self::from_bytes(zerocopy::transmute!(header))
    }

    #[inline(always)]
    fn header(self) -> Header {
        zerocopy::transmute!(self.to_bytes())
    }

    /// A guest's request. Only the host may say that a checksum has been verified.
    #[inline(always)]
    pub(crate) fn from_guest(bytes: [u8; Self::BYTES]) -> Self {
        let Self { first, last } = Self::from_bytes(bytes);
        let offload = Self { first: first & !u64::from(!NEEDS_CSUM), last };
        if offload.is_none() { Self::default() } else { offload }
    }

    /// A request to sum from `start` on, and to put the result `offset` bytes after that.
    pub(crate) fn checksum(start: u16, offset: u16) -> Self {
        let (csum_start, csum_offset) = (start.into(), offset.into());
        Self::of(Header { flags: NEEDS_CSUM, csum_start, csum_offset, ..Header::default() })
    }

    /// This request for a TCP checksum, and for segments with `size` bytes of data.
    pub(crate) fn in_segments(self, version: ip::Version, size: u16) -> Self {
        let gso_type = if version == ip::Version::V4 { TCPV4 } else { TCPV6 };
        Self::of(Header { gso_type, gso_size: size.into(), ..self.header() })
    }

    #[inline(always)]
    pub(crate) fn is_none(self) -> bool {
        // The flags and the kind of segments.
        self.first & 0xffff == 0
    }

    /// How much of a burst's quota a frame of `len` bytes takes, which is more if its segments are
    /// tiny.
    #[inline(always)]
    pub(crate) fn weigh(self, len: usize) -> usize {
        let size = usize::from(self.header().gso_size.get());
        let is_tiny = self.header().gso_type != 0 && size < LEAST_WEIGHT;
        if is_tiny { len.div_ceil(size.max(1)).saturating_mul(LEAST_WEIGHT) } else { len }
    }

    fn needs_checksum(self) -> bool {
        self.header().flags & NEEDS_CSUM != 0
    }

    /// The request once `bytes` are put in before the IP header, or taken out if negative.
    #[inline]
    pub(crate) fn shifted(self, bytes: i16) -> Self {
        if !self.needs_checksum() {
            return self;
        }
        let mut header = self.header();
        // A length of 0 says that there is none.
        for field in
            [&mut header.csum_start, &mut header.hdr_len].into_iter().filter(|f| f.get() != 0)
        {
            field.set(field.get().saturating_add_signed(bytes));
        }
        Self::of(header)
    }
}

/// A packet's request with nothing stray in it, and the length of the longest frame that comes of
/// it. `None` if the request does not fit the packet.
pub(crate) fn check(packet: &Packet<'_>) -> Option<(Offload, usize)> {
    let (header, len) = (packet.offload.header(), packet.size());
    if !packet.offload.needs_checksum() {
        let verified =
            Offload::of(Header { flags: header.flags & DATA_VALID, ..Header::default() });
        return (header.gso_type == 0).then_some((verified, len));
    }
    let (start, offset) = (header.csum_start.get(), header.csum_offset.get());
    let checked = Offload::checksum(start, offset);
    let (start, offset) = (usize::from(start), usize::from(offset));
    // A sum that landed in the Ethernet header would change it after it was checked.
    if start < ETHERNET_BYTES || start + offset + size_of::<u16>() > len {
        return None;
    }
    if header.gso_type == 0 {
        return Some((checked, len));
    }

    let mut tcp = Tcp::new_zeroed();
    let (head, body) = match packet.head.get(start..) {
        Some(head) => (head, packet.body),
        None => (&[][..], packet.body.skip(start - packet.head.len())),
    };
    Packet { head, body, ..*packet }.read(tcp.as_mut_bytes());
    let (headers, size) = (start + tcp.header_len(), usize::from(header.gso_size.get()));
    let is_valid = matches!(header.gso_type & !ECN, TCPV4 | TCPV6)
        && offset == offset_of!(Tcp, checksum)
        && tcp.header_len() >= size_of::<Tcp>()
        && size > 0
        && len.checked_sub(headers)? <= size * MAX_SEGMENTS;
    let hdr_len = u16::try_from(headers).ok().filter(|_| is_valid)?.into();
    let header = Header {
        gso_type: header.gso_type,
        gso_size: header.gso_size,
        hdr_len,
        ..checked.header()
    };
    Some((Offload::of(header), len.min(headers + size)))
}

/// The request that a frame of `len` bytes has lost, if its TCP or UDP checksum holds only the sum
/// of the pseudo-header. Should that be the whole sum too, finishing it changes nothing.
pub(crate) fn unfinished_checksum(head: &[u8], len: usize) -> Option<Offload> {
    let ip = ip::locate(head).filter(|ip| !ip.is_fragment && ip.packet_end == len)?;
    let offset = match ip.protocol {
        ip::TCP => offset_of!(Tcp, checksum),
        ip::UDP => ip::UDP_CHECKSUM,
        _ => return None,
    };
    let transport_len = u16::try_from(len.checked_sub(ip.end)?).ok()?;
    let seed = ip.pseudo_header(head, ip.protocol, transport_len).checksum().map(|byte| !byte);
    let request = Offload::checksum(ip.end.try_into().ok()?, offset.try_into().ok()?);
    head.get(ip.end + offset..)?.starts_with(&seed).then_some(request)
}
