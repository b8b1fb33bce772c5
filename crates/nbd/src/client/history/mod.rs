//! What a device remembers of its own writes, for a server that comes back without them or with
//! another disk.

mod lease;
mod neighbours;
mod record;
mod samples;
mod saved;
mod unflushed;
mod verify;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{io, mem};

use self::lease::Lease;
pub(super) use self::neighbours::Neighbours;
use self::record::{Field, Flag, Record};
use self::samples::Samples;
pub(super) use self::unflushed::{Change, Unflushed};
pub(super) use self::verify::{ProbeResults, Verdict};
use super::handover::read_memfd;
use crate::wire::{Order, command, flag};

const SECTOR: usize = 512;

/// Not a CRC, which is the same for all blocks that end in their own CRC.
#[inline]
fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// A change that was sent, as [`History::settle`] needs to know it.
#[derive(Default)]
pub(super) struct PendingChange {
    /// The change's number among the unflushed changes.
    number: Option<u64>,
    /// The checksum of the change's sample.
    sum: u64,
    is_durable: bool,
}

pub(super) struct History {
    pub(super) unflushed: Unflushed,
    samples: Samples,
    leases: Vec<Lease>,
    /// Where the unflushed changes are saved when the device is closed.
    file: Option<PathBuf>,
    /// The memfd in which the last process has handed over the same contents.
    handed_over: Option<File>,
    /// Whether the unflushed changes came from the last process, and have not been sent since.
    is_restored: bool,
    /// Whether the last process left unflushed writes, of which only the samples tell.
    is_inherited: bool,
    /// Whether all users have left since the unflushed changes began, so that another host may
    /// have taken the disk.
    was_left: bool,
    /// Whether the user tells by itself which disk is there, as an array does.
    is_trusting: bool,
}

impl History {
    pub(super) fn new(capacity: usize, is_trusting: bool) -> io::Result<Self> {
        Ok(Self {
            unflushed: Unflushed::new(capacity),
            samples: Samples::new(Record::in_memory()?),
            leases: Vec::new(),
            file: None,
            handed_over: None,
            is_restored: false,
            is_inherited: false,
            was_left: false,
            is_trusting,
        })
    }

    /// Keeps the state files at `stem` with their extensions. An error means only that no samples
    /// will outlive this process.
    pub(super) fn keep_at(&mut self, stem: &Path) -> io::Result<()> {
        self.file = Some(stem.with_added_extension("unflushed"));
        let path = stem.with_added_extension("samples");
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
        self.samples = Samples::open(&path).map_err(named)?;
        Ok(())
    }

    /// Takes up what the last process has handed over, or else what it has left in the state files.
    pub(super) fn restore(&mut self, handed_over: Option<File>) -> io::Result<()> {
        let bytes = handed_over.as_ref().and_then(|memfd| read_memfd(memfd).ok());
        self.handed_over = handed_over;
        let saved = match (bytes.as_deref().and_then(saved::decode), &self.file) {
            (None, Some(file)) => saved::read(file),
            (saved, _) => Ok(saved),
        };
        let mut removed = Ok(());
        match saved {
            Ok(None) => {}
            Ok(Some(saved)) if saved.changes.is_empty() => self.samples.record.fill(&saved.record),
            Ok(Some(saved)) => {
                self.samples.record.fill(&saved.record);
                self.leases = saved.leases;
                for Change { order, data } in &saved.changes {
                    self.unflushed.add_done(*order, data, false);
                }
                (self.is_restored, self.was_left) = (true, true);
            }
            Err(error) => {
                let file = self.file.clone().unwrap_or_default();
                tracing::error!("the unflushed writes in {file:?} are lost: {error}");
                removed = saved::remove(&file);
                self.note_loss();
            }
        }
        self.samples.resume();
        self.is_inherited = !self.is_restored && self.samples.has_unflushed();
        removed
    }

