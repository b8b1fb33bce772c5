//! Brings the maps of the last checkpoint up to date, from the log and then from the journal.

use std::collections::HashMap;

use super::log::Records;
use super::reader::is_outage;
use super::{Disk, Transfer, checksum_of};
use crate::Error;
use crate::format::{Entry, LogEntry, MAX_CHECKSUMMED, Part};
use crate::map::{Condition, Map};
use crate::shared::Shared;

/// Each volume's page in the directory and its map, by its id.
pub(super) type Maps = HashMap<u64, (u32, Map)>;

pub(super) fn sound(maps: &mut Maps, id: u64) -> Option<&mut Map> {
    maps.get_mut(&id).map(|(_, map)| map).filter(|map| map.condition == Condition::Sound)
}

#[derive(Default)]
pub(super) struct Replayed {
    /// What the log maps for volumes that are damaged, or are not known.
    pub(super) orphans: Vec<Part>,
    pub(super) has_orphans: bool,
    /// Whether writes that were flushed may be missing.
    pub(super) has_losses: bool,
}

pub(super) fn replay_log(
    log: &Records,
    maps: &mut Maps,
    disk: &mut Disk,
    shared: &Shared,
) -> Result<Replayed, Error> {
    let mut replayed = Replayed { has_losses: log.has_gap(), ..Replayed::default() };
    for (number, entries) in log.records.iter().enumerate() {
        let is_last = number + 1 == log.records.len();
        for logged @ LogEntry { entry, .. } in entries.iter().flatten() {
            let Some(map) = sound(maps, entry.volume) else {
                replayed.has_orphans = true;
                replayed.orphans.extend(entry.places().and_then(|it| shared.geometry.part_of(&it)));
                continue;
            };
            if !map.lacks(entry) {
                continue;
            }
            // A record is written only after the flush of the one before it.
            match if is_last { verify(logged, disk, shared)? } else { Some(true) } {
                Some(true) => map.replay_log(entry, is_last),
                verdict => {
                    replayed.has_losses |= verdict.is_none();
                    map.skip_log(entry);
                }
            }
        }
    }
    if replayed.has_losses {
        let label = &shared.label;
        tracing::error!("{label}: a part of its log is unreadable, so flushed writes may be lost");
    }
    Ok(replayed)
}

/// Whether the data that an entry maps has reached the base, or `None` if that cannot be read.
fn verify(logged: &LogEntry, disk: &mut Disk, shared: &Shared) -> Result<Option<bool>, Error> {
    let Some(places) = logged.entry.places() else { return Ok(Some(true)) };
    let [at, end] = [places.start, places.end].map(|it| shared.geometry.offset_of(it));
    let Some(len) = u32::try_from(end - at).ok().filter(|&len| len <= MAX_CHECKSUMMED) else {
        return Ok(Some(false));
    };
    let mut outcome = Ok(0);
    disk.run([Transfer::Read { at, len: len as usize }], |_, data| outcome = data.map(checksum_of));
    match outcome {
        Err(cause) if is_outage(&cause) => Err(Error::Io { action: "read", cause }),
        outcome => Ok(outcome.ok().map(|checksum| checksum == logged.checksum)),
    }
}

pub(super) fn replay_journal(maps: &mut Maps, shared: &Shared) {
    for (slot, entry) in shared.journal.recover() {
        if !sound(maps, entry.volume).is_some_and(|map| map.replay_journal(slot, &entry)) {
            shared.journal.release(slot);
        }
    }
}

/// Puts an entry in the journal and applies it. Returns false if the journal is full.
pub(super) fn add_to_journal(entry: &Entry, map: &mut Map, shared: &Shared) -> bool {
    let (Some(slot), _) = shared.journal.take() else { return false };
    shared.journal.record(slot, entry);
    if !map.replay_journal(slot, entry) {
        shared.journal.release(slot);
    }
    true
}
