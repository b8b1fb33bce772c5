//! Two daemons on loopback addresses, with the test as their guests and as the wire between them.

use std::collections::HashSet;
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use rig::{Daemon, WAIT_TIMEOUT};

use super::{await_drops, drops};
use crate::uplinks::{fail_upgrades, under_traffic};
use crate::{Operator, assert_says, stopped};

const VXLAN_PORT: u16 = 14789;
const CIPHERS: [&str; 3] = ["aes-gcm", "aes-cbc-hmac-sha1", "aes-cbc-hmac-sha256"];

/// A daemon whose plain tunnel `guest` leads to one socket, and whose tunnel `esp` to another.
struct End {
    daemon: Daemon,
    address: Ipv4Addr,
    guest: UdpSocket,
    /// At the peer's address, where the peer has another port.
    wire: UdpSocket,
}

struct Link {
    cipher: &'static str,
    ends: [End; 2],
}

fn bind(address: Ipv4Addr, port: u16) -> UdpSocket {
    let socket = UdpSocket::bind((address, port)).unwrap();
    socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut bytes = [0; 2000];
    let len = socket.recv(&mut bytes).unwrap();
    bytes[..len].into()
}

/// A broadcast in VXLAN, of a length that depends on `number`.
fn datagram(vni: u8, number: usize) -> Vec<u8> {
    let headers = [&[8, 0, 0, 0, 0, 0, vni, 0][..], &[0xff; 6], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5]];
    [headers.concat(), format!("secret {number}").into(), vec![0; number * 37 % 1300]].concat()
}

fn sequence(packet: &[u8]) -> u32 {
    u32::from_be_bytes(*packet[4..].first_chunk().unwrap())
}

impl End {
    /// What it puts on the wire for a frame.
    fn seal(&self, number: usize) -> Vec<u8> {
        self.guest.send_to(&datagram(1, number), (self.address, VXLAN_PORT)).unwrap();
        receive(&self.wire)
    }

    fn inject(&self, packet: &[u8]) {
        self.wire.send_to(packet, (self.address, self.wire.local_addr().unwrap().port())).unwrap();
    }

    /// Checks that the packet's frame is the next to come out.
    #[track_caller]
    fn assert_opens(&self, packet: &[u8], number: usize) {
        self.inject(packet);
        assert_eq!(receive(&self.guest), datagram(1, number));
    }
}

impl Link {
    fn new(cipher: &'static str) -> Self {
        static LINKS: AtomicU8 = AtomicU8::new(0);
        let ([.., high, low], first) =
            (std::process::id().to_be_bytes(), LINKS.fetch_add(4, Relaxed));
        let address = |nth: u8| Ipv4Addr::new(127, high | 0x80, low, 1 + first + nth);
        let ends = [0, 1].map(|nth| End {
            daemon: stopped(),
            address: address(nth),
            guest: bind(address(2 + nth), VXLAN_PORT),
            wire: bind(address(1 - nth), 14500 + u16::from(nth)),
        });
        let mut link = Self { cipher, ends };
        (0..2).for_each(|nth| link.write_keys(nth, &[1]));
        for End { daemon, address, guest, wire } in &mut link.ends {
            let (guest, wire) = (guest.local_addr().unwrap().ip(), wire.local_addr().unwrap());
            let both = format!(
                "kind = 'vxlan', switch = 's', local = '{address}', udp_port = {VXLAN_PORT}"
            );
            let esp = format!("key_file = 'keys', cipher = '{cipher}', esp_port = {}", wire.port());
            let topology = format!(
                "version = 1\nswitch.s = {{}}
                 port.guest = {{ {both}, vni = 1, peers = '{guest}' }}
                 port.esp = {{ {both}, vni = 2, peers = '{}', {esp} }}",
                wire.ip()
            );
            daemon.run(&topology).unwrap();
        }
        link
    }

    /// Gives an end these generations of keys. The first end sends with SPI 1000 times each.
    fn write_keys(&self, end: usize, generations: &[usize]) {
        let lengths: &[usize] = [&[20][..], &[16, 20], &[32, 32]]
            [CIPHERS.iter().position(|&c| c == self.cipher).unwrap()];
        let line = |generation: usize, from: usize| {
            let keys = lengths
                .iter()
                .map(|&len| format!(" 0x{}", format!("{generation}{from}").repeat(len)));
            let [sender, receiver] = [from, 1 - from].map(|nth| self.ends[nth].address);
            format!(
                "{sender} {receiver} {}{} # a comment\r\n",
                1000 * generation + from,
                keys.collect::<String>()
            )
        };
        let lines =
            generations.iter().flat_map(|&generation| [0, 1].map(|from| line(generation, from)));
        self.ends[end].daemon.write("keys", lines.collect::<String>());
    }
}

