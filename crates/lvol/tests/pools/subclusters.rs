//! Space that is taken and freed a subcluster at a time, in clusters of the default size.

use std::sync::Arc;

use bdev::{Bdev, Extent, Fault, Faulty, IoError, Op};
use conformance::User;
use fastrand::Rng;
use lvol::{Pool, Provisioning, Volume};

use crate::storage::Storage;
use crate::*;

/// How many requests the base gets for a read of each MiB of the volume.
fn requests_to_read(volume: &Volume, base: &Faulty) -> u64 {
    let count = Arc::new(AtomicU64::new(0));
    let counted = count.clone();
    base.set_rule(move |request| {
        let is_mine = std::thread::current().name() != Some("pool");
        counted.fetch_add((is_mine && request.op() == Op::Read).into(), Relaxed);
        None
    });
    let mut user = User::new(volume, false);
    (0..volume.info().size() / MIB).for_each(|n| drop(user.read(n * MIB, 1 << 20).unwrap()));
    count.load(Relaxed)
}

#[test]
fn scattered_writes_take_their_own_size_in_the_pool_and_in_the_base() {
    let base = Storage::new(64 * MIB);
    let pool = Pool::options().create(base.clone()).unwrap();
    let volume = thin(&pool, "a", 1 << 30);
    eventually(|| !pool.usage().lacks_reserve && base.state().allocated() > MIB);
    let (before, mut user) = (base.state().allocated(), User::new(&volume, true));
    (0..1000).for_each(|n| user.write(n * MIB + n % 256 * BLOCK, &bytes(BLOCK, 1)).unwrap());
    pool.flush().unwrap();
    assert_eq!(
        [pool.usage().used, volume.describe().allocated, volume.exclusive()],
        [1000 * BLOCK; 3]
    );
    assert!(base.state().allocated() - before <= 1000 * BLOCK + 2 * MIB);
    assert_eq!(volume.extent(0), Extent::allocated(BLOCK));
    assert_eq!(volume.extent(BLOCK), Extent::hole(MIB));
}

#[test]
fn a_volume_that_was_written_at_random_is_read_a_cluster_at_a_time() {
    let base = Arc::new(Faulty::new(ram(32 * MIB)));
    let pool = Pool::options().create(base.clone()).unwrap();
    let volume = thin(&pool, "a", 8 * MIB);
    let (mut blocks, mut user) = (Vec::from_iter(0..2048_u16), User::new(&volume, true));
    let data = |block: u16| block.to_le_bytes().repeat(2048);
    Rng::with_seed(1).shuffle(&mut blocks);
    for block in blocks {
        user.write(u64::from(block) * BLOCK, &data(block)).unwrap();
    }
    eventually(|| requests_to_read(&volume, &base) == 8);
    assert!(read(&volume, 0, 8 * MIB) == Vec::from_iter((0..2048).flat_map(data)));
    eventually(|| pool.flush().is_ok() && pool.usage().used == 8 * MIB);
}

#[test]
fn deleting_the_snapshots_frees_what_was_overwritten_and_joins_the_clusters_again() {
    let base = Arc::new(Faulty::new(ram(32 * MIB)));
    let pool = Pool::options().create(base.clone()).unwrap();
    let (volume, mut model, mut rng) =
        (thin(&pool, "a", 4 * MIB), bytes(4 * MIB, 1), Rng::with_seed(2));
    fill(&volume, 0, 4 * MIB, 1);
    let mut snapshots = Vec::new();
    for byte in 2..10 {
        pool.snapshot(&[("a", &byte.to_string())]).unwrap();
        snapshots.push((byte.to_string(), model.clone()));
        for block in (0..30).map(|_| rng.u16(..1024)) {
            fill(&volume, u64::from(block) * BLOCK, BLOCK, byte);
            model[usize::from(block) << 12..][..4096].fill(byte);
        }
    }
    assert!(pool.usage().used <= 4 * MIB + 240 * BLOCK);
    rng.shuffle(&mut snapshots);
    for (name, then) in snapshots {
        assert!(read(&pool.volume(&name).unwrap(), 0, 4 * MIB) == then);
        pool.delete(&name).unwrap();
    }
    eventually(|| pool.flush().is_ok() && pool.usage().used == 4 * MIB);
    eventually(|| requests_to_read(&volume, &base) == 4);
    assert!(read(&volume, 0, 4 * MIB) == model);
    drop((volume, pool));
    assert_clean(&*base);
}

#[test]
fn parts_of_clusters_that_are_discarded_from_a_full_pool_serve_another_volume() {
    let base = Storage::new(24 * MIB);
    let pool = Pool::options().create(base.clone()).unwrap();
    let [a, b] = ["a", "b"].map(|name| thin(&pool, name, 64 * MIB));
    let size = pool.usage().free;
    fill(&a, 0, size, 1);
    let (mut user, allocated) = (User::new(&b, true), base.state().allocated());
    user.hurry();
    assert_eq!((pool.usage().free, user.write(0, &bytes(BLOCK, 2))), (0, Err(IoError::NoSpace)));

    (0..size / MIB).for_each(|n| run(&a, Op::Discard { len: MIB / 4 }, n * MIB + MIB / 2));
    eventually(|| pool.usage().free == size / 4);
    assert!(base.state().allocated() < allocated - size / 8);
    fill(&b, 0, size / 4, 2);
    drop((user, a, b, pool));

    assert_clean(&*base);
    let pool = Pool::options().open(base).unwrap();
    assert_runs(&pool.volume("a").unwrap(), 0, &[(1, MIB / 2), (0, MIB / 4), (1, 3 * MIB / 4)]);
    assert_runs(&pool.volume("b").unwrap(), 0, &[(2, size / 4), (0, MIB)]);
}

