//! One volume's map from its subclusters to the pool's, and all else that is under its lock.

mod claims;
mod content;
mod copies;
mod erase;
mod extent;
mod flush;
mod layout;
mod leaf;
mod loss;
mod pending;
mod pieces;
mod replay;
mod reservation;
mod retired;
mod route;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

pub(crate) use claims::Outcome;
pub(crate) use copies::CopyOrder;
pub(crate) use leaf::{Leaf, Stored};
pub(crate) use loss::Mark;
pub(crate) use pieces::{PieceLeaf, Pieces};
pub(crate) use retired::{Retired, Unused};
pub(crate) use route::Route;
pub(crate) use table::{Hint, Table};

use crate::activity::Activity;
use crate::epoch::Participant;
use crate::format::{Part, Record};
use crate::journal::Slot;
use crate::shared::Shared;
use crate::space::Reservation;
use claims::{Claim, Stream};
use copies::Copies;
use flush::Flushes;
use loss::Unflushed;
use pending::Pending;

pub(crate) type Leaves = BTreeMap<u32, Arc<Leaf>>;

/// All that a volume has mapped. A clone shares the leaves.
#[derive(Clone, Default)]
pub(crate) struct Mappings {
    pub(crate) leaves: Leaves,
    pub(crate) pieces: Pieces,
}

/// What the next checkpoint is to store, and what it then sets free.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) any: bool,
    pub(crate) leaves: BTreeSet<u32>,
    pub(crate) has_pieces: bool,
    /// Whether the changes, when they were taken, had mappings that the log does not have either.
    had_pending_mappings: bool,
    pub(crate) retired: Retired,
    pub(crate) slots: Vec<Slot>,
}

/// Whether a volume can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Sound,
    /// Changes wait while a snapshot is taken or a revert is stored.
    Frozen,
    Damaged(String),
    Deleted,
}

pub(crate) struct Map {
    shared: Arc<Shared>,
    pub(crate) record: Record,
    pub(crate) leaves: Leaves,
    pub(crate) pieces: Pieces,
    pub(crate) condition: Condition,
    pub(crate) reservation: Reservation,
    /// The pages of the reservation that are for pieces.
    piece_pages: u64,
    /// For a thick volume, the unwritten subclusters of the home of each cluster that it has begun.
    spare: BTreeMap<u32, Part>,
    /// Whether a write waits for the pool to have space.
    pub(crate) is_held: bool,
    /// Whether the volume is a snapshot whose data no commit has flushed yet.
    pub(crate) is_tentative: bool,
    /// Whether the volume is frozen until a commit has stored its revert.
    pub(crate) awaits_commit: bool,
    pub(crate) activity: Arc<Activity>,
    /// Whether the content id may be known elsewhere, so that the next change has to replace it.
    is_sealed: bool,
    unflushed: Unflushed,
    changes: Changes,
    pending: Pending,
    claims: Vec<Claim>,
    stream: Stream,
    copies: Copies,
    flushes: Flushes,
    table: Option<Arc<Table>>,
    channels: usize,
    waiters: Vec<Arc<Participant>>,
}

impl Map {
    /// A map as it is stored, with nothing reserved yet.
    pub(crate) fn new(shared: &Arc<Shared>, record: Record, mappings: Mappings) -> Self {
        Self {
            shared: shared.clone(),
            record,
            leaves: mappings.leaves,
            pieces: mappings.pieces,
            piece_pages: 0,
            spare: BTreeMap::new(),
            condition: Condition::Sound,
            reservation: Reservation::default(),
            is_held: false,
            is_tentative: false,
            awaits_commit: false,
            activity: Arc::default(),
            is_sealed: true,
            unflushed: Unflushed::default(),
            changes: Changes::default(),
            pending: Pending::default(),
            claims: Vec::new(),
            stream: Stream::default(),
            copies: Copies::default(),
            flushes: Flushes::default(),
            table: None,
            channels: 0,
            waiters: Vec::new(),
        }
    }

    /// How many clusters the volume's size takes.
    pub(crate) fn clusters(&self) -> u32 {
        self.shared.geometry.clusters_for(self.record.size)
    }

    /// Makes every write look its cluster up in the map again, and not in the table.
    pub(crate) fn protect(&self) {
        self.table.iter().for_each(|table| table.protect());
    }

    pub(crate) fn mappings(&self) -> Mappings {
        Mappings { leaves: self.leaves.clone(), pieces: self.pieces.clone() }
    }

