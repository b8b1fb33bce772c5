//! Linux reports a lost write-back once, so the next daemon must hear of it from this one: in an
//! upgrade's final state, and otherwise by a note in the state directory.
//!
//! The note is a symbolic link, which is made in one step and needs no free block. It holds until
//! the host restarts, since that ends every guest which could still await the lost writes.
//!
//! A full filesystem may have no inode for a new link, so spare notes are made in advance: as many
//! as there are bdevs, for any of them to rename. Those are plain files, since a dangling link
//! trips up tools that copy the directory.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io};

use bdev::{File, IoError};
use engine::topology::Problem;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use crate::Context;

/// How many [`Note`]s an engine has, which is how many spares it needs.
#[derive(Default)]
struct NoteCount(AtomicUsize);

/// Where one bdev records a failed flush.
pub(super) struct Note {
    path: PathBuf,
    count: Arc<NoteCount>,
}

impl Drop for Note {
    fn drop(&mut self) {
        self.count.0.fetch_sub(1, Relaxed);
    }
}

impl Note {
    /// Makes `file` fail its flushes if it did so before, and write the note if one fails later.
    pub(super) fn keep(file: Option<&File>, cx: &Context) -> Result<Self, Problem> {
        // A start that could not read the note would hide the loss.
        let unreadable = |error: io::Error| {
            let cause = format!("cannot tell whether a flush has failed before: {error}");
            Problem::new(cause, "check /proc, and the limit on open files").passing()
        };
        let prefix = durable_file::boot_id().map_err(|error| unreadable(error.into()))? + ":";
        let path = cx.state_dir.join(format!("flush-{}.failed", cx.id.name.abbreviated(64)));
        let this = Self { path, count: cx.engine.shared() };
        make_spare(&this.path, this.count.0.fetch_add(1, Relaxed), &prefix);
        let Some(file) = file else { return Ok(this) };
        match try_read(&this.path, &prefix).map_err(unreadable)?.filter(|_| cx.options.is_known) {
            Some(errno) => file.fail_flushes(io::Error::from_raw_os_error(errno).into()),
            None => drop(fs::remove_file(&this.path)),
        }
        let (note, count) = (this.path.clone(), this.count.clone());
        file.on_flush_failure(move |failure| match (failure, count.0.load(Relaxed)) {
            (Some(error), spares) => {
                write(&note, &prefix, errno(error), spares).unwrap_or_else(|cause| {
                    tracing::error!("a restart would hide a failed flush: {note:?}: {cause}");
                });
            }
            (None, spares) => {
                // A note that stays only makes the next daemon fail flushes that it need not.
                let _ = fs::remove_file(&note);
                (0..spares).for_each(|number| make_spare(&note, number, &prefix));
            }
        });
        Ok(this)
    }

    pub(super) fn warning(&self, file: &File) -> Option<String> {
        Some(format!(
            "every flush fails, since one did and writes may be lost: {}; stop its VMs, repair the \
             storage, remove {:?} and restart the daemon",
            file.flush_failure()?,
            self.path
        ))
    }
}

fn spare(note: &Path, number: usize) -> PathBuf {
    note.with_file_name(format!("flush.spare-{number}"))
}

/// A bdev starts also if there is no room for its spare.
fn make_spare(note: &Path, number: usize, prefix: &str) {
    let spare = spare(note, number);
    if read(&spare, prefix).is_none() {
        let _ = fs::write(&spare, format!("{prefix}{}", Errno::IO.raw_os_error()));
    }
}

fn write(note: &Path, prefix: &str, errno: i32, spares: usize) -> io::Result<()> {
    let link = || symlink(format!("{prefix}{errno}"), note);
    let Err(cause) = link() else { return Ok(()) };
    // Where even a new name finds no room, removing a spare makes some.
    let is_used = |spare: PathBuf| {
        read(&spare, prefix).is_some() && fs::rename(&spare, note).is_ok()
            || fs::remove_file(&spare).and_then(|()| link()).is_ok()
    };
    let mut spares = (0..spares).map(|number| spare(note, number));
    if read(note, prefix).is_some() || spares.any(is_used) { Ok(()) } else { Err(cause) }
}

/// The error number in a note of this boot, which is a link or a former spare.
fn try_read(note: &Path, prefix: &str) -> io::Result<Option<i32>> {
    match fs::read_link(note).or_else(|_| fs::read_to_string(note).map(PathBuf::from)) {
        Ok(text) => Ok(text.to_str().and_then(|text| text.strip_prefix(prefix)?.parse().ok())),
        Err(error) if note.is_file() && error.kind() != io::ErrorKind::InvalidData => Err(error),
        Err(_) => Ok(None),
    }
}

fn read(note: &Path, prefix: &str) -> Option<i32> {
    try_read(note, prefix).ok()?
}

fn errno(error: IoError) -> i32 {
    match error {
        IoError::Os(errno) => errno,
        IoError::NoSpace => Errno::NOSPC.raw_os_error(),
        _ => Errno::IO.raw_os_error(),
    }
}

pub(super) fn save_final(file: &File) -> Json {
    file.flush_failure().map_or(Json::Null, |error| json!({ "flush_error": errno(error) }))
}

pub(super) fn restore_final(file: &File, state: &Json) {
    if let Some(errno) = state["flush_error"].as_i64().and_then(|it| it.try_into().ok()) {
        file.fail_flushes(io::Error::from_raw_os_error(errno).into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spare_becomes_the_note_where_no_link_can_be_made() {
        let dir = tempfile::tempdir().unwrap();
        let note = dir.path().join("flush-a.failed");
        // No filesystem takes a link to so long a name.
        let prefix = "b".repeat(5000);
        make_spare(&note, 0, &prefix);
        write(&note, &prefix, Errno::NOSPC.raw_os_error(), 1).unwrap();
        assert_eq!(read(&note, &prefix), Some(Errno::IO.raw_os_error()));
    }
}
