//! One pass over a workload, out of place, by each way that there is to do it.

use aes::Aes128;
use aes::cipher::{BlockModeEncrypt, InnerIvInit, KeyInit};
use hmac::{Hmac, Mac};
use mbuf_crypto::*;
use sha1::Sha1;
use sha2::Sha256;

use crate::workload::{Algorithm, INPUTS, KEYS, Random, STRIDE, Spec};

const IV: [u8; 16] = [0x49; 16];
/// As many as the in-order ring holds. The most recently freed is used next.
const OUTPUTS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Path {
    OutOfOrder,
    InOrder,
    /// So many jobs a call.
    Batch(usize),
    /// A flush after each submission. For GCM and XTS, the only path.
    Alone,
    RustCrypto,
}

impl Path {
    pub(crate) const NAMED: [(&str, Self); 7] = [
        ("out-of-order", Self::OutOfOrder),
        ("in-order", Self::InOrder),
        ("batch-128", Self::Batch(128)),
        ("batch-32", Self::Batch(32)),
        ("batch-4", Self::Batch(4)),
        ("alone", Self::Alone),
        ("rustcrypto", Self::RustCrypto),
    ];
}

struct Keys {
    aes: AesKey,
    sha1: HmacKey,
    sha256: HmacKey,
    gcm: GcmKey,
    xts: XtsKey,
    theirs: (Aes128, Hmac<Sha1>, Hmac<Sha256>),
}

impl Keys {
    fn new(raw: &[u8], cpu: Cpu) -> Self {
        let aes = Aes128::new_from_slice(&raw[..16]).unwrap();
        Self {
            aes: AesKey::with_cpu(&raw[..16], cpu).unwrap(),
            sha1: HmacKey::with_cpu(Hash::Sha1, raw, cpu),
            sha256: HmacKey::with_cpu(Hash::Sha256, raw, cpu),
            gcm: GcmKey::with_cpu(&raw[..16], cpu).unwrap(),
            xts: XtsKey::with_cpu(raw, cpu).unwrap(),
            theirs: (aes, Hmac::new_from_slice(raw).unwrap(), Hmac::new_from_slice(raw).unwrap()),
        }
    }
}

#[derive(Clone)]
#[repr(align(64))]
struct Buffer([u8; STRIDE]);

/// Room for a job's output, and for its tag.
type Slot<'a> = (&'a mut [u8], &'a mut [u8]);

pub(crate) struct Bench {
    keys: Box<[Keys; KEYS]>,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    tags: Vec<[u8; 16]>,
}

impl Bench {
    pub(crate) fn new(cpu: Cpu) -> Self {
        let (mut random, mut inputs) = (Random(1), vec![Buffer([0; _]); INPUTS]);
        for input in &mut inputs {
            input.0.fill_with(|| random.between(0, 255).try_into().unwrap());
        }
        let keys = Box::new(std::array::from_fn(|index| Keys::new(&inputs[index].0[..64], cpu)));
        Self { keys, inputs, outputs: vec![Buffer([0; _]); OUTPUTS], tags: vec![[0; 16]; OUTPUTS] }
    }

    /// Does all of `specs`, and shows `done` each job's length, output and tag.
    pub(crate) fn pass(
        &mut self,
        algorithm: Algorithm,
        path: Path,
        specs: &[Spec],
        done: impl FnMut(usize, &[u8], &[u8]),
    ) {
        let Self { keys, inputs, outputs, tags } = self;
        let inputs = inputs.first_chunk::<INPUTS>().unwrap();
        let jobs = specs.iter().enumerate();
        let jobs =
            jobs.map(|(index, job)| (&keys[job.key % KEYS], &inputs[index % INPUTS].0[..job.len]));
        let slots = outputs.iter_mut().zip(tags);
        let slots = slots.map(|(output, tag)| (&mut output.0[..], &mut tag[..algorithm.tag_len()]));
        let pass = Pass { path, jobs, slots: slots.collect(), done };
        match algorithm {
            _ if path == Path::RustCrypto => {
                pass.directly(|keys, input, slot| rust_crypto(algorithm, keys, input, slot))
            }
            Algorithm::HmacSha1 | Algorithm::HmacSha256 => pass.schedule(Hashing(algorithm)),
            Algorithm::Cbc => pass.schedule(Encrypting),
            Algorithm::CbcHmac => pass.schedule(Sealing),
            Algorithm::Gcm => pass.directly(|keys, input, (output, tag)| {
                keys.gcm
                    .seal(IV.first_chunk().unwrap(), &IV[..8], between(input, output), tag)
                    .unwrap();
            }),
            Algorithm::Xts => pass.directly(|keys, input, (output, _)| {
                let sector = Sectors::new(input.len()).unwrap().starting_at(7);
                keys.xts.encrypt(sector, between(input, output)).unwrap();
            }),
        }
    }
}

fn between<'a>(input: &'a [u8], output: &'a mut [u8]) -> InOut<'a> {
    InOut::between(input, output).unwrap()
}

