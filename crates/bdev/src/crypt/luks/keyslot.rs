//! From a passphrase to the volume key (4.3) and back, within limits that a header cannot raise.

use std::cmp::Reverse;

use argon2::{Algorithm, Argon2, Block, Params, Version};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::hash::Hash;
use super::metadata::{Digest, Kdf, Keyslot, Volume};
use super::{CryptError, SectorKey, SetupIo, cipher_named, damaged, unknown};
use crate::HostMemory;
use crate::crypt::key::{Layout, Run};

/// Derivations take turns, since each may fill gigabytes that the others have counted as free.
/// No storage is touched under this lock.
static ARGON2_TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

type Secret = Zeroizing<Vec<u8>>;

/// The work for all keyslots together, where one pass of Argon2 over 1 KiB counts 1, and so does
/// one HMAC of PBKDF2. It is a minute or two, and cryptsetup aims a keyslot at two seconds.
const MAX_WORK: u64 = 1 << 27;

/// cryptsetup's own limits are 4 GiB and 4 lanes, and it always makes 4000 stripes.
const MAX_MEMORY_KIB: u32 = 4 << 20;
const MAX_LANES: u32 = 64;
pub(super) const STRIPES: usize = 4000;

/// The digest length of a volume converted from LUKS1. A shorter one would let wrong keys in.
const MIN_DIGEST: usize = 20;

const CHEAPER: &str = "name one keyslot, or lower its cost with `cryptsetup luksConvertKey`";
const ADD_ONE: &str = "add another keyslot with `cryptsetup luksAddKey`";

/// Tries the keyslots in cryptsetup's order, or `only` one.
pub(super) fn unlock(
    base: &mut SetupIo,
    volume: &Volume,
    only: Option<u8>,
    passphrase: &[u8],
) -> Result<Secret, CryptError> {
    let verifier = Verifier::new(&volume.digest)?;
    let mut keyslots: Vec<_> = volume.keyslots.iter().map(|(id, slot)| (*id, slot)).collect();
    keyslots.retain(|&(id, slot)| only.map_or(slot.priority != Some(0), |only| only == id));
    keyslots.sort_by_key(|(_, slot)| Reverse(slot.priority.unwrap_or(1)));

    let (mut work_left, mut failure) = (MAX_WORK, CryptError::NoKeyslot);
    for (id, slot) in keyslots {
        let candidate = ParsedKeyslot::new(slot, volume).and_then(|parsed| {
            let work = parsed.work().saturating_add(verifier.work());
            work_left = work_left.checked_sub(work).ok_or_else(|| CryptError::Unsupported {
                what: "key derivation that takes minutes".into(),
                remedy: CHEAPER,
            })?;
            parsed.candidate(base, passphrase)
        });
        failure = match (candidate, failure) {
            (Ok(key), _) if verifier.accepts(&key) => return Ok(key),
            (Err(error @ CryptError::Read(cause)), _) if cause.is_transient() => return Err(error),
            // The key may well belong to the keyslot that was not tried.
            (_, untried @ CryptError::Keyslot { .. }) => untried,
            (Ok(_), _) => CryptError::WrongKey,
            (Err(cause), _) => CryptError::Keyslot { slot: id, cause: Box::new(cause) },
        };
    }
    Err(failure)
}

/// What the area of a new volume's one keyslot holds. `stripes` are random bytes that fill it.
pub(super) fn seal(
    volume: &Volume,
    passphrase: &[u8],
    key: &[u8],
    mut stripes: Secret,
) -> Result<Secret, CryptError> {
    let (_, slot) = volume.keyslots.first().ok_or(CryptError::NoKeyslot)?;
    let parsed = ParsedKeyslot::new(slot, volume)?;
    // `AFsplit`: the last stripe is changed so that merging gives the key.
    let merged = merge(&stripes, key.len(), parsed.diffusion);
    let start = stripes.len() - key.len();
    for ((byte, merged), key) in stripes[start..].iter_mut().zip(merged.iter()).zip(key) {
        *byte ^= merged ^ key;
    }
    parsed.area_key(passphrase)?.encrypt(std::iter::once(Run::in_place(&mut stripes)));
    Ok(stripes)
}

fn pbkdf2_work(hash: Hash, iterations: u32, len: usize) -> u64 {
    u64::from(iterations) * len.div_ceil(hash.len) as u64
}

/// Checks a candidate volume key against the header's digest (3.4).
struct Verifier<'a>(&'a Digest, Hash);

impl<'a> Verifier<'a> {
    fn new(digest: &'a Digest) -> Result<Self, CryptError> {
        if digest.r#type != "pbkdf2" {
            return Err(unknown("type of digest", &digest.r#type, "use a volume of cryptsetup's"));
        }
        if digest.digest.0.len() < MIN_DIGEST {
            return Err(damaged("its digest is too short"));
        }
        Ok(Self(digest, Hash::named(&digest.hash)?))
    }

    fn work(&self) -> u64 {
        pbkdf2_work(self.1, self.0.iterations, self.0.digest.0.len())
    }

    fn accepts(&self, key: &[u8]) -> bool {
        let Self(Digest { salt, iterations, digest, .. }, hash) = self;
        let mut actual = vec![0; digest.0.len()];
        (hash.pbkdf2)(key, &salt.0, *iterations, &mut actual);
        actual.ct_eq(&digest.0).into()
    }
}

enum Derivation {
    Pbkdf2(Hash),
    Argon2(Algorithm, Params),
}

impl Derivation {
    fn new(kdf: &Kdf) -> Result<Self, CryptError> {
        let algorithm = match kdf.r#type.as_str() {
            "pbkdf2" => return Hash::named(&kdf.hash).map(Self::Pbkdf2),
            "argon2i" => Algorithm::Argon2i,
            "argon2id" => Algorithm::Argon2id,
            other => return Err(unknown("key derivation", other, ADD_ONE)),
        };
        if kdf.memory > MAX_MEMORY_KIB || kdf.cpus > MAX_LANES {
            let what = format!("Argon2 over {} KiB in {} lanes", kdf.memory, kdf.cpus);
            return Err(CryptError::Unsupported { what, remedy: CHEAPER });
        }
        let params = Params::new(kdf.memory, kdf.time, kdf.cpus, None).map_err(bad_argon2)?;
        Ok(Self::Argon2(algorithm, params))
    }
}

