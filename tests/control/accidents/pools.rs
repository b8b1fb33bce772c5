//! Pools on storage that fills up or fails, and volumes whose names pass to others.

use std::fs;
use std::time::Duration;

use rig::remote::{NbdClient, NbdRequest, NbdServer};
use rig::{Daemon, SmallFilesystem, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use super::{MIB, export, file, get, put, volume};
use crate::{Operator, assert_says, start, stopped};

const POOL: &str = "pool.p = { base = 'f' }\n";

fn await_pool(daemon: &Daemon, what: &str, is_so: impl Fn(&Value) -> bool) {
    wait_until(what, WAIT_TIMEOUT, || Ok(is_so(&daemon.status()["pool"]["p"]).then_some(())))
        .unwrap();
}

fn volume_names(daemon: &Daemon) -> Vec<String> {
    let all: Vec<Value> = serde_json::from_str(&daemon.ok("lvol list --json")).unwrap();
    all.iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

/// A pool of 1 GiB on a filesystem of 24 MiB, with the volumes `a` and `greedy`.
fn overcommitted() -> Option<(SmallFilesystem, Daemon)> {
    let filesystem = rig::require(SmallFilesystem::new(24 << 20))?;
    let path = filesystem.path("f.raw");
    let base = format!("bdev.f = {{ kind = 'file', path = {path:?}, size = '1G' }}\n");
    let daemon = start(&(base + POOL + &volume("a") + &volume("greedy").replace("16M", "500M")));
    Some((filesystem, daemon))
}

/// Writes until the daemon holds a write, and returns the client that waits for it.
fn write_until_held(daemon: &Daemon, socket: &str) -> NbdClient {
    let mut client = NbdClient::connect(&daemon.path(socket)).unwrap();
    for offset in (0..).step_by(MIB as usize) {
        client.send(offset, NbdRequest::Write(&vec![7; MIB as usize])).unwrap();
        loop {
            match client.reply_within(Duration::from_millis(100)) {
                Some(reply) => break drop(reply.unwrap()),
                None if daemon.status()["pool"]["p"]["holding_writes"] == true => return client,
                None => {}
            }
        }
    }
    unreachable!()
}

#[test]
fn on_a_full_filesystem_a_pool_says_so_opens_and_gives_space_back() {
    let Some((filesystem, mut daemon)) = overcommitted() else { return };
    put(&daemon, "a", 1);
    assert!(daemon.status()["pool"]["p"]["free"].as_u64().unwrap() < 24 << 20);
    let held = write_until_held(&daemon, "greedy");
    await_pool(&daemon, "the pool to look full", |pool| pool["free"] == 0);
    let says_so = || Ok(Some(daemon.ok("status")).filter(|it| it.contains("\"greedy\" are held")));
    assert_says(&rig::wait_until("the hold", rig::WAIT_TIMEOUT, says_so).unwrap(), &["100% full"]);
    put(&daemon, "a", 2);
    daemon.ok("lvol snapshot a s");
    daemon.kill().unwrap();
    drop(held);

    filesystem.fill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "a"), Some(vec![2]));
    daemon.ok("delete export greedy");
    daemon.ok("lvol delete greedy");
    await_pool(&daemon, "space to return", |pool| pool["free"].as_u64().unwrap() > 16 << 20);
    put(&daemon, "a", 3);
}

#[test]
fn a_thick_volume_is_written_in_full_on_a_full_filesystem_or_was_refused() {
    let Some((filesystem, daemon)) = overcommitted() else { return };
    let refusal = daemon.refused("create lvol big --pool p --size 100M --thick");
    assert_says(&refusal, &["no space", "thick"]);
    assert_eq!(volume_names(&daemon), ["a", "greedy"]);
    daemon.ok("set lvol a --thick");
    filesystem.fill().unwrap();
    let mut client = NbdClient::connect(&daemon.path("a")).unwrap();
    for offset in (0..16 << 20).step_by(MIB as usize) {
        client.call(offset, NbdRequest::Write(&vec![1; MIB as usize])).unwrap();
    }
    client.call(0, NbdRequest::Flush).unwrap();
}

#[test]
fn a_full_state_directory_costs_no_write_at_a_kill() {
    let Some(filesystem) = rig::require(SmallFilesystem::new(4 << 20)) else { return };
    let mut daemon = stopped();
    fs::create_dir(filesystem.path("state")).unwrap();
    let _ = fs::remove_dir(daemon.state_dir());
    std::os::unix::fs::symlink(filesystem.path("state"), daemon.state_dir()).unwrap();
    daemon.run(&(file("f") + POOL + &volume("v"))).unwrap();
    assert!(daemon.terminate().unwrap().success());

    filesystem.fill().unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["no room for its journal"]);
    let mut client = NbdClient::connect(&daemon.path("v")).unwrap();
    client.call(0, NbdRequest::Write(&[1; 512])).unwrap();
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "v"), Some(vec![0, 1]));
    filesystem.free().unwrap();
    await_pool(&daemon, "the journal", |pool| !pool["warnings"].to_string().contains("journal"));
}

