//! The modes that need no scheduler agree with RustCrypto, at every length around their strides.

use fastrand::Rng;
use mbuf_crypto::*;

use crate::{KEY_LENS, array, bytes, cpus, oracle};

/// What `cipher` makes of `input`, which must be the same in place and out of place.
fn output_of(input: &[u8], mut cipher: impl FnMut(InOut<'_>) -> Result<(), Error>) -> Vec<u8> {
    let (mut in_place, mut apart) = (input.to_vec(), vec![0xee; input.len() + 70]);
    cipher(in_place.as_mut_slice().into()).unwrap();
    cipher(InOut::between(input, &mut apart[1..]).unwrap()).unwrap();
    assert_eq!(apart, [&[0xee], &in_place[..], &[0xee; 69]].concat());
    in_place
}

#[test]
fn single_blocks_and_cbc_decryption_agree() {
    let rng = &mut Rng::with_seed(1);
    for (key_len, blocks) in KEY_LENS.into_iter().flat_map(|len| (0..=70).map(move |n| (len, n))) {
        let (raw, iv, plain) = (bytes(rng, key_len), array(rng), bytes(rng, blocks * 16));
        let (ecb, cbc) = (oracle::ecb(&raw, &plain), oracle::cbc(&raw, iv, &plain));
        for cpu in cpus() {
            let (key, mut data) = (AesKey::with_cpu(&raw, cpu).unwrap(), plain.clone());
            key.encrypt_blocks(data.as_chunks_mut().0);
            assert_eq!(data, ecb, "{cpu:?}");
            assert_eq!(output_of(&cbc, |data| key.decrypt_cbc(iv, data)), plain, "{cpu:?}");
        }
    }
}

#[test]
fn xts_agrees_for_any_size_count_and_numbering_of_sectors() {
    let rng = &mut Rng::with_seed(2);
    let sizes = (16..50).chain((4..70).map(|blocks| blocks * 16)).map(|size| (size, size % 3 + 1));
    let runs = (0..=18).map(|count| (512, count)).chain([(4096, 1), (4096, 3), (520, 2), (16, 70)]);
    for (index, (size, count)) in sizes.chain(runs).enumerate() {
        let (raw, plain) = (bytes(rng, 2 * KEY_LENS[index % 3]), bytes(rng, size * count));
        let first = [rng.u64(..), u64::MAX - 1, u32::MAX.into()][rng.usize(..3)];
        let step = [1, 8][rng.usize(..2)];
        let numbered = plain.chunks(size).zip((0..).map(|n: u64| first.wrapping_add(n * step)));
        let cipher: Vec<_> = numbered.flat_map(|(one, n)| oracle::xts(&raw, n, one)).collect();
        let sectors = Sectors::new(size).unwrap().starting_at(first).step_by(step);
        for cpu in cpus() {
            let key = XtsKey::with_cpu(&raw, cpu).unwrap();
            assert_eq!(output_of(&plain, |data| key.encrypt(sectors, data)), cipher, "{cpu:?}");
            assert_eq!(output_of(&cipher, |data| key.decrypt(sectors, data)), plain, "{cpu:?}");
        }
    }
}

#[test]
fn gcm_agrees_for_any_length_of_data_header_and_tag() {
    let rng = &mut Rng::with_seed(3);
    // The last one carries out of the counter's low byte.
    for len in (0..=140).chain((141..1100).step_by(7)).chain([256, 512, 1024, 1420, 1536, 9000]) {
        let (raw, nonce, plain) = (bytes(rng, KEY_LENS[len % 3]), array(rng), bytes(rng, len));
        let aad_len = if len % 5 == 0 { rng.usize(..1200) } else { rng.usize(..=33) };
        let (aad, tag_len) = (bytes(rng, aad_len), [8, 12, 13, 14, 15, 16][rng.usize(..6)]);
        let (cipher, whole) = oracle::gcm(&raw, nonce, &aad, &plain);
        for cpu in cpus() {
            let (key, mut tag) = (GcmKey::with_cpu(&raw, cpu).unwrap(), vec![0; tag_len]);
            let sealed = output_of(&plain, |data| key.seal(&nonce, &aad, data, &mut tag));
            assert_eq!(
                (&sealed, &tag[..]),
                (&cipher, &whole[..tag_len]),
                "{cpu:?} {len} {aad_len}"
            );
            assert_eq!(output_of(&cipher, |data| key.open(&nonce, &aad, data, &tag)), plain);
        }
    }
}

/// The longest header that joins the data's first run, and the longest run, take every power of the key.
#[test]
fn gcm_agrees_where_a_header_and_data_fill_a_run() {
    let rng = &mut Rng::with_seed(4);
    let (raw, nonce) = (bytes(rng, 16), array(rng));
    let lens = [0, 127, 128, 255, 256, 511, 512, 1023];
    for (aad_len, len) in [47, 48, 49, 512, 513].into_iter().flat_map(|a| lens.map(|n| (a, n))) {
        let (aad, plain) = (bytes(rng, aad_len), bytes(rng, len));
        let expected = oracle::gcm(&raw, nonce, &aad, &plain);
        for cpu in cpus() {
            let (key, mut tag) = (GcmKey::with_cpu(&raw, cpu).unwrap(), vec![0; 16]);
            let sealed = output_of(&plain, |data| key.seal(&nonce, &aad, data, &mut tag));
            assert_eq!((sealed, tag), expected, "{cpu:?} {len} {aad_len}");
        }
    }
}

#[test]
fn gcm_refuses_a_change_to_any_byte_and_releases_nothing() {
    for cpu in cpus() {
        let key = GcmKey::with_cpu(&[9; 16], cpu).unwrap();
        let mut packet = [0x5a; 12 + 8 + 75 + 12];
        let [nonce, aad, data, tag] = parts(&mut packet);
        key.seal(nonce.first_chunk().unwrap(), aad, data, tag).unwrap();
        for at in 0..packet.len() {
            let mut forged = packet;
            forged[at] ^= 1 << (at % 8);
            let [nonce, aad, data, tag] = parts(&mut forged);
            let verdict = key.open(nonce.first_chunk().unwrap(), aad, &mut *data, tag);
            assert_eq!((verdict, &*data), (Err(Error::Forged), &[0; 75][..]), "{cpu:?} {at}");
        }
    }

    fn parts(packet: &mut [u8]) -> [&mut [u8]; 4] {
        packet.get_disjoint_mut([0..12, 12..20, 20..95, 95..107]).unwrap()
    }
}
