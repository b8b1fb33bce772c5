//! Opens LUKS1 and LUKS2 volumes, and makes LUKS2 volumes. A finished header is never changed.
//!
//! Section numbers are those of the LUKS2 On-Disk Format Specification. A header is hostile until
//! a key has opened it, and mostly after that too: its checksum takes no key to forge.

mod create;
mod hash;
mod header;
mod keyslot;
mod metadata;
mod version1;

use std::sync::Arc;

use self::header::Header;
use self::metadata::{Metadata, Volume};
use super::key::SectorKey;
use super::setup_io::SetupIo;
use super::{Cipher, Crypt, CryptError, CryptOptions, Luks, digest};
use crate::{Bdev, OpenError, Split};

impl CryptOptions {
    /// Tries only this keyslot of a LUKS volume.
    pub fn key_slot(self, slot: u8) -> Self {
        Self { key_slot: Some(slot), ..self }
    }

    /// Opens a LUKS1 or LUKS2 volume, whose header gives the cipher and the layout. Every byte of
    /// `passphrase` counts, as in a key file of cryptsetup's.
    ///
    /// Blocks while it derives keys, which typically takes seconds and 1 GiB for each keyslot
    /// tried.
    pub fn open_luks(self, base: Arc<dyn Bdev>, passphrase: &[u8]) -> Result<Crypt, CryptError> {
        let mut setup_io = SetupIo::new(base.clone())?;
        let (luks, volume) = read(&mut setup_io)?;
        // This comes before the keyslots, so that what cannot work is refused quickly.
        let data = volume.data(base)?;
        let key = keyslot::unlock(&mut setup_io, &volume, self.key_slot, passphrase)?;
        self.assemble(data, &volume, &key, luks)
    }

    /// Another name for [`open_luks`](Self::open_luks).
    pub fn open_luks2(self, base: Arc<dyn Bdev>, passphrase: &[u8]) -> Result<Crypt, CryptError> {
        self.open_luks(base, passphrase)
    }

    /// Opens a LUKS volume with the [`Crypt::volume_key`] that it had when last open. Checking the
    /// key is slow by design, so that is not done: with any other, its data is noise.
    #[doc(hidden)]
    pub fn reopen_luks(self, base: Arc<dyn Bdev>, volume_key: &[u8]) -> Result<Crypt, CryptError> {
        let (luks, volume) = read(&mut SetupIo::new(base.clone())?)?;
        self.assemble(volume.data(base)?, &volume, volume_key, luks)
    }

    fn assemble(
        self,
        data: Split,
        volume: &Volume,
        raw_key: &[u8],
        luks: Luks,
    ) -> Result<Crypt, CryptError> {
        let key = SectorKey::new(volume.cipher, raw_key, volume.layout)?;
        let crypt = Crypt::new(data, key, raw_key, self.discard)?;
        Ok(Crypt { id: digest(&[luks.uuid.as_bytes()]), luks: Some(luks), ..crypt })
    }
}

impl SetupIo {
    /// What the device's LUKS header says of the volume, which takes no key.
    pub fn luks(&mut self) -> Result<Luks, CryptError> {
        read(self).map(|(luks, _)| luks)
    }
}

fn read(base: &mut SetupIo) -> Result<(Luks, Volume), CryptError> {
    if let Some(header) = version1::Header::read(base)? {
        return Ok((Luks { version: 1, uuid: header.uuid(), is_damaged: false }, header.volume()?));
    }
    let (header, is_damaged) = Header::newest(base)?;
    let volume = Metadata::parse(header.json())?.volume(header.size())?;
    Ok((Luks { version: 2, uuid: header.uuid, is_damaged }, volume))
}

impl Volume {
    /// The part of `base` that holds the volume's data.
    fn data(&self, base: Arc<dyn Bdev>) -> Result<Split, CryptError> {
        Split::new(base, self.offset, self.size).map_err(|error| match error {
            OpenError::OutsideBase { base } => CryptError::Unsupported {
                what: format!("a LUKS volume whose data lies past the {base} bytes of its base"),
                remedy: "extend the base, or check that it is the whole volume",
            },
            other => other.into(),
        })
    }
}

fn detached() -> CryptError {
    let remedy = "use a volume that holds its own header";
    CryptError::Unsupported { what: "a detached header".into(), remedy }
}

fn damaged(cause: impl Into<String>) -> CryptError {
    CryptError::Damaged(cause.into())
}

/// Refuses the `kind` of thing that a header calls `name`, which could be any text.
fn unknown(kind: &str, name: &str, remedy: &'static str) -> CryptError {
    CryptError::Unsupported { what: format!("the {kind} {:?}", excerpt(name)), remedy }
}

fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}

fn cipher_named(name: &str) -> Result<Cipher, CryptError> {
    // QEMU may name a hash for IVs that take none, and dm-crypt ignores it.
    let without_hash = name.split_once(':').map_or(name, |(start, _)| start);
    let is_named = |cipher: &Cipher| [name, without_hash].contains(&cipher.to_string().as_str());
    Cipher::ALL.into_iter().find(is_named).ok_or_else(|| {
        unknown("cipher", name, "change to aes-xts-plain64 with `cryptsetup reencrypt`")
    })
}
