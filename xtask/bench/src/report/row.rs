//! One comparison's result.

use serde::{Deserialize, Serialize};

use crate::Comparison;
use crate::pairs::{Pair, spread};

/// The field names are the JSON keys.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Row {
    pub(super) name: String,
    pub(crate) ratio: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    pub(super) floor: f64,
    pub(super) goal: f64,
    pub(super) product: f64,
    pub(super) peer: f64,
    pub(super) unit: String,
    pub(super) against: String,
    /// The median, over the turns, of the 99th percentile of the product's latencies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) product_p99_us: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) peer_p99_us: Option<f64>,
}

impl Row {
    pub(crate) fn new(comparison: &Comparison, pairs: &[Pair]) -> Self {
        let Comparison { ref name, against, unit, floor, goal, .. } = *comparison;
        let [min, ratio, max] = spread(pairs.iter().map(|pair| pair.ratio));
        let [_, product, _] = spread(pairs.iter().map(|pair| pair.product));
        let [_, peer, _] = spread(pairs.iter().map(|pair| pair.peer));
        let [product_p99_us, peer_p99_us] = [0, 1].map(|side| {
            let micros = |pair: &Pair| Some(pair.p99?[side].as_nanos() as f64 / 1e3);
            let all: Option<Vec<_>> = pairs.iter().map(micros).collect();
            all.map(|all| spread(all.into_iter())[1])
        });
        let [name, unit, against] = [name, unit, against].map(String::from);
        Self {
            name,
            ratio,
            min,
            max,
            floor,
            goal,
            product,
            peer,
            unit,
            against,
            product_p99_us,
            peer_p99_us,
        }
    }

    pub(super) fn verdict(&self) -> &'static str {
        match self.ratio {
            ratio if ratio >= self.goal => "at goal",
            ratio if ratio >= self.floor => "above floor",
            _ => "BELOW FLOOR",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn comparison() -> Comparison {
        Comparison {
            name: "case".into(),
            against: "peer",
            unit: "IOPS",
            floor: 1.0,
            goal: 2.0,
            measure: Box::new(|_| unreachable!()),
        }
    }

    #[test]
    fn each_side_has_the_median_of_its_own_p99s() {
        let pair = |micros: [u64; 2]| Pair {
            p99: Some(micros.map(std::time::Duration::from_micros)),
            ..Pair::of_rates(1.0, 1.0)
        };
        let row = Row::new(&comparison(), &[[5, 90], [7, 10], [60, 20]].map(pair));
        assert_eq!((row.product_p99_us, row.peer_p99_us), (Some(7.0), Some(20.0)));
    }

    #[test]
    fn the_ratio_is_the_median_within_pairs_not_a_ratio_of_medians() {
        let pairs = [(10.0, 5.0), (30.0, 10.0), (20.0, 40.0), (12.0, 3.0)];
        let row =
            Row::new(&comparison(), &pairs.map(|(ours, theirs)| Pair::of_rates(ours, theirs)));
        let expected = serde_json::json!({
            "name": "case", "ratio": 2.5, "min": 0.5, "max": 4.0, "floor": 1.0, "goal": 2.0,
            "product": 16.0, "peer": 7.5, "unit": "IOPS", "against": "peer",
        });
        assert_eq!(serde_json::to_value(row).unwrap(), expected);
    }
}
