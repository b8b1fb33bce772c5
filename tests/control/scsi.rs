//! SCSI controllers in the topology.

use std::os::unix::net::UnixStream;

use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::{Operator, assert_says, start};

const DISKS: &str = "
bdev.a = { kind = 'ram', size = '1M' }
bdev.b = { kind = 'file', path = 'b.raw', size = '1M' }
bdev.c = { kind = 'ram', size = '1M' }
limit.tenant = { iops = 1000 }
[scsi.vm]
socket = 'vm.sock'
";

/// The LUNs that a guest would find.
fn luns(daemon: &Daemon) -> String {
    let stats: Value = serde_json::from_str(&daemon.ok("stats --json")).unwrap();
    let place = |lun: &Value| format!("{}:{}={}", lun["target"], lun["lun"], lun["bdev"]);
    let places: Vec<_> =
        stats["scsi"]["vm"]["luns"].as_array().unwrap().iter().map(place).collect();
    places.join(" ").replace('"', "")
}

fn attach(daemon: &Daemon) -> UnixStream {
    let vm = UnixStream::connect(daemon.path("vm.sock")).unwrap();
    let seen = || Ok((daemon.status()["scsi"]["vm"]["connected"] == true).then_some(()));
    wait_until("the VM", WAIT_TIMEOUT, seen).unwrap();
    vm
}

#[test]
fn luns_come_and_go_under_a_vm_and_the_others_keep_their_places_for_good() {
    let mut daemon = start(&format!("{DISKS}luns = ['a', 'b']"));
    let _vm = attach(&daemon);
    let before = daemon.status()["scsi"]["vm"]["luns"][1].clone();
    daemon.write(
        "topology.toml",
        format!("{DISKS}luns = ['b', {{ bdev = 'c', limit = {{ group = 'tenant' }} }}]"),
    );
    assert_eq!(daemon.ok("apply topology.toml"), "update scsi.vm (luns)\n");
    daemon.ok("delete bdev a");
    assert_says(&daemon.refused("delete limit tenant"), &["in use by scsi.vm"]);
    assert_eq!(daemon.status()["scsi"]["vm"]["connected"], true);
    assert_says(&daemon.ok("status"), &["vm 0:2  c     present, limited  c       0x3"]);

    daemon.kill().unwrap();
    daemon.restart().unwrap();
    assert_eq!(luns(&daemon), "0:1=b 0:2=c");
    assert_eq!(daemon.status()["scsi"]["vm"]["luns"][0], before);
    assert_says(&daemon.ok("stats"), &["vm 0:1"]);
    daemon.write("printed.toml", daemon.ok("config"));
    assert!(!daemon.ok("apply printed.toml --prune").contains("scsi"));
}

#[test]
fn a_lun_moves_or_changes_under_a_vm_only_by_force() {
    let daemon = start(&format!("{DISKS}luns = ['a']"));
    let _vm = attach(&daemon);
    for list in ["[{bdev='a',lun=1}]", "[{bdev='c',lun=0}]", "[{bdev='a',serial='x'}]"] {
        assert_says(&daemon.refused(&format!("set scsi vm --luns {list}")), &["attached VM"]);
    }
    assert_says(
        &daemon.refused("set scsi vm --luns a,d"),
        &["scsi.vm.luns", "no bdev named \"d\""],
    );
    assert_says(&daemon.refused("set scsi vm --queues 255"), &["at most 254"]);
    assert_says(&daemon.refused("create blk x --bdev a --socket x"), &["already used"]);
    assert_eq!(luns(&daemon), "0:0=a");
    daemon.ok("set scsi vm --luns [{bdev='a',target=7}] --force");
    assert_eq!(luns(&daemon), "7:0=a");
}

#[test]
fn a_failed_bdev_leaves_the_other_luns_in_service_and_is_plugged_in_when_repaired() {
    let mut daemon = start(&format!("{DISKS}luns = ['a', 'b', 'c']"));
    daemon.terminate().unwrap();
    std::fs::rename(daemon.path("b.raw"), daemon.path("away.raw")).unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(luns(&daemon), "0:0=a 0:2=c");
    assert_says(&daemon.ok("status"), &["scsi vm: LUN 0:1 is absent until bdev.b runs"]);

    let _vm = attach(&daemon);
    daemon.ok("set file b --path away.raw");
    assert_eq!(luns(&daemon), "0:0=a 0:1=b 0:2=c");
    assert!(!daemon.ok("status").contains("absent"));
}

#[test]
fn a_lun_is_let_go_before_its_file_is_opened_under_another_name() {
    let daemon = start(&format!("{DISKS}luns = ['a', 'b']"));
    let _vm = attach(&daemon);
    let renamed = DISKS.replace("bdev.b", "bdev.d");
    daemon.write("topology.toml", format!("{renamed}luns = ['a', 'd']"));
    daemon.ok("apply topology.toml --prune");
    assert_eq!(luns(&daemon), "0:0=a 0:2=d");
    assert_eq!(daemon.status()["scsi"]["vm"]["connected"], true);
}
