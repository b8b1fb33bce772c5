//! One volume's map from its clusters to the pool's, and all else that is under its lock.

mod booking;
mod fill;
mod flush;
mod leaf;
mod route;
mod sectors;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bdev::Extent;

pub(crate) use fill::Gap;
pub(crate) use leaf::{Leaf, Retired};
pub(crate) use route::Route;
pub(crate) use sectors::Sectors;
pub(crate) use table::{Hint, Table};

use crate::epoch::Presence;
use crate::format::{LEAF, Record};
use crate::journal::Slot;
use crate::shared::{Shared, lock};
use crate::space::Booking;
use fill::Fills;
use flush::Flushes;

pub(crate) type Leaves = BTreeMap<u32, Arc<Leaf>>;

/// What the next commit is to store, and what it then sets free.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) any: bool,
    pub(crate) leaves: BTreeSet<u32>,
    pub(crate) retired: Retired,
    pub(crate) slots: Vec<Slot>,
}

/// Whether a volume can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Sound,
    /// Changes wait while a snapshot is taken or a reversion is stored.
    Frozen,
    Damaged(String),
    Deleted,
}

pub(crate) struct Map {
    shared: Arc<Shared>,
    pub(crate) record: Record,
    pub(crate) leaves: Leaves,
    pub(crate) condition: Condition,
    pub(crate) booking: Booking,
    /// Whether a write waits for the pool to have space.
    pub(crate) is_held: bool,
    /// Set from any change until all are durable. Channels read it without the lock.
    is_dirty: Arc<AtomicBool>,
    changes: Changes,
    fills: Fills,
    flushes: Flushes,
    table: Option<Arc<Table>>,
    channels: usize,
    waiters: Vec<Arc<Presence>>,
}

impl Map {
    /// A map as it is stored, with nothing booked yet.
    pub(crate) fn new(shared: &Arc<Shared>, record: Record, leaves: Leaves) -> Self {
        Self {
            shared: shared.clone(),
            record,
            leaves,
            condition: Condition::Sound,
            booking: Booking::default(),
            is_held: false,
            is_dirty: Arc::default(),
            changes: Changes::default(),
            fills: Fills::default(),
            flushes: Flushes::default(),
            table: None,
            channels: 0,
            waiters: Vec::new(),
        }
    }

    pub(crate) fn dirty_flag(&self) -> Arc<AtomicBool> {
        self.is_dirty.clone()
    }

    /// The clusters that the volume's size calls for.
    pub(crate) fn clusters(&self) -> u32 {
        self.shared.geometry.clusters_for(self.record.size)
    }

    /// The pool's cluster, or 0.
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
        // No leaf gains an owner but under the lock of a map that has it.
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

    /// Has the next commit store the record.
    pub(crate) fn touch(&mut self) {
        self.changes.any = true;
        self.mark_dirty();
    }

    fn mark_dirty(&self) {
        if !self.is_dirty.load(Ordering::Relaxed) {
            self.is_dirty.store(true, Ordering::Release);
            lock(&self.shared.dirty).insert(self.record.id);
            self.shared.keeper.ring();
        }
    }

    /// Gives up all leaves for others. The volume has no channel or fill.
    pub(crate) fn replace_leaves(&mut self, leaves: Leaves) {
        for (number, old) in mem::replace(&mut self.leaves, leaves) {
            // So that its page stays booked until a commit has dropped it.
            self.leaves.entry(number).or_insert_with(|| Arc::new(Leaf::empty()));
            self.changes.retired.leaves.push(old);
        }
        self.changes.leaves.extend(self.leaves.keys());
        self.touch();
    }

    /// Ends the volume, and returns all that it held.
    pub(crate) fn delete(&mut self) -> Changes {
        self.condition = Condition::Deleted;
        self.abandon_fills();
        lock(&self.shared.dirty).remove(&self.record.id);
        self.changes.retired.leaves.extend(mem::take(&mut self.leaves).into_values());
        mem::take(&mut self.changes)
    }

