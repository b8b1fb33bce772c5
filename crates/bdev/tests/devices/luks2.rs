//! LUKS2 volumes that the real cryptsetup made, whole, damaged and forged.

use std::fs;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Cipher, Crypt, CryptError, Ram, Split};
use conformance::User;
use rig::Cryptsetup;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::layers::ram;

pub(crate) const PASSPHRASE: &[u8] = b"open\0sesame\n";
const DATA: usize = Cryptsetup::DATA_OFFSET;
const LEN: usize = 64 << 10;
/// The size of each copy of the header, and the places of its fields.
const COPY: usize = 16 << 10;
const SEQUENCE: usize = 16;
const CHECKSUM: usize = 448;
const JSON: usize = 4096;

pub(crate) struct Workshop {
    cryptsetup: Cryptsetup,
    dir: TempDir,
}

impl Workshop {
    pub(crate) fn new() -> Option<Self> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("key"), PASSPHRASE).unwrap();
        fs::write(dir.path().join("other"), "other").unwrap();
        Some(Self { cryptsetup: rig::require(Cryptsetup::new(dir.path()))?, dir })
    }

    pub(crate) fn format(&self, kdf: &str, options: &str) -> Vec<u8> {
        self.cryptsetup.format("image", LEN, &format!("-d key {kdf} {options}")).unwrap();
        self.image()
    }

    pub(crate) fn after(&self, line: &str) -> Vec<u8> {
        self.cryptsetup.run(line).unwrap();
        self.image()
    }

    fn image(&self) -> Vec<u8> {
        fs::read(self.dir.path().join("image")).unwrap()
    }
}

pub(crate) fn device(image: &[u8]) -> Arc<Ram> {
    let base = ram(image.len() as u64);
    User::new(&*base, true).write(0, image).unwrap();
    base
}

fn open(image: &[u8], passphrase: &[u8]) -> Result<Crypt, CryptError> {
    Crypt::options().open_luks2(device(image), passphrase)
}

#[track_caller]
pub(crate) fn assert_refused(image: &[u8], words: &str) {
    let message = open(image, PASSPHRASE).unwrap_err().to_string();
    assert!(message.contains(words) && message.len() < 400, "{words:?} is not in: {message}");
}

/// Rewrites a copy of the header as anyone could, with `value` at the JSON pointer `place`.
fn forge(copy: &mut [u8], place: &str, value: &Json) {
    let text = copy[JSON..COPY].split(|&byte| byte == 0).next().unwrap();
    let mut metadata: Json = serde_json::from_slice(text).unwrap();
    let (parent, key) = place.rsplit_once('/').unwrap();
    metadata.pointer_mut(parent).unwrap()[key] = value.clone();
    let text = metadata.to_string();
    copy[JSON..COPY].fill(0);
    copy[JSON..][..text.len()].copy_from_slice(text.as_bytes());
    copy[SEQUENCE + 7] += 1;
    copy[CHECKSUM..][..64].fill(0);
    let checksum = Sha256::digest(&copy[..COPY]);
    copy[CHECKSUM..][..32].copy_from_slice(&checksum);
}

fn forged(image: &[u8], place: &str, value: &Json) -> Vec<u8> {
    let mut image = image.to_vec();
    forge(&mut image, place, value);
    image
}

/// What `volume` writes, a plain device reads with the volume key.
#[track_caller]
fn assert_is_plain(volume: &Crypt, base: Arc<Ram>, key: &[u8], offset: usize, iv_offset: u64) {
    User::new(volume, true).write(4096, &[9; 8192]).unwrap();
    let data = Arc::new(Split::new(base, offset as u64, None).unwrap());
    let options = Crypt::options().sector_size(volume.sector_size()).iv_offset(iv_offset);
    let plain = options.open(data, volume.cipher(), key).unwrap();
    assert_eq!(User::new(&plain, true).read(4096, 8192), Ok(vec![9; 8192]));
}

