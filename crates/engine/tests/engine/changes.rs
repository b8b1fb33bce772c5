//! One change at a time.

use std::fs;

use crate::fake::{Rig, apply, delete, topology};

const STACK: &str = "disk.low = {}\ndisk.high = { on = 'low' }\nvm.a = { on = 'high' }\n";

#[test]
fn a_stack_starts_from_the_bottom_stops_from_the_top_and_is_there_after_a_restart() {
    let rig = Rig::declaring("");
    rig.change(apply(STACK)).unwrap();
    let starts = ["start disk.low", "start disk.high", "start vm.a"];
    assert_eq!(rig.host.take_done(), starts);
    let (host, rig) = (rig.host.clone(), rig.reopen());
    assert_eq!(host.take_done(), ["stop vm.a", "stop disk.high", "stop disk.low"]);
    assert_eq!(rig.host.take_done(), starts);
}

#[test]
fn a_change_that_fails_takes_back_its_starts_its_pins_and_its_saved_state() {
    let rig = Rig::running(STACK);
    let pins = || fs::read_to_string(rig.dir.path().join("pins.json")).unwrap();
    let before = pins();
    rig.host.fail("start vm.b", false);
    let edit = "disk.high = { on = 'low', version = 1 }\ndisk.new = {}\nvm.b = { on = 'new' }";
    assert_eq!(rig.change(apply(edit)).unwrap_err(), "vm.b: it is broken; repair it");
    assert!(["disk.low", "disk.high", "vm.a"].iter().all(|it| rig.is_running(it)));
    assert_eq!((rig.host.open_count(), pins()), (3, before));
    assert_eq!([&rig.saved(), &rig.engine.declared().topology], [&topology(STACK); 2]);
}

#[test]
fn a_live_key_restarts_nothing() {
    let rig = Rig::running(STACK);
    rig.change(apply("disk.high = { on = 'low', tuning = 1 }")).unwrap();
    assert_eq!(rig.host.take_done(), ["update disk.high", "update vm.a"]);
}

#[test]
fn a_change_calls_no_resource_that_it_does_not_concern() {
    let stack = |n| format!("disk.d{n} = {{ shares = 'pool' }}\nvm.v{n} = {{ on = 'd{n}' }}\n");
    let rig = Rig::running(&((0..200).map(stack).collect::<String>() + "disk.pool = {}"));
    rig.change(apply(&stack(200))).unwrap();
    assert_eq!(rig.host.take_touched(), ["disk.d200", "vm.v200"]);
    rig.change(delete("vm.v7")).unwrap();
    assert_eq!(rig.host.take_touched(), ["vm.v7"]);
}

#[test]
fn a_second_writer_is_refused_although_the_change_does_not_name_the_first() {
    let rig = Rig::running(STACK);
    let error = rig.change(apply("vm.b = { on = 'high' }")).unwrap_err();
    assert!(error.contains("the writable disk.high is already used by vm.a"), "{error}");
}

#[test]
fn a_failed_stack_that_a_file_leaves_as_it_is_does_not_refuse_the_files_other_changes() {
    let rig = Rig::declaring(STACK);
    rig.host.fail("start disk.low", false);
    rig.engine.restore_all();
    assert!(rig.engine.wait_for_starts(crate::fake::TIMEOUT));
    assert_eq!(rig.change(apply(STACK)).unwrap_err(), "disk.low: it is broken; repair it");

    let outcome = rig.change(apply(&format!("{STACK}disk.other = {{}}"))).unwrap();
    assert!(rig.is_running("disk.other"));
    assert_eq!(outcome.warnings[0].to_string(), "disk.high: disk.low has failed; fix that first");

    rig.host.repair();
    rig.change(apply(&format!("{STACK}disk.third = {{}}"))).unwrap();
    assert!(rig.is_running("vm.a"));
}

#[test]
fn a_stopped_engine_refuses_changes() {
    let rig = Rig::running(STACK);
    rig.engine.stop().unwrap();
    assert!(rig.change(delete("vm.a")).unwrap_err().starts_with("the daemon is stopping"));
}
