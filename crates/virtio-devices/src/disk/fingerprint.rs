//! What a guest carries with it to tell the disk that it left from any other.

use std::ops::Range;

use bdev::{Bdev, IoError, Op, Request};
use executor::Local;
use guest_mem::Scatter;

use super::batch;

/// The size and the alignment of a sample.
pub(super) const SAMPLE_BYTES: u64 = 4096;

/// The most blocks that are sampled because the guest has written them.
pub(super) const MAX_SAMPLES: usize = queue_runtime::RECENT_CHANGES;

/// The bits of a sample that hold its checksum. The rest hold the number of its block.
const CHECKSUM_BITS: u32 = 24;

/// A partition table and the superblocks of the common filesystems lie here, on a whole disk and
/// in a first partition at the usual offset.
const HEAD: [Range<u64>; 2] = [0..68 << 10, 1024 << 10..1092 << 10];

/// The state of a disk at the moment when its guest's rings stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    pub(super) size: u64,
    /// See [`Bdev::content_id`].
    pub(super) content_id: Option<u64>,
    /// Where there is no content id, this tells one departure from all others.
    pub(super) nonce: u64,
    /// Whether the storage could be read. If not, `contents` is empty.
    pub(super) was_read: bool,
    pub(super) contents: Contents,
    /// Some of the guest's writes were known only to the host that it left.
    pub(super) is_unflushed: bool,
    /// The guest has yet to be told that writes are lost.
    pub(super) has_lost_writes: bool,
    /// The guest was being refused already, since its disk had been replaced.
    pub(super) was_replaced: bool,
}

impl Fingerprint {
    /// A number that tells this fingerprint from those of the disk's other states.
    pub(crate) fn id(&self) -> u64 {
        self.content_id.unwrap_or(self.nonce)
    }
}

/// Checksums of a few parts of a disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Contents {
    pub(super) head: u32,
    pub(super) samples: Vec<u64>,
}

impl Contents {
    /// Reads the head and these `blocks`, as far as they lie within the first `size` bytes.
    pub(super) async fn read(
        local: &Local,
        bdev: &dyn Bdev,
        size: u64,
        blocks: &[u64],
        hurry: impl Future,
    ) -> Result<Self, IoError> {
        let sampled = blocks.iter().map(|block| block * SAMPLE_BYTES..(block + 1) * SAMPLE_BYTES);
        let ranges = HEAD.into_iter().chain(sampled);
        let reads = ranges.map(|range| read_of(range.start.min(size)..range.end.min(size)));
        let reads = batch::run(local, bdev, reads.collect::<Result<_, _>>()?, hurry).await?;
        let (head, sampled) = reads.split_at(HEAD.len());
        let sample = |(block, read)| {
            let low_bits = checksum(0, read)? % (1 << CHECKSUM_BITS);
            Ok(block << CHECKSUM_BITS | u64::from(low_bits))
        };
        Ok(Self {
            head: head.iter().try_fold(0, checksum)?,
            samples: blocks
                .iter()
                .copied()
                .zip(sampled)
                .map(sample)
                .collect::<Result<_, IoError>>()?,
        })
    }

    /// The numbers of the blocks that were sampled.
    pub(super) fn blocks(&self) -> Vec<u64> {
        self.samples.iter().map(|sample| sample >> CHECKSUM_BITS).collect()
    }
}

/// The number of the block around `offset`, if a sample can name it.
pub(super) fn block_at(offset: u64) -> Option<u64> {
    Some(offset / SAMPLE_BYTES).filter(|block| block.leading_zeros() >= CHECKSUM_BITS)
}

fn read_of(range: Range<u64>) -> Result<Request, IoError> {
    let mut read = Request::new();
    if let Ok(len @ 1..) = usize::try_from(range.end - range.start) {
        *read.data_mut() = Scatter::allocate(len)?;
    }
    read.prepare(Op::Read, range.start);
    Ok(read)
}

fn checksum(seed: u32, read: &Request) -> Result<u32, IoError> {
    let (mut hasher, mut bytes) =
        (crc32fast::Hasher::new_with_initial(seed), vec![0; read.data().len()]);
    read.data().read_into(0, &mut bytes)?;
    hasher.update(&bytes);
    Ok(hasher.finalize())
}
