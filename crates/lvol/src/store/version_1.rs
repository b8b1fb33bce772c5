//! Takes over what the killed user of a pool of version 1 has left in its journal.
//!
//! The pool and that journal stay valid as version 1, in case an upgrade fails.

use std::ops::Range;

use super::replay::{Maps, add_to_journal, sound};
use super::{Disk, Transfer};
use crate::Error;
use crate::format::Entry;
use crate::journal::version_1::{ClusterEntry, OPEN, SECTOR};
use crate::map::Map;
use crate::shared::Shared;

/// Moves the entries to the journal of version 2, and applies them.
pub(super) fn replay(
    entries: &[ClusterEntry],
    maps: &mut Maps,
    disk: &mut Disk,
    shared: &Shared,
) -> Result<(), Error> {
    let geometry = shared.geometry;
    for old in entries {
        let Some(map) = sound(maps, old.volume) else { continue };
        let range = geometry.join(old.range.start, 0)..geometry.join(old.range.end, 0);
        let value = if range.is_empty() { old.content } else { geometry.join(old.cluster, 0) };
        let entry = Entry { sequence: old.sequence, volume: old.volume, range, value };
        let is_kept = match old.sequence {
            _ if old.range.start > old.range.end => true,
            OPEN => {
                let whole = Entry { sequence: map.record.sequence + 1, ..entry };
                let is_sound = old.range.len() == 1 && old.cluster != 0 && map.lacks(&whole);
                !is_sound || replay_open(old, map, disk, shared)?
            }
            _ => add_to_journal(&entry, map, shared),
        };
        if !is_kept {
            map.note_loss();
        }
    }
    Ok(())
}

/// Maps the subclusters that have a written sector, in a cluster that was being filled. Their other
/// sectors get the volume's old data first. Returns false if the journal is full.
fn replay_open(
    old: &ClusterEntry,
    map: &mut Map,
    disk: &mut Disk,
    shared: &Shared,
) -> Result<bool, Error> {
    let (geometry, index) = (shared.geometry, old.range.start);
    let size = geometry.subcluster_size();
    let sectors = |sub: u32| (sub * size..(sub + 1) * size).step_by(SECTOR as usize);
    let touched =
        (0..geometry.subclusters()).filter(|&sub| sectors(sub).any(|it| old.is_written(it)));
    let (mut runs, mut transfers): (Vec<Range<u32>>, _) = (Vec::new(), Vec::new());
    for sub in touched {
        let from = geometry.offset_of(map.lookup(index, sub..sub + 1).place);
        let unwritten = Vec::from_iter(sectors(sub).filter(|&byte| !old.is_written(byte)));
        let rows = unwritten.chunk_by(|a, b| a + SECTOR == *b);
        for row in rows.flat_map(|row| row.chunks(Disk::STEP / SECTOR as usize)) {
            let (to, len) =
                (geometry.bytes(old.cluster) + u64::from(row[0]), row.len() * SECTOR as usize);
            transfers.push(match from {
                0 => Transfer::zero(to..to + len as u64),
                _ => Transfer::Copy { from: from + u64::from(row[0] % size), to, len },
            });
        }
        match runs.last_mut() {
            Some(run) if run.end == sub => run.end += 1,
            _ => runs.push(sub..sub + 1),
        }
    }
    disk.run_all(transfers).map_err(|cause| Error::Io { action: "write to", cause })?;
    Ok(runs.into_iter().all(|subs| {
        let (sequence, value) = (map.record.sequence + 1, geometry.join(old.cluster, subs.start));
        let entry =
            Entry { sequence, volume: old.volume, range: geometry.range_of(index, subs), value };
        add_to_journal(&entry, map, shared)
    }))
}
