//! A sparse base whose storage is smaller than the pool.

use std::sync::Arc;

use bdev::{Bdev, IoError, Op};
use conformance::User;
use lvol::{Error, Pool, Provisioning, Volume};

use crate::storage::Storage;
use crate::*;

/// The log of a pool of this size, which is allocated in the base.
const LOG: u64 = MIB;

fn small_storage() -> (Arc<Storage>, Pool) {
    let base = Storage::new(64 * MIB);
    base.state().capacity = 4 * MIB + LOG;
    (base.clone(), options().create(base).unwrap())
}

/// Returns the offset of the write that the base had no space for.
fn exhaust(volume: &Volume) -> u64 {
    let (mut user, data) = (User::new(volume, true), bytes(CLUSTER, 7));
    let mut offsets = (0..).map(|n| n * CLUSTER);
    offsets.find(|&offset| user.write(offset, &data) == Err(IoError::NoSpace)).unwrap()
}

#[test]
fn on_a_full_base_a_pool_opens_reads_overwrites_flushes_discards_and_deletes() {
    let (base, pool) = small_storage();
    let [a, greedy] = ["a", "greedy"].map(|name| thin(&pool, name, 32 * MIB));
    fill(&a, 0, 2 * CLUSTER + 512, 1);
    let end = exhaust(&greedy);
    let usage = pool.measure();
    assert!(greedy.describe().held && !a.describe().held);
    assert_eq!((usage.free, usage.percent(), usage.is_low), (0, 100, true));
    assert_eq!([flush(&a), flush(&greedy)], [Ok(()); 2]);
    pool.snapshot(&[("greedy", "s")]).unwrap();
    drop((a, greedy, pool));

    base.state().fill_up();
    let pool = options().open(base.clone()).unwrap();
    let a = pool.volume("a").unwrap();
    assert_runs(&pool.volume("greedy").unwrap(), 0, &[(7, end)]);
    fill(&a, 0, 512, 2);
    run(&a, Op::Discard { len: CLUSTER }, CLUSTER);
    flush(&a).unwrap();
    assert_runs(&a, 0, &[(2, 512), (1, CLUSTER - 512), (0, CLUSTER), (1, 512), (0, CLUSTER)]);
    ["s", "greedy"].into_iter().for_each(|name| pool.delete(name).unwrap());
    eventually(|| base.state().allocated() < MIB + LOG && pool.usage().free > 3 * MIB);
}

#[test]
fn a_write_is_held_no_longer_once_it_has_succeeded() {
    let (base, pool) = small_storage();
    let volume = thin(&pool, "a", 32 * MIB);
    let offset = exhaust(&volume);
    base.state().capacity += MIB;
    fill(&volume, offset, CLUSTER, 7);
    assert!(!volume.describe().held);
    assert_runs(&volume, 0, &[(7, offset + CLUSTER), (0, CLUSTER)]);
}

#[test]
fn a_pool_whose_metadata_has_no_space_still_opens_and_is_freed_by_a_deletion() {
    let (dir, base) = (tempfile::tempdir().unwrap(), Storage::new(64 * MIB));
    let options = || Pool::options().journal_dir(dir.path());
    let pool = options().create(base.clone()).unwrap();
    let names = Vec::from_iter((0..12).map(|n| format!("v{n}")));
    fill(&thin(&pool, "stored", MIB), 0, MIB, 1);
    pool.flush().unwrap();
    let volumes = Vec::from_iter(names.iter().map(|name| thin(&pool, name, MIB)));
    volumes.iter().for_each(|volume| fill(volume, 0, MIB, 1));
    base.state().outage = Some(IoError::NoSpace);
    drop((volumes, pool));
    base.state().outage = None;
    base.state().make_sparse();
    base.state().fill_up();

    let pool = options().open(base.clone()).unwrap();
    assert_eq!(pool.usage().failure, Some(IoError::NoSpace));
    let volume = pool.volume("v0").unwrap();
    fill(&volume, 0, 512, 2);
    assert_runs(&volume, 0, &[(2, 512), (1, MIB - 512)]);
    let stored = pool.volume("stored").unwrap();
    fill(&stored, 0, 512, 2);
    assert_eq!((flush(&stored), flush(&volume)), (Ok(()), Err(IoError::NoSpace)));
    pool.delete("v1").unwrap();
    assert_eq!((flush(&volume), pool.usage().failure), (Ok(()), None));
}

