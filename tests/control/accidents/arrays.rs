//! Members that fail, rot, age or are replaced.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rig::remote::{NbdClient, NbdRequest, NbdServer};
use rig::{Daemon, SmallFilesystem, SpdkClient, WAIT_TIMEOUT, wait_until};
use serde_json::{Value, json};

use super::{MIB, export, file, get, put, volume};
use crate::{Operator, assert_says, start, stopped};

const SIZE: u64 = 8 << 20;

/// An exported array `r` with these `keys`, on members `a`, `b` and `c` of one kind.
fn array(kind: &str, keys: &str) -> String {
    let member = |name| match kind {
        "nbd" => {
            format!("bdev.{name} = {{ kind = 'nbd', uri = 'nbd+unix:///?socket={name}.sock' }}\n")
        }
        _ => format!("bdev.{name} = {{ kind = {kind}, path = '{name}.raw', size = '8M' }}\n"),
    };
    let members = ["a", "b", "c"].into_iter().filter(|name| keys.contains(&format!("'{name}'")));
    members.map(member).collect::<String>()
        + &format!("bdev.r = {{ kind = 'raid', {keys} }}\n")
        + &export("r")
}

const FILE: &str = "'file'";
const MAPPED: &str = "'pmem', persist = 'cpu'";
const MIRROR: &str = "level = 'raid1', members = ['a', 'b']";
const PARITY: &str = "level = 'raid5', members = ['a', 'b', 'c']";
const REPLICAS: &str = "level = 'raid1', members = ['a', 'b', 'c'], write_quorum = 2";

fn report(daemon: &Daemon) -> Value {
    serde_json::from_str::<Value>(&daemon.ok("raid status r --json")).unwrap()["r"].take()
}

fn await_report(daemon: &Daemon, test: impl Fn(&Value) -> bool) -> Value {
    let found = wait_until("the array", WAIT_TIMEOUT, || Ok(Some(report(daemon)).filter(&test)));
    found.unwrap_or_else(|error| panic!("{error}: {:#}", report(daemon)))
}

fn await_rest(daemon: &Daemon) -> Value {
    await_report(daemon, |it| it["health"] == "healthy" && it["progress"].is_null())
}

fn assert_consistent(daemon: &Daemon, byte: u8) {
    await_rest(daemon);
    daemon.ok("raid scrub r --check");
    assert_eq!(await_rest(daemon)["scrub"]["mismatched"], 0);
    assert_eq!(get(daemon, "r"), Some(vec![byte]));
}

fn blank(daemon: &Daemon, name: &str) {
    let _ = fs::remove_file(daemon.path(name));
    File::create(daemon.path(name)).unwrap().set_len(SIZE).unwrap();
}

fn serve(daemon: &Daemon, name: &str) -> NbdServer {
    let image = format!("{name}.raw");
    if !daemon.path(&image).exists() {
        blank(daemon, &image);
    }
    NbdServer::nbdkit(&daemon.path(format!("{name}.sock")), ["file", &image]).unwrap()
}

/// An array on servers that have their sockets in the folder of `site`.
fn remote(site: &Daemon, keys: &str) -> String {
    let socket = format!("socket={}/", site.path("a").parent().unwrap().display());
    format!("version = 1\n{}", array("nbd", keys).replace("socket=", &socket))
}

#[test]
fn a_failed_mirror_is_not_served_while_the_good_one_is_absent() {
    let mut daemon = start(&array(FILE, MIRROR));
    put(&daemon, "r", 1);
    daemon.ok("raid fail r b");
    put(&daemon, "r", 2);
    daemon.terminate().unwrap();
    fs::rename(daemon.path("a.raw"), daemon.path("away")).unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "r"), None);
    assert_says(&daemon.ok("raid status"), &["older than this host", "\"b\" is stale", "--adopt"]);
    daemon.terminate().unwrap();
    fs::rename(daemon.path("away"), daemon.path("a.raw")).unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "r"), Some(vec![2]));
}

