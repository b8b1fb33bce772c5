//! Starting what was saved, and retrying what has failed.

use std::time::Duration;

use crate::fake::{Rig, TIMEOUT, apply, delete, wait_until};

const TWO: &str = "disk.a = {}\nvm.a = { on = 'a' }\ndisk.b = {}\nvm.b = { on = 'b' }\n";

fn with_hung_disk(text: &str) -> Rig {
    let rig = Rig::declaring(text);
    rig.host.hang("start disk.a");
    rig.engine.restore_all();
    rig.host.await_begun("start disk.a");
    rig
}

#[test]
fn a_start_that_hangs_delays_only_what_stands_on_it_and_status_says_so() {
    let rig = with_hung_disk(&format!(
        "{TWO}disk.c = {{}}\nvm.both = {{ optional = ['x', 'c'] }}\ndisk.x = {{ shares = 'a' }}"
    ));
    rig.await_running("vm.b");
    assert!(!rig.engine.wait_for_starts(Duration::from_millis(10)));
    rig.await_running("vm.both");
    assert_eq!([rig.status("disk.a", "state"), rig.status("vm.a", "state")], ["starting"; 2]);
    assert!(rig.status("disk.a", "error").starts_with("it has been starting for"));
    assert!(rig.status("vm.a", "error").starts_with("it waits for disk.a to start"));

    rig.host.repair();
    assert!(rig.engine.wait_for_starts(TIMEOUT));
    assert!(rig.is_running("vm.a"));
    rig.host.await_done("update vm.both");
}

#[test]
fn a_hundred_starts_that_hang_keep_no_other_waiting() {
    let hung = (0..100).map(|n| format!("disk.a{n} = {{}}\n"));
    let rig = Rig::declaring(&(hung.collect::<String>() + "disk.z = {}\nvm.z = { on = 'z' }"));
    (0..100).for_each(|n| rig.host.hang(&format!("start disk.a{n}")));
    rig.engine.restore_all();
    rig.await_running("vm.z");
    rig.change(apply("disk.x = {}\ndisk.y = {}")).unwrap();
    rig.host.repair();
}

#[test]
fn a_failure_that_may_pass_is_retried_and_any_other_is_not() {
    let rig = Rig::declaring(TWO);
    rig.host.fail("start disk.a", true);
    rig.host.fail("start disk.b", false);
    rig.engine.restore_all();
    assert!(rig.engine.wait_for_starts(TIMEOUT));
    assert_eq!(rig.status("vm.a", "error"), "disk.a has failed; fix that first");
    wait_until("a retry", || rig.host.attempts("start disk.a") > 1);
    rig.host.repair();
    rig.await_running("vm.a");
    assert_eq!(
        (rig.host.attempts("start disk.b"), rig.status("vm.b", "state")),
        (1, "failed".into())
    );
}

#[test]
fn a_resource_whose_start_hangs_can_be_deleted_and_is_stopped_if_it_ever_starts() {
    let rig = with_hung_disk(TWO);
    rig.await_running("vm.b");
    rig.change(delete("vm.a")).unwrap();
    rig.change(delete("disk.a")).unwrap();
    assert!(rig.change(apply("disk.a = {}")).unwrap_err().contains("still waits for its storage"));
    rig.host.repair();
    rig.host.await_done("stop disk.a");
    assert!(!rig.is_running("disk.a"));
}

#[test]
fn a_file_is_applied_while_one_of_its_unchanged_disks_hangs() {
    let rig = with_hung_disk(TWO);
    let outcome = rig.change(apply(&format!("{TWO}disk.c = {{}}"))).unwrap();
    assert!(rig.is_running("disk.c") && rig.is_running("vm.b"));
    assert!(outcome.warnings[0].to_string().starts_with("disk.a: it is busy"));
    rig.host.repair();
    rig.await_running("vm.a");
}

#[test]
fn shutdown_does_not_wait_for_a_start_that_hangs() {
    let rig = with_hung_disk(TWO);
    rig.await_running("vm.b");
    rig.engine.stop().unwrap();
    assert_eq!(rig.host.open_count(), 0);
    rig.host.repair();
    rig.host.await_done("stop disk.a");
}