#[test]
fn each_kdf_hash_and_cipher_gives_the_volume_key_and_refuses_a_wrong_key() {
    let Some(shop) = Workshop::new() else { return };
    let argon2 = |kind| format!("--pbkdf {kind} --pbkdf-force-iterations 4 --pbkdf-memory 100");
    let (xts, cbc) = (Cipher::AesXtsPlain64, Cipher::AesCbcEssivSha256);
    for (kdf, cipher, key_len, sector, more) in [
        (argon2("argon2id"), xts, 64, 4096, ""),
        (argon2("argon2i"), cbc, 32, 512, "--pbkdf-parallel 1 --hash sha384"),
        (Cryptsetup::PBKDF2.into(), cbc, 24, 4096, "--hash sha1 --luks2-metadata-size 64k"),
        (Cryptsetup::PBKDF2.into(), xts, 32, 512, "--hash sha512"),
    ] {
        let key: Vec<u8> = (0..key_len).collect();
        fs::write(shop.dir.path().join("volume"), &key).unwrap();
        let bits = 8 * key.len();
        let options = format!("-c {cipher} -s {bits} --sector-size {sector} {more}");
        let image = shop.format(&kdf, &format!("--volume-key-file volume {options}"));

        let base = device(&image);
        let volume = Crypt::options().open_luks2(base.clone(), PASSPHRASE).unwrap();
        let shape = (volume.cipher(), volume.info().block_size().bytes(), volume.info().size());
        assert_eq!(shape, (cipher, sector, LEN as u64));
        assert!(!volume.header_is_damaged());
        assert_is_plain(&volume, base.clone(), &key, DATA, 0);
        assert!(User::new(&*base, true).read(0, DATA).unwrap() == image[..DATA]);
        assert!(matches!(open(&image, b"open\0sesame"), Err(CryptError::WrongKey)));
    }
}

#[test]
fn a_segments_offset_size_and_iv_tweak_are_heeded() {
    let Some(shop) = Workshop::new() else { return };
    let key: Vec<u8> = (0..64).collect();
    fs::write(shop.dir.path().join("volume"), &key).unwrap();
    let mut image = shop.format(Cryptsetup::PBKDF2, "--volume-key-file volume");
    for (key, value) in [("offset", DATA + 8192), ("size", 16384), ("iv_tweak", 80)] {
        forge(&mut image, &format!("/segments/0/{key}"), &value.to_string().into());
    }
    let base = device(&image);
    let volume = Crypt::options().open_luks2(base.clone(), PASSPHRASE).unwrap();
    volume.refresh().unwrap();
    assert_eq!(volume.info().size(), 16384);
    assert_is_plain(&volume, base, &key, DATA + 8192, 80);
}

#[test]
fn any_keyslot_opens_it_unless_it_is_ignored_unbound_or_gone() {
    let Some(shop) = Workshop::new() else { return };
    let kdf = Cryptsetup::PBKDF2;
    shop.format(kdf, "");
    let image = shop.after(&format!("luksAddKey image other -d key {kdf} --new-key-slot 7"));
    assert!(open(&image, b"other").is_ok() && open(&image, PASSPHRASE).is_ok());
    let costly = forged(&image, "/keyslots/0/kdf/iterations", &u32::MAX.into());
    assert!(open(&costly, b"other").is_ok());

    let image = shop.after("config image --key-slot 7 --priority ignore");
    let by_slot = |slot| Crypt::options().key_slot(slot).open_luks2(device(&image), b"other");
    assert!(matches!(open(&image, b"other"), Err(CryptError::WrongKey)));
    assert!(by_slot(7).is_ok());
    assert!(matches!(by_slot(0), Err(CryptError::WrongKey)));
    assert!(matches!(by_slot(1), Err(CryptError::NoKeyslot)));

    shop.after("luksKillSlot image 7 -d key");
    let image = shop.after(&format!("luksAddKey image other --unbound -s 512 {kdf}"));
    assert!(matches!(open(&image, b"other"), Err(CryptError::WrongKey)));
}

#[test]
fn the_newer_intact_copy_of_the_header_counts() {
    let Some(shop) = Workshop::new() else { return };
    let image = shop.format(Cryptsetup::PBKDF2, "");
    for copy in [0, COPY] {
        let mut newer = image.clone();
        forge(&mut newer[copy..], "/segments/0/size", &"8192".into());
        assert_eq!(open(&newer, PASSPHRASE).unwrap().info().size(), 8192);
        for place in [0, 8, JSON + 9] {
            let mut torn = newer.clone();
            torn[copy + place] ^= 1;
            let volume = open(&torn, PASSPHRASE).unwrap();
            assert_eq!((volume.info().size(), volume.header_is_damaged()), (LEN as u64, true));
        }
    }
    let mut ruined = image;
    for copy in [0, COPY] {
        ruined[copy + JSON] ^= 1;
    }
    assert_refused(&ruined, "neither copy is intact");
    assert_refused(&ruined[..1024], "neither copy is intact");
    assert_refused(&[0; 4096], "no LUKS header");
}

