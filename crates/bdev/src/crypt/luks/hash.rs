//! The hash functions that a header may name.

use pbkdf2::pbkdf2_hmac;
use ripemd::Ripemd160;
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use zeroize::Zeroize;

use super::{CryptError, unknown};

#[derive(Clone, Copy)]
pub(super) struct Hash {
    /// The bytes in a digest.
    pub(super) len: usize,
    /// Replaces the start of its first argument with the digest of the other's parts.
    pub(super) digest: fn(&mut [u8], &[&[u8]]),
    /// Takes a password, a salt and a number of iterations, and fills the last.
    pub(super) pbkdf2: fn(&[u8], &[u8], u32, &mut [u8]),
}

macro_rules! hash {
    ($type:ty) => {
        Hash { len: <$type>::output_size(), digest: digest::<$type>, pbkdf2: pbkdf2_hmac::<$type> }
    };
}

impl Hash {
    pub(super) fn named(name: &str) -> Result<Self, CryptError> {
        match name.to_ascii_lowercase().as_str() {
            "ripemd160" => Ok(hash!(Ripemd160)),
            "sha1" => Ok(hash!(Sha1)),
            "sha224" => Ok(hash!(Sha224)),
            "sha256" => Ok(hash!(Sha256)),
            "sha384" => Ok(hash!(Sha384)),
            "sha512" => Ok(hash!(Sha512)),
            _ => Err(unknown("hash", name, "change to sha256 with `cryptsetup reencrypt --hash`")),
        }
    }
}

fn digest<D: Digest>(output: &mut [u8], parts: &[&[u8]]) {
    let mut digest = parts.iter().fold(D::new(), D::chain_update).finalize();
    output.iter_mut().zip(&digest).for_each(|(to, from)| *to = *from);
    digest[..].zeroize();
}