#[test]
fn a_thick_volume_has_its_space_in_the_base_or_is_refused() {
    let (base, pool) = small_storage();
    let is_refused = |outcome| matches!(outcome, Err(Error::BaseFull(_)));
    assert!(is_refused(pool.create("thick", 8 * MIB, Provisioning::Thick).map(drop)));
    assert!(pool.volumes().is_empty() && base.state().allocated() < MIB + LOG);
    let thick = pool.create("thick", 2 * MIB, Provisioning::Thick).unwrap();
    fill(&thick, 0, MIB, 1);
    run(&thick, Op::WriteZeroes { len: MIB, unmap: true }, 0);
    exhaust(&thin(&pool, "greedy", 32 * MIB));
    assert!(is_refused(pool.resize("thick", 3 * MIB)) && thick.info().size() == 2 * MIB);
    assert!(is_refused(pool.snapshot(&[("thick", "s")])) && pool.volume("s").is_err());
    assert!(is_refused(pool.set_provisioning("greedy", Provisioning::Thick)));
    drop((thick, pool));

    base.state().fill_up();
    let pool = options().open(base.clone()).unwrap();
    let thick = pool.volume("thick").unwrap();
    fill(&thick, 0, 2 * MIB, 2);
    assert_eq!((flush(&thick), pool.usage().lacks_reserve), (Ok(()), false));
}

#[test]
fn a_thick_volume_gets_its_space_again_in_a_sparse_copy_and_gives_it_back_when_deleted() {
    let (base, pool) = small_storage();
    pool.create("thick", 2 * MIB, Provisioning::Thick).unwrap();
    drop(pool);
    base.state().make_sparse();
    base.state().capacity = MIB + LOG;
    let pool = options().open(base.clone()).unwrap();
    eventually(|| pool.usage().lacks_reserve);
    base.state().capacity = 4 * MIB + LOG;
    eventually(|| !pool.usage().lacks_reserve && base.state().allocated() > 2 * MIB + LOG);
    pool.delete("thick").unwrap();
    eventually(|| base.state().allocated() < MIB + LOG);
}

#[test]
fn commits_go_on_while_the_base_is_slow_to_allocate_what_thick_volumes_have() {
    let base = Storage::new(64 * MIB);
    let pool = options().create(base.clone()).unwrap();
    let [a, b] = ["a", "b"].map(|name| thin(&pool, name, 8 * MIB));
    let (mut first, mut second) = (User::new(&a, false), User::new(&b, false));
    for offset in (0..128).map(|n| n * CLUSTER) {
        for user in [&mut first, &mut second] {
            user.write(offset, &bytes(CLUSTER, 1)).unwrap();
        }
    }
    pool.set_provisioning("a", Provisioning::Thick).unwrap();
    drop((first, second, a, b, pool));

    base.state().reservations_left = Some(20);
    let pool = options().open(base.clone()).unwrap();
    eventually(|| base.state().reservations_left == Some(0));
    let mut user = User::new(&pool.volume("b").unwrap(), false);
    user.write(0, &bytes(512, 2)).unwrap();
    user.submit(User::request(Op::Flush, 0, &[]));
    assert!(user.poll().is_empty());
    // That is enough to end a step, and too little for the 128 runs that the volume has.
    base.state().reservations_left = Some(40);
    assert_eq!(user.reap()[0].result(), Ok(()));
    eventually(|| base.state().reservations_left == Some(0));
    base.state().reservations_left = None;
}

#[test]
fn a_base_that_was_allocated_in_advance_needs_no_more_room() {
    let base = Storage::new(8 * MIB);
    base.reserve(0..8 * MIB).unwrap();
    base.state().fill_up();
    let pool = options().create(base).unwrap();
    pool.create("thick", 4 * MIB, Provisioning::Thick).unwrap();
    let usage = pool.measure();
    assert!(usage.overcommitted == 0 && usage.free > 3 * MIB, "{usage:?}");
}

#[test]
fn space_that_was_freed_without_a_discard_returns_to_a_sparse_base_at_the_next_opening() {
    let (base, pool) = small_storage();
    pool.set_passes_discards(false);
    fill(&thin(&pool, "a", 2 * MIB), 0, 2 * MIB, 1);
    pool.delete("a").unwrap();
    drop(pool);
    assert!(base.state().allocated() > 2 * MIB + LOG);
    let _pool = options().open(base.clone()).unwrap();
    eventually(|| base.state().allocated() < MIB + LOG);
}
