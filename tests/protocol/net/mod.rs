//! NICs on a switch.

pub(crate) mod nic;
mod testpmd;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use driver::{Buffer, EVENT_IDX};
use rig::{WAIT_TIMEOUT, wait_until};
use rustix::fs::MemfdFlags;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vhost_target::{Cores, NicServer};
use vswitch::{PortConfig, Reason};
use zerocopy::IntoBytes;

use self::nic::{Guest, Net, datagram, identify, mac};
use crate::LAYOUTS;
use crate::target::{Target, ram};
use crate::vmm::{DATA, MEMORY_SIZE, Vmm, await_signal, memfd, region};

fn await_frames_in(server: &NicServer, count: u64) {
    let is_done = || Ok((server.port().stats().frames_in >= count).then_some(()));
    wait_until("the switch to take the frames", WAIT_TIMEOUT, is_done).unwrap();
}

#[test]
fn frames_cross_through_sleeps_memory_changes_and_moves_between_cores() {
    let cpus = executor::allowed_cpus().unwrap();
    for (layout, extra) in LAYOUTS.into_iter().flat_map(|layout| [(layout, 0), (layout, EVENT_IDX)])
    {
        let net = Net::on(Cores::start(&cpus, Default::default()).unwrap());
        let (server, mut a) = net.guest("a", PortConfig::new(), layout | extra, 1);
        let (_b, mut b) = net.guest("b", PortConfig::new(), driver::PACKED - layout, 1);
        for round in 0..6 {
            a.assert_reaches(&mut b, 300);
            b.assert_reaches(&mut a, 1);
            a.vmm.share_memory();
            net.cores.set_cpus(&[cpus[round % cpus.len()]]).unwrap();
            // A port answers only once it has moved.
            for guest in [&mut a, &mut b] {
                guest.vmm.frontend.get_queue_num().unwrap();
            }
        }
        let polled: Vec<_> =
            server.status().queues.iter().map(|queue| queue.cpu.is_some()).collect();
        assert_eq!(polled, [false, true]);
    }
}

/// The receiver's VMM never stops changing things, and each frame must come to the same queue.
#[test]
fn no_frame_is_lost_or_steered_elsewhere_while_the_receivers_memory_and_rings_change() {
    for layout in LAYOUTS {
        let net = Net::new();
        let (_a, mut a) = net.guest("a", PortConfig::new(), 0, 1);
        let (server, mut b) = net.guest("b", PortConfig::new(), layout, 2);
        let (mut frontend, call) =
            (b.vmm.frontend.clone(), b.vmm.rings[0].call.try_clone().unwrap());
        let (dimm, mut queues) = (memfd(1 << 20, MemfdFlags::empty()), [None; 16]);
        std::thread::scope(|scope| {
            let changes = scope.spawn(move || {
                for _ in 0..100 {
                    frontend.add_mem_region(&region(&dimm, 0, 1 << 32, 1 << 20)).unwrap();
                    frontend.set_vring_call(0, &call).unwrap();
                    frontend.set_vring_enable(2, true).unwrap();
                    frontend.remove_mem_region(&region(&dimm, 0, 1 << 32, 1 << 20)).unwrap();
                }
            });
            for nth in (0..).take_while(|_| !changes.is_finished()) {
                let flow = u8::try_from(nth % 16).unwrap();
                a.send(0, &datagram(99, 1, flow, nth));
                let (start, mut pairs) = (Instant::now(), [0, 1].into_iter().cycle());
                let (pair, frame) = loop {
                    assert!(start.elapsed() < WAIT_TIMEOUT, "{:?}", server.port().stats());
                    let pair = pairs.next().unwrap();
                    match b.try_receive(pair) {
                        Some(frame) => break (pair, frame),
                        None => std::thread::yield_now(),
                    }
                };
                assert_eq!(frame, datagram(99, 1, flow, nth));
                assert_eq!(*queues[usize::from(flow)].get_or_insert(pair), pair);
            }
        });
    }
}

