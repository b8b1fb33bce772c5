//! A file bdev that is open.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bdev::{Bdev, File, LockState, WriteClaim};

use super::content;
use super::watch::Watch;
use crate::bdev::failed_flush::{self, Note};
use crate::{HandoverState, Running};
use engine::topology::Problem;

pub struct OpenFile {
    pub file: Arc<File>,
    pub(super) origin: Origin,
    pub(super) note: Note,
    /// Why the bdev is read-only, if its spec does not ask for that.
    pub(super) read_only_because: Option<&'static str>,
    /// The watch on the path, which only a regular file that is served for writing has.
    pub(super) watch: Option<Watch>,
    /// See [`super::watch::Notes::blank`].
    pub(super) blank_note: PathBuf,
}

impl OpenFile {
    fn path_warning(&self) -> Option<String> {
        let watch = self.watch.as_ref()?;
        let path = watch.path();
        if content::is_unlinked(&*self.file) {
            return Some(format!(
                "the daemon holds the only copy of its file, which was removed or replaced at \
                 {path:?}; stop the daemon cleanly, which saves it beside that path as \
                 NAME.rescued-N, or stop its VMs and copy /proc/{}/fd/{}",
                std::process::id(),
                self.file.as_fd().as_raw_fd()
            ));
        }
        watch.is_displaced().then(|| {
            format!(
                "its file is no longer at {path:?}; move it back, or set the path to where it is"
            )
        })
    }

    fn io_warnings(&self) -> Vec<String> {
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
}

/// What was at a path before a bdev opened it.
pub(in crate::bdev) struct Origin {
    path: PathBuf,
    was_empty: bool,
}

impl Origin {
    pub(in crate::bdev) fn of(path: &Path) -> Self {
        let was_empty = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == 0);
        Self { path: path.to_owned(), was_empty }
    }

    pub(in crate::bdev) fn restore(&self, was_created: bool) -> Result<(), Problem> {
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
        self.path_warning().into_iter().chain(self.io_warnings()).collect()
    }

    fn is_placeholder(&self) -> bool {
        self.file.is_cut_short()
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        HandoverState::of([&self.file])
    }

    fn is_busy(&self) -> bool {
        self.file.is_letting_go()
    }

    fn save_final(&self) -> Result<HandoverState, Problem> {
        let mut facts = failed_flush::save_final(&self.file);
        if matches!(self.file.lock_state(), LockState::Held | LockState::Withheld(_)) {
            facts["has_lock"] = true.into();
        }
        if self.file.is_cut_short() {
            facts["is_cut_short"] = true.into();
        }
        Ok(facts.into())
    }

    fn restore_final(&self, state: HandoverState) -> Result<Option<WriteClaim>, Problem> {
        failed_flush::restore_final(&self.file, &state.facts);
        if state.facts["is_cut_short"] == true {
            self.file.mark_cut_short();
        }
        Ok((state.facts["has_lock"] == true).then(|| self.file.inherit_lock()))
    }

    /// This is the last chance to notice a cut or a move, and to leave its note.
    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.file.is_cut_short();
        self.watch.iter().for_each(Watch::check);
        Ok(())
    }

    fn shut_down(self: Box<Self>) -> Result<(), Problem> {
        let (file, path) = (self.file.clone(), self.watch.as_ref().map(|it| it.path().to_owned()));
        if !file.is_cut_short() && content::is_blank(&*file) {
            // Without the note, a blank file in its place only needs `--adopt`.
            let _ = fs::File::create(&self.blank_note);
        }
        self.stop()?;
        let Some(path) = path.filter(|_| content::is_unlinked(&*file)) else { return Ok(()) };
        tracing::warn!("saving the only copy of the file that was at {path:?}");
        let copy = content::rescue(&*file, &path).map_err(|error| {
            let cause =
                format!("the only copy of the file that was at {path:?} was not saved: {error}");
            Problem::new(cause, "look for a part of it beside that path, or restore a backup")
        })?;
        tracing::warn!("the file that was at {path:?} is saved as {copy:?}");
        Ok(())
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        self.origin.restore(self.file.was_created())
    }
}
