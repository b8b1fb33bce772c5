//! AES-XTS (IEEE 1619), over runs of sectors.

use super::portable::{STAGE, staged, xor_each};
use super::{AesKey, BLOCK, Block};
use crate::in_out::Span;
use crate::kernels::{FieldKernels, select};
use crate::secret::{opaque_debug, starts_with, wipe};
use crate::{Cpu, Error, InOut};

/// How data divides into sectors, and how they are numbered. A sector's tweak is
/// its number as 64 little-endian bits, which dm-crypt calls `plain64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sectors {
    pub(crate) size: usize,
    pub(crate) first: u64,
    pub(crate) step: u64,
    pub(crate) ahead: isize,
}

impl Sectors {
    /// The largest sector is 2^20 blocks (NIST SP 800-38E, 4).
    const MAX_SIZE: usize = BLOCK << 20;

    /// Sectors of `size` bytes, numbered 0, 1, 2 and so on. A size that is not a
    /// multiple of 16 means ciphertext stealing, which is several times slower.
    ///
    /// # Errors
    /// Fails unless `size` is from 16 bytes to 16 MiB.
    #[inline]
    pub fn new(size: usize) -> Result<Self, Error> {
        let valid = (BLOCK..=Self::MAX_SIZE).contains(&size);
        if valid {
            Ok(Self { size, first: 0, step: 1, ahead: 0 })
        } else {
            Err(Error::SectorSize(size))
        }
    }

    /// Gives the first sector this number. Numbers wrap at 2^64.
    #[inline]
    #[must_use]
    pub fn starting_at(self, first: u64) -> Self {
        Self { first, ..self }
    }

    /// Numbers sectors `step` apart. Without its `iv_large_sectors` option, dm-crypt
    /// counts in 512 bytes whatever the size, which for 4096 is a step of 8.
    #[inline]
    #[must_use]
    pub fn step_by(self, step: u64) -> Self {
        Self { step, ..self }
    }

    /// Has the bytes at this distance from the input loaded into the cache meanwhile, for a call
    /// that follows on memory that is not there yet. Any distance is harmless.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn prefetching(self, distance: isize) -> Self {
        Self { ahead: distance, ..self }
    }
}

/// An expanded AES-XTS key.
///
/// ```
/// use mbuf_crypto::{InOut, Sectors, XtsKey};
///
/// let key = XtsKey::new(&[[1; 32], [2; 32]].concat())?;
/// let (plain, mut disk) = ([0x55; 4096], [0; 4096]);
/// let sectors = Sectors::new(512)?;
/// key.encrypt(sectors.starting_at(80), InOut::between(&plain, &mut disk)?)?;
///
/// key.decrypt(sectors.starting_at(81), &mut disk[512..1024])?;
/// assert_eq!(disk[512..1024], plain[512..1024]);
/// # Ok::<(), mbuf_crypto::Error>(())
/// ```
pub struct XtsKey {
    data: AesKey,
    tweak: AesKey,
    kernels: Option<&'static FieldKernels>,
}

opaque_debug!(XtsKey);

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Encrypt,
    Decrypt,
}

impl XtsKey {
    /// Expands `key`, which is the data key followed by the tweak key.
    ///
    /// # Errors
    /// Fails unless `key` is 32, 48 or 64 bytes long, and its halves differ.
    pub fn new(key: &[u8]) -> Result<Self, Error> {
        Self::with_cpu(key, Cpu::detect())
    }

    /// Like [`new`](Self::new), with only the kernels that `cpu` allows.
    pub fn with_cpu(key: &[u8], cpu: Cpu) -> Result<Self, Error> {
        if !matches!(key.len(), 32 | 48 | 64) {
            return Err(Error::XtsKeyLength(key.len()));
        }
        let (data, tweak) = key.split_at(key.len() / 2);
        if starts_with(data, tweak) {
            return Err(Error::WeakKey);
        }
        let (data, tweak) = (AesKey::with_cpu(data, cpu)?, AesKey::with_cpu(tweak, cpu)?);
        Ok(Self { data, tweak, kernels: select::field(cpu) })
    }

