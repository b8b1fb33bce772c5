//! Making and opening pools, and one volume at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::{Bdev, BlockSize, Extent, Fault, Faulty, IoError, Op, Ram, Split};
use conformance::{Keeps, User, check};
use lvol::{Contents, Error, Pool, Provisioning, probe};

use crate::*;

#[test]
fn every_kind_of_volume_conforms_on_a_base_that_reorders() {
    for (block, how) in
        [(BlockSize::B512, Provisioning::Thin), (BlockSize::B4096, Provisioning::Thick)]
    {
        let base = Arc::new(Faulty::new(Arc::new(Ram::new(64 * MIB, block).unwrap())));
        let mut delays = (0..7).rev().cycle();
        base.set_rule(move |_| delays.next().map(Fault::Delay));
        let pool = pool_on(base.clone());
        // It ends within a cluster.
        check(&pool.create("a", 9 * MIB + 4096, how).unwrap(), Keeps::Data);
        pool.snapshot(&[("a", "then")]).unwrap();
        let then = pool.volume("then").unwrap();
        let before = read(&then, 0, 9 * MIB);
        check(&then, Keeps::Data);
        check(&pool.create_clone("then", "b", how).unwrap(), Keeps::Data);
        assert!(read(&then, 0, 9 * MIB) == before);
        drop((pool, then));
        assert_clean(&*base);
    }
}

#[test]
fn a_pool_may_lie_on_a_volume() {
    let outer = pool_on(ram(64 * MIB));
    let inner = options().create(Arc::new(thin(&outer, "base", 32 * MIB))).unwrap();
    check(&thin(&inner, "a", 8 * MIB), Keeps::Data);
}

#[test]
fn a_pool_is_made_only_on_a_blank_base_or_by_force() {
    let base = ram(256 * MIB);
    assert_eq!(probe(&*base).unwrap(), Contents::Blank);
    assert!(matches!(options().open(base.clone()), Err(Error::Blank)));

    for offset in [0, 3 * MIB, 256 * MIB - 512] {
        fill(&*base, offset, 512, 1);
        assert!(matches!(options().create(base.clone()), Err(Error::Occupied(_))), "{offset}");
        assert_runs(&*base, offset, &[(1, 512)]);
        fill(&*base, offset, 512, 0);
    }
    fill(&*base, 32 << 10, 4096, 1);
    assert_eq!(probe(&*base).unwrap(), Contents::Blank, "a lease block is no data");
    let spdk = [&b"SPDKBLOB"[..], &[0; 504]].concat();
    User::new(&*base, true).write(0, &spdk).unwrap();
    for refusal in [options().create(base.clone()), options().open(base.clone())] {
        assert!(refusal.unwrap_err().to_string().contains("an SPDK volume store"));
    }
    assert_eq!(read(&*base, 0, 512), spdk);

    let uuid = options().overwrite(base.clone()).unwrap().uuid();
    assert_eq!(probe(&*base).unwrap(), Contents::Pool(uuid));
    assert!(matches!(options().create(base.clone()), Err(Error::Occupied("a pool"))));
    let half = Arc::new(Split::new(base, 0, Some(128 * MIB)).unwrap());
    assert!(matches!(options().open(half), Err(Error::BaseShrunk { .. })));
}

#[test]
fn bad_sizes_and_names_are_refused() {
    for size in [0, 8192, 3 << 16, 128 * MIB] {
        let refusal = Pool::options().cluster_size(size).create(ram(MIB));
        assert!(matches!(refusal, Err(Error::ClusterSize(_))));
    }
    assert!(matches!(options().create(ram(4096)), Err(Error::BaseTooSmall(_))));

    let pool = pool_on(ram(4 * MIB));
    let create = |name: &str, size| pool.create(name, size, Provisioning::Thin);
    for size in [0, 100, (CLUSTER << 30) + 512, u64::MAX - 511] {
        assert!(matches!(create("a", size), Err(Error::BadSize { .. })), "{size}");
    }
    for name in ["", "a\nb", &"a".repeat(256)] {
        assert!(matches!(create(name, MIB), Err(Error::BadName)));
    }
    create("a", MIB).unwrap();
    assert!(matches!(create("a", MIB), Err(Error::NameTaken(_))));
    assert!(matches!(pool.resize("a", 512), Err(Error::Shrinks { .. })));
    assert!(matches!(pool.delete("b"), Err(Error::NoSuchVolume(_))));
    assert_eq!(pool.volumes().len(), 1);
}