#[test]
fn a_pool_outlasts_its_server_whether_the_daemon_runs_on_or_is_stopped() {
    let mut daemon = stopped();
    fs::File::create(daemon.path("lun.raw")).unwrap().set_len(64 << 20).unwrap();
    let socket = daemon.path("lun");
    let serve = || {
        let _ = fs::remove_file(&socket);
        NbdServer::nbdkit(&socket, ["file", "lun.raw"])
    };
    let Some(server) = rig::require(serve()) else { return };
    let base = "bdev.f = { kind = 'nbd', uri = 'nbd+unix:///?socket=lun' }\n";
    daemon.run(&(base.to_owned() + POOL + &volume("v") + &volume("w"))).unwrap();
    let write = |daemon: &Daemon, socket: &str, byte| {
        let mut client = NbdClient::connect(&daemon.path(socket)).unwrap();
        client.call(0, NbdRequest::Write(&vec![byte; MIB as usize])).unwrap();
        client
    };

    let mut client = write(&daemon, "v", 1);
    drop(server);
    client.send(0, NbdRequest::Flush).unwrap();
    await_pool(&daemon, "a commit to fail", |pool| pool["warnings"].to_string().contains("store"));
    assert_says(&daemon.refused("lvol snapshot v s"), &["out of reach"]);
    let server = serve().unwrap();
    client.reply_within(WAIT_TIMEOUT).unwrap().unwrap();
    assert_eq!(volume_names(&daemon), ["v", "w"]);

    let _client = write(&daemon, "w", 2);
    drop(server);
    assert!(daemon.terminate().unwrap().success(), "{}", daemon.log());
    let _server = serve().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!((get(&daemon, "v"), get(&daemon, "w")), (Some(vec![1]), Some(vec![2])));
    NbdClient::connect(&daemon.path("w")).unwrap().call(0, NbdRequest::Flush).unwrap();
}

/// Runs commands, and then puts back the saved state from before them, as a kill would leave it.
fn behind_its_back(daemon: &mut Daemon, lines: &[&str]) {
    let is_saved = |path: &std::path::PathBuf| path.extension().is_some_and(|it| it == "json");
    let files = fs::read_dir(daemon.state_dir()).unwrap().map(|entry| entry.unwrap().path());
    let saved = Vec::from_iter(files.filter(is_saved).map(|it| (fs::read(&it).unwrap(), it)));
    lines.iter().for_each(|line| drop(daemon.ok(line)));
    daemon.kill().unwrap();
    saved.into_iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    daemon.run_without_file().unwrap();
}

#[test]
fn a_kill_during_a_rename_leaves_a_working_bdev() {
    let mut daemon = start(&(file("f") + POOL + &volume("v")));
    put(&daemon, "v", 1);
    behind_its_back(&mut daemon, &["lvol rename v new"]);
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
    daemon.ok("create lvol other --pool p --volume v --size 16M");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
    assert_eq!(daemon.status()["bdev"]["v"]["volume"], "new");
    assert_says(&daemon.refused("lvol delete new"), &["in use by export.v"]);
    daemon.ok("lvol rename new new");
    assert_says(&daemon.ok("config"), &["volume = \"new\""]);
}

#[test]
fn another_volume_of_the_same_name_is_served_only_once_it_is_adopted() {
    let mut daemon = start(&(file("f") + POOL + &volume("v")));
    put(&daemon, "v", 1);
    let replace = ["delete export v", "lvol delete v", "create lvol v --pool p --size 16M"];
    behind_its_back(&mut daemon, &replace);
    assert_eq!(get(&daemon, "v"), None);
    assert_says(&daemon.refused("set lvol v --force"), &["not the volume", "--adopt"]);
    daemon.ok("set lvol v --adopt bdev.v");
    assert_eq!(get(&daemon, "v"), Some(vec![0]));
}

#[test]
fn a_mistyped_volume_or_pool_puts_no_other_volume_under_a_bdev() {
    let pools = file("f") + POOL + &file("g") + "pool.q = { base = 'g' }\n";
    let daemon = start(&(pools.clone() + &volume("v")));
    put(&daemon, "v", 1);
    let refusal = |keys: &str| {
        let bdev = format!("bdev.v = {{ kind = 'lvol', size = '16M', {keys} }}\n");
        daemon.write("typo.toml", pools.clone() + &bdev + &export("v"));
        daemon.refused("apply typo.toml --force")
    };
    assert_says(&refusal("pool = 'p', volume = 'w'"), &["no volume \"w\""]);
    assert_says(&refusal("pool = 'q'"), &["no volume \"v\""]);
    assert_eq!(volume_names(&daemon), ["v"]);
    daemon.ok("create lvol twin --pool q --volume v --size 16M");
    daemon.ok("delete lvol twin");
    assert_says(&refusal("pool = 'q'"), &["not the volume"]);
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}
