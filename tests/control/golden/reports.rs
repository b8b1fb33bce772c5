//! What a daemon reports of every kind that needs no privilege, card or cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rig::net::Namespace;
use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::{Golden, call, mask};
use crate::{Operator, assert_says, start, stopped};

const NBD_SERVER: &str = r#"
bdev.ram = { kind = "ram", size = "1MiB" }
export.ram = { bdev = "ram", socket = "far.sock" }
"#;

const STORAGE: &str = r#"
bdev.array = { kind = "raid", level = "raid1", members = ["m0", "m1"] }
bdev.far = { kind = "nbd", uri = "nbd+unix:///?socket=far.sock" }
bdev.file = { kind = "file", path = "disk.raw", size = "4MiB", direct = false }
bdev.lun = { kind = "null", size = "1MiB" }
bdev.m0 = { kind = "ram", size = "32MiB" }
bdev.m1 = { kind = "ram", size = "32MiB" }
bdev.part = { kind = "split", base = "secret", offset = "1MiB", size = "1MiB" }
bdev.pmem = { kind = "pmem", path = "pmem.raw", size = "4MiB" }
bdev.root = { kind = "lvol", pool = "main", size = "4MiB" }
bdev.secret = { kind = "crypt", base = "file", key_file = "disk.key" }
pool.main = { base = "array", cluster_size = "64KiB" }
limit.shared = { iops = 100000 }
blk.vda = { bdev = "root", socket = "vda.sock", queues = 1 }
blk.vdb = { bdev = "part", socket = "vdb.sock", limit = { iops = 50000, group = "shared" } }
scsi.hba = { socket = "hba.sock", luns = ["lun"] }
export.backup = { bdev = "pmem", socket = "backup.sock" }
metrics.main = { listen = 0 }
"#;

/// The TAP port is set down, since the kernel takes up to a second to report a carrier.
const NETWORK: &str = r#"
switch.br0 = {}
port.tap = { kind = "tap", switch = "br0", interface = "tap0", link = "down", trunk = [7, "10-19"] }
port.uplink = { kind = "netdev", switch = "br0", interface = "eth1", driver = "af_packet" }

[port.nic]
kind = "vhost-user"
switch = "br0"
socket = "nic.sock"
vlan = 7
macs = ["02:00:00:00:00:01"]
limit = { pps = 1000 }

[port.tunnel]
kind = "vxlan"
switch = "br0"
vni = 42
local = "127.0.0.1"
peers = ["127.0.0.2"]
key_file = "tunnel.keys"
"#;

/// Interfaces that send nothing by themselves.
const INTERFACES: &str = "ip link set lo up
    ip link add eth1 type veth peer wire
    ip tuntap add tap0 mode tap
    ip link set tap0 addrgenmode none";

fn write_secret(daemon: &Daemon, name: &str, contents: impl AsRef<[u8]>) {
    daemon.write(name, contents);
    fs::set_permissions(daemon.path(name), Permissions::from_mode(0o600)).unwrap();
}

/// Runs `topology` on one core, since hosts differ in how many they have.
fn run_on_one_core(daemon: &mut Daemon, topology: &str) {
    let cpu = rig::cpu::allowed().unwrap()[0];
    daemon.run(&format!("version = 1\ncores = [{cpu}]\n{topology}")).unwrap();
}

fn await_status(daemon: &Daemon, what: &str, holds: impl Fn(&Value) -> bool) {
    wait_until(what, WAIT_TIMEOUT, || Ok(holds(&daemon.status()).then_some(()))).unwrap();
}

/// Compares what each of `commands` prints, as text and as JSON, and the metrics.
fn compare_reports(golden: &mut Golden, daemon: &Daemon, folder: &str, commands: &[&str]) {
    for command in commands {
        let name = format!("{folder}/{}", command.replace(' ', "-"));
        golden.compare(&format!("{name}.txt"), &mask::text(daemon, &daemon.ok(command)));
        let json = serde_json::from_str(&daemon.ok(&format!("{command} --json"))).unwrap();
        golden.compare(&format!("{name}.json"), &mask::json(daemon, json));
    }
    golden.compare(&format!("{folder}/metrics.txt"), &mask::metrics(&daemon.ok("metrics")));
    let top = daemon.ok("top --interval 100ms --width 200");
    golden.compare(&format!("{folder}/top.txt"), &mask::text(daemon, &top));
}

fn transcript(daemon: &Daemon, lines: &[&str]) -> String {
    let printed = lines.iter().map(|line| format!("$ vhost-target {line}\n{}", daemon.ok(line)));
    mask::text(daemon, &printed.collect::<String>())
}

/// Runs [`STORAGE`], and returns the server of its NBD bdev.
fn run_storage(daemon: &mut Daemon) -> Daemon {
    let server = start(NBD_SERVER);
    std::os::unix::fs::symlink(server.path("far.sock"), daemon.path("far.sock")).unwrap();
    write_secret(daemon, "disk.key", Vec::from_iter(0..64));
    run_on_one_core(daemon, STORAGE);
    server
}

