//! Requests served through the mapping, and by the file for what a mapping cannot do.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};

use super::Pmem;
use super::media::Media;
use super::window::{Page, Window, ZEROS};
use crate::geometry::{ROW, bytes};
use crate::kernels::{Fence, fence};

/// The pages that one poll copies, so that large requests take turns with the core's other devices.
const BUDGET: usize = 32;

pub(super) struct PmemChannel {
    media: Arc<Media>,
    truncated: Arc<AtomicBool>,
    waiting: VecDeque<Request>,
    /// How much of the first waiting request is done.
    progress: u64,
    copied: Vec<Request>,
    spare: Box<Page>,
    calls: Option<Box<dyn Channel>>,
    /// The channel that syncs after durable writes. It is apart from `calls`, whose tags are the
    /// user's.
    syncs: Option<Box<dyn Channel>>,
    syncing: slab::Slab<Request>,
    flushes: Vec<Request>,
    waker: Waker,
}

impl PmemChannel {
    pub(super) fn new(pmem: &Pmem, opening: &Opening<'_>) -> io::Result<Self> {
        let open = |file: &bdev::File| file.open(opening);
        let syncs = pmem.file.as_ref().filter(|_| !pmem.media.is_direct);
        let flushes = if syncs.is_some() { opening.depth() } else { 0 };
        Ok(Self {
            media: pmem.media.clone(),
            truncated: pmem.truncated.clone(),
            waiting: VecDeque::with_capacity(opening.depth()),
            progress: 0,
            copied: Vec::with_capacity(opening.depth()),
            spare: Box::new(ZEROS.clone()),
            calls: pmem.file.as_ref().map(open).transpose()?,
            syncs: syncs.map(open).transpose()?,
            syncing: slab::Slab::with_capacity(flushes),
            flushes: (0..flushes).map(|_| Request::new()).collect(),
            waker: opening.waker().clone(),
        })
    }

    /// Copies a batch, and moves the requests that it finishes to `copied`.
    fn copy(&mut self) {
        let (mut budget, mut wrote) = (BUDGET, false);
        for request in self.waiting.iter().take(BUDGET).filter(|request| request.op() != Op::Flush)
        {
            self.media.approach(request.offset());
        }
        while budget > 0
            && let Some(request) = self.waiting.front()
        {
            let (offset, left) = (request.offset() + self.progress, request.size() - self.progress);
            let len = bytes(left.min(ROW as u64));
            let (here, ends) = (window(request, self.progress, len), left == len as u64);
            let next = if ends { self.waiting.get(1).map(|next| (next, 0)) } else { None };
            let (next, skip) = next.unwrap_or((request, self.progress + len as u64));
            match request.op() {
                Op::Read => {
                    let at = if next.op() == Op::Read { next.offset() + skip } else { offset };
                    here.fill(&self.media, offset, self.media.at(at, 0), &mut self.spare);
                }
                Op::Write | Op::WriteZeroes { .. } => {
                    let ahead = window(next, skip, 0).address();
                    here.stream(&self.media, offset, ahead, &mut self.spare);
                    wrote = true;
                }
                _ => {}
            }
            budget -= 1;
            self.progress += len as u64;
            if ends || matches!(request.op(), Op::Discard { .. }) {
                self.progress = 0;
                self.copied.extend(self.waiting.pop_front());
            }
        }
        if wrote {
            fence(Fence::Data);
        }
        if !self.waiting.is_empty() {
            self.waker.wake_by_ref();
        }
    }

    /// Hands a request that touched a lost page to the file, which knows what is wrong.
    #[cold]
    fn retry(&mut self, mut request: Request, done: &mut Vec<Request>) {
        if self.media.is_cut_short() {
            self.truncated.store(true, SeqCst);
        }
        match &mut self.calls {
            _ if self.truncated.load(SeqCst) => request.set_result(Err(IoError::Truncated)),
            Some(calls) => return call(&mut **calls, request, &self.media),
            None => request.set_result(Err(IoError::Os(libc::EIO))),
        }
        done.push(request);
    }
}

fn window(request: &Request, skip: u64, len: usize) -> Window<'_> {
    let data = matches!(request.op(), Op::Read | Op::Write).then(|| request.data());
    Window { data, at: bytes(skip), len }
}

/// Submits a request to the file. Where a flush does nothing, the request must be durable by
/// itself.
fn call(calls: &mut dyn Channel, mut request: Request, media: &Media) {
    request.set_fua(request.is_fua() || media.is_direct);
    calls.submit(request);
}

impl Channel for PmemChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let needs_file = match request.op() {
            Op::Flush => !self.media.is_direct,
            Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. } => true,
            _ => false,
        };
        match self.calls.as_mut().filter(|_| needs_file && !self.truncated.load(SeqCst)) {
            Some(calls) => call(&mut **calls, request, &self.media),
            None => self.waiting.push_back(request),
        }
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        self.copy();
        let mut copied = std::mem::take(&mut self.copied);
        for request in copied.drain(..) {
            let touches = !matches!(request.op(), Op::Flush | Op::Discard { .. });
            let sound = !touches || self.media.is_sound(request.offset(), bytes(request.size()));
            if !sound || self.truncated.load(SeqCst) {
                self.retry(request, done);
            } else if let Some(syncs) = &mut self.syncs
                && request.is_fua()
                && request.op() != Op::Read
            {
                let mut flush = self.flushes.pop().unwrap_or_default();
                flush.prepare(Op::Flush, 0);
                flush.set_tag(self.syncing.insert(request) as u64);
                syncs.submit(flush);
            } else {
                done.push(request);
            }
        }
        if let Some(syncs) = &mut self.syncs {
            syncs.poll(&mut copied);
        }
        for flush in copied.drain(..) {
            let mut request = self.syncing.remove(bytes(flush.tag()));
            request.set_result(flush.result());
            done.push(request);
            self.flushes.push(flush);
        }
        self.copied = copied;
        if let Some(calls) = &mut self.calls {
            calls.poll(done);
        }
    }
}
