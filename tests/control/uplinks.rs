//! Uplinks and tunnels through upgrades, and through starts at which their interfaces are away.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rig::net::Namespace;
use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::ports::{await_ping, start_inside, station};
use crate::{BINARY, Operator, assert_says, stopped};

const VETH: &str = "ip link set lo up; ip link add left type veth peer right
                    for end in left right; do
                        ethtool -K $end rxvlan off txvlan off
                        ip link set $end addrgenmode none; ip link set $end up
                    done";

/// Has upgrades fail at one step after another, by giving the new daemon too few descriptors.
pub(crate) fn fail_upgrades(daemon: &Daemon) {
    let pid = daemon.status()["pid"].clone();
    // Only root can count the descriptors of a daemon that holds keys.
    let needed = fs::read_dir(format!("/proc/{pid}/fd")).map_or(32, Iterator::count);
    for limit in [needed / 4, needed / 2, needed * 3 / 4, needed - 8] {
        let script = format!("#!/bin/sh\nulimit -n {}\nexec '{BINARY}' \"$@\"\n", limit.max(11));
        daemon.write("starved", script);
        fs::set_permissions(daemon.path("starved"), fs::Permissions::from_mode(0o755)).unwrap();
        daemon.refused(&format!("upgrade --binary {}", daemon.path("starved").display()));
    }
    assert_eq!(daemon.status()["pid"], pid);
}

/// Calls `traffic` again and again while `events` runs, and once more afterwards.
pub(crate) fn under_traffic(mut traffic: impl FnMut(), events: impl FnOnce() + Send) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(events));
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
        while !is_done.load(Relaxed) {
            traffic();
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        traffic();
    });
}

fn another(home: &Namespace, topology: &str) -> Daemon {
    let mut daemon = stopped();
    daemon.configure(home.entrance());
    daemon.run(&format!("version = 1\n{topology}")).unwrap();
    daemon
}

fn tunnel(local: u8, peer: u8) -> String {
    format!(
        "port.overlay = {{ kind = 'vxlan', switch = 's', vni = 7, local = '127.0.0.{local}', \
         peers = '127.0.0.{peer}' }}"
    )
}

/// The ports of the stations' addresses, and how many addresses the tunnel's peer has.
fn learned(daemon: &Daemon) -> ([Option<Value>; 2], u64) {
    let fdb: Vec<Value> = serde_json::from_str(&daemon.ok("switch fdb --json")).unwrap();
    let port = |mac| Some(fdb.iter().find(|entry| entry["mac"] == mac)?["port"].clone());
    let at_peer = daemon.status()["port"]["overlay"]["peers"][0]["macs"].as_u64().unwrap();
    (["02:00:00:00:00:01", "02:00:00:00:00:02"].map(port), at_peer)
}

/// Frames go from a TAP device by AF_XDP, a packet socket and a tunnel to another TAP device. Three
/// daemons share those, so that frames arrive at each kind of port while its daemon is paused.
#[test]
fn upgrades_close_no_socket_lose_no_frame_and_forget_no_address() {
    let near = "switch.s = {}
                port.a = { kind = 'tap', switch = 's' }
                port.left = { kind = 'netdev', switch = 's', interface = 'left' }";
    let Some((near, home)) = start_inside(VETH, near) else { return };
    let right =
        "port.right = { kind = 'netdev', switch = 's', interface = 'right', driver = 'af_packet' }";
    let middle = another(&home, &format!("switch.s = {{}}\n{right}\n{}", tunnel(1, 2)));
    let tap = "port.b = { kind = 'tap', switch = 's' }";
    let far = another(&home, &format!("switch.s = {{}}\n{tap}\n{}", tunnel(2, 1)));
    let (daemons, stations) =
        ([near, middle, far], [station(&home, "a", 1), station(&home, "b", 2)]);
    await_ping(&stations[0], 2);

    let address = |nth: u8| SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, nth + 1), 7000);
    let sockets = [0, 1].map(|nth| stations[usize::from(nth)].udp_socket(address(nth)).unwrap());
    let mut sent = 0_u64;
    let exchange = || {
        let numbers = sent..sent + 16;
        sent = numbers.end;
        for (socket, to) in sockets.iter().zip([1, 0]) {
            numbers
                .clone()
                .for_each(|n| _ = socket.send_to(&n.to_le_bytes(), address(to)).unwrap());
        }
        for (socket, number) in sockets.iter().flat_map(|it| numbers.clone().map(move |n| (it, n)))
        {
            let mut bytes = [0; 8];
            socket.recv(&mut bytes).unwrap();
            assert_eq!(u64::from_le_bytes(bytes), number);
        }
    };
    // The inodes of the sockets, and each interface's XDP program, promiscuity and carrier changes.
    let kernel_objects = || {
        let script = "awk '{ print $NF }' /proc/net/packet | sort
                      awk '$2 ~ /:12B5$/ { print $10 }' /proc/net/udp | sort
                      ip -d link; ip -s -s link | grep -A1 transns | awk '{ print $NF }'";
        home.run(script).unwrap()
    };
    let before = kernel_objects();
    let driver = daemons[0].status()["port"]["left"]["driver"].take();
    assert!(driver == "af_xdp" || !rustix::process::geteuid().is_root(), "{driver}");

    under_traffic(exchange, || {
        for daemon in &daemons {
            daemon.ok("upgrade --drain-timeout 60s");
            fail_upgrades(daemon);
            daemon.ok("upgrade --drain-timeout 60s");
        }
    });
    assert_eq!(kernel_objects(), before);
    assert_eq!(daemons[0].status()["port"]["left"]["driver"], driver);

    // With the stations silent, nothing can be learned again.
    for (station, interface) in stations.iter().zip(["a", "b"]) {
        station.run(&format!("ip link set dev {interface} arp off")).unwrap();
    }
    for (daemon, ports) in daemons[1..].iter().zip([["right", "overlay"], ["overlay", "b"]]) {
        let (_, at_peer) = learned(daemon);
        daemon.ok("upgrade --drain-timeout 60s");
        assert_eq!(learned(daemon), (ports.map(|port| Some(port.into())), at_peer));
        assert!(at_peer > 0);
    }
}

