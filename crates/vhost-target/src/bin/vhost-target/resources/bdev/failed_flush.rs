//! Linux reports a lost write-back once, so the next daemon must hear of it from this one: in an
//! upgrade's postscript, and otherwise by a note in the state directory.
//!
//! The note is a symbolic link, which is made in one step and needs no free block. It holds until
//! the host restarts, since that ends every guest which could still await the lost writes.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bdev::{File, IoError};
use nix::errno::Errno;
use serde_json::{Value as Json, json};

use crate::resources::Context;

pub(super) struct Note(PathBuf);

impl Note {
    /// Has `file` fail its flushes if it did so before, and leave the note if it comes to.
    pub(super) fn keep(file: Option<&File>, cx: &Context) -> Self {
        let path = cx.state_dir.join(format!("flush-{}.failed", cx.id.name.abbreviated(64)));
        let Some(file) = file else { return Self(path) };
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let prefix = format!("{}:", boot.trim());
        match read(&path, &prefix).filter(|_| cx.intent.is_known) {
            Some(errno) => file.fail_flushes(io::Error::from_raw_os_error(errno).into()),
            None => drop(fs::remove_file(&path)),
        }
        let link = path.clone();
        file.on_flush_failure(move |error| {
            if let Err(cause) = symlink(format!("{prefix}{}", errno(error)), &link) {
                tracing::error!("a restart would hide a failed flush: {link:?}: {cause}");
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

fn read(note: &Path, prefix: &str) -> Option<i32> {
    fs::read_link(note).ok()?.to_str()?.strip_prefix(prefix)?.parse().ok()
}

fn errno(error: IoError) -> i32 {
    match error {
        IoError::Os(errno) => errno,
        IoError::NoSpace => Errno::ENOSPC as i32,
        _ => Errno::EIO as i32,
    }
}

pub(super) fn postscript(file: &File) -> Json {
    file.flush_failure().map_or(Json::Null, |error| json!({ "flush_error": errno(error) }))
}

pub(super) fn catch_up(file: &File, postscript: &Json) {
    if let Some(errno) = postscript["flush_error"].as_i64().and_then(|it| it.try_into().ok()) {
        file.fail_flushes(io::Error::from_raw_os_error(errno).into());
    }
}
