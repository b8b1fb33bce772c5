//! What opening the file would give, told without locking or changing it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use bdev::{BlockSize, File, Info, OpenError};
use rustix::fs::Access;

use super::access::{Obstacle, sysfs_folder};
use super::{FileSpec, format};
use crate::{PreflightInput, StartOptions};
use engine::topology::Problem;
use engine::topology::host::{check_folder, denial};
use engine::topology::size::Size;

/// sysfs counts in these, whatever the device's block size.
const SYSFS_SECTOR_BYTES: u64 = 512;

impl FileSpec {
    pub(super) fn predict(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        let Some(file) = self.find(preflight.options)? else { return self.asked() };
        let shape = self.preflight_shape(&file, preflight)?;
        if let Some(running) = preflight.running {
            return Ok(shape.map(|shape| shape.with_read_only(running.read_only())));
        }
        let is_saved = preflight.options.is_known || preflight.options.has_saved_file;
        let obstacle = Obstacle::of(&self.path)
            .filter(|&it| !self.read_only && (it != Obstacle::NoWriteBit || !is_saved));
        let is_judged = !is_saved && self.format.is_none();
        let peeked = (is_judged || obstacle.is_some()).then(|| format::peek(&self.path)).flatten();
        let has_writer = peeked.as_ref().is_some_and(File::has_writer);
        // If the file has a writer, that is the running bdev, which would not start again.
        if let Some(obstacle) = obstacle.filter(|_| self.migratable || is_saved && has_writer) {
            return Err(self.unwritable(obstacle));
        }
        // The daemon that a VM migrates from has judged the file, before its guest wrote to it.
        if let Some(file) = peeked.filter(|_| is_judged && !(self.migratable && has_writer)) {
            format::check_raw(&file, &self.path, "set format = \"raw\" (`--format raw`)")
                .map_err(|problem| problem.under("path"))?;
        }
        Ok(shape.map(|shape| shape.with_read_only(obstacle.is_some())))
    }

    /// Checks a file that is to be mapped. It must be writable and of whole blocks, and never
    /// grows.
    pub(in crate::bdev) fn preflight_mapped(
        path: &Path,
        (size, block_size): (Option<Size>, Option<BlockSize>),
        options: StartOptions,
    ) -> Result<Option<Info>, Problem> {
        let (direct, read_only, migratable, format) = Default::default();
        let path = path.to_owned();
        let spec = Self { path, size, direct, read_only, block_size, migratable, format };
        let Some(file) = spec.find(options)? else { return spec.asked() };
        if let Some(obstacle @ Obstacle::Denied(_)) = Obstacle::of(&spec.path) {
            return Err(spec.unwritable(obstacle));
        }
        let (length, block) = (Size(file.len()), block_size.unwrap_or_default());
        if file.is_file() && length.check_aligned(block).is_err() {
            return Err(spec.refuse(
                format_args!("holds {length}, which is not a multiple of the block size"),
                format_args!("pad it with `truncate -s %{}`", block.bytes()),
            ));
        }
        let options = StartOptions { is_known: false, adopt: false, ..options };
        spec.preflight_shape(&file, &PreflightInput { bases: Vec::new(), options, running: None })
    }

    fn asked(&self) -> Result<Option<Info>, Problem> {
        self.size.map(|size| size.capacity(self.block_size.unwrap_or_default())).transpose()
    }

    /// The readable file or block device, or `None` if a file is to be created.
    fn find(&self, options: StartOptions) -> Result<Option<Metadata>, Problem> {
        self.asked()?;
        let found = match fs::metadata(&self.path) {
            Ok(file) if file.is_file() || file.file_type().is_block_device() => {
                denial(&self.path, Access::READ_OK).map_or(Ok(Some(file)), |why| {
                    let remedy = "give the daemon's user access to it";
                    Err(self.refuse(format_args!("cannot be read: {why}"), remedy))
                })
            }
            Ok(_) => Err(self.refuse("is no regular file or block device", "correct the path")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.preflight_missing(options).map(|()| None)
            }
            Err(error) => {
                Err(self.refuse(format_args!("is out of reach: {error}"), "check its folders"))
            }
        };
        // A mount or a device may still come, or udev may yet set its permissions.
        found.map_err(Problem::passing)
    }

