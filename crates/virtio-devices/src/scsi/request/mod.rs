//! A request queue: commands from the ring to a queue for each LUN, and back.

mod compound;
mod lun_queue;
mod respond;
mod task;
mod tmf;

use std::sync::Arc;
use std::task::Waker;

use bdev::Opening;
use executor::Local;
use virtq::{ChainId, Queue};

use super::LunAddress;
use super::command::{self, Action, DataOut, MAX_PARAMETERS, Sense, Work};
use super::controller::{Controller, Planned};
use super::lun::Unit;
use super::mailbox::{Mailbox, Message, TmfOutcome};
use super::wire::{DATA_IN_AT, DATA_OUT_AT, Header, Response};
use crate::device::Handler;
use lun_queue::LunQueue;
use respond::Failure;
use task::Tasks;
use tmf::Tmf;

pub(super) struct RequestHandler {
    /// The LUNs' queues, in order of address. Each is opened for the first command that needs it.
    lun_queues: Vec<LunQueue>,
    addresses: Vec<LunAddress>,
    /// The indices of the LUNs' queues that are not idle.
    busy: Vec<usize>,
    /// The queues of LUNs that are gone, until they are idle.
    removed: Vec<LunQueue>,
    tasks: Tasks,
    tmfs: Vec<Tmf>,
    /// Room for a copy of a parameter list.
    parameters: Vec<u8>,
    depth: usize,
    is_draining: bool,
    controller: Arc<Controller>,
    local: Local,
    waker: Waker,
    mailbox: Arc<Mailbox>,
    ring: u16,
}

impl RequestHandler {
    pub(super) fn new(controller: Arc<Controller>, ring: u16, opening: &Opening<'_>) -> Self {
        let mailbox = Mailbox::new(opening.waker());
        controller.join(ring, &mailbox);
        Self {
            lun_queues: Vec::new(),
            addresses: Vec::new(),
            busy: Vec::new(),
            removed: Vec::new(),
            tasks: Tasks::default(),
            tmfs: Vec::new(),
            parameters: Vec::new(),
            depth: opening.depth(),
            is_draining: false,
            controller,
            local: opening.local().clone(),
            waker: opening.waker().clone(),
            mailbox,
            ring,
        }
    }

    /// Starts a command. The fast and the slow path each act on their own copy of the header, so the
    /// guest cannot change what was checked.
    #[inline(always)]
    fn start(&mut self, queue: &mut Queue, id: ChainId) {
        if self.tmfs.is_empty()
            && let Some(header) = Header::read(queue.chain(id).readable())
            && let Some(address) = header.nexus.address()
            && let Ok(at) = self.addresses.binary_search(&address)
            && let lun_queue = &mut self.lun_queues[at]
            && let state = lun_queue.unit.state()
            && !state.needs_attention()
            && let Some(Ok(work)) = command::transfer(&header.cdb, lun_queue.unit.geometry(), state)
            && work.kind.is_one_request()
            && is_exact(queue, id, &work)
        {
            if lun_queue.is_idle() {
                self.busy.push(at);
            }
            self.tasks.begin(id, address, header.tag.get(), work);
            lun_queue.start(id, &mut self.tasks, queue);
        } else {
            self.start_any(queue, id);
        }
    }

    /// The slow path, which takes every command, however unusual or wrong.
    #[inline(never)]
    fn start_any(&mut self, queue: &mut Queue, id: ChainId) {
        let Some(header) = &Header::read(queue.chain(id).readable()) else {
            return respond::fail(queue, id, Failure::Transport(Response::Failure), None);
        };
        let (unit, outcome) = match self.plan(queue, id, header) {
            Ok(Planned { unit, action }) => {
                let action = action.map_err(Failure::Sense);
                let outcome = action.and_then(|a| self.act(queue, id, header, unit.as_ref(), a));
                (unit, outcome)
            }
            Err(failure) => (None, Err(failure)),
        };
        if let Err(failure) = outcome {
            respond::fail(queue, id, failure, unit.as_deref());
        }
    }

    fn plan(&mut self, queue: &Queue, id: ChainId, header: &Header) -> Result<Planned, Failure> {
        let chain = queue.chain(id);
        let len = chain.readable().len() - DATA_OUT_AT;
        // 5.6.6.1.1: data in both directions needs a feature that we do not offer.
        if chain.writable().len().checked_sub(DATA_IN_AT).is_none_or(|room| room > 0 && len > 0) {
            return Err(Failure::Transport(Response::Failure));
        }
        let bad_target = Failure::Transport(Response::BadTarget);
        let address = header.nexus.address().ok_or(bad_target)?;
        let failures = self.tmfs.iter().filter_map(|s| s.failure_for(address, header.tag.get()));
        failures.reduce(|first, _| first).map_or(Ok(()), Err)?;
        self.parameters.resize(len.min(MAX_PARAMETERS), 0);
        chain.readable().read_into(DATA_OUT_AT, &mut self.parameters)?;
        let out = DataOut { len, start: &self.parameters };
        self.controller
            .plan(address, &header.cdb, out, respond::mark_of(queue, id))
            .ok_or(bad_target)
    }