#[test]
fn an_upgrade_goes_ahead_while_an_uplink_is_gone_which_is_opened_when_it_returns() {
    let topology = "switch.s = {}
                    port.a = { kind = 'tap', switch = 's' }
                    port.left = { kind = 'netdev', switch = 's', interface = 'left' }";
    let Some((daemon, home)) = start_inside(VETH, topology) else { return };
    let a = station(&home, "a", 1);
    home.run("ip link delete left").unwrap();
    let why_down = || daemon.status()["port"]["left"]["why_down"].to_string();
    let is_closed = || Ok(why_down().contains("there is no interface").then_some(()));
    wait_until("the port to close", WAIT_TIMEOUT, is_closed).unwrap();
    daemon.ok("upgrade --drain-timeout 60s");
    assert_says(&why_down(), &["there is no interface"]);

    home.run(VETH).unwrap();
    let _right = station(&home, "right", 2);
    await_ping(&a, 2);
}

#[test]
fn whatever_waits_for_an_interface_an_address_or_a_port_starts_when_that_comes() {
    const ADDRESS: &str = "ip address add 192.0.2.1/24 dev lo";
    let topology = "switch.s = {}
        bdev.d = { kind = 'ram', size = '1M' }
        blk.vda = { bdev = 'd', socket = 'vda.sock' }
        bdev.e = { kind = 'ram', size = '1M' }
        export.d = { bdev = 'e', listen = '192.0.2.1:10809', plaintext = true }
        metrics.m = { listen = '192.0.2.1:9100' }
        port.left = { kind = 'netdev', switch = 's', interface = 'left' }
        port.t = { kind = 'tap', switch = 's' }
        port.far = { kind = 'vxlan', switch = 's', vni = 1, local = '192.0.2.1', peers = '192.0.2.2' }
        port.busy = { kind = 'vxlan', switch = 's', vni = 2, local = '127.0.0.1', peers = '127.0.0.2' }";
    let Some((mut daemon, home)) = start_inside(&format!("{VETH}\n{ADDRESS}"), topology) else {
        return;
    };
    daemon.kill().unwrap();
    home.run("ip link delete left; ip address del 192.0.2.1/24 dev lo").unwrap();
    let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 4789);
    let socket =
        wait_until("the port", WAIT_TIMEOUT, || Ok(home.udp_socket(address).ok())).unwrap();
    // The kernel may close a dead process's descriptors some time after its end.
    wait_until("the TAP device to go", WAIT_TIMEOUT, || Ok(home.run("ip link show dev t").err()))
        .unwrap();
    let rival = another(&home, "switch.s = {}\nport.t = { kind = 'tap', switch = 's' }");

    daemon.restart().unwrap();
    let waiting = [
        ("export", "d", "192.0.2.1"),
        ("metrics", "m", "192.0.2.1"),
        ("port", "left", "there is no interface"),
        ("port", "t", "open in another program"),
        ("port", "far", "192.0.2.1"),
        ("port", "busy", "in use"),
    ];
    let has_tried = |status: &Value| {
        status["blk"]["vda"]["state"] == "running"
            && waiting.iter().all(|(section, name, _)| status[section][name]["error"].is_string())
    };
    let status =
        wait_until("each start", WAIT_TIMEOUT, || Ok(Some(daemon.status()).filter(has_tried)));
    let status = status.unwrap();
    for (section, name, words) in waiting {
        assert_says(&status[section][name]["error"].to_string(), &[words]);
    }

    drop((socket, rival));
    home.run(&format!("{VETH}\n{ADDRESS}")).unwrap();
    for (section, name, _) in waiting {
        let runs = || Ok((daemon.status()[section][name]["state"] == "running").then_some(()));
        wait_until(&format!("{section}.{name} to start"), WAIT_TIMEOUT, runs).unwrap();
    }
}

#[test]
fn many_tunnels_share_a_few_threads_and_one_socket_also_when_they_change_side_by_side() {
    let Some((daemon, _home)) = start_inside("ip link set lo up", "switch.s = {}") else { return };
    let create = |vni: usize| {
        daemon.ok(&format!(
            "create vxlan t{vni} --switch s --vni {vni} --local 127.0.0.1 --peers 127.0.0.2"
        ))
    };
    // The socket closes and opens again whenever the last tunnel goes.
    std::thread::scope(|scope| {
        for vni in 0..3 {
            let daemon = &daemon;
            scope.spawn(move || {
                (0..5).for_each(|_| {
                    create(vni);
                    daemon.ok(&format!("delete port t{vni}"));
                })
            });
        }
    });
    let port = |vni| {
        format!(
            "port.t{vni} = {{ kind = 'vxlan', switch = 's', vni = {vni}, local = '127.0.0.1', peers = '127.0.0.2' }}\n"
        )
    };
    daemon.write(
        "many.toml",
        format!("version = 1\nswitch.s = {{}}\n{}", (0..50).map(port).collect::<String>()),
    );
    daemon.ok("apply many.toml");
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let names = threads.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
    assert!(names.filter(|name| name == "tunnel\n").count() <= 16);
}