    /// What has changed since the last call. Leaves that have become empty are dropped.
    pub(crate) fn take_changes(&mut self) -> Changes {
        for number in &self.changes.leaves {
            let is_empty = self.leaves.get(number).is_some_and(|leaf| leaf.mapped() == 0);
            if is_empty && !self.fills.indexes().any(|index| index / LEAF == *number) {
                self.leaves.remove(number);
            }
        }
        mem::take(&mut self.changes)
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
            self.fills.indexes().for_each(|index| table.set(index, Hint::FILLING));
            table
        };
        self.table.get_or_insert_with(build).clone()
    }

    pub(crate) fn detach(&mut self, channel: &Arc<Presence>) {
        self.waiters.retain(|waiter| !Arc::ptr_eq(waiter, channel));
        // Others that are held will say so again.
        self.ring();
        self.channels -= 1;
        self.table.take_if(|_| self.channels == 0);
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.channels > 0
    }

    /// Stops changes that have not been looked up yet.
    pub(crate) fn freeze(&mut self) {
        self.condition = Condition::Frozen;
        self.table.iter().for_each(|table| table.protect());
    }

    pub(crate) fn thaw(&mut self) {
        self.condition = Condition::Sound;
        self.ring();
    }

    /// Has `channel` rung when whatever it was told to wait for may have happened.
    pub(crate) fn await_change(&mut self, channel: &Arc<Presence>) {
        if !self.waiters.iter().any(|waiter| Arc::ptr_eq(waiter, channel)) {
            self.waiters.push(channel.clone());
        }
    }

    #[inline]
    pub(crate) fn ring(&mut self) {
        self.is_held = false;
        self.waiters.drain(..).for_each(|waiter| waiter.ring());
    }

    /// The clusters that are mapped or being filled.
    pub(crate) fn allocated(&self) -> u64 {
        let new = self.fills.indexes().filter(|&index| self.get(index) == 0).count() as u64;
        self.leaves.values().map(|leaf| u64::from(leaf.mapped())).sum::<u64>() + new
    }

    /// The clusters of `range`, which is within one leaf, as far as they are like its first.
    fn run_of(range: Range<u32>, is_so: impl Fn(u32) -> bool) -> (bool, u32) {
        let first = is_so(range.start);
        (first, range.clone().find(|&index| is_so(index) != first).unwrap_or(range.end))
    }

    /// The first cluster from `index` on that lies in a leaf.
    fn next_in_leaf(&self, index: u32) -> u32 {
        let next = self.leaves.range(index / LEAF..).next();
        next.map_or(self.clusters(), |(number, _)| index.max(number * LEAF))
    }

    /// The entries of one leaf, for comparing. It counts as no reference to their clusters.
    pub(crate) fn copy_leaf(&self, number: u32) -> Leaf {
        self.leaves.get(&number).map_or_else(Leaf::empty, |leaf| leaf.copy())
    }

    /// Whether cluster `index` is another than in `old`, and where in that leaf this ends.
    pub(crate) fn compare(&self, old: &Leaf, index: u32) -> (bool, u32) {
        let own = self.leaves.get(&(index / LEAF));
        Self::run_of(index..(index + 1).next_multiple_of(LEAF), |index| {
            own.map_or(0, |leaf| leaf.get(index)) != old.get(index)
                || self.fills.find(index).is_some()
        })
    }

    pub(crate) fn extent(&self, offset: u64) -> Extent {
        let (geometry, size) = (self.shared.geometry, self.record.size);
        if offset >= size || !matches!(self.condition, Condition::Sound | Condition::Frozen) {
            return Extent::allocated(size.saturating_sub(offset));
        }
        let index = geometry.locate(offset).0;
        let (is_allocated, end) = match self.next_in_leaf(index) {
            next if next > index => (false, next),
            _ => Self::run_of(index..(index + 1).next_multiple_of(LEAF), |index| {
                self.get(index) != 0 || self.fills.find(index).is_some()
            }),
        };
        let len = geometry.bytes(end).min(size) - offset;
        if is_allocated { Extent::allocated(len) } else { Extent::hole(len) }
    }
}
