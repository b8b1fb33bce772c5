//! Metadata that has decayed, or was made up. This reads the format as its page describes it.

use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op, Ram};
use conformance::User;
use lvol::{Error, Provisioning};

use crate::*;

const PAGE: u64 = 4096;
const DIRECTORY: u64 = 88;
const BITMAP: u64 = 112;
const MAP: u64 = 80;
const PIECES: u64 = 376;

/// The offsets of the pointers that lead from the superblock to some page.
#[derive(Clone)]
struct Path(Vec<u64>);

impl Path {
    fn target(&self, base: &dyn Bdev) -> u64 {
        let at = *self.0.last().unwrap();
        let page = read(base, at / PAGE * PAGE, PAGE);
        u64::from_le_bytes(page[(at % PAGE) as usize..][..8].try_into().unwrap())
    }

    fn then(mut self, base: &dyn Bdev, offset: u64) -> Self {
        self.0.push(self.target(base) + offset);
        self
    }

    /// To the record of a volume, in a directory of height 1.
    fn record(base: &dyn Bdev, index: u64) -> Self {
        Self(vec![DIRECTORY]).then(base, 16 * index)
    }

    fn wreck(&self, base: &dyn Bdev) {
        let at = self.target(base);
        [at, at + CLUSTER / 2].into_iter().for_each(|at| fill(base, at + 512, 512, 0xee));
    }

    /// Changes the page, and corrects every checksum above it.
    fn forge(&self, base: &dyn Bdev, change: impl FnOnce(&mut [u8])) {
        let (mut user, mut at) = (User::new(base, true), self.target(base));
        let mut page = user.read(at, 4096).unwrap();
        change(&mut page);
        for pointer in self.0.iter().rev() {
            [at, at + CLUSTER / 2].into_iter().for_each(|at| user.write(at, &page).unwrap());
            let crc = crc32fast::hash(&page);
            at = pointer / PAGE * PAGE;
            page = user.read(at, 4096).unwrap();
            page[(pointer % PAGE) as usize + 8..][..4].copy_from_slice(&crc.to_le_bytes());
        }
        write_superblocks(base, &mut page);
    }
}

/// Volumes 0 and 1 are clones of one snapshot, since deleted, and 2 has no relative.
fn three_volumes() -> Arc<Ram> {
    let base = ram(4 * MIB);
    let pool = pool_on(base.clone());
    fill(&thin(&pool, "origin", MIB), 0, 4 * CLUSTER, 1);
    pool.snapshot(&[("origin", "s")]).unwrap();
    pool.delete("origin").unwrap();
    fill(&pool.create_clone("s", "a", Provisioning::Thin).unwrap(), 4 * CLUSTER, CLUSTER, 2);
    pool.snapshot(&[("a", "t")]).unwrap();
    pool.delete("s").unwrap();
    fill(&pool.create_clone("t", "b", Provisioning::Thin).unwrap(), 5 * CLUSTER, CLUSTER, 3);
    pool.delete("t").unwrap();
    fill(&pool.volume("a").unwrap(), 5 * CLUSTER, CLUSTER, 4);
    fill(&thin(&pool, "c", 4 * MIB), 0, CLUSTER, 5);
    base
}

#[test]
fn one_bad_copy_of_any_page_or_superblock_loses_nothing_and_is_repaired() {
    let base = three_volumes();
    let record = Path::record(&*base, 0);
    let paths =
        [Path(vec![DIRECTORY]), Path(vec![BITMAP]), record.clone(), record.then(&*base, MAP)];
    for which in 0..2 {
        let pages = paths.iter().map(|path| path.target(&*base) + which * CLUSTER / 2);
        let places: Vec<_> = pages.chain([which * (64 << 10)]).collect();
        places.iter().for_each(|&at| fill(&*base, at, 512, 0xee));
        assert_eq!(lvol::check(&*base).unwrap().problems.len(), places.len());
        let volume = options().open(base.clone()).unwrap().volume("a").unwrap();
        assert_runs(&volume, 0, &[(1, 4 * CLUSTER), (2, CLUSTER), (4, CLUSTER), (0, CLUSTER)]);
        drop(volume);
        assert_clean(&*base);
    }
    paths[1].wreck(&*base);
    drop(options().open(base.clone()).unwrap());
    assert_clean(&*base);
}

