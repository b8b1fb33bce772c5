//! The headers around a frame.

use std::net::IpAddr;

use internet_checksum::Checksum;
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::offload::ip::{Ipv4, Ipv6, UDP};

/// RFC 7348, 5.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Vxlan {
    flags: u8,
    reserved: [u8; 3],
    /// The VNI, above a reserved byte.
    vni: U32,
}

impl Vxlan {
    const HAS_VNI: u8 = 0x08;

    #[inline]
    pub(super) fn new(vni: u32) -> Self {
        Self { flags: Self::HAS_VNI, reserved: [0; 3], vni: (vni << 8).into() }
    }

    /// The VNI in the header that `packet` starts with. The reserved bits are to be ignored.
    #[inline]
    pub(super) fn vni_of(packet: &[u8]) -> Option<u32> {
        let header = Self::ref_from_prefix(packet).ok()?.0;
        (header.flags & Self::HAS_VNI != 0).then(|| header.vni.get() >> 8)
    }
}

/// RFC 768.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Udp {
    source: U16,
    destination: U16,
    length: U16,
    checksum: [u8; 2],
}

impl Udp {
    /// Fills in the header that `datagram` starts with, for inside ESP. Only IPv6 needs a checksum.
    #[inline]
    pub(super) fn write(datagram: &mut [u8], port: u16, ends: [IpAddr; 2]) -> Option<()> {
        let (port, length) = (U16::new(port), U16::new(datagram.len().try_into().ok()?));
        let mut header = Self { source: port, destination: port, length, checksum: [0; 2] };
        if let [IpAddr::V6(from), IpAddr::V6(to)] = ends {
            let mut sum = Checksum::new();
            sum.add_bytes([from.octets(), to.octets()].as_flattened());
            sum.add_bytes([length, U16::new(UDP.into())].as_bytes());
            sum.add_bytes(header.as_bytes());
            sum.add_bytes(datagram.get(size_of::<Self>()..)?);
            header.checksum = Some(sum.checksum()).filter(|&s| s != [0; 2]).unwrap_or([0xff; 2]);
        }
        header.write_to_prefix(datagram).ok()
    }

    /// The payload of a datagram to `port`. ESP has vouched for it, so the checksum is not looked
    /// at.
    #[inline]
    pub(super) fn payload(datagram: &mut [u8], port: u16) -> Option<&mut [u8]> {
        let header = Self::ref_from_prefix(datagram).ok()?.0;
        let len = (header.destination == port).then_some(usize::from(header.length.get()))?;
        // Padding that hides its length may follow (RFC 4303, 2.7).
        datagram.get_mut(size_of::<Self>()..len)
    }
}

/// RFC 4303, 2.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct EspHeader {
    pub(super) spi: U32,
    /// The sequence number, or the low half of an extended one.
    pub(super) sequence: U32,
}

/// The end of the encrypted part (RFC 4303, 2.5 and 2.6).
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct EspTrailer {
    pub(super) padding: u8,
    pub(super) next_header: u8,
}

/// The IP header that the kernel puts before a packet to `address`.
#[inline]
pub(super) fn ip_header_len(address: IpAddr) -> usize {
    if address.is_ipv4() { size_of::<Ipv4>() } else { size_of::<Ipv6>() }
}
