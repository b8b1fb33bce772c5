//! `image export`. The image is written under another name, and gets its own once it is durable.

use std::fs::File;
use std::io;
use std::path::{self, Path, PathBuf};

use clap::Args;
use control_api::methods::image as api;
use control_api::methods::image::{BeginResult, ReadParams, ReadResult, Transfer};
use control_api::text::printable;
use durable_file::Existing;
use engine::topology::size::Size;
use imago::qcow2::Qcow2;
use imago::raw::Raw;
use imago::{DenyImplicitOpenGate, FormatAccess, FormatCreateBuilder};
use resources::bdev::file::mark_raw;
use resources::pool::image::pieces::decode;

use super::progress::Progress;
use super::{Format, discard, fault};
use crate::remote::Remote;
use crate::{Failure, print};

type Storage = imago::file::File;

#[derive(Args, Debug)]
pub(crate) struct Export {
    /// A volume, a snapshot or a bdev
    name: String,
    /// The image to make, which must not exist
    file: PathBuf,
    /// The image's format
    #[arg(long, short)]
    format: Format,
    /// The volume's pool, where several things have that name
    #[arg(long)]
    pool: Option<String>,
}

fn create(file: File, format: Format, size: u64) -> io::Result<FormatAccess<Storage>> {
    if format == Format::Raw {
        file.set_len(size)?;
        return Raw::open_image(file.try_into()?, true).map(FormatAccess::new);
    }
    let blank = Qcow2::<Storage>::create_builder(file.try_into()?).size(size);
    let open = |file| Ok(Qcow2::builder(file).backing(None));
    blank.create_open(DenyImplicitOpenGate::default(), open).map(FormatAccess::new)
}

impl Export {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        if self.file.symlink_metadata().is_ok() {
            return Err(fault(&self.file, "exists", "remove it, or choose another name"));
        }
        let progress = Progress::start()?;
        let named = Transfer { pool: self.pool.clone(), name: self.name.clone() };
        let begun = remote.call(api::BEGIN_EXPORT, named)?;
        let copied = self.copy(remote, &begun, &progress);
        drop(progress);
        if begun.temporary {
            discard(remote, &begun.transfer);
        }
        let [data, size] = [copied?, begun.size].map(|bytes| Size(bytes).rounded());
        print(&format!("{}: {data} of data in a disk of {size}\n", printable(self.file.display())))
    }

    /// Returns the bytes that were not left out as zeros.
    fn copy(
        &self,
        remote: &Remote,
        begun: &BeginResult,
        progress: &Progress,
    ) -> Result<u64, Failure> {
        let failed = |error: io::Error| {
            let remedy = "check its folder's permissions and free space";
            fault(&self.file, format_args!("cannot be written: {error}"), remedy)
        };
        let path = path::absolute(&self.file).map_err(failed)?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        let partial =
            tempfile::Builder::new().prefix("export-").suffix(".partial").tempfile_in(folder);
        let mut partial = partial.map_err(failed)?;
        let image =
            partial.as_file().try_clone().and_then(|it| create(it, self.format, begun.size));
        let image = image.map_err(failed)?;

        let (mut offset, mut copied) = (0, 0);
        while offset < begun.size {
            let params = ReadParams { transfer: begun.transfer.clone(), offset };
            let ReadResult { pieces, next } = remote.call(api::READ, params)?;
            if next <= offset {
                return Err("the disk has been replaced by a smaller one; export it again".into());
            }
            for piece in pieces {
                // The disk may have grown since the export began.
                let (mut bytes, rest) = (
                    decode(&piece).map_err(|it| it.message)?,
                    begun.size.saturating_sub(piece.offset),
                );
                bytes.truncate(rest.try_into().unwrap_or(usize::MAX));
                image.write(&bytes[..], piece.offset.min(begun.size)).map_err(failed)?;
                copied += bytes.len() as u64;
            }
            offset = next;
            progress.reach(offset.min(begun.size), begun.size)?;
        }
        if self.format == Format::Raw {
            mark_raw(partial.as_file(), begun.size);
        }
        image.flush().map_err(failed)?;
        let published =
            durable_file::publish(partial.as_file(), partial.path(), &path, Existing::Keep);
        published.map_err(|error| failed(error.into()))?;
        partial.disable_cleanup(true);
        Ok(copied)
    }
}
