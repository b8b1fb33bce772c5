//! Linux reports a lost write-back once, so the next daemon must hear of it from this one: in an
//! upgrade's postscript, and otherwise by a note in the state directory.
//!
//! The note is a symbolic link, which is made in one step and needs no free block. It holds until
//! the host restarts, since that ends every guest which could still await the lost writes.
//!
//! A full filesystem may have no inode for a new link, so spare notes are made in advance: as many
//! as there are bdevs, for any of them to rename. Those are plain files, since a dangling link
//! trips up tools that copy the directory.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io};

use bdev::{File, IoError};
use nix::errno::Errno;
use serde_json::{Value as Json, json};

use crate::Context;

/// How many [`Note`]s there are.
static NOTES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Note(PathBuf);

impl Drop for Note {
    fn drop(&mut self) {
        NOTES.fetch_sub(1, Relaxed);
    }
}

impl Note {
    /// Has `file` fail its flushes if it did so before, and leave the note if it comes to.
    pub(super) fn keep(file: Option<&File>, cx: &Context) -> Self {
        let path = cx.state_dir.join(format!("flush-{}.failed", cx.id.name.abbreviated(64)));
        let number = NOTES.fetch_add(1, Relaxed);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let prefix = format!("{}:", boot.trim());
        make_spare(&path, number, &prefix);
        let Some(file) = file else { return Self(path) };
        match read(&path, &prefix).filter(|_| cx.options.is_known) {
            Some(errno) => file.fail_flushes(io::Error::from_raw_os_error(errno).into()),
            None => drop(fs::remove_file(&path)),
        }
        let note = path.clone();
        file.on_flush_failure(move |failure| match failure {
            Some(error) => write(&note, &prefix, errno(error)).unwrap_or_else(|cause| {
                tracing::error!("a restart would hide a failed flush: {note:?}: {cause}");
            }),
            None => {
                // A note that stays only makes the next daemon fail flushes that it need not.
                let _ = fs::remove_file(&note);
                (0..NOTES.load(Relaxed)).for_each(|number| make_spare(&note, number, &prefix));
            }
        });
        Self(path)
    }

    pub(super) fn warning(&self, file: &File) -> Option<String> {
        Some(format!(
            "every flush fails, since one did and writes may be lost: {}; stop its VMs, mend the \
             storage, remove {:?} and restart the daemon",
            file.flush_failure()?,
            self.0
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
        let _ = fs::write(&spare, format!("{prefix}{}", Errno::EIO as i32));
    }
}

fn write(note: &Path, prefix: &str, errno: i32) -> io::Result<()> {
    let link = || symlink(format!("{prefix}{errno}"), note);
    let Err(cause) = link() else { return Ok(()) };
    // Where even a new name finds no room, removing a spare makes some.
    let is_used = |spare: PathBuf| {
        read(&spare, prefix).is_some() && fs::rename(&spare, note).is_ok()
            || fs::remove_file(&spare).and_then(|()| link()).is_ok()
    };
    let mut spares = (0..NOTES.load(Relaxed)).map(|number| spare(note, number));
    if read(note, prefix).is_some() || spares.any(is_used) { Ok(()) } else { Err(cause) }
}

fn read(note: &Path, prefix: &str) -> Option<i32> {
    let text = fs::read_link(note).or_else(|_| fs::read_to_string(note).map(PathBuf::from));
    text.ok()?.to_str()?.strip_prefix(prefix)?.parse().ok()
}

fn errno(error: IoError) -> i32 {
    match error {
        IoError::Os(errno) => errno,
        IoError::NoSpace => Errno::ENOSPC as i32,
        _ => Errno::EIO as i32,
    }
}

pub(super) fn save_final(file: &File) -> Json {
    file.flush_failure().map_or(Json::Null, |error| json!({ "flush_error": errno(error) }))
}

pub(super) fn restore_final(file: &File, save_final: &Json) {
    if let Some(errno) = save_final["flush_error"].as_i64().and_then(|it| it.try_into().ok()) {
        file.fail_flushes(io::Error::from_raw_os_error(errno).into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spare_becomes_the_note_where_no_link_can_be_made() {
        let dir = tempfile::tempdir().unwrap();
        NOTES.fetch_add(1, Relaxed);
        let note = Note(dir.path().join("flush-a.failed"));
        // No filesystem takes a link to so long a name.
        let prefix = "b".repeat(5000);
        make_spare(&note.0, 0, &prefix);
        write(&note.0, &prefix, Errno::ENOSPC as i32).unwrap();
        assert_eq!(read(&note.0, &prefix), Some(Errno::EIO as i32));
    }
}