    /// Forgets all that is known of the disk, and returns whether that loses unflushed writes.
    pub(super) fn reset(&mut self) -> io::Result<bool> {
        let had_any = self.is_inherited || self.is_restored || !self.unflushed.is_empty();
        self.unflushed.forget(&(0..u64::MAX));
        let (epoch, is_leased) = (self.epoch(), self.samples.record.has(Flag::Leased));
        self.samples.record.clear();
        self.samples.record.put(Field::Epoch, epoch);
        self.samples.record.set(Flag::Leased, is_leased);
        self.leases.retain(|lease| lease.is_held);
        self.leases.iter_mut().for_each(Lease::forget_content);
        self.is_inherited = false;
        self.drop_saved().map(|()| had_any)
    }

    /// Removes the saved changes, which a later start must not put over newer data.
    pub(super) fn drop_saved(&mut self) -> io::Result<()> {
        self.file.as_deref().filter(|_| self.is_restored).map_or(Ok(()), saved::remove)?;
        self.handed_over.as_ref().map_or(Ok(()), |memfd| memfd.set_len(0))?;
        (self.is_restored, self.handed_over) = (false, None);
        Ok(())
    }

    /// The history in the form that [`restore`](Self::restore) takes from a memfd.
    pub(super) fn export(&mut self, has_abandoned_writes: bool) -> Vec<u8> {
        self.samples.record.set(Flag::AbandonedWrites, has_abandoned_writes);
        saved::encode(&self.samples.record.words(), &self.leases, &self.unflushed.changes())
    }

    /// Saves the unflushed changes for the next process, and stops using its files.
    pub(super) fn save(&mut self, has_abandoned_writes: bool) -> io::Result<()> {
        self.samples.record.set(Flag::AbandonedWrites, has_abandoned_writes);
        let changes = self.unflushed.changes();
        let saved = match &self.file {
            Some(_) if changes.is_empty() => self.drop_saved(),
            Some(file) => saved::write(file, &self.samples.record, &self.leases, &changes),
            None => Ok(()),
        };
        self.file = None;
        self.samples = Samples::new(Record::in_memory()?);
        saved
    }

    /// Whether the last process closed with changes that the server had not answered.
    pub(super) fn take_abandoned_writes(&mut self) -> bool {
        self.samples.record.set(Flag::AbandonedWrites, false)
    }

    /// Whether a flush has yet to report writes that are lost.
    pub(super) fn has_lost_writes(&self) -> bool {
        self.samples.record.has(Flag::WritesLost)
    }

    pub(super) fn set_lost_writes(&mut self, are_lost: bool) {
        self.samples.record.set(Flag::WritesLost, are_lost);
    }

    pub(super) fn epoch(&self) -> u64 {
        self.samples.record.get(Field::Epoch)
    }

    /// Notes that the last process's unflushed writes are lost. A user with a lease learns that
    /// from the epoch as it opens, and a failed flush would keep it from opening.
    pub(super) fn note_loss(&mut self) {
        if self.samples.record.has(Flag::Leased) {
            self.samples.record.put(Field::Epoch, self.epoch().wrapping_add(1));
        } else {
            self.set_lost_writes(true);
        }
    }

    /// Notes that the last channel has closed. Its guest may go on to write from another host.
    pub(super) fn leave(&mut self) {
        self.samples.begin_period();
        self.was_left = !self.unflushed.is_empty();
    }

    pub(super) fn forget(&mut self, range: &Range<u64>) {
        self.unflushed.forget(range);
        self.samples.clear(range, None);
        self.is_inherited &= self.samples.has_unflushed();
    }

    pub(super) fn hold_lease(&mut self, range: Range<u64>) {
        self.samples.record.set(Flag::Leased, true);
        let known = self.leases.extract_if(.., |lease| lease.range == range).next();
        let mut lease = known.unwrap_or_else(|| Lease::new(range));
        lease.hold();
        self.leases.push(lease);
    }

    pub(super) fn holds_lease(&self) -> bool {
        self.leases.iter().any(|lease| lease.is_held)
    }

