//! A device's shape, and the requests that it allows.

use crate::{IoError, Op, OpenError, Request};

/// What memory and filesystems free at a time.
const PAGE: u32 = 4096;

/// The unit of a device's offsets and lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum BlockSize {
    /// 512 bytes.
    #[default]
    B512,
    /// 4096 bytes.
    B4096,
}

impl BlockSize {
    /// The size in bytes.
    #[inline]
    pub fn bytes(self) -> u32 {
        match self {
            Self::B512 => 512,
            Self::B4096 => 4096,
        }
    }

    pub(crate) fn check(self, what: &'static str, bytes: u64) -> Result<(), OpenError> {
        if bytes.is_multiple_of(self.bytes().into()) {
            Ok(())
        } else {
            Err(OpenError::Unaligned { what, bytes, block: self.bytes() })
        }
    }
}

impl TryFrom<u32> for BlockSize {
    type Error = OpenError;

    fn try_from(bytes: u32) -> Result<Self, OpenError> {
        let known = [Self::B512, Self::B4096].into_iter().find(|size| size.bytes() == bytes);
        known.ok_or(OpenError::BlockSize(bytes))
    }
}

/// What a device is, to its users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Info {
    size: u64,
    block_size: BlockSize,
    granule: u32,
    read_only: bool,
}

impl Info {
    /// A writable device of `size` bytes, which must be one or more whole blocks.
    pub fn new(size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        block_size.check("size", size)?;
        if size == 0 {
            return Err(OpenError::Empty);
        }
        Ok(Self { size, block_size, granule: PAGE, read_only: false })
    }

    /// This device, but freeing space in units of `granule` bytes: a power of two, 4096 or more.
    #[must_use]
    pub fn with_granule(self, granule: u32) -> Self {
        Self { granule: 1 << granule.max(PAGE).ilog2(), ..self }
    }

    pub(crate) fn with_size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    /// This device, but read-only or writable as given.
    #[must_use]
    pub fn with_read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// The capacity in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The unit of offsets and lengths.
    pub fn block_size(&self) -> BlockSize {
        self.block_size
    }

    /// The unit in which a discard frees space, in bytes.
    pub fn granule(&self) -> u32 {
        self.granule
    }

    /// Whether writes, discards and zeroing are refused.
    pub fn read_only(&self) -> bool {
        self.read_only
    }

    #[inline]
    pub(crate) fn allows(&self, request: &Request) -> Result<(), IoError> {
        let (op, offset, len) = (request.op(), request.offset(), request.size());
        if op == Op::Flush {
            Ok(())
        } else if self.read_only && op != Op::Read {
            Err(IoError::ReadOnly)
        } else if offset > self.size || len > self.size - offset {
            Err(IoError::OutOfRange)
        } else if (offset | len) & u64::from(self.block_size.bytes() - 1) != 0 {
            Err(IoError::Unaligned)
        } else {
            Ok(())
        }
    }
}
