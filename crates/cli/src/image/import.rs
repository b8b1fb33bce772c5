//! `image import`.

use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use clap::Args;
use control_api::methods::image as api;
use control_api::methods::image::{
    BeginParams, BeginResult, FinishParams, Piece, WINDOW, WriteParams,
};
use resources::pool::image::pieces::encode;

use super::progress::Progress;
use super::source::{Source, Trust};
use super::{Format, discard};
use crate::remote::{Remote, RemoteError};
use crate::{Failure, print_outcome};

#[derive(Args, Debug)]
pub(crate) struct Import {
    /// The image
    file: PathBuf,
    /// The name of the new volume, and of its bdev
    name: String,
    /// The image's format, which is never guessed
    #[arg(long, short)]
    format: Format,
    /// The pool for the new volume, where there are several
    #[arg(long)]
    pool: Option<String>,
    /// Make a snapshot to clone volumes from, in place of a volume
    #[arg(long)]
    snapshot: bool,
    #[command(flatten)]
    trust: Trust,
}

impl Import {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        let Self { file, name, format, pool, snapshot, trust } = self;
        let (mut source, progress) = (Source::open(&file, format, trust)?, Progress::start()?);
        let params = BeginParams { pool, name, size: source.size() };
        let begun = remote.call(api::BEGIN_IMPORT, params)?;
        let finished = copy(&mut source, remote, &begun, &progress).and_then(|()| {
            let params = FinishParams { transfer: begun.transfer.clone(), snapshot };
            Ok(remote.call(api::FINISH_IMPORT, params)?)
        });
        drop(progress);
        print_outcome(finished.inspect_err(|_| discard(remote, &begun.transfer))?, false)
    }
}

/// One thread decompresses the next window while another waits for the daemon to write the last.
fn copy(
    source: &mut Source,
    remote: &Remote,
    begun: &BeginResult,
    progress: &Progress,
) -> Result<(), Failure> {
    let size = source.size();
    let (windows, received) = mpsc::sync_channel::<Vec<Piece>>(1);
    let write = move || -> Result<(), RemoteError> {
        received.into_iter().try_for_each(|pieces| {
            let params = WriteParams { transfer: begun.transfer.clone(), pieces };
            remote.call(api::WRITE, params)
        })
    };
    let mut read = |windows: mpsc::SyncSender<_>| -> Result<(), Failure> {
        let (mut offset, mut buffer) = (0, vec![0; WINDOW]);
        while offset < size {
            progress.reach(offset, size)?;
            let skipped = source.zeros_at(offset)? / WINDOW as u64 * WINDOW as u64;
            if skipped > 0 {
                offset += skipped;
                continue;
            }
            let length = usize::try_from(begun.size - offset).unwrap_or(WINDOW).min(WINDOW);
            source.read(offset, &mut buffer[..length])?;
            let pieces = encode(offset, &buffer[..length]);
            if !pieces.is_empty() && windows.send(pieces).is_err() {
                // The writer has stopped, and reports why.
                break;
            }
            offset += length as u64;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, write)?;
        // Dropping the sender is what ends the writer.
        let read = read(windows);
        writer.join().map_err(|_| "the thread that writes has failed")??;
        read.and_then(|()| progress.reach(size, size))
    })
}
