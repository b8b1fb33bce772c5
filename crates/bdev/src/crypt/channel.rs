//! Cuts requests into pieces, and takes a bounded number through the cipher in each poll.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;

use super::Crypt;
use super::first_write::FirstWrite;
use super::key::SectorKey;
use super::piece::Piece;
use crate::{Bdev, Channel, IoError, Op, Opening, Request};

/// Many small buffers keep a deep queue busy, and a few large ones keep large requests cheap.
/// Each kind takes at most 4 MiB.
const SMALL: Class = Class { size: 16 << 10, most: 256 };
const LARGE: Class = Class { size: 128 << 10, most: 32 };

/// The bytes that one poll starts for each class, and that it decrypts in all. Starting no more
/// than is finished keeps a fast base to the same few buffers, which stay in the cache.
const START_BUDGET: u64 = 64 << 10;
const FINISH_BUDGET: u64 = 128 << 10;

#[derive(Clone, Copy)]
struct Class {
    size: usize,
    most: usize,
}

/// The pieces of one class, and the jobs that take turns at them.
struct Pool {
    size: usize,
    /// How many more pieces may be made.
    unmade: usize,
    /// The idle pieces' requests, each tagged with its piece's index. The last is the warmest.
    idle: Vec<Request>,
    waiting: VecDeque<usize>,
}

impl Pool {
    fn new(class: Class, depth: usize) -> Self {
        let (idle, waiting) = (Vec::with_capacity(class.most), VecDeque::with_capacity(depth));
        Self { size: class.size, unmade: class.most, idle, waiting }
    }

    #[inline]
    fn can_start(&self) -> bool {
        !self.waiting.is_empty() && (!self.idle.is_empty() || self.unmade > 0)
    }

    #[cold]
    fn make(&mut self, pieces: &mut Vec<Piece>) -> Result<Request, IoError> {
        let mut child = Request::new();
        child.set_tag(pieces.len() as u64);
        pieces.push(Piece::new(self.size)?);
        self.unmade -= 1;
        Ok(child)
    }
}

/// A request that we hold.
#[derive(Default)]
struct Job {
    request: Option<Request>,
    /// The bytes that pieces have been made of.
    started: u64,
    /// The job's pieces in flight, plus one while the job waits in a pool.
    holds: usize,
}

pub(super) struct CryptChannel {
    base: Box<dyn Channel>,
    key: Arc<SectorKey>,
    discard: bool,
    /// `None` once this channel has seen a write become durable.
    first_write: Option<Arc<FirstWrite>>,
    jobs: Vec<Job>,
    free_jobs: Vec<usize>,
    pieces: Vec<Piece>,
    /// The pools of small pieces and of large ones.
    pools: [Pool; 2],
    /// Pieces on their way to the base, and back from it.
    staged: Vec<Request>,
    returned: Vec<Request>,
    ignored: Vec<Request>,
    waker: Waker,
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the tag was an index")]
fn piece_of(child: &Request) -> usize {
    child.tag() as usize
}

#[inline]
fn pool_for(bytes: usize) -> usize {
    usize::from(bytes > SMALL.size)
}

impl CryptChannel {
    pub(super) fn new(crypt: &Crypt, opening: &Opening<'_>) -> io::Result<Self> {
        let depth = opening.depth();
        let small = Class { most: SMALL.most.min(depth), ..SMALL };
        let children = small.most + LARGE.most;
        Ok(Self {
            base: crypt.data.open(&Opening::new(opening.local(), opening.waker(), children))?,
            key: crypt.key.clone(),
            discard: crypt.discard,
            first_write: Some(crypt.first_write.clone()),
            jobs: Vec::with_capacity(depth),
            free_jobs: Vec::with_capacity(depth),
            pieces: Vec::new(),
            pools: [small, LARGE].map(|class| Pool::new(class, depth)),
            staged: Vec::with_capacity(children),
            returned: Vec::with_capacity(children),
            ignored: Vec::with_capacity(depth),
            waker: opening.waker().clone(),
        })
    }

