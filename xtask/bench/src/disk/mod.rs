//! The `disk` suite: volumes, files, arrays and images on a real filesystem, against QEMU 10.
//!
//! The product has its default settings, and the client takes interrupts, as a guest does.

mod arrays;
mod files;
mod guards;
mod images;
mod load;
mod pool;
mod qemu;
mod replay;
mod trace;
mod turns;
mod volumes;

use anyhow::Result;

use super::pairs::Pair;
use super::{Bench, Comparison};

const BLOCK: usize = 4096;
const MIB: usize = 1 << 20;

/// The bytes that steady loads range over.
const SPAN: usize = 256 * MIB;

pub(super) fn comparisons() -> Vec<Comparison> {
    let groups = [
        volumes::comparisons(),
        files::comparisons(),
        arrays::comparisons(),
        images::comparisons(),
        guards::comparisons(),
        replay::comparisons(),
    ];
    groups.into_iter().flatten().collect()
}

fn row(
    name: &str,
    against: &'static str,
    unit: &'static str,
    [floor, goal]: [f64; 2],
    measure: impl Fn(&Bench) -> Result<Vec<Pair>> + 'static,
) -> Comparison {
    Comparison { name: name.into(), against, unit, floor, goal, measure: Box::new(measure) }
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}
