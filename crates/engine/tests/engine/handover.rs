//! Passing resources to another process, and taking them back.

use std::collections::BTreeSet;
use std::time::Duration;

use engine::KeptSockets;

use crate::fake::{Rig, apply, id};

const STACK: &str = "disk.a = {}\ndisk.b = { on = 'a' }\nvm.b = { on = 'b' }\n";
const SHORT: Duration = Duration::from_millis(20);

#[test]
fn a_start_that_hangs_is_an_obstacle_only_if_it_stands_on_another_resource() {
    for (hung, is_obstacle) in [("disk.a", false), ("disk.b", true)] {
        let (rig, act) = (Rig::declaring(STACK), format!("start {hung}"));
        rig.host.hang(&act);
        rig.engine.restore_all();
        rig.host.await_begun(&act);
        let refusal = rig.engine.session().lock_for_handover(SHORT).err();
        assert_eq!(refusal.map(|it| it.to_string().starts_with(hung)), is_obstacle.then_some(true));
        rig.host.repair();
    }
}

#[test]
fn a_change_that_hangs_is_named() {
    let rig = Rig::running(STACK);
    rig.host.hang("start disk.c");
    let change = rig.change_in_background(apply("disk.c = {}"));
    rig.host.await_begun("start disk.c");
    let refusal = rig.engine.session().lock_for_handover(SHORT).unwrap_err();
    assert!(refusal.to_string().starts_with("disk.c"), "{refusal}");
    rig.host.repair();
    change.join().unwrap().unwrap();
}

#[test]
fn a_stack_is_closed_from_the_top_and_opened_again_from_where_it_failed() {
    let (rig, kept) = (Rig::running(STACK), KeptSockets::new());
    let stack = BTreeSet::from(["disk.a", "disk.b", "vm.b"].map(id));
    let mut session = rig.engine.session();
    session.lock_for_handover(SHORT).unwrap();
    let (states, problems) = session.hand_over(&stack);
    assert!(problems.or(()).is_ok() && states.keys().eq(&stack));
    assert_eq!(rig.host.take_done(), ["stop vm.b", "stop disk.b", "stop disk.a"]);

    rig.host.fail("start disk.b", true);
    let copies = states.iter().map(|(id, state)| (id.clone(), state.try_clone().unwrap()));
    let failure = session.take_over(copies.collect(), &kept).unwrap_err();
    assert!(failure.may_pass && failure.to_string().starts_with("disk.b"), "{failure}");
    rig.host.repair();
    session.take_over(states, &kept).unwrap();
    assert_eq!(rig.host.take_done(), ["start disk.a", "start disk.b", "start vm.b"]);
}

#[test]
fn a_stack_that_outlasts_its_upgrade_stays_locked_and_holds_up_no_other_change() {
    let rig = Rig::running(STACK);
    let mut session = rig.engine.session();
    session.lock_for_handover(SHORT).unwrap();
    let _stack = session.split_off(&[id("vm.b")].into());
    drop(session);
    rig.change(apply("disk.c = {}")).unwrap();
    assert!(rig.engine.session().lock_for_handover(SHORT).is_err());
}
