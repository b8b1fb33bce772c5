//! What a set of kernels provides, and the choice of one for a [`Cpu`].
//!
//! Only `select` hands out a table, and only for features that the processor has. So
//! a call through one is sound if the memory that it names is live, and its lengths are
//! as stated here.

use crate::aes::{Block, CbcRegisters, HashPowers, RoundKeys, Sectors};
use crate::in_out::Span;
use crate::sha::{InnerRegisters, OuterRegisters};
#[cfg(target_arch = "x86_64")]
pub(crate) use crate::x86::select;

/// One bit for each lane.
pub(crate) type LaneSet = u32;

/// The most lanes that any kernel has.
pub(crate) const MAX_LANES: usize = 16;

/// The members of `set`, lowest first.
#[inline(always)]
pub(crate) fn lanes_of(mut set: LaneSet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (set != 0).then(|| set.trailing_zeros() as usize % MAX_LANES);
        set &= set.wrapping_sub(1);
        lane
    })
}

/// Kernels that need only AES. Every span is of whole blocks.
pub(crate) struct AesKernels {
    /// Takes a key of 16, 24 or 32 bytes.
    pub(crate) expand: unsafe fn(&[u8], &mut RoundKeys),
    pub(crate) encrypt_blocks: unsafe fn(&RoundKeys, Span),
    pub(crate) decrypt_blocks: unsafe fn(&RoundKeys, Span),
    pub(crate) encrypt_cbc: unsafe fn(&RoundKeys, &Block, &Span),
    pub(crate) decrypt_cbc: unsafe fn(&RoundKeys, &Block, &Span),
    pub(crate) lanes: usize,
    /// Whether the lanes need their round keys side by side.
    pub(crate) copies_keys: bool,
    /// Advances the given busy lanes, as far as the end of the shortest. Returns those that ended.
    pub(crate) encrypt_lanes: unsafe fn(&mut CbcRegisters, LaneSet) -> LaneSet,
}

/// Takes the data key, the tweak key, and whole sectors of whole blocks.
pub(crate) type XtsKernel = unsafe fn(&RoundKeys, &RoundKeys, &Sectors, &Span);
/// Takes a nonce and associated data, and returns the whole tag.
pub(crate) type GcmKernel = unsafe fn(&RoundKeys, &HashPowers, &[u8; 12], &[u8], &Span) -> Block;

/// Kernels that also multiply in GF(2^128).
pub(crate) struct FieldKernels {
    pub(crate) encrypt_xts: XtsKernel,
    pub(crate) decrypt_xts: XtsKernel,
    /// Takes GCM's hash key.
    pub(crate) powers: unsafe fn(&Block, &mut HashPowers),
    pub(crate) seal_gcm: GcmKernel,
    pub(crate) open_gcm: GcmKernel,
}

/// A kernel for one hash function.
#[derive(Clone, Copy)]
pub(crate) struct HashKernel {
    pub(crate) lanes: usize,
    /// Advances the given busy lanes, or as many as it takes at once, as far as the end of
    /// the shortest. Returns those that ended.
    pub(crate) inner: unsafe fn(&mut InnerRegisters, LaneSet) -> LaneSet,
    /// Computes HMAC's outer hash in at least the first so many lanes.
    pub(crate) outer: unsafe fn(&mut OuterRegisters, usize),
}

/// The kernels for one hash function.
#[derive(Clone, Copy)]
pub(crate) struct HashKernels {
    pub(crate) wide: HashKernel,
    /// A kernel that is faster while no more than so many lanes are busy.
    pub(crate) narrow: Option<(HashKernel, usize)>,
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) mod select {
    use super::{AesKernels, FieldKernels, HashKernels};
    use crate::{Cpu, Hash};

    pub(crate) fn aes(_: Cpu) -> Option<&'static AesKernels> {
        None
    }

    pub(crate) fn field(_: Cpu) -> Option<&'static FieldKernels> {
        None
    }

    pub(crate) fn hash(_: Cpu, _: Hash) -> Option<HashKernels> {
        None
    }
}
