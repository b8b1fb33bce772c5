//! `kind = "file"`.

mod access;
mod content;
mod cut;
mod format;
mod pin;
mod preflight;
mod running;
mod users;
mod watch;

use std::fs::{self, Metadata};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, File, FileOptions, Fingerprint, Info, LockState};
use control_api::status::{BdevKindStatus, Details, FileStatus};
use rustix::fs::OFlags;

pub use format::{check_raw, mark_raw};
pub(super) use pin::{Pin, check_and_pin};
pub use running::OpenFile;
pub(super) use running::Origin;
pub use users::check_new_paths;

use super::failed_flush::Note;
use crate::{Claim, Context, PreflightInput, ResourceSpec, Running};
use access::Obstacle;
use engine::topology::host::Identity;
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::value::words;
use engine::topology::{Problem, Resource};
use watch::{Notes, Watch};

words! {
    enum Format { Raw = "raw" }
}

spec! {
    struct FileSpec {
        /// The raw file or block device
        path: PathBuf,
        /// The length that the file has, or is created with, or grows to while in use
        size: Option<Size>,
        /// Bypass the host's page cache
        direct: bool = false,
        /// Refuse writes, and share the file with other readers
        read_only: bool = false,
        /// 512 or 4096 [default: 512, or a block device's own]
        block_size: Option<BlockSize>,
        /// Let other daemons that say so too have the file open, and hand it over as its VM
        /// migrates
        migratable: bool = false,
        /// "raw", to serve a new file's bytes even if they look like an image format or an archive
        format: Option<Format>,
    }
}

impl FileSpec {
    fn refuse(&self, cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Problem {
        Problem::new(format_args!("{:?} {cause}", self.path), remedy).under("path")
    }

    /// A number that stays the same after a restart, and differs for any bdev that may run beside
    /// this one.
    #[expect(clippy::cast_possible_truncation, reason = "it is a hash")]
    fn reader_number(&self, cx: &Context) -> u32 {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        hasher.hash_one((cx.state_dir, cx.id.name.as_str(), format!("{self:?}"))) as u32
    }

    fn options(&self, read_only: bool, cx: &Context) -> FileOptions {
        let options = File::options().direct(self.direct).read_only(read_only).round_up(true);
        let options = options.migratable(self.migratable).reader(self.reader_number(cx));
        self.block_size.into_iter().fold(options, FileOptions::block_size)
    }

    /// Whether the file is to be opened for reading only.
    fn opens_read_only(&self, saved: Option<&Pin>, cx: &Context) -> Result<bool, Problem> {
        let Some(obstacle) = Obstacle::of(&self.path).filter(|_| !self.read_only) else {
            return Ok(self.read_only);
        };
        // A saved bdev with no pin could open its file for writing, as even a read-only device
        // allows.
        let was_writable = match saved.cloned().or_else(|| cx.pins.get(cx.id)) {
            Some(Pin { writable, .. }) => writable,
            None => cx.options.is_known && obstacle != Obstacle::ReadOnlyDevice,
        };
        match obstacle {
            _ if !was_writable && !self.migratable => Ok(true),
            Obstacle::NoWriteBit => Ok(false),
            _ => Err(self.unwritable(obstacle)),
        }
    }

    fn open(&self, saved: Option<&Pin>, cx: &Context) -> Result<File, Problem> {
        let options = self.options(self.opens_read_only(saved, cx)?, cx);
        let (found, Some(size)) = (fs::metadata(&self.path).ok(), self.size) else {
            return options.open(&self.path).map_err(crate::bdev::open_problem);
        };
        match found {
            Some(found) if self.has_outgrown(&found, cx.options) => {
                let (id, length) = (cx.id, self.size_in(&found));
                tracing::warn!(
                    "{id}: its file has grown to {length}, all in use; set its size to that"
                );
                Ok(options.open(&self.path).map_err(crate::bdev::open_problem)?)
            }
            Some(found) if self.is_to_regrow(&found, cx.options) => {
                let file = options.open(&self.path).map_err(crate::bdev::open_problem)?;
                file.grow(size.0).map(|()| file).map_err(|error| self.cannot_grow(&error))
            }
            _ => Ok(options
                .size(size.0)
                .create(cx.options.may_create)
                .open(&self.path)
                .map_err(crate::bdev::open_problem)?),
        }
    }

    /// Goes on with the last daemon's descriptor, as writable as it was and with no smaller a disk.
    fn inherit(&self, fd: OwnedFd, saved: Option<&Pin>, cx: &Context) -> Result<File, Problem> {
        let is_writable = rustix::fs::fcntl_getfl(&fd).is_ok_and(|it| it.contains(OFlags::RDWR));
        let block = u64::from(self.block_size.unwrap_or_default().bytes());
        let pinned = saved.and_then(|pin| Some(pin.length_of(&fd)?.next_multiple_of(block)));
        let least = pinned.max(self.size.map(|size| size.0)).unwrap_or(0);
        self.options(!is_writable, cx)
            .size(least)
            .adopt(fd, &self.path)
            .map_err(crate::bdev::open_problem)
    }

    /// Marks a file that a guest is about to write as raw, unless it looks like something else.
    fn mark(&self, file: &File) {
        let is_raw = |peeked| check_raw(&peeked, &self.path, "").is_ok();
        if !file.info().read_only()
            && format::marked_size(file) != Some(file.info().size())
            && format::peek(&self.path).filter(|_| self.path.is_file()).is_some_and(is_raw)
        {
            mark_raw(file, file.info().size());
        }
    }

    fn cannot_grow(&self, error: &std::io::Error) -> Problem {
        self.refuse(format_args!("cannot grow: {error}"), "check the file, and the space for it")
    }
}

impl ResourceSpec for FileSpec {
    fn names_pinned_file(&self, pins: &engine::Pins) -> bool {
        pin::is_pinned(&self.path, pins)
    }

