//! The right answers, from crates that share no mode's code with ours.

use aes::cipher::{BlockCipherEncrypt, BlockModeEncrypt, KeyInit, KeyIvInit, consts::U12};
use aes_gcm::{AeadInOut, AesGcm};
use hmac::{Hmac, Mac};
use mbuf_crypto::Hash;
use sha1::{Digest, Sha1};
use sha2::Sha256;
use xts_mode::{Xts128, get_tweak_default};

macro_rules! with_aes {
    ($key:expr, $aes:ident => $body:expr) => {
        match $key.len() {
            16 => with_aes!(@ Aes128, $aes => $body),
            24 => with_aes!(@ Aes192, $aes => $body),
            _ => with_aes!(@ Aes256, $aes => $body),
        }
    };
    (@ $size:ident, $aes:ident => $body:expr) => {{
        type $aes = aes::$size;
        $body
    }};
}

pub(crate) fn ecb(key: &[u8], plain: &[u8]) -> Vec<u8> {
    let mut data = plain.to_vec();
    let (blocks, _) = aes::Block::slice_as_chunks_mut(&mut data);
    with_aes!(key, Aes => Aes::new_from_slice(key).unwrap().encrypt_blocks(blocks));
    data
}

pub(crate) fn cbc(key: &[u8], iv: [u8; 16], plain: &[u8]) -> Vec<u8> {
    let mut data = plain.to_vec();
    let (blocks, _) = aes::Block::slice_as_chunks_mut(&mut data);
    with_aes!(key, Aes => {
        cbc::Encryptor::<Aes>::new_from_slices(key, &iv).unwrap().encrypt_blocks(blocks)
    });
    data
}

pub(crate) fn xts(key: &[u8], number: u64, sector: &[u8]) -> Vec<u8> {
    let mut data = sector.to_vec();
    let (first, second) = key.split_at(key.len() / 2);
    with_aes!(first, Aes => {
        let [first, second] = [first, second].map(|half| Aes::new_from_slice(half).unwrap());
        Xts128::new(first, second).encrypt_sector(&mut data, get_tweak_default(number.into()));
    });
    data
}

pub(crate) fn gcm(key: &[u8], nonce: [u8; 12], aad: &[u8], plain: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let mut data = plain.to_vec();
    let tag = with_aes!(key, Aes => {
        let cipher = AesGcm::<Aes, U12>::new_from_slice(key).unwrap();
        cipher.encrypt_inout_detached(&nonce.into(), aad, data.as_mut_slice().into()).unwrap()
    });
    (data, tag.to_vec())
}

pub(crate) fn digest(hash: Hash, message: &[u8]) -> Vec<u8> {
    match hash {
        Hash::Sha1 => Sha1::digest(message).to_vec(),
        _ => Sha256::digest(message).to_vec(),
    }
}

pub(crate) fn hmac(hash: Hash, key: &[u8], message: &[u8]) -> Vec<u8> {
    fn of<M: Mac + KeyInit>(key: &[u8], message: &[u8]) -> Vec<u8> {
        M::new_from_slice(key).unwrap().chain_update(message).finalize().into_bytes().to_vec()
    }
    match hash {
        Hash::Sha1 => of::<Hmac<Sha1>>(key, message),
        _ => of::<Hmac<Sha256>>(key, message),
    }
}
