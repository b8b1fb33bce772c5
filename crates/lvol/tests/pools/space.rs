//! Full pools, thick volumes, and space that comes back.

use std::sync::Arc;

use bdev::{Bdev, File, IoError, Op};
use conformance::User;
use lvol::{Error, Provisioning, Volume};

use crate::*;

/// Writes cluster after cluster, and returns the user whose last write is held, and its offset.
fn write_until_held(volume: &Volume, stride: u64) -> (User, u64) {
    let mut user = User::new(volume, true);
    for offset in (0..).map(|n| n * stride) {
        user.submit(User::request(Op::Write, offset, &bytes(CLUSTER, 7)));
        let mut done = Vec::new();
        eventually(|| {
            done = user.poll();
            !done.is_empty() || volume.describe().held
        });
        match done.pop() {
            Some(request) => request.result().unwrap(),
            None => return (user, offset),
        }
    }
    unreachable!()
}

#[test]
fn a_full_pool_holds_new_writes_until_space_is_freed_and_serves_the_rest() {
    let base = ram(4 * MIB);
    let pool = pool_on(base.clone());
    let [a, b, c] = ["a", "b", "c"].map(|name| thin(&pool, name, 1 << 40));
    fill(&b, 0, CLUSTER, 1);
    fill(&c, 0, CLUSTER, 1);
    assert!(!pool.usage().is_low);
    let (mut user, offset) = write_until_held(&a, CLUSTER);
    assert!(pool.usage().is_low && pool.usage().free == 0);
    assert!(matches!(pool.create("d", MIB, Provisioning::Thick), Err(Error::NoSpace(_))));

    user.write(0, &[8; 512]).unwrap();
    user.run(Op::Flush, 0, &[]).unwrap();
    assert_eq!(user.read(offset, 512), Ok(vec![0; 512]));
    run(&b, Op::Discard { len: CLUSTER }, 0);
    assert_eq!(user.reap()[0].result(), Ok(()));

    while pool.usage().free > 0 {
        user.write(offset + (pool.usage().free + CLUSTER), &bytes(BLOCK, 1)).unwrap();
    }
    user.submit(User::request(Op::Write, 32 * MIB, &[1; 512]));
    eventually(|| user.poll().is_empty() && a.describe().held);
    pool.delete("c").unwrap();
    assert_eq!(user.reap()[0].result(), Ok(()));
    drop((user, a, b, c, pool));
    assert_clean(&*base);
}

#[test]
fn a_held_write_fails_only_when_hurried_and_goes_on_when_the_base_grows() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pool");
    std::fs::File::create(&path).unwrap().set_len(2 * MIB).unwrap();
    let base = Arc::new(File::options().open(&path).unwrap());
    let pool = options().create(base.clone()).unwrap();
    let volume = thin(&pool, "a", 64 * MIB);

    let (mut user, _) = write_until_held(&volume, CLUSTER);
    user.hurry();
    assert_eq!(user.reap()[0].result(), Err(IoError::NoSpace));
    assert!(!volume.describe().held);

    let (mut user, _) = write_until_held(&volume, CLUSTER);
    base.grow(3 * MIB).unwrap();
    pool.refresh().unwrap();
    assert_eq!((user.reap()[0].result(), pool.usage().size), (Ok(()), 3 * MIB));

    // No one tells the pool of this.
    let (mut user, offset) = write_until_held(&volume, CLUSTER);
    std::fs::File::options().write(true).open(&path).unwrap().set_len(4 * MIB).unwrap();
    assert_eq!(user.reap()[0].result(), Ok(()));
    assert_runs(&volume, 0, &[(7, offset + CLUSTER), (0, CLUSTER)]);
}

