//! A reader of qcow2 images, by QEMU's `docs/interop/qcow2.rst`. It opens no file by itself, and it
//! never reads the missing end of a short file as zeros.

mod compression;
mod entry;
mod header;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

pub(super) use entry::Place;
pub(super) use header::Header;

/// Each message follows the image's path, and ends with the remedy.
#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("is no qcow2 image; check --format, and unpack it if it is packed")]
    NotQcow2,
    #[error("is encrypted; decrypt it first, with `qemu-img convert`")]
    Encrypted,
    #[error("{0}; repair it with `qemu-img check -r all`")]
    NeedsRepair(&'static str),
    #[error("{0}, which cannot be read; convert it first, with `qemu-img convert -O qcow2`")]
    Unsupported(String),
    #[error("does not name its data file; use `qemu-img amend`")]
    UnnamedDataFile,
    #[error("has a header that contradicts itself; {REFETCH}")]
    Contradictory,
    #[error("has a damaged entry in its tables; {REFETCH}")]
    BadEntry,
    #[error("has a compressed cluster that is cut short or damaged; {REFETCH}")]
    BadCluster,
    #[error("is cut short or damaged: it refers to more than it holds; {REFETCH}")]
    CutShort,
    #[error("cannot be read: {0}; check its storage")]
    Io(#[from] io::Error),
}

const REFETCH: &str = "get the whole image again, or see `qemu-img check`";

pub(super) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
    file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => Error::CutShort,
        _ => error.into(),
    })
}

/// Converts a length or index, which is never more than that of a table or of two clusters.
fn narrow(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}

/// One image, without its backing file.
pub(super) struct Qcow2 {
    header: Header,
    file: File,
    length: u64,
    data_file: Option<File>,
    l1: Vec<U64>,
    /// The last L2 table and the last compressed cluster that were read, each by its offset.
    l2: (Option<u64>, Vec<U64>),
    expanded: (Option<u64>, Vec<u8>),
}

impl Qcow2 {
    pub(super) fn new(
        header: Header,
        mut file: File,
        data_file: Option<File>,
    ) -> Result<Self, Error> {
        let (length, cluster) = (file.seek(SeekFrom::End(0))?, header.cluster_size());
        let mut l1 = vec![U64::ZERO; header.l1_entries as usize];
        read_at(&file, l1.as_mut_bytes(), header.l1_offset)?;
        for table in l1.iter().map(|it| it.get() & entry::OFFSET).filter(|&table| table != 0) {
            if table + cluster > length {
                return Err(Error::CutShort);
            } else if !table.is_multiple_of(cluster) {
                return Err(Error::BadEntry);
            }
        }
        let l2 = (None, vec![U64::ZERO; narrow(cluster / 8)]);
        let expanded = (None, vec![0; narrow(cluster)]);
        Ok(Self { header, file, length, data_file, l1, l2, expanded })
    }

    /// Where the disk's byte at `offset` is, and how many bytes from there on follow it.
    pub(super) fn locate(&mut self, offset: u64) -> Result<(Place, u64), Error> {
        let (span, cluster) = (self.header.l2_span(), self.header.cluster_size());
        let table =
            self.l1.get(narrow(offset / span)).ok_or(Error::BadEntry)?.get() & entry::OFFSET;
        if table == 0 {
            return Ok((Place::Backing, span - offset % span));
        }
        if self.l2.0 != Some(table) {
            self.l2.0 = None;
            read_at(&self.file, self.l2.1.as_mut_bytes(), table)?;
            self.l2.0 = Some(table);
        }
        let index = narrow(offset % span / cluster * self.header.l2_entry_words());
        let word = |index: usize| self.l2.1.get(index).map_or(0, |word| word.get());
        entry::decode(&self.header, (word(index), word(index + 1)), offset % cluster)
    }

    /// Reads from a [`Place::Plain`].
    pub(super) fn read_plain(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        read_at(self.data_file.as_ref().unwrap_or(&self.file), buffer, offset)
    }

    /// The bytes of a [`Place::Compressed`], from the disk's byte `from` on.
    pub(super) fn expand(&mut self, offset: u64, len: u64, from: u64) -> Result<&[u8], Error> {
        if self.expanded.0 != Some(offset) {
            self.expanded.0 = None;
            // The file may end within the last sector.
            let held = self.length.checked_sub(offset).ok_or(Error::CutShort)?;
            let mut compressed = vec![0; narrow(len.min(held))];
            read_at(&self.file, &mut compressed, offset)?;
            let expanded = self.header.compression.expand(&compressed, &mut self.expanded.1);
            self.expanded.0 = Some(expanded.map(|()| offset).ok_or(Error::BadCluster)?);
        }
        Ok(&self.expanded.1[narrow(from % self.header.cluster_size())..])
    }
}
