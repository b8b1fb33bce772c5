//! The one header of a LUKS1 volume, put in the terms of LUKS2.
//!
//! Section numbers are those of the LUKS1 On-Disk Format Specification.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32};

use super::header::text;
use super::metadata::{Area, Bytes, Digest, Kdf, Keyslot, Number, Splitter, Volume};
use super::{CryptError, SetupIo, cipher_named, damaged, detached};
use crate::crypt::key::Layout;
use crate::crypt::setup_io::PRIMARY_MAGIC;

/// The unit of the header's offsets, and of encryption.
const SECTOR: u64 = 512;

/// `LUKS_KEY_ENABLED` (appendix B).
const ENABLED: u32 = 0x00ac_71f3;

/// The partition header (3.1).
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 6],
    version: U16,
    cipher_name: [u8; 32],
    cipher_mode: [u8; 32],
    hash: [u8; 32],
    payload_offset: U32,
    key_bytes: U32,
    digest: [u8; 20],
    digest_salt: [u8; 32],
    digest_iterations: U32,
    uuid: [u8; 40],
    slots: [Slot; 8],
}

#[derive(FromBytes)]
#[repr(C)]
struct Slot {
    state: U32,
    iterations: U32,
    salt: [u8; 32],
    offset: U32,
    stripes: U32,
}

impl Header {
    pub(super) fn read(base: &mut SetupIo) -> Result<Option<Self>, CryptError> {
        let bytes = base.read(0, size_of::<Self>())?.unwrap_or_default();
        let header = Self::read_from_bytes(&bytes).ok();
        Ok(header.filter(|header| header.magic == PRIMARY_MAGIC && header.version == 1))
    }

    pub(super) fn uuid(&self) -> String {
        text(&self.uuid)
    }

    pub(super) fn volume(&self) -> Result<Volume, CryptError> {
        let encryption = format!("{}-{}", text(&self.cipher_name), text(&self.cipher_mode));
        let cipher = cipher_named(&encryption)?;
        let offset = u64::from(self.payload_offset.get()) * SECTOR;
        let areas = (size_of::<Self>() as u64).next_multiple_of(SECTOR)..offset;
        if offset == 0 {
            return Err(detached());
        }
        // The header has no checksum, so this is all that keeps a guest from overwriting keys.
        let keyslots = (0..).zip(&self.slots).filter(|(_, slot)| slot.state == ENABLED);
        let keyslots: Vec<_> =
            keyslots.map(|(id, slot)| (id, self.keyslot(slot, &encryption))).collect();
        let end = |(_, slot): &(u8, Keyslot)| slot.area.offset.0.saturating_add(slot.area.size.0);
        if keyslots.iter().map(end).fold(areas.start, u64::max) > offset {
            return Err(damaged("its data overlaps its keyslots"));
        }
        let digest = Digest {
            r#type: "pbkdf2".into(),
            hash: text(&self.hash),
            iterations: self.digest_iterations.get(),
            salt: Bytes(self.digest_salt.to_vec()),
            digest: Bytes(self.digest.to_vec()),
            ..Digest::default()
        };
        Ok(Volume {
            offset,
            size: None,
            cipher,
            layout: Layout::default(),
            digest,
            keyslots,
            areas,
        })
    }

    fn keyslot(&self, slot: &Slot, encryption: &str) -> Keyslot {
        let (key_bytes, stripes) = (self.key_bytes.get(), slot.stripes.get());
        let key_size = key_bytes as usize;
        Keyslot {
            r#type: "luks2".into(),
            key_size,
            priority: None,
            area: Area {
                r#type: "raw".into(),
                offset: Number(u64::from(slot.offset.get()) * SECTOR),
                size: Number((u64::from(key_bytes) * u64::from(stripes)).next_multiple_of(SECTOR)),
                encryption: encryption.to_owned(),
                key_size,
            },
            af: Splitter {
                r#type: "luks1".into(),
                stripes: stripes as usize,
                hash: text(&self.hash),
            },
            kdf: Kdf {
                r#type: "pbkdf2".into(),
                salt: Bytes(slot.salt.to_vec()),
                hash: text(&self.hash),
                iterations: slot.iterations.get(),
                ..Kdf::default()
            },
        }
    }
}
