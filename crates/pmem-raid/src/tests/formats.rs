//! Golden images, and stored metadata that is damaged or from a later release.

use std::fs;
use std::path::PathBuf;

use bdev::Op;
use fastrand::Rng;

use super::INTENT_LIMITS;
use super::crashes::Medium;
use super::fixture::*;
use super::power::Lines;
use super::stepped::SteppedArray;
use crate::format::superblock::SIZE;
use crate::geometry::LOG_START;
use crate::shared::IntentLimits;
use crate::{Health, Level, Quorum};

/// The logs and four rows.
const MEMBER: usize = 20 * 4096;

/// An image is its members, each without the sectors that are zeros: for each other sector, its
/// number in 16 bits and then its bytes.
fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "golden", &format!("{name}-v1.img")].iter().collect()
}

fn load(name: &str, disks: &Disks) {
    let size = disks.0[0].bdev().info().size() as usize;
    let mut all = vec![0; disks.0.len() * size];
    for sector in fs::read(path(name)).unwrap().chunks(514) {
        let number = usize::from(u16::from_le_bytes([sector[0], sector[1]]));
        all[number * 512..][..512].copy_from_slice(&sector[2..]);
    }
    disks.0.iter().zip(all.chunks(size)).for_each(|(disk, image)| disk.write(0, image));
}

fn save(name: &str, all: &[u8]) {
    let sectors = all.chunks(512).enumerate().filter(|(_, sector)| *sector != [0; 512]);
    let image = sectors.flat_map(|(n, sector)| [&(n as u16).to_le_bytes(), sector].concat());
    fs::write(path(name), image.collect::<Vec<_>>()).unwrap();
}

/// The first sector of each 4 KiB is noise, so that an image stays small.
fn pattern(len: usize, generation: u64) -> Vec<u8> {
    let block = |n| [noise(n + 100 * generation, 512), vec![0; 3584]].concat();
    (0..len as u64 / 4096).flat_map(block).collect()
}

/// It has a write quorum of two.
const REPLICAS: &str = "raid1-quorum";

/// Each has had its first block written again, and lost the power with a record of that live.
const IMAGES: [(&str, Level, usize, bool); 8] = [
    ("linear", Level::Linear, 2, true),
    ("raid0", Level::Raid0, 2, true),
    ("raid1", Level::Raid1, 2, false),
    ("raid5", Level::Raid5, 3, false),
    ("raid5-atomic", Level::Raid5, 3, true),
    ("raid6", Level::Raid6, 5, false),
    ("raid10", Level::Raid10, 4, false),
    (REPLICAS, Level::Raid1, 3, false),
];

#[test]
fn golden_images_recover_and_read_back_with_any_one_member_gone() {
    for (name, level, members, is_atomic) in IMAGES {
        for gone in (0..=members).filter(|&gone| level.is_redundant() || gone == members) {
            for disks in Disks::both(members, MEMBER) {
                load(name, &disks);
                let array = disks.open(&crate::Array::options(level), !(1 << gone)).unwrap();
                let data = contents(&array).unwrap();
                let (old, new) = (pattern(data.len(), 0), pattern(4096, 1));
                let is_either = |n: usize| data[n] == new[n] || !is_atomic && data[n] == old[n];
                assert!((0..4096).all(is_either) && data[4096..] == old[4096..], "{name}, {gone}");
                assert!(gone < members || !level.is_redundant() || scrub(&array, false) == 0);
            }
        }
    }
}

