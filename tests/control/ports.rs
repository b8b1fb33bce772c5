//! Switches and ports, with namespaces on them in place of guests.

use std::fs;
use std::os::unix::process::CommandExt;

use rig::net::Namespace;
use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::{Operator, assert_says, start, stopped};

/// A daemon in a namespace of its own, after `script` has run there.
pub(crate) fn start_inside(script: &str, topology: &str) -> Option<(Daemon, Namespace)> {
    let tools = ["ip", "ethtool", "tcpdump", "busybox"]
        .into_iter()
        .try_for_each(|name| rig::program(name).map(drop));
    let home = rig::require(tools.and_then(|()| Namespace::new()))?;
    home.run(script).unwrap();
    let mut daemon = stopped();
    daemon.configure(home.entrance());
    daemon.run(&format!("version = 1\n{topology}")).unwrap();
    Some((daemon, home))
}

/// Moves `interface` to a new namespace, with the address 10.0.0.`number` and no IPv6 chatter.
pub(crate) fn station(home: &Namespace, interface: &str, number: u8) -> Namespace {
    let station = home.neighbour().unwrap();
    home.run(&format!("ip link set dev {interface} netns {}", station.id())).unwrap();
    let script = format!(
        "ip link set dev {interface} address 02:00:00:00:00:0{number} addrgenmode none
         ip address add 10.0.0.{number}/24 dev {interface}
         ip link set dev {interface} up"
    );
    station.run(&script).unwrap();
    station
}

/// A ping whose answer is not waited for long, so that it may seem to fail.
fn ping(from: &Namespace, number: u8) -> bool {
    from.run(&format!("ip neighbour flush all; timeout 0.2 busybox ping -c 1 10.0.0.{number}"))
        .is_ok()
}

pub(crate) fn await_ping(from: &Namespace, number: u8) {
    wait_until("a ping to be answered", WAIT_TIMEOUT, || Ok(ping(from, number).then_some(())))
        .unwrap();
}

pub(crate) fn await_drop(daemon: &Daemon, port: &str, reason: &str) {
    let count = || {
        serde_json::from_str::<Value>(&daemon.ok("stats --json")).unwrap()["port"][port]["drops"]
            [reason]
            .as_u64()
    };
    wait_until(&format!("a {reason} drop at {port}"), WAIT_TIMEOUT, || {
        Ok(count().filter(|&n| n > 0))
    })
    .unwrap();
}

fn await_why_down(daemon: &Daemon, port: &str, words: Option<&str>) {
    let holds = || match (daemon.status()["port"][port]["why_down"].as_str(), words) {
        (Some(why), Some(words)) => why.contains(words),
        (why, words) => why == words,
    };
    wait_until(&format!("{port} to be down by {words:?}"), WAIT_TIMEOUT, || {
        Ok(holds().then_some(()))
    })
    .unwrap();
}

/// What tcpdump makes of the first `count` frames at `port`, while `traffic` runs again and again.
fn capture(daemon: &Daemon, port: &str, count: &str, traffic: impl Fn()) -> String {
    let mut capture =
        Process::spawn(daemon.command(["switch", "capture", port, "-c", count, "-w", "pcap"]))
            .unwrap();
    let status = wait_until("the capture to end", WAIT_TIMEOUT, || {
        traffic();
        capture.exit_status()
    });
    assert!(status.unwrap().success());
    let mut tcpdump = std::process::Command::new("sh");
    tcpdump
        .args(["-c", "exec \"$0\" -enr - <pcap"])
        .arg(rig::program("tcpdump").unwrap())
        .current_dir(daemon.dir());
    let text = Process::stdout_of(tcpdump, WAIT_TIMEOUT).unwrap();
    assert_eq!(text.lines().count().to_string(), count, "{text}");
    text
}

#[test]
fn vlans_locks_isolation_and_links_change_while_the_ports_run() {
    let tap = |name| format!("port.{name} = {{ kind = 'tap', switch = 'br0', vlan = 10 }}\n");
    let topology = format!("switch.br0 = {{}}\n{}{}", tap("a"), tap("b"));
    let Some((daemon, home)) = start_inside("true", &topology) else { return };
    let (a, _b) = (station(&home, "a", 1), station(&home, "b", 2));
    await_ping(&a, 2);
    let fdb = daemon.ok("switch fdb br0");
    assert!(
        fdb.lines().any(|line| line.split_whitespace().take(4).eq([
            "br0",
            "b",
            "10",
            "02:00:00:00:00:02"
        ])),
        "{fdb}"
    );

    for (change, undo, reason) in [
        ("b --vlan 20", "b --vlan 10", "no_receiver"),
        ("a --link down", "a --link up", "down"),
        (
            "a --locked --macs 02:00:00:00:00:09",
            "a --macs 02:00:00:00:00:09,02:00:00:00:00:01",
            "spoofed",
        ),
        ("a --unset vlan --trunk 10,30-39", "a --vlan 10", "vlan"),
    ] {
        assert_says(&daemon.ok(&format!("set port {change}")), &["update port."]);
        assert!(!ping(&a, 2), "{change}");
        await_drop(&daemon, "a", reason);
        daemon.ok(&format!("set port {undo}"));
        await_ping(&a, 2);
    }
    daemon.ok("set port a --isolated --limit pps=1000,broadcast_pps=100");
    await_ping(&a, 2);
    daemon.ok("set port b --isolated");
    assert!(!ping(&a, 2));
    daemon.ok("set port b --isolated false --link down");
    assert_says(
        &daemon.ok("status"),
        &[
            "10, trunk 10,30-39",
            "up, locked, isolated, limited",
            "port b is down: its link is set down",
        ],
    );
    assert_says(&daemon.ok("stats"), &["spoofed="]);
    assert_eq!(daemon.ok("switch fdb --flush").matches("static").count(), 2);

    daemon.ok("set port b --link up");
    daemon.ok("create tap watcher --switch br0 --mirror b");
    let seen = capture(&daemon, "watcher", "8", || _ = ping(&a, 2));
    assert_says(&seen, &["vlan 10", "echo request", "echo reply"]);
    assert_says(&daemon.refused("delete port b"), &["port.watcher.mirror", "no port \"b\""]);
}

