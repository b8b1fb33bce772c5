//! One volume's map from its clusters to the pool's, and all else that is under its lock.

mod content;
mod cow;
mod extent;
mod flush;
mod leaf;
mod loss;
mod replay;
mod reservation;
mod route;
mod sectors;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(crate) use cow::Gap;
pub(crate) use leaf::{Leaf, Retired};
pub(crate) use loss::Mark;
pub(crate) use route::Route;
pub(crate) use sectors::Sectors;
pub(crate) use table::{Hint, Table};

use crate::activity::Activity;
use crate::epoch::Participant;
use crate::format::{LEAF, Record};
use crate::journal::Slot;
use crate::shared::Shared;
use crate::space::Reservation;
use cow::CowClusters;
use flush::Flushes;
use loss::Unflushed;

pub(crate) type Leaves = BTreeMap<u32, Arc<Leaf>>;

/// What the next commit is to store, and what it then sets free.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) any: bool,
    pub(crate) leaves: BTreeSet<u32>,
    pub(crate) retired: Retired,
    pub(crate) slots: Vec<Slot>,
}

impl Changes {
    pub(crate) fn append(&mut self, mut other: Self) {
        self.any |= other.any;
        self.leaves.append(&mut other.leaves);
        self.retired.append(&mut other.retired);
        self.slots.append(&mut other.slots);
    }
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
    pub(crate) condition: Condition,
    pub(crate) reservation: Reservation,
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
    cows: CowClusters,
    flushes: Flushes,
    table: Option<Arc<Table>>,
    channels: usize,
    waiters: Vec<Arc<Participant>>,
}

impl Map {
    /// A map as it is stored, with nothing reserved yet.
    pub(crate) fn new(shared: &Arc<Shared>, record: Record, leaves: Leaves) -> Self {
        Self {
            shared: shared.clone(),
            record,
            leaves,
            condition: Condition::Sound,
            reservation: Reservation::default(),
            is_held: false,
            is_tentative: false,
            awaits_commit: false,
            activity: Arc::default(),
            is_sealed: true,
            unflushed: Unflushed::default(),
            changes: Changes::default(),
            cows: CowClusters::default(),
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

    /// The pool's cluster for cluster `index` of the volume, or 0.
    fn get(&self, index: u32) -> u32 {
        self.leaves.get(&(index / LEAF)).map_or(0, |leaf| leaf.get(index))
    }

    /// Whether the cluster is mapped, and no other map has it, now or after a crash.
    pub(crate) fn owns(&self, index: u32) -> bool {
        let leaf = self.leaves.get(&(index / LEAF)).filter(|leaf| Arc::strong_count(leaf) == 1);
        leaf.is_some_and(|leaf| self.shared.space().count(leaf.get(index)) == 1)
    }

    /// Maps a cluster to one that was counted for it, or to none.
    fn set(&mut self, index: u32, cluster: u32) {
        let leaf = self.leaves.entry(index / LEAF).or_insert_with(|| Arc::new(Leaf::empty()));
        // A leaf gains an owner only under the lock of a map that has it.
        if Arc::strong_count(leaf) > 1 {
            let mut space = self.shared.space();
            leaf.clusters().for_each(|cluster| space.share(cluster));
            let copy = Arc::new(leaf.copy());
            self.changes.retired.leaves.push(mem::replace(leaf, copy));
        }
        let old = Arc::get_mut(leaf).map_or(0, |leaf| leaf.replace(index, cluster));
        self.changes.retired.clusters.extend((old != 0).then_some(old));
        self.changes.leaves.insert(index / LEAF);
        self.touch();
    }

    fn hint(&self, index: u32, hint: Hint) {
        self.table.iter().for_each(|table| table.set(index, hint));
    }

    /// Lets requests go straight to what is mapped at `index`, as far as that is safe.
    fn publish(&self, index: u32, is_owned: bool) {
        let cluster = self.get(index);
        let may_write = is_owned
            && self.condition == Condition::Sound
            && !self.is_sealed
            && !self.shared.health.is_suspended();
        let hint = if may_write { Hint::writable(cluster) } else { Hint::read_only(cluster) };
        self.hint(index, if self.unflushed.is_unverified(index) { Hint::IN_COW } else { hint });
    }

    /// Makes every write look its cluster up in the map again, and not in the table.
    pub(crate) fn protect(&self) {
        self.table.iter().for_each(|table| table.protect());
    }

    /// Marks the record as changed, for the next commit to store.
    pub(crate) fn touch(&mut self) {
        self.changes.any = true;
        self.mark_dirty();
    }

    fn mark_dirty(&self) {
        if !self.activity.is_dirty.load(Ordering::Relaxed) {
            self.activity.is_dirty.store(true, Ordering::Release);
            self.shared.dirty.lock().insert(self.record.id);
            self.shared.commit_thread.notify();
        }
    }

    /// Replaces all leaves. The volume must have no channel and no COW cluster.
    pub(crate) fn replace_leaves(&mut self, leaves: Leaves) {
        for (number, old) in mem::replace(&mut self.leaves, leaves) {
            // An empty leaf keeps the page reserved until a commit has dropped it.
            self.leaves.entry(number).or_insert_with(|| Arc::new(Leaf::empty()));
            self.changes.retired.leaves.push(old);
        }
        self.changes.leaves.extend(self.leaves.keys());
        self.touch();
    }

    /// Marks the volume as deleted, and returns all that it held.
    pub(crate) fn delete(&mut self) -> Changes {
        self.condition = Condition::Deleted;
        self.abandon_cows();
        self.forget_loss();
        self.shared.dirty.lock().remove(&self.record.id);
        self.changes.retired.leaves.extend(mem::take(&mut self.leaves).into_values());
        mem::take(&mut self.changes)
    }

    /// What has changed since the last call. Leaves that have become empty are dropped.
    pub(crate) fn take_changes(&mut self) -> Changes {
        for number in &self.changes.leaves {
            let is_empty = self.leaves.get(number).is_some_and(|leaf| leaf.mapped() == 0);
            if is_empty && !self.cows.indexes().any(|index| index / LEAF == *number) {
                self.leaves.remove(number);
            }
        }
        mem::take(&mut self.changes)
    }

    /// Takes back the changes of a commit that has failed.
    pub(crate) fn restore_changes(&mut self, changes: Changes) {
        for &number in &changes.leaves {
            // The empty leaf stays reserved until a commit has dropped it.
            self.leaves.entry(number).or_insert_with(|| Arc::new(Leaf::empty()));
        }
        self.changes.append(changes);
    }

    /// Whether a commit would return space.
    pub(crate) fn has_retired(&self) -> bool {
        !self.changes.retired.is_empty()
    }

    /// Whether a commit would make room in the journal.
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
            let unsettled = self.cows.indexes().chain(self.unflushed.unverified());
            unsettled.for_each(|index| table.set(index, Hint::IN_COW));
            table
        };
        self.table.get_or_insert_with(build).clone()
    }

    pub(crate) fn detach(&mut self, channel: &Arc<Participant>) {
        self.waiters.retain(|waiter| !Arc::ptr_eq(waiter, channel));
        // Other held writes set `is_held` again when they retry.
        self.notify();
        self.channels -= 1;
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
