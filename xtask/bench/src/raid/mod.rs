//! Arrays of 1 GiB on tmpfs, treated as persistent memory, with their logs on.
//!
//! The load is in this process, on the arrays' channels: a client across a socket would take the
//! second core, and its own cost would bring every ratio nearer to 1.

pub(super) mod load;
mod peers;

use anyhow::Result;
use pmem_raid::{Kernels, Level};

use self::load::{Direction, Subject};
use self::peers::{Library, Plain};
use super::pairs::Pair;
use super::{Bench, Comparison, Measure};

const REQUEST_LEN: usize = 4096;
const DEPTH: usize = 32;
const DISK_LEN: usize = 1 << 30;

/// Each as its level and its members.
type Shape = (Level, usize);
const RAID0: Shape = (Level::Raid0, 3);
const RAID1: Shape = (Level::Raid1, 2);
const RAID5: Shape = (Level::Raid5, 3);
const RAID5_WIDE: Shape = (Level::Raid5, 6);
const RAID6: Shape = (Level::Raid6, 6);

pub(super) fn comparisons() -> Vec<Comparison> {
    use Direction::{Read, Write};
    let row = |name: &str, against, (floor, goal), measure: Measure| Comparison {
        name: name.into(),
        against,
        unit: if against == "ISA-L" { "GB/s" } else { "IOPS" },
        floor,
        goal,
        measure,
    };
    let plain = |direction| -> Measure { Box::new(move |bench| against_plain(bench, direction)) };
    let level = |name, shape, direction, limits| {
        row(name, "our RAID 0", limits, Box::new(move |b| against_raid0(b, shape, direction)))
    };
    let mut all = vec![
        row("raid0-read", "memcpy from one mapping", (0.9, 1.0), plain(Read)),
        row("raid0-write", "libpmem on one mapping", (0.9, 1.0), plain(Write)),
        level("raid1-read", RAID1, Read, (0.9, 1.0)),
        level("raid5-read", RAID5, Read, (0.9, 1.0)),
        level("raid6-read", RAID6, Read, (0.9, 1.0)),
        level("raid1-write", RAID1, Write, (0.42, 0.65)),
        level("raid5-write", RAID5, Write, (0.18, 0.3)),
        level("raid5-wide-write", RAID5_WIDE, Write, (0.18, 0.3)),
        row("raid5-two-cores", "one core", (1.6, 1.9), Box::new(two_cores)),
        Comparison {
            unit: "ms",
            ..row("raid5-restart", "the limit", (1.0, 2.0), Box::new(restart))
        },
    ];
    // The best of each side, and then both held to AVX2, as on a processor that has no more.
    let avx2 = Kernels::available().skip(1).find(|kernels| kernels.name() == "avx2");
    let best = [("xor", Kernels::best(), c"xor_gen", 1), ("pq", Kernels::best(), c"pq_gen", 2)];
    let held =
        avx2.map(|k| [("xor-avx2", k, c"xor_gen_avx", 1), ("pq-avx2", k, c"pq_gen_avx2", 2)]);
    for (name, kernels, symbol, parities) in best.into_iter().chain(held.into_iter().flatten()) {
        let measure = move |bench: &Bench| {
            let theirs = Library::open("libisal2", c"libisal.so.2")?.function(symbol)?;
            rig::cpu::run_on(bench.backend_cpu, || peers::race(bench, kernels, theirs, parities))
        };
        all.push(row(&format!("kernel-{name}"), "ISA-L", (0.9, 1.1), Box::new(measure)));
    }
    all
}

fn against_plain(bench: &Bench, direction: Direction) -> Result<Vec<Pair>> {
    let (array, mut plain) = (Subject::new(bench, RAID0)?, Plain::new(bench)?);
    let cpus = [bench.backend_cpu];
    bench
        .schedule
        .alternate(|| array.rate(bench, &cpus, direction), || plain.rate(bench, direction))
}

fn against_raid0(bench: &Bench, shape: Shape, direction: Direction) -> Result<Vec<Pair>> {
    let (array, raid0) = (Subject::new(bench, shape)?, Subject::new(bench, RAID0)?);
    let rate = |subject: &Subject| subject.rate(bench, &[bench.backend_cpu], direction);
    bench.schedule.alternate(|| rate(&array), || rate(&raid0))
}

/// What a live upgrade waits for: closing an array, opening it on new mappings, and one write.
fn restart(bench: &Bench) -> Result<Vec<Pair>> {
    const LIMIT_MS: f64 = 5.0;
    let mut array = Subject::new(bench, RAID5)?;
    let mut pairs = Vec::new();
    for _ in 0..bench.schedule.pairs {
        array.rate(bench, &[bench.backend_cpu], Direction::Write)?;
        let pause;
        (array, pause) = array.restart()?;
        pairs.push(Pair::of_cost(pause.as_secs_f64() * 1e3, LIMIT_MS));
    }
    Ok(pairs)
}

fn two_cores(bench: &Bench) -> Result<Vec<Pair>> {
    let (array, cpus) = (Subject::new(bench, RAID5)?, [bench.backend_cpu, bench.client_cpu]);
    let rate = |cpus| array.rate(bench, cpus, Direction::Write);
    bench.schedule.alternate(|| rate(&cpus[..]), || rate(&cpus[..1]))
}
