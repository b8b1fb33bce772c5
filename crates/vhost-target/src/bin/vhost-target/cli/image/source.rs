//! An image that is being read. Every file in it is opened here, so none is without permission.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use clap::Args;
use imago::qcow2::Qcow2;
use imago::raw::Raw;
use imago::{FormatAccess, Mapping, Storage};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use rustix::io::Errno;

use super::{Format, fault, header};
use crate::cli::{Failure, complain};
use crate::text::quoted;

const MOST_LAYERS: usize = 16;
/// QEMU locks this byte of an image that it writes, and our daemon the whole file.
const QEMU_WRITES: i64 = 101;

type Access = FormatAccess<imago::file::File>;

#[derive(Args, Clone, Copy, Debug)]
pub(super) struct Trust {
    /// Follow the image's backing files. It can name any file that you can read
    #[arg(long)]
    allow_backing: bool,
    /// Read the image's external data file. It can name any file that you can read
    #[arg(long)]
    allow_data_file: bool,
}

pub(super) struct Source {
    path: PathBuf,
    access: Access,
    /// A raw image, whose holes only its filesystem knows.
    raw: Option<File>,
}

fn damaged(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| fault(path, format_args!("cannot be read: {error}"), "see `qemu-img check`")
}

/// Opens a file that can be read at any place, and that no one is writing.
fn open_file(path: &Path) -> Result<File, Failure> {
    let unreadable = |error| {
        fault(path, format_args!("cannot be opened: {error}"), "check the path and its permissions")
    };
    let kind = fs::metadata(path).map_err(unreadable)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(fault(path, "is no regular file or block device", "save the image to a file"));
    }
    let mut options = File::options();
    let file = options.read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
    let file = file.map_err(unreadable)?;
    #[expect(clippy::cast_possible_truncation, reason = "the constants are below 4")]
    let [l_type, l_whence, unlocked] =
        [libc::F_WRLCK, libc::SEEK_SET, libc::F_UNLCK].map(|it| it as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: QEMU_WRITES, l_len: 1, l_pid: 0 };
    if fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != unlocked {
        return Err(fault(path, "is open for writing", "stop the VM or daemon that has it first"));
    }
    Ok(file)
}

fn open_layer(path: &Path, format: Format, trust: Trust, depth: usize) -> Result<Access, Failure> {
    let (mut file, damaged) = (open_file(path)?, damaged(path));
    if format == Format::Raw {
        let raw = file.try_into().and_then(|file| Raw::open_image(file, false));
        return Ok(Access::new(raw.map_err(damaged)?));
    }
    let length = file.seek(SeekFrom::End(0)).map_err(&damaged)?;
    header::check(&file, length, path)?;
    let image = file.try_into().and_then(|file| Qcow2::open_image(file, false));
    let mut image: Qcow2<imago::file::File> = image.map_err(&damaged)?;

    let follow = |name: &String, what: &str, flag: &str, is_allowed: bool| {
        let remedy = format!("if you trust the image to name a file on this host, give {flag}");
        let refusal = || fault(path, format_args!("has the {what} {}", quoted(name)), remedy);
        is_allowed.then(|| path.with_file_name("").join(name)).ok_or_else(refusal)
    };
    let data_file = match image.implicit_external_data_file() {
        _ if !image.requires_external_data_file() => None,
        Some(name) => Some(follow(name, "data file", "--allow-data-file", trust.allow_data_file)?),
        None => return Err(fault(path, "does not name its data file", "use `qemu-img amend`")),
    };
    let data_file = data_file.map(|path| open_file(&path)).transpose()?;
    image.set_data_file(data_file.map(TryInto::try_into).transpose().map_err(&damaged)?);

    let backing = image.implicit_backing_file().filter(|name| !name.is_empty());
    let backing =
        backing.map(|name| follow(name, "backing file", "--allow-backing", trust.allow_backing));
    let backing = match (backing.transpose()?, image.implicit_backing_format().map(String::as_str))
    {
        (None, _) => None,
        _ if depth == MOST_LAYERS => {
            let cause = format!("is in a chain of more than {MOST_LAYERS} images, or in a loop");
            return Err(fault(path, cause, "flatten it with `qemu-img convert`"));
        }
        (Some(next), Some("raw")) => Some(open_layer(&next, Format::Raw, trust, depth + 1)?),
        (Some(next), Some("qcow2")) => Some(open_layer(&next, Format::Qcow2, trust, depth + 1)?),
        _ => {
            let cause =
                "does not say that its backing file is raw or qcow2, and that is never guessed";
            let remedy = "say so with `qemu-img rebase -u -F` in an image of compat=1.1, or \
                          flatten it with `qemu-img convert`";
            return Err(fault(path, cause, remedy));
        }
    };
    image.set_backing(backing);
    Ok(Access::new(image))
}

impl Source {
    pub(super) fn open(path: &Path, format: Format, trust: Trust) -> Result<Self, Failure> {
        let access = open_layer(path, format, trust, 1)?;
        if access.size() == 0 {
            return Err(fault(path, "holds an empty disk", "check the path"));
        }
        let raw = (format == Format::Raw).then(|| open_file(path)).transpose()?;
        if raw.as_ref().is_some_and(header::has_magic) {
            complain("warning", &format!("{path:?} begins like qcow2, and is taken as raw"));
        }
        Ok(Self { path: path.to_owned(), access, raw })
    }

    pub(super) fn size(&self) -> u64 {
        self.access.size()
    }

    /// How many bytes from `offset` on are known to be zeros without reading them.
    pub(super) fn zeros_at(&self, offset: u64) -> Result<u64, Failure> {
        let rest = self.size() - offset;
        if let Some(file) = &self.raw {
            return Ok(match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
                Ok(data) => data.saturating_sub(offset).min(rest),
                Err(Errno::NXIO) => rest,
                Err(_) => 0,
            });
        }
        match self.access.get_mapping(offset, rest).map_err(damaged(&self.path))? {
            (Mapping::Zero { .. }, length) => Ok(length),
            _ => Ok(0),
        }
    }

    /// What lies past the end of the disk reads as zeros, but not what lies past the end of a file.
    pub(super) fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Failure> {
        let (damaged, end) = (damaged(&self.path), self.size().min(offset + buffer.len() as u64));
        let mut at = offset;
        while at < end {
            let (mapping, length) = self.access.get_mapping(at, end - at).map_err(&damaged)?;
            if let Mapping::Raw { storage, offset, .. } = mapping
                && offset.saturating_add(length) > storage.size().map_err(&damaged)?
            {
                return Err(header::cut_short(&self.path));
            }
            at += length.max(1);
        }
        self.access.read(buffer, offset).map_err(damaged)
    }
}