#[test]
fn a_nic_takes_many_regions_and_may_hear_of_each_once_for_every_queue_pair() {
    let net = Net::new();
    let (server, mut a) = net.guest("a", PortConfig::new(), 0, 1);
    let (_b, mut b) = net.guest("b", PortConfig::new(), 0, 1);
    let (file, frontend) = (a.vmm.file.try_clone().unwrap(), &mut a.vmm.frontend);
    let dimm = |nth: u64, size| region(&file, 0, (4 + nth) << 30, size);
    for _pair in 0..2 {
        (0..20).for_each(|nth| _ = frontend.add_mem_region(&dimm(nth, 4096)).unwrap());
    }
    for _pair in 0..2 {
        frontend.remove_mem_region(&dimm(0, 4096)).unwrap();
        frontend.add_mem_region(&dimm(0, MEMORY_SIZE)).unwrap();
    }
    assert_eq!(server.status().last_error, None);
    frontend.add_mem_region(&dimm(1, 8192)).unwrap_err();

    let frame = datagram(99, 1, 0, 0);
    a.vmm.put(DATA, &[&[0; 12][..], &frame].concat());
    a.vmm.offer(1, &[Buffer::readable((4 << 30) + DATA, 12 + u32::try_from(frame.len()).unwrap())]);
    assert_eq!(b.receive(), frame);
}

#[test]
fn a_receive_ring_whose_memory_is_taken_away_is_written_no_more() {
    let net = Net::new();
    let (_a, mut a) = net.guest("a", PortConfig::new(), 0, 1);
    let (server, mut b) = net.guest("b", PortConfig::new(), 0, 1);
    let rings = region(&b.vmm.file, 0, 0, 0xc_0000);
    b.vmm.frontend.remove_mem_region(&rings).unwrap();
    assert!(!server.port().is_attached());
    b.vmm.frontend.add_mem_region(&rings).unwrap();
    a.assert_reaches(&mut b, 200);
}

#[test]
fn a_new_back_end_goes_on_from_the_rings_though_the_front_end_has_lost_its_place() {
    for layout in LAYOUTS {
        let net = Net::new();
        let (mut _server, mut a) = net.guest("a", PortConfig::new(), layout, 1);
        let (_b, mut b) = net.guest("b", PortConfig::new(), 0, 1);
        for count in [77, 128, 200] {
            a.assert_reaches(&mut b, count);
            b.assert_reaches(&mut a, count);
            drop(_server);
            a.send(0, &datagram(99, 1, 0, 5555));
            _server = net.listen("a", net.nic("a", PortConfig::new()));
            a.vmm.reconnect(&net.socket("a"));
            (0..2).for_each(|ring| a.vmm.start_ring(ring, 0));
            assert_eq!(b.receive(), datagram(99, 1, 0, 5555));
        }
    }
}

#[test]
fn frames_go_only_to_enabled_queues() {
    let net = Net::new();
    let (_a, mut a) = net.guest("a", PortConfig::new(), 0, 1);
    let (server, mut b) = net.guest("b", PortConfig::new(), 0, 4);
    let mut total = 0;
    for enabled in [&[0, 1, 2, 3][..], &[0], &[1, 3]] {
        (0..4).for_each(|pair| {
            b.vmm.frontend.set_vring_enable(2 * pair, enabled.contains(&pair)).unwrap()
        });
        (0..100).for_each(|flow| a.send(0, &datagram(99, 1, flow, 0)));
        total += 100;
        wait_until("the frames", WAIT_TIMEOUT, || {
            Ok((server.port().stats().frames_out == total).then_some(()))
        })
        .unwrap();
        let flows = |pair| {
            std::iter::from_fn(|| b.try_receive(pair)).map(|frame| identify(&frame).0).collect()
        };
        let flows: Vec<BTreeSet<_>> = (0..4).map(flows).collect();
        assert!((0..4).all(|pair| flows[pair].is_empty() != enabled.contains(&pair)));
        assert!(flows.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().eq(0..100));
    }
}

#[test]
fn a_receiver_that_stalls_breaks_or_vanishes_costs_only_its_own_frames() {
    let net = Net::new();
    let (_a, mut a) = net.guest("a", PortConfig::new(), 0, 1);
    let (_b, mut b) = net.guest("b", PortConfig::new(), 0, 1);
    let (server, mut victim) = net.guest("c", PortConfig::new().macs([mac(3).into()]), 0, 1);
    let await_drops = |reason, count| {
        let has_all = || Ok((server.port().stats().dropped(reason) == count).then_some(()));
        wait_until("the drops", WAIT_TIMEOUT, has_all).unwrap();
    };
    a.assert_reaches(&mut b, 500);
    await_drops(Reason::Full, 500 - 128);

    victim.vmm.rings[0].driver.take().unwrap();
    victim.vmm.offer(0, &[Buffer::writable(1 << 40, 2048)]);
    a.assert_reaches(&mut b, 50);
    await_signal(&victim.vmm.rings[0].error);
    await_drops(Reason::Broken, 50);
    assert!(server.status().queues[0].error.as_ref().unwrap().contains("not in guest memory"));

    drop(victim);
    wait_until("the VMM to go", WAIT_TIMEOUT, || Ok((!server.status().connected).then_some(())))
        .unwrap();
    a.send(0, &datagram(3, 1, 0, 0));
    await_drops(Reason::Down, 1);
    a.assert_reaches(&mut b, 50);
}

