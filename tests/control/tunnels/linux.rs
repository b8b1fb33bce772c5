//! Linux's VXLAN, in namespaces on a bridge.

use rig::net::Namespace;
use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};

use super::drops;
use crate::ports::{await_drop, await_ping, start_inside, station};
use crate::{Operator, assert_says};

/// A host at `network` + `number` on the bridge, with 10.0.0.`number` on a VXLAN device.
fn host(home: &Namespace, network: &str, number: u8, vni: u8, options: &str) -> Namespace {
    let (host, prefix) = (home.neighbour().unwrap(), prefix(network));
    let (id, link) = (host.id(), format!("to{number}"));
    home.run(&format!("ip link add {link} master wire up type veth peer eth0 netns {id}")).unwrap();
    let script = format!(
        "ip address add {network}{number}/{prefix} dev eth0; ip link set eth0 up
         ip link add vx type vxlan id {vni} remote {network}1 dstport 4789 dev eth0 {options}
         ip link set vx addrgenmode none
         ip address add 10.0.0.{number}/24 dev vx; ip link set vx up"
    );
    host.run(&script).unwrap();
    host
}

fn prefix(network: &str) -> &str {
    if network.contains(':') { "64 nodad" } else { "24" }
}

/// Has the noise go from `from` to `to`, at `address`, and back.
fn stream(daemon: &Daemon, from: &Namespace, to: &Namespace, address: &str) {
    let mut server = to.command("busybox").unwrap();
    server.args(["nc", "-ll", "-p", "5000", "-e", "sh"]).arg(daemon.path("echo.sh"));
    let _server = Process::spawn(server).unwrap();
    let is_listening = || Ok(to.run("ss -ltn")?.contains(":5000").then_some(()));
    wait_until("the server", WAIT_TIMEOUT, is_listening).unwrap();
    let noise = daemon.path("noise").display().to_string();
    from.run(&format!("busybox nc {address} 5000 <'{noise}' | cmp - '{noise}'")).unwrap();
    for end in [from, to] {
        let bad_checksums = end.run("awk '/^Tcp: [0-9]/ { print $NF }' /proc/net/snmp").unwrap();
        assert_eq!(bad_checksums, "0\n");
    }
}

fn exchanges_tcp(network: &str, mtu: u64) {
    let wire = format!(
        "ip link add wire up type bridge; ip link set lo up
         ip address add {network}1/{} dev wire",
        prefix(network)
    );
    let topology = format!(
        "switch.br0 = {{}}
         port.a = {{ kind = 'tap', switch = 'br0', vlan = 7, mtu = {mtu} }}
         port.b = {{ kind = 'tap', switch = 'br0', vlan = 8 }}
         port.one = {{ kind = 'vxlan', switch = 'br0', vlan = 7, vni = 1, peers = ['{network}2', '{network}3'] }}
         port.two = {{ kind = 'vxlan', switch = 'br0', vlan = 8, vni = 2, peers = '{network}4' }}"
    );
    let Some((daemon, home)) = start_inside(&wire, &topology) else { return };
    if rig::require(home.run("ip link add probe type vxlan id 9 dstport 9")).is_none() {
        return;
    }
    daemon.write("echo.sh", include_str!("../../guest/scripts/echo.sh"));
    daemon.write(
        "noise",
        std::iter::repeat_with(|| fastrand::u8(..)).take(4 << 20).collect::<Vec<_>>(),
    );
    let (a, b) = (station(&home, "a", 1), station(&home, "b", 9));
    // One leaves its offloads to a veth, and one sends what a real wire would carry.
    let second = host(&home, network, 2, 1, "");
    let third = host(&home, network, 3, 1, "noudpcsum udp6zerocsumtx");
    third.run("ethtool -K eth0 tx off; ethtool -K vx tx off").unwrap();
    let fourth = host(&home, network, 4, 2, "");

    await_ping(&a, 2);
    await_ping(&a, 3);
    let peers = || daemon.status()["port"]["one"]["peers"].take();
    let flooded = || peers()[1]["frames_out"].as_u64().unwrap();
    let before = flooded();
    stream(&daemon, &a, &second, "10.0.0.2");
    assert!(flooded() - before < 100, "frames to a known address went to every peer");
    stream(&daemon, &a, &third, "10.0.0.3");
    assert_eq!([&peers()[0]["macs"], &peers()[1]["macs"], &peers()[0]["mtu"]], [1, 1, mtu]);
    // Neither veth nor TAP cuts a frame up, so the switch must for whoever takes no TSO.
    a.run("ip address add fd01::1/64 dev a nodad").unwrap();
    second.run("ip address add fd01::2/64 dev vx nodad").unwrap();
    stream(&daemon, &second, &a, "fd01::1");
    for reason in ["too_big", "bad_offload", "bad_header", "unknown_vni", "unknown_peer"] {
        assert_eq!(
            [&drops(&daemon, "one")[reason], &drops(&daemon, "a")[reason]],
            [0, 0],
            "{reason}"
        );
    }

    // The second tunnel shares the socket, and keeps it when the first has gone.
    daemon.ok("delete port one");
    await_ping(&b, 4);
    let ping = |size| b.run(&format!("busybox ping -c 1 -W 1 -s {size} 10.0.0.4")).ok();
    wait_until("the largest frame", WAIT_TIMEOUT, || Ok(ping(mtu - 28))).unwrap();
    assert_eq!(ping(mtu - 27), None);
    await_drop(&daemon, "two", "too_big");
    let advice = format!("to {network}4, whose MTU is 1500; give guests an MTU of {mtu}");
    assert_says(&daemon.ok("status"), &["VNI 2, not encrypted", &advice]);
    wait_until("the log", WAIT_TIMEOUT, || Ok(daemon.log().contains(&advice).then_some(())))
        .unwrap();
    home.run("for link in to2 to3 to4 wire; do ip link set $link mtu 1600; done").unwrap();
    fourth.run("ip link set eth0 mtu 1600; ip link set vx mtu 1500").unwrap();
    wait_until("the larger MTU", WAIT_TIMEOUT, || Ok(ping(1472))).unwrap();

    assert_says(&daemon.refused(&format!("set port two --peers {network}1")), &["own address"]);
    home.run("ip link delete wire").unwrap();
    assert_says(&daemon.ok("status"), &["port two is down: it has no route", "cannot send to"]);
}

#[test]
fn a_tunnel_exchanges_tcp_with_linux_over_ipv4() {
    exchanges_tcp("192.0.2.", 1450);
}

#[test]
fn a_tunnel_exchanges_tcp_with_linux_over_ipv6() {
    exchanges_tcp("2001:db8::", 1430);
}
