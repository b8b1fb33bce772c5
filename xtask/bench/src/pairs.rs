//! Alternating runs of product and peer.

use std::time::Duration;

use anyhow::{Context, Result};

/// How many runs are made, and how long they are.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub(super) pairs: usize,
    pub(super) warmup: Duration,
    pub(super) length: Duration,
}

impl Schedule {
    pub(super) const FULL: Self =
        Self { pairs: 25, warmup: Duration::from_millis(100), length: Duration::from_millis(250) };
    pub(super) const QUICK: Self = Self { pairs: 7, ..Self::FULL };

    /// A schedule with as many runs, but shorter ones, for a matrix of many points.
    pub(super) fn brief(self) -> Self {
        Self { warmup: self.warmup / 5, length: self.length / 5, ..self }
    }

    /// A schedule with three quarters of the runs, for comparisons whose turns take long to prepare.
    pub(super) fn fewer(self) -> Self {
        Self { pairs: self.pairs * 3 / 4, ..self }
    }

    /// One item for each time that a figure is to be sampled. It shows the progress.
    pub(super) fn rounds(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.pairs).inspect(|_| eprint!("."))
    }

    /// Times both sides in turn. Each returns a rate, and uses no CPU between its runs.
    pub(super) fn alternate(
        &self,
        mut product: impl FnMut() -> Result<f64>,
        mut peer: impl FnMut() -> Result<f64>,
    ) -> Result<Vec<Pair>> {
        let mut product = || product().context("the product's run");
        let mut peer = || peer().context("the peer's run");
        let pair = |index: usize| {
            // Going first in turn keeps a steady drift from favouring either.
            if index.is_multiple_of(2) {
                Ok(Pair::of_rates(product()?, peer()?))
            } else {
                let peer = peer()?;
                Ok(Pair::of_rates(product()?, peer))
            }
        };
        self.rounds().map(pair).collect()
    }
}

/// Two figures taken together. In `ratio`, more is always better for the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pair {
    pub(super) product: f64,
    pub(super) peer: f64,
    pub(super) ratio: f64,
    /// The 99th percentile of the latencies of the product and of the peer, where they were timed.
    pub(super) p99: Option<[Duration; 2]>,
}

impl Pair {
    /// A cost can be zero, and JSON has no infinity.
    const BEST_COST_RATIO: f64 = 1000.0;

    pub(super) fn of_rates(product: f64, peer: f64) -> Self {
        Self { product, peer, ratio: product / peer, p99: None }
    }

    /// For a figure that must stay under `limit`.
    pub(super) fn of_cost(product: f64, limit: f64) -> Self {
        Self {
            product,
            peer: limit,
            ratio: (limit / product).min(Self::BEST_COST_RATIO),
            p99: None,
        }
    }
}

/// The least, the median and the greatest.
pub(super) fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_sides_take_turns_at_going_first() {
        let clock = Cell::new(0.0);
        let tick = || Ok(clock.replace(clock.get() + 1.0) + 1.0);
        let pairs = Schedule { pairs: 3, ..Schedule::QUICK }.alternate(tick, tick).unwrap();
        let order: Vec<_> = pairs.iter().map(|pair| (pair.product, pair.peer)).collect();
        assert_eq!(order, [(1.0, 2.0), (4.0, 3.0), (5.0, 6.0)]);
    }

    #[test]
    fn a_cost_over_its_limit_has_a_ratio_under_one() {
        assert_eq!(Pair::of_cost(40.0, 20.0).ratio, 0.5);
        assert!(Pair::of_cost(0.0, 20.0).ratio.is_finite());
    }
}
