//! Changes that overlap in time, and storage that hangs.

use std::thread;

use engine::Request;

use crate::fake::{Rig, apply, delete, id, topology};

const TWO: &str = "disk.pool = {}
    disk.a = { shares = 'pool' }\nvm.a = { on = 'a' }
    disk.b = { shares = 'pool' }\nvm.b = { on = 'b' }\n";

#[test]
fn a_start_that_hangs_delays_no_other_change_and_both_are_saved() {
    let rig = Rig::running(TWO);
    rig.host.hang("start disk.slow");
    let slow = rig.change_in_background(apply("disk.slow = { shares = 'pool' }"));
    rig.host.await_begun("start disk.slow");
    rig.change(apply("disk.quick = { shares = 'pool' }")).unwrap();
    rig.change(delete("vm.b")).unwrap();
    assert!(!rig.saved().resources.contains_key(&id("disk.slow")));

    rig.host.repair();
    slow.join().unwrap().unwrap();
    let added = "disk.slow = { shares = 'pool' }\ndisk.quick = { shares = 'pool' }";
    assert_eq!(rig.saved(), topology(&TWO.replace("vm.b = { on = 'b' }", added)));
}

#[test]
fn the_independent_parts_of_one_change_start_side_by_side() {
    let rig = Rig::running("");
    let acts = ["start disk.a", "start disk.b", "start disk.c"];
    acts.iter().for_each(|act| rig.host.hang(act));
    let change = rig.change_in_background(apply("disk.a = {}\ndisk.b = {}\ndisk.c = {}"));
    acts.iter().for_each(|act| rig.host.await_begun(act));
    rig.host.repair();
    assert_eq!(change.join().unwrap().unwrap().changes.len(), 3);
}

#[test]
fn a_file_that_names_a_stuck_resource_and_leaves_it_as_it_is_is_applied() {
    let rig = Rig::running(TWO);
    rig.host.hang("update disk.a");
    let stuck = rig.change_in_background(Request::Set {
        id: id("disk.a"),
        kind: None,
        keys: toml::from_str("tuning = 1").unwrap(),
    });
    rig.host.await_begun("update disk.a");
    let outcome = rig.change(apply(&format!("{TWO}disk.c = {{ shares = 'pool' }}"))).unwrap();
    assert_eq!(outcome.changes[0].to_string(), "create disk.c");
    assert!(outcome.warnings[0].to_string().starts_with("disk.a: it is busy"));
    rig.host.repair();
    stuck.join().unwrap().unwrap();
}

#[test]
fn a_file_whose_new_disk_hangs_keeps_none_of_its_other_resources_locked() {
    let rig = Rig::running(TWO);
    rig.host.hang("start disk.c");
    let file = rig.change_in_background(apply(&format!("{TWO}disk.c = {{ shares = 'pool' }}")));
    rig.host.await_begun("start disk.c");
    rig.change(apply("vm.a = { on = 'a', tuning = 1 }")).unwrap();
    rig.change(delete("vm.b")).unwrap();
    rig.host.repair();
    assert_eq!(file.join().unwrap().unwrap().changes.len(), 1);
    let kept = TWO.replace("on = 'a'", "on = 'a', tuning = 1");
    assert_eq!(
        rig.saved(),
        topology(&kept.replace("vm.b = { on = 'b' }", "disk.c = { shares = 'pool' }"))
    );
}

#[test]
fn a_change_waits_for_one_under_it_and_then_sees_its_result() {
    let rig = Rig::running("");
    rig.host.hang("start disk.a");
    let first = rig.change_in_background(apply("disk.a = {}"));
    rig.host.await_begun("start disk.a");
    let second = rig.change_in_background(apply("disk.a = {}\nvm.a = { on = 'a' }"));
    rig.host.repair();
    first.join().unwrap().unwrap();
    second.join().unwrap().unwrap();
    assert_eq!(rig.host.take_done(), ["start disk.a", "start vm.a"]);
}