    fn act(
        &mut self,
        queue: &mut Queue,
        id: ChainId,
        header: &Header,
        unit: Option<&Arc<Unit>>,
        action: Action,
    ) -> Result<(), Failure> {
        match action {
            Action::Reply(data) => {
                queue.chain(id).writable().write(DATA_IN_AT, &data)?;
                respond::succeed(queue, id, data.len(), 0);
            }
            Action::Work(work, ranges) => {
                let (chain, unit) = (queue.chain(id), unit.ok_or(Sense::NO_SUCH_LUN)?);
                let room = match work.kind.reads() {
                    true => chain.writable().len() - DATA_IN_AT,
                    false => chain.readable().len() - DATA_OUT_AT,
                };
                if room < work.data {
                    return Err(Failure::Transport(Response::Overrun));
                }
                let at = self.lun_queue_of(unit)?;
                if self.lun_queues[at].is_idle() {
                    self.busy.push(at);
                }
                self.tasks.begin(id, unit.address, header.tag.get(), work);
                self.lun_queues[at].hold(id, &mut self.tasks, ranges);
            }
        }
        Ok(())
    }

    fn lun_queue_of(&mut self, unit: &Arc<Unit>) -> Result<usize, Sense> {
        let at = match self.addresses.binary_search(&unit.address) {
            Ok(at) => return Ok(at),
            Err(at) => at,
        };
        let report = &self.controller.report;
        let opening = Opening::new(&self.local, &self.waker, self.depth);
        let mut lun_queue = LunQueue::open(unit.clone(), report.clone(), &self.mailbox, &opening)
            .map_err(|cause| {
            report.error(format_args!("cannot open LUN {}: {cause}", unit.address));
            Sense::INTERNAL_FAILURE
        })?;
        if self.is_draining {
            lun_queue.begin_drain();
        }
        self.lun_queues.insert(at, lun_queue);
        self.addresses.insert(at, unit.address);
        self.list_busy();
        Ok(at)
    }

    fn list_busy(&mut self) {
        self.busy.clear();
        self.busy.extend((0..self.lun_queues.len()).filter(|&at| !self.lun_queues[at].is_idle()));
    }

    #[cold]
    fn read_mailbox(&mut self, queue: &mut Queue) {
        for message in self.mailbox.take() {
            let (range_lock, fence) = match message {
                Message::Tmf(filter, completion) => {
                    self.tmfs.push(Tmf::begin(filter, completion, &mut self.tasks, queue));
                    continue;
                }
                Message::RemoveLun(address, completion) => {
                    let Ok(at) = self.addresses.binary_search(&address) else { continue };
                    self.addresses.remove(at);
                    let mut lun_queue = self.lun_queues.remove(at);
                    lun_queue.removal = Some(completion);
                    lun_queue.begin_drain();
                    self.removed.push(lun_queue);
                    continue;
                }
                Message::Fence(range_lock, bytes, completion) => {
                    (range_lock, Some((bytes, completion)))
                }
                Message::Unfence(range_lock) => (range_lock, None),
            };
            let mut lun_queues = self.lun_queues.iter_mut().chain(&mut self.removed);
            if let Some(lun_queue) = lun_queues
                .find(|lun_queue| Arc::as_ptr(&lun_queue.unit.range_lock) == range_lock.as_ptr())
            {
                lun_queue.set_fence(fence, &mut self.tasks, queue);
            }
        }
        self.list_busy();
    }

    /// A turn with task management or a removal under way.
    #[cold]
    fn serve_slowly(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        self.tmfs.retain_mut(|tmf| !tmf.is_over(&mut self.tasks));
        let (had_room, older) = (self.tasks.count < queue.depth(), self.tmfs.len());
        let mut worked = self.mailbox.has_messages();
        if worked {
            self.read_mailbox(queue);
        }
        popped.iter().for_each(|&id| self.start(queue, id));
        for tmf in &mut self.tmfs[..older] {
            worked |= tmf.count_burst(popped.len(), had_room, self.is_draining);
        }
        self.removed.retain_mut(|lun_queue| {
            worked |= lun_queue.poll(&mut self.tasks, queue);
            !lun_queue.is_idle()
        });
        worked
    }
}

/// Whether the chain has exactly the buffers that `work` needs, as nearly all do.
#[inline(always)]
fn is_exact(queue: &Queue, id: ChainId, work: &Work) -> bool {
    let (data_in, data_out) = if work.kind.reads() { (work.data, 0) } else { (0, work.data) };
    let chain = queue.chain(id);
    chain.writable().len() == DATA_IN_AT + data_in
        && chain.readable().len() == DATA_OUT_AT + data_out
}

impl Handler for RequestHandler {
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        let mut worked = !popped.is_empty();
        // The ring has fetched each chain's first and last bytes, and a response is at neither.
        popped.iter().for_each(|&id| queue.chain(id).writable().prefetch_first_for_write());
        if self.mailbox.has_messages() || !self.tmfs.is_empty() || !self.removed.is_empty() {
            worked |= self.serve_slowly(queue, popped);
        } else {
            popped.iter().for_each(|&id| self.start(queue, id));
        }
        self.busy.retain(|&at| {
            let lun_queue = &mut self.lun_queues[at];
            worked |= lun_queue.poll(&mut self.tasks, queue);
            !lun_queue.is_idle()
        });
        worked
    }

    fn begin_drain(&mut self) {
        self.is_draining = true;
        self.lun_queues.iter_mut().for_each(LunQueue::begin_drain);
    }
}

impl Drop for RequestHandler {
    fn drop(&mut self) {
        self.controller.leave(self.ring);
        // Ahead of the messages, which count as carried out once they are dropped.
        (self.lun_queues, self.removed) = Default::default();
        self.tmfs.iter_mut().for_each(|tmf| _ = tmf.count_burst(0, false, true));
        for message in self.mailbox.take() {
            if let Message::Tmf(_, completion) = &message {
                completion.note(TmfOutcome::Interrupted);
            }
        }
    }
}
