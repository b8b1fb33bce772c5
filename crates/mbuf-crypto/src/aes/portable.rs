//! AES from RustCrypto, for processors that have no kernel here.

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};
use aes::{Aes128, Aes192, Aes256};

use super::{BLOCK, Block, xor};
use crate::Error;
use crate::in_out::Span;

/// How many blocks are copied out of a span at a time, for RustCrypto to work on in parallel.
pub(super) const STAGE: usize = 32;

pub(super) enum Portable {
    Aes128(Aes128),
    Aes192(Aes192),
    Aes256(Aes256),
}

impl Portable {
    pub(super) fn new(key: &[u8]) -> Result<Box<Self>, Error> {
        let cipher = match key.len() {
            16 => Aes128::new_from_slice(key).map(Self::Aes128),
            24 => Aes192::new_from_slice(key).map(Self::Aes192),
            _ => Aes256::new_from_slice(key).map(Self::Aes256),
        };
        cipher.map(Box::new).map_err(|_| Error::KeyLength(key.len()))
    }

    pub(super) fn encrypt_blocks(&self, blocks: &mut [Block]) {
        let blocks = aes::Block::cast_slice_from_core_mut(blocks);
        match self {
            Self::Aes128(cipher) => cipher.encrypt_blocks(blocks),
            Self::Aes192(cipher) => cipher.encrypt_blocks(blocks),
            Self::Aes256(cipher) => cipher.encrypt_blocks(blocks),
        }
    }

    pub(super) fn decrypt_blocks(&self, blocks: &mut [Block]) {
        let blocks = aes::Block::cast_slice_from_core_mut(blocks);
        match self {
            Self::Aes128(cipher) => cipher.decrypt_blocks(blocks),
            Self::Aes192(cipher) => cipher.decrypt_blocks(blocks),
            Self::Aes256(cipher) => cipher.decrypt_blocks(blocks),
        }
    }

    /// # Safety
    /// `span` is live, and of whole blocks.
    pub(super) unsafe fn encrypt_cbc(&self, mut chain: Block, span: Span) {
        let encrypt = |blocks: &mut [Block]| {
            for block in blocks {
                *block = xor(*block, chain);
                self.encrypt_blocks(std::slice::from_mut(block));
                chain = *block;
            }
        };
        // SAFETY: the caller's promise.
        unsafe { staged(span, encrypt) };
    }

    /// # Safety
    /// `span` is live, and of whole blocks.
    pub(super) unsafe fn decrypt_cbc(&self, mut chain: Block, span: Span) {
        let decrypt = |blocks: &mut [Block]| {
            let mut previous = [[0; BLOCK]; STAGE];
            for (previous, block) in previous.iter_mut().zip(&*blocks) {
                *previous = std::mem::replace(&mut chain, *block);
            }
            self.decrypt_blocks(blocks);
            xor_each(blocks, &previous);
        };
        // SAFETY: the caller's promise.
        unsafe { staged(span, decrypt) };
    }
}

/// Passes `span` through `transform` by way of a private copy, up to [`STAGE`] blocks at a time.
///
/// # Safety
/// `span` is live.
pub(super) unsafe fn staged(mut span: Span, mut transform: impl FnMut(&mut [Block])) {
    let mut stage = [[0; BLOCK]; STAGE];
    while span.len > 0 {
        let part = span.take(STAGE * BLOCK);
        // SAFETY: the caller's promise.
        unsafe { part.read(stage.as_flattened_mut()) };
        transform(&mut stage[..part.len.div_ceil(BLOCK)]);
        // SAFETY: the same.
        unsafe { part.write(stage.as_flattened()) };
    }
}

pub(super) fn xor_each(blocks: &mut [Block], masks: &[Block]) {
    for (block, mask) in blocks.iter_mut().zip(masks) {
        *block = xor(*block, *mask);
    }
}