    /// Stages the next piece of the job in `slot`, and returns the bytes of data in it.
    #[inline]
    fn stage(&mut self, pool: usize, slot: usize) -> Result<u64, IoError> {
        let (pool, job) = (&mut self.pools[pool], &mut self.jobs[slot]);
        let Some(parent) = &job.request else { return Ok(0) };
        parent.result()?;
        let mut child = pool.idle.pop().map_or_else(|| pool.make(&mut self.pieces), Ok)?;
        let piece = &mut self.pieces[piece_of(&child)];
        match piece.load(&self.key, parent, job.started, &mut child) {
            Ok(covered) => job.started += covered,
            Err(error) => {
                pool.idle.push(child);
                return Err(error);
            }
        }
        piece.job = slot;
        // The piece takes over the hold of the wait, unless there is more to wait for.
        if job.started < parent.size() {
            job.holds += 1;
            pool.waiting.push_back(slot);
        }
        let len = child.data().len();
        self.staged.push(child);
        Ok(len as u64)
    }

    #[inline]
    fn start(&mut self, done: &mut Vec<Request>) {
        for pool in 0..self.pools.len() {
            let mut spent = 0;
            while spent < START_BUDGET
                && self.pools[pool].can_start()
                && let Some(slot) = self.pools[pool].waiting.pop_front()
            {
                match self.stage(pool, slot) {
                    Ok(len) => spent += len,
                    Err(error) => self.release(slot, Err(error), done),
                }
            }
        }
        if self.staged.is_empty() {
            return;
        }
        let writes = self.staged.iter().filter(|child| child.op() == Op::Write);
        self.key.encrypt(writes.flat_map(|child| self.pieces[piece_of(child)].to_encrypt()));
        self.staged.drain(..).for_each(|child| self.base.submit(child));
    }

    #[inline]
    fn finish(&mut self, done: &mut Vec<Request>) {
        let (mut spent, mut count) = (0, 0);
        while spent < FINISH_BUDGET
            && let Some(child) = self.returned.get(count)
        {
            let piece = &self.pieces[piece_of(child)];
            if child.op() == Op::Read && child.result().is_ok() {
                piece.deliver(&self.key);
                spent += child.size();
            } else if self.first_write.as_ref().is_some_and(|first| first.note(child)) {
                self.first_write = None;
            }
            self.release(piece.job, child.result(), done);
            count += 1;
        }
        for child in self.returned.drain(..count) {
            self.pools[pool_for(self.pieces[piece_of(&child)].capacity())].idle.push(child);
        }
    }

    /// Ends one hold on the job in `slot`. Its request keeps the first error.
    #[inline]
    fn release(&mut self, slot: usize, result: Result<(), IoError>, done: &mut Vec<Request>) {
        let job = &mut self.jobs[slot];
        if let Some(request) = &mut job.request {
            request.set_result(request.result().and(result));
        }
        job.holds -= 1;
        if job.holds == 0 {
            done.extend(job.request.take());
            self.free_jobs.push(slot);
        }
    }
}

impl Channel for CryptChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let pool = match request.op() {
            Op::Discard { .. } if !self.discard => return self.ignored.push(request),
            Op::Discard { .. } => pool_for(0),
            _ => pool_for(usize::try_from(request.size()).unwrap_or(usize::MAX)),
        };
        let slot = self.free_jobs.pop().unwrap_or_else(|| {
            self.jobs.push(Job::default());
            self.jobs.len() - 1
        });
        self.jobs[slot] = Job { request: Some(request), started: 0, holds: 1 };
        self.pools[pool].waiting.push_back(slot);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if !self.ignored.is_empty() {
            done.append(&mut self.ignored);
        }
        self.start(done);
        self.base.poll(&mut self.returned);
        self.finish(done);
        if !self.returned.is_empty() || self.pools.iter().any(Pool::can_start) {
            self.waker.wake_by_ref();
        }
    }

    fn hurry(&mut self) {
        self.base.hurry();
    }
}
