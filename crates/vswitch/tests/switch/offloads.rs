//! Checksums and segments, checked by etherparse.

use std::time::Instant;

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice};
use guest_mem::Span;
use vswitch::{Frame, Offload, Offloads, PortConfig, Reason};

use crate::fixture::{BROADCAST, Host, mac, switch, tagged};

const TCPV4: u8 = 1;
const TCPV6: u8 = 4;
const ECN: u8 = 0x80;
const GUEST_CSUM: u64 = 1 << 1;
const SEQUENCE: u32 = u32::MAX - 2000;

fn request(gso_type: u8, gso_size: u16, start: usize, offset: u16) -> Offload {
    let fields = [0, gso_size, start.try_into().unwrap(), offset].map(u16::to_le_bytes);
    Offload::from_bytes([&[1, gso_type], fields.as_flattened()].concat().try_into().unwrap())
}

fn payload(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| random.u8(..)).collect()
}

/// A whole frame with a right checksum, and where its TCP or UDP header starts.
fn packet(is_v6: bool, is_tcp: bool, payload: &[u8]) -> (Vec<u8>, usize) {
    let (link, mut bytes) = (PacketBuilder::ethernet2(mac(1), BROADCAST), Vec::new());
    let ip = if is_v6 { link.ipv6([1; 16], [2; 16], 9) } else { link.ipv4([1; 4], [2; 4], 9) };
    if is_tcp {
        let tcp = ip.tcp(1, 2, SEQUENCE, 500).ack(3).psh().fin().cwr();
        tcp.options(&[TcpOptionElement::Timestamp(5, 6)])
            .unwrap()
            .write(&mut bytes, payload)
            .unwrap();
    } else {
        ip.udp(1, 2).write(&mut bytes, payload).unwrap();
    }
    (bytes, if is_v6 { 54 } else { 34 })
}

fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(pair.get(1).copied().unwrap_or(0));
    u16::try_from((bytes.chunks(2).map(word).sum::<u64>() + 0xfffe) % 0xffff + 1).unwrap()
}

/// Leaves only the pseudo-header's sum in a right checksum, as a sender with offloads does.
fn undo_checksum(frame: &mut [u8], start: usize, offset: usize) {
    let seed = !sum(&frame[start..]);
    frame[start + offset..][..2].copy_from_slice(&seed.to_be_bytes());
}

/// Sends a frame in three pieces, as from a guest.
fn send(host: &mut Host, mut frame: Vec<u8>, offload: Offload) {
    let (first, rest) = frame.split_at_mut(9);
    let (second, third) = rest.split_at_mut(rest.len() / 2);
    let spans = [first, second, third].map(Span::from);
    host.ingress.forward([Frame::new(&spans).with_offload(offload)], Instant::now());
}

#[test]
fn a_checksum_is_finished_for_a_receiver_that_needs_it_and_left_for_one_that_does_not() {
    let switch = switch();
    let mut sender = Host::on(&switch, "sender", PortConfig::new().trunk([7]));
    let plain = Host::on(&switch, "plain", PortConfig::new().vlan(7));
    let able = Host::taking(&switch, "able", PortConfig::new().vlan(7), Offloads::ALL);
    for (is_v6, is_tcp, len) in (0..40).map(|n| (n % 2 == 0, n % 4 < 2, n / 4 * 151)) {
        let ((whole, start), offset) =
            (packet(is_v6, is_tcp, &payload(len)), if is_tcp { 16 } else { 6 });
        let mut undone = whole.clone();
        undo_checksum(&mut undone, start, offset.into());
        send(&mut sender, tagged(&undone, 7), request(0, 0, start + 4, offset));
        assert_eq!(plain.inbox.take_with_offloads(), [(Offload::default(), whole)]);
        assert_eq!(able.inbox.take_with_offloads(), [(request(0, 0, start, offset), undone)]);
    }
}

