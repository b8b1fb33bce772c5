//! Results as tables, for a terminal or in Markdown.

use super::{Line, Matrix, Origin, Row, number, sections};

/// The heading, and then the rows.
type Table = Vec<Vec<String>>;

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Plain,
    Markdown,
}

pub(crate) fn plain(lines: &[Line]) -> String {
    Style::Plain.report(lines)
}

pub(crate) fn markdown(lines: &[Line]) -> String {
    Style::Markdown.report(lines)
}

impl Style {
    fn report(self, lines: &[Line]) -> String {
        let mut blocks = Vec::new();
        for section in sections(lines) {
            if !section.rows.is_empty() {
                blocks.push(self.heading(&format!("Suite {}", self.code(section.suite))));
                blocks.extend(section.origins.iter().map(|origin| self.origin(origin)));
                blocks.push(self.table(&self.ratios(&section.rows)));
            }
            for (matrix, origin) in section.matrices {
                blocks.push(self.heading(&format!(
                    "{}: {}",
                    self.code(&matrix.name),
                    matrix.title
                )));
                blocks.extend([self.origin(origin), matrix.setup.clone()]);
                blocks.push(self.table(&points(matrix)));
                blocks.extend(matrix.omissions());
            }
        }
        blocks.iter().map(|block| format!("{block}\n")).collect::<Vec<_>>().join("\n")
    }

    fn heading(self, text: &str) -> String {
        if self == Self::Markdown { format!("### {text}") } else { text.into() }
    }

    fn code(self, text: &str) -> String {
        if self == Self::Markdown { format!("`{text}`") } else { text.into() }
    }

    fn origin(self, origin: &Origin) -> String {
        format!(
            "{} on {}, with {}.",
            self.code(&origin.command()),
            origin.machine(),
            origin.versions()
        )
    }

    fn ratios(self, rows: &[&Row]) -> Table {
        let heading = ["Name", "Ratio", "Floor", "Goal", "", "Product", "Peer", "Against"];
        let cells = |row: &&Row| {
            vec![
                self.code(&row.name),
                with_spread(row.ratio, row.min, row.max),
                row.floor.to_string(),
                row.goal.to_string(),
                row.verdict().into(),
                figure(row.product, &row.unit) + &latency(row.product_p99_us),
                figure(row.peer, &row.unit) + &latency(row.peer_p99_us),
                row.against.clone(),
            ]
        };
        [heading.map(String::from).into()].into_iter().chain(rows.iter().map(cells)).collect()
    }

    fn table(self, table: &Table) -> String {
        let mut lines = Vec::new();
        if self == Self::Markdown {
            lines.extend(table.iter().map(|cells| format!("| {} |", cells.join(" | "))));
            lines.insert(1, format!("|{}", "---|".repeat(table[0].len())));
        } else {
            let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
            let pad = |(nth, cell): (_, &String)| format!("{cell:0$}  ", width(nth).unwrap_or(0));
            let join = |cells: &Vec<String>| cells.iter().enumerate().map(pad).collect::<String>();
            lines.extend(table.iter().map(|cells| join(cells).trim_end().to_owned()));
        }
        lines.join("\n")
    }
}

/// A column for each series.
fn points(matrix: &Matrix) -> Table {
    let series = matrix.each(|place| place.series.clone());
    let mut table = vec![[vec![String::new(), matrix.axis.clone()], series.clone()].concat()];
    for (panel, unit) in matrix.each(|place| (&place.panel, &place.unit)) {
        for x in matrix.each(|place| place.x) {
            let cell = |series: &String| {
                let point = matrix.at(panel, series, x);
                point.map(|it| with_spread(it.median, it.min, it.max)).unwrap_or_default()
            };
            let labels = [format!("{panel}, {unit}"), x.to_string()];
            table.push(labels.into_iter().chain(series.iter().map(cell)).collect());
        }
    }
    table
}

fn with_spread(median: f64, min: f64, max: f64) -> String {
    format!("{} ({}–{})", number(median), number(min), number(max))
}

fn latency(p99_us: Option<f64>) -> String {
    match p99_us {
        Some(micros) if micros >= 1e3 => format!(", p99 {} ms", number(micros / 1e3)),
        Some(micros) => format!(", p99 {} µs", number(micros)),
        None => String::new(),
    }
}

fn figure(value: f64, unit: &str) -> String {
    if value >= 10_000.0 {
        format!("{:.0}k {unit}", value / 1e3)
    } else {
        format!("{} {unit}", number(value))
    }
}
