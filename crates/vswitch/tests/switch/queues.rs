//! Steering, and what threads do to each other.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use etherparse::PacketBuilder;
use guest_mem::{GuestAddr, Mapping, MemoryMap, Region, Spans};
use vswitch::{Frame, Packet, PortConfig, Reason, Sink};

use crate::fixture::{BROADCAST, Host, Inbox, address, frame, hosts, mac, switch, tagged};

#[test]
fn flows_spread_over_the_attached_queues_and_each_stays_in_order_on_one() {
    for is_v6 in [false, true] {
        let switch = switch();
        let [mut sender] = hosts(&switch);
        let receiver = switch.add_port("receiver", PortConfig::new()).unwrap();
        let queues = [0, 2, 5, 63].map(|queue| (queue, Inbox::default()));
        let mut attached =
            Vec::from(queues.clone().map(|(queue, inbox)| receiver.attach(queue, inbox)));
        attached.remove(1).detach().unwrap();

        let datagram = |flow: u8, round: u8| {
            let (link, mut bytes) = (PacketBuilder::ethernet2(mac(1), mac(2)), Vec::new());
            let ip = if is_v6 {
                link.ipv6([1; 16], [2; 16], round)
            } else {
                link.ipv4([1; 4], [2; 4], round)
            };
            ip.udp(1000 + u16::from(flow), 53).write(&mut bytes, &[flow, round]).unwrap();
            tagged(&bytes, 5)
        };
        sender.send((0..10).flat_map(|round| (0..120).map(move |flow| datagram(flow, round))));

        let mut flows = HashMap::<_, Vec<_>>::new();
        for (queue, inbox) in &queues {
            let frames = inbox.take();
            assert!(
                if *queue == 2 { frames.is_empty() } else { frames.len() > 200 },
                "{}",
                frames.len()
            );
            for frame in frames {
                let &[flow, round] = frame.last_chunk().unwrap();
                flows.entry((flow, queue)).or_default().push(round);
            }
        }
        assert_eq!(flows.len(), 120);
        assert!(flows.values().all(|rounds| rounds.iter().copied().eq(0..10)));
    }
}

/// Rewrites the sender's frame at the last moment, as a guest's other CPU could.
struct Accomplice(MemoryMap, Vec<u8>, Inbox);

impl Sink for Accomplice {
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        self.0.lease().write(GuestAddr(0), &self.1[..]).unwrap();
        self.2.put(packet)
    }
}

#[test]
fn the_header_that_was_checked_is_the_one_delivered() {
    let switch = switch();
    let mut sender =
        Host::on(&switch, "sender", PortConfig::new().vlan(1).macs([address(1)]).locked(true));
    let uplink = switch.add_port("uplink", PortConfig::new().vlan(1).trunk([2])).unwrap();
    let (honest, forged) =
        (frame(BROADCAST, mac(1), 200), tagged(&frame(BROADCAST, mac(66), 196), 2));
    let memory = MemoryMap::new()
        .with(Region::new(GuestAddr(0), Mapping::anonymous(4096).unwrap()))
        .unwrap();
    let inbox = Inbox::default();
    let _attached = uplink.attach(0, Accomplice(memory.clone(), forged.clone(), inbox.clone()));

    let mut spans = Spans::new(&memory, 1);
    spans.push_whole(GuestAddr(0), 200).unwrap().write(&honest);
    sender.ingress.forward([Frame::new(spans.as_slice())], Instant::now());
    assert_eq!(inbox.take(), [[&honest[..64], &forged[64..]].concat()]);
}

#[test]
fn threads_share_a_receiver_while_ports_and_addresses_come_and_go() {
    const FRAMES: u32 = 20_000;
    let (switch, is_done) = (switch(), AtomicBool::new(false));
    let [receiver, mut a, mut b] = hosts(&switch);
    receiver.port.announce(address(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let mut visitor = Host::on(&switch, "visitor", PortConfig::new().vlan(9));
                visitor.send((10..500).map(|number| frame(BROADCAST, mac(number), 60)));
                assert_eq!(visitor.inbox.take().len(), 0);
                drop(receiver.port.capture(64));
            }
        });
        let senders = [(&mut a, 1), (&mut b, 2)].map(|(host, own)| {
            let numbered =
                move |n: u32| [frame(mac(0), mac(own), 60), n.to_le_bytes().into()].concat();
            scope.spawn(move || {
                (0..FRAMES / 10).for_each(|n| host.send((10 * n..10 * n + 10).map(numbered)))
            })
        });
        let results = senders.map(|sender| sender.join());
        is_done.store(true, Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
    let frames = receiver.inbox.take();
    for own in [1, 2] {
        let sent = frames.iter().filter(|frame| frame[6..12] == mac(own));
        assert!(sent.map(|frame| u32::from_le_bytes(*frame.last_chunk().unwrap())).eq(0..FRAMES));
    }
    assert_eq!(receiver.port.stats().frames_out, 2 * u64::from(FRAMES));
}

#[test]
fn a_capture_that_is_not_read_misses_frames_and_holds_up_none() {
    let switch = switch();
    let [mut sender, receiver] = hosts(&switch);
    let mut capture = receiver.port.capture(u32::MAX);
    sender.send(std::iter::repeat_n(frame(BROADCAST, mac(1), 8176), 600));
    assert_eq!(receiver.inbox.take().len(), 600);
    assert_eq!((capture.read().len(), capture.missed()), (512 * (16 + 8176), 88));
    sender.send([frame(BROADCAST, mac(1), 99)]);
    assert_eq!(capture.read()[16..], frame(BROADCAST, mac(1), 99));
}
