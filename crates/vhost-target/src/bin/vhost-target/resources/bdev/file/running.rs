//! A file bdev that is open.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bdev::{Bdev, File, LockState, WriteClaim};
use serde_json::Value as Json;

use crate::resources::bdev::failed_flush::{self, Note};
use crate::resources::{Legacy, Running};
use crate::topology::Problem;

pub(crate) struct OpenFile {
    pub(crate) file: Arc<File>,
    pub(super) origin: Origin,
    pub(super) note: Note,
    /// Why it is read-only, if its spec does not ask for that.
    pub(super) read_only_because: Option<&'static str>,
}

/// What was at a path before a bdev opened it.
pub(in crate::resources::bdev) struct Origin {
    path: PathBuf,
    was_empty: bool,
}

impl Origin {
    pub(in crate::resources::bdev) fn of(path: &Path) -> Self {
        let was_empty = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == 0);
        Self { path: path.to_owned(), was_empty }
    }

    pub(in crate::resources::bdev) fn restore(&self, was_created: bool) -> Result<(), Problem> {
        let undone = if was_created {
            fs::remove_file(&self.path)
        } else if self.was_empty {
            fs::File::options().write(true).open(&self.path).and_then(|file| file.set_len(0))
        } else {
            Ok(())
        };
        undone.map_err(Problem::from_error)
    }
}

impl Running for OpenFile {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.file.clone())
    }

    fn warnings(&self) -> Vec<String> {
        if self.file.is_cut_short() {
            let warning = "every request fails, since its file was cut short or copied over; put the \
                           right file back, and name this bdev with --adopt to open it again";
            return vec![warning.into()];
        }
        if let Some(why) = self.read_only_because {
            return vec![format!("it is read-only, since its file cannot be written: {why}")];
        }
        vec![match self.file.lock_state() {
            LockState::Awaited => {
                "its VM's requests wait, since another daemon has the file's lock; \
                 that one hands it over when its own VM has migrated or ended"
                    .into()
            }
            LockState::Unavailable(error) => {
                format!("its VM's requests wait, since the file cannot be locked: {error}")
            }
            LockState::Withheld(error) => format!(
                "the file's lock is not handed over, since writes may be lost: {error}; \
                 check the guest's data, and delete this bdev to let go"
            ),
            _ => return self.note.warning(&self.file).into_iter().collect(),
        }]
    }

    fn is_stand_in(&self) -> bool {
        self.file.is_cut_short()
    }

    fn bequeath(&self) -> Result<Legacy, Problem> {
        Legacy::of([&self.file])
    }

    fn is_busy(&self) -> bool {
        self.file.is_letting_go()
    }

    fn postscript(&self) -> Json {
        let mut postscript = failed_flush::postscript(&self.file);
        if matches!(self.file.lock_state(), LockState::Held | LockState::Withheld(_)) {
            postscript["has_lock"] = true.into();
        }
        if self.file.is_cut_short() {
            postscript["is_cut_short"] = true.into();
        }
        postscript
    }

    fn catch_up(&self, postscript: &Json) -> Option<WriteClaim> {
        failed_flush::catch_up(&self.file, postscript);
        if postscript["is_cut_short"] == true {
            self.file.mark_cut_short();
        }
        (postscript["has_lock"] == true).then(|| self.file.inherit_lock())
    }

    /// This is the last chance to notice a cut, and to leave its note.
    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.file.is_cut_short();
        Ok(())
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        self.origin.restore(self.file.was_created())
    }
}
