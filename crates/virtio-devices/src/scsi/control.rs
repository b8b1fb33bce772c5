//! The control queue: task management and asynchronous notification (virtio 1.2, 5.6.6.2).

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::Opening;
use executor::{Alarm, Local};
use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_T_AN_QUERY, VIRTIO_SCSI_T_AN_SUBSCRIBE, VIRTIO_SCSI_T_TMF,
    VIRTIO_SCSI_T_TMF_ABORT_TASK, VIRTIO_SCSI_T_TMF_ABORT_TASK_SET,
    VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET, VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET,
    VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET, VIRTIO_SCSI_T_TMF_QUERY_TASK,
    VIRTIO_SCSI_T_TMF_QUERY_TASK_SET,
};
use virtq::{ChainId, Queue};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::command::Flag;
use super::controller::Controller;
use super::mailbox::{Completions, Message, TaskFilter};
use super::wire::{Notification, NotificationReply, Response, TaskFunction};
use crate::device::Handler;

/// A VMM starts this ring first, and does not say how many follow. Until those run, their commands
/// cannot be found, and one that was reported as aborted would still be carried out.
const STARTUP_DELAY: Duration = Duration::from_millis(100);

/// The functions that may be under way. Each costs every request queue some work.
const MAX_PENDING: usize = 32;

/// A function that the request queues are working on.
struct Pending {
    id: ChainId,
    filter: TaskFilter,
    /// The unit attention that ends a reset.
    attention: Option<Flag>,
    completions: Completions,
}

pub(super) struct ControlHandler {
    controller: Arc<Controller>,
    pending: Vec<Pending>,
    waker: Waker,
    local: Local,
    alarm: Alarm,
    opens_at: Instant,
    is_draining: bool,
}

impl ControlHandler {
    pub(super) fn new(controller: Arc<Controller>, opening: &Opening<'_>) -> Self {
        Self {
            controller,
            pending: Vec::new(),
            waker: opening.waker().clone(),
            local: opening.local().clone(),
            alarm: Alarm::new(opening.local(), opening.waker()),
            opens_at: Instant::now() + STARTUP_DELAY,
            is_draining: false,
        }
    }

    fn start(&mut self, queue: &mut Queue, id: ChainId) {
        let request = queue.chain(id).readable();
        match request.read::<U32>(0).map(U32::get) {
            Ok(VIRTIO_SCSI_T_TMF) => {
                let function = request.read(0).map_err(|_| Response::Failure);
                match function.and_then(|function| self.begin_function(id, function)) {
                    Ok(pending) => self.pending.push(pending),
                    Err(response) => respond(queue, id, response.as_bytes()),
                }
            }
            // The events that can be asked for are those of optical drives.
            Ok(VIRTIO_SCSI_T_AN_QUERY | VIRTIO_SCSI_T_AN_SUBSCRIBE) => {
                let response = match request.read::<Notification>(0).map(|n| n.nexus.address()) {
                    Ok(address) => address.map_or(Response::BadTarget, |a| self.controller.find(a)),
                    Err(_) => Response::Failure,
                };
                respond(queue, id, NotificationReply { supported: 0.into(), response }.as_bytes());
            }
            // Where the response of an unknown request goes is unknown too.
            _ => respond(queue, id, &[]),
        }
    }

    /// Sets the request queues to work, or gives the response at once.
    fn begin_function(&self, id: ChainId, function: TaskFunction) -> Result<Pending, Response> {
        let address = function.nexus.address().ok_or(Response::BadTarget)?;
        let (lun, tag) = (address..=address, Some(function.tag.get()));
        let (luns, tag, abort, attention) = match function.subtype.get() {
            VIRTIO_SCSI_T_TMF_ABORT_TASK => (lun, tag, Some(Response::Aborted), None),
            VIRTIO_SCSI_T_TMF_ABORT_TASK_SET | VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET => {
                (lun, None, Some(Response::Aborted), None)
            }
            VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET => {
                (lun, None, Some(Response::Reset), Some(Flag::UnitReset))
            }
            VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET => {
                (address.siblings(), None, Some(Response::Reset), Some(Flag::NexusLost))
            }
            VIRTIO_SCSI_T_TMF_QUERY_TASK => (lun, tag, None, None),
            VIRTIO_SCSI_T_TMF_QUERY_TASK_SET => (lun, None, None, None),
            _ => return Err(Response::FunctionRejected),
        };
        match self.controller.find(address) {
            Response::Ok => {}
            Response::IncorrectLun if attention == Some(Flag::NexusLost) => {}
            missing => return Err(missing),
        }
        // The request queues may have stopped, with commands in their rings.
        if self.is_draining {
            return Err(Response::Busy);
        }
        let (filter, (completion, completions)) =
            (TaskFilter { luns, tag, abort }, Completions::new());
        self.controller.broadcast(Message::Tmf(filter.clone(), completion));
        Ok(Pending { id, filter, attention, completions })
    }
}

impl Handler for ControlHandler {
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        popped.iter().for_each(|&id| self.start(queue, id));
        let mut completed = !popped.is_empty();
        // A VMM stops this ring first, while the others may still wait for a full pool.
        let is_over = |pending: &mut Pending| {
            pending.completions.poll_done(&self.waker) || {
                pending.completions.interrupted |= self.is_draining;
                self.is_draining
            }
        };
        for done in self.pending.extract_if(.., is_over) {
            let response = if done.filter.abort.is_none() && done.completions.found {
                Response::FunctionSucceeded
            } else if done.completions.interrupted {
                Response::Busy
            } else {
                Response::Ok
            };
            if let Some(attention) = done.attention {
                self.controller.reset(done.filter.luns, attention);
            }
            respond(queue, done.id, response.as_bytes());
            completed = true;
        }
        completed
    }

    fn budget(&self) -> usize {
        MAX_PENDING.saturating_sub(self.pending.len())
    }

    fn is_open(&mut self) -> bool {
        self.local.now() >= self.opens_at || {
            self.alarm.set(self.opens_at);
            false
        }
    }

    fn begin_drain(&mut self) {
        self.is_draining = true;
    }
}

/// A chain with no room for the reply is returned untouched.
fn respond(queue: &mut Queue, id: ChainId, reply: &[u8]) {
    let written = queue.chain(id).writable().write(0, reply).map_or(0, |()| reply.len());
    queue.complete(id, u32::try_from(written).unwrap_or(u32::MAX));
}
