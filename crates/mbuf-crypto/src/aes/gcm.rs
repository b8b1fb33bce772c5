//! AES-GCM (NIST SP 800-38D), with 96-bit nonces.

use ghash::GHash;
use ghash::universal_hash::UniversalHash;

use super::portable::{STAGE, staged, xor_each};
use super::{AesKey, BLOCK, Block, xor};
use crate::in_out::Span;
use crate::kernels::{FieldKernels, select};
use crate::secret::{opaque_debug, starts_with, wipe};
use crate::{Cpu, Error, InOut};

/// Powers of the hash key from the highest down to the first, then zeros that a vector may
/// overhang.
#[repr(C, align(64))]
pub(crate) struct HashPowers {
    pub(crate) whole: [Block; Self::HIGHEST + 4],
    /// The XOR of each power's halves, for Karatsuba's multiplication.
    pub(crate) folded: [Block; Self::HIGHEST + 4],
}

impl HashPowers {
    /// The highest power: enough for a short header, the widest kernel's 32 blocks, and the block
    /// of lengths.
    pub(crate) const HIGHEST: usize = 36;
}

impl Drop for HashPowers {
    fn drop(&mut self) {
        wipe(&mut self.whole, [0; BLOCK]);
        wipe(&mut self.folded, [0; BLOCK]);
    }
}

/// An expanded AES-GCM key. A nonce must never be used twice with one key.
///
/// ```
/// use mbuf_crypto::{Error, GcmKey};
///
/// let key = GcmKey::new(&[7; 16])?;
/// let (nonce, mut packet, mut tag) = ([1; 12], *b"payload", [0; 16]);
/// key.seal(&nonce, b"header", &mut packet[..], &mut tag)?;
///
/// let mut copy = packet;
/// assert_eq!(key.open(&nonce, b"HEADER", &mut copy[..], &tag), Err(Error::Forged));
/// key.open(&nonce, b"header", &mut packet[..], &tag)?;
/// assert_eq!(&packet, b"payload");
/// # Ok::<(), Error>(())
/// ```
pub struct GcmKey {
    cipher: AesKey,
    hasher: Hasher,
}

enum Hasher {
    Native(Box<HashPowers>, &'static FieldKernels),
    Portable(Box<GHash>),
}

opaque_debug!(GcmKey);

impl GcmKey {
    /// Expands `key`.
    ///
    /// # Errors
    /// Fails unless `key` is 16, 24 or 32 bytes long.
    pub fn new(key: &[u8]) -> Result<Self, Error> {
        Self::with_cpu(key, Cpu::detect())
    }

    /// Like [`new`](Self::new), with only the kernels that `cpu` allows.
    pub fn with_cpu(key: &[u8], cpu: Cpu) -> Result<Self, Error> {
        let cipher = AesKey::with_cpu(key, cpu)?;
        let mut hash_key = [[0; BLOCK]];
        cipher.encrypt_blocks(&mut hash_key);
        let hasher = match select::field(cpu) {
            Some(kernels) => {
                let mut powers = Box::new(HashPowers { whole: [[0; _]; _], folded: [[0; _]; _] });
                // SAFETY: it takes only references.
                unsafe { (kernels.powers)(&hash_key[0], &mut powers) };
                Hasher::Native(powers, kernels)
            }
            None => Hasher::Portable(Box::new(GHash::new((&hash_key[0]).into()))),
        };
        wipe(&mut hash_key, [0; BLOCK]);
        Ok(Self { cipher, hasher })
    }

    /// Encrypts `data`, and fills `tag` with what authenticates it and `associated`.
    ///
    /// # Errors
    /// Fails unless `tag` is 8 or 12 to 16 bytes long, and the others are under 4 GiB.
    #[inline]
    pub fn seal<'a>(
        &self,
        nonce: &[u8; 12],
        associated: &[u8],
        data: impl Into<InOut<'a>>,
        tag: &mut [u8],
    ) -> Result<(), Error> {
        let data = data.into();
        check_lengths(associated, &data, tag)?;
        let whole = self.apply::<true>(nonce, associated, &data);
        match <&mut Block>::try_from(&mut *tag) {
            Ok(tag) => *tag = whole,
            Err(_) => tag.copy_from_slice(&whole[..tag.len()]),
        }
        Ok(())
    }

