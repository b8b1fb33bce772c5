//! Snapshots, clones, and what becomes of shared clusters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use bdev::{Fault, Faulty, Op};
use conformance::User;
use lvol::{Error, Inflation, Provisioning};

use crate::*;

#[test]
fn a_snapshot_with_clones_and_its_volume_are_deleted_in_any_order() {
    for seed in 0..12 {
        let base = ram(8 * MIB);
        let pool = pool_on(base.clone());
        let empty = pool.usage();
        fill(&thin(&pool, "a", MIB), 0, 4 * CLUSTER, 1);
        pool.snapshot(&[("a", "s")]).unwrap();
        let mut left = vec![("s", 1)];
        for (name, byte) in [("a", 2), ("b", 3), ("c", 4)] {
            if name != "a" {
                pool.create_clone("s", name, Provisioning::Thin).unwrap();
            }
            fill(&pool.volume(name).unwrap(), 0, 512, byte);
            left.push((name, byte));
        }
        assert_eq!(pool.usage().used, 4 * CLUSTER + 3 * BLOCK);
        let described = pool.volume("b").unwrap().describe();
        assert_eq!((described.parent.as_deref(), described.allocated), (Some("s"), 4 * CLUSTER));

        fastrand::Rng::with_seed(seed).shuffle(&mut left);
        while let Some((name, _)) = left.pop() {
            pool.delete(name).unwrap();
            for &(name, byte) in &left {
                let expected = [bytes(512, byte), bytes(4 * CLUSTER - 512, 1)].concat();
                assert!(read(&pool.volume(name).unwrap(), 0, 4 * CLUSTER) == expected);
            }
        }
        eventually(|| pool.usage().used == 0);
        assert!(pool.usage().free + CLUSTER >= empty.free);
        drop(pool);
        assert_clean(&*base);
    }
}

#[test]
fn reverting_goes_back_and_forth_and_needs_an_unused_relative() {
    let pool = pool_on(ram(8 * MIB));
    let (volume, _) = (thin(&pool, "a", MIB), thin(&pool, "other", MIB));
    fill(&volume, 0, 512, 1);
    pool.snapshot(&[("a", "one")]).unwrap();
    pool.resize("a", 2 * MIB).unwrap();
    fill(&volume, MIB, 512, 2);
    pool.snapshot(&[("a", "two")]).unwrap();
    fill(&volume, 0, 1024, 3);

    let user = User::new(&volume, true);
    assert!(matches!(pool.revert("a", "one"), Err(Error::InUse(_))));
    drop(user);
    assert!(matches!(pool.revert("other", "one"), Err(Error::Unrelated { .. })));
    assert!(matches!(pool.revert("a", "other"), Err(Error::NotSnapshot(_))));
    assert!(matches!(pool.revert("two", "one"), Err(Error::IsSnapshot(_))));
    pool.revert("a", "one").unwrap();
    assert_runs(&volume, 0, &[(1, 512), (0, 2 * MIB - 512)]);

    let clone = pool.create_clone("one", "b", Provisioning::Thin).unwrap();
    pool.revert("b", "two").unwrap();
    assert_runs(&clone, 0, &[(1, 512), (0, MIB - 512), (2, 512), (0, MIB - 512)]);
}

#[test]
fn an_inflated_clone_shares_nothing() {
    let pool = pool_on(ram(48 * MIB));
    fill(&thin(&pool, "a", 32 * MIB), 0, 20 * MIB, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    let clone = pool.create_clone("s", "b", Provisioning::Thin).unwrap();
    assert_eq!(clone.exclusive(), 0);
    pool.inflate("b").unwrap();
    assert_eq!((clone.exclusive(), clone.describe().parent), (20 * MIB, None));
    assert_runs(&clone, 0, &[(1, 20 * MIB), (0, MIB)]);

    assert!(matches!(pool.inflate("a"), Err(Error::NoSpace(_))));
    assert_eq!(pool.usage().used, 40 * MIB);
}

#[test]
fn an_inflate_lets_the_pool_change_between_its_steps_and_still_ends_sharing_nothing() {
    let base = ram(16 * MIB);
    let pool = pool_on(base.clone());
    fill(&thin(&pool, "a", MIB), 0, 8 * CLUSTER, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    let clone = pool.create_clone("s", "b", Provisioning::Thin).unwrap();
    let mut inflation = Inflation::new(&clone).unwrap();
    assert_eq!(inflation.left(), 8 * CLUSTER);
    assert!(!inflation.step(&clone, 3 * CLUSTER).unwrap());
    assert_eq!((inflation.left(), clone.exclusive()), (5 * CLUSTER, 3 * CLUSTER));

    fill(&clone, 0, 512, 2);
    pool.snapshot(&[("b", "halfway")]).unwrap();
    pool.rename("b", "c").unwrap();
    assert!(!inflation.step(&clone, 1).unwrap());
    assert_eq!(inflation.left(), 7 * CLUSTER);
    pool.revert("c", "halfway").unwrap();
    pool.delete("s").unwrap();
    while !inflation.step(&clone, CLUSTER).unwrap() {}
    assert_eq!((clone.exclusive(), clone.describe().parent), (8 * CLUSTER, None));
    for volume in [&clone, &pool.volume("halfway").unwrap()] {
        assert_runs(volume, 0, &[(2, 512), (1, 8 * CLUSTER - 512), (0, CLUSTER)]);
    }

    let doomed = pool.create_clone("halfway", "d", Provisioning::Thin).unwrap();
    let mut inflation = Inflation::new(&doomed).unwrap();
    inflation.step(&doomed, CLUSTER).unwrap();
    pool.delete("d").unwrap();
    assert!(matches!(inflation.step(&doomed, CLUSTER), Err(Error::NoSuchVolume(_))));
    drop((pool, clone, doomed));
    assert_clean(&*base);
}

#[test]
fn snapshots_that_race_with_an_inflate_hold_the_volumes_data() {
    let base = ram(64 * MIB);
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", 4 * MIB);
    fill(&volume, 0, 4 * MIB, 1);
    pool.snapshot(&[("a", "first")]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| pool.inflate("a").unwrap());
        for _ in 0..10 {
            pool.snapshot(&[("a", "s")]).unwrap();
            assert_runs(&pool.volume("s").unwrap(), 0, &[(1, 4 * MIB)]);
            pool.delete("s").unwrap();
        }
    });
    assert_runs(&volume, 0, &[(1, 4 * MIB)]);
    drop((pool, volume));
    assert_clean(&*base);
}

