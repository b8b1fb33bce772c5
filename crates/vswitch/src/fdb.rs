//! The learned addresses: a bounded hash table that cores read without a lock.
//!
//! Entries age when they are looked at, so an idle switch needs no timer. They are swept out only
//! when room is short. A look-up beside a removal may miss, and the frame is then flooded.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::table::PortId;
use crate::vlan::ID_MASK;
use crate::{MacAddr, lock};

const EMPTY: u64 = 0;

/// An address in a VLAN. It is never [`EMPTY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(u64);

impl Key {
    #[inline(always)]
    pub(crate) fn new(mac: MacAddr, vlan: u16) -> Self {
        Self(mac.0 | u64::from(vlan) << 48 | 1 << 63)
    }

    pub(crate) fn mac(self) -> MacAddr {
        MacAddr(self.0 & MacAddr::MASK)
    }

    pub(crate) fn vlan(self) -> u16 {
        (self.0 >> 48) as u16 & ID_MASK
    }
}

/// Where an address was last heard, and in which second of the switch's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sighting(u64);

#[expect(clippy::cast_possible_truncation, reason = "these pick fields out of a word")]
impl Sighting {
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

/// What came of learning an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Learned {
    Stored,
    Moved,
    NoRoom,
}

/// What a port may learn, under which of the switch's configurations.
pub(crate) struct Licence {
    pub(crate) generation: u64,
    pub(crate) max_macs: u32,
    /// Entries from before this second have aged.
    pub(crate) oldest: u32,
}

/// The writers' side.
#[derive(Debug, Default)]
struct Book {
    /// A burst that began under an older configuration learns nothing.
    generation: u64,
    total: u32,
    by_port: Vec<u32>,
    swept: Option<u32>,
    /// Where the search for an entry to evict goes on.
    hand: usize,
}

#[derive(Debug)]
pub(crate) struct Fdb {
    /// A power of two, and at least half empty.
    slots: Box<[Slot]>,
    capacity: u32,
    /// Secret, so that a guest cannot choose addresses that collide.
    seeds: [u64; 2],
    book: Mutex<Book>,
}

/// The readers' side, to keep at hand for a burst.
#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    slots: &'a [Slot],
    seeds: [u64; 2],
}

/// The slot where the search for a key starts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Home(u32);

impl Index<'_> {
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a hash keeps only some bits")]
    fn home(self, key: Key) -> Home {
        let product = u128::from(key.0 ^ self.seeds[0]) * u128::from(self.seeds[1]);
        let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Home((hash >> 32) as u32 & (self.slots.len() - 1) as u32)
    }

    /// Starts loading what [`find`](Self::find) will look at. A large table is not in the cache.
    #[inline(always)]
    pub(crate) fn approach(self, key: Key) -> Home {
        let home = self.home(key);
        guest_mem::prefetch(&self.slots[home.0 as usize]);
        home
    }

    #[inline(always)]
    fn after(self, index: usize) -> usize {
        (index + 1) & (self.slots.len() - 1)
    }

    /// The slot that holds `key`, or else the empty one where it would go.
    #[inline(always)]
    fn probe(self, key: Key, home: Home) -> Result<usize, usize> {
        let mut index = home.0 as usize;
        loop {
            match self.slots[index].key.load(Acquire) {
                found if found == key.0 => return Ok(index),
                EMPTY => return Err(index),
                _ => index = self.after(index),
            }
        }
    }

    /// The entry, however old.
    #[inline(always)]
    pub(crate) fn find(self, key: Key, home: Home) -> Option<Sighting> {
        let slot = &self.slots[self.probe(key, home).ok()?];
        let value = Sighting(slot.value.load(Acquire));
        // The slot may have gone to another key in between.
        (slot.key.load(Relaxed) == key.0).then_some(value)
    }
}

impl Fdb {
    pub(crate) fn new(capacity: u32) -> Self {
        let slots = (0..(2 * capacity).next_power_of_two()).map(|_| Slot::default()).collect();
        let seeds = [0, 1].map(|n| RandomState::new().hash_one(n) | 1);
        Self { slots, capacity, seeds, book: Mutex::default() }
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> Index<'_> {
        Index { slots: &self.slots, seeds: self.seeds }
    }

    fn probe(&self, key: Key) -> Result<usize, usize> {
        self.index().probe(key, self.index().home(key))
    }

    /// Brings an entry up to date without the lock, unless it has changed.
    pub(crate) fn refresh(&self, key: Key, old: Sighting, new: Sighting) {
        if let Ok(index) = self.probe(key) {
            let _ = self.slots[index].value.compare_exchange(old.0, new.0, Relaxed, Relaxed);
        }
    }

