//! Inflates, imports, rebuilds and scrubs as jobs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rig::remote::NbdServer;
use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Operator, assert_says, start};

const MIB: u64 = 1 << 20;

const POOL: &str = "
    bdev.store = { kind = 'file', path = 'store.raw', size = '32MiB' }
    pool.main = { base = 'store', cluster_size = '16K' }
    bdev.root = { kind = 'lvol', pool = 'main', size = '2MiB' }
    blk.vda = { bdev = 'root', socket = 'vda.sock' }";

/// At this rate, no job of the array ends before a test lets it.
const MIRROR: &str = "
    bdev.a = { kind = 'file', path = 'a.raw', size = '4MiB' }
    bdev.b = { kind = 'file', path = 'b.raw', size = '4MiB' }
    bdev.c = { kind = 'file', path = 'c.raw', size = '4MiB' }
    bdev.r = { kind = 'raid', level = 'raid1', members = ['a', 'b'], rebuild_rate = '8KiB' }";

fn jobs(daemon: &Daemon) -> Vec<Value> {
    serde_json::from_str(&daemon.ok("job list --json")).unwrap()
}

/// Waits until job `id` passes `test`.
fn await_job(daemon: &Daemon, id: u64, test: impl Fn(&Value) -> bool) -> Value {
    let look = || Ok(jobs(daemon).into_iter().find(|job| job["id"] == id && test(job)));
    wait_until("the job", WAIT_TIMEOUT, look).unwrap()
}

fn await_progress(daemon: &Daemon, id: u64) -> Value {
    await_job(daemon, id, |job| job["state"] == "running" && job["seconds_left"].is_u64())
}

fn volume(daemon: &Daemon, name: &str) -> Option<Value> {
    let all: Vec<Value> = serde_json::from_str(&daemon.ok("lvol list --json")).unwrap();
    all.into_iter().find(|volume| volume["name"].as_str().unwrap().starts_with(name))
}

/// Starts a command, whose complaints go to the file `complaints`.
fn spawn(daemon: &Daemon, line: &str) -> Process {
    let mut command = daemon.command(line.split(' '));
    command.stdout(Stdio::null()).stderr(File::create(daemon.path("complaints")).unwrap());
    Process::spawn_nicely(command).unwrap()
}

/// Sends a call, and returns what reads its answer.
fn send(daemon: &Daemon, method: &str, params: Value) -> impl FnOnce() -> Value + use<> {
    let mut stream = UnixStream::connect(daemon.control_socket()).unwrap();
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    writeln!(stream, "{call}").unwrap();
    move || serde_json::from_str(&BufReader::new(stream).lines().next().unwrap().unwrap()).unwrap()
}

/// A daemon in which the volume `root` shares 2 MiB with the snapshot `first`.
fn with_shared_volume() -> Daemon {
    let daemon = start(POOL);
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.ok("lvol snapshot root first");
    daemon
}

#[test]
fn an_inflate_blocks_no_change_and_goes_on_after_a_kill_and_an_upgrade() {
    let mut daemon = with_shared_volume();
    assert_says(&daemon.ok("lvol inflate root --rate 16K --detach"), &["job 1", "pool.main/root"]);
    let job = await_progress(&daemon, 1);
    assert_eq!((&job["kind"], &job["total_bytes"]), (&json!("inflate"), &json!(2 * MIB)));
    assert_says(&daemon.ok("job list"), &["inflate", "running"]);
    let labels = "{id=\"1\",kind=\"inflate\",target=\"pool.main/root\"}";
    let total = format!("vhost_target_job_total_bytes{labels} 2097152");
    assert_says(&daemon.ok("metrics"), &[&total, &format!("job_seconds_left{labels}")]);

    for line in [
        "create lvol other --pool main --size 1M",
        "lvol snapshot other copy",
        "lvol delete other",
        "lvol snapshot root second",
        "lvol rename root renamed",
    ] {
        daemon.ok(line);
    }
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    await_progress(&daemon, 1);
    let mut waiter = spawn(&daemon, "job wait 1");
    let call = send(&daemon, "job_wait", json!({ "id": 1 }));
    daemon.ok("upgrade --drain-timeout 60s");
    await_progress(&daemon, 1);

    assert_eq!(daemon.ok("lvol inflate root"), "update volume main/renamed (parent)\n");
    assert!(waiter.wait(WAIT_TIMEOUT).unwrap().success());
    let answer = call().to_string();
    assert!(answer.contains("job wait 1") || answer.contains("\"done\""), "{answer}");
    let root = volume(&daemon, "renamed").unwrap();
    assert_eq!((&root["exclusive"], &root["parent"]), (&json!(2 * MIB), &Value::Null));
    assert_eq!(jobs(&daemon).len(), 1);
    assert_says(&daemon.ok("job wait 1"), &["is done"]);
    daemon.attach("vda.sock").check(1).unwrap();
}

