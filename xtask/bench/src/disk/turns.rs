//! Turns of the product and of each configuration of its peer.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::Bench;
use crate::pairs::{Pair, spread};

/// What one turn measured.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) rate: f64,
    /// The 99th percentile of its requests' latencies, if the benchmark itself sent them.
    pub(super) p99: Option<Duration>,
}

impl Turn {
    /// The turn of requests that took `latencies`, and `elapsed` together.
    pub(super) fn of_requests(mut latencies: Vec<Duration>, elapsed: Duration) -> Self {
        latencies.sort_unstable();
        let rank = (latencies.len() * 99).div_ceil(100);
        let p99 = latencies.get(rank.saturating_sub(1)).copied();
        Self { rate: latencies.len() as f64 / elapsed.as_secs_f64(), p99 }
    }

    /// The same turn, with its rate in another unit.
    pub(super) fn times(self, factor: f64) -> Self {
        Self { rate: self.rate * factor, ..self }
    }
}

/// Writes back all that is dirty on the filesystem of `dir`, so that no turn pays for an earlier one.
pub(super) fn sync(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// Times the product and the peer in each of its `configurations`, and keeps the configuration
/// with the best median. Keeping the best of each round would add the peer's luck to its speed.
pub(super) fn against_best<C>(
    bench: &Bench,
    mut product: impl FnMut() -> Result<Turn>,
    configurations: &[C],
    mut peer: impl FnMut(&C) -> Result<Turn>,
) -> Result<Vec<Pair>> {
    let (mut ours, mut theirs) = (Vec::new(), vec![Vec::new(); configurations.len()]);
    for round in bench.schedule.rounds() {
        // `None` is the product. Reversing the order keeps a steady drift from favouring any side.
        let mut order: Vec<_> = (0..configurations.len()).map(Some).collect();
        order.insert(configurations.len() / 2, None);
        if round % 2 == 1 {
            order.reverse();
        }
        for side in order {
            match side {
                None => ours.push(product().context("the product's run")?),
                Some(n) => theirs[n].push(peer(&configurations[n]).context("the peer's run")?),
            }
        }
    }
    pair_with_best(&ours, &theirs)
}

fn pair_with_best(ours: &[Turn], theirs: &[Vec<Turn>]) -> Result<Vec<Pair>> {
    let median = |turns: &[Turn]| spread(turns.iter().map(|turn| turn.rate))[1];
    let best = theirs.iter().max_by(|a, b| median(a).total_cmp(&median(b)));
    let pair = |(ours, theirs): (&Turn, &Turn)| Pair {
        p99: ours.p99.zip(theirs.p99).map(Into::into),
        ..Pair::of_rates(ours.rate, theirs.rate)
    };
    Ok(ours.iter().zip(best.context("the peer has no configuration")?).map(pair).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_in_a_hundred_is_slower_than_the_p99() {
        let latencies = (1..=200).rev().map(Duration::from_micros).collect();
        let turn = Turn::of_requests(latencies, Duration::from_secs(2));
        assert_eq!((turn.rate, turn.p99), (100.0, Some(Duration::from_micros(198))));
    }

    #[test]
    fn the_peer_keeps_its_best_configuration_and_not_its_best_turns() {
        let turns = |rates: [f64; 3]| rates.map(|rate| Turn { rate, p99: None }).to_vec();
        let theirs = [turns([1.0, 12.0, 2.0]), turns([3.0, 4.0, 6.0])];
        let pairs = pair_with_best(&turns([12.0; 3]), &theirs).unwrap();
        assert_eq!(Vec::from_iter(pairs.iter().map(|pair| pair.ratio)), [4.0, 3.0, 2.0]);
    }
}
