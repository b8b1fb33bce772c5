//! A volume's page in the directory.

use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Geometry, Page, Root, page_of};

const MAGIC: [u8; 8] = *b"VHT-LVOL";
const MAX_NAME: usize = 255;
/// The flag for [`Record::has_fine_granule`].
const FINE_GRANULE: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Thin = 1,
    Thick = 2,
    Snapshot = 3,
}

/// All of a volume's metadata but its map.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// The volume's number, which is never 0 and never reused in a pool.
    pub(crate) id: u64,
    pub(crate) uuid: Uuid,
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// The id of the volume's first ancestor. Only volumes of one family can share clusters.
    pub(crate) family: u32,
    pub(crate) size: u64,
    /// When the volume was made, in seconds since 1970.
    pub(crate) created: u64,
    /// The id of the snapshot that the volume last shared all its clusters with, or 0.
    pub(crate) parent: u64,
    /// The volume that a snapshot was taken of, or 0.
    pub(crate) source: u64,
    /// Counts changes of the map, to tell which journal entries the record includes.
    pub(crate) sequence: u64,
    /// Names the data that the volume holds, or is 0 if that is unknown.
    pub(crate) content: u64,
    /// Changes when the volume is reverted, since it is then another disk to a guest.
    pub(crate) incarnation: u64,
    /// Whether the volume's users are told to discard subclusters. A volume of version 1 has told
    /// them of clusters, and what a guest sees must not change.
    pub(crate) has_fine_granule: bool,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Stored {
    magic: [u8; 8],
    id: U64,
    uuid: [u8; 16],
    kind: U32,
    family: U32,
    size: U64,
    created: U64,
    parent: U64,
    source: U64,
    sequence: U64,
    map: Root,
    name_len: u8,
    name: [u8; MAX_NAME],
    content: U64,
    incarnation: U64,
    pieces: Root,
    flags: U32,
}

pub(crate) fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control)
}

impl Record {
    /// The record's page, with the roots of the volume's leaves and of its pieces.
    pub(crate) fn encode(&self, [map, pieces]: [Root; 2]) -> Page {
        let mut name = [0; MAX_NAME];
        name.iter_mut().zip(self.name.bytes()).for_each(|(to, from)| *to = from);
        let stored = Stored {
            magic: MAGIC,
            id: self.id.into(),
            uuid: self.uuid.into_bytes(),
            kind: (self.kind as u32).into(),
            family: self.family.into(),
            size: self.size.into(),
            created: self.created.into(),
            parent: self.parent.into(),
            source: self.source.into(),
            sequence: self.sequence.into(),
            map,
            name_len: u8::try_from(self.name.len()).unwrap_or(u8::MAX),
            name,
            content: self.content.into(),
            incarnation: self.incarnation.into(),
            pieces,
            flags: if self.has_fine_granule { FINE_GRANULE } else { 0 }.into(),
        };
        page_of(stored.as_bytes())
    }

    pub(crate) fn decode(page: &Page, geometry: Geometry) -> Option<(Self, [Root; 2])> {
        let (stored, _) = Stored::ref_from_prefix(page).ok()?;
        let kinds = [Kind::Thin, Kind::Thick, Kind::Snapshot];
        let record = Self {
            id: stored.id.get(),
            uuid: Uuid::from_bytes(stored.uuid),
            name: str::from_utf8(&stored.name[..stored.name_len.into()]).ok()?.to_owned(),
            kind: kinds.into_iter().find(|&kind| stored.kind == kind as u32)?,
            family: stored.family.get(),
            size: stored.size.get(),
            created: stored.created.get(),
            parent: stored.parent.get(),
            source: stored.source.get(),
            sequence: stored.sequence.get(),
            content: stored.content.get(),
            incarnation: stored.incarnation.get(),
            has_fine_granule: stored.flags.get() & FINE_GRANULE != 0,
        };
        let is_sound = stored.magic == MAGIC
            && record.id != 0
            && record.sequence < 1 << 63
            && is_valid_name(&record.name)
            && geometry.volume_info(record.size).is_ok();
        is_sound.then_some((record, [stored.map, stored.pieces]))
    }

    /// A placeholder for the lost record of directory page `index`.
    pub(crate) fn lost(index: u32, family: u32, geometry: Geometry) -> Self {
        Self {
            id: u64::MAX - u64::from(index),
            uuid: Uuid::nil(),
            name: format!("damaged-{index}"),
            kind: Kind::Thin,
            family,
            size: geometry.bytes(1_u32),
            created: 0,
            parent: 0,
            source: 0,
            sequence: 0,
            content: 0,
            incarnation: 0,
            has_fine_granule: false,
        }
    }
}
