//! Published answers. A job's is checked alone, in a few lanes, and in every lane.

use mbuf_crypto::*;

use crate::{cpus, together};

const COPIES: [usize; 3] = [1, 3, 35];

fn hex(text: &str) -> Vec<u8> {
    let digit = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(digit).collect()
}

/// NIST SP 800-38A, F.2.
#[test]
fn cbc_gives_nists_answers() {
    let plain = hex("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51\
                     30c81c46a35ce411e5fbc1191a0a52eff69f2445df4f9b17ad2b417be66c3710");
    let iv = hex("000102030405060708090a0b0c0d0e0f").try_into().unwrap();
    let answers = [
        (
            "2b7e151628aed2a6abf7158809cf4f3c",
            "7649abac8119b246cee98e9b12e9197d5086cb9b507219ee95db113a917678b2\
             73bed6b8e3c1743b7116e69e222295163ff1caa1681fac09120eca307586e1a7",
        ),
        (
            "8e73b0f7da0e6452c810f32b809079e562f8ead2522c6b7b",
            "4f021db243bc633d7178183a9fa071e8b4d9ada9ad7dedf4e5e738763f69145a\
             571b242012fb7ae07fa9baac3df102e008b0e27988598881d920a9e64f5615cd",
        ),
        (
            "603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4",
            "f58c4c04d6e5f1ba779eabfb5f7bfbd69cfc4e967edb808d679f777bc6702c7d\
             39f23369a9d9bacfa530e26304231461b2eb05e2c39be9fcda6c19078c6a9d1b",
        ),
    ];
    for cpu in cpus() {
        for (key, cipher) in answers {
            let key = AesKey::with_cpu(&hex(key), cpu).unwrap();
            for copies in COPIES {
                let mut all = vec![plain.clone(); copies];
                together(
                    all.iter_mut().map(|data| CbcEncrypt::new(&key, iv, &mut data[..]).unwrap()),
                );
                assert_eq!(all, vec![hex(cipher); copies], "{cpu:?}");
            }
            let mut data = hex(cipher);
            key.decrypt_cbc(iv, &mut data[..]).unwrap();
            assert_eq!(data, plain, "{cpu:?}");
        }
    }
}

