//! One core's channel to an array. It gives each part of a request to one of three paths: the
//! [fused] one over mappings, the one that [forward]s to a member, or a [clerk].
//!
//! A request is acknowledged only once its rows are unlocked, so a channel that is not being
//! polled holds nothing that another could need.

mod clerk;
mod forward;
mod fused;
mod usher;
mod work;

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bdev::{Channel, IoError, Op, Opening, Request};

use crate::desk::Desk;
use crate::desk::ports::Ports;
use crate::pmem::host;
use crate::shared::{Post, Shared, Viewer};
use clerk::{Clerk, Duty};
use forward::Forwarder;
use fused::Fused;
use usher::Usher;
use work::Work;

/// A logged write takes three rounds of I/O, so this many keep the members busy.
const CLERKS: usize = 4;

/// The requests that each path keeps in flight on each member.
const MEMBER_DEPTH: usize = 64;

pub(crate) struct ArrayChannel {
    clerks: Vec<Pin<Box<dyn Future<Output = ()>>>>,
    /// For replicas.
    usher: Option<Usher>,
    forwarder: Forwarder,
    fused: Fused,
    work: Rc<RefCell<Work>>,
    viewer: Viewer,
    /// The gate of the view that the idle paths last saw.
    gate: u64,
    post: Arc<Post>,
    waker: Waker,
    /// Declared last, so that the keeper is there to finish what the rest leave undone.
    _keeper: Arc<dyn Send + Sync>,
}

impl ArrayChannel {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        keeper: Arc<dyn Send + Sync>,
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let post = shared.post(opening.waker(), host::current_node());
        Self::at(&post, shared, keeper, opening).inspect_err(|_| shared.unpost(&post))
    }

    fn at(
        post: &Arc<Post>,
        shared: &Arc<Shared>,
        keeper: Arc<dyn Send + Sync>,
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let viewer = Viewer::new(shared, Some(post));
        let ports = Ports::new(&Opening::new(opening.local(), opening.waker(), MEMBER_DEPTH));
        let work = Rc::new(RefCell::new(Work::new(opening.depth())));
        let duties: &[Duty] = match shared.replicas {
            // A silent replica that is being read must not take the clerks from the writes.
            Some(_) => &[Duty::Write, Duty::Read],
            None if shared.guards_writes() => &[Duty::Any],
            None => &[],
        };
        let mut clerks: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
        for &duty in (0..CLERKS.min(opening.depth())).flat_map(|_| duties) {
            let desk = Desk::new(&viewer, ports.sibling(), shared.geometry.transaction_rows())?;
            clerks.push(Box::pin(Clerk::new(desk, &work, duty).serve()));
        }
        Ok(Self {
            clerks,
            usher: shared.replicas.as_ref().map(|_| Usher::new(shared, ports.new_timer())),
            forwarder: Forwarder::new(ports, shared),
            fused: Fused::new(&viewer)?,
            work,
            gate: viewer.view.gate,
            viewer,
            post: post.clone(),
            waker: opening.waker().clone(),
            _keeper: keeper,
        })
    }

    #[inline]
    fn route_reads(&mut self, work: &mut Work) {
        let view = &self.viewer.view;
        if !view.is_direct || view.is_stopped {
            work.forwarded.queue.extend(work.reads.queue.drain(..));
        } else if !work.is_backlogged() {
            self.fused.read(work, &self.viewer);
            if !work.reads.is_empty() {
                self.waker.wake_by_ref();
            }
        }
    }

    #[inline]
    fn route_writes(&mut self, work: &mut Work) {
        let settled = self.viewer.poll_settled(&[], 0, &self.waker);
        let shared = &self.viewer.shared;
        let fuses = self.viewer.view.is_direct && !shared.atomic_sectors;
        if !fuses || work.is_backlogged() || settled != Poll::Ready(Ok(())) {
            self.fused.rest();
        }
        match settled {
            Poll::Pending => {}
            Poll::Ready(Err(error)) => work.writes.fail_all(&mut work.flights, error),
            _ if !fuses && shared.guards_writes() => {
                work.hard_writes.queue.extend(work.writes.queue.drain(..));
            }
            _ if !fuses => work.forwarded.queue.extend(work.writes.queue.drain(..)),
            _ if work.is_backlogged() => {}
            _ => {
                self.forwarder.stamp(&self.viewer);
                let progressed = if shared.guards_writes() {
                    self.fused.write(work, &mut self.viewer, &self.waker)
                } else {
                    self.fused.write_plain(work, &self.viewer);
                    true
                };
                if progressed && !work.writes.is_empty() {
                    self.waker.wake_by_ref();
                } else if let Some(error) = self.viewer.view.stall {
                    work.writes.fail_all(&mut work.flights, error);
                    self.fused.rest();
                }
            }
        }
    }

    fn poll_clerks(&mut self) {
        for clerk in &mut self.clerks {
            let _ = clerk.as_mut().poll(&mut Context::from_waker(&self.waker));
        }
    }

    /// Fails what no clerk can take, if that may be for rows or lanes which the keeper holds until
    /// a transient error has passed.
    #[cold]
    fn fail_blocked(&mut self, error: IoError) {
        {
            let work = &mut *self.work.borrow_mut();
            if work.busy_clerks > 0 {
                return;
            }
            work.hard_reads.fail_all(&mut work.flights, error);
            work.hard_writes.fail_all(&mut work.flights, error);
        }
        // They let go of the lanes that they had claimed for those.
        self.poll_clerks();
    }
}

