//! Reports as tables, for people.

pub(crate) mod layout;
mod network;
mod stats;
mod status;

use control_api::text::list;
use control_api::{Health, State};

use self::layout::{Style, lay_out, text};
pub(crate) use self::stats::{other_counters, stats};
pub(crate) use self::status::{connection, status, warnings};

/// Columns two spaces apart and as wide as their cells, or nothing if there are no rows.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = rows.map(|cells| (Style::Plain, cells));
    let lines = lay_out(header.map(|title| text(title, 0)), rows.collect(), 2, usize::MAX);
    lines.into_iter().map(|line| line.text + "\n").collect()
}

/// The parts that are not empty, with a blank line between them.
pub(crate) fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// The items separated by commas, or a dash if there are none.
pub(crate) fn list_or_dash(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    or_dash(Some(list(items)).filter(|text| !text.is_empty()))
}

/// The words whose conditions hold, separated by commas, or a dash if none does.
pub(crate) fn marks(marks: &[(bool, &str)]) -> String {
    list_or_dash(marks.iter().filter_map(|&(holds, word)| holds.then_some(word)))
}

/// A resource's STATE cell. `running` is its word for that state, and the `further` marks follow.
fn state(health: &Health, running: &str, further: &[(bool, &str)]) -> String {
    let is_running = health.state == State::Running;
    let word = if is_running { running } else { health.state.word() };
    let first = [(true, word), (is_running && health.error.is_some(), "unreachable")];
    marks(&[&first, further, &[(health.demo, "demo")]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let rows = [["磁盘", "1"], ["a\n", "2"]].map(|row| row.map(str::to_owned));
        assert_eq!(table(["A", "B"], rows.into_iter()), "A     B\n磁盘  1\na\\n   2\n");
    }
}
