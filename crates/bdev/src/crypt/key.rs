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
    /// `aes-xts-plain`, whose IVs repeat after 2 TiB. Use it only for existing volumes.
    AesXtsPlain,
    /// `aes-cbc-plain64`, whose IVs can be predicted. Use it only for existing volumes.
    AesCbcPlain64,
    /// `aes-cbc-plain`, which has both weaknesses. Use it only for existing volumes.
    AesCbcPlain,
}

impl Cipher {
    #[cfg(feature = "luks2")]
    pub(super) const ALL: [Self; 5] = [
        Self::AesXtsPlain64,
        Self::AesCbcEssivSha256,
        Self::AesXtsPlain,
        Self::AesCbcPlain64,
        Self::AesCbcPlain,
    ];

    /// Checks that the cipher takes a key of `len` bytes.
    #[doc(hidden)]
    pub fn check_key_length(self, len: usize) -> Result<(), CryptError> {
        let fits = self.key_lengths().contains(&len);
        if fits { Ok(()) } else { Err(CryptError::KeyLength { cipher: self, len }) }
    }

    pub(super) fn key_lengths(self) -> [usize; 3] {
        match self {
            Self::AesXtsPlain64 | Self::AesXtsPlain => [32, 48, 64],
            Self::AesCbcEssivSha256 | Self::AesCbcPlain64 | Self::AesCbcPlain => [16, 24, 32],
        }
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AesXtsPlain64 => "aes-xts-plain64",
            Self::AesCbcEssivSha256 => "aes-cbc-essiv:sha256",
            Self::AesXtsPlain => "aes-xts-plain",
            Self::AesCbcPlain64 => "aes-cbc-plain64",
            Self::AesCbcPlain => "aes-cbc-plain",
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
    /// Where the run starts on the device, in bytes.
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
    /// Sector numbers are cut to 32 bits, so a run cannot be counted through.
    Xts32(XtsKey, Sectors),
    Cbc {
        data: AesKey,
        iv: CbcIv,
    },
}

/// How a sector's number becomes its IV.
#[derive(Debug)]
enum CbcIv {
    Essiv(Box<AesKey>),
    /// These bits of the number are the IV.
    Plain(u64),
}

const LOW_32_BITS: u64 = u32::MAX as u64;

/// Expanded keys, which are zeroised when dropped and never printed.
#[derive(Debug)]
pub(super) struct SectorKey {
    cipher: Cipher,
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
            let sectors = Sectors::new(layout.sector_size.bytes() as usize)?;
            let cbc = |iv| AesKey::new(key).map(|data| Keys::Cbc { data, iv });
            Ok(match cipher {
                Cipher::AesXtsPlain64 => {
                    let step = layout.units_per_sector() >> layout.shift();
                    Keys::Xts(XtsKey::new(key)?, sectors.step_by(step))
                }
                Cipher::AesCbcEssivSha256 => {
                    let salt = Zeroizing::new(<[u8; 32]>::from(Sha256::digest(key)));
                    cbc(CbcIv::Essiv(AesKey::new(&*salt)?.into()))?
                }
                Cipher::AesXtsPlain => Keys::Xts32(XtsKey::new(key)?, sectors),
                Cipher::AesCbcPlain64 => cbc(CbcIv::Plain(u64::MAX))?,
                Cipher::AesCbcPlain => cbc(CbcIv::Plain(LOW_32_BITS))?,
            })
        };
        let keys = expand().map_err(|error| match error {
            mbuf_crypto::Error::WeakKey => CryptError::WeakKey,
            _ => CryptError::KeyLength { cipher, len: key.len() },
        })?;
        Ok(Self { cipher, keys, layout })
    }

    pub(super) fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// Says in words all that decides the ciphertext, apart from the key.
    pub(super) fn settings(&self) -> String {
        let (layout, size) = (self.layout, self.sector_size().bytes());
        let unit = IV_UNIT << layout.shift();
        format!(
            "{} with {size}-byte sectors, and IVs that count units of {unit} bytes from offset {}",
            self.cipher, layout.iv_offset
        )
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
            Keys::Xts32(key, sectors) => (runs.flat_map(|run| self.with_short_numbers(run)))
                .for_each(|(number, sector)| {
                    key.encrypt(sectors.starting_at(number), sector.data()).expect(WHOLE);
                }),
            Keys::Cbc { data, iv } => batch(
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
            Keys::Xts32(key, sectors) => {
                self.with_short_numbers(run).for_each(|(number, sector)| {
                    key.decrypt(sectors.starting_at(number), sector.data()).expect(WHOLE);
                })
            }
            Keys::Cbc { data, iv } => self.with_ivs(iv, run).for_each(|(iv, sector)| {
                data.decrypt_cbc(iv, sector.data()).expect(WHOLE);
            }),
        }
    }

    fn with_short_numbers<'a>(&self, run: Run<'a>) -> impl Iterator<Item = (u64, Run<'a>)> {
        let sectors = run.chunks(self.sector_size().bytes() as usize);
        sectors.map(|sector| (self.layout.number(sector.offset) & LOW_32_BITS, sector))
    }

    /// Each sector, with its IV.
    #[inline]
    fn with_ivs<'a>(&self, iv: &CbcIv, run: Run<'a>) -> impl Iterator<Item = ([u8; 16], Run<'a>)> {
        let (layout, size) = (self.layout, self.sector_size().bytes() as usize);
        let bits = if let CbcIv::Plain(bits) = iv { *bits } else { u64::MAX };
        run.chunks(IV_GROUP * size).flat_map(move |group| {
            let mut ivs: [_; IV_GROUP] = std::array::from_fn(|nth| {
                u128::from(layout.number(group.offset + (nth * size) as u64) & bits).to_le_bytes()
            });
            if let CbcIv::Essiv(key) = iv {
                key.encrypt_blocks(&mut ivs[..group.len.div_ceil(size)]);
            }
            ivs.into_iter().zip(group.chunks(size))
        })
    }
}
