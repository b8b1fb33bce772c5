//! `run FILE` over saved state: it serves all that it can, and applies only what FILE has changed.

use std::fs;
use std::os::unix::net::UnixListener;

use rig::{Daemon, WAIT_TIMEOUT, wait_until};

use crate::{FILE, Operator, RAM, assert_says, start};

/// A disk whose file is not there, and is not to be made.
const LATE: &str = "
[bdev.late]
kind = 'file'
path = 'late.raw'

[blk.late]
bdev = 'late'
socket = 'late.sock'
";

const NEW: &str = "
[bdev.new]
kind = 'null'
size = '1MiB'
";

fn crashed(topology: &str) -> Daemon {
    let mut daemon = start(topology);
    daemon.kill().unwrap();
    daemon
}

fn with_prune(daemon: &mut Daemon) {
    daemon.configure(|command| {
        if command.get_args().next().is_some_and(|first| first == "run") {
            command.arg("--prune");
        }
    });
}

fn unapplied(daemon: &Daemon) -> String {
    let status = daemon.status();
    let lines = status["unapplied"].as_array().into_iter().flatten();
    lines.map(|line| format!("{}\n", line.as_str().unwrap())).collect()
}

/// What is not applied, once each part has had its first attempt.
pub(crate) fn settled_unapplied(daemon: &Daemon) -> String {
    let settled = || Ok(Some(unapplied(daemon)).filter(|it| !it.contains("still being applied")));
    wait_until("each part to be tried", WAIT_TIMEOUT, settled).unwrap()
}

fn await_running(daemon: &Daemon, section: &str, name: &str) {
    let is_running = || Ok((daemon.status()[section][name]["state"] == "running").then_some(()));
    wait_until("a resource to start", WAIT_TIMEOUT, is_running).unwrap();
}

fn await_all_applied(daemon: &Daemon) {
    let is_applied = || Ok(unapplied(daemon).is_empty().then_some(()));
    wait_until("the file to be applied", WAIT_TIMEOUT, is_applied).unwrap();
}

#[test]
fn a_file_that_cannot_be_used_leaves_all_that_was_saved_in_service_and_prunes_nothing() {
    let good = [RAM, FILE].concat();
    let mut daemon = start(&good);
    let config = daemon.ok("config");
    with_prune(&mut daemon);
    for (text, complaint) in [
        (format!("{RAM}[bdev.image]\nkind = \"fi"), "topology.toml:10"),
        (format!("{RAM}[bdev.image]\nkind = 'file'"), "topology.toml:9: bdev.image"),
        (format!("{RAM}[bdv.image]"), "did you mean \"bdev\""),
        (format!("{RAM}[blk.vdb]\nbdev = 'image'\nsocket = 'vdb.sock'"), "no bdev named"),
        (format!("version = 2\n{RAM}"), "version 2 is newer"),
        (String::new(), "is empty"),
    ] {
        daemon.kill().unwrap();
        daemon.run(&text).unwrap();
        assert_says(&daemon.stdout(), &["ready: 2 devices, ", "not applied"]);
        for report in [unapplied(&daemon), daemon.ok("status"), daemon.log()] {
            assert_says(&report, &[complaint]);
        }
        assert_eq!(daemon.ok("config"), config);
    }
    daemon.attach("vdb.sock").verify(1, 10).unwrap();
    daemon.write("topology.toml", good);
    daemon.ok("apply topology.toml");
    assert_eq!(unapplied(&daemon), "");
}

#[test]
fn a_file_that_is_absent_or_hangs_is_applied_once_it_can_be_read() {
    for hangs in [false, true] {
        let mut daemon = crashed(RAM);
        let path = daemon.path("late.toml");
        if hangs {
            rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
        }
        daemon.run_file(&path).unwrap();
        assert_says(&unapplied(&daemon), &["late.toml"]);
        daemon.attach("vda.sock").verify(1, 10).unwrap();
        if hangs {
            daemon.write("late.toml", NEW);
        } else {
            daemon.write("whole.toml", NEW);
            fs::rename(daemon.path("whole.toml"), path).unwrap();
        }
        await_running(&daemon, "bdev", "new");
        await_all_applied(&daemon);
    }
}

