//! LUKS1 volumes that the real qemu-img and cryptsetup made, whole and forged.

use std::fs;

use bdev::{Bdev, Crypt};
use conformance::User;
use rig::blk::pattern;
use rig::{Cryptsetup, QemuImg};

use crate::luks2::{PASSPHRASE, Workshop, assert_refused, device};

const LEN: usize = 64 << 10;

#[test]
fn each_cipher_and_hash_of_qemu_img_is_read_and_written_as_it_does() {
    let dir = tempfile::tempdir().unwrap();
    let Some(qemu_img) = rig::require(QemuImg::new(dir.path())) else { return };
    let convert = |line: &str| {
        qemu_img.run(&format!("convert --object secret,id=s,data=sesame {line}")).unwrap();
    };
    // The daemon's tests have its defaults, and CBC with plain64 and with ESSIV.
    for options in [
        "cipher-alg=aes-128,ivgen-alg=plain,hash-alg=sha224",
        "cipher-mode=cbc,ivgen-alg=plain,ivgen-hash-alg=sha256,hash-alg=ripemd160",
    ] {
        fs::write(dir.path().join("raw"), pattern(1, 0..LEN)).unwrap();
        convert(&format!("-O luks -o key-secret=s,iter-time=1,{options} raw luks"));
        let base = device(&fs::read(dir.path().join("luks")).unwrap());
        let mut user =
            User::new(&Crypt::options().open_luks(base.clone(), b"sesame").unwrap(), true);
        assert!(user.read(0, LEN) == Ok(pattern(1, 0..LEN)), "{options}");
        user.write(0, &pattern(2, 0..LEN)).unwrap();

        let image = User::new(&*base, true).read(0, base.info().size().try_into().unwrap());
        fs::write(dir.path().join("luks"), image.unwrap()).unwrap();
        convert("--image-opts driver=luks,key-secret=s,file.filename=luks -O raw raw");
        assert!(fs::read(dir.path().join("raw")).unwrap() == pattern(2, 0..LEN), "{options}");
    }
}

#[test]
fn any_keyslot_of_cryptsetups_opens_it_and_a_hostile_header_costs_nothing() {
    let Some(shop) = Workshop::new() else { return };
    shop.format(Cryptsetup::PBKDF2, "--type luks1 -s 256");
    let image = shop.after(&format!("luksAddKey image other -d key {} -S 7", Cryptsetup::PBKDF2));
    let open = |secret| Crypt::options().open_luks(device(&image), secret).unwrap();
    let (first, last) = (open(PASSPHRASE), open(b"other"));
    assert_eq!((first.luks().unwrap().version, first.volume_key()), (1, last.volume_key()));

    let most = &[0xff; 4][..];
    for (field, offset, bytes, words) in [
        ("cipher", 8, &[0xff; 64][..], "is not supported"),
        ("hash", 72, b"md5\0", "hash \"md5\""),
        ("payload offset", 104, &[0; 4], "detached header"),
        ("payload offset", 104, &[0, 0, 0, 9], "overlaps its keyslots"),
        ("payload offset", 104, most, "data lies past"),
        ("key bytes", 108, most, "overlaps its keyslots"),
        ("key bytes", 108, &[0; 4], "impossible key size"),
        ("digest iterations", 164, most, "takes minutes"),
        ("iterations", 212, most, "takes minutes"),
        ("key material offset", 248, &[0; 4], "outside its area"),
        ("stripes", 252, most, "overlaps its keyslots"),
        ("stripes", 252, &[0; 4], "number of stripes"),
    ] {
        println!("forging the {field}");
        let mut forged = image.clone();
        forged[offset..][..bytes.len()].copy_from_slice(bytes);
        assert_refused(&forged, words);
    }
}