#[test]
fn a_limited_port_keeps_its_frames_in_its_ring_and_loses_none() {
    let net = Net::new();
    let (server, mut a) = net.guest("a", PortConfig::new().frame_rate(2000.try_into().ok()), 0, 1);
    let (_b, mut b) = net.guest("b", PortConfig::new(), 0, 1);
    let start = Instant::now();
    a.assert_reaches(&mut b, 500);
    // Less what was saved up, and the last burst.
    assert!(start.elapsed().as_millis() >= 200);

    server.port().configure(PortConfig::new().frame_rate(1.try_into().ok())).unwrap();
    (0..100).for_each(|nth| a.send(0, &datagram(99, 1, 0, nth)));
    await_frames_in(&server, 501);
    server.port().configure(PortConfig::new()).unwrap();
    (0..100).for_each(|nth| assert_eq!(b.receive(), datagram(99, 1, 0, nth)));
}

#[test]
fn a_migrated_address_is_announced_and_an_mtu_over_the_ports_is_refused() {
    const SET_PROTOCOL_FEATURES: u32 = 16;
    const SEND_RARP: u32 = 19;
    const NET_SET_MTU: u32 = 20;
    let net = Net::new();
    let (_b, mut b) = net.guest("b", PortConfig::new(), 0, 1);
    let server = net.listen("a", net.nic("a", PortConfig::new().mtu(1500)));
    let mut socket = UnixStream::connect(net.socket("a")).unwrap();
    let mut ask = |request: u32, value: u64| {
        socket.write_all(&[[request, 1 | 8, 8].as_bytes(), value.as_bytes()].concat()).unwrap();
        let mut reply = [0; 20];
        socket.read_exact(&mut reply).unwrap();
        reply[12]
    };
    ask(SET_PROTOCOL_FEATURES, 1 << 2 | 1 << 3 | 1 << 4);
    assert_eq!([1500, 1501].map(|mtu| ask(NET_SET_MTU, mtu)), [0, 1]);
    assert!(server.status().last_error.unwrap().contains("raise its mtu"));

    assert_eq!(ask(SEND_RARP, u64::from_ne_bytes([2, 0, 0, 0, 0, 7, 0, 0])), 0);
    assert_eq!(b.receive()[..14], [&[0xff; 6][..], &mac(7), &[0x80, 0x35]].concat());
    assert_eq!(net.switch.fdb(Instant::now())[0].port, "a");
}

#[test]
fn the_configuration_space_has_the_link_and_the_mtu_if_it_is_offered() {
    let net = Net::new();
    let server = net
        .listen("a", net.nic("a", PortConfig::new().mtu(9000)).queue_pairs(3).config_space(true));
    let mut guest = Guest::boot(&net.socket("a"), 0, 1);
    assert_eq!(guest.vmm.config()[6..12], *[1_u16, 3, 9000].as_bytes());
    server.port().configure(PortConfig::new().up(false).mtu(1500)).unwrap();
    assert_eq!(guest.vmm.config()[6..12], *[0_u16, 3, 1500].as_bytes());
}

/// Each side finishes its own work while the other's rings are never left empty for long.
#[test]
fn one_core_serves_a_disk_and_a_port_and_neither_starves() {
    let net = Net::new();
    let disk = Target::with(ram(), &net.cores, |blk| blk);
    let servers = ["a", "b"].map(|name| net.listen(name, net.nic(name, PortConfig::new())));
    let done = [(); 2].map(|()| AtomicBool::new(false));
    let keep_up = |own: usize, work: &mut dyn FnMut()| {
        (0..50).for_each(|_| work());
        done[own].store(true, Relaxed);
        let start = Instant::now();
        while !done[1 - own].load(Relaxed) {
            assert!(start.elapsed() < WAIT_TIMEOUT, "the other side starves");
            work();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut vmm = Vmm::boot(&disk.socket(), 0);
            keep_up(0, &mut || crate::allocation::load(&mut vmm, 2));
            vmm.assert_works();
        });
        let [mut a, mut b] = ["a", "b"].map(|name| Guest::boot(&net.socket(name), 0, 1));
        keep_up(1, &mut || a.assert_reaches(&mut b, 200));
    });
    assert!(servers[1].port().stats().frames_out >= 10_000 && net.cores.status().len() == 1);
}
