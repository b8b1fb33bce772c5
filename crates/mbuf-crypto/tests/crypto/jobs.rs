//! Jobs agree with RustCrypto, however lengths, keys, submissions and flushes are mixed.

use fastrand::Rng;
use mbuf_crypto::*;

use crate::{HASHES, KEY_LENS, array, bytes, cpus, oracle, together};

/// A mixture of jobs, and the way to run them.
struct Trial {
    rng: Rng,
    cpu: Cpu,
    way: u64,
    count: usize,
    ciphers: Vec<(Vec<u8>, AesKey)>,
    macs: Vec<(Vec<u8>, HmacKey)>,
}

fn trials() -> impl Iterator<Item = Trial> {
    cpus().into_iter().flat_map(|cpu| (0..24).map(move |seed| Trial::new(cpu, seed)))
}

impl Trial {
    fn new(cpu: Cpu, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (mut ciphers, mut macs) = (Vec::new(), Vec::new());
        for _ in 0..[1, 2, 9][rng.usize(..3)] {
            let lens = [KEY_LENS[rng.usize(..3)], [0, 20, 32, 63, 64, 65, 200][rng.usize(..7)]];
            let [cipher, mac] = lens.map(|len| bytes(&mut rng, len));
            ciphers.push((cipher.clone(), AesKey::with_cpu(&cipher, cpu).unwrap()));
            macs.push((mac.clone(), HmacKey::with_cpu(HASHES[rng.usize(..2)], &mac, cpu)));
        }
        let count = if seed < 6 { 300 } else { rng.usize(..40) };
        Self { rng, cpu, way: seed % 3, count, ciphers, macs }
    }

    fn case(&mut self) -> Case {
        let rng = &mut self.rng;
        let longest = [0, 64, 64, 200, 200, 200, 700, 2100][rng.usize(..8)];
        let (header, body) = (rng.usize(..40), rng.usize(..=longest) / 16 * 16);
        let (key, input) = (rng.usize(..self.macs.len()), bytes(rng, header + body));
        let tag = vec![0; rng.usize(10..=self.macs[key].1.hash().digest_len())];
        let in_place = rng.bool();
        let output = if in_place { input.clone() } else { vec![0; input.len()] };
        Case { key, iv: array(rng), header, in_place, input, output, tag }
    }

    fn cases(&mut self) -> Vec<Case> {
        (0..self.count).map(|_| self.case()).collect()
    }

    /// Runs them all, and checks that a scheduler returns each once.
    fn run<J: Job>(&self, jobs: impl Iterator<Item = J>) {
        let (mut rng, mut returned) = (self.rng.clone(), Vec::new());
        let calm = [2, 30, 1000][rng.usize(..3)];
        macro_rules! drive {
            ($scheduler:expr) => {{
                let mut scheduler = $scheduler;
                for (index, job) in jobs.enumerate() {
                    returned.extend(scheduler.submit(job, index).map(|(_, index)| index));
                    while rng.u32(..calm) == 0 {
                        let job =
                            if rng.bool() { scheduler.flush() } else { scheduler.completed() };
                        returned.extend(job.map(|(_, index)| index));
                    }
                    assert_eq!(scheduler.len(), index + 1 - returned.len());
                }
                returned.extend(std::iter::from_fn(|| scheduler.flush()).map(|(_, index)| index));
                assert!(scheduler.is_empty());
            }};
        }
        match self.way {
            0 => return batch(jobs),
            1 => drive!(InOrder::with_depth([1, 2, 7, 40, 256, 256][rng.usize(..6)]).unwrap()),
            _ => {
                drive!(OutOfOrder::new());
                returned.sort_unstable();
            }
        }
        assert!(returned.into_iter().eq(0..self.count), "{:?}", self.cpu);
    }

    /// The packet that sealing `case` should make, and its tag.
    fn sealed(&self, case: &Case) -> (Vec<u8>, Vec<u8>) {
        let ((cipher, _), (mac, key)) = (&self.ciphers[case.key], &self.macs[case.key]);
        let (header, body) = case.input.split_at(case.header);
        let packet = [header, &oracle::cbc(cipher, case.iv, body)].concat();
        let tag = oracle::hmac(key.hash(), mac, &packet)[..case.tag.len()].to_vec();
        (packet, tag)
    }
}

#[derive(Clone)]
struct Case {
    key: usize,
    iv: [u8; 16],
    header: usize,
    in_place: bool,
    input: Vec<u8>,
    output: Vec<u8>,
    tag: Vec<u8>,
}

fn data<'a>(in_place: bool, input: &'a [u8], output: &'a mut [u8]) -> InOut<'a> {
    if in_place { output.into() } else { InOut::between(input, output).unwrap() }
}

#[test]
fn cbc_encryption_agrees() {
    for mut trial in trials() {
        let mut cases = trial.cases();
        trial.run(cases.iter_mut().map(
            |Case { key, iv, header, in_place, input, output, .. }| {
                let data = data(*in_place, &input[*header..], &mut output[*header..]);
                CbcEncrypt::new(&trial.ciphers[*key].1, *iv, data).unwrap()
            },
        ));
        for Case { key, iv, header, input, output, .. } in cases {
            let expected = oracle::cbc(&trial.ciphers[key].0, iv, &input[header..]);
            assert_eq!(output[header..], expected, "{:?}", trial.cpu);
        }
    }
}

