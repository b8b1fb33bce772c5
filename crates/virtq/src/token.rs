//! A few words that wait in a stopped ring, and so travel wherever the guest's memory does.
//!
//! They lie in fields that neither side will read again before it has written them. The layout is
//! specified in `docs/formats.md`.

use std::iter;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use guest_mem::{DirtyLog, GuestAddr, Lease, Shared};

use crate::config::part;
use crate::descriptor::Cell;
use crate::packed::{Cursor, given_position, is_on_offer};
use crate::split::{INDEX, avail_offset, used_offset};
use crate::{Layout, QueueConfig, RingError};

/// The low byte is the version. No ring is so large that this could be a chain's head.
const MAGIC: u16 = 0xd501;

/// A token is written in fields of 16 bits, which is the size of a slot in the available ring.
const FIELDS_PER_WORD: usize = 4;

/// The longest token, with its header.
const MAX_WORDS: usize = 128;

/// A run of fields that can hold a token.
#[derive(Debug)]
struct Place {
    fields: Vec<GuestAddr>,
    /// How many words may be written there now.
    room: usize,
}

impl Place {
    fn new(fields: impl Iterator<Item = u64>, room: usize) -> Self {
        let fields = fields.map(GuestAddr).take(MAX_WORDS * FIELDS_PER_WORD).collect();
        Self { fields, room: room.min(MAX_WORDS) }
    }
}

/// The places in one stopped ring that can hold a token.
#[derive(Debug)]
pub struct TokenArea {
    places: Vec<Place>,
    position: u16,
    memory: Lease,
    dirty: Option<DirtyLog>,
}

impl TokenArea {
    pub(crate) fn new(config: &QueueConfig, memory: &Lease) -> Result<Self, RingError> {
        let (position, places) = match config.layout() {
            Layout::Split => split_places(config, memory)?,
            Layout::Packed => packed_places(config, memory)?,
        };
        Ok(Self { places, position, memory: memory.clone(), dirty: config.dirty.clone() })
    }

    /// The most words that [`put`](Self::put) takes.
    pub fn room(&self) -> usize {
        self.places.iter().map(|place| place.room.saturating_sub(1)).max().unwrap_or(0)
    }

    /// Leaves `words` in the ring, if there are any and they fit.
    pub fn put(&self, words: &[u64]) {
        // An earlier token may have been erased while there was no dirty log to mark.
        self.places.iter().for_each(|place| self.mark(&place.fields[..1]));
        let fits = |place: &&Place| (1..place.room).contains(&words.len());
        let Some(place) = self.places.iter().find(fits) else { return };
        let fields = &place.fields[..(words.len() + 1) * FIELDS_PER_WORD];
        let header = self.header(words);
        for (&at, value) in fields.iter().zip(iter::once(&header).chain(words).flat_map(quarters)) {
            self.field(at).inspect(|field| field[0].store(value.to_le(), Relaxed));
        }
        self.mark(fields);
    }

    /// The words that were left in the ring, if any. They are erased, so that none are found twice.
    pub fn take(&self) -> Vec<u64> {
        self.places.iter().find_map(|place| self.take_from(place)).unwrap_or_default()
    }

    fn take_from(&self, place: &Place) -> Option<Vec<u64>> {
        let load = |&at: &GuestAddr| Some(u16::from_le(self.field(at)?[0].load(Relaxed)));
        let word = |fields: &[GuestAddr]| {
            fields.iter().rev().try_fold(0, |word, at| Some(word << 16 | u64::from(load(at)?)))
        };
        let header = word(place.fields.get(..FIELDS_PER_WORD)?)?;
        let [MAGIC, count, ..] = quarters(&header) else { return None };
        let fields = place.fields.get(..(usize::from(count) + 1) * FIELDS_PER_WORD)?;
        let words: Vec<_> =
            fields.chunks(FIELDS_PER_WORD).skip(1).map(word).collect::<Option<_>>()?;
        if header != self.header(&words) {
            return None;
        }
        for (&at, value) in fields.iter().zip(iter::once(&header).chain(&words).flat_map(quarters))
        {
            // The driver may be running again, and what it has written since must stay.
            _ = self.field(at)?[0].compare_exchange(value.to_le(), 0, Relaxed, Relaxed);
        }
        self.mark(fields);
        Some(words)
    }

