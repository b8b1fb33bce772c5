//! One core's channel to an array. It gives each part of a request to one of three paths:
//! [`mapped`] for DAX members, [`passthrough`] for I/O that needs no lock, and a [`stripe_worker`]
//! for everything else.
//!
//! A request is acknowledged only once its rows are unlocked or [handed over](Shared::retire_later),
//! so a channel that is not being polled holds nothing that another could need.

mod mapped;
mod passthrough;
mod quorum_wait;
mod stripe_worker;
mod work;
mod zeroing;

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bdev::{Channel, IoError, Op, Opening, Request};

use crate::pmem::host;
use crate::shared::{CachedView, ChannelHandle, Shared};
use crate::stripe::StripeBatch;
use crate::stripe::member_io::MemberChannels;
use mapped::MappedPath;
use passthrough::Passthrough;
use quorum_wait::QuorumWaitQueue;
use stripe_worker::{StripeWorker, WorkKind};
use work::Work;

/// A logged write takes several rounds of I/O, so this many keep the members busy.
const STRIPE_WORKERS: usize = 4;

/// The requests that each path keeps in flight on each member.
const MEMBER_DEPTH: usize = 64;

pub(crate) struct ArrayChannel {
    workers: Vec<Pin<Box<dyn Future<Output = ()>>>>,
    /// Times out the requests that wait for a quorum. Only an array of replicas has one.
    quorum_wait: Option<QuorumWaitQueue>,
    passthrough: Passthrough,
    mapped: MappedPath,
    work: Rc<RefCell<Work>>,
    cached: CachedView,
    /// The barrier of the view that the idle paths last saw.
    barrier: u64,
    handle: Arc<ChannelHandle>,
    waker: Waker,
    /// Declared last, so that the manager is there to finish what the other fields leave undone.
    _manager: Arc<dyn Send + Sync>,
}

impl ArrayChannel {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        manager: Arc<dyn Send + Sync>,
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let handle = shared.register(opening.waker(), host::current_node());
        Self::at(&handle, shared, manager, opening).inspect_err(|_| shared.unregister(&handle))
    }

    fn at(
        handle: &Arc<ChannelHandle>,
        shared: &Arc<Shared>,
        manager: Arc<dyn Send + Sync>,
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let cached = CachedView::new(shared, Some(handle));
        let channels =
            MemberChannels::new(&Opening::new(opening.local(), opening.waker(), MEMBER_DEPTH));
        let work = Rc::new(RefCell::new(Work::new(opening.depth())));
        let work_kinds: &[WorkKind] = match shared.replicas {
            // A silent replica that is being read must not take the stripe workers from the writes.
            Some(_) => &[WorkKind::Write, WorkKind::Read],
            None if shared.guards_writes() => &[WorkKind::Any],
            None => &[],
        };
        let mut workers: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
        for &work_kind in (0..STRIPE_WORKERS.min(opening.depth())).flat_map(|_| work_kinds) {
            let stripes =
                StripeBatch::new(&cached, channels.sibling(), shared.geometry.transaction_rows())?;
            workers.push(Box::pin(StripeWorker::new(stripes, &work, work_kind).serve()));
        }
        Ok(Self {
            workers,
            quorum_wait: shared
                .replicas
                .as_ref()
                .map(|_| QuorumWaitQueue::new(shared, channels.new_timer())),
            passthrough: Passthrough::new(channels, shared),
            mapped: MappedPath::new(&cached)?,
            work,
            barrier: cached.view.barrier,
            cached,
            handle: handle.clone(),
            waker: opening.waker().clone(),
            _manager: manager,
        })
    }

    #[inline]
    fn route_reads(&mut self, work: &mut Work) {
        let view = &self.cached.view;
        if !view.is_direct || view.is_stopped {
            work.forwarded.queue.extend(work.reads.queue.drain(..));
        } else if !work.is_backlogged() {
            self.mapped.read(work, &self.cached);
            if !work.reads.is_empty() {
                self.waker.wake_by_ref();
            }
        }
    }

    #[inline]
    fn route_writes(&mut self, work: &mut Work) {
        let settled = self.cached.poll_settled(&[], 0, &self.waker);
        let shared = &self.cached.shared;
        let is_mapped = self.cached.view.is_direct && !shared.atomic_sectors;
        if !is_mapped || work.is_backlogged() || settled != Poll::Ready(Ok(())) {
            self.mapped.rest();
        }
        match settled {
            Poll::Pending => {}
            Poll::Ready(Err(error)) => work.writes.fail_all(&mut work.in_flight, error),
            _ if !is_mapped && shared.guards_writes() => {
                work.stripe_writes.queue.extend(work.writes.queue.drain(..));
            }
            _ if !is_mapped => work.forwarded.queue.extend(work.writes.queue.drain(..)),
            _ if work.is_backlogged() => {}
            _ => {
                self.passthrough.stamp(&self.cached);
                let progressed = if shared.guards_writes() {
                    self.mapped.write(work, &mut self.cached, &self.waker)
                } else {
                    self.mapped.write_plain(work, &self.cached);
                    true
                };
                if progressed && !work.writes.is_empty() {
                    self.waker.wake_by_ref();
                } else if let Some(error) = self.cached.view.stall {
                    work.writes.fail_all(&mut work.in_flight, error);
                    self.mapped.rest();
                } else if !progressed {
                    // The array had other members when those transactions were written.
                    self.cached.shared.hurry_retirement();
                }
            }
        }
    }

    fn poll_workers(&mut self) {
        for worker in &mut self.workers {
            let _ = worker.as_mut().poll(&mut Context::from_waker(&self.waker));
        }
    }

    /// Fails the requests that no stripe worker can take. They may need rows or lanes that the
    /// manager holds until a transient error has passed.
    #[cold]
    fn fail_blocked(&mut self, error: IoError) {
        {
            let work = &mut *self.work.borrow_mut();
            if work.busy_workers > 0 {
                return;
            }
            work.stripe_reads.fail_all(&mut work.in_flight, error);
            work.stripe_writes.fail_all(&mut work.in_flight, error);
            work.zeroings.fail_all(&self.cached.shared.geometry, &mut work.in_flight, error);
        }
        // The workers release the lanes that they had claimed for the failed requests.
        self.poll_workers();
    }
}

