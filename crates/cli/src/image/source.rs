//! An image that is being read. All its files are opened here, each only if the flags allow it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use clap::Args;
use control_api::text::quoted;
use resources::bdev::file::check_raw;
use rustix::fs::OFlags;

use super::qcow2::{self, Header, Qcow2};
use super::{Format, fault};
use crate::{Failure, complain};

const MOST_LAYERS: usize = 16;

#[derive(Args, Clone, Copy, Debug)]
pub(super) struct Trust {
    /// Follow the image's backing files. An image can name any file that you can read
    #[arg(long)]
    allow_backing: bool,
    /// Read the image's external data file. An image can name any file that you can read
    #[arg(long)]
    allow_data_file: bool,
    /// Import a raw image's bytes even if they look like an image format or an archive
    #[arg(long)]
    force: bool,
}

pub(super) enum Contents {
    Raw(File),
    Qcow2(Box<Qcow2>),
}

pub(super) struct Layer {
    pub(super) path: PathBuf,
    pub(super) size: u64,
    pub(super) contents: Contents,
}

/// The image, and then each backing file. A [`Reader`](super::reader::Reader) reads them.
pub(super) struct Source(Vec<Layer>);

pub(super) fn damaged<E: Into<qcow2::Error>>(path: &Path) -> impl Fn(E) -> Failure {
    move |error| format!("{path:?} {}", error.into()).into()
}

/// Opens a file that can be read at any place, and locks it against writers.
fn open_file(path: &Path) -> Result<File, Failure> {
    let unreadable = |error| {
        fault(path, format_args!("cannot be opened: {error}"), "check the path and its permissions")
    };
    let kind = fs::metadata(path).map_err(unreadable)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(fault(path, "is no regular file or block device", "save the image to a file"));
    }
    let mut options = File::options();
    let file = options.read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path);
    let file = file.map_err(unreadable)?;
    if !bdev::File::keep_writers_out(&file) {
        return Err(fault(path, "is open for writing", "stop the VM or daemon that has it first"));
    }
    Ok(file)
}

/// Opens one layer, and also returns its backing file, if it has one.
fn open_layer(
    path: PathBuf,
    format: Format,
    trust: Trust,
) -> Result<(Layer, Option<(PathBuf, Format)>), Failure> {
    let mut file = open_file(&path)?;
    if format == Format::Raw {
        let size = file.seek(SeekFrom::End(0)).map_err(damaged(&path))?;
        return Ok((Layer { path, size, contents: Contents::Raw(file) }, None));
    }
    let header = Header::read(&file).map_err(damaged(&path))?;
    let follow = |name: &Option<PathBuf>, what: &str, flag: &str, is_allowed: bool| match name {
        Some(name) if !is_allowed => Err(fault(
            &path,
            format_args!("has the {what} {}", quoted(&name.to_string_lossy())),
            format_args!("if you trust the image to name a file on this host, give {flag}"),
        )),
        _ => Ok(name.as_ref().map(|name| path.with_file_name("").join(name))),
    };
    let data_file =
        follow(&header.data_file, "data file", "--allow-data-file", trust.allow_data_file)?;
    let backing =
        follow(&header.backing_file, "backing file", "--allow-backing", trust.allow_backing)?;
    let backing = match (backing, header.backing_format.as_deref()) {
        (None, _) => None,
        (Some(next), Some(b"raw")) => Some((next, Format::Raw)),
        (Some(next), Some(b"qcow2")) => Some((next, Format::Qcow2)),
        _ => {
            let cause =
                "does not say that its backing file is raw or qcow2, and that is never guessed";
            let remedy =
                "say so with `qemu-img rebase -u -F`, or flatten it with `qemu-img convert`";
            return Err(fault(&path, cause, remedy));
        }
    };
    if header.snapshots > 0 {
        complain("warning", &format!("{path:?} has internal snapshots, which are not imported"));
    }
    let (size, data_file) = (header.size, data_file.map(|it| open_file(&it)).transpose()?);
    let image = Qcow2::new(header, file, data_file).map_err(damaged(&path))?;
    Ok((Layer { path, size, contents: Contents::Qcow2(image.into()) }, backing))
}

impl Source {
    pub(super) fn open(path: &Path, format: Format, trust: Trust) -> Result<Self, Failure> {
        let (mut layers, mut next) = (Vec::new(), Some((path.to_owned(), format)));
        while let Some((file, format)) = next {
            if layers.len() == MOST_LAYERS {
                let cause =
                    format!("is in a chain of more than {MOST_LAYERS} images, or in a loop");
                return Err(fault(path, cause, "flatten it with `qemu-img convert`"));
            }
            let (layer, backing) = open_layer(file, format, trust)?;
            layers.push(layer);
            next = backing;
        }
        match &layers[..] {
            [Layer { size: 0, .. }, ..] => {
                Err(fault(path, "holds an empty disk", "check the path"))
            }
            [Layer { contents: Contents::Raw(file), .. }] if !trust.force => {
                check_raw(file, path, "give --force").map_err(|problem| problem.message)?;
                Ok(Self(layers))
            }
            _ => Ok(Self(layers)),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.0.first().map_or(0, |layer| layer.size)
    }

    pub(super) fn layers(&self) -> &[Layer] {
        &self.0
    }
}
