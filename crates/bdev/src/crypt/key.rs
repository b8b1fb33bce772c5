//! dm-crypt's ciphers, over runs of sectors in memory that a guest may be changing.

use std::fmt;
use std::marker::PhantomData;

use mbuf_crypto::{AesKey, CbcEncrypt, InOut, Sectors, XtsKey, batch};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::CryptError;
use crate::BlockSize;

/// What dm-crypt counts in, whatever the sector size.
const IV_UNIT: u64 = 512;

/// How many ESSIV IVs are made at a time.
const IV_GROUP: usize = 8;

/// A cipher with its way of making IVs. It displays as its name in dm-crypt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cipher {
    /// `aes-xts-plain64`.
    AesXtsPlain64,
    /// `aes-cbc-essiv:sha256`.
    AesCbcEssivSha256,
}

impl Cipher {
    /// Checks that it takes a key of `len` bytes.
    #[doc(hidden)]
    pub fn check_key_length(self, len: usize) -> Result<(), CryptError> {
        let fits = self.key_lengths().contains(&len);
        if fits { Ok(()) } else { Err(CryptError::KeyLength { cipher: self, len }) }
    }

    pub(super) fn key_lengths(self) -> [usize; 3] {
        match self {
            Self::AesXtsPlain64 => [32, 48, 64],
            Self::AesCbcEssivSha256 => [16, 24, 32],
        }
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AesXtsPlain64 => "aes-xts-plain64",
            Self::AesCbcEssivSha256 => "aes-cbc-essiv:sha256",
        })
    }
}

/// How a device divides into sectors, and how they are numbered, in dm-crypt's terms.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Layout {
    pub(super) sector_size: BlockSize,
    pub(super) iv_offset: u64,
    pub(super) iv_large_sectors: bool,
}

impl Layout {
    #[inline]
    fn units_per_sector(self) -> u64 {
        u64::from(self.sector_size.bytes()) / IV_UNIT
    }

    #[inline]
    fn shift(self) -> u32 {
        if self.iv_large_sectors { self.units_per_sector().ilog2() } else { 0 }
    }

    /// The number of the sector at a byte offset.
    #[inline]
    fn number(self, offset: u64) -> u64 {
        (offset / IV_UNIT).wrapping_add(self.iv_offset) >> self.shift()
    }
}

/// Consecutive sectors, and where they are read from and written to.
pub(super) struct Run<'a> {
    /// On the device, in bytes.
    offset: u64,
    from: *const u8,
    to: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

#[allow(unsafe_code)]
impl<'a> Run<'a> {
    /// # Safety
    /// As for [`InOut::from_raw`].
    #[inline]
    pub(super) unsafe fn new(offset: u64, from: *const u8, to: *mut u8, len: usize) -> Self {
        Self { offset, from, to, len, memory: PhantomData }
    }

    /// The first sectors of a device.
    #[cfg(feature = "luks2")]
    pub(super) fn in_place(bytes: &'a mut [u8]) -> Self {
        let start = bytes.as_mut_ptr();
        // SAFETY: they are borrowed for `'a`.
        unsafe { Self::new(0, start, start, bytes.len()) }
    }

    /// Splits off up to `limit` bytes, if any are left.
    #[inline]
    fn take(&mut self, limit: usize) -> Option<Self> {
        let len = self.len.min(limit);
        let first = Self { len, ..*self };
        (self.from, self.to) = (self.from.wrapping_add(len), self.to.wrapping_add(len));
        (self.offset, self.len) = (self.offset + len as u64, self.len - len);
        (len > 0).then_some(first)
    }

    #[inline]
    fn chunks(mut self, len: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || self.take(len))
    }

    #[inline]
    fn data(self) -> InOut<'a> {
        // SAFETY: the promise made to `new`. Only XTS and CBC get to see it.
        unsafe { InOut::from_raw(self.from, self.to, self.len) }
    }
}

#[derive(Debug)]
enum Keys {
    Xts(XtsKey, Sectors),
    Essiv { data: AesKey, iv: AesKey },
}

/// Expanded keys, which are zeroised when dropped and never printed.
#[derive(Debug)]
pub(super) struct SectorKey {
    keys: Keys,
    layout: Layout,
}