#[test]
#[ignore = "it writes the images of a new version of the format, and never replaces any"]
fn write_golden_images() {
    for (name, level, members, is_atomic) in IMAGES.into_iter().filter(|(n, ..)| !path(n).exists())
    {
        let mut medium = Lines::blank(members, MEMBER, 0);
        medium.record();
        let mut options = options(level).stripe(4096).atomic_sectors(is_atomic);
        if name == REPLICAS {
            options = options.quorum(Quorum::new(2));
        }
        let mut stepped =
            SteppedArray::open(&options, (0..members).map(|n| medium.member(n)).collect()).unwrap();
        let size = bdev::Bdev::info(&stepped.array).size() as usize;
        let mut before = 0;
        for bytes in [pattern(size, 0), pattern(4096, 1)] {
            before = medium.moment();
            stepped
                .run(Op::Write, 0, conformance::User::request(Op::Write, 0, &bytes).data())
                .unwrap();
        }
        let moment = medium.first_write_from(before, stepped.array.shared.geometry.data_start);
        drop(stepped);
        let all = medium.cut(moment, &mut Rng::with_seed(3)).images().concat();
        save(name, &all);
    }
}

/// Both have the extended log, and lost the power after their first mirror or unit was changed.
/// The mirrors have a wide intent, and the parity array a record of zeros for its first two rows.
const EXTENDED: [(&str, Level, usize); 2] =
    [("raid1-wide", Level::Raid1, 2), ("raid5-zeros", Level::Raid5, 3)];

/// Enough for more than a narrow extent.
const LARGE_MEMBER: usize = 2 * MIB;

#[test]
fn golden_images_of_the_extended_log_recover_and_a_clean_stop_clears_the_feature() {
    for (name, level, members) in EXTENDED {
        for gone in 0..=members {
            let disks = Disks::block(members, LARGE_MEMBER);
            load(name, &disks);
            let features = |n: usize| [0, SIZE as u64].map(|at| disks.0[n].read(at, 512)[24]);
            assert_eq!(features(0), [2, 2]);
            let array = disks.open(&crate::Array::options(level), !(1 << gone)).unwrap();
            let data = contents(&array).unwrap();
            if level == Level::Raid5 {
                assert!(data[..4 * 4096] == [0; 4 * 4096], "{name}, {gone}");
                assert!(data[4 * 4096..8 * 4096] == pattern(8 * 4096, 0)[4 * 4096..]);
            }
            assert!(gone < members || scrub(&array, false) == 0);
            drop(array);
            assert_eq!(features((gone + 1) % members), [0, 0]);
        }
    }
}

#[test]
#[ignore = "it writes the images of a new feature, and never replaces any"]
fn write_golden_images_of_the_extended_log() {
    for (name, level, members) in EXTENDED.into_iter().filter(|(n, ..)| !path(n).exists()) {
        INTENT_LIMITS.set(Some(IntentLimits { count: 4, narrow: 4096, wide: 64 << 20 }));
        let disks = Disks::block(members, LARGE_MEMBER);
        let chosen = (0..members).map(|n| disks.member(n)).collect();
        let mut stepped = SteppedArray::open(&options(level).stripe(4096), chosen).unwrap();
        let (old, start) = (pattern(8 * 4096, 0), stepped.array.shared.geometry.data_start);
        stepped.run(Op::Write, 0, conformance::User::request(Op::Write, 0, &old).data()).unwrap();
        stepped.mismatches();
        let before = disks.0[1].read(start, 8192);
        stepped.run(Op::Discard { len: 4 * 4096 }, 0, &guest_mem::Scatter::new()).unwrap();
        drop(stepped);
        disks.0[1].write(start, &before);
        save(name, &disks.0.iter().flat_map(Disk::image).collect::<Vec<_>>());
    }
}

/// Changes both superblocks of a disk, and gives them the checksums to match.
fn forge(disk: &Disk, change: impl Fn(&mut [u8])) {
    let mut both = disk.read(0, 2 * SIZE);
    for copy in both.chunks_mut(SIZE) {
        change(copy);
        let sum = crc32fast::hash(&copy[12..]);
        copy[8..12].copy_from_slice(&sum.to_le_bytes());
    }
    disk.write(0, &both);
}