/// Two switches in one daemon, with a trunk between them that crosses a veth.
#[test]
fn tags_cross_a_netdev_intact_and_it_comes_back_after_its_interface_was_deleted() {
    const VETH: &str = "ip link add left up type veth peer right; ip link set right up
                        for end in left right; do ethtool -K $end rxvlan off txvlan off; done";
    let topology = "switch = { one = {}, two = {} }
                    port.a = { kind = 'tap', switch = 'one', vlan = 7 }
                    port.left = { kind = 'netdev', switch = 'one', trunk = [7], interface = 'left' }
                    port.right = { kind = 'netdev', switch = 'two', trunk = [7], interface = 'right', driver = 'af_packet' }
                    port.b = { kind = 'tap', switch = 'two', vlan = 7 }";
    let Some((daemon, home)) = start_inside(VETH, topology) else { return };
    let (a, _b) = (station(&home, "a", 1), station(&home, "b", 2));
    await_ping(&a, 2);
    assert_says(&capture(&daemon, "right", "12", || _ = ping(&a, 2)), &["vlan 7", "echo reply"]);
    if rustix::process::geteuid().is_root() {
        assert_eq!(daemon.status()["port"]["left"]["driver"], "af_xdp");
    }

    home.run("ip link set right down").unwrap();
    await_why_down(&daemon, "right", Some("is set down"));
    await_why_down(&daemon, "left", Some("has no carrier"));
    assert!(!ping(&a, 2));
    home.run("ip link set right up").unwrap();
    await_ping(&a, 2);

    home.run("ip link delete left").unwrap();
    await_why_down(&daemon, "left", Some("there is no interface"));
    home.run(VETH).unwrap();
    await_ping(&a, 2);
    await_why_down(&daemon, "left", None);

    daemon.ok("delete port left");
    assert_says(&home.run("ip -d link show left").unwrap(), &["promiscuity 0", "1500 qdisc"]);
}

#[test]
fn a_missing_privilege_is_named() {
    let Some((daemon, home)) = start_inside("ip link add left type veth peer right", "") else {
        return;
    };
    // Root in a user namespace of its own has no rights over the network.
    let mut powerless = stopped();
    powerless.configure(home.entrance());
    powerless.configure(|command| {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUSER)?)
            })
        };
    });
    powerless.run("version = 1\nswitch.br0 = {}").unwrap();
    assert_says(
        &powerless.refused("create tap t --switch br0"),
        &["port.t.interface", "CAP_NET_ADMIN"],
    );
    assert_says(
        &powerless.refused("create netdev n --switch br0 --interface left"),
        &["CAP_NET_RAW"],
    );

    daemon.ok("create switch br0");
    for (line, words) in [
        ("tap left", "is no TAP device"),
        ("tap a-name-that-is-too-long", "1 to 15 bytes"),
        ("netdev n --interface lo", "not an Ethernet interface"),
        ("netdev n --interface nothing", "there is no interface"),
    ] {
        assert_says(&daemon.refused(&format!("create {line} --switch br0")), &[words]);
    }
}

#[test]
fn a_nic_says_why_it_is_down_and_mistakes_in_its_keys_are_placed() {
    let nic = "version = 1\n[switch.br0]\n[port.eth0]\nkind = 'vhost-user'\nswitch = 'br0'\nsocket = 's'\n";
    let mut daemon = start(&format!(
        "{nic}trunk = [1, '5-9']\nmacs = '02:00:00:00:00:01'\nlimit = {{ bps = '1M' }}"
    ));
    assert_says(&daemon.ok("status"), &["port eth0 is down: no VMM has connected"]);
    let vmm = std::os::unix::net::UnixStream::connect(daemon.path("s")).unwrap();
    await_why_down(&daemon, "eth0", Some("has not started its queues"));
    assert_says(&daemon.refused("delete port eth0"), &["--force"]);
    assert_says(&daemon.refused("switch capture eth1"), &["did you mean \"eth0\""]);
    drop(vmm);

    let config = daemon.ok("config");
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(daemon.ok("config"), config);

    for (keys, words) in [
        ("vlan = 4095", ["port.eth0.vlan", "from 1 to 4094"]),
        ("trunk = ['9-5']", ["port.eth0.trunk", "a range such as"]),
        ("vlan = 1\ntrunk = [0]", ["port.eth0.trunk", "take the 0 out"]),
        ("locked = true", ["port.eth0.locked", "list the addresses"]),
        ("macs = ['01:00:00:00:00:01']", ["port.eth0.macs", "first byte is even"]),
        ("mtu = 9001", ["port.eth0.mtu", "from 68 to 9000"]),
        ("limit = { iops = 1 }", ["port.eth0.limit", "unknown key"]),
    ] {
        fs::write(daemon.path("bad.toml"), format!("{nic}{keys}")).unwrap();
        assert_says(&daemon.refused("check bad.toml"), &words);
    }
}
