//! The forwarding database (FDB) of learned addresses: a bounded hash table that cores read without
//! a lock.
//!
//! Entries age when they are looked at, so an idle switch needs no timer. They are swept out only
//! when room is short. A look-up beside a removal may miss, and the frame is then flooded.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use crate::table::PortId;
use crate::vlan::ID_MASK;
use crate::{MacAddr, SavedMacs};

const EMPTY: u64 = 0;

/// An address in a VLAN. A key is never [`EMPTY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(u64);

impl Key {
    const PRESENT: u64 = 1 << 63;

    #[inline(always)]
    pub(crate) fn new(mac: MacAddr, vlan: u16) -> Self {
        Self(mac.0 | u64::from(vlan) << 48 | Self::PRESENT)
    }

    pub(crate) fn mac(self) -> MacAddr {
        MacAddr(self.0 & MacAddr::MASK)
    }

    pub(crate) fn vlan(self) -> u16 {
        (self.0 >> 48) as u16 & ID_MASK
    }
}

/// The port at which an address was last seen, and the second of the switch's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FdbValue(u64);

#[expect(clippy::cast_possible_truncation, reason = "these pick fields out of a word")]
impl FdbValue {
    #[inline(always)]
    pub(crate) fn new(port: PortId, second: u32) -> Self {
        Self(u64::from(second) << 32 | u64::from(port))
    }

    #[inline(always)]
    pub(crate) fn port(self) -> PortId {
        self.0 as PortId
    }

    #[inline(always)]
    pub(crate) fn second(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Debug, Default)]
#[repr(align(16))]
struct Slot {
    key: AtomicU64,
    value: AtomicU64,
}

/// The outcome of learning an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Learned {
    Stored,
    Moved,
    NoRoom,
}

/// The limits on what a port may learn, under which of the switch's configurations.
pub(crate) struct LearnPolicy {
    pub(crate) generation: u64,
    pub(crate) max_macs: u32,
    /// Entries from before this second have aged.
    pub(crate) oldest: u32,
}

/// The state that only writers use, under the lock.
#[derive(Debug, Default)]
struct FdbWriter {
    /// A burst that began under an older configuration learns nothing.
    generation: u64,
    total: u32,
    by_port: Vec<u32>,
    swept: Option<u32>,
    /// Where the search for an entry to evict goes on.
    cursor: usize,
}

#[derive(Debug)]
pub(crate) struct Fdb {
    /// Their number is a power of two, and at least half of them are empty.
    slots: Box<[Slot]>,
    capacity: u32,
    /// The seeds are secret, so that a guest cannot choose addresses that collide.
    seeds: [u64; 2],
    writer: Mutex<FdbWriter>,
}

/// The view through which a burst reads the table, without a lock.
#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    slots: &'a [Slot],
    seeds: [u64; 2],
}

/// The slot where the search for a key starts.
#[derive(Clone, Copy, Default)]
pub(crate) struct HashSlot(u32);

impl Index<'_> {
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a hash keeps only some bits")]
    fn slot(self, key: Key) -> HashSlot {
        let product = u128::from(key.0 ^ self.seeds[0]) * u128::from(self.seeds[1]);
        let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        HashSlot((hash >> 32) as u32 & (self.slots.len() - 1) as u32)
    }

    /// Starts loading the slot that [`find`](Self::find) will look at. A large table is not in the
    /// cache.
    #[inline(always)]
    pub(crate) fn prefetch(self, key: Key) -> HashSlot {
        let slot = self.slot(key);
        guest_mem::prefetch(&self.slots[slot.0 as usize]);
        slot
    }

    #[inline(always)]
    fn after(self, index: usize) -> usize {
        (index + 1) & (self.slots.len() - 1)
    }

    /// The slot that holds `key`, or else the empty one where it would go.
    #[inline(always)]
    fn probe(self, key: Key, slot: HashSlot) -> Result<usize, usize> {
        let mut index = slot.0 as usize;
        loop {
            match self.slots[index].key.load(Acquire) {
                found if found == key.0 => return Ok(index),
                EMPTY => return Err(index),
                _ => index = self.after(index),
            }
        }
    }

    /// The entry for `key`, however old.
    #[inline(always)]
    pub(crate) fn find(self, key: Key, slot: HashSlot) -> Option<FdbValue> {
        let slot = &self.slots[self.probe(key, slot).ok()?];
        let value = FdbValue(slot.value.load(Acquire));
        // The slot may have gone to another key in between.
        (slot.key.load(Relaxed) == key.0).then_some(value)
    }
}