#[test]
fn a_snapshot_of_several_volumes_under_load_is_one_instant() {
    let pool = pool_on(ram(32 * MIB));
    let volumes = ["a", "b"].map(|name| thin(&pool, name, MIB));
    let (is_over, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    let count = |name: &str, writer: u64| {
        let sector = read(&pool.volume(name).unwrap(), writer * 512, 512);
        u64::from_le_bytes(sector[..8].try_into().unwrap())
    };
    thread::scope(|scope| {
        // Each counts up, first on one volume and then on the other, within the same cluster.
        for writer in 0..2 {
            let (volumes, is_over, rounds) = (&volumes, &is_over, &rounds);
            scope.spawn(move || {
                let mut users = volumes.each_ref().map(|volume| User::new(volume, true));
                for count in (1_u64..).take_while(|_| !is_over.load(Relaxed)) {
                    let sector = count.to_le_bytes().repeat(64);
                    users.iter_mut().for_each(|user| user.write(writer * 512, &sector).unwrap());
                    rounds.fetch_add(1, Relaxed);
                }
            });
        }
        let mut seen = Vec::new();
        for round in 0..30 {
            let before = rounds.load(Relaxed);
            eventually(|| rounds.load(Relaxed) > before + 2);
            let names = [format!("a{round}"), format!("b{round}")];
            pool.snapshot(&[("a", &names[0]), ("b", &names[1])]).unwrap();
            seen.extend(
                [0, 1].map(|it| (names.clone(), it, names.each_ref().map(|n| count(n, it)))),
            );
        }
        is_over.store(true, Relaxed);
        for (names, writer, [a, b]) in seen {
            assert!(a == b || a == b + 1, "{a} and {b} were never there together");
            assert_eq!(names.map(|name| count(&name, writer)), [a, b], "a snapshot changed");
        }
    });
}

#[test]
fn a_snapshot_waits_for_a_write_in_flight_and_a_cluster_for_its_reader() {
    let base = Arc::new(Faulty::new(ram(8 * MIB)));
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", MIB);
    fill(&volume, 0, CLUSTER, 1);
    let hold_sectors = || base.set_rule(|it| (it.size() == 512).then_some(Fault::Hold));
    let mut user = User::new(&volume, true);

    hold_sectors();
    user.submit(User::request(Op::Write, 0, &[2; 512]));
    assert!(user.poll().is_empty());
    thread::scope(|scope| {
        let taking = scope.spawn(|| pool.snapshot(&[("a", "s")]).unwrap());
        thread::sleep(Duration::from_millis(50));
        assert!(!taking.is_finished());
        base.heal();
        user.reap();
    });
    assert_runs(&pool.volume("s").unwrap(), 0, &[(2, 512), (1, CLUSTER - 512)]);
    pool.delete("s").unwrap();

    hold_sectors();
    user.submit(User::request(Op::Read, 512, &[0; 512]));
    assert!(user.poll().is_empty());
    run(&volume, Op::Discard { len: MIB }, 0);
    pool.flush().unwrap();
    fill(&thin(&pool, "b", MIB), 0, MIB, 9);
    assert_eq!(pool.usage().used, MIB + CLUSTER);
    base.heal();
    assert_eq!(user.reap()[0].data().read::<u8>(0), Ok(1));
    eventually(|| pool.usage().used == MIB);
}
