//! Lays out every table, and fits it to a width.

use control_api::text::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A name is cut to this width before any column is dropped.
const NAME_WIDTH: usize = 18;

/// Text at the end of a line is cut to this width before any column is dropped.
const TAIL_WIDTH: usize = 12;

/// A column of numbers is at least this wide, so that it stays put as the numbers change.
const NUMBER_WIDTH: usize = 6;

/// How a terminal shows a line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    Plain,
    Title,
    Heading,
    /// The line shows something that is wrong.
    Alert,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Line {
    pub(crate) text: String,
    pub(crate) style: Style,
}

impl Line {
    pub(crate) fn new(style: Style, text: &str, width: usize) -> Self {
        Self { text: cut(printable(text).trim_end(), width), style }
    }
}

pub(crate) type Row<const N: usize> = (Style, [String; N]);

#[derive(Clone, Copy)]
pub(crate) struct Column<'a> {
    title: &'a str,
    /// Numbers are set flush right.
    is_number: bool,
    /// In a narrow terminal the columns with the highest priority are dropped first, and those with
    /// 0 never are.
    drop_priority: u8,
}

pub(crate) const fn text(title: &str, drop_priority: u8) -> Column<'_> {
    Column { title, is_number: false, drop_priority }
}

pub(crate) const fn number(title: &str, drop_priority: u8) -> Column<'_> {
    Column { title, is_number: true, drop_priority }
}

/// A heading and the rows, or no lines if there are no rows. The first column is the name, and
/// `gap` spaces part the columns.
pub(crate) fn lay_out<const N: usize>(
    columns: [Column; N],
    rows: Vec<Row<N>>,
    gap: usize,
    width: usize,
) -> Vec<Line> {
    let heading = rows.first().map(|_| (Style::Heading, columns.map(|it| it.title.to_owned())));
    let rows = rows.into_iter().map(|(style, cells)| (style, cells.map(printable)));
    let rows: Vec<_> = heading.into_iter().chain(rows).collect();
    let widths = fit(&columns, &rows, gap, width);
    let line = |(style, cells): &Row<N>| {
        let mut line = String::new();
        for (index, column) in columns.iter().enumerate() {
            let Some(width) = widths[index] else { continue };
            let cell = if index == 0 { shorten } else { cut }(&cells[index], width);
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            // Text at the end stands at least two spaces from what is before it.
            let lead = match index {
                0 => 0,
                _ if index == N - 1 && !column.is_number => gap.max(2),
                _ => gap,
            };
            line += &" ".repeat(lead);
            line += &if column.is_number { padding + &cell } else { cell + &padding };
        }
        Line::new(*style, &line, width)
    };
    rows.iter().map(line).collect()
}

/// The width of each column that is not dropped.
fn fit<const N: usize>(
    columns: &[Column; N],
    rows: &[Row<N>],
    gap: usize,
    width: usize,
) -> [Option<usize>; N] {
    let natural: [usize; N] = std::array::from_fn(|index| {
        let least = if columns[index].is_number { NUMBER_WIDTH } else { 0 };
        rows.iter().map(|(_, cells)| cells[index].width()).fold(least, usize::max)
    });
    let mut widths = natural;
    widths[0] = widths[0].min(NAME_WIDTH);
    if !columns[N - 1].is_number {
        widths[N - 1] = widths[N - 1].min(TAIL_WIDTH);
    }
    let mut shown: Vec<_> = (0..N).collect();
    let total = |shown: &[usize]| shown.iter().map(|&index| widths[index] + gap).sum::<usize>();
    while total(&shown) > width
        && let Some(highest @ 1..) = shown.iter().map(|&index| columns[index].drop_priority).max()
    {
        shown.retain(|&index| columns[index].drop_priority != highest);
    }
    let mut room = width.saturating_sub(total(&shown));
    for index in [0, N - 1] {
        let more = (natural[index] - widths[index]).min(room);
        (widths[index], room) = (widths[index] + more, room - more);
    }
    std::array::from_fn(|index| shown.contains(&index).then_some(widths[index]))
}

fn fitting(chars: impl Iterator<Item = char>, mut width: usize) -> impl Iterator<Item = char> {
    chars.take_while(move |c| {
        width.checked_sub(c.width().unwrap_or(0)).map(|left| width = left).is_some()
    })
}

/// Fits `text` to `width` by leaving out its end.
fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    fitting(text.chars(), width.saturating_sub(1)).chain((width > 0).then_some('~')).collect()
}

/// Fits a name to `width` by leaving out its middle, since names tend to differ at one end.
fn shorten(name: &str, width: usize) -> String {
    if name.width() <= width {
        return name.to_owned();
    }
    let end: Vec<_> = fitting(name.chars().rev(), width / 2).collect();
    cut(name, width - width / 2).chars().chain(end.into_iter().rev()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_table_drops_columns_and_the_middles_of_names_and_never_overflows() {
        let name = "production-磁盘-of-the-database-17";
        let row = |width| {
            let columns = [text("NAME", 0), number("A", 0), number("B", 1), text("STATE", 0)];
            let rows = vec![(Style::Plain, [name, "1", "2", "fine"].map(str::to_owned))];
            lay_out(columns, rows, 1, width).remove(1).text
        };
        assert_eq!(row(80), format!("{name}      1      2  fine"));
        assert_eq!(row(32), "producti~tabase-17      1  fine");
        (0..80).for_each(|width| assert!(row(width).width() <= width, "{width}"));
    }
}
