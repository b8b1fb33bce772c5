//! An image that is being read. All its files are opened here, each only if the flags allow it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use clap::Args;
use control_api::text::quoted;
use resources::bdev::file::check_raw;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::qcow2::{self, Header, Place, Qcow2};
use super::{Format, fault};
use crate::{Failure, complain};

const MOST_LAYERS: usize = 16;

/// The most of a qcow2 image that is looked through at once, so that a signal is soon heard.
const LONGEST_SKIP: u64 = 1 << 30;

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

enum Contents {
    Raw(File),
    Qcow2(Box<Qcow2>),
}

struct Layer {
    path: PathBuf,
    size: u64,
    contents: Contents,
}

/// The layer that has some bytes, and where it has them.
type Found<'a> = (&'a mut Layer, Place);

/// The image, and then each backing file.
pub(super) struct Source(Vec<Layer>);

fn damaged<E: Into<qcow2::Error>>(path: &Path) -> impl Fn(E) -> Failure {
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

    /// Where the byte at `offset` is, unless it is a zero that no layer stores, and
    /// how many of the next `most` bytes follow it.
    fn locate(&mut self, offset: u64, mut most: u64) -> Result<(Option<Found<'_>>, u64), Failure> {
        for layer in self.0.iter_mut().take_while(|layer| offset < layer.size) {
            let (place, len) = match &mut layer.contents {
                Contents::Raw(_) => (Place::Plain(offset), most),
                Contents::Qcow2(image) => image.locate(offset).map_err(damaged(&layer.path))?,
            };
            most = most.min(len).min(layer.size - offset);
            match place {
                Place::Backing => {}
                Place::Zeros => break,
                _ => return Ok((Some((layer, place)), most)),
            }
        }
        Ok((None, most))
    }

    /// How many bytes from `offset` on are known to be zeros without reading them.
    pub(super) fn zeros_at(&mut self, offset: u64) -> Result<u64, Failure> {
        let rest = self.size() - offset;
        if let [Layer { contents: Contents::Raw(file), path, size }] = &self.0[..] {
            return match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
                Ok(data) => Ok(data.saturating_sub(offset).min(rest)),
                // A file that was cut short meanwhile gives the same answer as a last hole.
                Err(Errno::NXIO) => {
                    qcow2::read_at(file, &mut [0], size - 1).map(|()| rest).map_err(damaged(path))
                }
                Err(_) => Ok(0),
            };
        }
        let mut zeros = 0;
        while zeros < rest.min(LONGEST_SKIP)
            && let (None, len) = self.locate(offset + zeros, rest - zeros)?
        {
            zeros += len;
        }
        Ok(zeros)
    }

    /// Reads the disk. Bytes past the disk's end read as zeros, but a file that ends early is an error.
    pub(super) fn read(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<(), Failure> {
        while !buffer.is_empty() {
            let (found, len) = self.locate(offset, buffer.len() as u64)?;
            let (part, rest) = buffer.split_at_mut(len.try_into()?);
            match found {
                Some((layer, place)) => {
                    layer.read(place, offset, part).map_err(damaged(&layer.path))?;
                }
                None => part.fill(0),
            }
            (offset, buffer) = (offset + len, rest);
        }
        Ok(())
    }
}

impl Layer {
    /// Reads the disk's bytes from `from` on, which are at `place`.
    fn read(&mut self, place: Place, from: u64, buffer: &mut [u8]) -> Result<(), qcow2::Error> {
        match (&mut self.contents, place) {
            (Contents::Raw(file), _) => qcow2::read_at(file, buffer, from)?,
            (Contents::Qcow2(image), Place::Plain(offset)) => image.read_plain(offset, buffer)?,
            (Contents::Qcow2(image), Place::Compressed { offset, len }) => {
                buffer.copy_from_slice(&image.expand(offset, len, from)?[..buffer.len()]);
            }
            (_, Place::Zeros | Place::Backing) => buffer.fill(0),
        }
        Ok(())
    }
}
