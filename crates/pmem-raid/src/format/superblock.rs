//! The stored format of a superblock: a [`Table`], and the slot of the member that holds it.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::checksum;
use super::ranges::{MAX_RANGES, Ranges};
use super::regions::Regions;
use super::table::{Condition, Scrub, ScrubMode, Slot, Table, TrustRule};
use crate::geometry::{Geometry, MAX_MEMBERS, ROW, bytes};
use crate::{Level, Quorum};

const MAGIC: [u8; 8] = *b"VHTRAID\0";
const VERSION: u32 = 1;

/// An incompatible feature: the members are replicas, with a write quorum.
const REPLICAS: u64 = 1;
/// An incompatible feature: see [`Table::has_extended_log`].
const EXTENDED_LOG: u64 = 2;

/// The bytes in each of a member's two copies.
pub(crate) const SIZE: usize = 2 * ROW;

const LEVELS: [(Level, u32); 6] = [
    (Level::Linear, 255),
    (Level::Raid0, 0),
    (Level::Raid1, 1),
    (Level::Raid5, 5),
    (Level::Raid6, 6),
    (Level::Raid10, 10),
];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Wire {
    magic: [u8; 8],
    checksum: U32,
    version: U32,
    compatible: U64,
    incompatible: U64,
    array: [u8; 16],
    member: U64,
    commit: U64,
    level: U32,
    members: U32,
    block_size: U32,
    lanes: U32,
    lane_rows: U32,
    region_shift: U32,
    stripe: U64,
    data_start: U64,
    synced: U64,
    scrub_mode: U64,
    scrub_cursor: U64,
    scrub_mismatched: U64,
    scrub_corrected: U64,
    scrub_unreadable: U64,
    quorum: U64,
    confirmed: U64,
    disputed: [WireRange; MAX_RANGES],
    guessed: [WireRange; MAX_RANGES],
    reserved: [u8; 344],
    slots: [WireSlot; MAX_MEMBERS],
    changed: [u8; ROW],
}

const _: () = assert!(size_of::<Wire>() == SIZE);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireSlot {
    id: U64,
    rows: U64,
    condition: U64,
    trusted: U64,
    cursor: U64,
    seen: U64,
    left: U64,
    is_unchecked_copy: U64,
}

/// A run of rows. An empty run is unused.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireRange {
    group: U64,
    start: U64,
    end: U64,
}

fn encode_ranges(ranges: &Ranges) -> [WireRange; MAX_RANGES] {
    let mut ranges = ranges.iter();
    std::array::from_fn(|_| {
        let (group, rows) = ranges.next().unwrap_or_default();
        WireRange { group: (group as u64).into(), start: rows.start.into(), end: rows.end.into() }
    })
}

fn decode_ranges(wire: &[WireRange], geometry: &Geometry) -> Ranges {
    let mut ranges = Ranges::default();
    for WireRange { group, start, end } in wire {
        let (group, rows) = (bytes(group.get()), start.get()..end.get().min(geometry.rows[0]));
        if geometry.groups().contains(&group) && !rows.is_empty() {
            ranges.add(group, rows);
        }
    }
    ranges
}

/// A decoded superblock, by which a device claims to be a member.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub(crate) table: Table,
    pub(crate) slot: usize,
    /// Which of the two copies this is. The next commit overwrites the other.
    pub(crate) copy: usize,
    /// Whether this host has seen the device in a later state. This is not stored.
    pub(crate) is_old: bool,
}

impl Label {
    pub(crate) fn id(&self) -> u64 {
        self.table.slots[self.slot].id
    }
}

/// Why a device has no label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unlabelled {
    Plain,
    Damaged,
    /// A later release has used something that this one does not know.
    TooNew,
}

#[expect(clippy::cast_possible_truncation, reason = "a valid geometry's counts are small")]
pub(crate) fn encode(table: &Table, member: usize, copy: &mut [u8]) {
    let Table { geometry, scrub, .. } = table;
    let level = LEVELS.iter().find(|(level, _)| *level == geometry.level);
    let extended_log = if table.has_extended_log { EXTENDED_LOG } else { 0 };
    let mut wire = Wire {
        magic: MAGIC,
        version: VERSION.into(),
        incompatible: (table.quorum.map_or(0, |_| REPLICAS) | extended_log).into(),
        quorum: (table.quorum.unwrap_or(0) as u64).into(),
        confirmed: table.confirmed.into(),
        array: table.array.to_be_bytes(),
        member: table.slots[member].id.into(),
        commit: table.commit.into(),
        level: level.map_or(0, |&(_, code)| code).into(),
        members: (geometry.members() as u32).into(),
        block_size: table.block_size.bytes().into(),
        lanes: (geometry.lanes as u32).into(),
        lane_rows: (geometry.lane_rows as u32).into(),
        region_shift: table.changed.shift.into(),
        stripe: geometry.stripe.into(),
        data_start: geometry.data_start.into(),
        synced: table.synced.into(),
        scrub_mode: (scrub.mode as u64).into(),
        scrub_cursor: scrub.cursor.into(),
        scrub_mismatched: scrub.mismatched.into(),
        scrub_corrected: scrub.corrected.into(),
        scrub_unreadable: scrub.unreadable.into(),
        disputed: encode_ranges(&scrub.disputed),
        guessed: encode_ranges(&table.guessed),
        changed: *table.changed.bits,
        ..Wire::new_zeroed()
    };
    for ((wire, slot), &rows) in wire.slots.iter_mut().zip(&table.slots).zip(&geometry.rows) {
        *wire = WireSlot {
            id: slot.id.into(),
            rows: rows.into(),
            condition: (slot.condition as u64).into(),
            trusted: slot.trusted.into(),
            cursor: slot.cursor.into(),
            seen: slot.seen.into(),
            left: slot.left.into(),
            is_unchecked_copy: u64::from(slot.is_unchecked_copy).into(),
        };
    }
    wire.checksum = checksum(wire.as_bytes()).into();
    copy.copy_from_slice(wire.as_bytes());
}

