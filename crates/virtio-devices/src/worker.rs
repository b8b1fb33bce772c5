//! The poller that runs one queue of requests on one core.

use std::io;
use std::sync::Arc;

use bdev::Opening;
use executor::{Activity, Local, Poller, SchedulingGroup, Watch};
use guest_mem::MemoryMap;
use virtq::{ChainId, Queue, QueueConfig};

use crate::device::{Device, Handler};
use crate::interrupts::Interrupts;
use crate::report::Report;
use crate::running::{Running, WorkerGuard};
use crate::vhost_user::EventFd;

/// The most chains popped in one turn. Half of a common queue depth, so that the driver refills
/// one half while we work on the other.
const BURST: usize = 16;

/// All that a queue needs, on its way to a core.
pub(crate) struct QueueStart {
    pub(crate) device: Arc<dyn Device>,
    pub(crate) report: Arc<Report>,
    /// The device's queues on this core.
    pub(crate) group: SchedulingGroup,
    pub(crate) index: u16,
    pub(crate) features: u64,
    pub(crate) config: QueueConfig,
    pub(crate) memory: MemoryMap,
    /// Without a kick eventfd, the ring is polled for as long as it runs.
    pub(crate) kick: Option<EventFd>,
    pub(crate) call: Option<EventFd>,
    pub(crate) error: Option<EventFd>,
}

pub(crate) struct Worker {
    queue: Queue,
    handler: Box<dyn Handler>,
    popped: Vec<ChainId>,
    kick: Option<Watch<EventFd>>,
    interrupts: Interrupts,
    error: Option<EventFd>,
    report: Arc<Report>,
    index: u16,
    failed: bool,
    stopping: bool,
    is_open: bool,
    /// Declared last, so that it is dropped after all of the above is gone.
    guard: WorkerGuard,
}

impl Worker {
    pub(crate) fn spawn(local: &Local, start: QueueStart) -> io::Result<Running> {
        let depth = start.device.depth(start.index);
        let queue =
            start.config.activate(&start.memory.lease(), depth).map_err(io::Error::other)?;
        // An interrupt may have gone to an earlier descriptor, or been lost with an earlier process.
        start.call.iter().for_each(EventFd::signal);

        Running::spawn(local, &start.group, |waker, guard| {
            let opening = Opening::new(local, waker, queue.depth());
            io::Result::Ok(Self {
                handler: start.device.open_queue(start.index, start.features, &opening)?,
                popped: Vec::with_capacity(BURST),
                kick: start.kick.map(|kick| Watch::on_input(local, kick, waker)).transpose()?,
                interrupts: Interrupts::new(start.call, start.device.coalescing(), &opening),
                error: start.error,
                report: start.report,
                index: start.index,
                failed: false,
                stopping: false,
                is_open: false,
                guard,
                queue,
            })
        })
    }

    /// Fills up the next burst. After an error nothing more is popped, and the rest completes.
    fn pop(&mut self) {
        let burst = BURST.min(self.handler.budget());
        if !self.failed
            && self.is_open
            && let Err(cause) =
                self.queue.pop(burst.saturating_sub(self.popped.len()), &mut self.popped)
        {
            self.failed = true;
            self.report.queue_failed(self.index, cause);
            self.error.iter().for_each(EventFd::signal);
        }
    }
}

impl Poller for Worker {
    fn poll(&mut self) -> Activity {
        if !self.stopping && self.guard.is_to_stop() {
            self.stopping = true;
            self.queue.close();
            self.handler.begin_drain();
        }
        self.is_open = !self.stopping && self.handler.is_open();
        self.pop();
        let worked = self.handler.serve(&mut self.queue, &self.popped) || !self.popped.is_empty();
        if worked {
            self.popped.clear();
            self.queue.publish();
            // Ahead of the fence below, so that the next burst's cache misses overlap with it.
            self.pop();
            if self.queue.needs_interrupt() {
                self.interrupts.raise();
            }
        }
        self.interrupts.poll();

        if self.stopping && self.queue.is_idle() {
            let chains = self.queue.put_back();
            self.handler.were_put_back(&self.queue, &chains);
            // Whoever serves the ring next may expect to be notified.
            self.queue.enable_notifications();
            self.guard.hand_back(self.queue.position());
            Activity::Finished
        } else if worked {
            Activity::Worked
        } else {
            Activity::Idle
        }
    }

    fn park(&mut self) -> bool {
        if !self.is_open {
            return self.stopping || !self.handler.is_open();
        }
        let is_saturated = self.handler.budget() == 0;
        self.failed || is_saturated || self.kick.is_some() && self.queue.enable_notifications()
    }

    fn unpark(&mut self) {
        self.queue.disable_notifications();
    }
}