fn bad_argon2(error: argon2::Error) -> CryptError {
    damaged(format!("Argon2 refuses a keyslot's parameters ({error})"))
}

fn argon2_memory(blocks: usize) -> Result<Zeroizing<Vec<Block>>, CryptError> {
    let is_short =
        HostMemory::default().available().is_some_and(|bytes| bytes >> 10 < blocks as u64);
    let mut memory = Vec::new();
    if is_short || memory.try_reserve_exact(blocks).is_err() {
        return Err(CryptError::NoMemory { kib: blocks });
    }
    memory.resize(blocks, Block::new());
    Ok(Zeroizing::new(memory))
}

/// A keyslot whose parameters have been checked.
struct ParsedKeyslot<'a> {
    slot: &'a Keyslot,
    derivation: Derivation,
    cipher: crate::Cipher,
    diffusion: Hash,
    /// The bytes of the area that are in use: whole sectors.
    len: usize,
}

impl<'a> ParsedKeyslot<'a> {
    fn new(slot: &'a Keyslot, volume: &Volume) -> Result<Self, CryptError> {
        let Keyslot { r#type, area, af, kdf, key_size, .. } = slot;
        for (found, known) in [(r#type, "luks2"), (&area.r#type, "raw"), (&af.r#type, "luks1")] {
            if found != known {
                return Err(unknown("type of keyslot", found, ADD_ONE));
            }
        }
        let cipher = cipher_named(&area.encryption)?;
        if cipher.check_key_length(area.key_size).is_err()
            || volume.cipher.check_key_length(*key_size).is_err()
            || !(1..=STRIPES).contains(&af.stripes)
        {
            return Err(damaged("a keyslot has an impossible key size or number of stripes"));
        }
        let sector = Layout::default().sector_size.bytes() as usize;
        let len = (key_size * af.stripes).next_multiple_of(sector);
        let (start, end) = (area.offset.0, area.offset.0.saturating_add(area.size.0));
        if area.size.0 < len as u64 || start < volume.areas.start || end > volume.areas.end {
            return Err(damaged("a keyslot lies outside its area"));
        }
        let (derivation, diffusion) = (Derivation::new(kdf)?, Hash::named(&af.hash)?);
        Ok(Self { slot, derivation, cipher, diffusion, len })
    }

    fn work(&self) -> u64 {
        let Keyslot { kdf, area, .. } = self.slot;
        match self.derivation {
            Derivation::Pbkdf2(hash) => pbkdf2_work(hash, kdf.iterations, area.key_size),
            Derivation::Argon2(..) => u64::from(kdf.memory) * u64::from(kdf.time),
        }
    }

    /// The volume key, if the passphrase is this keyslot's.
    fn candidate(&self, base: &mut SetupIo, passphrase: &[u8]) -> Result<Secret, CryptError> {
        let Keyslot { area, af, key_size, .. } = self.slot;
        let stripes = base.read(area.offset.0, self.len)?;
        let mut stripes = Secret::new(stripes.ok_or_else(|| damaged("a keyslot is cut off"))?);
        self.area_key(passphrase)?.decrypt(Run::in_place(&mut stripes));
        Ok(merge(&stripes[..key_size * af.stripes], *key_size, self.diffusion))
    }

    fn area_key(&self, passphrase: &[u8]) -> Result<SectorKey, CryptError> {
        let Keyslot { kdf, area, .. } = self.slot;
        let mut key = Secret::new(vec![0; area.key_size]);
        match &self.derivation {
            Derivation::Pbkdf2(hash) => {
                (hash.pbkdf2)(passphrase, &kdf.salt.0, kdf.iterations, &mut key);
            }
            Derivation::Argon2(algorithm, params) => {
                let _turn = ARGON2_TURN.lock();
                let mut memory = argon2_memory(params.block_count())?;
                Argon2::new(*algorithm, Version::V0x13, params.clone())
                    .hash_password_into_with_memory(passphrase, &kdf.salt.0, &mut key, &mut *memory)
                    .map_err(bad_argon2)?;
            }
        }
        SectorKey::new(self.cipher, &key, Layout::default())
    }
}

/// `AFmerge` (LUKS1 On-Disk Format Specification, 2.4).
fn merge(stripes: &[u8], key_size: usize, hash: Hash) -> Secret {
    let (mut key, mut before) = (Secret::new(vec![0; key_size]), Secret::new(vec![0; key_size]));
    for (nth, stripe) in stripes.chunks(key_size).enumerate() {
        if nth > 0 {
            before.copy_from_slice(&key);
            let parts = key.chunks_mut(hash.len).zip(before.chunks(hash.len));
            for (index, (part, before)) in (0_u32..).zip(parts) {
                (hash.digest)(part, &[&index.to_be_bytes(), before]);
            }
        }
        key.iter_mut().zip(stripe).for_each(|(key, stripe)| *key ^= stripe);
    }
    key
}
