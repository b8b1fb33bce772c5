//! Results, as JSON or as a table.

use serde::Serialize;

use super::Comparison;
use super::pairs::Pair;

/// One comparison's result. The field names are the JSON keys.
#[derive(Serialize)]
pub(super) struct Row<'a> {
    name: &'a str,
    pub(super) ratio: f64,
    min: f64,
    max: f64,
    floor: f64,
    goal: f64,
    product: f64,
    peer: f64,
    unit: &'a str,
    against: &'a str,
}

impl<'a> Row<'a> {
    pub(super) fn new(comparison: &'a Comparison, pairs: &[Pair]) -> Self {
        let Comparison { ref name, against, unit, floor, goal, .. } = *comparison;
        let [min, ratio, max] = spread(pairs.iter().map(|pair| pair.ratio));
        let [_, product, _] = spread(pairs.iter().map(|pair| pair.product));
        let [_, peer, _] = spread(pairs.iter().map(|pair| pair.peer));
        Self { name, ratio, min, max, floor, goal, product, peer, unit, against }
    }

    fn cells(&self) -> [String; 9] {
        let verdict = match self.ratio {
            ratio if ratio >= self.goal => "at goal",
            ratio if ratio >= self.floor => "above floor",
            _ => "BELOW FLOOR",
        };
        [
            self.name.into(),
            format!("{:.2}", self.ratio),
            format!("{:.2}-{:.2}", self.min, self.max),
            self.floor.to_string(),
            self.goal.to_string(),
            verdict.into(),
            figure(self.product, self.unit),
            figure(self.peer, self.unit),
            self.against.into(),
        ]
    }
}

/// The least, the median and the greatest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

fn figure(value: f64, unit: &str) -> String {
    if value >= 10_000.0 {
        format!("{:.0}k {unit}", value / 1e3)
    } else {
        format!("{value:.2} {unit}")
    }
}

pub(super) fn table(rows: &[Row]) -> String {
    let heading = ["name", "ratio", "range", "floor", "goal", "", "product", "peer", "against"];
    let lines: Vec<_> =
        std::iter::once(heading.map(String::from)).chain(rows.iter().map(Row::cells)).collect();
    let width = |column: usize| lines.iter().map(|cells| cells[column].len()).max().unwrap_or(0);
    let pad = |(column, cell): (usize, &String)| format!("{cell:0$}  ", width(column));
    let join = |cells: &[String; 9]| cells.iter().enumerate().map(pad).collect::<String>();
    lines.iter().map(|cells| format!("{}\n", join(cells).trim_end())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ratio_is_the_median_within_pairs_not_a_ratio_of_medians() {
        let comparison = Comparison {
            name: "case".into(),
            against: "peer",
            unit: "IOPS",
            floor: 1.0,
            goal: 2.0,
            measure: Box::new(|_| unreachable!()),
        };
        let pairs = [(10.0, 5.0), (30.0, 10.0), (20.0, 40.0), (12.0, 3.0)];
        let row = Row::new(&comparison, &pairs.map(|(ours, theirs)| Pair::of_rates(ours, theirs)));
        let expected = serde_json::json!({
            "name": "case", "ratio": 2.5, "min": 0.5, "max": 4.0, "floor": 1.0, "goal": 2.0,
            "product": 16.0, "peer": 7.5, "unit": "IOPS", "against": "peer",
        });
        assert_eq!(serde_json::to_value(row).unwrap(), expected);
    }
}
