//! An encrypted RAM disk under this suite's load, for suite `crypto` to compare.

use anyhow::Result;

use super::backend::{Backend, Storage};
use super::{Bench, Comparison, DEPTH, Direction, Pair, REQUEST_LEN, Workload};

/// Starts a peer, which then gives its nanoseconds for one buffer of a given length.
type Peer<T> = fn(&Bench, usize) -> Result<T>;

pub(crate) fn comparisons<T>(against: &'static str, peer: Peer<T>) -> Vec<Comparison>
where
    T: FnMut() -> Result<f64> + 'static,
{
    let mut all = Vec::new();
    for (sector, storage) in [(4096, Storage::Xts4096), (512, Storage::Xts512)] {
        all.extend([Direction::Read, Direction::Write].map(|direction| Comparison {
            name: format!("disk-{sector}-{}", direction.name()),
            against,
            unit: "IOPS",
            floor: 0.7,
            goal: 1.0,
            measure: Box::new(move |bench| measure(bench, storage, direction, peer)),
        }));
    }
    all
}

fn measure<T>(
    bench: &Bench,
    storage: Storage,
    direction: Direction,
    peer: Peer<T>,
) -> Result<Vec<Pair>>
where
    T: FnMut() -> Result<f64>,
{
    let (mut time, product) = (peer(bench, REQUEST_LEN)?, Backend::product(bench, storage)?);
    let ours = || product.iops(bench, Workload { direction, depth: DEPTH });
    bench.schedule.alternate(ours, || Ok(1e9 / time()?))
}
