//! Rate limits and interrupt coalescing. Only lower bounds on time are asserted.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bdev::{Cipher, Crypt};
use driver::Buffer;
use executor::PollMode;
use vhost::VhostBackend;
use vhost_target::{Cores, Direction, Limit};

use crate::requests::extent;
use crate::target::{Target, one_core, ram};
use crate::vmm::*;

const MS: Duration = Duration::from_millis(1);

fn iops(direction: Direction, rate: u64) -> Limit {
    Limit::requests(direction, rate.try_into().unwrap(), Duration::ZERO)
}

fn limited(cores: &Cores, limit: &Limit) -> (Target, Vmm) {
    let target = Target::with(ram(), cores, |blk| blk.limits(std::slice::from_ref(limit)));
    let vmm = Vmm::boot(&target.socket(), 0);
    (target, vmm)
}

fn start_writes(vmm: &mut Vmm, count: u64) {
    for slot in 1..=count {
        vmm.submit(0, slot, header(T_OUT, slot), &[Buffer::readable(DATA, 512)]);
    }
}

/// One write is done, and `waiting` more need a second each.
fn backlog(waiting: u64) -> (Target, Vmm) {
    let (target, mut vmm) = limited(&one_core(), &iops(Direction::Writes, 1));
    start_writes(&mut vmm, waiting + 1);
    vmm.reap(0);
    target.wait_for("the backlog", |_| target.server.stats().throttled == waiting);
    (target, vmm)
}

#[test]
fn disks_on_different_cores_share_one_limit() {
    let cores = Cores::start(&executor::allowed_cpus().unwrap(), PollMode::Adaptive).unwrap();
    let (start, group) = (Instant::now(), iops(Direction::Both, 200));
    let mut disks = [(); 2].map(|()| limited(&cores, &group));
    disks.iter_mut().for_each(|(_, vmm)| start_writes(vmm, 30));
    disks.iter_mut().for_each(|(_, vmm)| (0..30).for_each(|_| _ = vmm.reap(0)));
    // 59 gaps of 5 ms, less the burst.
    assert!(start.elapsed() >= 285 * MS, "{:?}", start.elapsed());
}

#[test]
fn waiting_writes_hold_up_neither_reads_nor_flushes_nor_a_neighbour() {
    let (target, mut vmm) = backlog(40);
    let neighbour = Target::with(ram(), &target.cores, |blk| blk);
    Vmm::boot(&neighbour.socket(), 0).assert_works();
    vmm.submit(0, 50, header(T_IN, 0), &[Buffer::writable(DATA + 512, 512)]);
    vmm.submit(0, 51, header(T_FLUSH, 0), &[]);
    target.wait_for("both", |_| [vmm.status(50), vmm.status(51)] == [S_OK; 2]);
    assert_eq!(vmm.status(41), UNTOUCHED);
}

#[test]
fn zeroes_count_against_a_limit_on_bytes_only_where_they_are_encrypted() {
    let key: Vec<u8> = (0..32).collect();
    let crypt = Crypt::options().open(ram(), Cipher::AesXtsPlain64, &key).unwrap();
    for (bdev, waits) in [(ram(), false), (Arc::new(crypt), true)] {
        let limit = Limit::bytes(Direction::Writes, 1024.try_into().unwrap(), 1000 * MS);
        let target = Target::with(bdev, &one_core(), |blk| blk.limits(&[limit]));
        let mut vmm = Vmm::boot(&target.socket(), 0);
        assert_eq!(extent(&mut vmm, T_WRITE_ZEROES, 0, 2048, 0), (S_OK, 1));
        start_writes(&mut vmm, 1);
        let stats = || target.server.stats();
        target.wait_for("the write", |_| stats().throttled + stats().writes.count > 0);
        assert_eq!(stats().throttled, u64::from(waits));
    }
}