#[test]
fn an_inflate_is_cancelled_on_request_and_with_its_volume_or_pool() {
    let daemon = with_shared_volume();
    let answer = send(&daemon, "lvol_inflate", json!({ "volume": "root", "rate": 16384 }));
    await_progress(&daemon, 1);
    assert_says(&daemon.ok("job cancel 1"), &["job 1", "was cancelled"]);
    assert_says(answer()["error"]["message"].as_str().unwrap(), &["job 1", "was cancelled"]);
    assert_says(&daemon.refused("job wait 1"), &["was cancelled"]);
    assert_says(&daemon.refused("job cancel 1"), &["has ended"]);
    assert_says(&daemon.refused("job wait 9"), &["there is no job 9"]);
    assert_eq!(volume(&daemon, "root").unwrap()["parent"], "first");
    daemon.attach("vda.sock").check(1).unwrap();

    let answer = send(&daemon, "lvol_inflate", json!({ "volume": "root" }))();
    assert_eq!(answer["result"]["changes"][0]["keys"], json!(["parent"]));
    assert_eq!(volume(&daemon, "root").unwrap()["exclusive"], 2 * MIB);

    daemon.ok("lvol clone first clone");
    daemon.ok("lvol inflate clone --rate 16K --detach");
    daemon.ok("lvol delete clone");
    assert_says(&daemon.refused("job wait 3"), &["the volume was deleted"]);
    daemon.ok("lvol snapshot root second");
    daemon.ok("lvol inflate root --rate 16K --detach");
    for line in ["delete blk vda --force", "delete lvol root", "delete pool main"] {
        daemon.ok(line);
    }
    assert_says(&daemon.refused("job wait 4"), &["pool.main was deleted"]);
    assert_says(&daemon.ok("fsck --bdev store"), &["clean, 3 volumes"]);
}

#[test]
fn a_scrub_goes_on_after_a_kill_and_an_upgrade_and_is_cancelled_in_three_ways() {
    let mut daemon = start(MIRROR);
    daemon.ok("raid scrub r --detach");
    assert_eq!(await_progress(&daemon, 1)["kind"], "scrub");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    await_progress(&daemon, 1);
    daemon.ok("upgrade --drain-timeout 60s");
    await_progress(&daemon, 1);
    daemon.ok("job cancel 1");
    assert_says(&daemon.ok("raid status r"), &["last scrub"]);

    let mut scrub = spawn(&daemon, "raid scrub r");
    await_progress(&daemon, 2);
    daemon.ok("raid scrub r --stop");
    assert_eq!(scrub.wait(WAIT_TIMEOUT).unwrap().code(), Some(1));

    daemon.ok("set raid r --rebuild-rate 1G");
    assert_says(&daemon.ok("raid scrub r"), &["last scrub: 0 rows mismatched"]);
    daemon.ok("set raid r --rebuild-rate 8KiB");
    daemon.ok("raid scrub r --detach");
    daemon.ok("delete raid r");
    assert_says(&daemon.refused("job wait 4"), &["bdev.r was deleted"]);
    let states = Vec::from_iter(jobs(&daemon).iter().map(|job| job["state"].clone()));
    assert_eq!(states, ["cancelled", "cancelled", "done", "cancelled"]);
}

#[test]
fn a_rebuild_is_a_job_whoever_starts_it_and_cancelling_it_fails_the_member() {
    let daemon = start(MIRROR);
    daemon.ok("set raid r --spares c");
    daemon.ok("raid fail r b");
    let job = await_progress(&daemon, 1);
    assert_eq!((&job["kind"], &job["subject"]), (&json!("rebuild"), &json!("c")));
    daemon.ok("job cancel 1");
    assert_says(&daemon.ok("raid status r"), &["degraded, 1 of 2", "its rebuild was cancelled"]);

    daemon.ok("raid add r c --detach");
    daemon.ok("raid fail r c");
    assert_says(&daemon.refused("job wait 2"), &["has failed", "failed on request"]);

    let mut add = spawn(&daemon, "raid add r c");
    await_progress(&daemon, 3);
    daemon.ok("set raid r --rebuild-rate 1G");
    assert!(add.wait(WAIT_TIMEOUT).unwrap().success());
    assert_says(&daemon.ok("raid status r"), &["healthy, 2 of 2"]);
}