#[test]
fn of_two_writers_that_come_at_once_only_one_gets_the_disk() {
    let rig = Rig::running("disk.a = {}");
    rig.host.hang("start vm.first");
    let first = rig.change_in_background(apply("vm.first = { on = 'a' }"));
    rig.host.await_begun("start vm.first");
    let second = rig.change_in_background(apply("vm.second = { on = 'a' }"));
    thread::sleep(std::time::Duration::from_millis(50));
    rig.host.repair();
    first.join().unwrap().unwrap();
    assert!(second.join().unwrap().unwrap_err().contains("already used by vm.first"));
    assert_eq!(rig.host.attempts("start vm.second"), 0);
}

#[test]
fn a_stop_that_hangs_keeps_its_storage_from_new_users_and_delays_nothing_else() {
    let rig = Rig::running(TWO);
    rig.host.hang("stop vm.a");
    let deletion = rig.change_in_background(delete("vm.a"));
    rig.host.await_begun("stop vm.a");
    rig.change(delete("vm.b")).unwrap();

    let error = rig.change(apply("vm.a = { on = 'a', version = 1 }")).unwrap_err();
    assert!(error.contains("the last user of disk.a still waits for its storage"), "{error}");
    assert!(deletion.join().unwrap().unwrap().warnings[0].message.contains("in the background"));
    rig.host.repair();
    crate::fake::wait_until("the stop", || rig.engine.unreleased().is_empty());
    rig.change(apply("vm.a = { on = 'a' }")).unwrap();
}

#[test]
fn at_shutdown_a_stop_that_hangs_keeps_no_other_stack_open() {
    let rig = Rig::running(TWO);
    rig.host.hang("stop vm.a");
    thread::scope(|scope| {
        let stopping = scope.spawn(|| rig.engine.stop());
        rig.host.await_done("stop disk.b");
        crate::fake::wait_until("only vm.a to be busy", || {
            rig.engine.busy() == [id("vm.a")].into()
        });
        assert_eq!(rig.host.attempts("stop disk.a") + rig.host.attempts("stop disk.pool"), 0);
        rig.host.repair();
        stopping.join().unwrap().unwrap();
    });
    assert_eq!(rig.host.open_count(), 0);
}

#[test]
fn after_random_changes_from_many_threads_what_is_saved_is_what_runs() {
    let rig = Rig::running("disk.pool = {}");
    rig.host.fail("start vm.v0", false);
    let request = |rng: &mut fastrand::Rng| {
        let (n, m, version) = (rng.u8(..4), rng.u8(..4), rng.u8(..3));
        match rng.u8(..12) {
            0..3 => apply(&format!("disk.d{n} = {{ shares = 'pool', version = {version} }}")),
            3..6 => apply(&format!("vm.v{n} = {{ on = 'd{m}', tuning = {version} }}")),
            6 => apply(&format!("disk.pool = {{ tuning = {version} }}")),
            7..10 => delete(&format!("vm.v{n}")),
            _ => delete(&format!("disk.d{n}")),
        }
    };
    let made = thread::scope(|scope| {
        let (rig, request) = (&rig, &request);
        let run = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            scope.spawn(move || (0..60).filter(|_| rig.change(request(&mut rng)).is_ok()).count())
        };
        let threads: Vec<_> = (0..4).map(run).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>()
    });
    assert!(made > 40, "{made}");
    let saved = rig.saved();
    assert_eq!(saved, rig.engine.declared().topology);
    assert!(saved.resources.keys().eq(rig.engine.instances().keys()));
    assert_eq!(rig.host.open_count(), saved.resources.len());
}

#[test]
fn a_base_that_is_deleted_and_still_closing_keeps_its_storage_from_new_users() {
    let rig = Rig::running("disk.file = {}\ndisk.old = { on = 'file' }");
    rig.host.hang("stop disk.old");
    let deletion = rig.change_in_background(delete("disk.old"));
    rig.host.await_begun("stop disk.old");
    rig.change(apply("disk.other = {}")).unwrap();

    let error = rig.change(apply("disk.new = { on = 'file' }")).unwrap_err();
    assert!(error.contains("the last user of disk.file still waits for its storage"), "{error}");
    assert_eq!(rig.host.attempts("start disk.new"), 0);
    rig.host.repair();
    deletion.join().unwrap().unwrap();
}
