//! One request queue's commands for one LUN: a channel, and the commands that may not start yet.
//!
//! Each LUN has a queue of its own, so one that hangs or is throttled delays only its own commands.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use bdev::{Channel, IoError, Op, Opening, Request};
use guest_mem::Scatter;
use virtq::{ChainId, Queue};

use super::compound::{self, Compound};
use super::respond::{self, Failure};
use super::task::{Stage, Task, Tasks, prepare};
use crate::disk::Metered;
use crate::report::Report;
use crate::scsi::command::Sense;
use crate::scsi::lun::Unit;
use crate::scsi::mailbox::{Completion, Mailbox};

/// The most requests in a LUN queue's channel, as for a virtio-blk queue.
const DEPTH: usize = 256;

/// The most compound commands with a buffer, besides the one that may hold the LUN's claim.
const MAX_BUFFERS: usize = 4;

pub(super) struct LunQueue {
    channel: Metered,
    pub(super) unit: Arc<Unit>,
    report: Arc<Report>,
    waker: Waker,
    done: Vec<Request>,
    held: VecDeque<ChainId>,
    depth: usize,
    running: usize,
    buffers: usize,
    /// False until what an earlier drain let past the LUN's limits has been paid for, and until
    /// the LUN is known to be the disk that the guest had.
    is_open: bool,
    is_draining: bool,
    /// The bytes that some command has claimed, and the completion that it is waiting for.
    fence: Option<Range<u64>>,
    fence_completion: Option<Completion>,
    /// Declared last, so that whoever removed the LUN finds it let go.
    pub(super) removal: Option<Completion>,
}

impl LunQueue {
    pub(super) fn open(
        unit: Arc<Unit>,
        report: Arc<Report>,
        mailbox: &Arc<Mailbox>,
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let depth = opening.depth().min(DEPTH);
        let opening = Opening::new(opening.local(), opening.waker(), depth);
        let mut channel = unit.meter.open(&*unit.bdev, &opening)?;
        Ok(Self {
            is_open: channel.is_open(),
            channel,
            fence: unit.range_lock.join(mailbox),
            unit,
            report,
            waker: opening.waker().clone(),
            done: Vec::new(),
            held: VecDeque::new(),
            depth,
            running: 0,
            buffers: 0,
            is_draining: false,
            fence_completion: None,
            removal: None,
        })
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.held.is_empty()
    }

    /// Starts a task of one request, if nothing is in its way.
    #[inline(always)]
    pub(super) fn start(&mut self, id: ChainId, tasks: &mut Tasks, queue: &mut Queue) {
        if self.held.is_empty() && self.fence.is_none() && self.running < self.depth && self.is_open
        {
            self.submit(id, tasks, queue);
        } else {
            self.hold(id, tasks, Vec::new());
        }
    }

    /// Queues a task that cannot start at once. `ranges` are those of an UNMAP.
    #[inline(never)]
    pub(super) fn hold(&mut self, id: ChainId, tasks: &mut Tasks, ranges: Vec<Range<u64>>) {
        let task = tasks.get(id);
        if !task.work.kind.is_one_request() {
            let claim = || self.unit.range_lock.claim(task.work.bytes.clone());
            let claim = compound::is_exclusive(task.work.kind).then(claim);
            task.compound = Some(Box::new(Compound::new(ranges, claim)));
        }
        task.stage = Stage::Held;
        self.held.push_back(id);
    }

    #[inline(always)]
    fn submit(&mut self, id: ChainId, tasks: &mut Tasks, queue: &mut Queue) {
        let mut request = tasks.spare_requests.pop().unwrap_or_default();
        let task = tasks.get(id);
        if let Err(short) = prepare(&mut request, task.work.kind, &task.work, queue.chain(id)) {
            tasks.spare_requests.push(request);
            return self.end(id, Err(short.into()), tasks, queue);
        }
        task.stage = Stage::Running;
        self.running += 1;
        request.set_tag(id.index().into());
        self.channel.submit(request);
    }