#[test]
fn a_part_that_is_refused_keeps_its_saved_version_and_the_others_are_applied() {
    let mut daemon = start(&[RAM, FILE].concat());
    daemon.attach("vdb.sock").fill(1).unwrap();
    for (index, (right, wrong, complaint)) in [
        ("disk.raw", "dsik.raw", "does not exist"),
        ("path =", "paht =", "did you mean \"path\""),
        ("bdev = \"image\"", "bdev = \"ram\"", "already used by blk.vda"),
        ("vdb.sock", "topology.toml", "is not a socket"),
    ]
    .into_iter()
    .enumerate()
    {
        daemon.kill().unwrap();
        let new = NEW.replace("1MiB", &format!("{}MiB", index + 1));
        daemon.run(&[RAM, &FILE.replace(right, wrong), &new].concat()).unwrap();
        assert_says(&unapplied(&daemon), &["topology.toml:", complaint]);
        assert_eq!(daemon.status()["bdev"]["new"]["size"], (index + 1) << 20);
        daemon.attach("vdb.sock").check(1).unwrap();
    }
    assert!(!daemon.path("dsik.raw").exists());
}

#[test]
fn top_level_keys_that_are_refused_stop_nothing_else() {
    let mut daemon = crashed(RAM);
    daemon.run(&["cores = [4000]\n", RAM, NEW].concat()).unwrap();
    assert_says(&unapplied(&daemon), &["topology.toml:1: cores: core 4000"]);
    assert_eq!(daemon.status()["bdev"]["new"]["state"], "running");
}

#[test]
fn a_saved_disk_that_is_absent_fails_alone_and_starts_when_it_is_back() {
    let mut daemon = crashed(&[RAM, FILE].concat());
    fs::rename(daemon.path("disk.raw"), daemon.path("away.raw")).unwrap();
    daemon.restart().unwrap();
    assert_says(&daemon.stdout(), &["ready: 1 device and 1 failed"]);
    daemon.attach("vda.sock").verify(1, 10).unwrap();
    fs::rename(daemon.path("away.raw"), daemon.path("disk.raw")).unwrap();
    await_running(&daemon, "blk", "vdb");
}

#[test]
fn new_parts_that_wait_for_a_file_or_a_folder_start_by_themselves_also_after_an_upgrade() {
    let mut daemon = crashed(RAM);
    daemon.run(&[RAM, LATE, &FILE.replace("vdb.sock", "mount/vdb.sock")].concat()).unwrap();
    assert_says(&unapplied(&daemon), &["bdev.late, blk.late waits", "bdev.image, blk.vdb waits"]);
    fs::create_dir(daemon.path("mount")).unwrap();
    await_running(&daemon, "blk", "vdb");

    daemon.write("topology.toml", [RAM, LATE, NEW].concat());
    daemon.ok("upgrade --drain-timeout 60s");
    daemon.write("whole.raw", [0; 4096]);
    fs::rename(daemon.path("whole.raw"), daemon.path("late.raw")).unwrap();
    await_running(&daemon, "blk", "late");
    assert!(daemon.status()["bdev"]["new"].is_null(), "an upgrade applies no later edit");

    daemon.ok("delete blk late");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert!(daemon.status()["blk"]["late"].is_null());
}

#[test]
fn a_command_overrules_a_part_that_waits() {
    let mut daemon = crashed(FILE);
    daemon.run(&FILE.replace("vdb.sock", "mount/vdb.sock")).unwrap();
    assert_says(&unapplied(&daemon), &["blk.vdb waits"]);
    daemon.ok("set blk vdb --socket other.sock");
    assert_eq!(unapplied(&daemon), "");
    let config = daemon.ok("config");
    fs::create_dir(daemon.path("mount")).unwrap();
    let is_dropped = || Ok(daemon.log().contains("has overruled").then_some(()));
    wait_until("the part to be dropped", WAIT_TIMEOUT, is_dropped).unwrap();
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(daemon.ok("config"), config);
}

#[test]
fn a_part_whose_server_is_silent_delays_no_other() {
    let mut daemon = crashed(RAM);
    let _silent = UnixListener::bind(daemon.path("silent.sock")).unwrap();
    let silent = "[bdev.a]\nkind = 'nbd'\nuri = 'nbd+unix:///?socket=silent.sock'\n";
    daemon.run(&[RAM, silent, FILE].concat()).unwrap();
    assert_says(&unapplied(&daemon), &["the change to bdev.a"]);
    await_running(&daemon, "blk", "vdb");
    daemon.ok("create null unrelated --size 1M");
    daemon.attach("vda.sock").verify(1, 10).unwrap();
}

