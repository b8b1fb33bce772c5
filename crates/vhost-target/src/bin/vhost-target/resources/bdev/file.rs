//! `kind = "file"`.

use std::fs::{self, Metadata};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bdev::{Bdev, BlockSize, File, Info, LockState, OpenError, WriteClaim};
use nix::sys::stat::{major, minor};
use nix::unistd::AccessFlags;
use serde_json::{Value as Json, json};

use super::failed_flush::{self, Note};
use crate::resources::{Claim, Context, Definition, Intent, Legacy, Running, Survey};
use crate::topology::host::{Identity, check_folder, denial};
use crate::topology::size::Size;
use crate::topology::spec::spec;
use crate::topology::{Problem, Resource};

/// sysfs counts in these, whatever the device's block size.
const SYSFS_SECTOR_BYTES: u64 = 512;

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
        /// Let other daemons that say so too have the file open, and hand it over as its VM migrates
        migratable: bool = false,
    }
}

impl FileSpec {
    fn refuse(&self, cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Problem {
        Problem::new(format_args!("{:?} {cause}", self.path), remedy).under("path")
    }

    /// The same after a restart, and another for any bdev that may run beside this one.
    #[expect(clippy::cast_possible_truncation, reason = "it is a hash")]
    fn reader_number(&self, cx: &Context) -> u32 {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        hasher.hash_one((cx.state_dir, cx.id.name.as_str(), format!("{self:?}"))) as u32
    }

    fn survey_missing(&self, may_create: bool) -> Result<(), Problem> {
        let remedy = match self.size {
            _ if self.read_only => "correct the path",
            None => "correct the path, or give a size to have it created",
            Some(_) if !may_create => "correct the path, or put the file back",
            Some(_) if self.path.is_symlink() => "create the file that this link points to",
            Some(_) if self.path.parent().is_some_and(|folder| folder == "/dev") => {
                "attach the device, or correct the path"
            }
            Some(_) => return check_folder(&self.path).map_err(|problem| problem.under("path")),
        };
        Err(self.refuse("does not exist", remedy))
    }

    fn check_access(&self) -> Result<(), Problem> {
        let (verb, why, remedy) = match denial(&self.path, AccessFlags::R_OK) {
            Some(why) => ("read", why, "give the daemon's user access to it"),
            None => match denial(&self.path, AccessFlags::W_OK).filter(|_| !self.read_only) {
                Some(why) => ("written", why, "let the daemon's user write it, or set read_only"),
                None => return Ok(()),
            },
        };
        Err(self.refuse(format_args!("cannot be {verb}: {why}"), remedy))
    }

    fn wrong_size(&self, length: Size, size: Size) -> Problem {
        let cause = format!("{:?} holds {length}, not {size}", self.path);
        Problem::new(cause, "leave the size out, or resize the file").under("size")
    }

    /// Asks a block device's folder in sysfs, as opening the device could have effects.
    fn survey_device(&self, sysfs: &Path) -> Result<Option<Info>, Problem> {
        let number = |name| fs::read_to_string(sysfs.join(name)).ok()?.trim().parse::<u64>().ok();
        let Some(sectors) = number("size") else { return Ok(None) };
        let length = Size(sectors * SYSFS_SECTOR_BYTES);
        if let Some(size) = self.size.filter(|&size| size != length) {
            return Err(self.wrong_size(length, size));
        }
        // A partition has its disk's queue.
        let own =
            number("queue/logical_block_size").or_else(|| number("../queue/logical_block_size"));
        let block = self.block_size.or_else(|| u32::try_from(own?).ok()?.try_into().ok());
        Ok(block.and_then(|block| length.capacity(block).ok()))
    }

    /// Growth is not undone, so a change that failed or was cut short leaves a file that is longer
    /// than its saved size, perhaps with a guest's data at its end.
    fn has_outgrown(&self, file: &Metadata, intent: Intent) -> bool {
        intent.is_known && file.is_file() && self.size.is_some_and(|size| size.0 < file.len())
    }

    fn survey_existing(&self, file: &Metadata, survey: &Survey) -> Result<Size, Problem> {
        let is_intact = survey.running.is_some_and(|running| running.size() <= file.len());
        let (length, block) = (Size(file.len()), self.block_size.unwrap_or_default());
        let is_taken_whole = survey.running.is_none() && self.has_outgrown(file, survey.intent);
        match self.size {
            Some(size) if length.0 == 0 && survey.intent.may_create && !self.read_only => Ok(size),
            Some(size) if is_intact && size > length && !self.read_only => Ok(size),
            _ if length.0 == 0 => {
                Err(self.refuse("is empty", "extend it, or apply it with a size"))
            }
            Some(size) if size != length && !is_taken_whole => Err(self.wrong_size(length, size)),
            _ if length.check_aligned(block).is_err() => Err(self.refuse(
                format_args!("holds {length}, which is not a multiple of the block size"),
                format_args!("pad it with `truncate -s %{}`", block.bytes()),
            )),
            _ => Ok(length),
        }
    }
}

impl Definition for FileSpec {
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

