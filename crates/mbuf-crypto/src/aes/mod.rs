//! AES keys, and the modes built on them.

mod cbc;
mod cbc_lanes;
mod gcm;
mod portable;
mod xts;

pub use self::cbc::CbcEncrypt;
pub(crate) use self::cbc::CbcWork;
pub(crate) use self::cbc_lanes::{CbcLanes, CbcRegisters};
pub use self::gcm::GcmKey;
pub(crate) use self::gcm::HashPowers;
use self::portable::Portable;
pub use self::xts::{Sectors, XtsKey};
use crate::in_out::Span;
use crate::kernels::{AesKernels, select};
use crate::secret::{opaque_debug, wipe};
use crate::{Cpu, Error, InOut};

pub(crate) const BLOCK: usize = 16;
pub(crate) type Block = [u8; BLOCK];

/// AES-256 has 14 rounds, and one key more than that.
pub(crate) const MAX_ROUND_KEYS: usize = 15;
/// Where a schedule has its last key, however many rounds there are.
pub(crate) const LAST_ROUND_KEY: usize = MAX_ROUND_KEYS - 1;

/// An expanded key (FIPS 197, 5.2), and that of the equivalent inverse cipher (5.3.5).
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct RoundKeys {
    /// The number of rounds: 10, 12 or 14.
    pub(crate) rounds: usize,
    pub(crate) encrypt: Schedule,
    pub(crate) decrypt: Schedule,
}

/// Round keys in the order of their use, aligned so that SSE can use them from memory.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Schedule(pub(crate) [Block; MAX_ROUND_KEYS]);

impl Drop for Schedule {
    fn drop(&mut self) {
        wipe(&mut self.0, [0; BLOCK]);
    }
}

/// An expanded AES-128, AES-192 or AES-256 key.
pub struct AesKey(Cipher);

/// The round keys are boxed, so that moving a key leaves no copy of it behind.
enum Cipher {
    Native(Box<RoundKeys>, &'static AesKernels),
    Portable(Box<Portable>),
}

opaque_debug!(AesKey);

impl AesKey {
    /// Expands `key`.
    ///
    /// # Errors
    /// Fails unless `key` is 16, 24 or 32 bytes long.
    pub fn new(key: &[u8]) -> Result<Self, Error> {
        Self::with_cpu(key, Cpu::detect())
    }

    /// Like [`new`](Self::new), with only the kernels that `cpu` allows.
    pub fn with_cpu(key: &[u8], cpu: Cpu) -> Result<Self, Error> {
        let cipher = match select::aes(cpu) {
            Some(kernels) if matches!(key.len(), 16 | 24 | 32) => {
                let mut keys = Box::default();
                // SAFETY: the length was just checked.
                unsafe { (kernels.expand)(key, &mut keys) };
                Cipher::Native(keys, kernels)
            }
            _ => Cipher::Portable(Portable::new(key)?),
        };
        Ok(Self(cipher))
    }

    /// Encrypts each block by itself. This is for deriving IVs, as ESSIV does, not for data.
    pub fn encrypt_blocks(&self, blocks: &mut [[u8; 16]]) {
        match &self.0 {
            // SAFETY: whole blocks, borrowed for the call.
            Cipher::Native(keys, kernels) => unsafe {
                (kernels.encrypt_blocks)(keys, InOut::from(blocks.as_flattened_mut()).span);
            },
            Cipher::Portable(cipher) => cipher.encrypt_blocks(blocks),
        }
    }

    fn decrypt_blocks(&self, blocks: &mut [Block]) {
        match &self.0 {
            // SAFETY: whole blocks, borrowed for the call.
            Cipher::Native(keys, kernels) => unsafe {
                (kernels.decrypt_blocks)(keys, InOut::from(blocks.as_flattened_mut()).span);
            },
            Cipher::Portable(cipher) => cipher.decrypt_blocks(blocks),
        }
    }

    /// Reverses [`CbcEncrypt`], many blocks at a time.
    ///
    /// # Errors
    /// Fails unless `data` is a whole number of 16-byte blocks.
    #[inline]
    pub fn decrypt_cbc<'a>(&self, iv: [u8; 16], data: impl Into<InOut<'a>>) -> Result<(), Error> {
        let span = data.into().span;
        Error::check_whole(span.len, BLOCK)?;
        // SAFETY: whole blocks, borrowed for the call.
        unsafe { self.decrypt_cbc_span(&iv, &span) };
        Ok(())
    }

    /// # Safety
    /// `span` is live, and of whole blocks.
    #[inline]
    pub(crate) unsafe fn decrypt_cbc_span(&self, iv: &Block, span: &Span) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.0 {
                Cipher::Native(keys, kernels) => (kernels.decrypt_cbc)(keys, iv, span),
                Cipher::Portable(cipher) => cipher.decrypt_cbc(*iv, *span),
            }
        }
    }

    #[inline]
    fn round_keys(&self) -> Option<&RoundKeys> {
        match &self.0 {
            Cipher::Native(keys, _) => Some(keys),
            Cipher::Portable(_) => None,
        }
    }
}

#[inline]
fn xor(a: Block, b: Block) -> Block {
    (u128::from_ne_bytes(a) ^ u128::from_ne_bytes(b)).to_ne_bytes()
}
