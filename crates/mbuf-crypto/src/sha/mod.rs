//! SHA-1 and SHA-256 (FIPS 180-4), and their HMACs (RFC 2104).

mod digest;
mod lanes;
mod tail;

use zeroize::{Zeroize, Zeroizing};

pub use self::digest::Digest;
pub(crate) use self::digest::{HashWork, Tag};
pub(crate) use self::lanes::{HashLanes, InnerRegisters, OuterRegisters, States};
use crate::secret::opaque_debug;
use crate::{Cpu, Error};

pub(crate) const BLOCK: usize = 64;

/// A hash's chaining value. SHA-1 uses the first five words.
pub(crate) type State = [u32; 8];

/// A hash function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hash {
    /// SHA-1. It is sound in an HMAC, but collisions of the plain hash can be made.
    Sha1,
    /// SHA-256.
    Sha256,
}

impl Hash {
    /// The length of a whole digest, in bytes.
    #[inline]
    pub const fn digest_len(self) -> usize {
        match self {
            Self::Sha1 => 20,
            Self::Sha256 => 32,
        }
    }

    /// The initial state (FIPS 180-4, 5.3).
    #[inline]
    fn initial(self) -> &'static State {
        match self {
            Self::Sha1 => &[0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0, 0, 0, 0],
            Self::Sha256 => &[
                0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab,
                0x5be0cd19,
            ],
        }
    }

    /// One buffer at a time, RustCrypto is as fast as the processor allows.
    #[inline]
    fn compress(self, state: &mut State, blocks: &[u8]) {
        let (blocks, _) = blocks.as_chunks();
        match self {
            Self::Sha1 => {
                sha1::block_api::compress(state.first_chunk_mut().expect("5 of 8"), blocks);
            }
            Self::Sha256 => sha2::block_api::compress256(state, blocks),
        }
    }

    /// RFC 2104 asks for at least 80 bits.
    #[inline]
    pub(crate) fn check_tag(self, len: usize) -> Result<(), Error> {
        let allowed = match self {
            _ if (10..=self.digest_len()).contains(&len) => return Ok(()),
            Self::Sha1 => "10 to 20",
            Self::Sha256 => "10 to 32",
        };
        Err(Error::TagLength { len, allowed })
    }
}

/// The digest that `state` stands for, followed by rubbish if it is SHA-1's.
#[inline]
pub(crate) fn to_bytes(state: &State) -> [u8; 32] {
    let mut bytes = [0; 32];
    // Words go in pairs, or the compiler loads across the state's halves, which waits for their
    // stores.
    for (bytes, &[high, low]) in bytes.as_chunks_mut().0.iter_mut().zip(state.as_chunks().0) {
        *bytes = (u64::from(high) << 32 | u64::from(low)).to_be_bytes();
    }
    bytes
}

/// An HMAC key, as the hash's states after the inner and the outer pad.
pub struct HmacKey {
    hash: Hash,
    cpu: Cpu,
    /// The pads are boxed, so that moving a key leaves no copy of it behind.
    pads: Box<Pads>,
}

#[repr(align(64))]
pub(crate) struct Pads {
    inner: State,
    outer: State,
}

impl Drop for Pads {
    fn drop(&mut self) {
        self.inner.zeroize();
        self.outer.zeroize();
    }
}

opaque_debug!(HmacKey);

impl HmacKey {
    /// Prepares `key`, which may have any length.
    pub fn new(hash: Hash, key: &[u8]) -> Self {
        Self::with_cpu(hash, key, Cpu::detect())
    }

    /// Like [`new`](Self::new), with only the kernels that `cpu` allows.
    pub fn with_cpu(hash: Hash, key: &[u8], cpu: Cpu) -> Self {
        let mut block = Zeroizing::new([0; BLOCK]);
        if key.len() <= BLOCK {
            block[..key.len()].copy_from_slice(key);
        } else {
            let (mut tail, len) = (tail::Tail::EMPTY, hash.digest_len());
            let state = Zeroizing::new(HashWork::plain(hash, cpu, key).run_with(&mut tail));
            block[..len].copy_from_slice(&Zeroizing::new(to_bytes(&state))[..len]);
            tail.wipe();
        }
        let mut pads = Box::new(Pads { inner: *hash.initial(), outer: *hash.initial() });
        for (state, pad) in [(&mut pads.inner, 0x36), (&mut pads.outer, 0x5c)] {
            hash.compress(state, &*Zeroizing::new(block.map(|byte| byte ^ pad)));
        }
        Self { hash, cpu, pads }
    }

    /// The hash function that this key is for.
    #[inline]
    pub fn hash(&self) -> Hash {
        self.hash
    }
}
