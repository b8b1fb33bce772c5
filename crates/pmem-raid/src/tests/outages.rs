//! Members that are full or out of reach for a while, or that lose their caches.

use std::mem::take;
use std::time::Duration;

use bdev::{Bdev, IoError, Op, Request};
use fastrand::Rng;
use guest_mem::Scatter;

use super::fixture::*;
use super::stepped::SteppedArray;
use crate::{Array, Health, Level, MemberState, Quorum};

const SIZE: usize = MIB / 2;

/// Submits a request again for as long as its error is transient, as a disk does.
fn insist(mut request: impl FnMut() -> Result<(), IoError>) {
    let attempt = || match request() {
        Err(error) if error.is_transient() => Ok(None),
        result => Ok(Some(result)),
    };
    assert_eq!(rig::wait_until("a request", Duration::from_secs(60), attempt).unwrap(), Ok(()));
}

fn is_change(request: &Request) -> bool {
    !matches!(request.op(), Op::Read | Op::Flush)
}

fn assert_recovers(array: &Array, data: &[u8]) {
    await_status(array, |status| status.health == Health::Healthy);
    assert!(contents(array).as_deref() == Ok(data));
    assert!(!array.shared.geometry.level.is_redundant() || scrub(array, false) == 0);
}

/// Each member fails a share of its requests, in the logs and superblocks too.
fn storm(level: Level, members: usize, quorum: Option<usize>, seed: u64) {
    let (disks, mut rng) = (Disks::block(members, SIZE), Rng::with_seed(seed));
    let options = quorum
        .into_iter()
        .fold(options(level), |it, n| it.quorum(Quorum::new(n).timeout(Duration::from_millis(20))));
    let (array, mut data) = disks.filled(&options, members);
    let mut session = array.session().unwrap();
    for _ in 0..4 {
        let is_full = quorum.is_some() || rng.bool();
        let error = if is_full { IoError::NoSpace } else { IoError::Unavailable };
        for disk in &disks.0 {
            let (mut own, odds) = (rng.fork(), [0, 40, 255][rng.usize(..3)]);
            disk.fail_with(error, move |it| (!is_full || is_change(it)) && own.u8(..255) < odds);
        }
        let mut failed = Vec::new();
        for part in 0..8 {
            let (at, len) = (part * 40960 + rng.usize(..16) * 512, rng.usize(1..40) * 512);
            rng.fill(&mut data[at..at + len]);
            let result = session.write(at as u64, &data[at..at + len]);
            failed.extend(result.err().map(|error| (error, at..at + len)));
            let (at, mut seen) = (rng.usize(..data.len() / 512) * 512, [0; 512]);
            match session.read(at as u64, &mut seen) {
                Ok(()) if failed.iter().any(|(_, range)| range.contains(&at)) => {}
                Ok(()) => assert!(seen == data[at..at + 512], "{level}, seed {seed}"),
                Err(error) => assert!(error.is_transient(), "{level}, seed {seed}: {error}"),
            }
        }
        disks.0.iter().for_each(|disk| disk.fail_if(|_| false));
        for (error, range) in failed {
            assert!(error.is_transient(), "{level}, seed {seed}: {:?}", array.status());
            insist(|| session.write(range.start as u64, &data[range.clone()]));
        }
        insist(|| session.persist());
    }
    assert_recovers(&array, &data);
}

#[test]
fn transient_errors_of_any_members_lose_nothing_and_end_with_a_healthy_array() {
    std::thread::scope(|scope| {
        for seed in 0..4 {
            for (level, members) in SHAPES {
                scope.spawn(move || storm(level, members, None, seed));
            }
            scope.spawn(move || storm(Level::Raid1, 3, Some(2), seed));
        }
    });
}

#[test]
fn a_full_array_serves_reads_and_starts_again_with_a_write_that_it_cannot_finish() {
    for (level, members) in [(Level::Raid1, 2), (Level::Raid5, 3)] {
        let disks = Disks::block(members, SIZE);
        let (array, mut data) = disks.filled(&options(level), members);
        let start = array.shared.geometry.data_start;
        for disk in &disks.0 {
            disk.fail_with(IoError::NoSpace, move |it| is_change(it) && it.offset() >= start);
        }
        assert_eq!(array.session().unwrap().write(0, &[7; 4096]), Err(IoError::NoSpace));
        assert!(array.status().active == members && contents(&array) == Ok(data.clone()));
        drop(array);

        let array = disks.open(&options(level), !0).unwrap();
        assert!(contents(&array) == Ok(data.clone()));
        disks.0.iter().for_each(|disk| disk.fail_if(|_| false));
        data[..4096].fill(7);
        insist(|| array.session().unwrap().write(0, &data[..4096]));
        assert_recovers(&array, &data);
    }
}

