//! The copying of an import: threads read and decompress batches side by side, and the daemon
//! writes each from the buffer that it lies in.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use control_api::job::{JobId, JobState};
use control_api::methods::Method;
use control_api::methods::image::{self as api, Piece, Transfer, WriteParams};
use parking_lot::Mutex;
use resources::pool::image::runs::{self, Run};
use rpc::CallError;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pipeline::{BATCH, LazyBuffer, Pipeline};
use super::progress::Progress;
use super::reader::Reader;
use super::source::Source;
use super::{RETRY_INTERVAL, RETRY_TIMEOUT};
use crate::remote::{Remote, RemoteError};
use crate::{Failure, job};

/// How often the daemon hears how far the import is, while that finds only zeros.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

/// The most CPUs that decompress.
const MAX_CPUS: usize = 8;
/// The most writes that the daemon has at once. It prepares one while it carries out the other,
/// and more would only take up its connections.
const WRITES: usize = 2;
/// The most scattered runs in a batch.
const MAX_RUNS: usize = 128;

/// An import that the daemon has begun.
pub(super) struct Upload<'a> {
    pub(super) remote: &'a Remote,
    pub(super) id: JobId,
    pub(super) transfer: Transfer,
    /// The staging volume's size, which is the image's rounded up to whole blocks.
    pub(super) size: u64,
    pub(super) progress: &'a Progress,
}

/// How much of the image has been handed out to threads.
struct Position<'a> {
    offset: u64,
    tables: Reader<'a>,
}

impl Upload<'_> {
    /// Fills the staging volume. The last flush is the caller's.
    pub(super) fn copy(&self, source: &Source) -> Result<(), Failure> {
        let position = Mutex::new(Position { offset: 0, tables: Reader::new(source) });
        let turns = [const { Mutex::new(()) }; WRITES];
        let cpus = thread::available_parallelism().map_or(1, usize::from).min(MAX_CPUS);
        // The CPUs stay busy while some threads wait for their writes, and one for a flush.
        Pipeline::run(cpus + WRITES + 1, |pipeline, index| {
            self.work(pipeline, &position, Reader::new(source), &turns[index % WRITES])
        })
    }

    fn work(
        &self,
        pipeline: &Pipeline,
        position: &Mutex<Position>,
        mut reader: Reader,
        turn: &Mutex<()>,
    ) -> Result<(), Failure> {
        let (mut buffer, mut reported) = (LazyBuffer::default(), Instant::now());
        while !pipeline.has_failed()
            && let Some((runs, reached)) = self.next_batch(position)?
        {
            let mut data = Vec::new();
            for run in runs {
                let buffer = buffer.get()?;
                reader.read(run.offset, &mut buffer[run.place.clone()])?;
                data.extend(run.without_zeros(buffer));
            }
            if data.is_empty() && reported.elapsed() < REPORT_INTERVAL {
                continue;
            }
            let bytes = data.iter().map(|run| run.place.len() as u64).sum();
            let write = |pieces, flush, buffer| {
                let (transfer, position) = (self.transfer.clone(), Some(reached));
                self.call(api::WRITE, &WriteParams { transfer, pieces, position, flush }, buffer)
            };
            let turn = turn.lock();
            if pipeline.has_failed() {
                break;
            }
            write(data.into_iter().map(Piece::from).collect(), false, Some(buffer.get()?.lend()))?;
            drop(turn);
            pipeline.flush_if_due(bytes, || Ok(write(Vec::new(), true, None)?))?;
            reported = Instant::now();
        }
        Ok(())
    }

    /// The next runs to read, and where they end, unless all have been handed out.
    fn next_batch(&self, position: &Mutex<Position>) -> Result<Option<(Vec<Run>, u64)>, Failure> {
        let Position { offset, tables } = &mut *position.lock();
        self.progress.reach(*offset, self.size)?;
        if *offset == self.size {
            return Ok(None);
        }
        let runs;
        (runs, *offset) =
            runs::gather(*offset..self.size, BATCH, MAX_RUNS, |at| tables.extent(at))?;
        Ok(Some((runs, *offset)))
    }

    /// Repeats a call until it succeeds or the job stops, which it does for any lasting error.
    pub(super) fn call<P: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<P, R>,
        params: &P,
        buffer: Option<BorrowedFd<'_>>,
    ) -> Result<R, RemoteError> {
        let began = Instant::now();
        loop {
            let error =
                match self.remote.call_with(Method::<P, R>::new(method.name), params, buffer) {
                    // A daemon that does not understand the call never will.
                    Err(RemoteError::Call(socket, CallError::Refused(error)))
                        if error.code() == rpc::Error::INVALID_PARAMS =>
                    {
                        return Err(RemoteError::Call(socket, error.into()));
                    }
                    Err(error) => error,
                    done => return done,
                };
            let goes_on = match job::status(self.remote, self.id) {
                Ok(job) => matches!(job.state, JobState::Running | JobState::Waiting),
                Err(error) => !matches!(error, RemoteError::Refused(_)),
            };
            if !goes_on || self.progress.is_interrupted() || began.elapsed() > RETRY_TIMEOUT {
                return Err(error);
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }
}