    /// Decrypts `data`, if `tag` authenticates it and `associated`. The protocol must fix the
    /// tag's length: a sender who may choose it will choose the one easiest to forge.
    ///
    /// # Errors
    /// [`Error::Forged`] if the tag is wrong, and then the output is all zeros. Otherwise as for
    /// `seal`.
    #[inline]
    pub fn open<'a>(
        &self,
        nonce: &[u8; 12],
        associated: &[u8],
        data: impl Into<InOut<'a>>,
        tag: &[u8],
    ) -> Result<(), Error> {
        let data = data.into();
        check_lengths(associated, &data, tag)?;
        if starts_with(&self.apply::<false>(nonce, associated, &data), tag) {
            return Ok(());
        }
        // SAFETY: borrowed for the call.
        unsafe { data.span.output.write_bytes(0, data.span.len) };
        Err(Error::Forged)
    }

    /// Returns the whole tag.
    #[inline]
    fn apply<const SEAL: bool>(&self, nonce: &[u8; 12], aad: &[u8], data: &InOut<'_>) -> Block {
        match (&self.hasher, self.cipher.round_keys()) {
            (Hasher::Native(powers, kernels), Some(keys)) => {
                let kernel = if SEAL { kernels.seal_gcm } else { kernels.open_gcm };
                // SAFETY: borrowed for the call.
                unsafe { kernel(keys, powers, nonce, aad, &data.span) }
            }
            // SAFETY: the same.
            (Hasher::Portable(hash), _) => unsafe {
                self.apply_by_blocks(SEAL, GHash::clone(hash), nonce, aad, data.span)
            },
            (Hasher::Native(..), None) => unreachable!("a CPU with a GCM kernel has an AES kernel"),
        }
    }

    /// # Safety
    /// `span` is live.
    unsafe fn apply_by_blocks(
        &self,
        seal: bool,
        mut hash: GHash,
        nonce: &[u8; 12],
        associated: &[u8],
        span: Span,
    ) -> Block {
        let mut counter = 0u32;
        let mut fill = |stream: &mut [Block]| {
            for block in &mut *stream {
                counter += 1;
                block[..12].copy_from_slice(nonce);
                block[12..].copy_from_slice(&counter.to_be_bytes());
            }
            self.cipher.encrypt_blocks(stream);
        };
        let (mut mask, mut stream) = ([[0; BLOCK]], [[0; BLOCK]; STAGE]);
        fill(&mut mask);
        hash.update_padded(associated);
        let mut left = span.len;
        let transform = |blocks: &mut [Block]| {
            let len = left.min(blocks.len() * BLOCK);
            left -= len;
            fill(&mut stream[..blocks.len()]);
            if !seal {
                hash.update_padded(&blocks.as_flattened()[..len]);
            }
            xor_each(blocks, &stream);
            if seal {
                hash.update_padded(&blocks.as_flattened()[..len]);
            }
        };
        // SAFETY: the caller's promise.
        unsafe { staged(span, transform) };
        let bits = [associated.len(), span.len].map(|len| (len as u64 * 8).to_be_bytes());
        hash.update_padded(bits.as_flattened());
        xor(hash.finalize().into(), mask[0])
    }
}

#[inline]
fn check_lengths(associated: &[u8], data: &InOut<'_>, tag: &[u8]) -> Result<(), Error> {
    Error::check_limit(associated.len().max(data.span.len))?;
    match tag.len() {
        8 | 12..=16 => Ok(()),
        len => Err(Error::TagLength { len, allowed: "8, or 12 to 16" }),
    }
}
