//! The poller that runs one queue on one core, and the way to start and stop it.
//!
//! Stopping a queue, changing its memory, moving it and shutting down are one mechanism: stop
//! popping, drain, hand back the position, and start again wherever it is needed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use bdev::Opening;
use executor::{Activity, Handle, Local, Poller, Team, Watch};
use futures_channel::oneshot;
use guest_mem::MemoryMap;
use virtq::{ChainId, Position, Queue, QueueConfig};

use crate::device::{Device, Handler};
use crate::interrupts::Interrupts;
use crate::report::Report;
use crate::vhost_user::EventFd;

/// The most chains popped in one turn. Half of a common queue depth, so that the driver refills
/// one half while we work on the other.
const BURST: usize = 16;

/// All that a queue needs, on its way to a core.
pub(crate) struct Assignment {
    pub(crate) device: Arc<dyn Device>,
    pub(crate) report: Arc<Report>,
    /// The device's queues on this core.
    pub(crate) team: Team,
    pub(crate) index: u16,
    pub(crate) features: u64,
    pub(crate) config: QueueConfig,
    pub(crate) memory: MemoryMap,
    /// Without one, the ring is polled for as long as it runs.
    pub(crate) kick: Option<EventFd>,
    pub(crate) call: Option<EventFd>,
    pub(crate) error: Option<EventFd>,
}

/// A queue that is running on some core.
pub(crate) struct Running {
    stop: Arc<AtomicBool>,
    waker: Waker,
    stopped: oneshot::Receiver<Position>,
}

impl Running {
    pub(crate) async fn start(core: &Handle, assignment: Assignment) -> io::Result<Self> {
        let (reply, started) = oneshot::channel();
        core.send(move |local| drop(reply.send(Worker::spawn(local, assignment))));
        started.await.map_err(|_| io::Error::other("its core has ended"))?
    }

    /// Has the queue start draining. [`stopped`](Self::stopped) waits for the end of that.
    pub(crate) fn request_stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
        self.waker.wake_by_ref();
    }

    /// Ends once the queue has let go of guest memory and of its device.
    pub(crate) async fn stopped(self) -> Option<Position> {
        self.request_stop();
        self.stopped.await.ok()
    }
}

struct Worker {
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
    stop: Arc<AtomicBool>,
    /// Declared last, so that it is sent after all of the above is gone.
    farewell: Farewell,
}

struct Farewell {
    position: Position,
    to: Option<oneshot::Sender<Position>>,
}

impl Drop for Farewell {
    fn drop(&mut self) {
        if let Some(to) = self.to.take() {
            // No one listens if the server is gone already.
            let _ = to.send(self.position);
        }
    }
}

impl Worker {
    fn spawn(local: &Local, job: Assignment) -> io::Result<Running> {
        let depth = job.device.depth(job.index);
        let queue = job.config.activate(&job.memory.lease(), depth).map_err(io::Error::other)?;
        // An interrupt may have gone to an earlier descriptor, or been lost with an earlier process.
        job.call.iter().for_each(EventFd::signal);

        let stop = Arc::<AtomicBool>::default();
        let (farewell, stopped) = oneshot::channel();
        let mut own_waker = Waker::noop().clone();
        local.spawn_poller(&job.team, |waker| {
            own_waker.clone_from(waker);
            let opening = Opening::new(local, waker, queue.depth());
            io::Result::Ok(Self {
                handler: job.device.open_queue(job.index, job.features, &opening)?,
                popped: Vec::with_capacity(BURST),
                kick: job.kick.map(|kick| Watch::on_input(local, kick, waker)).transpose()?,
                interrupts: Interrupts::new(job.call, job.device.coalescing(), &opening),
                error: job.error,
                report: job.report,
                index: job.index,
                failed: false,
                stopping: false,
                is_open: false,
                stop: stop.clone(),
                farewell: Farewell { position: queue.position(), to: Some(farewell) },
                queue,
            })
        })?;
        Ok(Running { stop, waker: own_waker, stopped })
    }

    /// Fills up the next burst. After an error nothing more is popped, and the rest completes.
    fn pop(&mut self) {
        let burst = if self.stopping { BURST } else { BURST.min(self.handler.appetite()) };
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
        if !self.stopping && self.stop.load(Ordering::Relaxed) {
            self.stopping = true;
            self.queue.close();
            self.handler.hurry();
        }
        // A closed queue gives only what the in-flight log had, which a drain must finish.
        self.is_open = self.stopping || self.handler.is_open();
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

        if self.stopping && (self.queue.is_drained() || self.failed && self.queue.is_idle()) {
            // Whoever serves the ring next may expect to be notified.
            self.queue.enable_notifications();
            self.farewell.position = self.queue.position();
            Activity::Finished
        } else if worked {
            Activity::Worked
        } else {
            Activity::Idle
        }
    }

    fn park(&mut self) -> bool {
        if !self.is_open {
            return !self.handler.is_open();
        }
        let is_sated = !self.stopping && self.handler.appetite() == 0;
        self.failed || is_sated || self.kick.is_some() && self.queue.enable_notifications()
    }

    fn unpark(&mut self) {
        self.queue.disable_notifications();
    }
}
