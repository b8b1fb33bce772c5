//! Bad keys and lengths are typed errors, and secrets are not printed.

use mbuf_crypto::*;

use crate::cpus;

#[test]
fn keys_of_the_wrong_length_or_with_equal_halves_are_refused() {
    let raw: Vec<u8> = (0..130).collect();
    for (cpu, len) in cpus().into_iter().flat_map(|cpu| (0..130).map(move |len| (cpu, len))) {
        let aes = (![16, 24, 32].contains(&len)).then_some(Error::KeyLength(len));
        assert_eq!(AesKey::with_cpu(&raw[..len], cpu).err(), aes);
        assert_eq!(GcmKey::with_cpu(&raw[..len], cpu).err(), aes);
        let xts = (![32, 48, 64].contains(&len)).then_some(Error::XtsKeyLength(len));
        assert_eq!(XtsKey::with_cpu(&raw[..len], cpu).err(), xts);
    }
    assert_eq!(XtsKey::new(&[5; 64]).err(), Some(Error::WeakKey));
}

#[test]
fn bad_lengths_are_refused_before_anything_is_written() {
    let (aes, mac) = (AesKey::new(&[1; 16]).unwrap(), HmacKey::new(Hash::Sha1, b""));
    let xts = XtsKey::new(&[[1; 16], [2; 16]].concat()).unwrap();
    let gcm = GcmKey::new(&[1; 16]).unwrap();
    let (data, tag, iv) = (&mut [0; 40][..], &mut [0; 33], [0; 16]);

    let ragged = |len, unit| Some(Error::Ragged { len, unit });
    assert_eq!(CbcEncrypt::new(&aes, iv, &mut *data).err(), ragged(40, 16));
    assert_eq!(aes.decrypt_cbc(iv, &mut *data).err(), ragged(40, 16));
    assert_eq!(xts.encrypt(Sectors::new(32).unwrap(), &mut *data).err(), ragged(40, 32));
    let mut seal =
        |header| CbcHmacSeal::new(&aes, &mac, iv, &mut *data, header, &mut tag[..12]).err();
    assert_eq!(seal(9), ragged(31, 16));
    let short = Some(Error::ShortBuffer { len: 40, needed: 41 });
    assert_eq!(seal(41), short);
    assert_eq!(InOut::between(&[0; 41], data).err(), short);
    assert_eq!(InOut::prefix(data, 41).err(), short);

    let bad_tag = |error| matches!(error, Some(Error::TagLength { .. }));
    for len in [0, 9, 21, 33] {
        let mut verdict = Ok(());
        assert!(bad_tag(Digest::hmac(&mac, b"", &mut tag[..len]).err()));
        assert!(bad_tag(gcm.seal(&[0; 12], b"", &mut *data, &mut tag[..len]).err()));
        assert!(bad_tag(gcm.open(&[0; 12], b"", &mut *data, &tag[..len]).err()));
        assert!(bad_tag(
            CbcHmacOpen::new(&aes, &mac, iv, &mut *data, 8, &tag[..len], &mut verdict).err()
        ));
        assert_eq!(verdict, Err(Error::Forged));
    }
    for size in [0, 15, (16 << 20) + 1] {
        assert_eq!(Sectors::new(size), Err(Error::SectorSize(size)));
    }
    for depth in [0, 257] {
        assert_eq!(InOrder::<Digest>::with_depth(depth).err(), Some(Error::Depth(depth)));
    }
    assert!(data.iter().chain(&*tag).all(|&byte| byte == 0));
}

#[test]
fn a_job_of_4_gib_is_refused() {
    // Its pages are never touched, so they cost nothing.
    let mut huge = crate::memory::Fenced::new(1 << 32);
    let (aes, too_long) = (AesKey::new(&[1; 16]).unwrap(), Some(Error::TooLong(1 << 32)));
    assert_eq!(Digest::new(Hash::Sha1, huge.edge(1 << 32, true), &mut [0; 20]).err(), too_long);
    assert_eq!(CbcEncrypt::new(&aes, [0; 16], huge.edge(1 << 32, true)).err(), too_long);

    let (mac, gcm) = (HmacKey::new(Hash::Sha1, b""), GcmKey::new(&[1; 16]).unwrap());
    let (huge, tag) = (huge.edge(1 << 32, true), &mut [0; 16]);
    assert_eq!(Digest::hmac(&mac, huge, tag).err(), too_long);
    assert_eq!(CbcHmacSeal::new(&aes, &mac, [0; 16], &mut *huge, 0, tag).err(), too_long);
    assert_eq!(gcm.seal(&[0; 12], huge, &mut [0; 1][..], tag).err(), too_long);
    assert_eq!(gcm.open(&[0; 12], b"", huge, tag).err(), too_long);
}

#[test]
fn debug_output_has_no_key_and_no_data() {
    let (aes, mac) = (AesKey::new(&[1; 16]).unwrap(), HmacKey::new(Hash::Sha1, b"key"));
    let xts = XtsKey::new(&[[1; 16], [2; 16]].concat()).unwrap();
    let (gcm, data) = (GcmKey::new(&[1; 16]).unwrap(), &mut [0; 16][..]);
    let job = CbcEncrypt::new(&aes, [0; 16], data).unwrap();
    assert_eq!(
        format!("{aes:?} {mac:?} {xts:?} {gcm:?} {job:?}"),
        "AesKey { .. } HmacKey { .. } XtsKey { .. } GcmKey { .. } CbcEncrypt { .. }"
    );
}