#[test]
fn replayed_altered_and_unprotected_packets_are_dropped_and_counted() {
    for cipher in CIPHERS {
        let [a, b] = &Link::new(cipher).ends;
        let packets: Vec<_> = (0..40).map(|number| a.seal(number)).collect();
        assert!(!packets.concat().windows(6).any(|bytes| bytes == b"secret"), "{cipher}");
        // Out of order, and at every length of padding.
        (1..40).rev().for_each(|number| b.assert_opens(&packets[number], number));
        packets[1..].iter().for_each(|packet| b.inject(packet));
        await_drops(&b.daemon, "esp", "replayed", 39);

        // Any byte but the SPI's. A number that is far ahead must not move the window.
        let fresh = &packets[0];
        for at in 4..fresh.len() {
            let mut altered = fresh.clone();
            altered[at] ^= 0x40;
            b.inject(&altered);
        }
        await_drops(&b.daemon, "esp", "forged", fresh.len() as u64 - 4);
        assert_says(&b.daemon.ok("status"), &["SPI 0x3e8 keep being refused"]);
        b.inject(&[&[9], &fresh[1..]].concat());
        await_drops(&b.daemon, "esp", "unknown_spi", 1);
        (1..24)
            .map(|len| &fresh[..len])
            .chain([&fresh[..fresh.len() - 1]])
            .for_each(|cut| b.inject(cut));
        await_drops(&b.daemon, "esp", "bad_header", 24);
        b.wire.send_to(&datagram(2, 7), (b.address, VXLAN_PORT)).unwrap();
        await_drops(&b.daemon, "esp", "unprotected", 1);
        b.guest.send_to(fresh, (b.address, b.wire.local_addr().unwrap().port())).unwrap();
        await_drops(&b.daemon, "esp", "unknown_peer", 1);

        // Nothing else has come out meanwhile, and of twins only one does.
        b.inject(fresh);
        b.assert_opens(fresh, 0);
        b.assert_opens(&a.seal(40), 40);
        await_drops(&b.daemon, "esp", "replayed", 40);
        a.assert_opens(&b.seal(41), 41);
    }
}

#[test]
fn a_plain_tunnel_drops_what_is_not_its_own_or_over_its_rate() {
    let [a, _] = &Link::new(CIPHERS[0]).ends;
    let to = (a.address, VXLAN_PORT);
    for (socket, bytes, reason) in [
        (&a.wire, datagram(1, 0), "unknown_peer"),
        (&a.guest, datagram(3, 0), "unknown_vni"),
        (&a.guest, datagram(1, 0)[1..].into(), "bad_header"),
        (&a.guest, datagram(1, 0)[..15].into(), "runt"),
    ] {
        socket.send_to(&bytes, to).unwrap();
        await_drops(&a.daemon, "guest", reason, 1);
    }

    a.daemon.ok("set port guest --max-macs 5");
    for number in 0..20 {
        let mut bytes = datagram(1, 0);
        bytes[19] = number;
        a.guest.send_to(&bytes, to).unwrap();
        receive(&a.wire);
    }
    assert_eq!(a.daemon.status()["port"]["guest"]["peers"][0]["macs"], 5);

    a.daemon.ok("set port guest --limit bps=1");
    a.seal(30);
    a.guest.send_to(&datagram(1, 0), to).unwrap();
    await_drops(&a.daemon, "guest", "rate_limit", 1);
}

#[test]
fn no_number_is_used_twice_nor_packet_taken_twice_across_kills_an_upgrade_and_a_lost_state() {
    let [a, b] = &mut Link::new(CIPHERS[0]).ends;
    let (mut packets, mut ivs) = (Vec::<Vec<u8>>::new(), HashSet::new());
    for round in 0..6 {
        for number in 0..5 {
            let packet = a.seal(number);
            assert!(
                packets.last().is_none_or(|last| sequence(last) < sequence(&packet)),
                "{round}"
            );
            assert!(ivs.insert(packet[8..16].to_vec()));
            b.assert_opens(&packet, number);
            packets.push(packet);
        }
        // Under other names, a later release would not find them.
        for folder in ["state/esp", "esp-used"] {
            let mut records = fs::read_dir(a.daemon.path(folder)).unwrap();
            assert!(records.any(|file| file.unwrap().path().extension().unwrap() == "sent"));
        }
        match round {
            0 | 1 => a.daemon.kill().unwrap(),
            2 => assert!(a.daemon.terminate().unwrap().success()),
            3 => {
                a.daemon.kill().map(|()| fs::remove_dir_all(a.daemon.state_dir()).unwrap()).unwrap()
            }
            4 => _ = a.daemon.ok("upgrade --drain-timeout 60s"),
            _ => return,
        }
        if round < 4 {
            a.daemon.restart().unwrap();
        }
        b.daemon.kill().unwrap();
        b.daemon.restart().unwrap();
        packets.iter().for_each(|packet| b.inject(packet));
        await_drops(&b.daemon, "esp", "replayed", packets.len() as u64);
    }
}