    fn preflight_shape(
        &self,
        file: &Metadata,
        preflight: &PreflightInput,
    ) -> Result<Option<Info>, Problem> {
        if file.is_file() {
            let block = self.block_size.unwrap_or_default();
            self.preflight_existing(file, preflight)?.capacity(block).map(Some)
        } else if self.migratable {
            Err(crate::bdev::open_problem(OpenError::MigratableDevice { path: self.path.clone() }))
        } else {
            self.preflight_device(&sysfs_folder(file))
        }
    }

    pub(super) fn unwritable(&self, obstacle: Obstacle) -> Problem {
        let remedy = "let the daemon's user write it, or set read_only";
        self.refuse(format_args!("cannot be written: {}", obstacle.reason()), remedy).passing()
    }

    fn preflight_missing(
        &self,
        StartOptions { may_create, is_known, .. }: StartOptions,
    ) -> Result<(), Problem> {
        let remedy = match self.size {
            _ if is_known && !may_create => "correct the path, or put the file back",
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

    fn wrong_size(&self, length: Size, size: Size) -> Problem {
        let cause = format!("{:?} holds {length}, not {size}", self.path);
        Problem::new(cause, "leave the size out, or resize the file").under("size")
    }

    /// Asks a block device's folder in sysfs, as opening the device could have effects.
    fn preflight_device(&self, sysfs: &Path) -> Result<Option<Info>, Problem> {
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

    /// The size of the disk in a regular file: its length, rounded up to a block.
    pub(super) fn size_in(&self, file: &Metadata) -> Size {
        Size(file.len().next_multiple_of(self.block_size.unwrap_or_default().bytes().into()))
    }

    /// Growth is not undone, so a change that failed or was cut short leaves a file that is longer
    /// than its saved size, perhaps with a guest's data at its end.
    pub(super) fn has_outgrown(&self, file: &Metadata, options: StartOptions) -> bool {
        options.is_known && file.is_file() && self.size.is_some_and(|size| size.0 < file.len())
    }

    /// Whether the operator has adopted a file that is shorter than the size, as a backup from
    /// before the disk grew. It then grows again.
    pub(super) fn is_to_regrow(&self, file: &Metadata, options: StartOptions) -> bool {
        let is_short = self.size.is_some_and(|size| size > self.size_in(file));
        options.adopt && !self.read_only && file.is_file() && file.len() > 0 && is_short
    }

    fn preflight_existing(
        &self,
        file: &Metadata,
        preflight: &PreflightInput,
    ) -> Result<Size, Problem> {
        let (length, options, running) = (self.size_in(file), preflight.options, preflight.running);
        let is_intact = running.is_some_and(|running| running.size() <= length.0);
        let is_taken_whole = running.is_none() && self.has_outgrown(file, options);
        let is_saved = options.is_known || options.has_saved_file;
        match self.size {
            Some(size) if length.0 == 0 && options.may_create && !self.read_only => Ok(size),
            Some(size) if is_intact && size > length && !self.read_only => Ok(size),
            Some(size) if running.is_none() && self.is_to_regrow(file, options) => Ok(size),
            _ if length.0 == 0 && is_saved => Err(Problem::passing(
                self.refuse("is empty, and was not", "put the whole file back"),
            )),
            _ if length.0 == 0 => {
                Err(self.refuse("is empty", "extend it, or apply it with a size"))
            }
            Some(size) if size > length && is_saved && !self.read_only => {
                let cause = format!("{:?} holds {}, not {size}", self.path, Size(file.len()));
                let remedy = "if it was cut short, put the whole file back; to serve it as it \
                              is, with zeros after its end, name this bdev with --adopt";
                Err(Problem::passing(Problem::new(cause, remedy).under("size")))
            }
            Some(size) if size != length && !is_taken_whole => {
                Err(self.wrong_size(Size(file.len()), size))
            }
            _ => Ok(length),
        }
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
        let preflight = |size, folder| {
            let path = "/dev/part".into();
            let (direct, read_only, block_size, migratable, format) = Default::default();
            let spec = FileSpec { path, size, direct, read_only, block_size, migratable, format };
            spec.preflight_device(&disk.path().join(folder))
        };
        let shape = preflight(None, "part").unwrap().unwrap();
        assert_eq!((shape.size(), shape.block_size().bytes()), (1 << 20, 4096));
        let refusal = preflight(Some(Size(4096)), "part").unwrap_err();
        assert!(refusal.message.contains("holds 1MiB, not 4KiB"), "{refusal}");
        assert_eq!(preflight(None, "absent"), Ok(None));
    }
}