impl Fdb {
    pub(crate) fn new(capacity: u32) -> Self {
        let slots = (0..(2 * capacity).next_power_of_two()).map(|_| Slot::default()).collect();
        let seeds = [0, 1].map(|n| RandomState::new().hash_one(n) | 1);
        Self { slots, capacity, seeds, writer: Mutex::default() }
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> Index<'_> {
        Index { slots: &self.slots, seeds: self.seeds }
    }

    fn probe(&self, key: Key) -> Result<usize, usize> {
        self.index().probe(key, self.index().slot(key))
    }

    /// Brings an entry up to date without the lock, unless it has changed.
    pub(crate) fn refresh(&self, key: Key, old: FdbValue, new: FdbValue) {
        if let Ok(index) = self.probe(key) {
            let _ = self.slots[index].value.compare_exchange(old.0, new.0, Relaxed, Relaxed);
        }
    }

    pub(crate) fn learn(&self, key: Key, seen: FdbValue, policy: &LearnPolicy) -> Learned {
        let writer = &mut *self.writer.lock();
        if writer.generation != policy.generation {
            return Learned::Stored;
        }
        let port = usize::from(seen.port());
        if writer.by_port.len() <= port {
            return Learned::NoRoom;
        }
        let mut learned = Learned::Stored;
        if let Ok(index) = self.probe(key) {
            let old = self.value(index);
            if old.port() != seen.port() && old.second() >= policy.oldest {
                learned = Learned::Moved;
            }
            if writer.by_port[port] < policy.max_macs || old.port() == seen.port() {
                writer.by_port[usize::from(old.port())] -= 1;
                writer.by_port[port] += 1;
                self.slots[index].value.store(seen.0, Release);
                return learned;
            }
            self.remove(writer, index);
        }

        let is_short = writer.total == self.capacity || writer.by_port[port] >= policy.max_macs;
        if is_short && writer.swept < Some(seen.second()) {
            writer.swept = Some(seen.second());
            self.remove_where(writer, |_, value| value.second() < policy.oldest);
        }
        if writer.by_port[port] >= policy.max_macs
            || writer.total == self.capacity && !self.evict_for(writer, port)
        {
            return Learned::NoRoom;
        }
        let (Ok(index) | Err(index)) = self.probe(key);
        self.store(index, key.0, seen.0);
        writer.total += 1;
        writer.by_port[port] += 1;
        learned
    }

    /// In a full table, the port with the most entries gives one up to a port with fewer.
    fn evict_for(&self, writer: &mut FdbWriter, port: usize) -> bool {
        let fullest = writer.by_port.iter().copied().enumerate().max_by_key(|&(_, count)| count);
        let Some((fullest, _)) = fullest.filter(|&(_, most)| most > writer.by_port[port] + 1)
        else {
            return false;
        };
        while self.slots[writer.cursor].key.load(Relaxed) == EMPTY
            || usize::from(self.value(writer.cursor).port()) != fullest
        {
            // An odd stride visits every slot, and a long one keeps the entries evenly spread.
            writer.cursor = (writer.cursor + 0x9e37_79b9) & (self.slots.len() - 1);
        }
        self.remove(writer, writer.cursor);
        true
    }

