//! `status` and `stats` for people.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use unicode_width::UnicodeWidthStr;

use crate::daemon::report::{Health, Stats, Status};
use crate::resources::Section;
use crate::resources::device::Attachment;
use crate::text::printable;

/// Columns two spaces apart, or nothing if there are no rows.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut rows: Vec<_> = rows.map(|row| row.map(printable)).collect();
    if rows.is_empty() {
        return String::new();
    }
    rows.insert(0, header.map(str::to_owned));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let line: String =
            cells.map(|(cell, w)| cell.clone() + &" ".repeat(w + 2 - cell.width())).collect();
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

pub(crate) fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// One section's entries in `status` or `stats`, by name.
pub(crate) struct Rows<'a>(&'a Json);

impl<'a> Rows<'a> {
    pub(crate) fn of(sections: &'a Json, section: Section) -> Self {
        Self(&sections[section.key()])
    }

    /// The entries that read as a `T`, which may leave members out.
    pub(crate) fn each<T: DeserializeOwned>(
        &self,
    ) -> impl Iterator<Item = (String, T)> + use<'a, T> {
        let entries = self.0.as_object().into_iter().flatten();
        entries.filter_map(|(name, entry)| Some((name.clone(), T::deserialize(entry).ok()?)))
    }

    /// The same, for `status`.
    pub(crate) fn with_health<T: DeserializeOwned>(
        &self,
    ) -> impl Iterator<Item = (String, Health, T)> {
        self.each().filter_map(|(name, own): (String, T)| {
            Health::deserialize(&self.0[&name]).ok().map(|health| (name, health, own))
        })
    }
}

pub(super) fn status(status: &Status) -> String {
    let cores = status.cores.iter().map(|core| {
        let io_uring = (core.io_uring_error.as_ref())
            .map_or_else(|| "yes".to_owned(), |why| format!("no: {why}"));
        [core.cpu.to_string(), status.poll.clone(), core.queues.to_string(), io_uring]
    });
    let head = [
        format!("vhost-target {}, pid {}\n", printable(&status.version), status.pid),
        table(["CORE", "POLL", "QUEUES", "IO_URING"], cores),
    ];
    let sections = (Section::ALL.iter())
        .map(|&section| (section.family().status_table)(&Rows::of(&status.sections, section)));
    let troubles = troubles(status).iter().map(|line| printable(line) + "\n").collect();
    paragraphs(head.into_iter().chain(sections).chain([troubles]))
}

pub(crate) fn troubles(status: &Status) -> Vec<String> {
    let mut lines: Vec<_> = status.cores_error.iter().map(|why| format!("cores: {why}")).collect();
    for &section in Section::ALL {
        let (key, rows) = (section.key(), Rows::of(&status.sections, section));
        for (name, Health { error, warnings, .. }) in rows.each() {
            lines.extend(error.iter().chain(&warnings).map(|why| format!("{key} {name}: {why}")));
        }
        for (name, device) in rows.each::<Attachment>() {
            lines.extend(
                device.troubles().map(|(part, why)| format!("{key} {name}, {part}: {why}")),
            );
        }
    }
    lines
}

pub(super) fn stats(stats: &Stats) -> String {
    let cores = stats.cores.iter().map(|core| {
        [core.cpu.to_string(), format!("{:.3}s", core.busy_seconds), core.sleeps.to_string()]
    });
    let sections = (Section::ALL.iter())
        .map(|&section| (section.family().stats_table)(&Rows::of(&stats.sections, section)));
    paragraphs([table(["CORE", "BUSY", "SLEEPS"], cores)].into_iter().chain(sections))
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
