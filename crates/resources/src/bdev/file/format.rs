//! Refusing an image format or an archive where a raw disk is expected.
//!
//! A guest can make its disk look like any format, so only a file that is new is judged. A file
//! that is served for writing is marked with an extended attribute, which no guest can reach. That
//! also tells `check` and other daemons, which have no saved state to go by.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bdev::{Container, Signature};
use rustix::fs::{OFlags, XattrFlags};

use engine::topology::Problem;

/// Holds the disk's size, so that it does not vouch for another image that is copied over the file.
const MARK: &str = "user.vhost-target.raw";

/// The most by which a disk is larger than its file.
const ROUNDING: u64 = 4095;

/// Marks a file as a raw disk of `size` bytes.
pub fn mark_raw(file: impl AsFd, size: u64) {
    if marked_size(&file) != Some(size) {
        // Where there are no such attributes, the saved state is all that vouches for the file.
        let _ = rustix::fs::fsetxattr(file, MARK, size.to_string().as_bytes(), XattrFlags::empty());
    }
}

pub(super) fn marked_size(file: impl AsFd) -> Option<u64> {
    let mut text = [0; 20];
    let len = rustix::fs::fgetxattr(file, MARK, &mut text).ok()?;
    str::from_utf8(&text[..len]).ok()?.parse().ok()
}

/// Opens a regular file or a block device, to look at it.
pub(super) fn peek(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path).ok()
}

/// Fails if `file` is not raw. `insist` says how to have it taken as raw all the same.
pub fn check_raw(file: &File, path: &Path, insist: &str) -> Result<(), Problem> {
    let length = file.metadata().map_or(0, |found| found.len());
    let is_marked = marked_size(file)
        .and_then(|size| size.checked_sub(length))
        .is_some_and(|excess| excess <= ROUNDING);
    // What cannot be read fails later, with a better error.
    let found = Signature::of_file(file).ok().flatten().filter(|_| !is_marked);
    let Some((found, container)) = found.and_then(|it| Some((it, it.container()?))) else {
        return Ok(());
    };
    let convert =
        |format| format!("convert it with `qemu-img convert -f {format} -O raw {path:?} NEW.raw`");
    let remedy = match container {
        Container::Image("qcow2") => format!(
            "import it with `vhost-target image import {path:?} NAME --format qcow2`, or {}",
            convert("qcow2")
        ),
        Container::Image(format) => convert(format),
        Container::Archive(command) => format!("unpack it with `{command} {path:?}`"),
    };
    Err(Problem::new(
        format_args!("{path:?} holds {}, not a raw disk", found.description()),
        format_args!("{remedy}; if a guest is meant to see these very bytes, {insist}"),
    ))
}