    /// Starts a new configuration with `ports` ports, and forgets the entries that it makes wrong.
    pub(crate) fn reconfigure(
        &self,
        generation: u64,
        ports: usize,
        is_wrong: impl Fn(Key, PortId) -> bool,
    ) {
        let writer = &mut *self.writer.lock();
        writer.generation = generation;
        writer.by_port.resize(ports.max(writer.by_port.len()), 0);
        self.remove_where(writer, |key, value| is_wrong(key, value.port()));
    }

    /// The entries, however old.
    pub(crate) fn entries(&self) -> Vec<(Key, FdbValue)> {
        let writer = self.writer.lock();
        let mut entries = Vec::with_capacity(writer.total as usize);
        let all = self.slots.iter().map(|s| (s.key.load(Relaxed), s.value.load(Relaxed)));
        entries.extend(all.filter(|(key, _)| *key != EMPTY).map(|(k, v)| (Key(k), FdbValue(v))));
        entries
    }

    /// The entries from `oldest` on with their ages at `now`, under the names of their ports.
    pub(crate) fn save(
        &self,
        (oldest, now): (u32, u32),
        name: impl Fn(PortId) -> Option<String>,
    ) -> SavedMacs {
        let mut by_port = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in self.entries().into_iter().filter(|(_, it)| it.second() >= oldest) {
            let age = now.saturating_sub(value.second());
            by_port.entry(value.port()).or_default().extend([key.0 & !Key::PRESENT, age.into()]);
        }
        SavedMacs(by_port.into_iter().filter_map(|(id, list)| Some((name(id)?, list))).collect())
    }

    /// Learns those of one port's saved entries that `is_allowed`.
    pub(crate) fn restore(
        &self,
        saved: &[u64],
        (port, now): (PortId, u32),
        policy: &LearnPolicy,
        is_allowed: impl Fn(Key) -> bool,
    ) {
        for &[key, age] in saved.as_chunks().0 {
            let key = Key::new(Key(key).mac(), Key(key).vlan());
            let second = now.saturating_sub(u32::try_from(age).unwrap_or(u32::MAX));
            if second >= policy.oldest && key.mac().is_station() && is_allowed(key) {
                self.learn(key, FdbValue::new(port, second), policy);
            }
        }
    }

    fn remove_where(&self, writer: &mut FdbWriter, is_stale: impl Fn(Key, FdbValue) -> bool) {
        let mut index = 0;
        while index < self.slots.len() && writer.total > 0 {
            match self.slots[index].key.load(Relaxed) {
                // Another entry may take its place, so the slot is looked at again.
                key if key != EMPTY && is_stale(Key(key), self.value(index)) => {
                    self.remove(writer, index);
                }
                _ => index += 1,
            }
        }
    }

    /// Closes the gap with later entries of the run, so that no search ends early.
    fn remove(&self, writer: &mut FdbWriter, mut gap: usize) {
        writer.total -= 1;
        writer.by_port[usize::from(self.value(gap).port())] -= 1;
        let distance = |from: usize, to: usize| to.wrapping_sub(from) & (self.slots.len() - 1);
        let mut index = self.index().after(gap);
        while let key @ 1.. = self.slots[index].key.load(Relaxed) {
            if distance(self.index().slot(Key(key)).0 as usize, index) >= distance(gap, index) {
                self.store(gap, key, self.value(index).0);
                gap = index;
            }
            index = self.index().after(index);
        }
        self.slots[gap].key.store(EMPTY, Release);
    }

    fn store(&self, index: usize, key: u64, value: u64) {
        /// Marks a slot that is being written. A search goes past it.
        const CHANGING: u64 = 1;
        let slot = &self.slots[index];
        slot.key.store(CHANGING, Relaxed);
        slot.value.store(value, Release);
        slot.key.store(key, Release);
    }

    fn value(&self, index: usize) -> FdbValue {
        FdbValue(self.slots[index].value.load(Relaxed))
    }
}