#[test]
fn the_command_shows_all_that_the_released_command_shows_of_a_released_daemon() {
    let Some(binary) = rig::require(rig::Release::binary()) else { return };
    let mut release = Daemon::new(binary).unwrap();
    let _server = run_storage(&mut release);
    release.ok("create switch br0");
    release.ok("create vhost-user nic --switch br0 --socket nic.sock");
    let is_in_step = |status: &Value| status["bdev"]["array"]["raid"]["progress"].is_null();
    await_status(&release, "the array to be in step", is_in_step);
    let ours = |line: &str| {
        let mut command = Command::new(crate::BINARY);
        command.args(line.split(' ')).arg("--control").arg(release.control_socket());
        Process::stdout_of(command, WAIT_TIMEOUT).unwrap()
    };
    for line in ["status", "stats", "config", "lvol list", "raid status", "switch fdb", "metrics"] {
        let [theirs, ours] = [release.ok(line), ours(line)].map(|text| match line {
            "metrics" => mask::metrics(&text),
            _ => mask::text(&release, &text),
        });
        for expected in theirs.lines().filter(|line| !line.starts_with("# HELP")) {
            assert!(ours.lines().any(|line| line == expected), "no {expected:?} in:\n{ours}");
        }
    }
    assert_says(&ours("top -d 100ms"), &["vda", "hba 0:0", "nic", "main", "2/2"]);
}

#[test]
fn the_reports_of_storage() {
    let (mut daemon, mut golden) = (stopped(), Golden::default());
    let _server = run_storage(&mut daemon);
    daemon.ok("lvol snapshot root monday");
    let mut disk = daemon.attach("vda.sock");
    await_status(&daemon, "the queue to start and the array to be in step", |status| {
        status["blk"]["vda"]["queues"][0]["cpu"].is_number()
            && status["bdev"]["array"]["raid"]["progress"].is_null()
    });
    let commands = ["status", "stats", "config", "lvol list", "raid status"];
    compare_reports(&mut golden, &daemon, "storage", &commands);

    let spdk = [
        ("bdev_get_bdevs", json!({})),
        ("bdev_get_iostat", json!({ "name": "part" })),
        ("bdev_lvol_get_lvstores", json!({})),
        ("bdev_lvol_get_lvols", json!({})),
        ("bdev_raid_get_bdevs", json!({ "category": "all" })),
        ("vhost_get_controllers", json!({})),
    ];
    let results = spdk.map(|(name, params)| (name, call(&daemon, name, params)["result"].take()));
    golden.compare("storage/spdk.json", &mask::json(&daemon, Value::from_iter(results)));

    let edited = STORAGE.replace("iops = 100000", "iops = 9").replace("metrics.main", "metrics.b");
    daemon.write("edited.toml", format!("version = 1\n{edited}"));
    let changes = [
        "check edited.toml",
        "apply topology.toml --dry-run",
        "apply edited.toml --dry-run",
        "create ram new --size 1M",
        "set ram new --size 2M --dry-run",
        "delete ram new",
        "lvol clone monday copy",
        "lvol resize copy 8M",
        "lvol delete copy",
        "vmm-args vda",
        "vmm-args hba --format libvirt",
    ];
    golden.compare("storage/changes.txt", &transcript(&daemon, &changes));

    disk.fill(1).unwrap();
    disk.check(1).unwrap();
    let counters = call(&daemon, "stats", json!({}))["result"]["blk"]["vda"].take();
    golden.compare("storage/stats-after-io.json", &mask::json(&daemon, counters));
    golden.finish();
}

#[test]
fn the_reports_of_a_network() {
    let Some(host) = rig::require(rig::program("ip").and_then(|_| Namespace::new())) else {
        return;
    };
    host.run(INTERFACES).unwrap();
    let (mut daemon, mut golden) = (stopped(), Golden::default());
    daemon.configure(host.entrance());
    let keys =
        format!("127.0.0.1 127.0.0.2 257 {:1<40}\n127.0.0.2 127.0.0.1 513 {:2<40}\n", "", "");
    write_secret(&daemon, "tunnel.keys", keys);
    run_on_one_core(&mut daemon, NETWORK);
    await_status(&daemon, "the ports to know their links", |status| {
        let peer = &status["port"]["tunnel"]["peers"][0];
        peer["mtu"].is_number()
            && peer["has_second_record"] == true
            && status["port"]["uplink"]["up"] == false
    });
    compare_reports(&mut golden, &daemon, "network", &["status", "stats", "config", "switch fdb"]);
    golden.compare("network/vmm-args.txt", &transcript(&daemon, &["vmm-args nic"]));
    golden.finish();
}
