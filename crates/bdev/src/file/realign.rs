//! Direct I/O in blocks that are smaller than those of the storage, as 512 bytes on a 4Kn disk.
//!
//! An aligned request passes as it is. Any other becomes up to three pieces, one after another: a
//! part of a block, whole blocks, and a part of a block. To change a part, its block is read,
//! modified and written.

use std::fs::File;
use std::sync::Arc;
use std::task::Waker;

use guest_mem::Scatter;

use super::channel::FileChannel;
use super::ranges::{RangeLock, RangeLocks};
use crate::{Channel, IoError, Op, Opening, Request, Shape};

/// What all of a file's channels share.
#[derive(Debug)]
pub(super) struct Realignment {
    /// The storage's block size, in bytes.
    pub(super) block: u64,
    pub(super) locks: RangeLocks,
    /// The file again, without `O_DIRECT`. If it ends within a block of the storage, that block is
    /// written through this, since writing all of it would lengthen the disk.
    pub(super) buffered: Option<Arc<File>>,
}

/// What a job has in flight.
#[derive(Clone, Copy, Default)]
enum Stage {
    /// The request itself.
    #[default]
    Whole,
    /// A read of the block that holds the next piece, which ends here.
    Fetching(u64),
    /// A piece that ends here.
    Piece(u64),
}

#[derive(Default)]
struct Job {
    request: Option<Request>,
    /// The submitter's tag. In flight, the tag is the job's index.
    tag: u64,
    lock: Option<RangeLock>,
    stage: Stage,
    /// Where the next piece starts.
    at: u64,
    /// The request for pieces, and room for a block. Both are made when first needed.
    piece: Option<Request>,
    buffer: Scatter,
}

pub(super) struct RealignChannel {
    /// These are declared first, so that their I/O has ended before the jobs' locks do.
    direct: FileChannel,
    buffered: Option<FileChannel>,
    jobs: Vec<Job>,
    free_jobs: Vec<usize>,
    awaiting_lock: Vec<usize>,
    returned: Vec<Request>,
    finished: Vec<Request>,
    part: Scatter,
    block: u64,
    locks: RangeLocks,
    shape: Shape,
    waker: Waker,
}

impl RealignChannel {
    pub(super) fn new(file: &super::File, shared: &Realignment, opening: &Opening<'_>) -> Self {
        let depth = opening.depth();
        Self {
            direct: FileChannel::new(file, opening),
            buffered: shared.buffered.as_ref().map(|it| FileChannel::buffered(file, it, opening)),
            jobs: Vec::with_capacity(depth),
            free_jobs: Vec::with_capacity(depth),
            awaiting_lock: Vec::with_capacity(depth),
            returned: Vec::with_capacity(depth),
            finished: Vec::with_capacity(depth),
            part: Scatter::new(),
            block: shared.block,
            locks: shared.locks.clone(),
            shape: file.shape.clone(),
            waker: opening.waker().clone(),
        }
    }

    fn is_aligned(&self, request: &Request) -> bool {
        request.op() == Op::Flush || (request.offset() | request.size()) & (self.block - 1) == 0
    }

    /// Starts a job that has its lock, if it needs one.
    fn start(&mut self, index: usize) {
        let Some(request) = self.jobs[index].request.take() else { return };
        if self.is_aligned(&request) {
            self.jobs[index].stage = Stage::Whole;
            return self.direct.submit(request);
        }
        let job = &mut self.jobs[index];
        (job.at, job.request) = (request.offset(), Some(request));
        self.start_piece(index).unwrap_or_else(|error| self.finish(index, Err(error)));
    }

    fn start_piece(&mut self, index: usize) -> Result<(), IoError> {
        let (job, block) = (&mut self.jobs[index], self.block);
        let Some(request) = &job.request else { return Ok(()) };
        let (op, mut end) = (request.op(), request.offset() + request.size());
        if matches!(op, Op::Discard { .. }) {
            // A discard may leave data as it is.
            (job.at, end) = (job.at.next_multiple_of(block), end - end % block);
        }
        if job.at >= end {
            self.finish(index, Ok(()));
            return Ok(());
        }
        let first = job.at - job.at % block;
        let is_whole = job.at == first && end - first >= block;
        let stop = if is_whole { end - end % block } else { end.min(first + block) };
        let ends_file = op != Op::Read && first + block > self.shape.info().size();
        let buffered = self.buffered.as_mut().filter(|_| ends_file);

        let mut piece = job.piece.take().unwrap_or_default();
        piece.set_tag(index as u64);
        if is_whole || buffered.is_some() {
            let len = stop - job.at;
            piece.prepare(resized(op, len), job.at);
            piece.set_fua(request.is_fua() && stop == end);
            if matches!(op, Op::Read | Op::Write) {
                view(piece.data_mut(), request.data(), job.at - request.offset(), len)?;
            }
            job.stage = Stage::Piece(stop);
        } else {
            if job.buffer.is_empty() {
                job.buffer = Scatter::allocate(narrow(block)?)?;
            }
            piece.prepare(Op::Read, first);
            view(piece.data_mut(), &job.buffer, 0, block)?;
            job.stage = Stage::Fetching(stop);
        }
        buffered.unwrap_or(&mut self.direct).submit(piece);
        Ok(())
    }