#[test]
fn hashes_and_hmacs_agree() {
    for mut trial in trials() {
        let mut cases = trial.cases();
        let keyed = |case: &Case| case.iv[0] >= 64;
        trial.run(cases.iter_mut().map(|case| match &trial.macs[case.key].1 {
            key if keyed(case) => Digest::hmac(key, &case.input, &mut case.tag).unwrap(),
            key => Digest::with_cpu(key.hash(), &case.input, &mut case.tag, trial.cpu).unwrap(),
        }));
        for case in cases {
            let expected = match &trial.macs[case.key] {
                (raw, key) if keyed(&case) => oracle::hmac(key.hash(), raw, &case.input),
                (_, key) => oracle::digest(key.hash(), &case.input),
            };
            assert_eq!(case.tag, expected[..case.tag.len()], "{:?}", trial.cpu);
        }
    }
}

#[test]
fn hmacs_agree_at_every_edge_of_the_padding() {
    let message = bytes(&mut Rng::with_seed(4), 200);
    for hash in HASHES {
        let expected: Vec<_> = (0..=200).map(|n| oracle::hmac(hash, b"k", &message[..n])).collect();
        for (cpu, count) in cpus().into_iter().flat_map(|cpu| [1, 2, 201].map(|n| (cpu, n))) {
            let key = HmacKey::with_cpu(hash, b"k", cpu);
            let mut tags = vec![vec![0; hash.digest_len()]; 201];
            let jobs = tags.iter_mut().enumerate();
            let mut jobs = jobs.map(|(len, tag)| Digest::hmac(&key, &message[..len], tag).unwrap());
            while jobs.len() > 0 {
                together(jobs.by_ref().take(count));
            }
            assert_eq!(tags, expected, "{cpu:?} {hash:?} {count}");
        }
    }
}

#[test]
fn sealing_agrees() {
    for mut trial in trials() {
        let mut cases = trial.cases();
        trial.run(cases.iter_mut().map(
            |Case { key, iv, header, in_place, input, output, tag }| {
                let (cipher, mac) = (&trial.ciphers[*key].1, &trial.macs[*key].1);
                CbcHmacSeal::new(cipher, mac, *iv, data(*in_place, input, output), *header, tag)
                    .unwrap()
            },
        ));
        for case in cases {
            assert_eq!(trial.sealed(&case), (case.output, case.tag), "{:?}", trial.cpu);
        }
    }
}

#[test]
fn opening_decrypts_what_is_authentic_and_leaves_the_rest_untouched() {
    for mut trial in trials() {
        let (mut cases, mut expected) = (trial.cases(), Vec::new());
        for case in &mut cases {
            let plain = case.input.clone();
            (case.input, case.tag) = trial.sealed(case);
            let (forge, rng) = (trial.rng.u8(..3) == 0, &mut trial.rng);
            if forge {
                let in_tag = rng.bool() || case.input.is_empty();
                let part = if in_tag { &mut case.tag } else { &mut case.input };
                *rng.choice(part).unwrap() ^= 1 << rng.u8(..8);
            }
            if case.in_place {
                case.output.clone_from(&case.input);
            }
            expected.push(if forge {
                (Err(Error::Forged), case.output.clone())
            } else {
                (Ok(()), plain)
            });
        }
        let mut verdicts = vec![Ok(()); cases.len()];
        trial.run(cases.iter_mut().zip(&mut verdicts).map(|(case, verdict)| {
            let (cipher, mac) = (&trial.ciphers[case.key].1, &trial.macs[case.key].1);
            let data = data(case.in_place, &case.input, &mut case.output);
            CbcHmacOpen::new(cipher, mac, case.iv, data, case.header, &case.tag, verdict).unwrap()
        }));
        let found = verdicts.into_iter().zip(cases.into_iter().map(|case| case.output));
        assert_eq!(found.collect::<Vec<_>>(), expected, "{:?}", trial.cpu);
    }
}

#[test]
fn a_trailer_is_signed_and_not_encrypted_and_must_be_in_the_buffer() {
    let (cipher, mac) = (AesKey::new(&[1; 16]).unwrap(), HmacKey::new(Hash::Sha1, &[2; 20]));
    let sealed = [&[7; 24][..], &oracle::cbc(&[1; 16], [3; 16], &[7; 320]), &[7; 4]].concat();
    let (mut packets, mut tags) = (vec![vec![7; 348]; 20], [[0; 20]; 20]);
    batch(packets.iter_mut().zip(&mut tags).map(|(packet, tag)| {
        let data = InOut::prefix(packet, 344).unwrap();
        CbcHmacSeal::new(&cipher, &mac, [3; 16], data, 24, tag).unwrap().with_trailer(4).unwrap()
    }));
    assert!(packets.iter().all(|packet| *packet == sealed));
    assert!(tags.iter().all(|tag| tag[..] == oracle::hmac(Hash::Sha1, &[2; 20], &sealed)));

    let open = |data: InOut<'_>, trailer| {
        let mut verdict = Ok(());
        let job = CbcHmacOpen::new(&cipher, &mac, [3; 16], data, 24, &tags[0], &mut verdict)?;
        job.with_trailer(trailer)?.run();
        verdict
    };
    let packet = &mut packets[0];
    assert_eq!(open(InOut::prefix(packet, 344).unwrap(), 0), Err(Error::Forged));
    assert!(matches!(open(InOut::prefix(packet, 344).unwrap(), 5), Err(Error::ShortBuffer { .. })));
    let apart = InOut::between(&sealed[..344], packet).unwrap();
    assert!(matches!(open(apart, 4), Err(Error::ShortBuffer { .. })));
    assert_eq!(open(InOut::prefix(packet, 344).unwrap(), 4), Ok(()));
    assert_eq!(*packet, [7; 348]);
}
