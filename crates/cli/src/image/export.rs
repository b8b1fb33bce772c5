//! `image export`. The image is written under another name, and gets its own once it is durable.

use std::io;
use std::path::{self, Path, PathBuf};

use clap::Args;
use control_api::methods::image as api;
use control_api::methods::image::{BeginResult, Transfer};
use control_api::text::printable;
use durable_file::Existing;
use engine::topology::size::Size;
use resources::bdev::file::mark_raw;

use super::download::Download;
use super::progress::Progress;
use super::{Format, discard, fault};
use crate::remote::Remote;
use crate::{Failure, print};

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
        let download =
            Download { remote, begun, progress, file: partial.as_file(), failed: &failed };
        let copied = download.copy(self.format)?;
        if self.format == Format::Raw {
            mark_raw(partial.as_file(), begun.size);
        }
        let published =
            durable_file::publish(partial.as_file(), partial.path(), &path, Existing::Keep);
        published.map_err(|error| failed(error.into()))?;
        partial.disable_cleanup(true);
        Ok(copied)
    }
}
