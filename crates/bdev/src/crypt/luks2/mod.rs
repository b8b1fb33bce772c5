//! Opens the LUKS2 volumes that cryptsetup makes, and never writes to their headers.
//!
//! Section numbers are those of the LUKS2 On-Disk Format Specification. A header is hostile until
//! a key has opened it, and mostly after that too: its checksum takes no key to forge.

mod hash;
mod header;
mod keyslot;
mod memory;
mod metadata;

use std::sync::Arc;

use self::header::Header;
use self::metadata::Metadata;
use super::inspect::Inspector;
use super::key::SectorKey;
use super::{Cipher, Crypt, CryptError, CryptOptions};
use crate::{Bdev, OpenError, Split};

enum Secret<'a> {
    Passphrase(&'a [u8]),
    VolumeKey(&'a [u8]),
}

impl CryptOptions {
    /// Tries only this keyslot of a LUKS2 volume.
    pub fn key_slot(self, slot: u8) -> Self {
        Self { key_slot: Some(slot), ..self }
    }

    /// Opens a LUKS2 volume, whose header gives the cipher and the layout. Every byte of
    /// `passphrase` counts, as in a key file of cryptsetup's.
    ///
    /// Blocks while it derives keys, which typically takes seconds and 1 GiB for each keyslot tried.
    pub fn open_luks2(self, base: Arc<dyn Bdev>, passphrase: &[u8]) -> Result<Crypt, CryptError> {
        self.open_with(base, Secret::Passphrase(passphrase))
    }

    /// Opens a LUKS2 volume with the [`Crypt::volume_key`] that it had when last open. Checking the
    /// key is slow by design, so that is not done: with any other, its data is noise.
    #[doc(hidden)]
    pub fn reopen_luks2(self, base: Arc<dyn Bdev>, volume_key: &[u8]) -> Result<Crypt, CryptError> {
        self.open_with(base, Secret::VolumeKey(volume_key))
    }

    fn open_with(self, base: Arc<dyn Bdev>, secret: Secret) -> Result<Crypt, CryptError> {
        let mut inspector = Inspector::new(base.clone())?;
        let (header, header_is_damaged) = Header::newest(&mut inspector)?;
        let metadata = Metadata::parse(header.json())?;
        let volume = metadata.volume(header.size())?;
        // Before the keyslots, so that what cannot work is refused quickly.
        let data = Split::new(base, volume.offset, volume.size).map_err(|error| match error {
            OpenError::OutsideBase { base } => CryptError::Unsupported {
                what: format!("a LUKS2 volume whose data lies past the {base} bytes of its base"),
                remedy: "extend the base, or check that it is the whole volume",
            },
            other => other.into(),
        })?;
        let unlocked;
        let raw_key = match secret {
            Secret::VolumeKey(key) => key,
            Secret::Passphrase(words) => {
                unlocked = keyslot::unlock(&mut inspector, &volume, self.key_slot, words)?;
                &unlocked
            }
        };
        let key = SectorKey::new(volume.cipher, raw_key, volume.layout)?;
        Ok(Crypt { header_is_damaged, ..Crypt::new(data, key, raw_key, self.discard)? })
    }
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
    let known = [Cipher::AesXtsPlain64, Cipher::AesCbcEssivSha256];
    known.into_iter().find(|cipher| cipher.to_string() == name).ok_or_else(|| {
        unknown("cipher", name, "change to aes-xts-plain64 with `cryptsetup reencrypt`")
    })
}