/// Decodes the later of the two superblock copies in `both`.
pub(crate) fn decode(both: &[u8]) -> Result<Label, Unlabelled> {
    match [0, 1].map(|copy| decode_copy(&both[copy * SIZE..][..SIZE], copy)) {
        [Err(Unlabelled::TooNew), _] | [_, Err(Unlabelled::TooNew)] => Err(Unlabelled::TooNew),
        [Ok(a), Ok(b)] => Ok(if a.table.commit >= b.table.commit { a } else { b }),
        [Ok(label), Err(_)] | [Err(_), Ok(label)] => Ok(label),
        [Err(a), Err(b)] => Err(a.max(b)),
    }
}

fn decode_copy(bytes: &[u8], copy: usize) -> Result<Label, Unlabelled> {
    let wire = Wire::ref_from_bytes(bytes).ok().filter(|wire| wire.magic == MAGIC);
    let wire = wire.ok_or(Unlabelled::Plain)?;
    if wire.checksum.get() != checksum(bytes) {
        return Err(Unlabelled::Damaged);
    }
    if wire.version.get() != VERSION || wire.incompatible.get() & !(REPLICAS | EXTENDED_LOG) != 0 {
        return Err(Unlabelled::TooNew);
    }
    let table = table(wire).ok_or(Unlabelled::Damaged)?;
    let slot = table.slot_of(wire.member.get()).ok_or(Unlabelled::Damaged)?;
    Ok(Label { table, slot, copy, is_old: false })
}

fn table(wire: &Wire) -> Option<Table> {
    let slots = wire.slots.get(..bytes(wire.members.get().into()))?;
    let geometry = Geometry {
        level: LEVELS.iter().find(|&&(_, code)| code == wire.level.get())?.0,
        stripe: wire.stripe.get(),
        rows: slots.iter().map(|slot| slot.rows.get()).collect(),
        data_start: wire.data_start.get(),
        lanes: bytes(wire.lanes.get().into()),
        lane_rows: bytes(wire.lane_rows.get().into()),
    };
    let rows = geometry.is_valid().then(|| geometry.rows[0])?;
    let row = |row: U64| (row.get() <= rows).then_some(row.get());
    let modes = [ScrubMode::Off, ScrubMode::Check, ScrubMode::Repair, ScrubMode::Ended];
    let changed = Regions { shift: wire.region_shift.get(), bits: Box::new(wire.changed) };
    let quorum = (wire.incompatible.get() & REPLICAS != 0).then(|| bytes(wire.quorum.get()));
    let fits = |count| Quorum::new(count).check(geometry.level, slots.len(), false).is_ok();
    if !quorum.is_none_or(fits) || wire.confirmed.get() > wire.commit.get() {
        return None;
    }
    Some(Table {
        quorum,
        has_extended_log: wire.incompatible.get() & EXTENDED_LOG != 0,
        confirmed: quorum.map_or(0, |_| wire.confirmed.get()),
        array: u128::from_be_bytes(wire.array),
        commit: count(wire.commit)?,
        block_size: wire.block_size.get().try_into().ok()?,
        slots: slots.iter().map(slot).collect::<Option<_>>()?,
        synced: row(wire.synced)?,
        scrub: Scrub {
            mode: modes.into_iter().find(|&mode| mode as u64 == wire.scrub_mode.get())?,
            trust_rule: TrustRule::None,
            disputed: decode_ranges(&wire.disputed, &geometry),
            cursor: row(wire.scrub_cursor)?,
            mismatched: count(wire.scrub_mismatched)?,
            corrected: count(wire.scrub_corrected)?,
            unreadable: count(wire.scrub_unreadable)?,
        },
        guessed: decode_ranges(&wire.guessed, &geometry),
        changed: (changed.shift == Regions::new(rows).shift).then_some(changed)?,
        geometry,
    })
}

/// A stored counter, unless it is so large that it could overflow.
fn count(stored: U64) -> Option<u64> {
    (stored.get() < 1 << 62).then_some(stored.get())
}

fn slot(wire: &WireSlot) -> Option<Slot> {
    use Condition::{Failed, InSync, Missing, Rebuilding};
    let row = |row: U64| (row.get() <= wire.rows.get()).then_some(row.get());
    let mut conditions = [InSync, Rebuilding, Missing, Failed].into_iter();
    Some(Slot {
        id: wire.id.get(),
        condition: conditions.find(|&condition| condition as u64 == wire.condition.get())?,
        trusted: row(wire.trusted)?,
        cursor: row(wire.cursor)?,
        seen: wire.seen.get(),
        left: wire.left.get(),
        is_unchecked_copy: wire.is_unchecked_copy != 0,
    })
}
