//! Keeps a channel's changes from a file until this process is its writer.

use std::sync::Arc;
use std::task::Waker;

use super::write_lock::{WriteClaim, WriteLock};
use crate::{Channel, IoError, Op, Opening, Request};

/// Reads and flushes pass, so that a layer can look at a header while another process writes.
pub(super) struct Gate<C> {
    /// Declared first, so that its I/O has ended before the claim does.
    inner: C,
    is_open: bool,
    held: Vec<Request>,
    is_hurried: bool,
    write_lock: Arc<WriteLock>,
    /// The claim is made when the first change arrives.
    claim: Option<WriteClaim>,
    waker: Waker,
}

impl<C: Channel> Gate<C> {
    pub(super) fn new(inner: C, write_lock: &Arc<WriteLock>, opening: &Opening<'_>) -> Self {
        Self {
            inner,
            is_open: false,
            held: Vec::new(),
            is_hurried: false,
            write_lock: write_lock.clone(),
            claim: None,
            waker: opening.waker().clone(),
        }
    }

    fn try_to_open(&mut self) -> bool {
        let claim = self.claim.get_or_insert_with(|| self.write_lock.claim());
        self.is_open = claim.is_granted(&self.waker);
        if self.is_open {
            self.held.drain(..).for_each(|request| self.inner.submit(request));
        }
        self.is_open
    }

    #[cold]
    fn submit_or_hold(&mut self, request: Request) {
        if self.try_to_open() { self.inner.submit(request) } else { self.held.push(request) }
    }

    #[cold]
    fn wait(&mut self, done: &mut Vec<Request>) {
        if !self.try_to_open()
            && self.is_hurried
            && self.claim.as_ref().is_some_and(WriteClaim::is_overdue)
        {
            self.held.iter_mut().for_each(|request| request.set_result(Err(IoError::Locked)));
            done.append(&mut self.held);
        }
    }
}

impl<C: Channel> Channel for Gate<C> {
    #[inline]
    fn submit(&mut self, request: Request) {
        if self.is_open || matches!(request.op(), Op::Read | Op::Flush) {
            self.inner.submit(request);
        } else {
            self.submit_or_hold(request);
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if !self.held.is_empty() {
            self.wait(done);
        }
        self.inner.poll(done);
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
        self.inner.hurry();
    }
}