#[test]
fn upgrades_that_fail_or_succeed_keep_the_numbers_and_the_window_with_no_key_file_or_record() {
    let [a, b] = &Link::new(CIPHERS[0]).ends;
    let [late, early] = [0, 1].map(|number| a.seal(number));
    b.assert_opens(&early, 1);
    for end in [a, b] {
        fs::remove_file(end.daemon.path("keys")).unwrap();
        fs::remove_dir_all(end.daemon.path("state/esp")).unwrap();
    }
    b.daemon.ok("upgrade --drain-timeout 60s");
    b.inject(&early);
    b.assert_opens(&late, 0);
    await_drops(&b.daemon, "esp", "replayed", 1);

    let mut last = sequence(&early);
    let traffic = || {
        let packet = a.seal(2);
        last += 1;
        assert_eq!(sequence(&packet), last);
        b.inject(&packet);
        b.assert_opens(&packet, 2);
        a.assert_opens(&b.seal(3), 3);
    };
    under_traffic(traffic, || {
        for end in [a, b] {
            fail_upgrades(&end.daemon);
            end.daemon.ok("upgrade --drain-timeout 60s");
        }
    });
}

#[test]
fn keys_are_replaced_under_traffic_with_no_frame_lost() {
    let (link, is_done) = (Link::new(CIPHERS[1]), AtomicBool::new(false));
    let [a, b] = &link.ends;
    let old = a.seal(0);
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut spis = Vec::new();
            for number in 1.. {
                let (is_last, packet) = (is_done.load(Relaxed), a.seal(number));
                b.assert_opens(&packet, number);
                a.assert_opens(&b.seal(number), number);
                spis.push(u32::from_be_bytes(*packet.first_chunk().unwrap()));
                if is_last {
                    break;
                }
            }
            spis
        });
        let replace = || {
            for generations in [&[1, 2][..], &[2, 1], &[2]] {
                link.write_keys(0, generations);
                a.daemon.ok("set port esp");
                link.write_keys(1, generations);
                b.daemon.ok("apply topology.toml");
            }
            // A file that is refused leaves the keys as they were.
            a.daemon.write("keys", "rubbish");
            assert_says(&a.daemon.refused("set port esp"), &["port.esp.key_file", "line 1"]);
        };
        let replaced = scope.spawn(replace).join();
        is_done.store(true, Relaxed);
        let spis = traffic.join().unwrap();
        assert!(replaced.is_ok() && spis.is_sorted() && spis.last() == Some(&2000));
    });
    for end in [a, b] {
        assert!(drops(&end.daemon, "esp").as_object().unwrap().values().all(|count| count == 0));
    }
    b.inject(&old);
    await_drops(&b.daemon, "esp", "unknown_spi", 1);
}

#[test]
fn a_key_is_refused_to_a_second_port_and_to_the_other_direction() {
    let [a, b] = &Link::new(CIPHERS[0]).ends;
    let (local, peer) = (a.address, b.address);
    let create = format!(
        "create vxlan twin --switch s --vni 3 --local {local} --peers {peer} --key-file keys \
         --udp-port {VXLAN_PORT} --esp-port 14502"
    );
    assert_says(&a.daemon.refused(&create), &["port.twin.key_file", "in use by another port"]);
    let keys = fs::read_to_string(a.daemon.path("keys")).unwrap();
    let (ours, theirs) = ("10".repeat(20), "11".repeat(20));
    a.daemon
        .write("keys", keys.replace(&ours, "x").replace(&theirs, &ours).replace("0xx", &theirs));
    assert_says(&a.daemon.refused("set port esp"), &[&format!("{peer} has sent with it")]);
    b.assert_opens(&a.seal(0), 0);
}
