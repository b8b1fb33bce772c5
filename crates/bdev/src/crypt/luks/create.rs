//! Makes a LUKS2 volume with one keyslot (4.1, 4.2).
//!
//! The first block is written first and last. In between it says that the volume is unfinished,
//! so that after a crash the base is as it was, or is known to hold nothing, or is a whole volume.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::{Value as Json, json};
use zeroize::Zeroizing;

use super::hash::Hash;
use super::header::{self, COPY_SIZE};
use super::keyslot::{self, STRIPES};
use super::metadata::Metadata;
use super::{Cipher, Crypt, CryptError, CryptOptions, Luks, SetupIo};
use crate::{Bdev, BlockSize, HostMemory, IoError};

const HASH: &str = "sha256";

/// The header takes as much as cryptsetup's does, but no more than half of a small base. The
/// least has room for one keyslot.
const LARGEST_HEADER: u64 = 16 << 20;
const SMALLEST_HEADER: u64 = 512 << 10;
const AREA_ALIGNMENT: usize = 4096;

/// cryptsetup's fewest iterations, for a secret that is random and so needs no stretching.
const FEW_ITERATIONS: u32 = 1000;

/// Argon2id's passes and lanes are cryptsetup's. Its memory is four times what RFC 9106 recommends
/// where gigabytes are too much, as they are for a daemon that unlocks many disks at each start.
const PASSES: u32 = 4;
const LANES: u32 = 4;
const MEMORY_KIB: u64 = 256 << 10;
const LEAST_MEMORY_KIB: u64 = 64 << 10;

/// A secret of this many bytes can be a random key of full strength.
const RANDOM_KEY_BYTES: usize = 32;

impl CryptOptions {
    /// Makes a LUKS2 volume that cryptsetup can open, with `secret` in keyslot 0 or in the
    /// [one chosen](Self::key_slot). It overwrites the start of `base`, whatever that holds.
    ///
    /// Argon2id stretches the secret, which takes about a second, unless it is a random key: 32
    /// bytes or more that are varied and are not text.
    pub fn format_luks2(
        self,
        base: Arc<dyn Bdev>,
        cipher: Cipher,
        secret: &[u8],
    ) -> Result<Crypt, CryptError> {
        let info = base.info();
        if info.size() < 2 * SMALLEST_HEADER {
            let what = format!("a LUKS2 volume on a base of {} bytes", info.size());
            return Err(CryptError::Unsupported { what, remedy: "give it at least 1 MiB" });
        }
        let offset = (1 << (info.size() / 2).ilog2()).min(LARGEST_HEADER);
        let sector_size = self.layout.sector_size.max(info.block_size());
        let [.., key_size] = cipher.key_lengths();
        let (key, uuid) = (random(key_size)?, new_uuid()?);
        let slot = self.key_slot.unwrap_or(0);
        let json = metadata(cipher, sector_size, offset, slot, kdf(secret)?, &key)?.to_string();

        // What is written is what a reader makes of the metadata.
        let volume = Metadata::parse(json.as_bytes())?.volume(COPY_SIZE as u64)?;
        let mut area = keyslot::seal(&volume, secret, &key, random(key_size * STRIPES)?)?.to_vec();
        area.resize(area.len().next_multiple_of(AREA_ALIGNMENT), 0);
        let copy = |offset| Ok::<_, CryptError>(header::copy(offset, &uuid, &random(64)?, &json));
        let bytes = [copy(0)?, copy(COPY_SIZE as u64)?, area].concat();

        let luks = Luks { version: 2, uuid, is_damaged: false };
        let crypt = self.assemble(volume.data(base.clone())?, &volume, &key, luks)?;
        let mut setup_io = SetupIo::new(base)?;
        let (first, rest) = bytes.split_at(info.block_size().bytes() as usize);
        let written = mark_unfinished(&mut setup_io)
            .and_then(|()| setup_io.write(first.len() as u64, rest))
            .and_then(|()| setup_io.write(0, first));
        if let Err(error) = written {
            // If this fails too, the next attempt finds the volume unfinished.
            let _ = setup_io.unformat(bytes.len() as u64);
            return Err(CryptError::Write(error));
        }
        Ok(crypt)
    }
}

impl SetupIo {
    /// Takes back the making of a volume, by zeroing the first `len` bytes.
    pub fn unformat(&mut self, len: u64) -> Result<(), IoError> {
        let block = u64::from(self.info().block_size().bytes());
        mark_unfinished(self)?;
        self.zero(block..len)?;
        self.zero(0..block)
    }
}