#[test]
fn a_thick_clone_takes_scattered_writes_in_a_pool_with_no_room_for_pieces() {
    let base = ram(32 * MIB);
    let pool = Pool::options().cluster_size(16 << 10).create(base.clone()).unwrap();
    fill(&thin(&pool, "a", 4 * MIB), 0, 2 * MIB, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    let clone = pool.create_clone("s", "b", Provisioning::Thick).unwrap();
    let mut size = pool.usage().free - MIB;
    pool.create("filler", size, Provisioning::Thick).unwrap();
    while pool.resize("filler", size + (16 << 10)).is_ok() {
        size += 16 << 10;
    }
    let (mut blocks, mut user) = (Vec::from_iter((0..1024).step_by(2)), User::new(&clone, true));
    Rng::with_seed(3).shuffle(&mut blocks);
    blocks.into_iter().for_each(|block| user.write(block * BLOCK, &bytes(BLOCK, 2)).unwrap());
    drop((user, clone, pool));

    assert_clean(&*base);
    let clone = Pool::options().open(base).unwrap().volume("b").unwrap();
    let halves = [1, 0].map(|old| [(2, BLOCK), (old, BLOCK)].repeat(256));
    assert_runs(&clone, 0, &halves.concat());
    fill(&clone, 0, 4 * MIB, 3);
}

#[test]
fn random_work_agrees_with_a_plain_array_for_every_size_of_cluster() {
    for (cluster, how) in
        [(16 << 10, Provisioning::Thick), (MIB, Provisioning::Thin), (4 * MIB, Provisioning::Thin)]
    {
        let base = ram(256 * MIB);
        let mut pool = Pool::options().cluster_size(cluster).create(base.clone()).unwrap();
        let (mut model, mut rng) = (bytes(6 * MIB + 512, 0), Rng::with_seed(cluster));
        pool.create("a", 6 * MIB + 512, how).unwrap();
        for round in 0..8 {
            let volume = pool.volume("a").unwrap();
            let mut user = User::new(&volume, true);
            for _ in 0..400 {
                let unit = if rng.u8(..4) == 0 { 512 } else { 4096 };
                let len =
                    unit * if rng.u8(..40) == 0 { rng.usize(1..400) } else { rng.usize(1..3) };
                let start = unit * rng.usize(..=(model.len() - len) / unit);
                let zeroing = Op::WriteZeroes { len: len as u64, unmap: rng.bool() };
                let (op, byte) =
                    if rng.u8(..5) == 0 { (zeroing, 0) } else { (Op::Write, rng.u8(1..)) };
                model[start..start + len].fill(byte);
                user.run(op, start as u64, &model[start..start + len]).unwrap();
            }
            assert!(read(&volume, 0, 6 * MIB + 512) == model, "{cluster}, round {round}");
            drop((user, volume));
            match round % 4 {
                0 | 1 => pool.snapshot(&[("a", &format!("s{round}"))]).unwrap(),
                2 => pool.delete(&format!("s{}", round - 1)).unwrap(),
                _ => pool.inflate("a").unwrap(),
            }
            drop(pool);
            assert_clean(&*base);
            pool = Pool::options().open(base.clone()).unwrap();
        }
        pool.volumes().iter().map(Volume::name).for_each(|name| pool.delete(&name).unwrap());
        eventually(|| pool.usage().used == 0);
    }
}

#[test]
fn first_writes_in_a_row_that_are_in_flight_together_end_alike_and_show_no_stale_data() {
    let base = Arc::new(Faulty::new(ram(16 * MIB)));
    let volume = thin(&pool_on(base.clone()), "a", 8 * MIB);
    let (mut user, mut rng) = (User::new(&volume, true), Rng::with_seed(4));
    // This is too much for the log, whose writes are never merged.
    user.write(7 * MIB, &bytes(MIB, 1)).unwrap();
    let (mut dice, mut offset) = (Rng::with_seed(5), 0);
    base.set_rule(move |request| match (request.op(), dice.u8(..40)) {
        (Op::Write, 0) if std::thread::current().name() != Some("pool") => {
            Some(Fault::Fail(IoError::Os(5)))
        }
        (_, delay) => Some(Fault::Delay((delay % 4).into())),
    });
    while offset < 6 * MIB {
        for _ in 0..8 {
            let len = rng.choice([512, 3584, BLOCK, BLOCK, BLOCK, 5 * BLOCK]).unwrap();
            user.submit(User::request(Op::Write, offset, &bytes(len, rng.u8(1..100))));
            offset += len;
        }
        let mut done = Vec::new();
        while done.len() < 8 {
            done.extend(user.reap());
        }
        for write in done {
            let (byte, found) =
                (write.data().read::<u8>(0).unwrap(), read(&volume, write.offset(), write.size()));
            assert!(found.iter().all(|&it| it == byte || it == 0 && write.result().is_err()));
        }
    }
}

#[test]
fn parts_that_were_freed_without_a_discard_return_to_a_sparse_base_at_the_next_opening() {
    let base = Storage::new(64 * MIB);
    let pool = Pool::options().create(base.clone()).unwrap();
    pool.set_passes_discards(false);
    let volume = thin(&pool, "a", 8 * MIB);
    fill(&volume, 0, 8 * MIB, 1);
    (0..8).for_each(|n| run(&volume, Op::Discard { len: MIB - BLOCK }, n * MIB));
    drop((volume, pool));
    let before = base.state().allocated();
    let volume = Pool::options().open(base.clone()).unwrap().volume("a").unwrap();
    eventually(|| base.state().allocated() <= before - 8 * (MIB - BLOCK));
    assert_runs(&volume, 0, &[(0, MIB - BLOCK), (1, BLOCK)].repeat(8));
}
