//! Linux's VXLAN under its `ip xfrm`, against our protected tunnels.

use std::fmt::Write;

use rig::guest::Qemu;
use rig::net::Namespace;
use rig::{Daemon, Process};
use serde_json::Value;

use crate::{BINARY, Ring, guest};

/// The cipher, the bytes of its AES key, what ESP goes over, whether sequence numbers are extended,
/// and the underlay. The guest's address in that ends in 101 and so on, and ours in 1.
const CASES: [(&str, usize, &str, bool, &str); 8] = [
    ("aes-gcm", 16, "udp", true, "192.0.2."),
    ("aes-gcm", 32, "ip", false, "192.0.2."),
    ("aes-gcm", 24, "udp", true, "2001:db8::"),
    ("aes-cbc-hmac-sha1", 16, "udp", false, "192.0.2."),
    ("aes-cbc-hmac-sha1", 32, "ip", true, "192.0.2."),
    ("aes-cbc-hmac-sha256", 32, "udp", true, "192.0.2."),
    ("aes-cbc-hmac-sha256", 16, "ip", false, "192.0.2."),
    ("aes-cbc-hmac-sha256", 16, "ip", true, "2001:db8::"),
];

/// A key as our file has it, and as `ip xfrm` takes it.
fn key(cipher: &str, aes_len: usize) -> (String, String) {
    let hex =
        |len| (0..len).fold("0x".to_owned(), |all, _| format!("{all}{:02x}", fastrand::u8(..)));
    let (hash, len, bits) = match cipher {
        "aes-cbc-hmac-sha1" => ("sha1", 20, 96),
        "aes-cbc-hmac-sha256" => ("sha256", 32, 128),
        _ => {
            let key = hex(aes_len + 4);
            return (key.clone(), format!("aead rfc4106(gcm(aes)) {key} 128"));
        }
    };
    let (aes, mac) = (hex(aes_len), hex(len));
    (format!("{aes} {mac}"), format!("enc cbc(aes) {aes} auth-trunc hmac({hash}) {mac} {bits}"))
}

/// The topology, and the guest's commands for `ip`. Writes the key files.
fn both_sides(daemon: &Daemon) -> (String, String) {
    let mut topology = "version = 1\nswitch = { underlay = {}, overlay = {} }
        port.nic = { kind = 'vhost-user', switch = 'underlay', socket = 'nic' }
        port.outer = { kind = 'tap', switch = 'underlay' }
        port.inner = { kind = 'tap', switch = 'overlay' }\n"
        .to_owned();
    let mut ip = String::new();
    for (n, (cipher, aes_len, over, esn, network)) in (1..).zip(CASES) {
        let (ours, theirs, mut keys) =
            (format!("{network}1"), format!("{network}10{n}"), String::new());
        let prefix = if network.contains(':') { "64 nodad" } else { "24" };
        writeln!(ip, "address add {theirs}/{prefix} dev eth0").unwrap();
        for (from, to, direction) in [(&ours, &theirs, "in"), (&theirs, &ours, "out")] {
            let ((line, algorithms), spi) = (key(cipher, aes_len), 1000 + n);
            writeln!(keys, "{from} {to} {spi} {line}").unwrap();
            let ends = format!("src {from} dst {to}");
            let any = if network.contains(':') { "::" } else { "0.0.0.0" };
            let encap = if over == "udp" {
                format!("encap espinudp 4500 4500 {any}")
            } else {
                String::new()
            };
            let replay = match (esn, direction) {
                (false, _) => "replay-window 32",
                (true, "in") => "flag esn replay-window 128",
                // The low half wraps in the middle of the stream.
                (true, _) => "flag esn replay-window 128 replay-oseq 0xffffffc0",
            };
            writeln!(
                ip,
                "xfrm state add {ends} proto esp spi {spi} mode transport {algorithms} {replay} {encap}
                 xfrm policy add {ends} proto 17 dport 4789 dir {direction} tmpl proto esp mode transport"
            )
            .unwrap();
        }
        std::fs::write(daemon.path(format!("keys{n}")), keys).unwrap();
        writeln!(
            ip,
            "link add vx{n} mtu 1300 type vxlan id {n} local {theirs} remote {ours} dstport 4789
             address add 10.0.{n}.2/24 dev vx{n}
             link set vx{n} up"
        )
        .unwrap();
        writeln!(
            topology,
            "port.t{n} = {{ kind = 'vxlan', switch = 'overlay', isolated = true, vni = {n}, \
             local = '{ours}', peers = '{theirs}', key_file = 'keys{n}', cipher = '{cipher}', \
             esn = {esn}, esp_over = '{over}' }}"
        )
        .unwrap();
    }
    (topology, ip)
}

fn linux_exchanges_tcp_over_esp_with_each_cipher(qemu: &Qemu) {
    let Some(mut guest) = guest(qemu, Ring::Split, &["ip", "perl"]) else { return };
    let Some(home) = rig::require(Namespace::new()) else { return };
    home.run(&format!(
        "for name in outer inner; do ip tuntap add $name mode tap; ip link set $name up; done
         ip address add 192.0.2.1/24 dev outer; ip address add 2001:db8::1/64 dev outer nodad
         ip link set inner mtu 1300; ip link set lo up
         for n in $(seq {}); do ip address add 10.0.$n.1/24 dev inner; done",
        CASES.len()
    ))
    .unwrap();
    let mut daemon = Daemon::new(BINARY).unwrap();
    daemon.configure(home.entrance());
    let (topology, commands) = both_sides(&daemon);
    daemon.run(&topology).unwrap();
    std::fs::write(daemon.path("echo.sh"), include_str!("scripts/echo.sh")).unwrap();
    let mut server = home.command("busybox").unwrap();
    server.args(["nc", "-ll", "-p", "5000", "-e", "sh"]).arg(daemon.path("echo.sh"));
    let _server = Process::spawn(server).unwrap();

    let version = format!("{}.{}", qemu.version().0, qemu.version().1);
    let line = daemon.cli(["vmm-args", "nic", "--no-memory", "--qemu-version", &version]).unwrap();
    guest.arguments(format!("{},romfile=", line.trim_end()).split(' '));
    guest.modules(&["virtio_net", "vxlan", "xfrm_user", "esp4", "esp6", "authenc", "authencesn"]);
    guest.modules(&[
        "sha512_generic",
        "drbg",
        "seqiv",
        "echainiv",
        "ctr",
        "ghash-generic",
        "gcm",
        "cbc",
    ]);
    guest.file("commands", commands).env("CASES", &CASES.len().to_string());
    let mut guest = guest.start(include_str!("scripts/esp.sh")).unwrap();
    guest.wait_for("ready for a restart").unwrap();

    let stats: Value = serde_json::from_str(&daemon.cli(["stats", "--json"]).unwrap()).unwrap();
    for port in (1..=CASES.len()).map(|n| &stats["port"][format!("t{n}")]) {
        assert!(
            port["frames_in"].as_u64() > Some(100) && port["frames_out"].as_u64() > Some(100),
            "{port}"
        );
        for reason in ["forged", "replayed", "bad_header", "unknown_spi", "unprotected", "too_big"]
        {
            assert_eq!(port["drops"][reason], 0, "{port}");
        }
    }
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    guest.send("go on").unwrap();
    guest.finish().unwrap();
}

mod linux_exchanges_tcp_over_esp_with_each_cipher {
    matrix!(@case linux_exchanges_tcp_over_esp_with_each_cipher, backports_qemu, backports);
}
