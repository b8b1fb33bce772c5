//! Results: as JSON lines that can be read back, as tables, and as charts.

mod chart;
mod origin;
mod row;
mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub(super) use self::chart::draw;
pub(super) use self::origin::{Origin, Peer};
pub(super) use self::row::Row;
pub(super) use self::table::{markdown, plain};
use super::experiment::Matrix;

/// One line of `--json`. It says where it is from, so that lines of many runs can share a file.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Line {
    #[serde(flatten)]
    pub(super) outcome: Outcome,
    #[serde(flatten)]
    pub(super) origin: Origin,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub(super) enum Outcome {
    Comparison(Row),
    Experiment(Matrix),
}

impl Outcome {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Comparison(row) => &row.name,
            Self::Experiment(matrix) => &matrix.name,
        }
    }
}

/// The lines of `files`. One that measures the same as an earlier one takes its place.
pub(super) fn read(files: &[PathBuf]) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    for file in files {
        let text = std::fs::read_to_string(file);
        merge(&mut lines, file, &text.with_context(|| format!("reading {}", file.display()))?)?;
    }
    ensure!(!lines.is_empty(), "there are no results to report; save some with --json");
    Ok(lines)
}

fn merge(lines: &mut Vec<Line>, file: &Path, text: &str) -> Result<()> {
    for (number, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
        let line: Line = serde_json::from_str(text).ok().with_context(|| {
            format!("{}:{number} is not a line of `cargo xtask bench --json`", file.display())
        })?;
        let is_same = |old: &&mut Line| {
            old.origin.suite == line.origin.suite && old.outcome.name() == line.outcome.name()
        };
        match lines.iter_mut().find(is_same) {
            Some(old) => *old = line,
            None => lines.push(line),
        }
    }
    Ok(())
}

/// The lines of one suite.
struct Section<'a> {
    suite: &'a str,
    origins: Vec<&'a Origin>,
    rows: Vec<&'a Row>,
    matrices: Vec<(&'a Matrix, &'a Origin)>,
}

fn sections(lines: &[Line]) -> Vec<Section<'_>> {
    let section = |suite| {
        let lines = || lines.iter().filter(|line| line.origin.suite == suite);
        let origins = distinct(lines().map(|line| &line.origin));
        let mut section = Section { suite, origins, rows: Vec::new(), matrices: Vec::new() };
        for line in lines() {
            match &line.outcome {
                Outcome::Comparison(row) => section.rows.push(row),
                Outcome::Experiment(matrix) => section.matrices.push((matrix, &line.origin)),
            }
        }
        section
    };
    distinct(lines.iter().map(|line| line.origin.suite.as_str())).into_iter().map(section).collect()
}

/// Each of `items` once, in the order of their first appearance.
pub(super) fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for item in items {
        if !found.contains(&item) {
            found.push(item);
        }
    }
    found
}

/// With three significant digits, or all that come before the point.
fn number(value: f64) -> String {
    let decimals = [99.95, 9.995].into_iter().take_while(|&bound| value < bound).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_origin(suite: &str, mut line: serde_json::Value) -> String {
        let origin = json!({
            "suite": suite, "quick": true, "machine": "Z80, 2 CPUs", "versions": ["fio 3.33"],
        });
        line.as_object_mut().unwrap().extend(origin.as_object().unwrap().clone());
        format!("{line}\n")
    }

    fn comparison(suite: &str, ratio: f64) -> String {
        let row = json!({
            "name": "ram", "ratio": ratio, "min": 0.25, "max": 1000.0, "floor": 1.0, "goal": 2.0,
            "product": 2.5e6, "peer": 7.5, "unit": "IOPS", "against": "a <peer>",
        });
        with_origin(suite, row)
    }

    fn experiment() -> String {
        let point = |series, x| {
            json!({
                "panel": "Read", "unit": "GiB/s", "series": series, "x": x,
                "median": 12.34, "min": 1.0, "max": 123.4,
            })
        };
        let matrix = json!({
            "name": "scaling", "title": "Scaling", "setup": "On RAM.", "axis": "Cores",
            "left_out": [4, 8], "points": [point("a", 1), point("b", 1), point("a", 2)],
        });
        with_origin("papers", matrix)
    }

    fn parse(text: &str) -> Result<Vec<Line>> {
        let mut lines = Vec::new();
        merge(&mut lines, Path::new("saved"), text).map(|()| lines)
    }

    #[test]
    fn lines_are_written_as_they_are_read() {
        for text in [comparison("blk", 1.5), experiment()] {
            let written = serde_json::to_value(&parse(&text).unwrap()[0]).unwrap();
            assert_eq!(written, text.parse::<serde_json::Value>().unwrap());
        }
    }

    #[test]
    fn a_later_line_replaces_an_earlier_one_of_its_own_suite_only() {
        let [old, other, new] = [("blk", 1.5), ("net", 2.5), ("blk", 3.5)]
            .map(|(suite, ratio)| comparison(suite, ratio));
        assert_eq!(
            parse(&format!("{old}{other}\n{new}")).unwrap(),
            parse(&(new + &other)).unwrap()
        );
    }

    #[test]
    fn a_foreign_line_is_refused_with_its_place() {
        let error = parse(&(experiment() + "{\"name\": 1}")).unwrap_err();
        assert!(error.to_string().starts_with("saved:2 is not a line"), "{error}");
    }

    #[test]
    fn markdown_has_each_figure_with_its_spread_and_origin_and_what_was_left_out() {
        let text = markdown(&parse(&(comparison("blk", 0.5) + &experiment())).unwrap());
        for expected in [
            "`cargo xtask bench blk --quick` on Z80, 2 CPUs, with fio 3.33.",
            "| `ram` | 0.50 (0.25–1000) | 1 | 2 | BELOW FLOOR | 2500k IOPS | 7.50 IOPS | a <peer> |",
            "| Read, GiB/s | 1 | 12.3 (1.00–123) | 12.3 (1.00–123) |",
            "| Read, GiB/s | 2 | 12.3 (1.00–123) |  |",
            "Left out for want of CPUs: 4, 8 cores.",
        ] {
            assert!(text.contains(expected), "{expected}\n{text}");
        }
    }

    #[test]
    fn each_experiment_and_each_suite_of_ratios_gets_a_chart_with_its_machine() {
        let (dir, text) =
            (tempfile::tempdir().unwrap(), comparison("blk --x y", 0.5) + &experiment());
        draw(&parse(&text).unwrap(), dir.path()).unwrap();
        for (file, word) in
            [("ratios-blk-x-y.svg", "a &lt;peer&gt;"), ("scaling.svg", "4, 8 cores")]
        {
            let svg = std::fs::read_to_string(dir.path().join(file)).unwrap();
            assert!(svg.contains(word) && svg.contains("Z80"), "{svg}");
        }
    }
}
