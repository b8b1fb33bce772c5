//! The lease block, of which only the first sector counts, so that it is written whole or not at all.

use std::ops::Range;
use std::sync::Arc;

use bdev::{Bdev, Blocking, IoError, Op};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::Error;

/// The size of a lease block, and the alignment of its offset.
pub const BLOCK_BYTES: usize = 4096;

const MAGIC: [u8; 8] = *b"VHTLEASE";
const VERSION: u32 = 1;

/// The values of [`Block::mode`].
pub(crate) const RELEASED: u32 = 0;
pub(crate) const HELD_WITH_HEARTBEAT: u32 = 1;
pub(crate) const HELD_UNDER_LOCK: u32 = 2;

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, PartialEq)]
#[repr(C)]
pub(crate) struct Block {
    magic: [u8; 8],
    version: U32,
    /// The checksum of all 512 bytes, with this field as zeros.
    crc: U32,
    /// The identity of the pool or member.
    pub(crate) subject: [u8; 16],
    pub(crate) holder: U64,
    /// The generation rises with each change of holder.
    pub(crate) generation: U64,
    /// The counter rises as the storage is written.
    pub(crate) counter: U64,
    pub(crate) heartbeat: U64,
    pub(crate) mode: U32,
    /// How long the block must stay the same before its holder counts as gone.
    pub(crate) takeover_ms: U32,
    /// The holder's host name, padded with zeros.
    host: [u8; 64],
    unused: [u8; 376],
}

const _: () = assert!(size_of::<Block>() == 512);

impl Block {
    pub(crate) fn new(subject: [u8; 16], holder: u64, host: &[u8]) -> Self {
        let (version, holder) = (VERSION.into(), holder.into());
        let mut block = Self { magic: MAGIC, version, subject, holder, ..Self::new_zeroed() };
        block.host.iter_mut().zip(host).for_each(|(to, from)| *to = *from);
        block
    }

    pub(crate) fn host(&self) -> String {
        String::from_utf8_lossy(&self.host).trim_end_matches('\0').to_owned()
    }

    pub(crate) fn sealed(self) -> Self {
        let blank = Self { crc: 0.into(), ..self };
        Self { crc: crc32fast::hash(blank.as_bytes()).into(), ..self }
    }

    fn decode(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let found = Self::read_from_prefix(bytes).ok().map(|(block, _)| block);
        match found.filter(|block| block.magic == MAGIC && block.sealed() == *block) {
            Some(block) if block.version != VERSION => Err(Error::Newer(block.version.get())),
            found => Ok(found),
        }
    }
}

/// Whether a sector is the start of a lease block, which is no data of anyone's.
pub fn is_block(sector: &[u8]) -> bool {
    matches!(Block::decode(sector), Ok(Some(_)))
}

/// Blocking I/O on a lease block, past this host's cache where other hosts may write it too.
pub(crate) struct BlockIo {
    base: Arc<dyn Bdev>,
    io: Blocking,
    offset: u64,
}

impl BlockIo {
    pub(crate) fn new(
        base: &Arc<dyn Bdev>,
        offset: u64,
        is_hurried: impl Fn() -> bool + 'static,
    ) -> Result<Self, IoError> {
        let io = Blocking::new(base.clone())?.hurry_when(is_hurried);
        Ok(Self { base: base.clone(), io, offset })
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + BLOCK_BYTES as u64
    }

    /// `None` if there is no sound block.
    pub(crate) fn read(&mut self) -> Result<Option<Block>, Error> {
        self.drop_cache()?;
        Block::decode(&self.io.read(self.offset, BLOCK_BYTES)?)
    }

    pub(crate) fn write(&mut self, block: Block) -> Result<(), IoError> {
        let mut bytes = [0; BLOCK_BYTES];
        bytes[..size_of::<Block>()].copy_from_slice(block.sealed().as_bytes());
        self.io.write(self.offset, &bytes)?;
        self.drop_cache()
    }

    pub(crate) fn flush(&mut self) -> Result<(), IoError> {
        self.io.run(Op::Flush, 0)
    }

    fn drop_cache(&self) -> Result<(), IoError> {
        Ok(if self.base.is_exclusive() { Ok(()) } else { self.base.drop_cache(self.range()) }?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_never_changes() {
        let mut bytes = [
            &b"VHTLEASE\x01\0\0\0\0\0\0\0"[..],
            &[7; 16],
            &[2_u64, 3, 4, 5].map(u64::to_le_bytes).concat(),
            b"\x01\0\0\0\x40\x1f\0\0host-a",
            &[0; 434],
        ]
        .concat();
        let crc = crc32fast::hash(&bytes);
        bytes[12..16].copy_from_slice(&crc.to_le_bytes());
        let block = Block {
            generation: 3.into(),
            counter: 4.into(),
            heartbeat: 5.into(),
            mode: HELD_WITH_HEARTBEAT.into(),
            takeover_ms: 8000.into(),
            ..Block::new([7; 16], 2, b"host-a")
        };
        assert_eq!(block.sealed().as_bytes(), bytes);
        assert_eq!(Block::decode(&bytes).unwrap().unwrap().host(), "host-a");
        bytes[40] ^= 1;
        assert_eq!(Block::decode(&bytes).unwrap(), None);
    }
}