    fn check(&self) -> Result<(), Problem> {
        if self.migratable && self.read_only {
            let cause = "readers share a file anyway";
            return Err(Problem::new(cause, "leave this out").under("migratable"));
        }
        Ok(())
    }

    fn claim(&self) -> Option<Claim<'_>> {
        Some(Claim { key: "path", path: &self.path, shared: self.read_only })
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.predict(preflight)
    }

    fn warnings(&self) -> Vec<Problem> {
        let warning = |obstacle: Obstacle| {
            let why = obstacle.reason();
            let cause = format!("cannot be written ({why}), so a new disk on it is read-only");
            self.refuse(cause, "set read_only to say so, or make it writable")
        };
        Obstacle::of(&self.path).filter(|_| !self.read_only).map(warning).into_iter().collect()
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let origin = Origin::of(&self.path);
        let saved = Pin::saved(&self.path, cx);
        let file = Arc::new(match cx.inherited()? {
            Some(fd) => self.inherit(fd, saved.as_ref(), cx)?,
            None => self.open(saved.as_ref(), cx)?,
        });
        check_and_pin(&file, &self.path, saved.as_ref(), cx)?;
        cut::check_and_watch(&file, &self.path, cx)?;
        self.mark(&file);
        let read_only_because = (file.info().read_only() && !self.read_only)
            .then(|| Obstacle::of(&self.path).map_or("it was so when opened", Obstacle::reason));
        let note = Note::keep(Some(&file), cx)?;
        let is_watched = !file.info().read_only() && content::link_to(&*file).is_file();
        let watch = is_watched.then(|| Watch::new(&*file, &self.path, cx));
        let blank_note = Notes::of(&Fingerprint::of(&*file), cx.state_dir).blank;
        Ok(Box::new(OpenFile { file, origin, note, read_only_because, watch, blank_note }))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["migratable", "format"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(OpenFile { file, .. }) = cx.own() else { return Ok(()) };
        file.set_migratable(self.migratable).map_err(|error| {
            let cause = format!("the lock of {:?} cannot be changed: {error}", self.path);
            Problem::new(cause, "delete the bdev in other daemons first").under("migratable")
        })
    }

    fn status(&self, cx: &Context) -> Details {
        let lock = cx.own().map(|OpenFile { file, .. }| match file.lock_state() {
            LockState::Held | LockState::Withheld(_) => "held",
            LockState::Released => "released",
            _ => "awaited",
        });
        BdevKindStatus::File(FileStatus { migratable: self.migratable, lock: lock.map(Into::into) })
            .into()
    }

    /// The bdev can grow in place, if the path still leads to the file that is open. The preflight
    /// refuses a size that the file is longer than.
    fn can_update_in_place(&self, next: &Resource, cx: &Context) -> bool {
        let (Some(next), Some(own)) = (next.spec::<Self>(), cx.instances.get(cx.id)) else {
            return false;
        };
        let file = fs::metadata(&self.path).ok().filter(Metadata::is_file);
        let least = file.map(|file| self.size_in(&file)).or(next.size).map(|size| size.0);
        let Self { size, migratable, format, .. } = *self;
        *self == Self { size, migratable, format, ..next.clone() }
            && own.file == Some(Identity::of(&self.path))
            && cx.own_bdev().is_some_and(|own| least.is_none_or(|size| size >= own.info().size()))
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        let Some(OpenFile { file, .. }) = cx.own() else { return Ok(()) };
        let grown = match self.size {
            Some(size) if size.0 <= file.info().size() => Ok(()),
            Some(size) => file.grow(size.0),
            None => file.refresh(),
        };
        grown.map_err(|error| self.cannot_grow(&error))?;
        pin::pin_length(file, cx);
        if !file.info().read_only() && format::marked_size(&**file).is_some() {
            mark_raw(&**file, file.info().size());
        }
        Ok(())
    }
}

pub(super) fn is_migratable(resource: &Resource) -> bool {
    resource.spec::<FileSpec>().is_some_and(|file| file.migratable)
}
