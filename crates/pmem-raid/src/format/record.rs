//! A log record's header: the rows that one transaction is changing.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::checksum;
use crate::geometry::{Geometry, Mask, ROW, ROW_BYTES, bytes};
use crate::kernels::LINE;

const MAGIC: [u8; 8] = *b"VHTRLOG1";

pub(crate) const MAX_ENTRIES: usize = (ROW - size_of::<Head>()) / size_of::<Entry>();

/// The most bytes that one entry of an intent covers, unless the log is extended.
pub(crate) const EXTENT: u64 = 1 << 20;
/// The most bytes that any entry covers.
pub(crate) const WIDE_EXTENT: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A write intent: mirrors may differ in these ranges. The record has no payload.
    Intent = 1,
    /// The payload is the data that this member is to hold, and has a checksum.
    Redo = 2,
    /// The payload is this member's parity without one unit of data. It was durable before the
    /// header.
    Partial = 3,
    /// This member is to hold zeros in these rows. The record has no payload.
    Zeros = 4,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    magic: [u8; 8],
    checksum: U32,
    kind: U16,
    count: U16,
    transaction: U64,
    peers: U32,
    payload_checksum: U32,
}

/// A range of a member's data. Entry `n` has row `n` of the payload, from its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Entry {
    offset: U64,
    len: U32,
    /// For an intent, the group. For a partial parity, the member whose data it lacks. For
    /// zeros, 1 if the member may unmap them.
    subject: U32,
}

impl Entry {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "at most an extent, and a member")]
    pub(crate) fn new(offset: u64, len: usize, subject: usize) -> Self {
        Self { offset: offset.into(), len: (len as u32).into(), subject: (subject as u32).into() }
    }

    pub(crate) fn offset(self) -> u64 {
        self.offset.get()
    }

    pub(crate) fn len(self) -> usize {
        bytes(self.len.get().into())
    }

    pub(crate) fn subject(self) -> usize {
        bytes(self.subject.get().into())
    }

    pub(crate) fn rows(self) -> std::ops::Range<u64> {
        self.offset() / ROW_BYTES..(self.offset() + self.len() as u64).div_ceil(ROW_BYTES)
    }
}

/// A log header without its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) kind: Kind,
    pub(crate) transaction: u64,
    /// The members that must all have their part before anything is written in place.
    pub(crate) peers: Mask,
    pub(crate) payload_checksum: u32,
}

impl Record {
    /// Writes the header to the start of `row`, and returns its length in whole cache lines.
    #[inline]
    pub(crate) fn encode(self, entries: impl Iterator<Item = Entry>, row: &mut [u8]) -> usize {
        let (mut end, mut count) = (size_of::<Head>(), 0);
        for entry in entries {
            row[end..][..size_of::<Entry>()].copy_from_slice(entry.as_bytes());
            (end, count) = (end + size_of::<Entry>(), count + 1);
        }
        let head = Head {
            magic: MAGIC,
            checksum: 0.into(),
            kind: (self.kind as u16).into(),
            count: U16::new(count),
            transaction: self.transaction.into(),
            peers: self.peers.into(),
            payload_checksum: self.payload_checksum.into(),
        };
        row[..size_of::<Head>()].copy_from_slice(head.as_bytes());
        let sum = U32::new(checksum(&row[..end]));
        row[MAGIC.len()..][..size_of::<U32>()].copy_from_slice(sum.as_bytes());
        end.next_multiple_of(LINE)
    }

    /// The record in a header of `member`, unless it is retired, torn or makes no sense.
    pub(crate) fn decode(
        row: &[u8],
        geometry: &Geometry,
        member: usize,
    ) -> Option<(Self, Vec<Entry>)> {
        let (head, rest) = Head::ref_from_prefix(row).ok().filter(|(h, _)| h.magic == MAGIC)?;
        let count = usize::from(head.count.get());
        let (entries, rest) = <[Entry]>::ref_from_prefix_with_elems(rest, count).ok()?;
        let kinds = [Kind::Intent, Kind::Redo, Kind::Partial, Kind::Zeros];
        let kind = kinds.into_iter().find(|&kind| kind as u16 == head.kind.get())?;
        let record = Self {
            kind,
            transaction: head.transaction.get(),
            peers: head.peers.get(),
            payload_checksum: head.payload_checksum.get(),
        };
        (head.checksum.get() == checksum(&row[..row.len() - rest.len()])
            && (kind == Kind::Intent || count <= geometry.lane_rows)
            && entries.iter().all(|&entry| makes_sense(entry, kind, geometry, member)))
        .then(|| (record, entries.to_vec()))
    }
}

fn makes_sense(entry: Entry, kind: Kind, geometry: &Geometry, member: usize) -> bool {
    let (offset, len, subject) = (entry.offset(), entry.len() as u64, entry.subject());
    let end = geometry.rows[member] * ROW_BYTES;
    let in_range = len > 0 && offset < end && len <= end - offset && (offset | len) % 512 == 0;
    in_range
        && match kind {
            Kind::Intent => {
                let mirrored = geometry.level.is_redundant() && geometry.parities() == 0;
                mirrored && len <= WIDE_EXTENT && geometry.groups().contains(&subject)
            }
            Kind::Redo => len == ROW_BYTES && offset % ROW_BYTES == 0,
            Kind::Zeros => len <= WIDE_EXTENT && (offset | len) % ROW_BYTES == 0 && subject <= 1,
            Kind::Partial if geometry.parities() == 0 || subject >= geometry.members() => false,
            Kind::Partial => {
                let parity = geometry.roles(offset / ROW_BYTES).parity_mask();
                entry.rows().count() == 1 && parity >> member & 1 == 1 && parity >> subject & 1 == 0
            }
        }
}
