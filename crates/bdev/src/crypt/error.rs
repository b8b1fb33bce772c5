//! Why an encrypted device cannot be opened. No error holds any part of a key.

use crate::{Cipher, IoError, OpenError};

/// Why a [`Crypt`](crate::Crypt) cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum CryptError {
    #[error(
        "the key has {len} bytes, and {cipher} takes {}, {} or {}; give raw bytes, with no newline",
        cipher.key_lengths()[0], cipher.key_lengths()[1], cipher.key_lengths()[2]
    )]
    #[non_exhaustive]
    KeyLength { cipher: Cipher, len: usize },
    #[error("the two halves of the key are equal, which weakens XTS; make it from random bytes")]
    WeakKey,
    #[error("an IV offset of {0} is within a 4096-byte sector; give a multiple of 8")]
    IvOffset(u64),
    #[error(
        "the base has a LUKS header, which writing to it as a plain device would destroy; \
         open it as LUKS"
    )]
    NotPlain,
    #[error("the base has no LUKS header; check that it is the right one")]
    NotLuks,
    #[error("the making of a LUKS2 volume on the base was interrupted; create the volume again")]
    Unfinished,
    #[error("the LUKS header is damaged: {0}; try `cryptsetup repair`, or restore a backup of it")]
    Damaged(String),
    #[error("{what} is not supported; {remedy}")]
    #[non_exhaustive]
    Unsupported { what: String, remedy: &'static str },
    #[error(
        "Argon2 over {kib} KiB takes more memory than is free; free some, or add a cheaper keyslot"
    )]
    #[non_exhaustive]
    NoMemory { kib: usize },
    #[error("the key opens no keyslot; check that it is this volume's")]
    WrongKey,
    #[error("the volume has no keyslot to try; `cryptsetup luksDump` lists those that it has")]
    NoKeyslot,
    #[error("no keyslot was opened, and keyslot {slot} could not be tried: {cause}")]
    #[non_exhaustive]
    Keyslot { slot: u8, cause: Box<Self> },
    #[error("cannot read the base: {0}; check its storage")]
    Read(#[from] IoError),
    #[error("cannot write to the base: {0}; check its storage")]
    Write(IoError),
    #[error("cannot get random bytes for a key: {0}; allow the getrandom system call")]
    Random(std::io::Error),
    #[error(transparent)]
    Shape(#[from] OpenError),
}