    fn header(&self, words: &[u64]) -> u64 {
        let checksum = checksum(self.position.into(), words);
        u64::from(MAGIC) | (words.len() as u64) << 16 | u64::from(checksum) << 32
    }

    fn field(&self, at: GuestAddr) -> Option<Shared<AtomicU16>> {
        self.memory.shared(at, 1)
    }

    fn mark(&self, fields: &[GuestAddr]) {
        if let Some(dirty) = &self.dirty {
            fields.iter().for_each(|&at| dirty.mark(at, size_of::<u16>()));
        }
    }
}

/// The CRC-32 of `words`, little-endian, that goes on from `seed`.
pub(crate) fn checksum(seed: u32, words: &[u64]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    words.iter().for_each(|word| hasher.update(&word.to_le_bytes()));
    hasher.finalize()
}

#[expect(clippy::cast_possible_truncation, reason = "this picks fields out of a word")]
fn quarters(word: &u64) -> [u16; FIELDS_PER_WORD] {
    [0, 16, 32, 48].map(|shift| (word >> shift) as u16)
}

/// The addresses of the fields of the word at `start`.
fn fields_at(start: u64) -> [u64; FIELDS_PER_WORD] {
    [0, 2, 4, 6].map(|offset| start + offset)
}

/// How many of a ring's `vacant` slots a token may take. It takes those that the driver will fill
/// last, since a driver can be stopped after it has filled some and before it has said so.
fn spare(vacant: usize) -> usize {
    vacant - vacant.div_ceil(4)
}

/// The used ring has a dead element for each chain that waits, and the available ring a dead slot
/// for each other.
fn split_places(config: &QueueConfig, memory: &Lease) -> Result<(u16, Vec<Place>), RingError> {
    let (size, areas) = (usize::from(config.size), config.areas);
    let index = |area, bytes: usize| {
        let fields: Shared<AtomicU16> = part(memory, area, 0, bytes / size_of::<u16>())?;
        Ok::<_, RingError>(u16::from_le(fields[INDEX].load(Acquire)))
    };
    let position = index(areas.device, used_offset(size))?;
    let waiting = usize::from(index(areas.driver, avail_offset(size))?.wrapping_sub(position));
    let vacant = size.checked_sub(waiting).ok_or(RingError::Overrun)?;
    let slots = (0..size).map(|nth| (usize::from(position) + nth) % size);
    let used = slots.clone().flat_map(|slot| fields_at(areas.device.0 + used_offset(slot) as u64));
    let available = slots.rev().map(|slot| areas.driver.0 + avail_offset(slot) as u64);
    // Only the device writes the used index. If that has changed, the memory has another use by now,
    // as when a kernel resets a device that it has inherited through kexec.
    let is_intact = config.position.is_none_or(|given| given.0 == position);
    let rooms = if is_intact { [waiting, spare(vacant) / FIELDS_PER_WORD] } else { [0; 2] };
    let places = [Place::new(used, rooms[0]), Place::new(available, rooms[1])];
    Ok((position, places.into()))
}

/// The address in a descriptor is dead once the descriptor has been used.
fn packed_places(config: &QueueConfig, memory: &Lease) -> Result<(u16, Vec<Place>), RingError> {
    let (size, area) = (usize::from(config.size), config.areas.descriptors);
    let ring: Shared<Cell> = part(memory, area, 0, size)?;
    let start = Cursor::new(given_position(&ring, config), config.size)?;
    let places = (0..config.size).map(|nth| start.advanced(nth));
    let waiting = places.clone().take_while(|&at| is_on_offer(&ring, at)).count();
    let fields =
        places.rev().flat_map(|at| fields_at(area.0 + (at.index() * size_of::<Cell>()) as u64));
    Ok((start.position().0, vec![Place::new(fields, spare(size - waiting))]))
}
