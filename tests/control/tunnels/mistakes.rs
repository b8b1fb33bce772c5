//! What is refused, and how that is explained.

use std::net::UdpSocket;

use crate::{Operator, assert_says, start, stopped};

const PORT: &str = "version = 1\nswitch.s = {}\n[port.t]\nkind = 'vxlan'\nswitch = 's'\nvni = 1\n";

#[test]
fn mistakes_in_the_topology_are_placed() {
    let daemon = stopped();
    let esp = "peers = '10.0.0.2'\nlocal = '10.0.0.1'\nkey_file = 'keys'";
    for (keys, words) in [
        ("peers = []", ["port.t.peers", "1 to 256 peers"]),
        ("peers = 'host.example'", ["port.t.peers", "an IP address"]),
        ("peers = ['10.0.0.2', 'fd00::2']", ["port.t.peers", "all IPv4 or all IPv6"]),
        ("peers = '239.1.1.1'", ["port.t.peers", "each host by itself"]),
        ("peers = ['10.0.0.2', '10.0.0.2']", ["port.t.peers", "listed twice"]),
        ("peers = '10.0.0.2'\ncipher = 'aes-gcm'", ["port.t.cipher", "add key_file"]),
        ("peers = '10.0.0.2'\nkey_file = 'keys'", ["port.t.local", "keys belong to addresses"]),
        (&format!("{esp}\nesp_port = 4789"), ["port.t.esp_port", "the same UDP port"]),
        (esp, ["port.t.key_file", "does not exist"]),
        (
            "peers = '10.0.0.2'\n[port.u]\nkind = 'vxlan'\nswitch = 's'\nvni = 1\npeers = '10.0.0.3'",
            ["port.u.vni", "port.t has this VNI"],
        ),
    ] {
        daemon.write("bad.toml", format!("{PORT}{keys}"));
        assert_says(&daemon.refused("check bad.toml"), &words);
    }

    daemon.write("bad.toml", format!("{PORT}{esp}"));
    let (key, out, back) = ("abcd".repeat(10), "10.0.0.1 10.0.0.2 256", "10.0.0.2 10.0.0.1 256");
    for (text, words) in [
        (format!("{out} {key}"), "no key from 10.0.0.2 to 10.0.0.1"),
        (
            format!("{out} {key}\n\n{back} {}00000000", &key[..32]),
            "line 3: the key is that of line 1",
        ),
        (format!("{out} {key}\n{out} {}", "12".repeat(20)), "line 2: line 1 has the same SPI"),
        (format!("{out} {}", &key[..32]), "20 or 28 or 36 bytes in hex"),
        (format!("{out} +{}", &key[1..]), "bytes in hex"),
        (format!("{out} {key} {key}"), "write FROM TO SPI KEY"),
        (format!("{key} {out}"), "two IP addresses"),
        (format!("10.0.0.1 10.0.0.2 255 {key}"), "an SPI from 256"),
    ] {
        daemon.write("keys", text);
        let complaint = daemon.refused("check bad.toml");
        assert_says(&complaint, &["port.t.key_file", words]);
        assert!(!complaint.contains("abcdabcd"), "{complaint}");
    }
}

#[test]
fn a_port_that_is_taken_is_named() {
    let (daemon, other) =
        (start("version = 1\nswitch.s = {}"), UdpSocket::bind("127.0.0.1:0").unwrap());
    let create = format!(
        "create vxlan t --switch s --vni 1 --local 127.0.0.1 --peers 127.0.0.2 --udp-port {}",
        other.local_addr().unwrap().port()
    );
    assert_says(&daemon.refused(&create), &["port.t.udp_port", "choose another port"]);
}
