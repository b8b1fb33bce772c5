//! A request queue: commands from the ring to their LUNs' lanes, and back.

mod job;
mod lane;
mod respond;
mod sweep;
mod task;

use std::sync::Arc;
use std::task::Waker;

use bdev::Opening;
use executor::Local;
use virtq::{ChainId, Queue};

use super::LunAddress;
use super::command::{self, Action, DataOut, MAX_PARAMETERS, Sense, Work};
use super::controller::{Controller, Planned};
use super::lun::Unit;
use super::orders::{Finding, Inbox, Order};
use super::wire::{DATA_IN_AT, DATA_OUT_AT, Header, Response};
use crate::device::Handler;
use lane::Lane;
use respond::Failure;
use sweep::Sweep;
use task::Tasks;

pub(super) struct RequestHandler {
    /// In order of address. A lane is opened for the first command that needs it.
    lanes: Vec<Lane>,
    addresses: Vec<LunAddress>,
    /// The lanes that are not idle, by their place.
    busy: Vec<usize>,
    /// The lanes of LUNs that are gone, until they are idle.
    retired: Vec<Lane>,
    tasks: Tasks,
    sweeps: Vec<Sweep>,
    /// Room for a copy of a parameter list.
    parameters: Vec<u8>,
    depth: usize,
    is_draining: bool,
    controller: Arc<Controller>,
    local: Local,
    waker: Waker,
    inbox: Arc<Inbox>,
    ring: u16,
}

impl RequestHandler {
    pub(super) fn new(controller: Arc<Controller>, ring: u16, opening: &Opening<'_>) -> Self {
        let inbox = Inbox::new(opening.waker());
        controller.join(ring, &inbox);
        Self {
            lanes: Vec::new(),
            addresses: Vec::new(),
            busy: Vec::new(),
            retired: Vec::new(),
            tasks: Tasks::default(),
            sweeps: Vec::new(),
            parameters: Vec::new(),
            depth: opening.depth(),
            is_draining: false,
            controller,
            local: opening.local().clone(),
            waker: opening.waker().clone(),
            inbox,
            ring,
        }
    }

    /// Each way acts on its own copy of the header, so the guest cannot change what was checked.
    #[inline(always)]
    fn start(&mut self, queue: &mut Queue, id: ChainId) {
        if self.sweeps.is_empty()
            && let Some(header) = Header::read(queue.chain(id).readable())
            && let Some(address) = header.nexus.address()
            && let Ok(at) = self.addresses.binary_search(&address)
            && let lane = &mut self.lanes[at]
            && let state = lane.unit.state()
            && !state.needs_attention()
            && let Some(Ok(work)) = command::transfer(&header.cdb, lane.unit.geometry(), state)
            && work.kind.is_one_request()
            && is_exact(queue, id, &work)
        {
            if lane.is_idle() {
                self.busy.push(at);
            }
            self.tasks.begin(id, address, header.tag.get(), work);
            lane.start(id, &mut self.tasks, queue);
        } else {
            self.start_any(queue, id);
        }
    }

    /// The way for every command, however unusual or wrong.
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
        let verdicts = self.sweeps.iter().filter_map(|s| s.judge(address, header.tag.get()));
        verdicts.reduce(|first, _| first).map_or(Ok(()), Err)?;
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
                let at = self.lane_of(unit)?;
                if self.lanes[at].is_idle() {
                    self.busy.push(at);
                }
                self.tasks.begin(id, unit.address, header.tag.get(), work);
                self.lanes[at].hold(id, &mut self.tasks, ranges);
            }
        }
        Ok(())
    }

    fn lane_of(&mut self, unit: &Arc<Unit>) -> Result<usize, Sense> {
        let at = match self.addresses.binary_search(&unit.address) {
            Ok(at) => return Ok(at),
            Err(at) => at,
        };
        let report = &self.controller.report;
        let opening = Opening::new(&self.local, &self.waker, self.depth);
        let mut lane =
            Lane::open(unit.clone(), report.clone(), &self.inbox, &opening).map_err(|cause| {
                report.error(format_args!("cannot open LUN {}: {cause}", unit.address));
                Sense::INTERNAL_FAILURE
            })?;
        if self.is_draining {
            lane.hurry();
        }
        self.lanes.insert(at, lane);
        self.addresses.insert(at, unit.address);
        self.list_busy();
        Ok(at)
    }

    fn list_busy(&mut self) {
        self.busy.clear();
        self.busy.extend((0..self.lanes.len()).filter(|&at| !self.lanes[at].is_idle()));
    }

    #[cold]
    fn obey(&mut self, queue: &mut Queue) {
        for order in self.inbox.take() {
            let (exclusion, fence) = match order {
                Order::Sweep(selection, receipt) => {
                    self.sweeps.push(Sweep::begin(selection, receipt, &mut self.tasks, queue));
                    continue;
                }
                Order::Retire(address, receipt) => {
                    let Ok(at) = self.addresses.binary_search(&address) else { continue };
                    self.addresses.remove(at);
                    let mut lane = self.lanes.remove(at);
                    lane.farewell = Some(receipt);
                    lane.hurry();
                    self.retired.push(lane);
                    continue;
                }
                Order::Fence(exclusion, bytes, receipt) => (exclusion, Some((bytes, receipt))),
                Order::Unfence(exclusion) => (exclusion, None),
            };
            let mut lanes = self.lanes.iter_mut().chain(&mut self.retired);
            if let Some(lane) =
                lanes.find(|lane| Arc::as_ptr(&lane.unit.exclusion) == exclusion.as_ptr())
            {
                lane.set_fence(fence, &mut self.tasks, queue);
            }
        }
        self.list_busy();
    }

    /// A turn with task management or a removal under way.
    #[cold]
    fn serve_slowly(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        self.sweeps.retain_mut(|sweep| !sweep.is_over(&mut self.tasks));
        let (had_room, older) = (self.tasks.count < queue.depth(), self.sweeps.len());
        let mut worked = self.inbox.has_orders();
        if worked {
            self.obey(queue);
        }
        popped.iter().for_each(|&id| self.start(queue, id));
        for sweep in &mut self.sweeps[..older] {
            worked |= sweep.saw(popped.len(), had_room, self.is_draining);
        }
        self.retired.retain_mut(|lane| {
            worked |= lane.poll(&mut self.tasks, queue);
            !lane.is_idle()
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
        if self.inbox.has_orders() || !self.sweeps.is_empty() || !self.retired.is_empty() {
            worked |= self.serve_slowly(queue, popped);
        } else {
            popped.iter().for_each(|&id| self.start(queue, id));
        }
        self.busy.retain(|&at| {
            let lane = &mut self.lanes[at];
            worked |= lane.poll(&mut self.tasks, queue);
            !lane.is_idle()
        });
        worked
    }

    fn hurry(&mut self) {
        self.is_draining = true;
        self.lanes.iter_mut().for_each(Lane::hurry);
    }
}

impl Drop for RequestHandler {
    fn drop(&mut self) {
        self.controller.leave(self.ring);
        // Ahead of the orders, which count as carried out once they are dropped.
        (self.lanes, self.retired) = Default::default();
        self.sweeps.iter_mut().for_each(|sweep| _ = sweep.saw(0, false, true));
        for order in self.inbox.take() {
            if let Order::Sweep(_, receipt) = &order {
                receipt.note(Finding::CutShort);
            }
        }
    }
}