#[test]
fn the_largest_volume_keeps_data_under_every_level_of_its_tree() {
    let (base, size) = (ram(8 * MIB), CLUSTER << 30);
    let places = [0, CLUSTER << 10, CLUSTER << 18, CLUSTER << 26, size - CLUSTER];
    let volume = thin(&pool_on(base.clone()), "vast", size);
    for (offset, byte) in places.into_iter().zip(1..) {
        fill(&volume, offset, CLUSTER, 0);
        fill(&volume, offset + 512, 512, byte);
        run(&volume, Op::Flush, 0);
    }
    assert_eq!(volume.extent(512), Extent::allocated(CLUSTER - 512));
    assert_eq!(volume.extent(2048 * CLUSTER), Extent::hole(places[2] - 2048 * CLUSTER));
    drop(volume);

    for kept in (0..=places.len()).rev() {
        assert_clean(&*base);
        let pool = options().open(base.clone()).unwrap();
        assert_eq!(pool.usage().used, kept as u64 * CLUSTER);
        let volume = pool.volume("vast").unwrap();
        for (&offset, byte) in places[..kept].iter().zip(1..) {
            assert_runs(&volume, offset, &[(0, 512), (byte, 512), (0, CLUSTER - 1024)]);
        }
        let from = places[kept.saturating_sub(1)];
        run(&volume, Op::Discard { len: size - from }, from);
    }
}

#[test]
fn a_volume_grows_and_is_renamed_while_in_use_and_is_not_deleted() {
    let base = ram(8 * MIB);
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", 1024);
    let mut user = User::new(&volume, true);
    user.write(0, &[1; 1024]).unwrap();
    assert_eq!(user.write(MIB, &[2; 512]), Err(IoError::OutOfRange));
    pool.resize("a", 2 * MIB).unwrap();
    pool.rename("a", "b").unwrap();
    user.write(MIB, &[2; 512]).unwrap();
    assert!(matches!(pool.delete("b"), Err(Error::InUse(_))));
    let uuid = volume.describe().uuid;
    drop((user, volume, pool));

    let volume = options().open(base).unwrap().volume("b").unwrap();
    assert_runs(&volume, 0, &[(1, 1024), (0, MIB - 1024), (2, 512), (0, MIB - 512)]);
    assert_eq!(volume.describe().uuid, uuid);
}

#[test]
fn sequential_first_writes_are_not_zeroed_first_and_share_one_commit() {
    let base = Arc::new(Faulty::new(ram(32 * MIB)));
    let volume = thin(&pool_on(base.clone()), "a", 16 * MIB);
    let counts = Arc::new([0, 0].map(AtomicU64::new));
    let counted = counts.clone();
    base.set_rule(move |request| {
        counted[0].fetch_add(request.size(), Relaxed);
        counted[1].fetch_add((request.op() == Op::Flush).into(), Relaxed);
        None
    });
    let mut user = User::new(&volume, true);
    (0..8 * MIB).step_by(16 << 10).for_each(|offset| user.write(offset, &[1; 16 << 10]).unwrap());
    user.run(Op::Flush, 0, &[]).unwrap();
    // A slow machine may see a timed commit as well.
    let [moved, flushes] = counts.each_ref().map(|count| count.load(Relaxed));
    assert!(moved < 8 * MIB + 8 * CLUSTER && (1..=8).contains(&flushes), "{moved}, {flushes}");
}

#[test]
fn a_failed_first_write_shows_no_stale_data_and_a_failed_fill_is_tried_again() {
    let base = Arc::new(Faulty::new(ram(8 * MIB)));
    let volume = thin(&pool_on(base.clone()), "a", MIB);
    let mut user = User::new(&volume, true);
    user.write(0, &[1; 512]).unwrap();
    base.set_rule(|request| (request.op() != Op::Read).then_some(Fault::Fail(IoError::Os(5))));
    assert_eq!(user.write(512, &[2; 512]), Err(IoError::Os(5)));
    assert_eq!(user.run(Op::Flush, 0, &[]), Err(IoError::Os(5)));
    base.heal();
    user.run(Op::Flush, 0, &[]).unwrap();
    assert_runs(&volume, 0, &[(1, 512), (0, MIB - 512)]);
}