#[test]
fn copies_from_before_a_kill_are_rebuilt_or_else_refused_until_they_are_adopted() {
    for (kind, keys) in [(FILE, MIRROR), (MAPPED, PARITY)] {
        let mut daemon = start(&array(kind, keys));
        put(&daemon, "r", 1);
        let names = ["a.raw", "b.raw", "c.raw"].into_iter();
        let copies: Vec<_> =
            names.filter_map(|it| Some((it, fs::read(daemon.path(it)).ok()?))).collect();
        put(&daemon, "r", 2);
        let restore = |daemon: &mut Daemon, copies: &[(&str, Vec<u8>)]| {
            daemon.kill().unwrap();
            copies.iter().for_each(|(name, copy)| daemon.write(name, copy));
            daemon.run_without_file().unwrap();
        };
        restore(&mut daemon, &copies[..1]);
        assert_eq!(get(&daemon, "r"), Some(vec![2]));
        assert_consistent(&daemon, 2);
        restore(&mut daemon, &copies);
        assert_eq!(get(&daemon, "r"), None);
        daemon.ok("set raid r --adopt r");
        assert_consistent(&daemon, 1);
    }
}

#[test]
fn a_mirror_that_is_cut_short_is_failed_and_can_be_added_again() {
    for kind in [FILE, MAPPED] {
        let daemon = start(&array(kind, MIRROR));
        put(&daemon, "r", 1);
        File::create(daemon.path("a.raw")).unwrap();
        let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
        client.call(6 << 20, NbdRequest::Write(&[2; 4096])).unwrap();
        assert_eq!(get(&daemon, "r"), Some(vec![1]));
        assert_eq!(report(&daemon)["members"][0]["state"], "failed");
        blank(&daemon, "a.raw");
        daemon.ok("raid add r a");
        assert_consistent(&daemon, 1);
    }
}

#[test]
fn a_scrub_of_two_mirrors_reports_rot_and_copies_only_the_one_that_is_trusted() {
    let daemon = start(&array(FILE, MIRROR));
    put(&daemon, "r", 1);
    let at = SIZE - report(&daemon)["size"].as_u64().unwrap() + 8192;
    let rotten = File::options().write(true).open(daemon.path("a.raw")).unwrap();
    rotten.write_all_at(b"rot!", at).unwrap();
    daemon.ok("raid scrub r");
    let expected = json!([{
        "offset": 8192, "length": 4096, "members": ["a", "b"], "member_offset": at, "member_length": 4096,
    }]);
    assert_eq!(await_rest(&daemon)["mismatches"], expected);
    assert_says(&daemon.ok("status"), &["the first at byte 8192", "--trust MEMBER"]);
    assert_says(&daemon.ok("raid status"), &["mismatch: 4096 bytes at 8192"]);
    daemon.ok("raid scrub r --trust b");
    assert_consistent(&daemon, 1);
}

#[test]
fn a_member_is_replaced_at_its_path_while_the_array_serves() {
    for (kind, is_spdk) in [(FILE, false), (MAPPED, false), (FILE, true)] {
        let daemon = start(&array(kind, PARITY));
        put(&daemon, "r", 1);
        let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
        if is_spdk {
            let Some(mut spdk) = rig::require(SpdkClient::start(daemon.dir())) else { return };
            let mut call = |line: &str| spdk.run(&daemon.control_socket(), line).unwrap().unwrap();
            call("bdev_raid_remove_base_bdev c");
            blank(&daemon, "c.raw");
            call("bdev_aio_delete c");
            call(&format!("bdev_aio_create {} new", daemon.path("c.raw").display()));
            call("bdev_raid_add_base_bdev r new");
        } else {
            daemon.ok("raid fail r c");
            blank(&daemon, "c.raw");
            daemon.ok("raid add r c");
        }
        assert_consistent(&daemon, 1);
        assert!(fs::read(daemon.path("c.raw")).unwrap().chunks(4096).any(|it| it == [1; 4096]));
        daemon.ok("raid fail r a");
        assert!(client.call(0, NbdRequest::Read(MIB)).unwrap() == vec![1; MIB as usize]);
    }
}

