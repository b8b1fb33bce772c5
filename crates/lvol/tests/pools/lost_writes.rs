//! A base that drops writes which it had completed.

use std::path::Path;
use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op};
use conformance::User;
use lvol::{Pool, Provisioning};

use crate::storage::Storage;
use crate::*;

const LOST: Result<(), IoError> = Err(IoError::WritesLost);

/// A pool whose free clusters hold the bytes of a deleted volume.
fn recycled(dir: &Path) -> (Arc<Storage>, Pool) {
    let base = Storage::new(4 * MIB);
    base.state().ignores_discards = true;
    let pool = options().journal_dir(dir).create(base.clone()).unwrap();
    fill(&thin(&pool, "old", 2 * MIB), 0, 2 * MIB, 0xdd);
    pool.flush().unwrap();
    pool.delete("old").unwrap();
    (base, pool)
}

#[test]
fn after_a_failed_flush_each_volume_with_unflushed_writes_fails_one_flush() {
    for first in 0..4 {
        let dir = tempfile::tempdir().unwrap();
        let (base, pool) = recycled(dir.path());
        let volumes = ["new", "copied", "overwritten", "idle"].map(|name| thin(&pool, name, MIB));
        volumes[1..].iter().for_each(|volume| fill(volume, 0, CLUSTER, 1));
        pool.snapshot(&[("copied", "s")]).unwrap();
        pool.flush().unwrap();
        volumes[..3].iter().for_each(|volume| fill(volume, 0, CLUSTER + 512, 2));
        base.state().drop_writes();

        for index in (0..4).map(|n| (first + n) % 4) {
            assert_eq!(flush(&volumes[index]), if index == 3 { Ok(()) } else { LOST }, "{index}");
            assert_eq!(flush(&volumes[index]), Ok(()));
        }
        base.state().evict();
        for (volume, byte) in volumes.iter().zip([0, 1, 1, 1]) {
            assert_runs(volume, 0, &[(byte, CLUSTER)]);
            assert_runs(volume, CLUSTER, &[(0, CLUSTER)]);
            fill(volume, CLUSTER, 512, 3);
        }
        drop((volumes, pool));
        assert_clean(&*base);
        let volume = options().open(base).unwrap().volume("copied").unwrap();
        assert_runs(&volume, 0, &[(1, CLUSTER), (3, 512), (0, CLUSTER)]);
    }
}

#[test]
fn a_dropped_write_shows_no_former_bytes_even_before_a_flush_reports_it() {
    for (len, is_reopened) in [(512, false), (CLUSTER, false), (CLUSTER, true)] {
        let dir = tempfile::tempdir().unwrap();
        let (base, mut pool) = recycled(dir.path());
        if is_reopened {
            drop(pool);
            pool = options().open(base.clone()).unwrap();
        }
        let volume = thin(&pool, "a", MIB);
        fill(&volume, 0, len, 1);
        base.state().drop_writes();
        base.state().evict();
        assert_runs(&volume, 0, &[(0, CLUSTER)]);
        assert_eq!(flush(&volume), LOST);
    }
}

#[test]
fn a_new_cluster_that_is_known_to_be_zeros_is_read_without_a_flush() {
    let base = Arc::new(Faulty::new(Storage::new(4 * MIB)));
    let pool = options().create(base.clone()).unwrap();
    for _ in 0..2 {
        let volume = thin(&pool, "a", MIB);
        let refusal = Fault::Fail(IoError::Unavailable);
        base.set_rule(move |request| (request.op() == Op::Flush).then_some(refusal));
        fill(&volume, 0, CLUSTER, 1);
        assert_runs(&volume, 0, &[(1, CLUSTER)]);
        base.heal();
        pool.delete("a").unwrap();
        eventually(|| pool.usage().used == 0);
    }
}

#[test]
fn a_superblock_that_was_dropped_is_written_again_and_its_clusters_stay() {
    let dir = tempfile::tempdir().unwrap();
    let (base, pool) = recycled(dir.path());
    let volume = thin(&pool, "a", MIB);
    // What has been written twice takes a checkpoint.
    fill(&volume, 0, CLUSTER, 2);
    fill(&volume, 0, CLUSTER, 1);
    base.state().failure_in = Some(1);
    assert!(flush(&volume).is_err());
    flush(&volume).unwrap();
    base.state().evict();
    assert_eq!(lvol::check(&*base).unwrap().used, CLUSTER);
    assert_runs(&volume, 0, &[(1, CLUSTER), (0, CLUSTER)]);
}

#[test]
fn a_snapshot_of_writes_that_are_lost_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let (base, pool) = recycled(dir.path());
    let volume = thin(&pool, "a", MIB);
    fill(&volume, 0, CLUSTER, 1);
    base.state().failure_in = Some(0);
    assert!(pool.snapshot(&[("a", "s")]).is_err() && pool.volume("s").is_err());
    assert_eq!(flush(&volume), LOST);
    base.state().evict();
    pool.snapshot(&[("a", "s")]).unwrap();
    assert_runs(&pool.volume("s").unwrap(), 0, &[(0, MIB)]);
}

