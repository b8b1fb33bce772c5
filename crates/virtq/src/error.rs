//! What a driver, or its VMM, can get wrong.

use guest_mem::{GuestAddr, Unmapped};

use crate::{MAX_DESCRIPTORS, MAX_SIZE};

/// Why a queue cannot start or go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum RingError {
    #[error("a queue size of {0} is not 1 to {MAX_SIZE} or, on a split ring, no power of two")]
    Size(u16),
    #[error("the ring's area at guest address {0} is misaligned or not within one memory region")]
    Area(GuestAddr),
    #[error("the starting position {0:#x} is outside the ring")]
    Position(u16),
    #[error("the driver offered more than the ring holds")]
    Overrun,
    #[error("descriptor {0} is outside its table")]
    Index(u16),
    #[error(
        "a descriptor chain loops, or is longer than its table or {MAX_DESCRIPTORS} descriptors"
    )]
    ChainTooLong,
    #[error("a descriptor chain holds 4 GiB or more")]
    ChainTooLarge,
    #[error("a readable descriptor follows a writable one")]
    ReadableAfterWritable,
    #[error("a transmit buffer is writable, or a receive buffer is not")]
    Direction,
    #[error("an indirect descriptor is not negotiated, is nested, or has a successor")]
    MisplacedIndirect,
    #[error("an indirect table of {0} bytes is empty or ends within a descriptor")]
    IndirectLength(u32),
    #[error(transparent)]
    Unmapped(#[from] Unmapped),
    #[error("the VMM cut guest memory short")]
    MemoryLost,
    #[error("the in-flight log is damaged, or too small for the ring")]
    Inflight,
}