#[test]
fn the_initial_sync_is_a_job_that_cannot_be_cancelled() {
    // What lies under a cipher does not read as zeros.
    let daemon = start(MIRROR.rsplit_once("bdev.r").unwrap().0);
    daemon.write("key", Vec::from_iter(0..64_u8));
    let key = daemon.path("key");
    fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    daemon.ok(&format!("create crypt x --base c --key-file {}", key.display()));
    daemon.ok("create raid r --level raid1 --members a,x --rebuild-rate 8KiB");
    assert_eq!(await_progress(&daemon, 1)["kind"], "sync");
    assert_says(&daemon.refused("job cancel 1"), &["cannot be cancelled", "redundancy"]);
    daemon.ok("set raid r --rebuild-rate 1G");
    daemon.ok("job wait 1");
}

#[test]
fn an_import_ends_with_its_command_and_its_command_with_the_job() {
    let daemon = start(POOL);
    crate::images::write_endless(&daemon);
    let line = "image import endless new -f qcow2";

    let mut import = spawn(&daemon, line);
    assert_eq!(await_progress(&daemon, 1)["total_bytes"], 1_u64 << 40);
    daemon.ok("lvol snapshot root first");
    daemon.ok("upgrade --drain-timeout 60s");
    await_progress(&daemon, 1);
    daemon.ok("job cancel 1");
    assert_eq!(import.wait(WAIT_TIMEOUT).unwrap().code(), Some(1));
    assert_says(&fs::read_to_string(daemon.path("complaints")).unwrap(), &["was cancelled"]);
    assert_eq!(volume(&daemon, "new"), None);

    let mut import = spawn(&daemon, line);
    await_progress(&daemon, 2);
    import.signal(Signal::KILL).unwrap();
    assert_says(&daemon.refused("job wait 2"), &["has failed", "its command has ended"]);
    assert_eq!(volume(&daemon, "new"), None);

    daemon.write("disk.raw", [7; 1 << 16]);
    assert_says(&daemon.ok("image import disk.raw new -f raw --detach"), &["job 3", "has started"]);
    daemon.ok("job wait 3");
    assert_eq!(volume(&daemon, "new").unwrap()["allocated"], 1 << 16);
    assert_says(&daemon.refused("image import disk.raw new -f raw --detach"), &["already has"]);
}

#[test]
fn a_pool_on_hung_storage_delays_no_report_and_no_other_pool() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let daemon = with_shared_volume();
    daemon.write("remote.raw", vec![0; 16 << 20]);
    let socket = daemon.path("remote.sock");
    let mut server = NbdServer::nbdkit(&socket, ["file", "remote.raw"]).unwrap();
    let uri = format!("nbd+unix:///?socket={}", socket.display());
    daemon.ok(&format!("create nbd remote --uri {uri} --timeout 10m"));
    daemon.ok("create pool far --base remote --cluster-size 16K");
    daemon.write("disk.raw", vec![7; 1 << 20]);
    daemon.ok("image import disk.raw golden -f raw --pool far --snapshot");
    daemon.ok("lvol clone golden stuck");
    daemon.ok("lvol inflate stuck --rate 16K --detach");
    await_progress(&daemon, 2);

    server.set_frozen(true).unwrap();
    let snapshots = json!([{ "volume": "stuck", "name": "late" }]);
    let snapshot = send(&daemon, "lvol_snapshot", json!({ "snapshots": snapshots }));
    for line in [
        "status",
        "job list",
        "lvol inflate root",
        "lvol snapshot root second",
        "lvol clone second copy",
        "lvol delete copy",
        "lvol list",
        "metrics",
        "job list",
    ] {
        assert!(spawn(&daemon, line).wait(WAIT_TIMEOUT).unwrap().success(), "{line}");
    }
    server.set_frozen(false).unwrap();
    snapshot();
    daemon.ok("lvol delete stuck");
    assert_says(&daemon.refused("job wait 2"), &["the volume was deleted"]);
}