#[test]
fn a_full_pool_has_room_to_discard_from_every_shared_leaf() {
    let (base, leaf) = (ram(8 * MIB), 1024 * CLUSTER);
    let pool = pool_on(base.clone());
    let (volume, filler) = (thin(&pool, "a", 16 * leaf), thin(&pool, "filler", 1 << 40));
    (0..16).for_each(|n| fill(&volume, n * leaf, 2 * CLUSTER, 1));
    pool.snapshot(&[("a", "s")]).unwrap();
    let clone = pool.create_clone("s", "b", Provisioning::Thin).unwrap();
    drop(write_until_held(&filler, leaf));

    for volume in [&volume, &clone] {
        (0..16).for_each(|n| run(volume, Op::Discard { len: CLUSTER }, n * leaf));
    }
    pool.flush().unwrap();
    let before = pool.usage().used;
    pool.delete("s").unwrap();
    eventually(|| pool.usage().used == before - 16 * CLUSTER);
    assert_runs(&clone, 15 * leaf, &[(0, CLUSTER), (1, CLUSTER)]);
}

#[test]
fn a_thick_volume_can_be_written_in_a_full_pool_after_snapshot_discard_and_revert() {
    let base = ram(8 * MIB);
    let pool = pool_on(base.clone());
    let thick = pool.create("thick", 2 * MIB, Provisioning::Thick).unwrap();
    assert_eq!(pool.usage().reserved, 2 * MIB);
    fill(&thick, 0, MIB, 1);
    pool.snapshot(&[("thick", "s")]).unwrap();
    assert_eq!((pool.usage().used, pool.usage().reserved), (MIB, 2 * MIB));
    drop((thick, pool));

    let pool = options().open(base).unwrap();
    let thick = pool.volume("thick").unwrap();
    let _held = write_until_held(&thin(&pool, "greedy", 1 << 30), CLUSTER);
    fill(&thick, 0, 2 * MIB, 2);
    run(&thick, Op::Discard { len: 2 * MIB }, 0);
    pool.flush().unwrap();
    fill(&thick, 0, 2 * MIB, 3);
    assert!(matches!(pool.snapshot(&[("thick", "t")]), Err(Error::NoSpace(_))));
    pool.revert("thick", "s").unwrap();
    fill(&thick, 0, 2 * MIB, 4);
    assert_eq!(pool.usage().free, 0);

    pool.revert("thick", "s").unwrap();
    pool.delete("s").unwrap();
    eventually(|| pool.usage().reserved == MIB);
    pool.set_provisioning("thick", Provisioning::Thin).unwrap();
    assert_eq!(pool.usage().reserved, 0);
}

#[test]
fn a_discard_returns_space_to_the_pool_and_to_the_base_without_a_flush() {
    let base = ram(8 * MIB);
    let pool = options().create(base.clone()).unwrap();
    let volume = thin(&pool, "a", 4 * MIB);
    fill(&volume, 0, 4 * MIB, 0xcc);
    run(&volume, Op::Discard { len: 4 * MIB - 512 }, 512);
    eventually(|| pool.usage().used == BLOCK);
    assert_runs(&volume, 0, &[(0xcc, BLOCK), (0, 4 * MIB - BLOCK)]);
    let all = read(&*base, 0, base.info().size());
    assert_eq!(all.chunks(4096).filter(|page| *page == [0xcc; 4096]).count(), 1);
}

#[test]
fn a_discard_of_a_thick_volume_takes_no_space_from_the_base() {
    let pool = pool_on(ram(4 * MIB));
    let volume = pool.create("a", MIB, Provisioning::Thick).unwrap();
    fill(&volume, 0, MIB, 1);
    run(&volume, Op::Discard { len: MIB }, 0);
    assert_runs(&volume, 0, &[(1, MIB)]);
}

#[test]
fn more_first_writes_than_the_journal_holds_need_no_flush() {
    const COUNT: u64 = 70_000;
    let pool = options().create(ram(1 << 30)).unwrap();
    let volume = thin(&pool, "a", 1 << 30);
    let (mut user, mut write) =
        (User::new(&volume, true), User::request(Op::Write, 0, &bytes(BLOCK, 1)));
    for block in 0..COUNT {
        write.prepare(Op::Write, 2 * block * BLOCK);
        user.submit(write);
        write = user.reap().remove(0);
        write.result().unwrap();
    }
    assert_eq!(volume.describe().allocated, COUNT * BLOCK);
}