#[test]
fn a_write_waits_for_lost_servers_and_a_saved_array_starts_when_they_are_back() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    for keys in [PARITY, REPLICAS] {
        let mut daemon = stopped();
        let serve_all = |daemon: &Daemon| ["a", "b", "c"].map(|name| serve(daemon, name));
        let servers = serve_all(&daemon);
        daemon.run(&remote(&daemon, keys)).unwrap();
        put(&daemon, "r", 1);
        drop(servers);
        let servers = std::thread::scope(|scope| {
            scope.spawn(|| put(&daemon, "r", 2));
            await_report(&daemon, |it| it["health"] != "healthy");
            serve_all(&daemon)
        });
        assert_consistent(&daemon, 2);

        drop(servers);
        daemon.kill().unwrap();
        daemon.run_without_file().unwrap();
        assert_eq!(report(&daemon)["health"], "failed");
        let _servers = serve_all(&daemon);
        assert_consistent(&daemon, 2);
    }
}

#[test]
fn a_write_waits_for_space_under_all_members_and_leaves_them_consistent() {
    for (kind, keys) in [(FILE, MIRROR), (FILE, PARITY), (MAPPED, MIRROR), (MAPPED, PARITY)] {
        let Some(small) = rig::require(SmallFilesystem::new(8 << 20)) else { return };
        let folder = format!("path = '{}", small.path("").display());
        let daemon = start(&array(kind, keys).replace("path = '", &folder));
        let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
        client.call(6 << 20, NbdRequest::Write(&[1; 4096])).unwrap();
        small.fill().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| put(&daemon, "r", 2));
            let is_held = || Ok(daemon.ok("status").contains("no space").then_some(()));
            let held = wait_until("a held write", WAIT_TIMEOUT, is_held);
            let read = client.call(6 << 20, NbdRequest::Read(4096));
            small.free().unwrap();
            assert!(held.is_ok() && read.unwrap() == [1; 4096], "{}", daemon.log());
        });
        assert_consistent(&daemon, 2);
    }
}

#[test]
fn an_upgrade_and_a_stop_below_quorum_lose_nothing() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let mut daemon = stopped();
    let serve_two = |daemon: &Daemon| ["b", "c"].map(|name| serve(daemon, name));
    let (_stays, servers) = (serve(&daemon, "a"), serve_two(&daemon));
    daemon.run(&remote(&daemon, &format!("{REPLICAS}, max_lag = '1m'"))).unwrap();
    put(&daemon, "r", 1);
    drop(servers);
    await_report(&daemon, |it| it["health"] == "below-quorum");
    daemon.ok("upgrade --drain-timeout 60s");
    assert_eq!(get(&daemon, "r"), Some(vec![1]));
    let servers = serve_two(&daemon);
    put(&daemon, "r", 2);
    assert_consistent(&daemon, 2);

    let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
    client.call(0, NbdRequest::Write(&vec![3; MIB as usize])).unwrap();
    drop(servers);
    assert!(daemon.terminate().unwrap().success());
    let _servers = serve_two(&daemon);
    daemon.run_without_file().unwrap();
    assert_consistent(&daemon, 3);
}

#[test]
fn a_second_daemon_is_refused_until_the_first_has_stopped() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let (mut first, mut second) = (stopped(), stopped());
    let (_servers, topology) = (["a", "b"].map(|name| serve(&first, name)), remote(&first, MIRROR));
    first.run(&topology).unwrap();
    put(&first, "r", 1);
    assert_says(&format!("{:#}", second.run(&topology).unwrap_err()), &["is in use by a daemon"]);
    put(&first, "r", 2);
    first.terminate().unwrap();
    second.run(&topology).unwrap();
    assert_consistent(&second, 2);
}

