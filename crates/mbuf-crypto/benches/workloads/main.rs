//! Cycles per buffer on the paper's four workloads: `cargo bench -p mbuf-crypto`.
//!
//! Arguments after `--` are algorithms to keep, and `without=Avx512,Vaes` to measure older
//! kernels. With `serve`, it answers `cargo xtask bench crypto` instead.

mod pass;
mod workload;

use std::hint::black_box;
use std::time::{Duration, Instant};

use mbuf_crypto::{Cpu, Feature};

use self::pass::{Bench, Path};
use self::workload::{Algorithm, Spec, checksum, jobs};

/// Jobs so long that the scheduler's part in them is negligible.
const LONG: usize = 8192;

fn main() {
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let (mut cpu, mut chosen) = (Cpu::detect(), Vec::new());
    for argument in arguments.iter().filter(|&word| word != "serve") {
        match argument.strip_prefix("without=") {
            Some(names) => cpu = names.split(',').map(feature).fold(cpu, Cpu::without),
            None => chosen.push(argument.as_str()),
        }
    }
    let mut bench = Bench::new(cpu);
    if arguments.iter().any(|word| word == "serve") {
        return serve(&mut bench);
    }
    let (scale, unit) = clock();
    println!("{unit} per buffer, with {cpu:?}");
    println!(
        "`scheduler` is the part of `out-of-order` that its blocks, at the kernel's own rate, do not explain\n"
    );
    print!("{:16}{:>10}", "", "scheduler");
    Path::NAMED.iter().for_each(|(name, _)| print!("{name:>13}"));
    println!();
    for (name, algorithm) in Algorithm::NAMED {
        if chosen.is_empty() || chosen.contains(&name) {
            report(&mut bench, name, algorithm, scale);
        }
    }
}

fn feature(name: &str) -> Feature {
    let found = Feature::ALL.iter().find(|feature| format!("{feature:?}") == name);
    *found.unwrap_or_else(|| panic!("{name} is not one of {:?}", Feature::ALL))
}

/// Cycles in a nanosecond, and what they are called.
fn clock() -> (f64, String) {
    #[cfg(target_arch = "x86_64")]
    {
        // SAFETY: every x86-64 processor has the instruction.
        let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
        let (start, first) = (Instant::now(), ticks());
        std::thread::sleep(Duration::from_millis(50));
        let rate = (ticks() - first) as f64 / start.elapsed().as_nanos() as f64;
        (rate, format!("Cycles of the {rate:.2} GHz time-stamp counter"))
    }
    #[cfg(not(target_arch = "x86_64"))]
    (1.0, "Nanoseconds".into())
}

/// Nanoseconds per buffer in the best of the passes that fit in `time`, or of two.
fn time(
    bench: &mut Bench,
    algorithm: Algorithm,
    path: Path,
    specs: &[Spec],
    time: Duration,
) -> f64 {
    let (end, mut best, mut passes) = (Instant::now() + time, Duration::MAX, 0);
    while passes < 2 || Instant::now() < end {
        let start = Instant::now();
        black_box(&mut *bench).pass(algorithm, path, specs, |_, _, _| {});
        (best, passes) = (best.min(start.elapsed()), passes + 1);
    }
    best.as_nanos() as f64 / specs.len() as f64
}

fn report(bench: &mut Bench, name: &str, algorithm: Algorithm, scale: f64) {
    let mut cycles = |algorithm, path, specs: &[Spec]| {
        scale * time(bench, algorithm, path, specs, Duration::from_millis(25))
    };
    let (workloads, parts): (&[usize], &[Algorithm]) = match algorithm {
        Algorithm::Gcm => (&[64, 1420], &[]),
        Algorithm::Xts => (&[512, 4096], &[]),
        Algorithm::CbcHmac => (&[0, 1, 2, 3], &[Algorithm::Cbc, Algorithm::HmacSha1]),
        _ => (&[0, 1, 2, 3], &[algorithm]),
    };
    let rate = |&part| {
        let long = cycles(part, Path::OutOfOrder, &jobs(part, LONG)[..1024]);
        (part, long / blocks(part, LONG) as f64)
    };
    let rates: Vec<_> = parts.iter().map(rate).collect();
    for &workload in workloads {
        let specs = jobs(algorithm, workload);
        let label = format!("{name} {}{workload}", if workload < 4 { "w" } else { "" });
        if parts.is_empty() {
            println!("{label:16}{:>88.0}", cycles(algorithm, Path::Alone, &specs));
            continue;
        }
        let cost = |job: &Spec| {
            rates.iter().map(|&(part, rate)| rate * blocks(part, job.len) as f64).sum::<f64>()
        };
        let kernel = specs.iter().map(cost).sum::<f64>() / specs.len() as f64;
        let figures = Path::NAMED.map(|(_, path)| cycles(algorithm, path, &specs));
        print!("{label:16}{:>9.0}%", 100.0 * (1.0 - kernel / figures[0]).max(0.0));
        figures.iter().for_each(|figure| print!("{figure:13.0}"));
        println!();
    }
}

/// How often a job calls the cipher, or the compression function.
fn blocks(algorithm: Algorithm, len: usize) -> usize {
    if algorithm.encrypts() { len / 16 } else { (len + 9).div_ceil(64) + 1 }
}

/// Answers each line `ALGORITHM WORKLOAD PATH MILLISECONDS` with nanoseconds
/// per buffer, or if no time is given for it, with a checksum.
fn serve(bench: &mut Bench) {
    fn named<T: Copy>(table: &[(&str, T)], word: &str) -> T {
        table.iter().find(|(name, _)| *name == word).expect("a known name").1
    }

    for line in std::io::stdin().lines().map(Result::unwrap) {
        let words: Vec<_> = line.split(' ').collect();
        let (algorithm, path) = (named(&Algorithm::NAMED, words[0]), named(&Path::NAMED, words[2]));
        let specs = jobs(algorithm, words[1].parse().unwrap());
        match Duration::from_millis(words[3].parse().unwrap()) {
            Duration::ZERO => {
                let mut sum = 0u64;
                bench.pass(algorithm, path, &specs, |len, output, tag| {
                    let output = if algorithm.encrypts() { &output[..len] } else { &[] };
                    sum = sum.wrapping_add(checksum(output, tag));
                });
                println!("{sum}");
            }
            length => println!("{}", time(bench, algorithm, path, &specs, length)),
        }
    }
}
