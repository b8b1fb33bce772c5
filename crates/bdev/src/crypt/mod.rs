//! Another device, encrypted as Linux's dm-crypt does it.

mod channel;
mod error;
mod first_write;
mod in_memory;
mod key;
#[cfg(feature = "luks2")]
mod luks;
mod piece;
mod setup_io;

use std::sync::Arc;
use std::{fmt, io};

use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use self::channel::CryptChannel;
pub use self::error::CryptError;
use self::first_write::FirstWrite;
use self::in_memory::InMemory;
pub use self::key::Cipher;
use self::key::{Layout, SectorKey};
pub use self::setup_io::{Scan, SetupIo};
use crate::{Bdev, BlockSize, Channel, Info, OpenError, Opening, Shape, Split, checked};

/// A device whose base holds only ciphertext, byte for byte as dm-crypt would write it.
///
/// What was never written reads as noise, since zeros on the base do not decrypt to zeros.
///
/// ```
/// use std::sync::Arc;
/// use bdev::{Bdev, BlockSize, Cipher, Crypt, Ram};
///
/// let base = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
/// let key = [[1; 32], [2; 32]].concat();
/// let options = Crypt::options().sector_size(BlockSize::B4096);
/// let disk = options.open(base, Cipher::AesXtsPlain64, &key)?;
/// assert_eq!(disk.info().block_size(), BlockSize::B4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Crypt {
    /// The part of the base that holds data.
    data: Arc<Split>,
    key: Arc<SectorKey>,
    volume_key: VolumeKey,
    discard: bool,
    luks: Option<Luks>,
    /// What the device adds to its base's identity: its UUID, or for a plain device its key and
    /// settings.
    id: u64,
    first_write: Arc<FirstWrite>,
    shape: Shape,
}

/// What a header says of a LUKS volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Luks {
    /// The LUKS version: 1 or 2.
    pub version: u8,
    /// The UUID as `cryptsetup luksUUID` prints it, though a header can hold any text here.
    pub uuid: String,
    /// Whether one of the two copies of a LUKS2 header is unusable.
    pub is_damaged: bool,
}

/// The start of the SHA-256 of `parts`.
fn digest(parts: &[&[u8]]) -> u64 {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}

struct VolumeKey(Zeroizing<Vec<u8>>);

impl fmt::Debug for VolumeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// How a [`Crypt`] is opened. The defaults are those of `cryptsetup open`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CryptOptions {
    layout: Layout,
    discard: bool,
    #[cfg(feature = "luks2")]
    key_slot: Option<u8>,
}

impl CryptOptions {
    /// The unit of encryption of a plain device, or of a volume that is being made.
    pub fn sector_size(self, sector_size: BlockSize) -> Self {
        Self { layout: Layout { sector_size, ..self.layout }, ..self }
    }

    /// What is added to a plain device's sector numbers to make IVs, in units of 512 bytes.
    pub fn iv_offset(self, iv_offset: u64) -> Self {
        Self { layout: Layout { iv_offset, ..self.layout }, ..self }
    }

    /// Has a plain device's IVs count whole sectors, and not units of 512 bytes.
    pub fn iv_large_sectors(self, iv_large_sectors: bool) -> Self {
        Self { layout: Layout { iv_large_sectors, ..self.layout }, ..self }
    }

    /// Passes discards on, where otherwise they do nothing. The base then shows which ranges are
    /// unused, and a discarded range may read as noise.
    pub fn discard(self, discard: bool) -> Self {
        Self { discard, ..self }
    }

    /// Opens a plain device: one with no header, so any key of the right length is taken.
    ///
    /// Blocks while it makes sure that `base` has no LUKS header, which writes would destroy.
    pub fn open(
        self,
        base: Arc<dyn Bdev>,
        cipher: Cipher,
        key: &[u8],
    ) -> Result<Crypt, CryptError> {
        let sector_key = SectorKey::new(cipher, key, self.layout)?;
        if SetupIo::new(base.clone())?.finds_luks()? {
            return Err(CryptError::NotPlain);
        }
        Ok(Crypt::new(Split::new(base, 0, None)?, sector_key, key, self.discard)?)
    }
}

impl Crypt {
    /// The default options, from which a device is opened.
    pub fn options() -> CryptOptions {
        CryptOptions::default()
    }

    fn new(data: Split, key: SectorKey, raw_key: &[u8], discard: bool) -> Result<Self, OpenError> {
        let base = data.info();
        let block = base.block_size().max(key.sector_size());
        let info = Info::new(whole_blocks(base.size(), block), block)?;
        let shape = info.with_read_only(base.read_only()).with_granule(base.granule()).into();
        Ok(Self {
            data: Arc::new(data),
            id: digest(&[key.settings().as_bytes(), raw_key]),
            key: Arc::new(key),
            volume_key: VolumeKey(raw_key.to_vec().into()),
            discard,
            luks: None,
            first_write: Arc::default(),
            shape,
        })
    }

    /// The device's cipher.
    pub fn cipher(&self) -> Cipher {
        self.key.cipher()
    }

    /// The key that encrypts the device's data, with which another process can open it again at
    /// once.
    #[doc(hidden)]
    pub fn volume_key(&self) -> &[u8] {
        &self.volume_key.0
    }

    /// The unit of encryption. The device's block size is this or its base's, whichever is larger.
    pub fn sector_size(&self) -> BlockSize {
        self.key.sector_size()
    }

    /// Whether one of the two copies of the LUKS2 header was unusable.
    pub fn header_is_damaged(&self) -> bool {
        self.luks.as_ref().is_some_and(|luks| luks.is_damaged)
    }

    /// What the LUKS header says, unless the device is plain.
    pub fn luks(&self) -> Option<&Luks> {
        self.luks.as_ref()
    }

    /// Where the first write since the device was opened went, if there was one.
    #[doc(hidden)]
    pub fn first_write(&self) -> Option<u64> {
        self.first_write.offset()
    }

    /// Has `callback` called once, on a polling core, when a write has first become durable.
    #[doc(hidden)]
    pub fn on_first_durable_write(&self, callback: impl FnOnce() + Send + 'static) {
        self.first_write.set_callback(Box::new(callback));
    }
}

fn whole_blocks(size: u64, block: BlockSize) -> u64 {
    size - size % u64::from(block.bytes())
}

/// An encrypted device has no `extent` of its own: a hole in the base does not read as zeros here.
impl Bdev for Crypt {
    fn info(&self) -> Info {
        self.shape.info()
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(&*self.data)
    }

    fn unmaps_zeroes(&self) -> bool {
        false
    }

    fn offset_in_base(&self) -> Option<u64> {
        Some(0)
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let channel = CryptChannel::new(self, opening)?;
        Ok(match self.data.memory() {
            Some(memory) => {
                let channel = InMemory::new(memory, self.key.clone(), channel, opening);
                checked(&self.shape, opening, channel)
            }
            None => checked(&self.shape, opening, channel),
        })
    }

    fn refresh(&self) -> io::Result<()> {
        self.data.refresh()?;
        let size = whole_blocks(self.data.info().size(), self.info().block_size());
        self.shape.grow(size).map_err(io::Error::other)
    }

    fn disk_id(&self) -> Option<u64> {
        Some(self.id ^ self.data.disk_id().unwrap_or(0))
    }

    /// The same ciphertext is other data under another key.
    fn content_id(&self) -> Option<u64> {
        Some(self.id ^ self.data.content_id()?)
    }

    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.data.ciphertext().unwrap_or_else(|| self.data.clone()))
    }
}