/// The ciphers refuse only lengths that are not whole sectors, which [`checked`](crate::checked())
/// keeps from us. To go on regardless would store stale bytes as if they were the guest's.
const WHOLE: &str = "a run is whole sectors";

impl SectorKey {
    pub(super) fn new(cipher: Cipher, key: &[u8], layout: Layout) -> Result<Self, CryptError> {
        if !layout.iv_offset.is_multiple_of(layout.units_per_sector()) {
            return Err(CryptError::IvOffset(layout.iv_offset));
        }
        // Such numbers would wrap in mid-disk at 2^61, and XTS counts through a run to 2^64.
        if layout.shift() > 0 && i64::try_from(layout.iv_offset).is_err() {
            let what = "an IV offset of 2^63 or more with IVs that count large sectors".into();
            return Err(CryptError::Unsupported { what, remedy: "give a smaller one" });
        }
        let expand = || {
            Ok(match cipher {
                Cipher::AesXtsPlain64 => {
                    let sectors = Sectors::new(layout.sector_size.bytes() as usize)?;
                    let step = layout.units_per_sector() >> layout.shift();
                    Keys::Xts(XtsKey::new(key)?, sectors.step_by(step))
                }
                Cipher::AesCbcEssivSha256 => {
                    let salt = Zeroizing::new(<[u8; 32]>::from(Sha256::digest(key)));
                    Keys::Essiv { data: AesKey::new(key)?, iv: AesKey::new(&*salt)? }
                }
            })
        };
        let keys = expand().map_err(|error| match error {
            mbuf_crypto::Error::WeakKey => CryptError::WeakKey,
            _ => CryptError::KeyLength { cipher, len: key.len() },
        })?;
        Ok(Self { keys, layout })
    }

    pub(super) fn cipher(&self) -> Cipher {
        match self.keys {
            Keys::Xts(..) => Cipher::AesXtsPlain64,
            Keys::Essiv { .. } => Cipher::AesCbcEssivSha256,
        }
    }

    #[inline]
    pub(super) fn sector_size(&self) -> BlockSize {
        self.layout.sector_size
    }

    /// CBC is serial within a sector, so the sectors of all `runs` share the lanes of one batch.
    #[inline]
    pub(super) fn encrypt<'a>(&self, runs: impl Iterator<Item = Run<'a>>) {
        match &self.keys {
            Keys::Xts(key, sectors) => runs.for_each(|run| {
                let sectors = sectors.starting_at(self.layout.number(run.offset));
                key.encrypt(sectors, run.data()).expect(WHOLE);
            }),
            Keys::Essiv { data, iv } => batch(
                runs.flat_map(|run| self.with_ivs(iv, run))
                    .map(|(iv, sector)| CbcEncrypt::new(data, iv, sector.data()).expect(WHOLE)),
            ),
        }
    }

    #[inline]
    pub(super) fn decrypt(&self, run: Run<'_>) {
        self.decrypt_prefetching(run, 0);
    }

    /// See [`Sectors::prefetching`].
    #[inline]
    pub(super) fn decrypt_prefetching(&self, run: Run<'_>, distance: isize) {
        match &self.keys {
            Keys::Xts(key, sectors) => {
                let sectors = sectors.starting_at(self.layout.number(run.offset));
                key.decrypt(sectors.prefetching(distance), run.data()).expect(WHOLE);
            }
            Keys::Essiv { data, iv } => self.with_ivs(iv, run).for_each(|(iv, sector)| {
                data.decrypt_cbc(iv, sector.data()).expect(WHOLE);
            }),
        }
    }

    /// Each sector, with its number encrypted under `key`.
    #[inline]
    fn with_ivs<'a>(
        &self,
        key: &AesKey,
        run: Run<'a>,
    ) -> impl Iterator<Item = ([u8; 16], Run<'a>)> {
        let (layout, size) = (self.layout, self.sector_size().bytes() as usize);
        run.chunks(IV_GROUP * size).flat_map(move |group| {
            let mut ivs: [_; IV_GROUP] = std::array::from_fn(|nth| {
                u128::from(layout.number(group.offset + (nth * size) as u64)).to_le_bytes()
            });
            key.encrypt_blocks(&mut ivs[..group.len.div_ceil(size)]);
            ivs.into_iter().zip(group.chunks(size))
        })
    }
}