    /// Replaces all mappings. The volume must have no channel.
    pub(crate) fn replace_mappings(&mut self, Mappings { leaves, pieces }: Mappings) {
        self.cancel_copies();
        self.give_up_homes();
        for (number, old) in mem::replace(&mut self.leaves, leaves) {
            // An empty leaf keeps the page reserved until a checkpoint has dropped it.
            self.leaves.entry(number).or_default();
            self.changes.retired.leaves.push(old);
        }
        self.changes.leaves.extend(self.leaves.keys());
        self.piece_pages = self.piece_pages.max(pieces.pages_with(0));
        let old = mem::replace(&mut self.pieces, pieces);
        self.changes.retired.piece_leaves.extend(old.into_leaves());
        self.changes.has_pieces = true;
        self.touch();
    }

    /// Marks the volume as deleted, and returns all that it held.
    pub(crate) fn delete(&mut self) -> Changes {
        self.replace_mappings(Mappings::default());
        (self.condition, self.leaves) = (Condition::Deleted, Leaves::new());
        self.forget_loss();
        for list in [&self.shared.dirty, &self.shared.changed, &self.shared.copying] {
            list.lock().remove(&self.record.id);
        }
        mem::take(&mut self.changes)
    }

    /// What has changed since the last checkpoint. Leaves that have become empty are dropped.
    pub(crate) fn take_changes(&mut self) -> Changes {
        for number in &self.changes.leaves {
            if self.leaves.get(number).is_some_and(|leaf| leaf.mapped() == 0) {
                self.leaves.remove(number);
            }
        }
        self.shared.changed.lock().remove(&self.record.id);
        let had_pending_mappings = self.pending.has_mappings;
        self.pending.reset();
        Changes { had_pending_mappings, ..mem::take(&mut self.changes) }
    }

    /// Takes back the changes of a checkpoint that has failed.
    pub(crate) fn restore_changes(&mut self, mut changes: Changes) {
        for &number in &changes.leaves {
            // The empty leaf stays reserved until a checkpoint has dropped it.
            self.leaves.entry(number).or_default();
        }
        if changes.any {
            self.commit_failed(changes.had_pending_mappings);
        }
        self.changes.leaves.append(&mut changes.leaves);
        self.changes.has_pieces |= changes.has_pieces;
        self.changes.retired.append(&mut changes.retired);
        self.changes.slots.append(&mut changes.slots);
    }

    /// Whether a checkpoint would return space.
    pub(crate) fn has_retired(&self) -> bool {
        !self.changes.retired.is_empty()
    }

    /// Whether a checkpoint would make room in the journal.
    pub(crate) fn has_slots(&self) -> bool {
        !self.changes.slots.is_empty()
    }

    /// Counts a new channel, and gives it the table.
    pub(crate) fn attach(&mut self) -> Arc<Table> {
        self.channels += 1;
        let build = || {
            let table = Arc::new(Table::new());
            let mappings = self.leaves.iter().flat_map(|(&number, leaf)| leaf.mappings(number));
            mappings.for_each(|(index, cluster)| table.set(index, Hint::read_only(cluster)));
            let split = self.pieces.range(0..u32::MAX).map(|(piece, _)| piece.index);
            split.chain(self.unflushed.unverified()).for_each(|index| table.set(index, Hint::ASK));
            table
        };
        self.table.get_or_insert_with(build).clone()
    }

    pub(crate) fn detach(&mut self, channel: &Arc<Participant>) {
        self.waiters.retain(|waiter| !Arc::ptr_eq(waiter, channel));
        // Other held writes set `is_held` again when they retry.
        self.notify();
        self.channels -= 1;
        self.copies.failures.clear();
        self.table.take_if(|_| self.channels == 0);
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.channels > 0
    }

    /// Stops changes that have not been looked up yet.
    pub(crate) fn freeze(&mut self) {
        self.condition = Condition::Frozen;
        self.protect();
    }

    pub(crate) fn thaw(&mut self) {
        if self.condition == Condition::Frozen && !self.awaits_commit {
            self.condition = Condition::Sound;
            self.notify();
        }
    }

    /// Notifies `channel` when whatever it was told to wait for may have happened.
    pub(crate) fn await_change(&mut self, channel: &Arc<Participant>) {
        if !self.waiters.iter().any(|waiter| Arc::ptr_eq(waiter, channel)) {
            self.waiters.push(channel.clone());
        }
    }

    #[inline]
    pub(crate) fn notify(&mut self) {
        self.is_held = false;
        self.waiters.drain(..).for_each(|waiter| waiter.notify());
    }
}
