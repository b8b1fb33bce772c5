//! An image of each version of the format, which every later release must open. They are never made
//! again.

use std::sync::Arc;

use bdev::{Bdev, Ram};
use conformance::User;

use crate::*;

const SIZE: u64 = 2 * MIB;
pub(crate) const SMALL: u64 = 16 << 10;
pub(crate) const FAR: u64 = 5000 * SMALL;

/// Each sector that is not zeros: its number, a length and that many bytes, the last of which
/// fills the rest. Both numbers are 16 bits, little-endian.
pub(crate) const IMAGE: &[u8] = include_bytes!("pool-v1.sectors");
const IMAGE_2: &[u8] = include_bytes!("pool-v2.sectors");

pub(crate) fn unpack(mut packed: &[u8]) -> Arc<Ram> {
    let base = ram(SIZE);
    let mut user = User::new(&*base, true);
    while let [a, b, c, d, rest @ ..] = packed {
        let (head, rest) = rest.split_at(u16::from_le_bytes([*c, *d]).into());
        let mut sector = head.to_vec();
        sector.resize(512, head[head.len() - 1]);
        user.write(512 * u64::from(u16::from_le_bytes([*a, *b])), &sector).unwrap();
        packed = rest;
    }
    base
}

#[test]
fn the_first_format_still_opens() {
    let base = unpack(IMAGE);
    assert_clean(&*base);
    let pool = options().open(base).unwrap();
    assert_eq!(pool.uuid().to_string(), "f9119887-820d-4f5c-82f7-44031daa085e");
    let usage = pool.usage();
    assert_eq!((pool.cluster_size(), usage.used, usage.reserved), (SMALL, 4 * SMALL, 4 * SMALL));

    let summary = |volume: &Volume| {
        let it = volume.describe();
        format!("{} {} {:?} {:?} {:?}", it.name, it.size, it.provisioning, it.parent, it.source)
    };
    let expected = [
        r#"clone 1073741824 Some(Thin) Some("monday") None"#,
        r#"monday 1073741824 None None Some("root")"#,
        r#"root 1073741824 Some(Thin) Some("monday") None"#,
        "thick 66048 Some(Thick) None None",
    ];
    assert_eq!(pool.volumes().iter().map(summary).collect::<Vec<_>>(), expected);

    let [clone, monday, root, thick] = &pool.volumes()[..] else { unreachable!() };
    assert_eq!(root.describe().uuid.to_string(), "2d9bb94b-cb68-47e1-939c-32c4695bcced");
    assert_runs(root, 0, &[(1, 512), (3, 512), (0, 2 * SMALL)]);
    assert_runs(thick, 0, &[(0, 4 * SMALL), (4, 512)]);
    for volume in [clone, monday] {
        assert_runs(volume, 0, &[(1, 1024), (0, 2 * SMALL)]);
    }
    for volume in [clone, monday, root] {
        assert_runs(volume, FAR - 512, &[(0, 512), (2, 512), (0, SMALL)]);
    }
    assert_eq!(root.content_id(), None);
    pool.create("new", SMALL, Provisioning::Thin).unwrap();
}

fn boot_id() -> [u64; 2] {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let boot = boot.trim().replace('-', "");
    [&boot[..16], &boot[16..]].map(|half| u64::from_str_radix(half, 16).unwrap())
}

/// A folder with a journal for the image of version 1. Its words are those that `docs/formats.md` specifies.
pub(crate) fn journal_of(entries: &[[u64; 9]]) -> tempfile::TempDir {
    let [high, low] = boot_id();
    let mut words = vec![u64::from_le_bytes(*b"VHTJRNL\x01"), high, low, 6, 0, 0, 0, 0];
    words.extend(entries.concat());
    words.resize(8 + 2048 * 9, 0);
    let dir = tempfile::tempdir().unwrap();
    let journal: Vec<_> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
    std::fs::write(dir.path().join("pool-8e7ebb7731c3300f.journal"), journal).unwrap();
    dir
}

/// `root` has id 1 and sequence number 3.
#[test]
fn the_first_format_of_the_journal_is_still_replayed() {
    let entries = [
        [5, 1, 5000, 5001, 0, 0, 0, 0, 0],
        [u64::MAX, 1, 3, 4, 41, 0, 0, 0, 0b10],
        [3, 1, 0, 1, 0, 0, 0, 0, 0],
        [4, 1, 2, 3, 40, 0, 0, 0, 0],
    ];
    let (dir, base) = (journal_of(&entries), unpack(IMAGE));
    fill(&*base, 40 * SMALL, 2 * SMALL, 5);

    let pool = options().journal_dir(dir.path()).open(base).unwrap();
    let root = pool.volume("root").unwrap();
    assert_runs(&root, 0, &[(1, 512), (3, 512), (0, 2 * SMALL - 1024), (5, SMALL)]);
    assert_runs(&root, 3 * SMALL, &[(0, 512), (5, 512), (0, SMALL)]);
    assert_runs(&root, FAR, &[(0, SMALL)]);
}