    /// Returns whether anything happened, and so whether it must be polled again.
    #[inline(always)]
    pub(super) fn poll(&mut self, tasks: &mut Tasks, queue: &mut Queue) -> bool {
        let admitted = !self.held.is_empty() && self.admit(tasks, queue);
        self.channel.poll(&mut self.done);
        if self.done.is_empty() {
            return admitted;
        }
        let mut done = std::mem::take(&mut self.done);
        // The guest's core may have fetched these lines back, along with their neighbours.
        done.iter().for_each(|r| queue.chain(chain_of(r)).writable().prefetch_first_for_write());
        self.running -= done.len();
        for request in done.drain(..) {
            let id = chain_of(&request);
            if request.result().is_ok() && tasks.get(id).compound.is_none() {
                tasks.spare_requests.push(request);
                self.end(id, Ok(()), tasks, queue);
            } else {
                self.advance(id, Some(request), tasks, queue);
            }
        }
        self.done = done;
        if self.fence_completion.is_some() {
            self.check_fence(tasks);
        }
        true
    }

    /// Starts the held tasks that can start, and ends those that are not to.
    #[inline(never)]
    fn admit(&mut self, tasks: &mut Tasks, queue: &mut Queue) -> bool {
        self.is_open = self.is_open || self.channel.is_open();
        let before = self.held.len();
        for _ in 0..before {
            let Some(id) = self.held.pop_front() else { break };
            let task = tasks.get(id);
            let is_blocked = self.is_blocked(task);
            // A drain waits for no other queue. And since a guest can cause one, it is no way
            // around what the last one left to pay.
            let deferred = (self.is_draining && is_blocked).then_some(Failure::Busy);
            if let Some(failure) = task.abort_with.or(deferred) {
                self.end(id, Err(failure), tasks, queue);
            } else if is_blocked || !self.has_room_for(task) {
                self.held.push_back(id);
            } else if task.compound.is_some() {
                self.advance(id, None, tasks, queue);
            } else {
                self.submit(id, tasks, queue);
            }
        }
        self.held.len() < before
    }

    /// Whether `task` waits for anything but this queue's own requests.
    fn is_blocked(&self, task: &mut Task) -> bool {
        !self.is_open
            || match task.compound.as_mut().and_then(|compound| compound.claim.as_mut()) {
                Some(claim) => !claim.is_granted(&self.waker),
                None => self.fence.as_ref().is_some_and(|fence| task.touches(fence)),
            }
    }

    fn has_room_for(&self, task: &Task) -> bool {
        let kind = task.work.kind;
        self.running < self.depth
            && (self.buffers < MAX_BUFFERS
                || !compound::needs_buffer(kind)
                || compound::is_exclusive(kind))
    }

    /// Starts a compound command, or goes on with a task whose request has failed or was not its last.
    #[inline(never)]
    fn advance(
        &mut self,
        id: ChainId,
        last: Option<Request>,
        tasks: &mut Tasks,
        queue: &mut Queue,
    ) {
        let after = last.as_ref().map(Request::op);
        let mut request = last.or_else(|| tasks.spare_requests.pop()).unwrap_or_default();
        let kind = tasks.get(id).work.kind;
        let outcome = match request.result() {
            Err(_)
                if after.is_some() && self.is_draining && compound::can_repeat(kind, &request) =>
            {
                Err(tasks.get(id).abort_with.unwrap_or(Failure::Busy))
            }
            Err(error) if after.is_some() => {
                if kind.reads() && request.op() == Op::Read {
                    queue.mark_written(id);
                }
                Err(self.explain(&request, error).into())
            }
            _ => self.step(id, after, &mut request, tasks, queue),
        };
        if outcome == Ok(true) {
            tasks.get(id).stage = Stage::Running;
            self.running += 1;
            request.set_tag(id.index().into());
            self.channel.submit(request);
        } else {
            // Emptied, or it would keep the command's buffer.
            *request.data_mut() = Scatter::with_capacity(4);
            tasks.spare_requests.push(request);
            self.end(id, outcome.map(drop), tasks, queue);
        }
    }

