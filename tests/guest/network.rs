//! Linux's virtio-net driver and TCP stack, through the switch to each other and to the host.

use rig::guest::Qemu;
use rig::net::Namespace;
use rig::{Daemon, Process};
use serde_json::Value;

use crate::{BINARY, Ring, guest};

/// The NICs, whose addresses end in 1 to 6.
const NICS: [&str; 6] = [
    "vlan = 10, queues = 2",
    "vlan = 10, mode = 'client'",
    "vlan = 10, offloads = false",
    "vlan = 10, offloads = false, locked = true",
    "vlan = 20, mtu = 9000",
    "vlan = 20, mtu = 9000, trunk = [10]",
];

/// The host's interfaces. Each leads to a namespace, whose address ends in 101 and so on.
const INTERFACES: [(&str, &str, &str); 3] = [
    ("tap", "tap", "kind = 'tap', queues = 2"),
    ("packet", "packet-peer", "kind = 'netdev', interface = 'packet'"),
    ("xdp", "xdp-peer", "kind = 'netdev', interface = 'xdp'"),
];

fn topology() -> String {
    let nics = (1..).zip(NICS).map(|(n, keys)| {
        let own = format!("kind = 'vhost-user', socket = 'nic{n}', macs = ['02:00:00:00:00:0{n}']");
        format!("port.nic{n} = {{ switch = 'br0', {own}, {keys} }}\n")
    });
    let interfaces = INTERFACES
        .map(|(name, _, keys)| format!("port.{name} = {{ switch = 'br0', vlan = 10, {keys} }}\n"));
    nics.chain(interfaces).fold("version = 1\nswitch.br0 = {}\n".into(), |all, line| all + &line)
}

/// Moves `interface` to a new namespace, which echoes TCP at the address that ends in `number`.
fn serve_echo(
    daemon: &Daemon,
    home: &Namespace,
    interface: &str,
    number: u8,
) -> (Namespace, Process) {
    let namespace = home.neighbour().unwrap();
    home.run(&format!("ip link set dev {interface} netns {}", namespace.id())).unwrap();
    namespace
        .run(&format!(
            "ip address add 10.0.0.{number}/24 dev {interface}; ip link set dev {interface} up"
        ))
        .unwrap();
    let mut server = namespace.command("busybox").unwrap();
    server.args(["nc", "-ll", "-p", "5000", "-e", "sh"]).arg(daemon.path("echo.sh"));
    (namespace, Process::spawn(server).unwrap())
}

fn linux_moves_tcp_between_nics_vlans_and_namespaces(qemu: &Qemu, ring: Ring) {
    let Some(mut guest) = guest(qemu, ring, &["ip"]) else { return };
    let Some(home) = rig::require(rig::program("ethtool").and_then(|_| Namespace::new())) else {
        return;
    };
    home.run(
        "for name in packet xdp; do ip link add name $name up type veth peer name $name-peer; done
         ethtool -K xdp rxvlan off",
    )
    .unwrap();
    let mut daemon = Daemon::new(BINARY).unwrap();
    daemon.configure(home.entrance());
    daemon.run(&topology()).unwrap();
    std::fs::write(daemon.path("echo.sh"), include_str!("scripts/echo.sh")).unwrap();
    let servers =
        (101..).zip(INTERFACES).map(|(n, (_, far_end, _))| serve_echo(&daemon, &home, far_end, n));
    let _servers: Vec<_> = servers.collect();

    let version = format!("{}.{}", qemu.version().0, qemu.version().1);
    for nic in (1..=NICS.len()).map(|n| format!("nic{n}")) {
        let line =
            daemon.cli(["vmm-args", &nic, "--no-memory", "--qemu-version", &version]).unwrap();
        guest.arguments(format!("{},romfile=,{}", line.trim_end(), ring.option()).split(' '));
    }
    // More regions than one table holds. QEMU 7 tells a NIC of each once for every queue pair.
    guest.arguments(["-m", "slots=10,maxmem=2G"]);
    for nth in 0..10 {
        let memory = format!("memory-backend-memfd,id=dimm{nth},size=2M,share=on");
        guest.arguments(["-object", &memory, "-device", &format!("pc-dimm,memdev=dimm{nth}")]);
    }
    guest.modules(&["virtio_net", "8021q"]).file("echo.sh", include_str!("scripts/echo.sh"));
    let mut guest = guest.start(include_str!("scripts/network.sh")).unwrap();
    guest.wait_for("ready for a restart").unwrap();

    let json =
        |command| serde_json::from_str::<Value>(&daemon.cli([command, "--json"]).unwrap()).unwrap();
    let (status, stats) = (json("status"), json("stats"));
    let ports = status["port"].as_object().unwrap();
    assert!(ports.values().all(|port| port["up"] == true), "{status:#}");
    assert_eq!(ports["nic1"]["queues"].as_array().unwrap().len(), 4);
    assert!(ports.values().all(|port| port["last_error"].is_null()), "{status:#}");
    assert_eq!(ports["packet"]["driver"], "af_packet");
    // Only root may load an XDP program, and anyone else is told so.
    let why_not = ports["xdp"]["why_not_af_xdp"].as_str().unwrap_or_default();
    assert!(ports["xdp"]["driver"] == "af_xdp" || why_not.contains("needs CAP_"), "{why_not}");
    // TSO frames went whole to a port that takes them, and in segments to one that does not.
    let count = |port: &str, key: &str| stats["port"][port][key].as_u64().unwrap();
    let mean = |port| count(port, "bytes_out") / count(port, "frames_out");
    assert!(mean("nic2") > 1514 && mean("nic3") < 1514, "{stats:#}");
    for reason in ["bad_offload", "too_big", "small_buffer", "broken", "spoofed"] {
        assert!(ports.keys().all(|port| stats["port"][port]["drops"][reason] == 0), "{stats:#}");
    }

    daemon.kill().unwrap();
    daemon.restart().unwrap();
    guest.send("go on").unwrap();
    guest.finish().unwrap();
}

matrix!(linux_moves_tcp_between_nics_vlans_and_namespaces(system: Split, backports: Packed));
