//! Reads the journal of a pool of version 1, whose entries are of whole clusters.

use std::ops::Range;

use crate::format::Geometry;

pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"VHTJRNL\x01");
pub(super) const HEADER: usize = 8;
/// How many words an entry has before its bitmap.
const ENTRY: usize = 8;
/// The sequence number of a cluster that was being filled.
pub(crate) const OPEN: u64 = u64::MAX;
pub(crate) const SECTOR: u32 = 512;

pub(crate) struct ClusterEntry {
    pub(crate) sequence: u64,
    pub(crate) volume: u64,
    /// The volume's clusters that the entry covers: one, unless they are unmapped.
    pub(crate) range: Range<u32>,
    /// The pool's cluster that the range now maps to, or 0.
    pub(crate) cluster: u32,
    /// The volume's new content id, if the range is empty.
    pub(crate) content: u64,
    written: Vec<u64>,
}

impl ClusterEntry {
    /// Whether the sector at this byte of a cluster that was being filled has been written.
    pub(crate) fn is_written(&self, byte: u32) -> bool {
        let sector = byte / SECTOR;
        self.written[(sector / u64::BITS) as usize] >> (sector % u64::BITS) & 1 == 1
    }
}

/// How many words an entry has.
pub(super) fn stride(geometry: Geometry) -> usize {
    ENTRY + geometry.cluster_size().div_ceil(SECTOR * u64::BITS) as usize
}

/// How many words the file has.
pub(super) fn words(geometry: Geometry) -> usize {
    HEADER + ((1 << 18) / stride(geometry)).min(2048) * stride(geometry)
}

/// The entries in a file's words, oldest first.
pub(super) fn entries(words: &[u64], geometry: Geometry) -> Vec<ClusterEntry> {
    let used = words[HEADER..].chunks(stride(geometry)).filter(|entry| entry[0] != 0);
    let mut entries = Vec::from_iter(used.map(|entry| {
        let [start, end, cluster] =
            [2, 3, 4].map(|it| u32::try_from(entry[it]).unwrap_or(u32::MAX));
        let (sequence, volume, content) = (entry[0], entry[1], entry[5]);
        let written = entry[ENTRY..].to_vec();
        ClusterEntry { sequence, volume, range: start..end, cluster, content, written }
    }));
    entries.sort_by_key(|entry| entry.sequence);
    entries
}
