//! Requests that are held while storage is full or out of reach, whatever the VMM does meanwhile.

use std::collections::BTreeSet;
use std::sync::mpsc;

use bdev::{Fault, IoError, OnError, Op};
use conformance::User;
use driver::{Buffer, EVENT_IDX, IN_ORDER, PACKED};
use vhost::vhost_user::VhostUserFrontend;

use crate::LAYOUTS;
use crate::handover::{hand_over, with_log};
use crate::migration::PAGE;
use crate::target::{Target, ram};
use crate::vmm::*;

const FEATURES: [u64; 4] = [EVENT_IDX, PACKED, IN_ORDER, PACKED | IN_ORDER];

/// Three writes and a flush, which wait while reads overtake them and reuse their places in the ring.
struct Held(BTreeSet<u16>);

impl Held {
    fn offer(vmm: &mut Vmm, target: &Target, cause: IoError) -> Self {
        (0..41).for_each(|_| _ = vmm.read(0, 512));
        target.fail_changes(cause);
        let mut ids = BTreeSet::from([vmm.submit(0, 4, header(T_FLUSH, 0), &[])]);
        for nth in 1..=3_u8 {
            let (slot, data) = (u64::from(nth), DATA + u64::from(nth) * PAGE);
            vmm.put(data, &[nth; 512]);
            let halves = [Buffer::readable(data, 256), Buffer::readable(data + 256, 256)];
            ids.insert(vmm.submit(0, slot, header(T_OUT, slot), &halves));
        }
        target.wait_for_hold(Some(cause));
        if vmm.features & IN_ORDER == 0 {
            (0..50).for_each(|_| _ = vmm.read(0, 512));
        } else {
            ids.insert(vmm.submit(0, 5, header(T_IN, 0), &[Buffer::writable(DATA, 512)]));
        }
        Self(ids)
    }

    #[track_caller]
    fn assert_unanswered(&self, vmm: &mut Vmm) {
        assert_eq!([1, 2, 3, 4].map(|slot| vmm.status(slot)), [UNTOUCHED; 4]);
        assert_eq!(vmm.rings[0].driver.take(), None);
    }

    #[track_caller]
    fn assert_completes(self, vmm: &mut Vmm) {
        assert_eq!(self.0.iter().map(|_| vmm.reap(0).id).collect::<BTreeSet<_>>(), self.0);
        assert_eq!([1, 2, 3, 4].map(|slot| vmm.status(slot)), [S_OK; 4]);
        assert_eq!(vmm.read(1, 1536), [[1; 512], [2; 512], [3; 512]].concat());
        vmm.assert_works();
    }
}

#[test]
fn requests_wait_for_space_and_for_a_server_and_then_go_on_by_themselves() {
    for cause in [IoError::NoSpace, IoError::Unavailable] {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), 0);
        let held = Held::offer(&mut vmm, &target, cause);
        held.assert_unanswered(&mut vmm);
        target.faults.heal();
        held.assert_completes(&mut vmm);
        target.wait_for_hold(None);
        assert_eq!((target.server.stats().errors, target.server.status().last_error), (0, None));
    }
}

#[test]
fn a_timeout_that_the_user_has_set_fails_the_request() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    target.fail_changes(IoError::TimedOut);
    assert_eq!(vmm.write(0, &[1; 512]).0, S_IOERR);
}

#[test]
fn choosing_to_fail_ends_a_hold_and_keeps_lower_layers_from_waiting() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let held = Held::offer(&mut vmm, &target, IoError::NoSpace);
    target.server.set_on_error(OnError::Fail);
    held.0.iter().for_each(|_| _ = vmm.reap(0));
    assert_eq!([1, 2, 3, 4].map(|slot| vmm.status(slot)), [S_IOERR; 4]);

    let (announce, seen) = mpsc::channel();
    target.faults.set_rule(move |request| announce.send(request.is_failfast()).ok().and(None));
    vmm.read(0, 512);
    target.server.set_on_error(OnError::Wait);
    vmm.read(0, 512);
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [true, false]);
}