/// The offsets are those that `docs/formats.md` specifies.
#[test]
fn what_was_added_to_the_first_format_is_stored_where_it_is_specified() {
    let base = ram(SIZE);
    let pool = Pool::options().cluster_size(SMALL).create(base.clone()).unwrap();
    let volume = pool.create("a", 40 * SMALL, Provisioning::Thick).unwrap();
    let superblock = read(&*base, 0, 512);
    assert_eq!([136, 140].map(|at| number(&superblock, at, 4)), [0b11, 8], "flags, high water");
    assert_eq!([144, 152].map(|at| number(&superblock, at, 8)), [0, 0], "epoch, write-through");
    assert!(number(&superblock, 164, 4) - number(&superblock, 160, 4) >= 40, "the longest run");
    let record = read(&*base, number(&superblock, 88, 8), 4096);
    assert_eq!((Some(number(&record, 360, 8)), number(&record, 368, 8)), (volume.content_id(), 0));
    drop((volume, pool));
    assert_eq!(number(&read(&*base, 0, 512), 136, 4), 0b10, "it is closed");
}

#[test]
fn the_entries_that_were_added_to_the_journal_are_replayed() {
    let entries = [[9, 3, 0, 0, 0, 77, 0, 0, 0], [1 << 63, 1, 0, 0, 0, 0, 0, 0, 0]];
    let (dir, base) = (journal_of(&entries), unpack(IMAGE));
    let pool = options().journal_dir(dir.path()).open(base).unwrap();
    let [root, clone] = ["root", "clone"].map(|name| pool.volume(name).unwrap());
    assert_eq!((flush(&root), flush(&clone)), (Err(IoError::WritesLost), Ok(())));
    assert_eq!(clone.content_id(), Some(77));
}

/// The power failed after two flushes that are only in the log.
#[test]
fn the_second_format_still_opens() {
    let base = unpack(IMAGE_2);
    assert_clean(&*base);
    assert_eq!(versions(&*base), [2, 2]);
    let pool = options().open(base).unwrap();
    let [clone, monday, root] = &pool.volumes()[..] else { unreachable!() };
    assert_runs(monday, 0, &[(1, 2 * SMALL), (0, BLOCK), (2, BLOCK), (0, SMALL)]);
    assert_runs(root, 0, &[(1, BLOCK), (3, BLOCK), (1, 6 * BLOCK), (0, BLOCK), (2, BLOCK)]);
    assert_runs(clone, 0, &[(1, SMALL), (0, BLOCK), (1, 3 * BLOCK), (0, BLOCK), (2, BLOCK)]);
    assert_runs(root, FAR - BLOCK, &[(0, BLOCK), (4, BLOCK), (0, BLOCK), (5, BLOCK), (0, BLOCK)]);
    assert_eq!((pool.usage().used, root.info().granule()), (12 * BLOCK, 4096));
}

/// The words are those that `docs/formats.md` specifies.
#[test]
fn the_second_format_of_the_journal_is_still_replayed() {
    let (base, dir) = (unpack(IMAGE_2), tempfile::tempdir().unwrap());
    let superblock = read(&*base, 0, 512);
    let [generation, session, log_id] = [48, 56, 432].map(|at| number(&superblock, at, 8));
    let [high, low] = boot_id();
    // Only the first record of the log is known to be flushed.
    let mut words = vec![u64::from_le_bytes(*b"VHTJRNL\x02"), high, low, generation, 0, 0, 0];
    words.push(log_id.wrapping_add(1));
    words.resize(16, 0);
    words.extend([[101, 1, 1 << 24 | 2, 0], [100, 1, 12 << 24 | 2, 401], [102, 1, 0, 77]].concat());
    words.resize(1 << 18, 0);
    let journal: Vec<_> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
    std::fs::write(dir.path().join(format!("pool-{session:016x}.journal")), journal).unwrap();
    fill(&*base, 400 * BLOCK, SMALL, 6);

    let root = options().journal_dir(dir.path()).open(base).unwrap().volume("root").unwrap();
    assert_runs(&root, 0, &[(1, BLOCK), (0, 2 * BLOCK), (1, 5 * BLOCK)]);
    assert_runs(&root, 11 * BLOCK, &[(0, BLOCK), (6, 2 * BLOCK), (0, BLOCK)]);
    assert_runs(&root, FAR, &[(4, BLOCK), (0, SMALL)]);
    assert_eq!(root.content_id(), Some(77));
}
