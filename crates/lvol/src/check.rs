//! Checks a pool that is not open.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bdev::Bdev;
use uuid::Uuid;

use crate::Error;
use crate::format::{LEAF, Mask, Piece};
use crate::store::{Disk, Loaded, load};

/// What [`check`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// The pool's identity.
    pub uuid: Uuid,
    /// The pool's size in bytes.
    pub size: u64,
    /// The bytes of the subclusters that the pool's volumes have.
    pub used: u64,
    /// How many volumes and snapshots the pool has.
    pub volumes: usize,
    /// Each thing that is wrong, with its remedy. A pool that merely lost power has none.
    pub problems: Vec<String>,
}

/// Reads both copies of all metadata, and checks it against itself. Nothing is written, and no one
/// else may write meanwhile.
pub fn check(base: &dyn Bdev) -> Result<Findings, Error> {
    let mut loaded = load(&mut Disk::open(base)?, base.info())?;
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
    if loaded.log.has_gap() {
        problems.push(
            "a record of the log is bad in both copies; verify the data of all volumes".into(),
        );
    }
    cross_check(&loaded, &mut problems);
    for places in loaded.log.entries().filter_map(|logged| logged.entry.places()) {
        let part =
            geometry.part_of(&places).filter(|part| loaded.space.can_hold_data(part.cluster));
        part.into_iter().for_each(|part| loaded.space.share_part(part));
    }
    Ok(Findings {
        uuid: Uuid::from_bytes(superblock.uuid),
        size: geometry.bytes(superblock.clusters.get()),
        used: loaded.space.referenced_bytes(),
        volumes: loaded.volumes.len(),
        problems,
    })
}

/// Checks that each mapped cluster is in the bitmap, that a subcluster is shared only by relatives
/// and at the same offset, and that no volume maps one of its own twice.
fn cross_check(loaded: &Loaded, problems: &mut Vec<String>) {
    let (geometry, mut seen) = (loaded.superblocks.geometry, HashSet::new());
    // For each of the pool's clusters, the subclusters that each family has at each offset.
    let mut uses: HashMap<u32, Vec<(_, Mask)>> = HashMap::new();
    for volume in &loaded.volumes {
        let (family, name, mappings) =
            (volume.record.family, &volume.record.name, &volume.mappings);
        let (mut unmarked, mut misplaced) = (0_u64, 0_u64);
        let mut visit = |piece: Piece, is_leaf_shared: bool| {
            unmarked +=
                u64::from(!loaded.is_marked(piece.cluster) && loaded.bitmap.lost.is_empty());
            let (who, mask) = ((family, piece.index, piece.shift), piece.in_pool());
            if is_leaf_shared || !(mask - loaded.space.sole(piece.cluster)).is_empty() {
                let others = uses.entry(piece.cluster).or_default();
                let clashes = |(other, its): &(_, Mask)| *other != who && !(*its & mask).is_empty();
                misplaced += u64::from(others.iter().any(clashes));
                match others.iter_mut().find(|(other, _)| *other == who) {
                    Some((_, its)) => *its = *its | mask,
                    None => others.push((who, mask)),
                }
            }
        };
        for (&number, leaf) in &mappings.leaves {
            if seen.insert((Arc::as_ptr(leaf).addr(), family)) {
                let whole =
                    leaf.mappings(number).map(|(index, it)| Piece::whole(index, it, geometry));
                whole.for_each(|piece| visit(piece, Arc::strong_count(leaf) > 1));
            }
        }
        for leaf in mappings.pieces.leaves() {
            if seen.insert((Arc::as_ptr(leaf).addr(), family)) {
                leaf.pieces().iter().for_each(|piece| visit(*piece, Arc::strong_count(leaf) > 1));
            }
        }
        let mut mapped = (u32::MAX, Mask::EMPTY);
        for (&Piece { index, mask, .. }, _) in mappings.pieces.range(0..u32::MAX) {
            if mapped.0 != index {
                let is_whole =
                    mappings.leaves.get(&(index / LEAF)).is_some_and(|it| it.get(index) != 0);
                mapped = (index, if is_whole { geometry.all() } else { Mask::EMPTY });
            }
            misplaced += u64::from(!(mapped.1 & mask).is_empty());
            mapped.1 = mapped.1 | mask;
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
}