/// The examples of FIPS 180.
#[test]
fn hashes_give_nists_answers() {
    let long = "abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
    let answers = [
        (Hash::Sha1, "", "da39a3ee5e6b4b0d3255bfef95601890afd80709"),
        (Hash::Sha1, "abc", "a9993e364706816aba3e25717850c26c9cd0d89d"),
        (Hash::Sha1, long, "84983e441c3bd26ebaae4aa1f95129e5e54670f1"),
        (Hash::Sha256, "", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
        (Hash::Sha256, "abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
        (Hash::Sha256, long, "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"),
    ];
    for cpu in cpus() {
        for (hash, message, digest) in answers {
            for copies in COPIES {
                let mut all = vec![vec![0; hash.digest_len()]; copies];
                let job = |out| Digest::with_cpu(hash, message.as_bytes(), out, cpu).unwrap();
                together(all.iter_mut().map(Vec::as_mut_slice).map(job));
                assert_eq!(all, vec![hex(digest); copies], "{cpu:?}");
            }
        }
    }
}

/// Cases 1, 2, 5 and 6 of RFC 2202 and of RFC 4231.
#[test]
fn hmacs_give_the_rfcs_answers() {
    use Hash::*;
    let (hi, what, cut) = ("Hi There", "what do ya want for nothing?", "Test With Truncation");
    let large = "Test Using Larger Than Block-Size Key - Hash Key First";
    let answers: [(_, &[u8], _, _); 8] = [
        (Sha1, &[0x0b; 20], hi, "b617318655057264e28bc0b6fb378c8ef146be00"),
        (Sha1, b"Jefe", what, "effcdf6ae5eb2fa2d27416d5f184df9c259a7c79"),
        (Sha1, &[0x0c; 20], cut, "4c1a03424b55e07fe7f27be1"),
        (Sha1, &[0xaa; 80], large, "aa4ae5e15272d00e95705637ce8a3b55ed402112"),
        (
            Sha256,
            &[0x0b; 20],
            hi,
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7",
        ),
        (Sha256, b"Jefe", what, "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"),
        (Sha256, &[0x0c; 20], cut, "a3b6167473100ee06e0c796c2955552b"),
        (
            Sha256,
            &[0xaa; 131],
            large,
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54",
        ),
    ];
    for cpu in cpus() {
        for (hash, key, message, tag) in answers {
            let (key, tag) = (HmacKey::with_cpu(hash, key, cpu), hex(tag));
            for copies in COPIES {
                let mut all = vec![vec![0; tag.len()]; copies];
                together(
                    all.iter_mut().map(|out| Digest::hmac(&key, message.as_bytes(), out).unwrap()),
                );
                assert_eq!(all, vec![tag.clone(); copies], "{cpu:?}");
            }
        }
    }
}

/// Vectors 2, 4, 10 and 15 of IEEE 1619; of the long ones, the first and the last two blocks.
#[test]
fn xts_gives_ieees_answers() {
    let counting: Vec<u8> = (0..=255).chain(0..=255).collect();
    let answers: [(_, _, &[u8], _, _); 4] = [
        (
            "1111111111111111111111111111111122222222222222222222222222222222",
            0x33_3333_3333,
            &[0x44; 32],
            "c454185e6a16936e39334038acef838b",
            "fb186fff7480adc4289382ecd6d394f0",
        ),
        (
            "2718281828459045235360287471352631415926535897932384626433832795",
            0,
            &counting,
            "27a7479befa1d476489f308cd4cfa6e2a96e4bbe3208ff25287dd3819616e89c",
            "eb4a427d1923ce3ff262735779a418f20a282df920147beabe421ee5319d0568",
        ),
        (
            "2718281828459045235360287471352662497757247093699959574966967627\
             3141592653589793238462643383279502884197169399375105820974944592",
            0xff,
            &counting,
            "1c3b3a102f770386e4836c99e370cf9bea00803f5e482357a4ae12d414a3e63b",
            "773dad38014bd2092fa755c824bb5e54c4f36ffda9fcea70b9c6e693e148c151",
        ),
        (
            "fffefdfcfbfaf9f8f7f6f5f4f3f2f1f0bfbebdbcbbbab9b8b7b6b5b4b3b2b1b0",
            0x12_3456_789a,
            &counting[..17],
            "6c1625db4671522d3d7599601de7ca09",
            "ed",
        ),
    ];
    for cpu in cpus() {
        for (key, number, plain, start, end) in answers {
            let key = XtsKey::with_cpu(&hex(key), cpu).unwrap();
            let sectors = Sectors::new(plain.len()).unwrap().starting_at(number);
            let mut data = plain.to_vec();
            key.encrypt(sectors, &mut data[..]).unwrap();
            assert!(data.starts_with(&hex(start)) && data.ends_with(&hex(end)), "{cpu:?} {number}");
            key.decrypt(sectors, &mut data[..]).unwrap();
            assert_eq!(data, plain, "{cpu:?}");
        }
    }
}

/// Cases 1, 2, 4, 10 and 16 of the specification that McGrew and Viega gave NIST.
#[test]
fn gcm_gives_nists_answers() {
    let zeros = "00000000000000000000000000000000";
    let key = "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308";
    let (nonce, aad) = ("cafebabefacedbaddecaf888", "feedfacedeadbeeffeedfacedeadbeefabaddad2");
    let plain = "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                 1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39";
    let answers = [
        [zeros, &zeros[..24], "", "", "58e2fccefa7e3061367f1d57a4e7455a"],
        [
            zeros,
            &zeros[..24],
            "",
            zeros,
            "0388dace60b6a392f328c2b971b2fe78ab6e47d42cec13bdf53a67b21257bddf",
        ],
        [
            &key[..32],
            nonce,
            aad,
            plain,
            "42831ec2217774244b7221b784d0d49ce3aa212f2c02a4e035c17e2329aca12e\
             21d514b25466931c7d8f6a5aac84aa051ba30b396a0aac973d58e091\
             5bc94fbc3221a5db94fae95ae7121a47",
        ],
        [
            &key[..48],
            nonce,
            aad,
            plain,
            "3980ca0b3c00e841eb06fac4872a2757859e1ceaa6efd984628593b40ca1e19c\
             7d773d00c144c525ac619d18c84a3f4718e2448b2fe324d9ccda2710\
             2519498e80f1478f37ba55bd6d27618c",
        ],
        [
            key,
            nonce,
            aad,
            plain,
            "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
             8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662\
             76fc6ece0f4e1768cddf8853bb2d551b",
        ],
    ];
    for cpu in cpus() {
        for [key, nonce, aad, plain, sealed] in answers.map(|answer| answer.map(hex)) {
            let (key, nonce) = (GcmKey::with_cpu(&key, cpu).unwrap(), nonce.try_into().unwrap());
            let (mut data, mut tag) = (plain.clone(), [0; 16]);
            key.seal(&nonce, &aad, &mut data[..], &mut tag).unwrap();
            assert_eq!([&data[..], &tag].concat(), sealed, "{cpu:?}");
            key.open(&nonce, &aad, &mut data[..], &tag).unwrap();
            assert_eq!(data, plain, "{cpu:?}");
        }
    }
}