#[test]
fn a_loss_that_no_guest_has_heard_of_outlives_the_process() {
    for (is_killed, is_noticed) in [(false, false), (false, true), (true, false), (true, true)] {
        let dir = tempfile::tempdir().unwrap();
        let (storage, pool) = recycled(dir.path());
        drop(pool);
        let base = Arc::new(Faulty::new(storage.clone()));
        let open = || options().journal_dir(dir.path()).open(base.clone()).unwrap();
        let pool = open();
        let volume = thin(&pool, "a", MIB);
        fill(&volume, 0, CLUSTER, 1);
        storage.state().drop_writes();
        if is_noticed {
            let mut stopping = User::new(&volume, true);
            stopping.hurry();
            assert_eq!(stopping.run(Op::Flush, 0, &[]), Err(IoError::WritesLost));
        }
        drop(volume);
        if is_killed {
            kill(pool, &base, dir.path())
        } else {
            drop(pool)
        }

        storage.state().evict();
        drop(open());
        let volume = open().volume("a").unwrap();
        assert_runs(&volume, 0, &[(0, MIB)]);
        assert_eq!([flush(&volume), flush(&volume)], [LOST, Ok(())]);
        drop(volume);
        assert_eq!(flush(&open().volume("a").unwrap()), Ok(()));
    }
}

#[test]
fn a_discarded_journal_is_not_replayed_and_fails_one_flush_unless_the_base_was_restored() {
    for is_restored in [false, true] {
        let (dir, base) = (tempfile::tempdir().unwrap(), Arc::new(Faulty::new(ram(4 * MIB))));
        let options = || options().journal_dir(dir.path());
        let epoch = thin(&pool_on(base.clone()), "a", MIB).cache_epoch();
        let pool = options().open(base.clone()).unwrap();
        let id = pool.volume("a").unwrap().disk_id();
        base.set_rule(|request| (request.op() == Op::Flush).then_some(Fault::Hold));
        fill(&pool.volume("a").unwrap(), 0, 512, 2);
        kill(pool, &base, dir.path());

        let pool = options().discard_journal(true).restored(is_restored).open(base).unwrap();
        let volume = pool.volume("a").unwrap();
        assert_runs(&volume, 0, &[(0, MIB)]);
        assert_eq!([flush(&volume).is_ok(), flush(&volume).is_ok()], [is_restored, true]);
        assert_eq!(volume.cache_epoch() != epoch, is_restored);
        assert_eq!(volume.disk_id() != id, is_restored);
    }
}

#[test]
fn metadata_that_could_not_be_written_is_written_later_and_nothing_is_lost() {
    let base = Arc::new(Faulty::new(ram(4 * MIB)));
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", MIB);
    fill(&volume, 0, CLUSTER, 1);
    base.set_rule(|request| (request.op() == Op::Write).then_some(Fault::Fail(IoError::Os(5))));
    assert_eq!((flush(&volume), pool.usage().failure), (Err(IoError::Os(5)), Some(IoError::Os(5))));
    base.heal();
    eventually(|| pool.usage().failure.is_none());
    assert_eq!(lvol::check(&*base).unwrap().used, CLUSTER);
    assert_eq!(flush(&volume), Ok(()));
}

#[test]
fn a_write_that_was_half_done_when_writes_were_lost_is_done_again() {
    let base = Storage::new(4 * MIB);
    let pool = options().create(base.clone()).unwrap();
    let [volume, filler] = ["a", "filler"].map(|name| thin(&pool, name, 4 * MIB));
    fill(&filler, 0, pool.usage().free - 4 * CLUSTER, 1);
    pool.flush().unwrap();
    let mut user = User::new(&volume, true);
    user.submit(User::request(Op::Write, 0, &bytes(MIB, 2)));
    eventually(|| user.poll().is_empty() && volume.describe().held);

    base.state().drop_writes();
    assert_eq!(flush(&volume), LOST);
    pool.delete("filler").unwrap();
    assert_eq!(user.reap()[0].result(), Ok(()));
    flush(&volume).unwrap();
    base.state().evict();
    assert_runs(&volume, 0, &[(2, MIB)]);
}

#[test]
fn a_write_to_a_copied_subcluster_is_reported_lost_although_a_read_has_flushed_it() {
    let dir = tempfile::tempdir().unwrap();
    let (base, pool) = recycled(dir.path());
    let volume = thin(&pool, "a", MIB);
    fill(&volume, 0, 512, 1);
    assert_runs(&volume, 0, &[(1, 512), (0, BLOCK)]);
    base.state().drop_writes();
    assert_eq!(flush(&volume), LOST);
}

#[test]
fn a_thick_volume_keeps_no_space_for_writes_that_were_rolled_back() {
    let base = Storage::new(4 * MIB);
    let pool = options().create(base.clone()).unwrap();
    let volume = pool.create("a", CLUSTER, Provisioning::Thick).unwrap();
    fill(&volume, 0, CLUSTER, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    fill(&volume, 0, BLOCK, 2);
    base.state().drop_writes();
    assert_eq!(flush(&volume), LOST);
    eventually(|| (pool.usage().used, pool.usage().reserved) == (CLUSTER, CLUSTER));
}