fn mark_unfinished(base: &mut SetupIo) -> Result<(), IoError> {
    base.write(0, &header::unfinished()[..base.info().block_size().bytes() as usize])
}

fn random(len: usize) -> Result<Zeroizing<Vec<u8>>, CryptError> {
    let (mut bytes, mut filled) = (Zeroizing::new(vec![0; len]), 0);
    while filled < len {
        let more = || getrandom(&mut bytes[filled..], GetRandomFlags::empty());
        filled += rustix::io::retry_on_intr(more).map_err(|it| CryptError::Random(it.into()))?;
    }
    Ok(bytes)
}

fn new_uuid() -> Result<String, CryptError> {
    let mut bytes = uuid::Bytes::default();
    bytes.copy_from_slice(&random(size_of::<uuid::Bytes>())?);
    Ok(uuid::Builder::from_random_bytes(bytes).into_uuid().to_string())
}

/// A long passphrase is still a passphrase, in whatever encoding. Of 32 random bytes, 30 differ on
/// average and 16 are not ASCII.
fn is_random_key(secret: &[u8]) -> bool {
    let distinct = (0..=u8::MAX).filter(|byte| secret.contains(byte));
    let (count, high) = (distinct.clone().count(), distinct.filter(|it| !it.is_ascii()).count());
    secret.len() >= RANDOM_KEY_BYTES && count >= 20 && high >= 5 && str::from_utf8(secret).is_err()
}

fn kdf(secret: &[u8]) -> Result<Json, CryptError> {
    let salt = BASE64_STANDARD.encode(&random(32)?);
    if is_random_key(secret) {
        return Ok(
            json!({ "type": "pbkdf2", "hash": HASH, "iterations": FEW_ITERATIONS, "salt": salt }),
        );
    }
    // The volume must also open when guests have taken more of the memory.
    let spare = HostMemory::default().available().map_or(MEMORY_KIB, |bytes| (bytes >> 10) / 4);
    let memory = spare.clamp(LEAST_MEMORY_KIB, MEMORY_KIB);
    Ok(json!({ "type": "argon2id", "time": PASSES, "memory": memory, "cpus": LANES, "salt": salt }))
}

/// The JSON area (3) of a volume whose data is at `offset`.
fn metadata(
    cipher: Cipher,
    sector_size: BlockSize,
    offset: u64,
    slot: u8,
    kdf: Json,
    key: &[u8],
) -> Result<Json, CryptError> {
    let (hash, salt) = (Hash::named(HASH)?, random(32)?);
    let mut digest = vec![0; hash.len];
    (hash.pbkdf2)(key, &salt, FEW_ITERATIONS, &mut digest);
    let (slot, areas) = (slot.to_string(), 2 * COPY_SIZE as u64);
    Ok(json!({
        "keyslots": { &slot: {
            "type": "luks2",
            "key_size": key.len(),
            "af": { "type": "luks1", "stripes": STRIPES, "hash": HASH },
            "area": {
                "type": "raw",
                "offset": areas.to_string(),
                "size": (key.len() * STRIPES).next_multiple_of(AREA_ALIGNMENT).to_string(),
                "encryption": cipher.to_string(),
                "key_size": key.len(),
            },
            "kdf": kdf,
        } },
        "tokens": {},
        "segments": { "0": {
            "type": "crypt",
            "offset": offset.to_string(),
            "size": "dynamic",
            "iv_tweak": "0",
            "encryption": cipher.to_string(),
            "sector_size": sector_size.bytes(),
        } },
        "digests": { "0": {
            "type": "pbkdf2",
            "keyslots": [&slot],
            "segments": ["0"],
            "hash": HASH,
            "iterations": FEW_ITERATIONS,
            "salt": BASE64_STANDARD.encode(&salt),
            "digest": BASE64_STANDARD.encode(&digest),
        } },
        "config": {
            "json_size": header::JSON_SIZE.to_string(),
            "keyslots_size": (offset - areas).to_string(),
        },
    }))
}

#[cfg(test)]
mod tests {
    use super::is_random_key;

    #[test]
    fn only_what_is_long_varied_and_not_text_counts_as_a_random_key() {
        let random: Vec<_> = (0..64_u8).map(|n| n.wrapping_mul(73)).collect();
        assert!(is_random_key(&random) && is_random_key(&random[..32]));
        let latin1 = b"the quick brown fox jumps over the lazy caf\xe9";
        let russian = "съешь же ещё этих мягких французских булок".as_bytes();
        for weak in [&random[..31], &[0xff; 64], latin1, russian] {
            assert!(!is_random_key(weak), "{weak:?}");
        }
    }
}
