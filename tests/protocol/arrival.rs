//! A guest that arrives by migration or restore, at the disk that it left or at another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bdev::{Bdev, BlockSize, Fault, IoError, OnError, Op, Ram};
use conformance::User;
use driver::{Buffer, INDIRECT};
use vhost_target::Refusal;

use crate::LAYOUTS;
use crate::handover::hand_over;
use crate::target::{DISK_SIZE, Seen, Target, one_core, ram};
use crate::vmm::*;

/// A sector that is sampled only because the guest has written it.
const FAR: u64 = 20_001;

fn boot(target: &Target, features: u64) -> Vmm {
    let mut vmm = Vmm::boot(&target.socket(), features);
    assert_eq!(vmm.write(FAR, &[7; 512]).0, S_OK);
    vmm
}

/// A disk of `size` bytes whose sector [`FAR`] is full of `byte`.
fn disk_with(byte: u8, size: u64) -> Arc<dyn Bdev> {
    let disk = Arc::new(Ram::new(size, BlockSize::B512).unwrap());
    User::new(&*disk, false).write(FAR * 512, &[byte; 512]).unwrap();
    disk
}

/// Offers a write, and shows that it waits although the ring is drained.
#[track_caller]
fn assert_waits(vmm: &mut Vmm, target: &Target, refusal: Refusal) {
    if vmm.status(1) != UNTOUCHED {
        vmm.put(DATA + 4096, &[9; 512]);
        vmm.submit(0, 1, header(T_OUT, 3), &[Buffer::readable(DATA + 4096, 512)]);
    }
    target.wait_for_refusal(refusal);
    vmm.share_memory();
    assert_eq!((vmm.status(1), target.server.stats().writes.count), (UNTOUCHED, 0));
}

#[track_caller]
fn assert_goes_on(vmm: &mut Vmm) {
    vmm.reap(0);
    assert_eq!((vmm.status(1), vmm.read(3, 512)), (S_OK, vec![9; 512]));
}

#[test]
fn a_copy_is_served_even_if_it_has_grown_and_so_is_the_disk_after_a_cancelled_migration() {
    for layout in LAYOUTS {
        let (source, copy) = (Target::new(), Target::on(disk_with(7, 2 * DISK_SIZE)));
        let mut vmm = boot(&source, layout);
        vmm.add_ring();
        vmm.start_logging();
        let bases = vmm.stop_rings();
        vmm.start_rings(&bases);
        assert_eq!(vmm.read(FAR, 512), [7; 512]);
        vmm.migrate(&copy.socket());
        assert_eq!(vmm.read(FAR, 512), [7; 512]);
    }
}

#[test]
fn a_guest_waits_at_another_disk_through_a_handover_a_restart_and_a_migration_until_it_has_its_own()
{
    for layout in LAYOUTS {
        let (own, other) = (ram(), disk_with(6, DISK_SIZE));
        let [source, first, second, third, last] =
            [&own, &other, &other, &other, &own].map(|it| Target::on(it.clone()));
        let mut vmm = boot(&source, layout);
        let inflight = vmm.migrate(&first.socket());
        assert_waits(&mut vmm, &first, Refusal::Different);
        let (upgraded, frozen) = hand_over(&first, other.clone());
        assert_waits(&mut vmm, &upgraded, Refusal::Different);
        drop((first, frozen, upgraded));
        vmm.recover(&second.socket(), &inflight);
        assert_waits(&mut vmm, &second, Refusal::Different);
        vmm.migrate(&third.socket());
        assert_waits(&mut vmm, &third, Refusal::Different);
        vmm.migrate(&last.socket());
        assert_goes_on(&mut vmm);
    }
}

#[test]
fn the_operator_can_have_a_refused_guests_requests_fail_or_let_it_in() {
    let failing = Target::with(ram(), &one_core(), |blk| blk.on_error(OnError::Fail));
    let (source, waiting) = (Target::new(), Target::new());
    let mut vmm = boot(&source, 0);
    vmm.migrate(&failing.socket());
    assert_eq!(vmm.run(T_IN, FAR, &[Buffer::writable(DATA, 512)]).0, S_IOERR);
    vmm.migrate(&waiting.socket());
    assert_waits(&mut vmm, &waiting, Refusal::Different);
    waiting.server.set_verify_disk(false);
    assert_goes_on(&mut vmm);
}