    fn survey(&self, survey: &Survey) -> Result<Option<Info>, Problem> {
        let may_create = survey.intent.may_create;
        let block = self.block_size.unwrap_or_default();
        let asked = self.size.map(|size| size.capacity(block)).transpose()?;
        match fs::metadata(&self.path) {
            Ok(file) if file.is_file() => {
                self.check_access()?;
                self.survey_existing(&file, survey)?.capacity(block).map(Some)
            }
            Ok(file) if file.file_type().is_block_device() => {
                self.check_access()?;
                if self.migratable {
                    return Err(OpenError::MigratableDevice { path: self.path.clone() }.into());
                }
                let (major, minor) = (major(file.rdev()), minor(file.rdev()));
                self.survey_device(Path::new(&format!("/sys/dev/block/{major}:{minor}")))
            }
            Ok(_) => Err(self.refuse("is no regular file or block device", "correct the path")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.survey_missing(may_create).map(|()| asked)
            }
            Err(error) => {
                Err(self.refuse(format_args!("is out of reach: {error}"), "check its folders"))
            }
        }
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = File::options().direct(self.direct).read_only(self.read_only);
        options = options.migratable(self.migratable).reader(self.reader_number(cx));
        if let Some(file) =
            fs::metadata(&self.path).ok().filter(|file| self.has_outgrown(file, cx.intent))
        {
            let (id, length) = (cx.id, Size(file.len()));
            tracing::warn!(
                "{id}: its file has grown to {length}, all in use; set its size to that"
            );
        } else if let Some(size) = self.size {
            options = options.size(size.0).create(cx.intent.may_create);
        }
        if let Some(block_size) = self.block_size {
            options = options.block_size(block_size);
        }
        let origin = Origin::of(&self.path);
        let file = Arc::new(match cx.inherited()? {
            Some(fd) => options.adopt(fd, &self.path)?,
            None => options.open(&self.path)?,
        });
        Ok(Box::new(OpenFile { note: Note::keep(Some(&file), cx), file, origin }))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["migratable"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(OpenFile { file, .. }) = cx.own() else { return Ok(()) };
        file.set_migratable(self.migratable).map_err(|error| {
            let cause = format!("the lock of {:?} cannot be changed: {error}", self.path);
            Problem::new(cause, "delete the bdev in other daemons first").under("migratable")
        })
    }

    fn status(&self, cx: &Context) -> Json {
        let lock = cx.own().map(|OpenFile { file, .. }| match file.lock_state() {
            LockState::Held | LockState::Withheld(_) => "held",
            LockState::Released => "released",
            _ => "awaited",
        });
        json!({ "migratable": self.migratable, "lock": lock })
    }

    /// It can grow, if the path still leads to the file that is open. The survey refuses a size
    /// that the file is longer than.
    fn can_become(&self, next: &Resource, cx: &Context) -> bool {
        let (Some(next), Some(own)) = (next.spec::<Self>(), cx.instances.get(cx.id)) else {
            return false;
        };
        let length = fs::metadata(&self.path).ok().filter(Metadata::is_file).map(|file| file.len());
        let least = length.or(next.size.map(|size| size.0));
        *self == Self { size: self.size, migratable: self.migratable, ..next.clone() }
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
        let remedy = "check the file, and the space for it";
        grown.map_err(|error| self.refuse(format_args!("cannot grow: {error}"), remedy))
    }
}

pub(super) fn is_migratable(resource: &Resource) -> bool {
    resource.spec::<FileSpec>().is_some_and(|file| file.migratable)
}

pub(crate) struct OpenFile {
    pub(crate) file: Arc<File>,
    origin: Origin,
    note: Note,
}

/// What was at a path before a bdev opened it.
pub(super) struct Origin {
    path: PathBuf,
    was_empty: bool,
}

impl Origin {
    pub(super) fn of(path: &Path) -> Self {
        let was_empty = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() == 0);
        Self { path: path.to_owned(), was_empty }
    }

    pub(super) fn restore(&self, was_created: bool) -> Result<(), Problem> {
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
        postscript
    }

    fn catch_up(&self, postscript: &Json) -> Option<WriteClaim> {
        failed_flush::catch_up(&self.file, postscript);
        (postscript["has_lock"] == true).then(|| self.file.inherit_lock())
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        self.origin.restore(self.file.was_created())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_its_own_size_and_its_disks_block_size() {
        let disk = tempfile::tempdir().unwrap();
        for (name, value) in [("queue/logical_block_size", "4096\n"), ("part/size", "2048\n")] {
            let path = disk.path().join(name);
            fs::create_dir(path.parent().unwrap()).unwrap();
            fs::write(path, value).unwrap();
        }
        let survey = |size, folder| {
            let path = "/dev/part".into();
            let (direct, read_only, block_size, migratable) = Default::default();
            let spec = FileSpec { path, size, direct, read_only, block_size, migratable };
            spec.survey_device(&disk.path().join(folder))
        };
        let shape = survey(None, "part").unwrap().unwrap();
        assert_eq!((shape.size(), shape.block_size().bytes()), (1 << 20, 4096));
        let refusal = survey(Some(Size(4096)), "part").unwrap_err();
        assert!(refusal.message.contains("holds 1MiB, not 4KiB"), "{refusal}");
        assert_eq!(survey(None, "absent"), Ok(None));
    }
}
