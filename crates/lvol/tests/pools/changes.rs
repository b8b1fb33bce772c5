//! What differs between a volume and a snapshot.

use bdev::{Bdev, Op};
use lvol::Volume;

use crate::{BLOCK, CLUSTER, MIB, fill, pool_on, ram, run, thin};

/// The subclusters that have changed.
fn changed(newer: &Volume, older: &Volume) -> Vec<u64> {
    let (mut offset, mut blocks) = (0, Vec::new());
    while offset < newer.info().size() {
        let (has_changed, len) = newer.changed_since(older, offset);
        blocks.extend((offset / BLOCK..(offset + len) / BLOCK).filter(|_| has_changed));
        offset += len;
    }
    blocks
}

#[test]
fn writes_discards_and_growth_show_in_either_direction_and_nothing_else_does() {
    let pool = pool_on(ram(16 * MIB));
    let disk = thin(&pool, "disk", 2048 * CLUSTER);
    fill(&disk, 0, 4 * CLUSTER, 1);
    pool.snapshot(&[("disk", "monday")]).unwrap();
    let monday = pool.volume("monday").unwrap();
    assert_eq!(changed(&disk, &monday), [0; 0]);

    fill(&disk, CLUSTER + 512, 512, 2);
    run(&disk, Op::Discard { len: 2 * BLOCK }, 3 * CLUSTER + BLOCK);
    fill(&disk, 1500 * CLUSTER, 512, 3);
    assert_eq!(changed(&disk, &monday), [16, 49, 50, 24000], "before any flush");
    pool.resize("disk", 4096 * CLUSTER).unwrap();
    fill(&disk, 3000 * CLUSTER, 512, 4);
    pool.snapshot(&[("disk", "tuesday")]).unwrap();
    let tuesday = pool.volume("tuesday").unwrap();
    assert_eq!(changed(&tuesday, &monday), [16, 49, 50, 24000, 48000]);
    assert_eq!(changed(&monday, &tuesday), [16, 49, 50, 24000]);
    assert!(tuesday.is_related_to(&monday) && !thin(&pool, "other", MIB).is_related_to(&monday));
}

#[test]
fn everything_has_changed_since_a_deleted_snapshot_or_one_that_is_none() {
    let pool = pool_on(ram(16 * MIB));
    let disk = thin(&pool, "disk", 2 * CLUSTER);
    pool.snapshot(&[("disk", "monday")]).unwrap();
    let monday = pool.volume("monday").unwrap();
    assert_eq!(changed(&monday, &disk), Vec::from_iter(0..32));
    pool.delete("monday").unwrap();
    assert_eq!(changed(&disk, &monday), Vec::from_iter(0..32));
}
