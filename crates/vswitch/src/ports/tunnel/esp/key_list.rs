//! The keys, as text: `FROM TO SPI KEY [HMAC_KEY]` on each line, so that all hosts can have one list.
//!
//! No message quotes the text, since a word in the wrong place may be a key.

use std::collections::HashMap;
use std::net::IpAddr;

use mbuf_crypto::{AesKey, Digest, GcmKey, Hash, HmacKey, Job};
use zeroize::Zeroizing;

use super::record::Owner;
use super::{Association, Cipher, Keys, SALT_BYTES};
use crate::tunnel::{Esp, TunnelError};

/// Lower SPIs are reserved (RFC 4303, 2.1).
const FIRST_SPI: u32 = 256;

/// The most keys each way for one peer. Replacing one takes two.
const MAX_KEYS: usize = 4;

/// The text that a key signs to get its fingerprint.
const FINGERPRINT_LABEL: &[u8] = b"vhost-target esp key";

/// A key from or to one of the peers.
pub(crate) struct Key {
    pub(super) line: usize,
    pub(super) owner: Owner,
    pub(super) peer: usize,
    pub(super) association: Association,
}

/// Checks all lines, and returns those between `local` and `peers`, in their order.
pub(crate) fn parse(
    esp: &Esp<'_>,
    local: IpAddr,
    peers: &[IpAddr],
) -> Result<Vec<Key>, TunnelError> {
    let (mut keys, mut fingerprints, mut spis) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut counts = HashMap::<_, usize>::new();
    for (line, text) in lines(esp) {
        let refuse = |cause| TunnelError::Key { line, cause };
        if text.trim_ascii().is_empty() {
            continue;
        }
        let (owner, to, association) = parse_line(text, esp).map_err(refuse)?;
        if let Some(first) = fingerprints.insert(owner.fingerprint, line) {
            let cause = format!("the key is that of line {first}; each direction needs its own");
            return Err(refuse(cause));
        }
        if let Some(first) = spis.insert((to, association.spi), line) {
            let cause = format!("line {first} has the same SPI to {to}; give each key its own");
            return Err(refuse(cause));
        }
        let is_other_end =
            |&peer: &IpAddr| [(local, peer), (peer, local)].contains(&(owner.sender, to));
        let Some(peer) = peers.iter().position(is_other_end) else { continue };
        let count = counts.entry((owner.sender, to)).or_default();
        *count += 1;
        if *count > MAX_KEYS {
            let from = owner.sender;
            return Err(refuse(format!(
                "there are over {MAX_KEYS} keys from {from} to {to}; remove old ones"
            )));
        }
        keys.push(Key { line, owner, peer, association });
    }
    let mut needed = peers.iter().flat_map(|&peer| [(local, peer), (peer, local)]);
    match needed.find(|ends| !counts.contains_key(ends)) {
        Some((from, to)) => Err(TunnelError::NoKey { from, to }),
        None => Ok(keys),
    }
}

/// The numbered lines, without their comments.
fn lines<'a>(esp: &Esp<'a>) -> impl Iterator<Item = (usize, &'a [u8])> {
    let text = esp.keys.strip_prefix("\u{feff}".as_bytes()).unwrap_or(esp.keys);
    let uncommented = |line: &'a [u8]| line.split(|&byte| byte == b'#').next().unwrap_or_default();
    (1..).zip(text.split(|&byte| byte == b'\n').map(uncommented))
}

/// The lines of `keys` alone, so that no other hosts' keys are kept in memory.
pub(super) fn text_of(esp: &Esp<'_>, keys: &[Key]) -> Zeroizing<Vec<u8>> {
    let is_used = |(line, _): &(usize, _)| keys.binary_search_by_key(line, |key| key.line).is_ok();
    let used: Vec<_> = lines(esp).filter(is_used).map(|(_, text)| text).collect();
    Zeroizing::new(used.join(&b'\n'))
}

fn parse_line(text: &[u8], esp: &Esp<'_>) -> Result<(Owner, IpAddr, Association), String> {
    let hash = esp.cipher.hash();
    let text = str::from_utf8(text).unwrap_or_default();
    let words: Vec<_> = text.split_ascii_whitespace().take(6).collect();
    let (from, to, spi, key, mac) = match (&words[..], hash) {
        (&[from, to, spi, key], None) => (from, to, spi, key, None),
        (&[from, to, spi, key, mac], Some(hash)) => (from, to, spi, key, Some((mac, hash))),
        (_, None) => return Err("for AES-GCM, write FROM TO SPI KEY".into()),
        (_, Some(_)) => return Err("for AES-CBC, write FROM TO SPI KEY HMAC_KEY".into()),
    };
    let (Ok(sender), Ok(to)) = (from.parse(), to.parse()) else {
        return Err("start it with two IP addresses: the sender's and the receiver's".into());
    };
    let spi =
        spi.strip_prefix("0x").map_or_else(|| spi.parse(), |hex| u32::from_str_radix(hex, 16));
    let spi = spi.ok().filter(|&spi| spi >= FIRST_SPI);
    let spi =
        spi.ok_or(format!("give an SPI from {FIRST_SPI} to {}, or in hex after 0x", u32::MAX))?;

    let salt_len = if esp.cipher == Cipher::AesGcm { SALT_BYTES } else { 0 };
    let secret = Secret::decode(key, "key", &[16, 24, 32].map(|len| len + salt_len))?;
    let (aes, salt) = secret.bytes().split_at(secret.len - salt_len);
    let keys = match mac {
        None => {
            let salt = Zeroizing::new(salt.try_into().unwrap_or_default());
            GcmKey::new(aes).map(|key| Keys::Gcm(key, salt))
        }
        Some((mac, hash)) => {
            let mac = Secret::decode(mac, "HMAC key", &[hash.digest_len()])?;
            AesKey::new(aes).map(|key| Keys::Cbc(key, HmacKey::new(hash, mac.bytes())))
        }
    };
    let keys = keys.map_err(|error| error.to_string())?;

    // The fingerprint is of the AES key alone, so that with another salt, SPI or cipher it is still
    // the same key.
    let (mut fingerprint, signer) = ([0; 16], HmacKey::new(Hash::Sha256, aes));
    Digest::hmac(&signer, FINGERPRINT_LABEL, &mut fingerprint).map_err(|e| e.to_string())?.run();
    let association = Association { spi, cipher: esp.cipher, is_extended: esp.is_extended, keys };
    Ok((Owner { fingerprint, sender }, to, association))
}

/// A key's bytes, decoded in place, so that no copy is left behind.
struct Secret {
    bytes: Zeroizing<[u8; 32 + SALT_BYTES]>,
    len: usize,
}

impl Secret {
    fn decode(word: &str, what: &str, lengths: &[usize]) -> Result<Self, String> {
        let digits = word.strip_prefix("0x").unwrap_or(word);
        let mut secret = Self { bytes: Zeroizing::new([0; _]), len: digits.len() / 2 };
        let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        if !is_hex || !digits.len().is_multiple_of(2) || !lengths.contains(&secret.len) {
            let all: Vec<_> = lengths.iter().map(usize::to_string).collect();
            return Err(format!(
                "the {what} must be {} bytes in hex; `openssl rand -hex {}` makes one",
                all.join(" or "),
                lengths[0]
            ));
        }
        for (nth, byte) in secret.bytes[..secret.len].iter_mut().enumerate() {
            *byte = u8::from_str_radix(&digits[2 * nth..][..2], 16).unwrap_or_default();
        }
        Ok(secret)
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