#[test]
fn a_damaged_volume_leaves_the_others_in_service_and_keeps_its_clusters_until_deleted() {
    for (loses_record, name) in [(false, "a"), (true, "damaged-0")] {
        let base = three_volumes();
        let record = Path::record(&*base, 0);
        let leaf = record.clone().then(&*base, MAP);
        let entries = read(&*base, leaf.target(&*base), PAGE);
        if loses_record { record } else { leaf }.wreck(&*base);
        let problems = lvol::check(&*base).unwrap().problems;
        assert!(problems.len() == 1 && problems[0].contains(name), "{problems:?}");

        // Whatever the others do, over two runs.
        for byte in [8, 9] {
            let pool = options().open(base.clone()).unwrap();
            assert!(pool.volume(name).unwrap().describe().damage.is_some());
            assert!(matches!(pool.snapshot(&[(name, "s")]), Err(Error::Damaged { .. })));
            let [b, c] = ["b", "c"].map(|name| pool.volume(name).unwrap());
            run(&c, Op::Discard { len: 4 * MIB }, 0);
            fill(&b, 0, 2 * CLUSTER, byte);
            run(&b, Op::Discard { len: MIB - 2 * CLUSTER }, 2 * CLUSTER);
            eventually(|| c.describe().allocated == 0 && pool.flush().is_ok());
            eventually(|| pool.usage().free > 16 * CLUSTER);
            fill(&c, 0, pool.usage().free - 4 * CLUSTER, byte);
            assert_runs(&b, 0, &[(byte, 2 * CLUSTER), (0, CLUSTER)]);
        }

        for (entry, byte) in entries.chunks(4).zip([1, 1, 1, 1, 2, 4]) {
            let cluster = u32::from_le_bytes(entry.try_into().unwrap());
            assert_runs(&*base, u64::from(cluster) * CLUSTER, &[(byte, CLUSTER)]);
        }

        let pool = options().open(base.clone()).unwrap();
        [name, "c"].into_iter().for_each(|name| pool.delete(name).unwrap());
        eventually(|| pool.usage().used == 2 * CLUSTER);
        drop(pool);
        assert_clean(&*base);
    }
}

#[test]
fn a_volume_whose_record_was_unreadable_for_a_while_comes_back_whole() {
    let base = Arc::new(Faulty::new(ram(32 * MIB)));
    let (pool, leaf) = (pool_on(base.clone()), 1024 * CLUSTER);
    // Its map fills clusters of its own, and shares its other leaves.
    let volume = thin(&pool, "a", 40 * leaf);
    (0..10).for_each(|n| fill(&volume, n * leaf, CLUSTER + 512, 1));
    pool.snapshot(&[("a", "s")]).unwrap();
    pool.create_clone("s", "b", Provisioning::Thin).unwrap();
    pool.delete("s").unwrap();
    (10..40).for_each(|n| fill(&volume, n * leaf, CLUSTER + 512, 1));
    drop((volume, pool));

    let at = Path::record(&*base, 0).target(&*base);
    base.set_rule(move |it| {
        let is_record = it.op() == Op::Read && [at, at + CLUSTER / 2].contains(&it.offset());
        is_record.then_some(Fault::Fail(IoError::Os(5)))
    });
    for byte in [2, 3] {
        let pool = options().open(base.clone()).unwrap();
        assert!(pool.has_nameless_volumes());
        for n in 0..40 {
            fill(&pool.volume("b").unwrap(), n * leaf, 2 * CLUSTER, byte);
            pool.flush().unwrap();
        }
    }

    base.heal();
    assert_clean(&*base);
    let volume = options().open(base).unwrap().volume("a").unwrap();
    (0..40).for_each(|n| assert_runs(&volume, n * leaf, &[(1, CLUSTER + 512), (0, CLUSTER)]));
}