    fn step(
        &mut self,
        id: ChainId,
        after: Option<Op>,
        request: &mut Request,
        tasks: &mut Tasks,
        queue: &Queue,
    ) -> Result<bool, Failure> {
        let mut buffer = None;
        if after.is_none() && compound::needs_buffer(tasks.get(id).work.kind) {
            let spare = tasks.spare_buffer.take();
            buffer = Some(spare.map_or_else(|| Scatter::allocate(compound::BUFFER), Ok).map_err(
                |cause| {
                    self.report.error(format_args!("there is no memory for a command: {cause}"));
                    Sense::INTERNAL_FAILURE
                },
            )?);
            self.buffers += 1;
        }
        let Task { compound: Some(compound), work, abort_with, .. } = tasks.get(id) else {
            return Ok(false);
        };
        compound.buffer = compound.buffer.take().or(buffer);
        let has_next = compound.step(work, queue.chain(id), after, request)?;
        abort_with.filter(|_| has_next).map_or(Ok(has_next), Err)
    }

    #[inline(always)]
    fn end(&mut self, id: ChainId, how: Result<(), Failure>, tasks: &mut Tasks, queue: &mut Queue) {
        let task = tasks.get(id);
        match how {
            Ok(()) if task.work.kind.reads() => respond::succeed(queue, id, task.work.data, 0),
            Ok(()) => respond::succeed(queue, id, 0, task.work.data),
            // Linux fails a command that is answered BUSY once it is a few minutes old.
            Err(Failure::Busy) if respond::leave(queue, id, &self.unit) => {}
            Err(failure) => respond::fail(queue, id, failure, Some(&self.unit)),
        }
        if task.compound.as_ref().is_some_and(|compound| compound.buffer.is_some()) {
            self.buffers -= 1;
        }
        tasks.end(id);
    }

    #[cold]
    fn explain(&self, request: &Request, error: IoError) -> Sense {
        let lun = self.unit.address;
        self.report.error(format_args!("LUN {lun}: {}", crate::disk::failure(request, error)));
        match error {
            IoError::NoSpace => Sense::NO_SPACE,
            IoError::ReadOnly => Sense::WRITE_PROTECTED,
            // Linux sends a command again after a write error, and the second flush might succeed.
            _ if request.op() == Op::Flush && !error.is_transient() => Sense::INTERNAL_FAILURE,
            _ if request.op() == Op::Read => Sense::READ_ERROR,
            _ => Sense::WRITE_ERROR,
        }
    }

    /// Replaces the fence. What waited at the old one goes first, so claims cannot starve it.
    pub(super) fn set_fence(
        &mut self,
        fence: Option<(Range<u64>, Completion)>,
        tasks: &mut Tasks,
        queue: &mut Queue,
    ) {
        self.fence = None;
        self.admit(tasks, queue);
        (self.fence, self.fence_completion) = fence.unzip();
        self.check_fence(tasks);
    }

    #[inline(never)]
    fn check_fence(&mut self, tasks: &mut Tasks) {
        let Some(fence) = &self.fence else { return };
        let is_inside = |task: &Task| {
            task.stage == Stage::Running && task.address == self.unit.address && task.touches(fence)
        };
        if !tasks.in_flight().any(|(_, task)| is_inside(task)) {
            self.fence_completion = None;
        }
    }

    pub(super) fn begin_drain(&mut self) {
        self.is_draining = true;
        self.channel.hurry();
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the tag is a chain's id")]
fn chain_of(request: &Request) -> ChainId {
    ChainId::from_index(request.tag() as u16)
}
