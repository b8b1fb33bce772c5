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

use std::cell::OnceCell;
use std::rc::Rc;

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
    let measure = move |bench: &Bench| measure(&with_fewer_pairs(bench));
    Comparison { name: name.into(), against, unit, floor, goal, measure: Box::new(measure) }
}

fn with_fewer_pairs(bench: &Bench) -> Bench {
    Bench { schedule: bench.schedule.fewer(), ..bench.clone() }
}

/// The measurements of two rows that share their set-up. The first that is asked for makes both.
fn together(
    measure: impl Fn(&Bench) -> Result<[Vec<Pair>; 2]> + 'static,
) -> [impl Fn(&Bench) -> Result<Vec<Pair>> + 'static; 2] {
    let shared = Rc::new((measure, OnceCell::<[Vec<Pair>; 2]>::new()));
    [0, 1].map(|which| {
        let shared = Rc::clone(&shared);
        move |bench: &Bench| {
            let (measure, results) = &*shared;
            if let Some(both) = results.get() {
                return Ok(both[which].clone());
            }
            let both = measure(bench)?;
            Ok(results.get_or_init(|| both)[which].clone())
        }
    })
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}