#[test]
fn the_first_blocks_the_size_and_a_content_id_each_tell_a_disk_from_the_guests_own() {
    let relabelled = disk_with(7, DISK_SIZE);
    User::new(&*relabelled, false).write(1024, &[1; 512]).unwrap();
    let with_id =
        |id| Arc::new(Seen { content_id: Some(id), ..Seen::of(&disk_with(7, DISK_SIZE)) });
    for (disk, refusal) in [
        (relabelled, Refusal::Different),
        (disk_with(7, DISK_SIZE - 512), Refusal::Smaller(DISK_SIZE)),
        (with_id(2), Refusal::Different),
    ] {
        let (source, destination) = (Target::on(with_id(1)), Target::on(disk));
        let mut vmm = boot(&source, 0);
        vmm.migrate(&destination.socket());
        assert_waits(&mut vmm, &destination, refusal);
    }
}

#[test]
fn a_guest_that_was_saved_while_paused_is_refused_a_disk_that_was_used_since() {
    for is_used in [false, true] {
        let target = Target::new();
        let mut vmm = boot(&target, 0);
        let (bases, parking) = (vmm.stop_rings(), Target::new());
        vmm.reconnect(&parking.socket());
        target.wait_for("the hang-up", |status| !status.connected);
        if is_used {
            Vmm::boot(&target.socket(), 0).write(FAR + 999, &[1; 512]);
            target.wait_for("the hang-up", |status| !status.connected);
        }
        vmm.restore(&target.socket(), &bases);
        if is_used {
            target.wait_for_refusal(Refusal::Different);
        } else {
            assert_eq!(vmm.read(FAR, 512), [7; 512]);
        }
    }
}

#[test]
fn the_last_writes_are_still_known_after_a_handover_and_after_an_earlier_migration() {
    let disk = ram();
    let (first, second, blank) =
        (Target::on(disk.clone()), Target::on(disk.clone()), Target::new());
    let mut vmm = boot(&first, 0);
    let (_upgraded, frozen) = hand_over(&first, disk);
    drop((first, frozen));
    vmm.migrate(&second.socket());
    vmm.read(0, 512);
    vmm.migrate(&blank.socket());
    assert_waits(&mut vmm, &blank, Refusal::Different);
}

#[test]
fn a_check_that_has_passed_is_not_made_again_after_a_crash() {
    let disk = ram();
    let [source, crashing, next] = Target::sharing(&disk);
    let mut vmm = boot(&source, 0);
    let inflight = vmm.migrate(&crashing.socket());
    vmm.write(FAR, &[8; 512]);
    let frozen = crashing.cores.freeze(rig::WAIT_TIMEOUT).unwrap();
    vmm.recover(&next.socket(), &inflight);
    assert_eq!(vmm.read(FAR, 512), [8; 512]);
    drop((next, frozen));
}

#[test]
fn a_split_ring_that_is_full_of_held_writes_still_carries_the_token() {
    let (source, blank) = (Target::new(), Target::new());
    let mut vmm = boot(&source, INDIRECT);
    source.fail_changes(IoError::NoSpace);
    vmm.memory.write(guest_mem::GuestAddr(HEADERS), &header(T_FLUSH, 0)).unwrap();
    let chain = [Buffer::readable(HEADERS, 16), Buffer::writable(HEADERS + 16, 1)];
    let table = vmm.rings[0].driver.table(DATA, &chain);
    (0..RING_SIZE).for_each(|_| _ = vmm.offer(0, &[table]));
    let bases = vmm.stop_rings();
    vmm.restore(&blank.socket(), &bases);
    blank.wait_for_refusal(Refusal::Different);
}

#[test]
fn a_guest_does_not_go_on_elsewhere_with_writes_that_could_not_be_flushed() {
    for has_flushed in [false, true] {
        let disk = ram();
        let shared = || Target::on(Arc::new(Seen { is_exclusive: false, ..Seen::of(&disk) }));
        let (source, destination) = (shared(), shared());
        let mut vmm = Vmm::boot(&source.socket(), 0);
        vmm.write(FAR, &[7; 512]);
        if has_flushed {
            vmm.run(T_FLUSH, 0, &[]);
        }
        source.fail_changes(IoError::Unavailable);
        let bases = vmm.stop_rings();
        vmm.start_rings(&bases);
        assert_eq!(vmm.read(FAR, 512), [7; 512], "a pause is no migration");
        let bases = vmm.stop_rings();
        vmm.restore(&destination.socket(), &bases);
        if has_flushed {
            vmm.assert_works();
        } else {
            assert_waits(&mut vmm, &destination, Refusal::Unflushed);
        }
    }
}