#[test]
fn a_full_pool_with_a_damaged_volume_still_commits() {
    let base = three_volumes();
    let fill_up = |pool: &Pool| {
        let volume = pool.volume("c").unwrap();
        let mut user = User::new(&volume, true);
        user.hurry();
        assert!(
            (0..64).any(|n| user.write(n * CLUSTER, &bytes(CLUSTER, 6)) == Err(IoError::NoSpace))
        );
    };
    fill_up(&options().open(base.clone()).unwrap());
    Path::record(&*base, 0).wreck(&*base);
    for _ in 0..4 {
        let pool = options().open(base.clone()).unwrap();
        fill_up(&pool);
        for [from, to] in [["b", "x"], ["x", "b"]].repeat(10) {
            pool.rename(from, to).unwrap();
        }
    }
    options().open(base.clone()).unwrap().delete("damaged-0").unwrap();
    assert_clean(&*base);
}

#[test]
fn a_map_that_has_one_leaf_in_two_places_is_damaged() {
    let base = ram(4 * MIB);
    let pool = pool_on(base.clone());
    let [volume, _] = ["a", "b"].map(|name| thin(&pool, name, 1 << 40));
    fill(&volume, 1024 * CLUSTER, CLUSTER, 1);
    drop((volume, pool));
    Path::record(&*base, 0).then(&*base, MAP).forge(&*base, |node| node.copy_within(16..32, 32));
    let pool = options().open(base).unwrap();
    assert!(pool.volume("a").unwrap().describe().damage.is_some());
}

#[test]
fn a_pool_of_a_later_format_or_without_its_directory_is_refused_and_untouched() {
    let refusal = |spoil: &dyn Fn(&dyn Bdev)| {
        let base = three_volumes();
        spoil(&*base);
        let before = read(&*base, 0, 4 * MIB);
        let error = options().open(base.clone()).unwrap_err();
        assert!(options().create(base.clone()).is_err() && read(&*base, 0, 4 * MIB) == before);
        error
    };
    let set = |base: &dyn Bdev, byte: usize| {
        let mut page = read(base, 0, PAGE);
        page[byte] = 3;
        write_superblocks(base, &mut page);
    };
    assert!(matches!(refusal(&|base| set(base, 8)), Error::Unsupported { version: 3, .. }));
    assert!(matches!(refusal(&|base| set(base, 24)), Error::Unsupported { features: 3, .. }));
    assert!(matches!(refusal(&|base| Path(vec![DIRECTORY]).wreck(base)), Error::PoolDamaged(_)));
    assert!(matches!(refusal(&|base| fill(base, 0, 128 << 10, 0)), Error::Occupied(_)));

    let base = three_volumes();
    set(&*base, 16);
    drop(options().open(base.clone()).unwrap());
    assert_eq!(read(&*base, 0, 512)[16], 0, "an unknown compatible feature is cleared");
}

#[test]
fn fsck_finds_a_cluster_that_strangers_share() {
    let base = three_volumes();
    let leaf = |index| Path::record(&*base, index).then(&*base, MAP);
    let cluster = read(&*base, leaf(0).target(&*base), PAGE)[..4].to_vec();
    leaf(2).forge(&*base, |page| page[..4].copy_from_slice(&cluster));
    let problems = lvol::check(&*base).unwrap().problems;
    assert!(problems.len() == 1 && problems[0].contains("also mapped elsewhere"), "{problems:?}");
}