#[test]
fn writes_that_were_lost_with_the_last_run_fail_one_flush() {
    let disks = Disks::block(2, SIZE);
    let members = || vec![disks.member(0), disks.member(1)];
    let mut stepped = SteppedArray::open(&options(Level::Raid1), members()).unwrap();
    stepped.run(Op::Write, 0, &Scatter::allocate(4096).unwrap()).unwrap();
    drop(stepped);
    for disk in &disks.0 {
        let mut is_first = true;
        disk.fail_with(IoError::WritesLost, move |it| it.op() == Op::Flush && take(&mut is_first));
    }
    let array = options(Level::Raid1).open(members()).unwrap();
    let flushes = [(); 2].map(|()| array.session().unwrap().persist());
    assert_eq!(flushes, [Err(IoError::WritesLost), Ok(())]);
}

/// Has member 0 of a degraded RAID 5 lose a write from its cache, calls `notice`, and reads the
/// block before the manager has had a turn.
fn assert_lost_write_is_read(notice: impl FnOnce(&Disks, &mut SteppedArray)) {
    let disks = Disks::block(3, SIZE);
    let (_, old) = disks.filled(&options(Level::Raid5), 3);
    let members = vec![disks.member(0), disks.member(2)];
    let mut stepped = SteppedArray::open(&options(Level::Raid5), members).unwrap();
    let (block, start) =
        (Scatter::allocate(4096).unwrap(), stepped.array.shared.geometry.data_start);
    block.write(0, &[7; 4096]).unwrap();
    stepped.run(Op::Write, 0, &block).unwrap();
    assert!(disks.0[0].read(start, 4096) == [7; 4096]);
    disks.0[0].write(start, &old[..4096]);
    notice(&disks, &mut stepped);
    let mut seen = [0; 4096];
    block.write(0, &seen).unwrap();
    stepped.run(Op::Read, 0, &block).unwrap();
    block.read_into(0, &mut seen).unwrap();
    assert!(seen == [7; 4096] && disks.0[0].read(start, 4096) == seen);
    assert!(!stepped.array.shared.awaits_replay());
}

#[test]
fn a_write_that_a_member_of_a_parity_array_loses_from_its_cache_is_replayed_before_it_is_read() {
    assert_lost_write_is_read(|disks, stepped| {
        let mut is_first = true;
        disks.0[0]
            .fail_with(IoError::WritesLost, move |it| it.op() == Op::Flush && take(&mut is_first));
        let nothing = Scatter::allocate(4096).unwrap();
        insist(|| stepped.run(Op::Flush, 0, &nothing));
    });
}

#[test]
fn a_loss_that_is_cleared_before_a_flush_has_reported_it_is_replayed_from_the_log() {
    assert_lost_write_is_read(|_, stepped| stepped.array.clear_flush_failure());
}

#[test]
fn a_mirror_that_reports_a_loss_after_another_flush_has_succeeded_is_given_the_writes_again() {
    let disks = Disks::block(2, SIZE);
    let (array, mut data) = disks.filled(&options(Level::Raid1), 2);
    let old = data[..4096].to_vec();
    change(&array, &mut data, 0, 4096);
    disks.0[0].write(array.shared.geometry.data_start, &old);
    array.session().unwrap().persist().unwrap();
    let mut is_first = true;
    disks.0[0]
        .fail_with(IoError::WritesLost, move |it| it.op() == Op::Flush && take(&mut is_first));
    array.session().unwrap().persist().unwrap();
    assert_recovers(&array, &data);
}

#[test]
fn a_mirror_that_was_full_comes_back_by_itself() {
    let disks = Disks::block(2, SIZE);
    let (array, mut data) = disks.filled(&options(Level::Raid1), 2);
    disks.0[0].fail_with(IoError::NoSpace, is_change);
    change(&array, &mut data, 4096, 8192);
    assert_ne!(state(&array, 0), MemberState::Active);
    disks.0[0].fail_if(|_| false);
    assert_recovers(&array, &data);
}

#[test]
fn lost_writes_fail_every_flush_until_that_is_cleared_and_then_the_mirrors_agree() {
    let disks = Disks::block(2, SIZE);
    let (array, data) = disks.filled(&options(Level::Raid1), 2);
    let mut session = array.session().unwrap();
    disks.0[0].write(array.shared.geometry.data_start, &[0; 4096]);
    disks.0.iter().for_each(|disk| disk.fail_with(IoError::WritesLost, |it| it.op() == Op::Flush));
    assert_eq!(session.persist(), Err(IoError::WritesLost));
    disks.0.iter().for_each(|disk| disk.fail_if(|_| false));
    assert_eq!(session.persist(), Err(IoError::WritesLost));
    array.clear_flush_failure();
    insist(|| session.persist());
    assert_recovers(&array, &data);
}
