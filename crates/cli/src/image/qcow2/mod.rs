//! Reads and writes qcow2 images, by QEMU's `docs/interop/qcow2.rst`. It opens no file by itself,
//! and it never reads the missing end of a short file as zeros.

mod compression;
mod entry;
mod header;
mod writer;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use compression::Decompressor;
pub(super) use entry::Place;
pub(super) use header::Header;
pub(super) use writer::Writer;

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

/// Clusters that follow each other are located together up to this length, and so read together.
const LONGEST_RUN: u64 = 2 << 20;

/// The unit of `st_blocks`.
const STAT_BLOCK: u64 = 512;

/// One image, without its backing file.
pub(super) struct Qcow2 {
    header: Header,
    file: File,
    length: u64,
    data_file: Option<File>,
    is_sparse: bool,
    l1: Vec<U64>,
}

/// What one thread keeps between its reads of one image.
#[derive(Default)]
pub(super) struct Cache {
    /// The last L2 table, and the last compressed cluster that was read in part, each by its offset.
    l2: (Option<u64>, Vec<U64>),
    expanded: (Option<u64>, Vec<u8>),
    compressed: Vec<u8>,
    decompressor: Option<Decompressor>,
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
        let plain = data_file.as_ref().unwrap_or(&file).metadata()?;
        let is_sparse = plain.blocks() < plain.len() / STAT_BLOCK / 10 * 9;
        Ok(Self { header, file, length, data_file, is_sparse, l1 })
    }

    /// The file that a [`Place::Plain`] is in.
    pub(super) fn plain_file(&self) -> &File {
        self.data_file.as_ref().unwrap_or(&self.file)
    }

    /// Whether over a tenth of the [`plain_file`](Self::plain_file) is holes, as after preallocation.
    pub(super) fn is_sparse(&self) -> bool {
        self.is_sparse
    }

    /// Where the disk's byte at `offset` is, and how many bytes from there on follow it.
    pub(super) fn locate(&self, offset: u64, cache: &mut Cache) -> Result<(Place, u64), Error> {
        let (span, cluster) = (self.header.l2_span(), self.header.cluster_size());
        let table =
            self.l1.get(narrow(offset / span)).ok_or(Error::BadEntry)?.get() & entry::OFFSET;
        let rest = span - offset % span;
        if table == 0 {
            return Ok((Place::Backing, rest));
        }
        let (held, l2) = &mut cache.l2;
        if *held != Some(table) {
            *held = None;
            l2.resize(narrow(cluster / 8), U64::ZERO);
            read_at(&self.file, l2.as_mut_bytes(), table)?;
            *held = Some(table);
        }
        let decode = |offset: u64| {
            let index = narrow(offset % span / cluster * self.header.l2_entry_words());
            let word = |index: usize| l2.get(index).map_or(0, |word| word.get());
            entry::decode(&self.header, (word(index), word(index + 1)), offset % cluster)
        };
        let (place, mut len) = decode(offset)?;
        while len < rest.min(LONGEST_RUN)
            && let Some(expected) = place.continued(len)
            && let Ok((next, more)) = decode(offset + len)
            && next == expected
        {
            len += more;
        }
        Ok((place, len))
    }

    /// Reads the disk's bytes from `from` on, which were [located](Self::locate) at `place`.
    pub(super) fn read(
        &self,
        place: Place,
        from: u64,
        buffer: &mut [u8],
        cache: &mut Cache,
    ) -> Result<(), Error> {
        let Cache { expanded: (held, expanded), compressed, decompressor, .. } = cache;
        let mut expand = |offset: u64, len: u64, cluster: &mut [u8]| {
            // The file may end within the last sector.
            let rest = self.length.checked_sub(offset).ok_or(Error::CutShort)?;
            let len = narrow(len.min(rest));
            compressed.resize(compressed.len().max(len), 0);
            read_at(&self.file, &mut compressed[..len], offset)?;
            let decompressor =
                decompressor.get_or_insert_with(|| Decompressor::new(self.header.compression));
            decompressor.expand(&compressed[..len], cluster).ok_or(Error::BadCluster)
        };
        let cluster = self.header.cluster_size();
        match place {
            Place::Zeros | Place::Backing => buffer.fill(0),
            Place::Plain(offset) => read_at(self.plain_file(), buffer, offset)?,
            Place::Compressed { offset, len } if buffer.len() as u64 == cluster => {
                expand(offset, len, buffer)?;
            }
            Place::Compressed { offset, len } => {
                if *held != Some(offset) {
                    *held = None;
                    expanded.resize(narrow(cluster), 0);
                    expand(offset, len, expanded)?;
                    *held = Some(offset);
                }
                buffer.copy_from_slice(&expanded[narrow(from % cluster)..][..buffer.len()]);
            }
        }
        Ok(())
    }
}
