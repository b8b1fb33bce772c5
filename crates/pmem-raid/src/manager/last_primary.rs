//! A file in which a host records that its local replicas are current.
//!
//! With a quorum of half the members or fewer, the remote replicas could have gone on alone, so a
//! host that cannot reach them could not start. But if it ran the array last, it knows whether they
//! did.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::format::table::{RUN, Table};
use crate::geometry::Mask;

pub(super) struct LastPrimary {
    path: Option<PathBuf>,
    text: String,
}

/// The start of the file's line, which names the array and its run.
fn heading(table: &Table) -> String {
    format!("{:032x} {:x} ", table.array, table.commit / RUN)
}

fn is_minority(table: &Table) -> bool {
    table.quorum.is_some_and(|quorum| 2 * quorum <= table.slots.len())
}

impl LastPrimary {
    /// Reads the file. A file that cannot be read proves nothing.
    pub(super) fn load(path: Option<&PathBuf>) -> Self {
        let text = path.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        Self { path: path.cloned(), text }
    }

    /// Whether one of `present` has every acknowledged write, and the rest are too few to have
    /// started elsewhere.
    pub(super) fn proves_current(&self, table: &Table, present: Mask) -> bool {
        let noted = self.text.strip_prefix(&heading(table)).and_then(|it| it.strip_suffix('\n'));
        let current = noted.and_then(|mask| Mask::from_str_radix(mask, 16).ok()).unwrap_or(0);
        table.quorum.is_some_and(|quorum| present.count_ones() as usize >= quorum)
            && current & present & table.in_sync() != 0
    }

    /// Records a table that has been committed, before any write is acknowledged under it.
    pub(super) fn note(&mut self, table: &Table, local: Mask) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let current = if is_minority(table) { local & table.in_sync() } else { 0 };
        let text =
            if current == 0 { String::new() } else { format!("{}{current:x}\n", heading(table)) };
        if text != self.text {
            // A partial line proves nothing, so on a full filesystem it is enough to empty the
            // file.
            let mut file = match File::create(path) {
                Err(_) if !path.exists() => return Ok(()),
                file => file?,
            };
            let is_written = file.write_all(text.as_bytes()).is_ok();
            file.sync_data().or_else(|_| fs::remove_file(path))?;
            self.text = if is_written { text } else { String::new() };
        }
        Ok(())
    }
}
