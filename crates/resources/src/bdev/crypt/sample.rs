//! What can be told of a disk that has no header, from a few of its sectors.

use std::collections::BTreeMap;
use std::sync::Arc;

use bdev::{Crypt, IoError, SetupIo, Signature};
use mbuf_crypto::AesKey;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::base::Base;

const SECTOR: usize = 512;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Sample {
    /// The offset of a sector that is not blank, if one was found.
    pub(super) data_at: Option<u64>,
    /// The start of the SHA-256 of each sector that looks like ciphertext, by its offset.
    pub(super) sectors: BTreeMap<u64, String>,
    /// Whether any sector decrypts to something other than noise.
    pub(super) is_legible: bool,
    /// What the base is seen to hold without the key.
    pub(super) signature: Option<String>,
}

/// The sampled offsets. They do not depend on the size, and most lie where disks are always
/// written.
fn offsets(size: u64) -> impl Iterator<Item = u64> {
    let powers = (SECTOR.ilog2()..u64::BITS).map(|power| 1 << power);
    [0].into_iter().chain(powers).take_while(move |&offset| offset < size)
}

/// Of 512 random bytes about 221 differ, and none comes more than about 7 times. Ciphertext
/// misses these bounds less than once in 10^14 sectors.
fn is_noise(sector: &[u8]) -> bool {
    let mut counts = [0_u16; 256];
    sector.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    counts.iter().filter(|&&count| count > 0).count() >= 180 && counts.iter().all(|&it| it < 24)
}

/// What `start` is the start of. Ciphertext has a short magic number now and then, so sectors
/// that look like noise are left out.
pub(super) fn signature(mut start: Vec<u8>) -> Option<String> {
    start.chunks_mut(SECTOR).filter(|sector| is_noise(sector)).for_each(|sector| sector.fill(0));
    Signature::find(&start).map(|found| found.description().to_owned())
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Sample {
    /// `hints` are more places where data may be.
    pub(super) fn take(
        base: &Base,
        crypt: &Arc<Crypt>,
        hints: [Option<u64>; 2],
    ) -> Result<Self, IoError> {
        let mut stored = SetupIo::new(base.stored.clone())?;
        let mut ciphertext = SetupIo::new(base.bdev.clone())?;
        let mut plaintext = SetupIo::new(crypt.clone())?;
        let size = base.bdev.info().size();
        let span = usize::try_from(size).map_or(Signature::SPAN, |it| it.min(Signature::SPAN));
        let start = ciphertext.read(0, span)?.unwrap_or_default();
        let mut sample = Self { signature: signature(start), ..Self::default() };
        for offset in offsets(size).chain(hints.into_iter().flatten()) {
            match stored.read(offset, SECTOR) {
                Ok(Some(sector)) if sector != [0; SECTOR] => {}
                Err(error) if error.is_transient() || error.is_exhaustion() => return Err(error),
                // One bad sector must not keep the rest of the disk from being served.
                _ => continue,
            }
            sample.data_at.get_or_insert(offset);
            if let Some(sector) = ciphertext.read(offset, SECTOR)?.filter(|it| is_noise(it)) {
                sample.sectors.insert(offset, hex(&Sha256::digest(sector)[..8]));
                sample.is_legible = sample.is_legible
                    || plaintext.read(offset, SECTOR)?.is_some_and(|sector| !is_noise(&sector));
            }
        }
        Ok(sample)
    }

    /// Whether both samples are of one disk, or of copies of one.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.sectors.iter().any(|(offset, hash)| other.sectors.get(offset) == Some(hash))
    }

    /// Whether SPDK's software module has encrypted any sampled sector with this XTS key. That
    /// module has the block's number in the upper half of the tweak, so only block 0 reads rightly.
    pub(super) fn is_of_spdk(&self, base: &Base, key: &[u8]) -> Result<bool, IoError> {
        let mut ciphertext = SetupIo::new(base.bdev.clone())?;
        for &offset in self.sectors.keys().filter(|&&offset| offset > 0) {
            let sector = ciphertext.read(offset, SECTOR)?.unwrap_or_default();
            let is_legible = |block_size| {
                let tweak = u128::from(offset / block_size) << u64::BITS;
                offset % block_size == 0
                    && decrypt_xts(key, tweak, &sector).is_some_and(|it| !is_noise(&it))
            };
            if [512, 4096].into_iter().any(is_legible) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// IEEE 1619, 5.4, for a tweak of 128 bits, which the data path's kernels do not take.
fn decrypt_xts(key: &[u8], tweak: u128, ciphertext: &[u8]) -> Option<Vec<u8>> {
    let (data_key, tweak_key) = key.split_at(key.len() / 2);
    let (data_key, mut mask) = (AesKey::new(data_key).ok()?, [tweak.to_le_bytes()]);
    AesKey::new(tweak_key).ok()?.encrypt_blocks(&mut mask);
    let (mut mask, mut plaintext) = (u128::from_le_bytes(mask[0]), Vec::new());
    for &block in ciphertext.as_chunks().0 {
        let mut block = (u128::from_le_bytes(block) ^ mask).to_le_bytes();
        data_key.decrypt_cbc(mask.to_le_bytes(), &mut block[..]).ok()?;
        plaintext.extend(block);
        mask = (mask << 1) ^ ((mask >> 127) * 0x87);
    }
    Some(plaintext)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_magic_number_counts_in_plaintext_and_not_in_noise() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut start = vec![0; Signature::SPAN];
        for is_random in [false, true] {
            if is_random {
                rng.fill(&mut start);
            }
            start[..4].copy_from_slice(b"XFSB");
            assert_eq!(signature(start.clone()).is_none(), is_random);
        }
    }
}