#[test]
fn a_later_version_or_an_incompatible_feature_is_refused_and_a_compatible_one_is_not() {
    for (at, opens) in [(12, false), (16, true), (24, false)] {
        let disks = Disks::block(3, MEMBER);
        load("raid5", &disks);
        forge(&disks.0[1], |copy| copy[at] |= 4);
        match disks.open(&crate::Array::options(Level::Raid5).force(true), !0) {
            Ok(array) => assert!(opens && array.status().health == Health::Healthy),
            refused => assert_refused(refused.inspect_err(|_| assert!(!opens)), "a later release"),
        }
    }
}

#[test]
fn replicas_keep_their_quorum_and_one_that_makes_no_sense_is_damage() {
    let open = |disks: &Disks, which| disks.open(&options(Level::Raid1).stripe(4096), which);
    let disks = Disks::block(3, MEMBER);
    for (at, value) in [(152, 0), (152, 4), (159, 0x80), (167, 1)] {
        load(REPLICAS, &disks);
        assert_refused(open(&disks, 0b1), "with a write quorum of 2");
        disks.0.iter().for_each(|disk| forge(disk, |copy| copy[at] = value));
        assert_refused(open(&disks, !0), "superblock that is damaged");
    }
}

#[test]
fn ranges_of_disagreement_have_their_places_in_the_superblock() {
    let disks = Disks::block(4, MEMBER);
    load("raid10", &disks);
    for (at, range) in [(168, [1_u64, 2, 4]), (936, [0, 1, 2])] {
        let words = range.map(u64::to_le_bytes).concat();
        disks.0.iter().for_each(|it| forge(it, |copy| copy[at..at + 24].copy_from_slice(&words)));
    }
    let status = disks.open(&crate::Array::options(Level::Raid10), !0).unwrap().status();
    let found: Vec<_> = status.mismatches.into_iter().map(|it| (it.slots, it.bytes)).collect();
    assert_eq!(found, [(0..2, 2 * 4096..3 * 4096), (2..4, 5 * 4096..8 * 4096)]);
}

#[test]
fn either_superblock_is_enough() {
    for start in [0, SIZE as u64] {
        let disks = Disks::block(2, MIB);
        let (array, mut data) = disks.filled(&options(Level::Raid1), 2);
        array.fail("0").unwrap();
        change(&array, &mut data, 0, 4096);
        drop(array);
        disks.0[1].write(start + 2048, &[0xff; 512]);
        assert!(contents(&disks.open(&options(Level::Raid1), !0).unwrap()) == Ok(data));
    }
}

#[test]
fn nonsense_with_a_good_checksum_is_refused_or_served_and_never_a_panic() {
    let mut rng = Rng::with_seed(1);
    for round in 0..700 {
        let (name, level, members, _) = IMAGES[round % (IMAGES.len() - 1)];
        let disks = Disks::mapped(members, MEMBER);
        load(name, &disks);
        let (value, victims) = ([0, 1, 3, 0x80, 0xff][rng.usize(..5)], rng.usize(1..=members));
        let at = [rng.usize(32..152), 2048 + rng.usize(..64 * members)][rng.usize(..2)];
        let in_header = rng.usize(12..48);
        for disk in &disks.0[..victims] {
            if round % 3 > 0 {
                forge(disk, |copy| copy[at] = value);
                continue;
            }
            let mut header = disk.read(LOG_START, 512);
            header[in_header] = value;
            let sum = crc32fast::hash(&header[12..(32 + 16 * usize::from(header[14])).min(512)]);
            header[8..12].copy_from_slice(&sum.to_le_bytes());
            disk.write(LOG_START, &header);
        }
        let options = crate::Array::options(level).rebuild_rate(u64::MAX);
        if let Ok(mut stepped) =
            SteppedArray::open(&options, (0..members).map(|n| disks.member(n)).collect())
        {
            let data = guest_mem::Scatter::allocate(8192).unwrap();
            let served = [Op::Write, Op::Read].map(|op| stepped.run(op, 0, &data));
            assert_eq!(served, [Ok(()); 2]);
            stepped.settle();
        }
    }
}