#[test]
fn held_requests_outlast_a_pause_a_change_of_memory_and_a_handover_with_or_without_a_log() {
    for (features, has_log) in FEATURES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let old = Target::new();
        let mut vmm =
            if has_log { with_log(&old, features) } else { Vmm::boot(&old.socket(), features) };
        let held = Held::offer(&mut vmm, &old, IoError::NoSpace);
        let bases = vmm.stop_rings();
        held.assert_unanswered(&mut vmm);
        vmm.start_rings(&bases);
        old.wait_for_hold(Some(IoError::NoSpace));
        vmm.share_memory();
        let (new, frozen) = hand_over(&old, old.faults.clone());
        new.wait_for_hold(Some(IoError::NoSpace));
        held.assert_unanswered(&mut vmm);
        old.faults.heal();
        held.assert_completes(&mut vmm);
        drop((old, frozen));
    }
}

#[test]
fn held_requests_migrate_with_their_guest_in_the_pages_that_the_dirty_log_names() {
    for features in FEATURES {
        let disk = ram();
        let [source, destination] = Target::sharing(&disk);
        let mut vmm = with_log(&source, features);
        let held = Held::offer(&mut vmm, &source, IoError::Unavailable);
        let log = vmm.start_logging();
        source.wait_for_hold(Some(IoError::Unavailable));
        log.take();
        let copied = [0, 1, 2].map(|page| (page, vmm.get(page * PAGE, PAGE)));
        let bases = vmm.stop_rings();
        let marked = log.take();
        for (page, bytes) in copied {
            assert!(marked.contains(&page) || vmm.get(page * PAGE, PAGE) == bytes, "page {page}");
        }
        vmm.restore(&destination.socket(), &bases);
        held.assert_completes(&mut vmm);
    }
}

#[test]
fn a_stop_fails_no_held_request_and_the_next_back_end_completes_them() {
    for features in FEATURES {
        let disk = ram();
        let [old, new] = Target::sharing(&disk);
        let mut vmm = Vmm::connect(&old.socket(), BASIC | features);
        let inflight = vmm.keep_inflight(1);
        vmm.add_ring();
        let held = Held::offer(&mut vmm, &old, IoError::Unavailable);
        old.server.stop().unwrap();
        held.assert_unanswered(&mut vmm);
        vmm.recover(&new.socket(), &inflight);
        held.assert_completes(&mut vmm);
    }
}

#[test]
fn a_write_that_is_held_when_its_driver_resets_or_leaves_never_lands() {
    for (layout, leaves) in LAYOUTS.into_iter().zip([false, true]) {
        let disk = ram();
        let target = Target::on(disk.clone());
        let mut vmm = Vmm::boot(&target.socket(), layout);
        Held::offer(&mut vmm, &target, IoError::NoSpace);
        if !leaves {
            vmm.frontend.reset_device().unwrap();
            target.faults.heal();
        }
        drop(vmm);
        target.wait_for("the hang-up", |status| !status.connected);
        target.faults.heal();
        Vmm::boot(&target.socket(), layout).assert_works();
        target.server.stop().unwrap();
        assert_eq!(User::new(&*disk, false).read(512, 1536), Ok(vec![0; 1536]));
    }
}

#[test]
fn a_flush_that_has_failed_behind_a_held_write_is_not_made_good_by_a_pause() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), IN_ORDER);
    target.faults.set_rule(|request| match request.op() {
        Op::Write => Some(Fault::Fail(IoError::NoSpace)),
        Op::Flush => Some(Fault::Fail(IoError::WritesLost)),
        _ => None,
    });
    vmm.submit(0, 1, header(T_OUT, 0), &[Buffer::readable(DATA, 512)]);
    vmm.submit(0, 2, header(T_FLUSH, 0), &[]);
    target.wait_for("the flush", |_| target.server.stats().errors == 1);
    let bases = vmm.stop_rings();
    target.faults.heal();
    vmm.start_rings(&bases);
    (0..2).for_each(|_| _ = vmm.reap(0));
    assert_eq!([vmm.status(1), vmm.status(2)], [S_OK, S_IOERR]);
}
