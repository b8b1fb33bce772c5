//! Numbers that fit their columns.

/// `value` in at most three digits, with the first of `units` that allows that.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = usize::from(value < 99.95 && (unit > 0 || (0.05..0.95).contains(&value)));
    format!("{value:.decimals$}{}", units[unit])
}

pub(super) fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G", "T", "P"])
}

pub(super) fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &["", "K", "M", "G", "T", "P", "E"])
}

pub(super) fn time(nanos: Option<f64>) -> String {
    nanos.map_or_else(|| "-".to_owned(), |nanos| scaled(nanos, 1000.0, &["ns", "us", "ms", "s"]))
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// A bar such as `[|||  ]`, with `cells` between the brackets.
pub(super) fn bar(share: f64, cells: u8) -> String {
    let is_filled = |cell| f64::from(cell) + 0.5 < share * f64::from(cells);
    format!("[{}]", String::from_iter((0..cells).map(|c| if is_filled(c) { '|' } else { ' ' })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_at_most_six_columns() {
        assert_eq!(
            [0.0, 0.4, 999.4, 999.6, 2_340_000.0].map(count),
            ["0", "0.4", "999", "1.0k", "2.3M"]
        );
        assert_eq!([4096.0, 1e9].map(bytes), ["4.0K", "954M"]);
        assert_eq!([None, Some(81_920.0), Some(3e11)].map(time), ["-", "81.9us", "300s"]);
    }
}
