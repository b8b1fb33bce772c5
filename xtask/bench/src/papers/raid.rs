//! Intel's article on RAID over persistent memory, with DRAM in its place.

use anyhow::Result;
use pmem_raid::Level;

use crate::Bench;
use crate::experiment::Samples;
use crate::raid::load::{Direction, Subject, Work};

const ARRAYS: [(&str, Level, usize); 6] = [
    ("Linear of 3", Level::Linear, 3),
    ("RAID 0 of 3", Level::Raid0, 3),
    ("RAID 1 of 2", Level::Raid1, 2),
    ("RAID 10 of 4", Level::Raid10, 4),
    ("RAID 5 of 6", Level::Raid5, 6),
    ("RAID 6 of 6", Level::Raid6, 6),
];

const PATTERNS: [(&str, bool, Direction); 4] = [
    ("Sequential read", true, Direction::Read),
    ("Sequential write", true, Direction::Write),
    ("Random read", false, Direction::Read),
    ("Random write", false, Direction::Write),
];

const THREADS: [usize; 8] = [1, 2, 4, 8, 12, 16, 24, 32];

/// One array at a time, since all of them would take 9 GiB.
pub(super) fn threads(bench: &Bench, samples: &mut Samples) -> Result<()> {
    let (cpus, schedule) = (bench.cpus.all(), bench.schedule.brief());
    samples.setup =
        "Arrays of 1 GiB on tmpfs, treated as persistent memory, with their logs on.".into();
    let counts: Vec<_>;
    (counts, samples.left_out) = THREADS.into_iter().partition(|&count| count <= cpus.len());
    for (name, level, members) in ARRAYS {
        let array = Subject::new(bench, (level, members))?;
        for _ in schedule.rounds() {
            for (pattern, is_sequential, direction) in PATTERNS {
                for len in [4 << 10, 64 << 10] {
                    let panel = format!("{pattern}, {} KiB", len >> 10);
                    for &count in &counts {
                        let work = Work { direction, is_sequential, len };
                        let bytes = array.rate_of(schedule, &cpus[..count], work)? * len as f64;
                        samples.add((&panel, "GiB/s"), name, count, bytes / f64::from(1 << 30));
                    }
                }
            }
        }
    }
    Ok(())
}