#[test]
fn nothing_is_formatted_over_the_live_lease_of_a_pool_or_an_array() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let mut first = stopped();
    File::create(first.path("k.raw")).unwrap().set_len(64 << 20).unwrap();
    let _servers = ["a", "b", "k"].map(|name| serve(&first, name));
    let [a, k] = ["a", "k"].map(|name| {
        let uri = format!("nbd+unix:///?socket={}.sock", first.path(name).display());
        format!("bdev.{name} = {{ kind = 'nbd', uri = '{uri}' }}\n")
    });
    first.run(&format!("{}{k}pool.p.base = 'k'\n{}", remote(&first, MIRROR), volume("v"))).unwrap();
    put(&first, "r", 1);
    put(&first, "v", 2);

    let second = start(&[a, k, file("x"), file("y")].concat());
    let refuse = |line| assert_says(&second.refused(line), &["is in use by a daemon"]);
    refuse("create raid s --level raid1 --members k,x --erase s");
    refuse("create pool q --base a --erase q");
    second.ok("create raid s --level raid1 --members x,y");
    second.ok("delete raid s");
    second.ok("create file z --path z.raw --size 8M");
    second.ok("create file w --path w.raw --size 8M");
    refuse("create raid s --level raid1 --members x,y --spares k --erase s");
    second.ok("create raid s --level raid1 --members z,w");
    refuse("raid add s k --force");
    refuse("raid add s a --force");
    assert_consistent(&first, 1);
    assert_eq!(get(&first, "v"), Some(vec![2]));
}

#[test]
fn force_wipes_no_pool_and_nothing_in_a_set() {
    let daemon = start(&["a", "b", "c", "d"].map(file).concat());
    daemon.ok("create pool p --base a");
    daemon.ok("delete pool p");
    let line = "create raid r --level raid1 --members a,b";
    assert_says(&daemon.refused(&format!("{line} --force")), &["\"a\" holds a pool"]);
    daemon.ok(&format!("{line} --erase r"));
    let other = File::options().write(true).open(daemon.path("c.raw")).unwrap();
    other.write_all_at(b"data", 4 << 20).unwrap();
    assert_says(&daemon.refused("set raid r --level raid0 --members c,d --force"), &["not blank"]);
    assert_eq!(&fs::read(daemon.path("c.raw")).unwrap()[4 << 20..][..4], b"data");
}

#[test]
fn a_file_from_before_a_replacement_does_not_drop_the_new_member() {
    let mut daemon = start(&array(FILE, MIRROR));
    put(&daemon, "r", 1);
    daemon.ok("create file n --path n.raw --size 8M");
    daemon.ok("raid fail r b");
    daemon.ok("raid add r n");
    daemon.ok("set raid r --members a,n");
    await_rest(&daemon);
    daemon.terminate().unwrap();
    daemon.write("older.toml", array(FILE, MIRROR));
    daemon.run_file(&daemon.path("older.toml")).unwrap();
    let refusal = crate::run_file::settled_unapplied(&daemon);
    assert_says(&refusal, &["member 1 is in service", "keep its bdev listed"]);
    assert_eq!(report(&daemon)["active"], 2);
    assert_consistent(&daemon, 1);
}

#[test]
fn mirrors_that_failed_a_flush_serve_again_and_report_a_loss_once() {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for failed in [&["a"][..], &["a", "b"]] {
        let mut daemon = start(&array(FILE, MIRROR));
        put(&daemon, "r", 1);
        daemon.kill().unwrap();
        for name in failed {
            daemon.write(&format!("state/flush-{name}.failed"), format!("{}:5", boot.trim()));
        }
        daemon.run_without_file().unwrap();
        let mut client = NbdClient::connect(&daemon.path("r")).unwrap();
        assert_eq!(client.call(0, NbdRequest::Flush).is_err(), failed.len() == 2);
        assert_consistent(&daemon, 1);
        put(&daemon, "r", 2);
        assert_consistent(&daemon, 2);
    }
}

#[test]
fn a_dry_run_refuses_an_array_over_data() {
    let daemon = start(&["a", "b"].map(file).concat());
    let used = File::options().write(true).open(daemon.path("a.raw")).unwrap();
    used.write_all_at(b"data", 1024).unwrap();
    let refusal = daemon.refused("create raid r --level raid1 --members a,b --dry-run");
    assert_says(&refusal, &["\"a\" is not blank", "byte 1024"]);
}
