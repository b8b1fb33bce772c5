//! Lays out a new image of version 3, and writes its tables. The caller writes the data.
//!
//! The header and the L1 table come first, then each L2 table before the clusters that it maps, and
//! last the refcounts. Every cluster of the file is used once, so those are all 1.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U64};

use super::entry::COPIED;
use super::header::{MOST_L1_ENTRIES, NewHeader};
use super::narrow;

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// The entries in one cluster of an L1, L2 or refcount table, and of a refcount block.
const ENTRIES: u64 = CLUSTER / size_of::<U64>() as u64;
const REFCOUNTS: u64 = CLUSTER / size_of::<U16>() as u64;

pub(in crate::image) struct Writer<'a> {
    file: &'a File,
    size: u64,
    l1: Vec<U64>,
    /// The index in `l1` of the table that `l2` holds, once there is one.
    l2_index: Option<usize>,
    l2: Vec<U64>,
    /// Where the next cluster goes.
    end: u64,
}

impl<'a> Writer<'a> {
    /// For a disk of `size` bytes, in an empty file.
    pub(in crate::image) fn new(file: &'a File, size: u64) -> io::Result<Self> {
        let tables = size.div_ceil(ENTRIES * CLUSTER);
        if tables > MOST_L1_ENTRIES.into() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let (l1, l2) = (vec![U64::ZERO; narrow(tables)], vec![U64::ZERO; narrow(ENTRIES)]);
        let end = (1 + tables.div_ceil(ENTRIES)) * CLUSTER;
        Ok(Self { file, size, l1, l2_index: None, l2, end })
    }

    /// Where in the file the disk's byte at `offset` goes, and how many bytes may follow it there.
    /// Offsets must be within the disk, and must not decrease.
    pub(in crate::image) fn place(&mut self, offset: u64) -> io::Result<(u64, u64)> {
        let (cluster, within) = (offset / CLUSTER, offset % CLUSTER);
        let (table, entry) = (narrow(cluster / ENTRIES), narrow(cluster % ENTRIES));
        if self.l2_index != Some(table) {
            self.write_l2()?;
            self.l2.fill(U64::ZERO);
            self.l1[table].set(COPIED | self.end);
            (self.l2_index, self.end) = (Some(table), self.end + CLUSTER);
        }
        if self.l2[entry] == 0 {
            self.l2[entry].set(COPIED | self.end);
            self.end += CLUSTER;
        }
        Ok(((self.l2[entry].get() & !COPIED) + within, CLUSTER - within))
    }

    fn write_l2(&self) -> io::Result<()> {
        let Some(index) = self.l2_index else { return Ok(()) };
        self.file.write_all_at(self.l2.as_bytes(), self.l1[index].get() & !COPIED)
    }

    /// Writes all that makes the file an image.
    pub(in crate::image) fn finish(self) -> io::Result<()> {
        self.write_l2()?;
        self.file.write_all_at(self.l1.as_bytes(), CLUSTER)?;

        let (blocks, table_clusters) = refcount_clusters(self.end / CLUSTER);
        let table_offset = self.end + blocks * CLUSTER;
        let total = table_offset / CLUSTER + table_clusters;
        let (ones, mut table) = (vec![U16::new(1); narrow(REFCOUNTS)], Vec::new());
        for block in 0..blocks {
            let (offset, count) = (self.end + block * CLUSTER, total - block * REFCOUNTS);
            self.file.write_all_at(ones[..narrow(count.min(REFCOUNTS))].as_bytes(), offset)?;
            table.push(U64::new(offset));
        }
        self.file.write_all_at(table.as_bytes(), table_offset)?;
        self.file.set_len(total * CLUSTER)?;

        let count = |number: u64| u32::try_from(number).map_err(io::Error::other);
        let l1 = (CLUSTER, count(self.l1.len() as u64)?);
        let header =
            NewHeader::new(self.size, CLUSTER_BITS, l1, (table_offset, count(table_clusters)?));
        self.file.write_all_at(header.as_bytes(), 0)
    }
}

/// How many refcount blocks, and clusters of their table, count `others` clusters and themselves.
fn refcount_clusters(others: u64) -> (u64, u64) {
    let mut blocks = others.div_ceil(REFCOUNTS);
    while blocks * REFCOUNTS < others + blocks + blocks.div_ceil(ENTRIES) {
        blocks += 1;
    }
    (blocks, blocks.div_ceil(ENTRIES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_refcounts_have_room_for_their_own_clusters() {
        assert_eq!(refcount_clusters(2), (1, 1));
        assert_eq!(refcount_clusters(REFCOUNTS - 2), (1, 1));
        assert_eq!(refcount_clusters(REFCOUNTS - 1), (2, 1));
        assert_eq!(refcount_clusters(ENTRIES * REFCOUNTS - ENTRIES - 1), (ENTRIES, 1));
        assert_eq!(refcount_clusters(ENTRIES * REFCOUNTS - ENTRIES), (ENTRIES + 1, 2));
    }
}