    /// Encrypts consecutive sectors.
    ///
    /// # Errors
    /// Fails unless `data` is a whole number of sectors.
    #[inline]
    pub fn encrypt<'a>(&self, sectors: Sectors, data: impl Into<InOut<'a>>) -> Result<(), Error> {
        self.apply(Direction::Encrypt, &sectors, &data.into())
    }

    /// Decrypts consecutive sectors.
    ///
    /// # Errors
    /// Fails unless `data` is a whole number of sectors.
    #[inline]
    pub fn decrypt<'a>(&self, sectors: Sectors, data: impl Into<InOut<'a>>) -> Result<(), Error> {
        self.apply(Direction::Decrypt, &sectors, &data.into())
    }

    #[inline]
    fn apply(&self, way: Direction, sectors: &Sectors, data: &InOut<'_>) -> Result<(), Error> {
        let span = &data.span;
        Error::check_whole(span.len, sectors.size)?;
        match (self.kernels, self.data.round_keys(), self.tweak.round_keys()) {
            (Some(kernels), Some(keys), Some(tweak)) if sectors.size.is_multiple_of(BLOCK) => {
                let kernel = match way {
                    Direction::Encrypt => kernels.encrypt_xts,
                    Direction::Decrypt => kernels.decrypt_xts,
                };
                // SAFETY: whole sectors of whole blocks, borrowed for the call.
                unsafe { kernel(keys, tweak, sectors, span) };
            }
            // SAFETY: whole sectors, borrowed for the call.
            _ => unsafe { self.apply_by_blocks(way, sectors, *span) },
        }
        Ok(())
    }

    /// # Safety
    /// `span` is live, and of whole sectors.
    unsafe fn apply_by_blocks(&self, way: Direction, sectors: &Sectors, mut span: Span) {
        let spare = sectors.size % BLOCK;
        let ordinary = if spare == 0 { sectors.size } else { sectors.size - spare - BLOCK };
        let mut number = sectors.first;
        let mut tweaks = [[0; BLOCK]; STAGE];
        while span.len > 0 {
            let mut tweak = [u128::from(number).to_le_bytes()];
            self.tweak.encrypt_blocks(&mut tweak);
            let [mut tweak] = tweak;
            let mut sector = span.take(sectors.size);
            let transform = |blocks: &mut [Block]| {
                for each in &mut tweaks[..blocks.len()] {
                    (*each, tweak) = (tweak, times_x(tweak));
                }
                self.whitened(way, blocks, &tweaks);
            };
            // SAFETY: the caller's promise.
            unsafe { staged(sector.take(ordinary), transform) };
            if spare > 0 {
                // SAFETY: the same.
                unsafe { staged(sector, |last_two| self.steal(way, last_two, spare, tweak)) };
            }
            number = number.wrapping_add(sectors.step);
        }
        wipe(&mut tweaks, [0; BLOCK]);
    }

    fn whitened(&self, way: Direction, blocks: &mut [Block], tweaks: &[Block]) {
        xor_each(blocks, tweaks);
        match way {
            Direction::Encrypt => self.data.encrypt_blocks(blocks),
            Direction::Decrypt => self.data.decrypt_blocks(blocks),
        }
        xor_each(blocks, tweaks);
    }

    /// The last whole block and the `spare` bytes after it (5.3.2 and 5.4.2).
    fn steal(&self, way: Direction, last_two: &mut [Block], spare: usize, tweak: Block) {
        let mut tweaks = [tweak, times_x(tweak)];
        if way == Direction::Decrypt {
            tweaks.reverse();
        }
        let (whole, partial) = last_two.split_at_mut(1);
        self.whitened(way, whole, &tweaks[..1]);
        whole[0][..spare].swap_with_slice(&mut partial[0][..spare]);
        self.whitened(way, whole, &tweaks[1..]);
    }
}

/// The next block's tweak (5.2).
fn times_x(tweak: Block) -> Block {
    let tweak = u128::from_le_bytes(tweak);
    let overflow = (tweak.cast_signed() >> 127).cast_unsigned();
    ((tweak << 1) ^ (overflow & 0x87)).to_le_bytes()
}