/// Checks a run of segments as a receiver's stack would, and returns their payload.
fn reassemble(segments: Vec<(Offload, Vec<u8>)>, size: usize) -> Vec<u8> {
    let (mut stream, last) = (Vec::new(), segments.len() - 1);
    for (nth, (offload, mut bytes)) in segments.into_iter().enumerate() {
        if let [1, 0, .., low, high, 16, 0] = offload.to_bytes() {
            let start = usize::from(u16::from_le_bytes([low, high]));
            let checksum = !sum(&bytes[start..]);
            bytes[start + 16..][..2].copy_from_slice(&checksum.to_be_bytes());
        }
        let packet = SlicedPacket::from_ethernet(&bytes).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("{packet:?}") };
        let expected = match packet.net.unwrap() {
            NetSlice::Ipv4(ip) => {
                let header = ip.header().to_header();
                assert_eq!(header.header_checksum, header.calc_header_checksum());
                assert_eq!(usize::from(header.identification), nth);
                tcp.calc_checksum_ipv4(header.source, header.destination)
            }
            NetSlice::Ipv6(ip) => {
                tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
            }
            other => panic!("{other:?}"),
        };
        assert_eq!(tcp.checksum(), expected.unwrap());
        assert_eq!(tcp.sequence_number(), SEQUENCE.wrapping_add(stream.len().try_into().unwrap()));
        assert_eq!(
            [tcp.cwr(), tcp.psh(), tcp.fin(), tcp.ack()],
            [nth == 0, nth == last, nth == last, true]
        );
        assert!(tcp.payload().len() == size || nth == last && tcp.payload().len() < size);
        stream.extend(tcp.payload());
    }
    stream
}

#[test]
fn tso_passes_whole_or_is_cut_into_segments_that_a_receiver_accepts() {
    let (switch, trunk) = (switch(), PortConfig::new().trunk([7]).mtu(1500));
    let mut sender = Host::on(&switch, "sender", PortConfig::new().vlan(7).mtu(1500));
    let plain = Host::on(&switch, "plain", PortConfig::new().vlan(7));
    let summing = Host::taking(&switch, "summing", trunk.clone(), Offloads::of_driver(GUEST_CSUM));
    let able = Host::taking(&switch, "able", trunk, Offloads::ALL);
    for (is_v6, kind) in [(false, TCPV4), (true, TCPV6 | ECN)] {
        for (len, size) in [(65_000, 1428), (2856, 1428), (1, 1000), (0, 1000), (4001, 49)] {
            let (bytes, start) = packet(is_v6, true, &payload(len));
            send(&mut sender, bytes.clone(), request(kind, size, start, 16));
            for receiver in [&plain, &summing] {
                assert_eq!(
                    reassemble(receiver.inbox.take_with_offloads(), size.into()),
                    payload(len)
                );
            }
            let mut moved = request(kind, size, start + 4, 16).to_bytes();
            moved[2] = u8::try_from(start + 4 + 32).unwrap();
            assert_eq!(
                able.inbox.take_with_offloads(),
                [(Offload::from_bytes(moved), tagged(&bytes, 7))]
            );
        }
    }
    send(&mut sender, packet(true, true, &payload(5000)).0, request(TCPV6, 1429, 54, 16));
    assert_eq!(sender.dropped(Reason::TooBig), 1);
}

#[test]
fn no_request_changes_the_ethernet_header_or_loses_a_frame_uncounted() {
    let (switch, mut random) = (switch(), fastrand::Rng::with_seed(1));
    let [mut sender, receiver] = crate::fixture::hosts(&switch);
    let mut delivered = 0;
    for _ in 0..20_000 {
        let (mut bytes, start) = packet(random.bool(), true, &payload(random.usize(..300)));
        let at = random.usize(14..bytes.len());
        bytes[at] = random.u8(..);
        bytes.truncate(random.usize(20..2000));
        let start =
            [start, start, random.usize(..14), random.usize(..400), 65_535][random.usize(..5)];
        let offset = [16, 16, random.u16(..20), u16::MAX][random.usize(..4)];
        let kind = [0, TCPV4, TCPV6, ECN, random.u8(..)][random.usize(..5)];
        send(&mut sender, bytes.clone(), request(kind, random.u16(..200), start, offset));
        let frames = receiver.inbox.take();
        assert!(frames.iter().all(|frame| frame[..14] == bytes[..14]));
        delivered += u64::from(!frames.is_empty());
    }
    let dropped = [&sender, &receiver].map(|host| host.dropped(Reason::BadOffload));
    assert!(delivered > 1000 && dropped[1] > 0);
    assert_eq!(delivered + dropped[0] + dropped[1], 20_000);
}