#[inline(always)]
fn rust_crypto(algorithm: Algorithm, keys: &Keys, input: &[u8], (output, tag): Slot<'_>) {
    let ((aes, sha1, sha256), mut message) = (&keys.theirs, input);
    if algorithm.encrypts() {
        let (plain, _) = aes::Block::slice_as_chunks(input);
        let (cipher, _) = aes::Block::slice_as_chunks_mut(&mut output[..input.len()]);
        cbc::Encryptor::inner_iv_init(aes, &IV.into()).encrypt_blocks_b2b(plain, cipher).unwrap();
        message = &output[..input.len()];
    }
    match tag.len() {
        0 => {}
        12 => tag.copy_from_slice(&sha1.clone().chain_update(message).finalize().as_bytes()[..12]),
        _ => tag.copy_from_slice(&sha256.clone().chain_update(message).finalize().as_bytes()[..16]),
    }
}

/// Makes a type of job in a slot, and gets the slot back.
trait Kind {
    type Job<'a>: Job;
    fn job<'a>(&self, keys: &'a Keys, input: &'a [u8], slot: Slot<'a>) -> Self::Job<'a>;
    fn slot(job: Self::Job<'_>) -> Slot<'_>;
}

struct Hashing(Algorithm);
struct Encrypting;
struct Sealing;

impl Kind for Hashing {
    type Job<'a> = Digest<'a>;

    fn job<'a>(&self, keys: &'a Keys, input: &'a [u8], (_, tag): Slot<'a>) -> Digest<'a> {
        let key = if self.0 == Algorithm::HmacSha1 { &keys.sha1 } else { &keys.sha256 };
        Digest::hmac(key, input, tag).unwrap()
    }

    fn slot(job: Self::Job<'_>) -> Slot<'_> {
        (&mut [], job.into_output())
    }
}

impl Kind for Encrypting {
    type Job<'a> = CbcEncrypt<'a>;

    fn job<'a>(&self, keys: &'a Keys, input: &'a [u8], (output, _): Slot<'a>) -> CbcEncrypt<'a> {
        CbcEncrypt::new(&keys.aes, IV, between(input, output)).unwrap()
    }

    fn slot(job: Self::Job<'_>) -> Slot<'_> {
        (job.into_output(), &mut [])
    }
}

impl Kind for Sealing {
    type Job<'a> = CbcHmacSeal<'a>;

    fn job<'a>(&self, keys: &'a Keys, input: &'a [u8], (output, tag): Slot<'a>) -> Self::Job<'a> {
        let packet = between(input, output);
        CbcHmacSeal::new(&keys.aes, &keys.sha1, IV, packet, 0, tag).unwrap()
    }

    fn slot(job: Self::Job<'_>) -> Slot<'_> {
        job.into_output()
    }
}

struct Pass<'a, I, F> {
    path: Path,
    jobs: I,
    slots: Vec<Slot<'a>>,
    done: F,
}

impl<'a, I, F> Pass<'a, I, F>
where
    I: ExactSizeIterator<Item = (&'a Keys, &'a [u8])> + Clone,
    F: FnMut(usize, &[u8], &[u8]),
{
    #[inline(never)]
    fn directly(mut self, work: impl for<'b> Fn(&Keys, &'b [u8], Slot<'b>)) {
        for (index, (keys, input)) in self.jobs.enumerate() {
            let (output, tag) = &mut self.slots[index % INPUTS];
            work(keys, input, (output, tag));
            (self.done)(input.len(), output, tag);
        }
    }

    #[inline(never)]
    fn schedule<K: Kind>(self, kind: K) {
        let Self { path, mut jobs, mut slots, mut done } = self;
        macro_rules! stream {
            ($scheduler:ident, alone: $alone:literal) => {{
                let mut scheduler = $scheduler::new();
                let mut release = |(job, len), slots: &mut Vec<_>| {
                    let (output, tag) = K::slot(job);
                    done(len, output, tag);
                    slots.push((output, tag));
                };
                for (keys, input) in jobs {
                    let job = kind.job(keys, input, slots.pop().unwrap());
                    match scheduler.submit(job, input.len()) {
                        Some(ended) => release(ended, &mut slots),
                        None if $alone => release(scheduler.flush().unwrap(), &mut slots),
                        None => {}
                    }
                }
                while let Some(ended) = scheduler.flush() {
                    release(ended, &mut slots);
                }
            }};
        }
        match path {
            Path::OutOfOrder => stream!(OutOfOrder, alone: false),
            Path::InOrder => stream!(InOrder, alone: false),
            Path::Alone | Path::RustCrypto => stream!(OutOfOrder, alone: true),
            Path::Batch(size) => {
                while jobs.len() > 0 {
                    let again = jobs.clone();
                    let some = slots[..size].iter_mut().zip(&mut jobs);
                    batch(some.map(|((output, tag), (keys, input))| {
                        kind.job(keys, input, (output, tag))
                    }));
                    for ((output, tag), (_, input)) in slots[..size].iter().zip(again) {
                        done(input.len(), output, tag);
                    }
                }
            }
        }
    }
}