#[test]
fn what_is_not_served_is_refused_by_name() {
    let Some(shop) = Workshop::new() else { return };
    let kdf = Cryptsetup::PBKDF2;
    shop.format(kdf, "--type luks1 -s 256");
    let converted = shop.after("convert image --type luks2");
    assert_eq!(open(&converted, PASSPHRASE).unwrap().sector_size(), BlockSize::B512);

    assert_refused(&shop.format(kdf, "-c aes-cbc-benbi"), "cipher \"aes-cbc-benbi\" is not");
    assert_refused(&shop.format(kdf, "--sector-size 1024"), "sector size of 1024 is not");
    let image = shop.format(kdf, "");
    assert_refused(&image[..DATA], "data lies past");
    let line = format!("reencrypt image --init-only --force-offline-reencrypt -d key {kdf}");
    assert_refused(&shop.after(&line), "being re-encrypted");
}

#[test]
fn a_hostile_header_is_refused_before_it_costs_anything() {
    let Some(shop) = Workshop::new() else { return };
    let image = shop.format("--pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 64", "");
    let (most, huge) = (json!(u32::MAX), json!(u64::MAX.to_string()));
    for (place, value, words) in [
        ("/config/requirements", json!({ "mandatory": ["opal\n"] }), r#"requirement "opal\n""#),
        ("/config/keyslots_size", huge.clone(), "data overlaps its keyslots"),
        ("/segments/0/integrity", json!({ "type": "hmac(sha256)" }), "integrity protection"),
        ("/segments/0/encryption", json!("cipher_null-ecb"), "cipher \"cipher_null-ecb\""),
        ("/segments/0/encryption", json!("x".repeat(5000)), "cipher \"xxx"),
        ("/segments/0/type", json!("linear"), "segment \"linear\""),
        ("/segments/0/offset", json!("0"), "detached header"),
        ("/segments/0/offset", json!("32768"), "data overlaps its keyslots"),
        ("/segments/0/size", huge.clone(), "data lies past"),
        ("/segments/0/iv_tweak", json!("3"), "multiple of 8"),
        ("/segments/1", json!({ "type": "linear", "offset": "0", "size": "0" }), "2 segments"),
        ("/segments/300", json!({}), "not valid"),
        ("/digests/0/digest", json!(""), "digest is too short"),
        ("/digests/0/segments", json!([]), "has no digest"),
        ("/digests/0/iterations", most.clone(), "takes minutes"),
        ("/digests/0/hash", json!("whirlpool"), "hash \"whirlpool\""),
        ("/keyslots/0/kdf/memory", most.clone(), "Argon2 over 4294967295 KiB"),
        ("/keyslots/0/kdf/time", most.clone(), "takes minutes"),
        ("/keyslots/0/kdf/cpus", most.clone(), "4294967295 lanes"),
        ("/keyslots/0/kdf/cpus", json!(0), "Argon2 refuses"),
        ("/keyslots/0/kdf/salt", json!(""), "Argon2 refuses"),
        ("/keyslots/0/kdf/salt", json!("A".repeat(4000)), "at most 64 bytes"),
        ("/keyslots/0/kdf/type", json!("scrypt"), "derivation \"scrypt\""),
        ("/keyslots/0/af/stripes", most.clone(), "number of stripes"),
        ("/keyslots/0/af/stripes", json!(0), "number of stripes"),
        ("/keyslots/0/key_size", json!(u64::MAX), "impossible key size"),
        ("/keyslots/0/area/key_size", json!(0), "impossible key size"),
        ("/keyslots/0/area/offset", huge, "outside its area"),
        ("/keyslots/0/area/size", json!("512"), "outside its area"),
        ("/keyslots", json!({}), "no keyslot to try"),
    ] {
        assert_refused(&forged(&image, place, &value), words);
    }
}

#[test]
fn a_luks_header_on_the_base_bars_plain_and_one_from_the_guest_does_not() {
    let Some(shop) = Workshop::new() else { return };
    let key: Vec<u8> = (0..32).collect();
    let plain = |base| Crypt::options().open(base, Cipher::AesXtsPlain64, &key);
    let luks1 = shop.format(Cryptsetup::PBKDF2, "--type luks1 -s 256");
    let luks2 = shop.format(Cryptsetup::PBKDF2, "");
    let only_secondary = [&[0; COPY], &luks2[COPY..]].concat();
    for image in [&luks1, &luks2, &only_secondary] {
        assert!(matches!(plain(device(image)), Err(CryptError::NotPlain)));
    }

    let base = ram(luks2.len() as u64);
    User::new(&plain(base.clone()).unwrap(), true).write(0, &luks2).unwrap();
    assert!(User::new(&plain(base).unwrap(), true).read(0, luks2.len()) == Ok(luks2));
}
