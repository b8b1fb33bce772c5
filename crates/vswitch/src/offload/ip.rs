//! The IP and TCP headers, as far as offloads and steering need them.

use internet_checksum::Checksum;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::frame::ADDRESS_BYTES;
use crate::vlan::{TAG_BYTES, is_tag};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

/// RFC 791, 3.1.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Ipv4 {
    version_and_words: u8,
    service: u8,
    pub(crate) total_length: U16,
    pub(crate) id: U16,
    fragment: U16,
    time_to_live: u8,
    protocol: u8,
    pub(crate) checksum: [u8; 2],
    addresses: [u8; 8],
}

/// "More fragments", and the fragment's offset.
const FRAGMENT_MASK: u16 = 0x3fff;

/// RFC 8200, 3.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Ipv6 {
    version_class_and_flow: U32,
    pub(crate) payload_length: U16,
    next_header: u8,
    hop_limit: u8,
    addresses: [u8; 32],
}

/// RFC 9293, 3.1.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Tcp {
    ports: [U16; 2],
    pub(crate) sequence: U32,
    acknowledgement: U32,
    words: u8,
    pub(crate) flags: u8,
    window: U16,
    pub(crate) checksum: [u8; 2],
    urgent: U16,
}

impl Tcp {
    pub(crate) const FIN: u8 = 0x01;
    pub(crate) const PSH: u8 = 0x08;
    pub(crate) const CWR: u8 = 0x80;

    /// The header's length, with options.
    pub(crate) fn header_len(&self) -> usize {
        usize::from(self.words >> 4) * 4
    }
}

/// Where a UDP header has its checksum (RFC 768).
pub(crate) const UDP_CHECKSUM: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    V4,
    V6,
}

/// An IP header within a frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ip {
    pub(crate) version: Version,
    pub(crate) start: usize,
    /// Where the header ends: after IPv4's options, but before IPv6's extension headers.
    pub(crate) end: usize,
    /// Where the header says that the packet ends.
    pub(crate) packet_end: usize,
    pub(crate) protocol: u8,
    pub(crate) is_fragment: bool,
}

/// Finds the IP header, under any tags.
#[inline]
pub(crate) fn locate(frame: &[u8]) -> Option<Ip> {
    let ether_type = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let mut at = ADDRESS_BYTES;
    while is_tag(ether_type(at)?) {
        at += TAG_BYTES;
    }
    let start = at + size_of::<u16>();
    match ether_type(at)? {
        IPV4 => {
            let header = Ipv4::ref_from_prefix(&frame[start..]).ok()?.0;
            let len = usize::from(header.version_and_words & 0xf) * 4;
            (len >= size_of::<Ipv4>()).then_some(Ip {
                version: Version::V4,
                start,
                end: start + len,
                packet_end: start + usize::from(header.total_length.get()),
                protocol: header.protocol,
                is_fragment: header.fragment.get() & FRAGMENT_MASK != 0,
            })
        }
        IPV6 => {
            let header = Ipv6::ref_from_prefix(&frame[start..]).ok()?.0;
            let end = start + size_of::<Ipv6>();
            Some(Ip {
                version: Version::V6,
                start,
                end,
                packet_end: end + usize::from(header.payload_length.get()),
                protocol: header.next_header,
                is_fragment: false,
            })
        }
        _ => None,
    }
}

impl Ip {
    /// The source and the destination, in the frame where this header was found.
    #[inline]
    pub(crate) fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        let header = &frame[self.start..];
        match self.version {
            Version::V4 => &header[std::mem::offset_of!(Ipv4, addresses)..size_of::<Ipv4>()],
            Version::V6 => &header[std::mem::offset_of!(Ipv6, addresses)..size_of::<Ipv6>()],
        }
    }

    /// The sum of the pseudo-header for `len` bytes of `protocol`.
    pub(crate) fn pseudo_header(&self, frame: &[u8], protocol: u8, len: u16) -> Checksum {
        let mut sum = Checksum::new();
        sum.add_bytes(self.addresses(frame));
        sum.add_bytes([U16::new(protocol.into()), U16::new(len)].as_bytes());
        sum
    }
}