    pub(super) fn release_leases(&mut self, within: &Range<u64>) {
        for lease in &mut self.leases {
            lease.is_held &= !within.contains(&lease.range.start);
        }
        self.drop_released_leases();
    }

    /// A lease that its user has given up guards the unflushed changes for as long as they last.
    /// It must not fence a user that remains, though, when another host takes it.
    fn drop_released_leases(&mut self) {
        if self.unflushed.is_empty() || self.holds_lease() {
            self.leases.retain(|lease| lease.is_held);
        }
    }

    #[inline]
    fn is_heartbeat(&self, order: Order) -> bool {
        self.leases.iter().any(|lease| lease.range == order.range())
            && order.command == command::WRITE
    }

    /// Whether a change can be sent before the server has flushed.
    #[inline]
    pub(super) fn has_room(&self, order: Order) -> bool {
        self.unflushed.has_room(order) || self.is_heartbeat(order)
    }

    /// Notes a change that is being sent to a server, which may have a cache.
    #[inline]
    pub(super) fn begin(&mut self, order: Order, data: &[u8], has_cache: bool) -> PendingChange {
        let is_heartbeat = self.is_heartbeat(order);
        for lease in self.leases.iter_mut().filter(|lease| lease.is_touched_by(order)) {
            lease.begin(order, data);
        }
        PendingChange {
            number: (has_cache && !is_heartbeat).then(|| self.unflushed.push(order, data)),
            sum: self.samples.begin(order, data, !is_heartbeat),
            is_durable: !has_cache || order.flags & flag::FUA != 0,
        }
    }

    /// Notes the end of a change. A change that has not succeeded may have landed all the same.
    #[inline]
    pub(super) fn settle(&mut self, order: Order, pending: &PendingChange, has_succeeded: bool) {
        self.samples.settle(order, has_succeeded.then_some(pending.sum), pending.is_durable);
        for lease in self.leases.iter_mut().filter(|lease| lease.is_touched_by(order)) {
            let data = lease.settle(order, has_succeeded, pending.is_durable);
            if let Some(data) = data.filter(|_| pending.number.is_none()) {
                self.unflushed.add_done(order, &data, pending.is_durable);
            }
        }
        if let Some(number) = pending.number {
            self.unflushed.settle(number, has_succeeded);
        }
    }

    /// Notes the data that a read has returned.
    #[inline]
    pub(super) fn observe(&mut self, order: Order, data: &[u8]) {
        for lease in self.leases.iter_mut().filter(|lease| lease.is_touched_by(order)) {
            lease.observe(order, data);
        }
    }

    /// Whether a flush should be sent unasked, to keep all this within its bounds.
    #[inline]
    pub(super) fn is_flush_due(&self) -> bool {
        self.unflushed.is_flush_due() || self.leases.iter().any(|lease| lease.is_crowded)
    }

    pub(super) fn begin_flush(&mut self) {
        self.unflushed.begin_flush();
        self.samples.begin_flush();
        self.leases.iter_mut().for_each(Lease::begin_flush);
    }

    /// Notes that the flush which was begun last has succeeded.
    pub(super) fn end_flush(&mut self) {
        self.unflushed.end_flush(self.unflushed.next_flush() - 1);
        self.samples.end_flush();
        self.leases.iter_mut().for_each(Lease::end_flush);
        self.drop_released_leases();
        self.samples.record.set(Flag::Leased, !self.leases.is_empty());
        self.was_left = false;
    }

    /// Whether the server has writes of the last process that only a flush makes safe.
    pub(super) fn is_inherited(&self) -> bool {
        self.is_inherited
    }

    /// Notes how the flush has gone that followed a replay.
    pub(super) fn end_replay(&mut self, is_flushed: bool) {
        if is_flushed {
            self.begin_flush();
            self.end_flush();
        }
        if mem::take(&mut self.is_inherited) && !is_flushed {
            self.lose_inherited();
        }
    }

    fn lose_inherited(&mut self) {
        self.note_loss();
        self.forget(&(0..u64::MAX));
    }
}