    pub(crate) fn learn(&self, key: Key, seen: Sighting, licence: &Licence) -> Learned {
        let book = &mut *lock(&self.book);
        if book.generation != licence.generation {
            return Learned::Stored;
        }
        let port = usize::from(seen.port());
        if book.by_port.len() <= port {
            return Learned::NoRoom;
        }
        let mut learned = Learned::Stored;
        if let Ok(index) = self.probe(key) {
            let old = self.value(index);
            if old.port() != seen.port() && old.second() >= licence.oldest {
                learned = Learned::Moved;
            }
            if book.by_port[port] < licence.max_macs || old.port() == seen.port() {
                book.by_port[usize::from(old.port())] -= 1;
                book.by_port[port] += 1;
                self.slots[index].value.store(seen.0, Release);
                return learned;
            }
            self.remove(book, index);
        }

        let is_short = book.total == self.capacity || book.by_port[port] >= licence.max_macs;
        if is_short && book.swept < Some(seen.second()) {
            book.swept = Some(seen.second());
            self.remove_where(book, |_, value| value.second() < licence.oldest);
        }
        if book.by_port[port] >= licence.max_macs
            || book.total == self.capacity && !self.evict_for(book, port)
        {
            return Learned::NoRoom;
        }
        let (Ok(index) | Err(index)) = self.probe(key);
        self.store(index, key.0, seen.0);
        book.total += 1;
        book.by_port[port] += 1;
        learned
    }

    /// In a full table, the port with the most entries gives one up to a port with fewer.
    fn evict_for(&self, book: &mut Book, port: usize) -> bool {
        let richest = book.by_port.iter().copied().enumerate().max_by_key(|&(_, count)| count);
        let Some((richest, _)) = richest.filter(|&(_, most)| most > book.by_port[port] + 1) else {
            return false;
        };
        while self.slots[book.hand].key.load(Relaxed) == EMPTY
            || usize::from(self.value(book.hand).port()) != richest
        {
            // An odd stride visits every slot, and a long one keeps the entries evenly spread.
            book.hand = (book.hand + 0x9e37_79b9) & (self.slots.len() - 1);
        }
        self.remove(book, book.hand);
        true
    }

    /// Starts a new configuration with `ports` ports, and forgets the entries that it makes wrong.
    pub(crate) fn reconfigure(
        &self,
        generation: u64,
        ports: usize,
        is_wrong: impl Fn(Key, PortId) -> bool,
    ) {
        let book = &mut *lock(&self.book);
        book.generation = generation;
        book.by_port.resize(ports.max(book.by_port.len()), 0);
        self.remove_where(book, |key, value| is_wrong(key, value.port()));
    }

    /// The entries, however old.
    pub(crate) fn entries(&self) -> Vec<(Key, Sighting)> {
        let book = lock(&self.book);
        let mut entries = Vec::with_capacity(book.total as usize);
        let all = self.slots.iter().map(|s| (s.key.load(Relaxed), s.value.load(Relaxed)));
        entries.extend(all.filter(|(key, _)| *key != EMPTY).map(|(k, v)| (Key(k), Sighting(v))));
        entries
    }

    fn remove_where(&self, book: &mut Book, is_doomed: impl Fn(Key, Sighting) -> bool) {
        let mut index = 0;
        while index < self.slots.len() && book.total > 0 {
            match self.slots[index].key.load(Relaxed) {
                // Another entry may take its place, so the slot is looked at again.
                key if key != EMPTY && is_doomed(Key(key), self.value(index)) => {
                    self.remove(book, index);
                }
                _ => index += 1,
            }
        }
    }

    /// Closes the gap with later entries of the run, so that no search ends early.
    fn remove(&self, book: &mut Book, mut gap: usize) {
        book.total -= 1;
        book.by_port[usize::from(self.value(gap).port())] -= 1;
        let distance = |from: usize, to: usize| to.wrapping_sub(from) & (self.slots.len() - 1);
        let mut index = self.index().after(gap);
        while let key @ 1.. = self.slots[index].key.load(Relaxed) {
            if distance(self.index().home(Key(key)).0 as usize, index) >= distance(gap, index) {
                self.store(gap, key, self.value(index).0);
                gap = index;
            }
            index = self.index().after(index);
        }
        self.slots[gap].key.store(EMPTY, Release);
    }

    fn store(&self, index: usize, key: u64, value: u64) {
        /// Neither empty nor any key: a search goes past it.
        const CHANGING: u64 = 1;
        let slot = &self.slots[index];
        slot.key.store(CHANGING, Relaxed);
        slot.value.store(value, Release);
        slot.key.store(key, Release);
    }

    fn value(&self, index: usize) -> Sighting {
        Sighting(self.slots[index].value.load(Relaxed))
    }
}
