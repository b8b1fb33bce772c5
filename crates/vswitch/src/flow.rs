//! Chooses which of a port's queues gets a frame: always the same one for a flow, so it stays in
//! order.

use crate::frame::ADDRESS_BYTES;
use crate::offload::ip;

/// The queue among the set bits of `queues`, of which there is at least one.
#[inline]
pub(crate) fn queue_for(head: &[u8], mut queues: u64) -> usize {
    let nth = (u64::from(hash(head)) * u64::from(queues.count_ones())) >> u32::BITS;
    for _ in 0..nth {
        queues &= queues - 1;
    }
    queues.trailing_zeros() as usize
}

/// A hash of the IP addresses and the TCP or UDP ports, or else of the MAC addresses.
#[inline]
fn hash(head: &[u8]) -> u32 {
    let mix = |hash: u64, bytes: &[u8]| {
        bytes.as_chunks().0.iter().fold(hash, |hash, word| {
            let hash =
                (hash ^ u64::from(u32::from_le_bytes(*word))).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            hash.rotate_left(u32::BITS)
        })
    };
    let hash = match ip::locate(head) {
        Some(ip) => {
            // Only a datagram's first fragment has ports, so none of its fragments uses them.
            let has_ports = matches!(ip.protocol, ip::TCP | ip::UDP) && !ip.is_fragment;
            let ports = head.get(ip.end..ip.end + 4).filter(|_| has_ports);
            mix(mix(0, ip.addresses(head)), ports.unwrap_or_default())
        }
        None => mix(0, head.get(..ADDRESS_BYTES).unwrap_or_default()),
    };
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> u32::BITS) as u32
}
