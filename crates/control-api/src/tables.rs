//! Plain-text tables.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use unicode_width::UnicodeWidthStr;

use crate::text::printable;
use crate::{Health, Section};

/// Columns two spaces apart, or nothing if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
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

pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// One section's entries in `status` or `stats`, by name.
pub struct Rows<'a>(&'a Json);

impl<'a> Rows<'a> {
    pub fn of(sections: &'a Json, section: Section) -> Self {
        Self(&sections[section.key()])
    }

    /// The entries that read as a `T`, which may leave members out.
    pub fn each<T: DeserializeOwned>(&self) -> impl Iterator<Item = (String, T)> + use<'a, T> {
        let entries = self.0.as_object().into_iter().flatten();
        entries.filter_map(|(name, entry)| Some((name.clone(), T::deserialize(entry).ok()?)))
    }

    /// The same, for `status`.
    pub fn with_health<T: DeserializeOwned>(&self) -> impl Iterator<Item = (String, Health, T)> {
        self.each().filter_map(|(name, own): (String, T)| {
            Health::deserialize(&self.0[&name]).ok().map(|health| (name, health, own))
        })
    }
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