#[test]
fn a_disk_that_cannot_be_read_on_arrival_is_checked_once_it_can() {
    let disk = ram();
    let [source, destination] = Target::sharing(&disk);
    let mut vmm = boot(&source, 0);
    let lost = Fault::Fail(IoError::Unavailable);
    destination.faults.set_rule(move |request| (request.op() == Op::Read).then_some(lost));
    vmm.migrate(&destination.socket());
    assert_waits(&mut vmm, &destination, Refusal::Unreadable(IoError::Unavailable));
    destination.faults.heal();
    assert_goes_on(&mut vmm);
}

#[test]
fn a_guest_that_was_only_paused_goes_on_with_a_disk_that_others_write_also_after_a_handover() {
    let disk = ram();
    let old = Target::on(disk.clone());
    let mut vmm = boot(&old, 0);
    let bases = vmm.stop_rings();
    User::new(&*disk, false).write(FAR * 512, &[8; 512]).unwrap();
    let (_new, frozen) = hand_over(&old, disk);
    vmm.start_rings(&bases);
    assert_eq!(vmm.read(FAR, 512), [8; 512]);
    drop((old, frozen));
}

#[test]
fn a_guest_that_waits_goes_on_when_it_reconnects_to_its_own_disk() {
    let ([source, repaired], other) = (Target::sharing(&ram()), Target::new());
    let mut vmm = boot(&source, 0);
    let inflight = vmm.migrate(&other.socket());
    assert_waits(&mut vmm, &other, Refusal::Different);
    drop(other);
    vmm.recover(&repaired.socket(), &inflight);
    assert_goes_on(&mut vmm);
    assert_eq!(vmm.run(T_FLUSH, 0, &[]).0, S_OK);
}

#[test]
fn a_paused_guest_that_reconnects_is_served_a_copy_of_its_disk_and_gets_errors_from_any_other() {
    for (byte, status, refusal) in [(7, S_OK, None), (0, S_IOERR, Some(Refusal::Replaced))] {
        let (original, other) = (Target::new(), Target::on(disk_with(byte, DISK_SIZE)));
        let mut vmm = boot(&original, 0);
        let inflight = vmm.keep_inflight(1);
        vmm.stop_rings();
        vmm.recover(&other.socket(), &inflight);
        assert_eq!(vmm.write(FAR, &[8; 512]).0, status);
        assert_eq!(other.server.stats().refusal, refusal);
    }
}

#[test]
fn a_paused_guest_can_be_given_a_clone_of_its_volume() {
    let volume = || Arc::new(Seen { content_id: Some(1), ..Seen::of(&disk_with(7, DISK_SIZE)) });
    let [original, clone] = [(); 2].map(|()| Target::on(volume()));
    let mut vmm = boot(&original, 0);
    let inflight = vmm.keep_inflight(1);
    vmm.stop_rings();
    vmm.recover(&clone.socket(), &inflight);
    assert_eq!(vmm.read(FAR, 512), [7; 512]);
}

#[test]
fn the_cache_of_shared_storage_is_dropped_before_a_guest_boots_and_not_at_a_pause_or_a_handover() {
    for (is_exclusive, drops) in [(false, 1), (true, 0)] {
        let disk = Arc::new(Seen { is_exclusive, ..Seen::of(&ram()) });
        let old = Target::on(disk.clone());
        let mut vmm = boot(&old, 0);
        assert_eq!(disk.cache_drops.load(Relaxed), drops);
        let bases = vmm.stop_rings();
        vmm.start_rings(&bases);
        let (_new, frozen) = hand_over(&old, disk.clone());
        assert_eq!((vmm.read(FAR, 512), disk.cache_drops.load(Relaxed)), (vec![7; 512], drops));
        drop((old, frozen));
    }
}