    /// Goes on with the job whose piece has returned.
    fn advance(&mut self, index: usize, mut piece: Request) -> Result<(), IoError> {
        let job = &mut self.jobs[index];
        let (Some(request), Stage::Fetching(stop) | Stage::Piece(stop)) = (&job.request, job.stage)
        else {
            return Ok(());
        };
        piece.result()?;
        if matches!(job.stage, Stage::Fetching(_)) {
            let (first, len) = (piece.offset(), stop - job.at);
            view(piece.data_mut(), &job.buffer, job.at - first, len)?;
            if matches!(request.op(), Op::Read | Op::Write) {
                view(&mut self.part, request.data(), job.at - request.offset(), len)?;
            }
            match request.op() {
                Op::Read => self.part.copy_from(piece.data()),
                Op::Write => piece.data().copy_from(&self.part),
                _ => piece.data().zero(),
            }
            if request.op() != Op::Read {
                piece.prepare(Op::Write, first);
                let is_last = stop == request.offset() + request.size();
                piece.set_fua(request.is_fua() && is_last);
                view(piece.data_mut(), &job.buffer, 0, self.block)?;
                job.stage = Stage::Piece(stop);
                self.direct.submit(piece);
                return Ok(());
            }
        }
        (job.at, job.piece) = (stop, Some(piece));
        self.start_piece(index)
    }

    fn finish(&mut self, index: usize, result: Result<(), IoError>) {
        let job = &mut self.jobs[index];
        job.lock = None;
        self.free_jobs.push(index);
        if let Some(mut request) = job.request.take() {
            request.set_tag(job.tag);
            request.set_result(result);
            self.finished.push(request);
        }
    }
}

fn resized(op: Op, len: u64) -> Op {
    match op {
        Op::Discard { .. } => Op::Discard { len },
        Op::WriteZeroes { unmap, .. } => Op::WriteZeroes { len, unmap },
        other => other,
    }
}

fn narrow(number: u64) -> Result<usize, IoError> {
    number.try_into().map_err(|_| IoError::OutOfRange)
}

fn view(part: &mut Scatter, of: &Scatter, skip: u64, len: u64) -> Result<(), IoError> {
    Ok(part.assign(of, narrow(skip)?..narrow(skip + len)?)?)
}

impl Channel for RealignChannel {
    fn submit(&mut self, mut request: Request) {
        let index = self.free_jobs.pop().unwrap_or_else(|| {
            self.jobs.push(Job::default());
            self.jobs.len() - 1
        });
        let (lock, is_granted) = if matches!(request.op(), Op::Read | Op::Flush) {
            (None, true)
        } else {
            let (start, end) = (request.offset(), request.offset() + request.size());
            let blocks = start - start % self.block..end.next_multiple_of(self.block);
            let (lock, is_granted) =
                self.locks.lock(blocks, !self.is_aligned(&request), &self.waker);
            (Some(lock), is_granted)
        };
        let job = &mut self.jobs[index];
        (job.tag, job.lock) = (request.tag(), lock);
        request.set_tag(index as u64);
        job.request = Some(request);
        if is_granted { self.start(index) } else { self.awaiting_lock.push(index) }
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let mut awaiting = std::mem::take(&mut self.awaiting_lock);
        awaiting.retain(|&index| {
            let lock = self.jobs[index].lock.as_ref();
            let is_granted = lock.is_none_or(|lock| lock.is_granted(&self.waker));
            if is_granted {
                self.start(index);
            }
            !is_granted
        });
        self.awaiting_lock = awaiting;

        let mut returned = std::mem::take(&mut self.returned);
        self.direct.poll(&mut returned);
        self.buffered.iter_mut().for_each(|channel| channel.poll(&mut returned));
        for request in returned.drain(..) {
            let Ok(index) = narrow(request.tag()) else { continue };
            if matches!(self.jobs[index].stage, Stage::Whole) {
                let result = request.result();
                self.jobs[index].request = Some(request);
                self.finish(index, result);
            } else {
                self.advance(index, request).unwrap_or_else(|error| self.finish(index, Err(error)));
                // The next piece starts in the next poll.
                self.waker.wake_by_ref();
            }
        }
        self.returned = returned;
        done.append(&mut self.finished);
    }
}
