//! Every kernel that this processor has, against published answers and against RustCrypto.
//!
//! `cargo xtask test` also runs this under emulated older processors.

mod allocation;
mod ciphers;
mod jobs;
mod known_answers;
mod memory;
mod oracle;
mod refusals;
mod schedulers;

use fastrand::Rng;
use mbuf_crypto::{Cpu, Feature, Hash, Job, OutOfOrder};

const HASHES: [Hash; 2] = [Hash::Sha1, Hash::Sha256];
const KEY_LENS: [usize; 3] = [16, 24, 32];

/// This processor, posing as each older one that would choose some other kernel.
fn cpus() -> Vec<Cpu> {
    use Feature::*;
    let lacks: [&[Feature]; 8] = [
        &[],                                // Zen 4, Ice Lake
        &[ShaNi, Vaes, Vpclmulqdq],         // Skylake server
        &[Avx512],                          // Zen 3, Alder Lake
        &[Avx512, Vaes, Vpclmulqdq],        // Zen 2
        &[Avx512, Vaes, Vpclmulqdq, ShaNi], // Haswell
        &[Avx2],                            // Goldmont
        &[Avx2, ShaNi],                     // Westmere
        &[Sse41],
    ];
    let mut cpus = Vec::new();
    for features in lacks {
        let cpu = features.iter().fold(Cpu::detect(), |cpu, &feature| cpu.without(feature));
        if !cpus.contains(&cpu) {
            cpus.push(cpu);
        }
    }
    // An emulator is slow, and is there to check the choice that its processor makes by itself.
    if emulated_features().is_some() {
        cpus.truncate(1);
    }
    cpus
}

/// What the emulated processor is meant to have, if there is one.
fn emulated_features() -> Option<String> {
    std::env::var("MBUF_CRYPTO_EMULATED").ok()
}

#[test]
fn the_features_that_the_kernels_use_are_those_of_the_processor() {
    let found = Feature::ALL.iter().filter(|&&feature| Cpu::detect().has(feature));
    let found = found.map(|feature| format!("{feature:?}")).collect::<Vec<_>>().join(",");
    if let Some(expected) = emulated_features() {
        assert_eq!(found, expected);
    }
    for &feature in Feature::ALL {
        assert!(!Cpu::detect().without(feature).has(feature));
        assert!(!Cpu::PORTABLE.has(feature));
    }
}

/// Runs `jobs` in the lanes if there are two or more. `batch` would run a few short ones alone.
fn together<J: Job>(jobs: impl Iterator<Item = J>) {
    let mut scheduler = OutOfOrder::new();
    jobs.for_each(|job| drop(scheduler.submit(job, ())));
    while scheduler.flush().is_some() {}
}

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

fn array<const N: usize>(rng: &mut Rng) -> [u8; N] {
    std::array::from_fn(|_| rng.u8(..))
}