#[test]
fn a_core_sleeps_while_requests_wait() {
    let (target, _vmm) = backlog(40);
    let busy = || target.cores.status()[0].busy;
    let is_quiet = |_: &_| {
        let before = (busy(), target.cores.status()[0].sleeps);
        sleep(50 * MS);
        before == (busy(), target.cores.status()[0].sleeps)
    };
    target.wait_for("a stretch without work", is_quiet);
    assert!(target.server.stats().writes.count < 41);
}

#[test]
fn limits_change_again_and_again_under_waiting_requests() {
    let (target, mut vmm) = backlog(40);
    for rate in [2, 1, 3, 100_000] {
        target.server.set_limits(&[iops(Direction::Both, rate)]);
    }
    target.wait_for("the backlog to go", |_| target.server.stats().writes.count == 41);
    (0..40).for_each(|_| _ = vmm.reap(0));
    target.server.set_limits(&[]);
    vmm.assert_works();
}

#[test]
fn a_drain_does_not_wait_for_a_limit_and_cannot_be_used_to_escape_it() {
    let (target, mut vmm) = backlog(40);
    assert_eq!(vmm.frontend.get_vring_base(0).unwrap(), 41);
    (0..40).for_each(|_| _ = vmm.reap(0));

    vmm.start_ring(0, 41);
    start_writes(&mut vmm, 10);
    sleep(20 * MS);
    assert_eq!(vmm.frontend.get_vring_base(0).unwrap(), 41);

    vmm.start_ring(0, 41);
    target.server.set_limits(&[]);
    (0..10).for_each(|_| _ = vmm.reap(0));
}

#[test]
fn a_drain_is_paid_for_by_its_own_disk_and_does_not_stop_the_rest_of_its_group() {
    let (cores, group) = (one_core(), iops(Direction::Writes, 5));
    let [(target, mut vmm), (_other, mut neighbour)] = [(); 2].map(|()| limited(&cores, &group));
    start_writes(&mut vmm, 41);
    target.wait_for("the backlog", |_| target.server.stats().throttled >= 40);
    assert_eq!(vmm.frontend.get_vring_base(0).unwrap(), 41);
    (0..41).for_each(|_| _ = vmm.reap(0));

    vmm.start_ring(0, 41);
    start_writes(&mut vmm, 1);
    start_writes(&mut neighbour, 1);
    neighbour.reap(0);
    assert_eq!(vmm.frontend.get_vring_base(0).unwrap(), 41);
}

#[test]
fn a_disk_goes_on_by_itself_once_its_drain_is_paid_for() {
    let start = Instant::now();
    let (target, mut vmm) = limited(&one_core(), &iops(Direction::Writes, 200));
    start_writes(&mut vmm, 40);
    let seen = || Some(target.server.stats()).map(|stats| stats.throttled.max(stats.writes.count));
    target.wait_for("the backlog", |_| seen() >= Some(30));
    let base = vmm.frontend.get_vring_base(0).unwrap();
    vmm.start_ring(0, base.try_into().unwrap());
    (0..40).for_each(|_| _ = vmm.reap(0));
    start_writes(&mut vmm, 1);
    vmm.reap(0);
    assert!(start.elapsed() >= 190 * MS, "{:?}", start.elapsed());
}

#[test]
fn latency_includes_the_time_that_a_request_was_held() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let held = target.hold_writes();
    start_writes(&mut vmm, 1);
    held.recv().unwrap();
    sleep(30 * MS);
    target.faults.heal();
    vmm.reap(0);
    let writes = target.server.stats().writes;
    let [(end, 1)] = writes.latency.buckets().collect::<Vec<_>>()[..] else { panic!("{writes:?}") };
    assert!(30 * MS <= writes.time && writes.time < end && end <= writes.time * 5 / 4);
}

#[test]
fn interrupts_keep_their_distance_and_the_last_one_comes() {
    let target = Target::new();
    target.server.set_interrupt_interval(40 * MS);
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let _ = vmm.rings[0].call.read();
    let start = Instant::now();
    for _ in 0..4 {
        start_writes(&mut vmm, 1);
        await_signal(&vmm.rings[0].call);
        vmm.reap(0);
    }
    assert!(start.elapsed() >= 119 * MS, "{:?}", start.elapsed());
}