#[test]
fn made_up_metadata_with_sound_checksums_causes_no_panic() {
    let base = three_volumes();
    for volume in options().open(base.clone()).unwrap().volumes() {
        [1, 9, 200].into_iter().for_each(|block| fill(&volume, block * BLOCK, BLOCK, 6));
    }
    let (sound, mut rng) = (read(&*base, 0, 4 * MIB), fastrand::Rng::with_seed(3));
    for _ in 0..250 {
        User::new(&*base, true).write(0, &sound).unwrap();
        let (record, choice) = (Path::record(&*base, rng.u64(..3)), rng.u8(..10));
        let mut spoil = |page: &mut [u8], len: usize| {
            let values = [0, 1, 2, 3, rng.u32(..70), rng.u32(..1024) << 12, rng.u32(..), u32::MAX];
            let value = rng.choice(values).unwrap();
            page[4 * rng.usize(..len / 4)..][..4].copy_from_slice(&value.to_le_bytes());
        };
        match choice {
            0 => Path(vec![DIRECTORY]).forge(&*base, |page| spoil(page, 64)),
            1 | 2 => record.forge(&*base, |page| spoil(page, 112)),
            3 => record.then(&*base, MAP).forge(&*base, |page| spoil(page, 96)),
            4 => record.forge(&*base, |page| spoil(&mut page[376..], 28)),
            5 | 6 => record.then(&*base, PIECES).forge(&*base, |page| spoil(page, 180)),
            _ => {
                let mut page = read(&*base, 0, PAGE);
                if choice == 7 {
                    spoil(&mut page[416..], 24)
                } else {
                    spoil(&mut page[48..], 92)
                }
                write_superblocks(&*base, &mut page);
            }
        }
        assert_eq!(lvol::check(&*base).is_ok(), options().open(base.clone()).is_ok());
        let Ok(pool) = options().open(base.clone()) else { continue };
        for volume in pool.volumes() {
            let described = volume.describe();
            if described.damage.is_none() && described.provisioning.is_some() {
                let mut user = User::new(&volume, true);
                user.hurry();
                let _ = user.write(0, &[1; 512]);
            }
            pool.delete(&described.name).unwrap();
        }
    }
}

#[test]
fn subclusters_that_a_lost_page_of_pieces_maps_are_kept_from_their_neighbours() {
    let base = Arc::new(Faulty::new(ram(4 * MIB)));
    let pool = pool_on(base.clone());
    let volumes = ["a", "b"].map(|name| thin(&pool, name, 8 * MIB));
    for cluster in 0..20 {
        volumes.iter().zip(1..).for_each(|(it, byte)| fill(it, cluster * CLUSTER, BLOCK, byte));
    }
    drop((volumes, pool));

    let at = Path::record(&*base, 0).then(&*base, PIECES).target(&*base);
    base.set_rule(move |it| {
        let is_page = it.op() == Op::Read && [at, at + CLUSTER / 2].contains(&it.offset());
        is_page.then_some(Fault::Fail(IoError::Os(5)))
    });
    for byte in [3, 4] {
        let pool = options().open(base.clone()).unwrap();
        assert!(pool.volume("a").unwrap().describe().damage.is_some());
        let b = pool.volume("b").unwrap();
        run(&b, Op::Discard { len: 8 * MIB }, 0);
        pool.flush().unwrap();
        (0..128).for_each(|cluster| fill(&b, cluster * CLUSTER, BLOCK, byte));
    }

    base.heal();
    assert_clean(&*base);
    let a = options().open(base).unwrap().volume("a").unwrap();
    (0..20).for_each(|cluster| assert_runs(&a, cluster * CLUSTER, &[(1, BLOCK), (0, BLOCK)]));
}

#[test]
fn the_log_keeps_the_flushed_writes_of_a_volume_that_is_unreadable_for_a_while() {
    let storage = storage::Storage::new(8 * MIB);
    let pool = options().create(storage.clone()).unwrap();
    let [a, _] = ["a", "b"].map(|name| thin(&pool, name, 8 * MIB));
    fill(&a, 0, BLOCK, 1);
    flush(&a).unwrap();
    let base = Arc::new(Faulty::new(storage.cut(&mut fastrand::Rng::with_seed(1))));

    let at = Path::record(&*base, 0).target(&*base);
    base.set_rule(move |it| {
        let is_record = it.op() == Op::Read && [at, at + CLUSTER / 2].contains(&it.offset());
        is_record.then_some(Fault::Fail(IoError::Os(5)))
    });
    for byte in [2, 3] {
        let b = options().open(base.clone()).unwrap().volume("b").unwrap();
        for cluster in 0..20 {
            fill(&b, cluster * CLUSTER + u64::from(byte) * BLOCK, BLOCK, byte);
            flush(&b).unwrap();
        }
    }
    base.heal();
    assert_runs(&options().open(base).unwrap().volume("a").unwrap(), 0, &[(1, BLOCK), (0, MIB)]);
}
