//! Checks a pool that is not open.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bdev::Bdev;
use uuid::Uuid;

use crate::Error;
use crate::store::{Disk, Loaded, load};

/// What [`check`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// The pool's identity.
    pub uuid: Uuid,
    /// The pool's size in bytes.
    pub size: u64,
    /// The bytes of the clusters that the pool's volumes have.
    pub used: u64,
    /// How many volumes and snapshots the pool has.
    pub volumes: usize,
    /// Each thing that is wrong, with its remedy. A pool that merely lost power has none.
    pub problems: Vec<String>,
}

/// Reads both copies of all metadata, and checks it against itself. Nothing is written, and no one
/// else may write meanwhile.
pub fn check(base: &dyn Bdev) -> Result<Findings, Error> {
    let loaded = load(&mut Disk::open(base)?, base.info())?;
    let (superblock, geometry) = (loaded.superblocks.newest, loaded.superblocks.geometry);
    let repaired = "opening the pool rewrites it";

    let mut problems = Vec::new();
    let broken = loaded.superblocks.broken;
    problems.extend(broken.map(|at| format!("the superblock at byte {at} is bad; {repaired}")));
    for (at, _) in &loaded.repairs {
        problems.push(format!("the copy of a metadata page at byte {at} is bad; {repaired}"));
    }
    if !loaded.bitmap.lost.is_empty() {
        problems.push(format!("the bitmap of clusters is bad in both copies; {repaired}"));
    }
    for volume in &loaded.volumes {
        let damaged = |damage| Error::Damaged { name: volume.record.name.clone(), damage };
        problems.extend(volume.damage(geometry).map(|damage| damaged(damage).to_string()));
    }
    let used = cross_check(&loaded, &mut problems);
    Ok(Findings {
        uuid: Uuid::from_bytes(superblock.uuid),
        size: geometry.bytes(superblock.clusters.get()),
        used: geometry.bytes(used),
        volumes: loaded.volumes.len(),
        problems,
    })
}

/// Checks that each mapped cluster is in the bitmap, and is shared only by relatives and at the
/// same index. Returns how many clusters are mapped.
fn cross_check(loaded: &Loaded, problems: &mut Vec<String>) -> u64 {
    let (mut places, mut seen, mut sole) = (HashMap::new(), HashSet::new(), 0);
    for volume in &loaded.volumes {
        let (family, name) = (volume.record.family, &volume.record.name);
        let (mut unmarked, mut misplaced) = (0_u64, 0_u64);
        for (&number, leaf) in &volume.leaves {
            if !seen.insert((Arc::as_ptr(leaf), family, number)) {
                continue;
            }
            for (index, cluster) in leaf.mappings(number) {
                unmarked += u64::from(!loaded.is_marked(cluster) && loaded.bitmap.lost.is_empty());
                if loaded.space.count(cluster) == 1 && Arc::strong_count(leaf) == 1 {
                    sole += 1;
                } else if *places.entry(cluster).or_insert((family, index)) != (family, index) {
                    misplaced += 1;
                }
            }
        }
        if unmarked > 0 {
            problems.push(format!(
                "{unmarked} clusters of {name:?} are not in the bitmap; opening the pool adds them"
            ));
        }
        if misplaced > 0 {
            problems.push(format!(
                "{misplaced} clusters of {name:?} are also mapped elsewhere; verify its data"
            ));
        }
    }
    sole + places.len() as u64
}
