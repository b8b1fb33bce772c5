//! The log, in which a flush stores a few changes with one record and one flush of the base.
//!
//! Each checkpoint has all that the log had, and starts it anew under another id.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bdev::IoError;

use super::commit::flush;
use super::reader::is_outage;
use super::{Disk, Store, Transfer};
use crate::Error;
use crate::format::{LOG_ENTRIES, LOG_SLOT, LogEntry, MAX_LOG, PAGE, Superblock, random_id};
use crate::shared::Shared;
use crate::volume::VolumeState;

#[derive(Default)]
pub(super) struct Log {
    /// How many records the log has.
    len: u32,
    /// Whether the log has changes of a damaged volume, and so has to stay as it is.
    pub(super) is_kept: bool,
    /// Rises with each record, also across checkpoints.
    serial: u64,
    /// The volumes that the last record has changes of.
    last_volumes: Vec<Arc<VolumeState>>,
}

impl Log {
    /// A log that was read. It takes no record before a checkpoint has started it anew.
    pub(super) fn new(records: &Records, is_kept: bool) -> Self {
        let len = u32::try_from(records.records.len()).unwrap_or(u32::MAX);
        Self { len, is_kept, ..Self::default() }
    }
}

/// Finds room for the log of a pool that has none: beside the header if the first cluster is large,
/// and otherwise in clusters of its own. A pool that is small or full does without.
pub(super) fn place_log(superblock: &mut Superblock, shared: &Shared) {
    let (geometry, mut space) = (shared.geometry, shared.space());
    let beside = geometry.after_header();
    let wanted = geometry.locate(MAX_LOG.min(geometry.bytes(space.total()) / 64)).0;
    let own =
        (beside.end - beside.start < MAX_LOG / 4).then(|| space.allocate_log(wanted)).flatten();
    let bytes = own.map_or(beside.start..beside.end.min(MAX_LOG), |run| geometry.span(&run));
    if !bytes.is_empty() {
        superblock.set_log(bytes);
        superblock.log_id = random_id().into();
    }
}

/// The log as it was read.
#[derive(Default)]
pub(crate) struct Records {
    /// Each record's entries. A record is `None` if both its copies are bad, and a later one is not.
    pub(crate) records: Vec<Option<Vec<LogEntry>>>,
}

impl Records {
    pub(super) fn read(disk: &mut Disk, superblock: &Superblock) -> Result<Self, Error> {
        let (log, id) = (superblock.log(), superblock.log_id.get());
        let slots = if superblock.has(Superblock::HAS_LOG) { log } else { 0..0 };
        let slots = Vec::from_iter((0..).zip(slots.step_by(2 * PAGE)));
        let (mut records, mut outage, mut read) = (Vec::new(), None, 0);
        // Reading goes on beyond the last record for as many again, to tell a bad one from the end.
        while let batch @ [_, ..] = &slots[read..slots.len().min(2 * records.len() + 2)] {
            let pages = batch.iter().flat_map(|&(_, at)| [at, at + PAGE as u64]);
            disk.run(pages.map(|at| Transfer::Read { at, len: PAGE }), |transfer, data| {
                let (number, mut page) = (batch[transfer / 2].0, [0; PAGE]);
                outage = outage.or(data.err().filter(is_outage));
                if data.is_ok_and(|data| data.read_into(0, &mut page).is_ok())
                    && let Some(entries) = LogEntry::decode_record(&page, id, number)
                {
                    records.resize(records.len().max(number as usize + 1), None);
                    records[number as usize] = Some(entries);
                }
            });
            read += batch.len();
        }
        outage.map_or(Ok(Self { records }), |cause| Err(Error::Io { action: "read", cause }))
    }

    pub(crate) fn has_gap(&self) -> bool {
        self.records.iter().any(Option::is_none)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &LogEntry> {
        self.records.iter().flatten().flatten()
    }
}

impl Store {
    /// Whether the next checkpoint has to start the log anew, even if nothing has changed.
    pub(super) fn needs_new_log(&self, shared: &Shared) -> bool {
        let is_new = self.log.len == 0 && shared.has_log.load(Ordering::Relaxed);
        !self.superblock.log().is_empty() && !self.log.is_kept && !is_new
    }

    /// Answers the flushes of these volumes with one record. Returns `None` if that takes a
    /// checkpoint instead.
    pub(crate) fn append(
        &mut self,
        volumes: &[Arc<VolumeState>],
        disk: &mut Disk,
        shared: &Shared,
    ) -> Option<Result<(), IoError>> {
        let (region, id) = (self.superblock.log(), self.superblock.log_id.get());
        let at = region.start + u64::from(self.log.len) * LOG_SLOT;
        let count: usize = volumes.iter().map(|it| it.lock().log_entries()).sum::<Option<_>>()?;
        if !shared.has_log.load(Ordering::Relaxed) || at >= region.end || count > LOG_ENTRIES {
            return None;
        }

        self.log.serial += 1;
        let (serial, mut entries) = (self.log.serial, Vec::with_capacity(count));
        // A volume that has changed further in this moment gets the next commit.
        let taken = Vec::from_iter(volumes.iter().filter_map(|volume| {
            let mut map = volume.lock();
            map.take_for_log(serial, &mut entries)
                .then(|| (volume, map.pending_ticket(), map.mark()))
        }));
        let page = &LogEntry::encode_record(&entries, id, self.log.len);
        let written = disk.run_all([at, at + PAGE as u64].map(|at| Transfer::Write { at, page }));
        let outcome = written.and_then(|()| flush(disk, shared));
        if outcome.is_err() {
            // The record may or may not be there, so no other can follow it.
            shared.has_log.store(false, Ordering::Relaxed);
            taken.iter().for_each(|(volume, ..)| volume.lock().commit_failed(true));
            return written.is_ok().then_some(outcome);
        }

        self.log.len += 1;
        shared.journal.note_log(id, self.log.len);
        shared.journal.remove_if_faulted();
        let volumes = taken.iter().map(|(volume, ..)| Arc::clone(volume)).collect();
        for volume in mem::replace(&mut self.log.last_volumes, volumes) {
            volume.lock().confirm(serial);
        }
        for (volume, ticket, mark) in taken {
            let mut map = volume.lock();
            map.flushed_for_commit(mark);
            map.committed(ticket);
        }
        Some(Ok(()))
    }

    /// Notes a checkpoint that is durable, and whether it has started the log anew.
    pub(super) fn end_log(&mut self, is_new: bool, shared: &Shared) {
        if is_new {
            self.log = Log { serial: self.log.serial, ..Log::default() };
            shared.has_log.store(!self.superblock.log().is_empty(), Ordering::Relaxed);
        }
        shared.journal.note_log(self.superblock.log_id.get(), self.log.len);
    }
}
