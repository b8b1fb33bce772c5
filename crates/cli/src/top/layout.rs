//! Tables that fit a width, and numbers that fit their columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use control_api::text::printable;

const GAP: usize = 1;

/// A name is cut to this before any column is given up.
const NAME_WIDTH: usize = 18;

/// Text at the end of a line is cut to this before any column is given up.
const TAIL_WIDTH: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tone {
    Plain,
    Title,
    Heading,
    /// Something is wrong.
    Alert,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Line {
    pub(super) text: String,
    pub(super) tone: Tone,
}

impl Line {
    pub(super) fn new(tone: Tone, text: &str, width: usize) -> Self {
        Self { text: cut(printable(text).trim_end(), width), tone }
    }
}

pub(super) struct Column {
    title: &'static str,
    /// Columns of numbers have one, so that they stay put as the numbers change.
    fixed: Option<usize>,
    /// In a narrow terminal the highest goes first, and 0 never does.
    luxury: u8,
}

pub(super) const fn text(title: &'static str, luxury: u8) -> Column {
    Column { title, fixed: None, luxury }
}

pub(super) const fn number(title: &'static str, luxury: u8) -> Column {
    Column { title, fixed: Some(6), luxury }
}

/// The first column is the name. There are no lines if there are no rows.
pub(super) fn table<const N: usize>(
    columns: [Column; N],
    rows: &[(Tone, [String; N])],
    width: usize,
) -> Vec<Line> {
    let natural: [usize; N] = std::array::from_fn(|index| {
        let Column { title, fixed, .. } = columns[index];
        let cells = rows.iter().map(|(_, cells)| cells[index].width());
        cells.chain(fixed).fold(title.width(), usize::max)
    });
    let mut widths = natural;
    widths[0] = widths[0].min(NAME_WIDTH);
    if columns[N - 1].fixed.is_none() {
        widths[N - 1] = widths[N - 1].min(TAIL_WIDTH);
    }
    let mut shown: Vec<_> = (0..N).collect();
    let total = |shown: &[usize]| shown.iter().map(|&index| widths[index] + GAP).sum::<usize>();
    while total(&shown) > width
        && let Some(luxury) = shown.iter().map(|&i| columns[i].luxury).max().filter(|&l| l > 0)
    {
        shown.retain(|&index| columns[index].luxury != luxury);
    }
    let mut room = width.saturating_sub(total(&shown));
    for index in [0, N - 1] {
        let more = (natural[index] - widths[index]).min(room);
        (widths[index], room) = (widths[index] + more, room - more);
    }

    let line = |tone, cells: [&str; N]| {
        let mut line = String::new();
        for &index in &shown {
            let is_name = index == 0;
            let cell = if is_name { shorten } else { cut }(cells[index], widths[index]);
            let padding = " ".repeat(widths[index].saturating_sub(cell.width()));
            let is_number = columns[index].fixed.is_some();
            // Text stands a little further from what is before it.
            let lead = if !is_name && !is_number && index == N - 1 { " " } else { "" };
            line += &match is_number {
                true => format!("{padding}{cell} "),
                false => format!("{lead}{cell}{padding} "),
            };
        }
        Line::new(tone, &line, width)
    };
    let heading = rows.first().map(|_| line(Tone::Heading, columns.each_ref().map(|c| c.title)));
    let rows = rows.iter().map(|(tone, cells)| line(*tone, cells.each_ref().map(String::as_str)));
    heading.into_iter().chain(rows).collect()
}

fn fitting(chars: impl Iterator<Item = char>, mut width: usize) -> impl Iterator<Item = char> {
    chars.take_while(move |c| {
        width.checked_sub(c.width().unwrap_or(0)).map(|left| width = left).is_some()
    })
}

/// Loses the end.
fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    fitting(text.chars(), width.saturating_sub(1)).chain((width > 0).then_some('~')).collect()
}

/// Loses the middle, since names tend to differ at one end or the other.
fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let end: Vec<_> = fitting(text.chars().rev(), width / 2).collect();
    cut(text, width - width / 2).chars().chain(end.into_iter().rev()).collect()
}

/// Three digits at most, and the first of `units` that allows it.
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

/// Such as `[|||  ]`, with `cells` between the brackets.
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

    #[test]
    fn a_narrow_table_gives_up_luxuries_and_the_middles_of_names_and_never_overflows() {
        let name = "production-磁盘-of-the-database-17";
        let rows = [(Tone::Plain, [name, "1", "2", "fine"].map(str::to_owned))];
        let row = |width| {
            let columns = [text("NAME", 0), number("A", 0), number("B", 1), text("STATE", 0)];
            table(columns, &rows, width).remove(1).text
        };
        assert_eq!(row(80), format!("{name}      1      2  fine"));
        assert_eq!(row(32), "producti~tabase-17      1  fine");
        (0..80).for_each(|width| assert!(row(width).width() <= width, "{width}"));
    }
}
