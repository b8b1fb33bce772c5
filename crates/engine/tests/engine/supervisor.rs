//! Starting what was saved, and retrying what has failed.

use std::thread;
use std::time::Duration;

use engine::ChangeOptions;

use crate::fake::{Rig, TIMEOUT, apply, delete, id, wait_until};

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

#[test]
fn a_start_that_is_abandoned_keeps_its_storage_from_new_users_until_it_ends() {
    let rig = with_hung_disk("disk.file = {}\ndisk.a = { on = 'file' }");
    rig.change(delete("disk.a")).unwrap();
    let error = rig.change(apply("vm.new = { on = 'file' }")).unwrap_err();
    assert!(error.contains("the last user of disk.file still waits for its storage"), "{error}");
    rig.host.repair();
    wait_until("the start to end", || rig.engine.unreleased().is_empty());
    assert_eq!(rig.engine.pins.get::<u32>(&id("disk.a")), None);
    rig.change(apply("vm.new = { on = 'file' }")).unwrap();
}

#[test]
fn a_resource_that_a_refused_change_had_started_is_still_retried() {
    let rig = Rig::declaring("disk.a = {}");
    rig.host.fail("start disk.a", true);
    rig.engine.restore_all();
    assert!(rig.engine.wait_for_starts(TIMEOUT));
    let mut session = rig.engine.session();
    session.lock([id("disk.a")]).unwrap();
    rig.host.repair();
    rig.host.hang("start vm.a");
    let change = thread::spawn(move || {
        session.change(apply("vm.a = { on = 'a' }"), ChangeOptions::default()).is_ok()
    });
    rig.host.await_begun("start vm.a");
    // This has the supervisor look while disk.a runs.
    rig.engine.restore([id("disk.a")]);
    assert!(rig.engine.wait_for_starts(TIMEOUT));
    rig.host.release_to_fail("start vm.a");
    assert!(!change.join().unwrap());
    rig.await_running("disk.a");
}