#[test]
fn a_crash_undoes_no_command_and_an_edit_changes_only_its_keys() {
    let file = ["poll = 'busy'\n", RAM, FILE].concat();
    let mut daemon = start(&file);
    daemon.write("other.toml", RAM.replace("1MiB", "2MiB"));
    for line in [
        "set daemon --poll adaptive",
        "set blk vda --serial mine",
        "delete blk vdb",
        "apply other.toml",
        "set blk vda --serial mine",
    ] {
        daemon.ok(line);
    }
    let config = daemon.ok("config");
    daemon.kill().unwrap();
    daemon.run(&format!("# A comment is no change.\n{file}")).unwrap();
    assert_eq!(daemon.ok("config"), config);
    assert_says(&daemon.stdout(), &["ready: 1 device, control"]);

    daemon.kill().unwrap();
    daemon.run(&file.replace("vda.sock", "moved.sock")).unwrap();
    assert_eq!(daemon.ok("config"), config.replace("vda.sock", "moved.sock"));
}

#[test]
fn apply_of_the_same_file_counts_as_applying_it() {
    let mut daemon = start(RAM);
    daemon.write("topology.toml", [RAM, NEW].concat());
    daemon.ok("apply ./topology.toml");
    daemon.ok("set null new --size 2M");
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(daemon.status()["bdev"]["new"]["size"], 2 << 20);
}

#[test]
fn prune_goes_with_a_renaming_and_never_with_a_refusal() {
    let mut daemon = start(&[RAM, FILE].concat());
    daemon.attach("vdb.sock").fill(1).unwrap();
    daemon.kill().unwrap();
    with_prune(&mut daemon);
    daemon.run(&FILE.replace("vdb.sock", "topology.toml")).unwrap();
    assert_says(&daemon.stdout(), &["ready: 2 devices"]);
    daemon.kill().unwrap();
    daemon.run(&FILE.replace("image", "renamed")).unwrap();
    assert_says(&daemon.stdout(), &["ready: 1 device, control"]);
    daemon.attach("vdb.sock").check(1).unwrap();
}

#[test]
fn prune_spares_what_a_command_has_added_after_a_crash_and_not_after_a_stop() {
    let mut daemon = start(RAM);
    daemon.ok("apply topology.toml --prune");
    daemon.ok("create null extra --size 1M");
    daemon.kill().unwrap();
    with_prune(&mut daemon);
    daemon.restart().unwrap();
    assert_says(&daemon.ok("config"), &["extra"]);
    daemon.terminate().unwrap();
    daemon.restart().unwrap();
    assert!(!daemon.ok("config").contains("extra"));
}

#[test]
fn with_no_record_the_later_of_the_file_and_the_saved_state_wins() {
    let mut daemon = start(RAM);
    daemon.ok("set ram ram --size 2M");
    for (edit, size) in [(None, 2 << 20), (Some("3MiB"), 3 << 20)] {
        daemon.kill().unwrap();
        fs::remove_dir_all(daemon.path("state/applied")).unwrap();
        edit.inspect(|size| daemon.write("topology.toml", RAM.replace("1MiB", size)));
        daemon.restart().unwrap();
        assert_eq!(daemon.status()["bdev"]["ram"]["size"], size);
        assert_eq!(unapplied(&daemon).contains("not applied to bdev.ram"), edit.is_none());
    }
}

#[test]
fn an_upgrade_makes_the_record_that_the_state_directory_lacks() {
    let mut daemon = start(RAM);
    fs::remove_dir_all(daemon.path("state/applied")).unwrap();
    daemon.ok("upgrade --drain-timeout 60s");
    let is_record = |file: fs::DirEntry| file.path().extension().is_some_and(|it| it == "json");
    let record = || {
        Ok(daemon
            .path("state/applied")
            .read_dir()
            .ok()
            .and_then(|all| all.flatten().map(is_record).find(|it| *it)))
    };
    wait_until("the record", WAIT_TIMEOUT, record).unwrap();
    daemon.ok("set ram ram --size 2M");
    daemon.kill().unwrap();
    daemon.run(&[RAM, NEW].concat()).unwrap();
    let bdevs = &daemon.status()["bdev"];
    assert_eq!([&bdevs["ram"]["size"], &bdevs["new"]["size"]], [2 << 20, 1 << 20]);
}
