//! Why an operation was refused.

/// Why an operation was refused. Lengths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// AES takes no key of this length.
    #[error("an AES key is 16, 24 or 32 bytes long, not {0}")]
    KeyLength(usize),
    /// XTS takes no key of this length.
    #[error("an AES-XTS key is 32, 48 or 64 bytes long, not {0}")]
    XtsKeyLength(usize),
    /// An XTS key whose halves are equal, which FIPS 140 forbids.
    #[error("the two halves of an AES-XTS key must differ; make the key from random bytes")]
    WeakKey,
    /// XTS takes no sector of this size.
    #[error("an AES-XTS sector is 16 bytes to 16 MiB long, not {0} bytes")]
    SectorSize(usize),
    /// Data that ends within a block or a sector.
    #[error("the data is {len} bytes long, which is not a multiple of {unit}")]
    Ragged {
        /// The data's length.
        len: usize,
        /// The size of a block or sector.
        unit: usize,
    },
    /// A buffer that cannot hold what it is said to.
    #[error("the buffer is {len} bytes long, but {needed} are needed")]
    ShortBuffer {
        /// The buffer's length.
        len: usize,
        /// The least that would do.
        needed: usize,
    },
    /// A job or message of this length is too long.
    #[error("a job or message must be shorter than 4 GiB, and this one is {0} bytes")]
    TooLong(usize),
    /// A tag or digest of a length that its algorithm does not allow.
    #[error("the tag is {len} bytes long, but must be {allowed}")]
    #[non_exhaustive]
    TagLength {
        /// The tag's length.
        len: usize,
        /// The lengths that would do, in words.
        allowed: &'static str,
    },
    /// A ring cannot hold this many jobs.
    #[error("an in-order scheduler holds 1 to 256 jobs, not {0}")]
    Depth(usize),
    /// The tag does not match.
    #[error("the message is not authentic: it was changed, or sealed with another key")]
    Forged,
}

impl Error {
    /// Lanes count blocks in 32 bits.
    #[inline]
    pub(crate) fn check_limit(len: usize) -> Result<(), Self> {
        u32::try_from(len).map(drop).map_err(|_| Self::TooLong(len))
    }

    #[inline]
    pub(crate) fn check_whole(len: usize, unit: usize) -> Result<(), Self> {
        if len.is_multiple_of(unit) { Ok(()) } else { Err(Self::Ragged { len, unit }) }
    }

    #[inline]
    pub(crate) fn check_room(len: usize, needed: usize) -> Result<(), Self> {
        if len >= needed { Ok(()) } else { Err(Self::ShortBuffer { len, needed }) }
    }
}