impl Channel for ArrayChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let (work, op) = (&mut *self.work.borrow_mut(), request.op());
        let span = work.flights.admit(request);
        if let Some(usher) = &mut self.usher {
            usher.admit(span, op != Op::Read);
        }
        match op {
            Op::Read => work.reads.push(span),
            Op::Write | Op::WriteZeroes { .. } if self.usher.is_some() => {
                work.hard_writes.push(span)
            }
            Op::Flush if self.usher.is_some() => work.flushes.push(span),
            Op::Write => work.writes.push(span),
            Op::Flush => work.forwarded.push(span),
            _ if !self.viewer.shared.guards_writes() => work.forwarded.push(span),
            Op::WriteZeroes { .. } => work.writes.push(span),
            // Members that each may or may not zero a range would no longer agree.
            _ => work.flights.finish(span, Ok(())),
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let cell = self.work.clone();
        let mut work = cell.borrow_mut();
        self.viewer.refresh();
        let has_changed = std::mem::replace(&mut self.gate, self.viewer.view.gate) != self.gate;
        let was_backlogged = work.is_backlogged();
        self.fused.finish(&mut work, &mut self.viewer, &self.waker);
        if !work.reads.is_empty() {
            self.route_reads(&mut work);
        }
        if !work.writes.is_empty() {
            self.route_writes(&mut work);
        }
        if has_changed || self.forwarder.is_busy() || !work.forwarded.is_empty() {
            self.forwarder.poll(&mut work, &mut self.viewer, &self.waker);
        }
        if has_changed || work.busy_clerks > 0 || work.has_hard_work() {
            drop(work);
            self.poll_clerks();
            if let Some(error) = self.viewer.view.stall {
                self.fail_blocked(error);
            }
            work = cell.borrow_mut();
        }
        if let Some(usher) = &mut self.usher {
            self.viewer.refresh();
            usher.expire(&mut work, &self.viewer.view, self.forwarder.ports.is_hurried());
            usher.set_writing(work.is_writing());
        }
        if was_backlogged && !work.is_backlogged() {
            self.waker.wake_by_ref();
        }
        done.append(&mut work.flights.done);
    }

    fn hurry(&mut self) {
        self.forwarder.ports.hurry();
    }
}

impl Drop for ArrayChannel {
    fn drop(&mut self) {
        self.viewer.shared.unpost(&self.post);
    }
}