impl Channel for ArrayChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let (work, op) = (&mut *self.work.borrow_mut(), request.op());
        let span = work.in_flight.admit(request);
        if let Some(quorum_wait) = &mut self.quorum_wait {
            quorum_wait.admit(span, op != Op::Read);
        }
        match op {
            Op::Read => work.reads.push(span),
            Op::Write | Op::WriteZeroes { .. } if self.quorum_wait.is_some() => {
                work.stripe_writes.push(span)
            }
            Op::Flush if self.quorum_wait.is_some() => work.flushes.push(span),
            Op::Write => work.writes.push(span),
            Op::Flush => work.forwarded.push(span),
            _ if !self.cached.shared.guards_writes() => work.forwarded.push(span),
            _ if self.cached.shared.zeroes_rows() => {
                work.admit_zeroing(span, &self.cached.shared.geometry);
            }
            // A pool relies on every discard leaving zeros, also during an upgrade.
            _ if self.cached.shared.passes_discards => work.writes.push(span),
            Op::WriteZeroes { .. } => work.writes.push(span),
            // A plain discard cannot be passed on: each member may or may not zero the range, and
            // they would then differ.
            _ => work.in_flight.finish(span, Ok(())),
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let cell = self.work.clone();
        let mut work = cell.borrow_mut();
        self.cached.refresh();
        let has_changed =
            std::mem::replace(&mut self.barrier, self.cached.view.barrier) != self.barrier;
        let was_backlogged = work.is_backlogged();
        self.mapped.finish(&mut work, &mut self.cached, &self.waker);
        if !work.reads.is_empty() {
            self.route_reads(&mut work);
        }
        if !work.writes.is_empty() {
            self.route_writes(&mut work);
        }
        if has_changed || self.passthrough.is_busy() || !work.forwarded.is_empty() {
            self.passthrough.poll(&mut work, &mut self.cached, &self.waker);
        }
        if has_changed || work.busy_workers > 0 || work.has_stripe_work() {
            drop(work);
            self.poll_workers();
            if let Some(error) = self.cached.view.stall {
                self.fail_blocked(error);
            }
            work = cell.borrow_mut();
        }
        if let Some(quorum_wait) = &mut self.quorum_wait {
            self.cached.refresh();
            quorum_wait.expire(
                &mut work,
                &self.cached.view,
                self.passthrough.channels.is_draining(),
            );
            quorum_wait.set_writing(work.is_writing());
        }
        if was_backlogged && !work.is_backlogged() {
            self.waker.wake_by_ref();
        }
        done.append(&mut work.in_flight.done);
    }

    fn hurry(&mut self) {
        self.passthrough.channels.hurry();
    }
}

impl Drop for ArrayChannel {
    fn drop(&mut self) {
        self.cached.shared.unregister(&self.handle);
    }
}
