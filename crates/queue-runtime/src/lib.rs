//! Polling cores, queue placement, rate limits and counters, for any front end.
//!
//! A *front end* takes block requests from some client: a guest's virtqueue, an NBD connection, a
//! ublk queue. This crate gives it all that does not depend on the protocol.
//!
//! | A front end | By |
//! |---|---|
//! | Registers a device | [`Cores::serve`], which runs the device's task on the control thread |
//! | Has a poller placed on a core | Putting a [`Queue`] into the task's [`QueueSet`] |
//! | Is moved by balancing or by [`Cores::set_cpus`], and is frozen for an upgrade | Having its poller drain and hand the queue back when its [`WorkerGuard`] says so |
//! | Passes its clients to the next process | Answering [`Command::Export`] and [`Command::Import`] with a [`Handover`] |
//! | Is limited, timed and counted | Opening its channels through a [`Meter`] |
//!
//! All pollers of a device share one [`executor::SchedulingGroup`] on each core, so a device gets an equal
//! share of a core however many queues it has. Work that a client can make expensive belongs on
//! the [background thread](Cores::background). A front end whose queues depend on each other, as
//! vhost-user's do, uses what [`QueueSet`] is made of: [`Cores::register`], [`DeviceHandle::place`]
//! and [`Commands`].
//!
//! This front end has one queue, which flushes its disk a thousand times:
//!
//! ```
//! use std::io;
//! use std::sync::{Arc, mpsc};
//!
//! use bdev::{Bdev, BlockSize, Channel, ErrorPolicy, OnError, Op, Opening, Ram, Request};
//! use executor::{Activity, Local, PollMode, Poller, SchedulingGroup};
//! use queue_runtime::{Cores, Event, Meter, Metered, Queue, WorkerGuard, WorkerHandle};
//!
//! /// The queue at rest, with all that its next poller needs.
//! struct Flusher {
//!     disk: Arc<dyn Bdev>,
//!     meter: Arc<Meter>,
//!     left: u32,
//! }
//!
//! impl Queue for Flusher {
//!     fn start(self, local: &Local, group: &SchedulingGroup) -> io::Result<WorkerHandle<Self>> {
//!         WorkerHandle::spawn(local, group, |waker, guard| {
//!             let channel = self.meter.open(&*self.disk, &Opening::new(local, waker, 1))?;
//!             Ok(Worker { channel, idle: vec![Request::new()], queue: Some(self), guard })
//!         })
//!     }
//!
//!     fn is_finished(&self) -> bool {
//!         self.left == 0
//!     }
//! }
//!
//! /// The queue on a core.
//! struct Worker {
//!     channel: Metered,
//!     idle: Vec<Request>,
//!     queue: Option<Flusher>,
//!     guard: WorkerGuard<Flusher>,
//! }
//!
//! impl Poller for Worker {
//!     fn poll(&mut self) -> Activity {
//!         if self.guard.is_to_stop() {
//!             self.channel.hurry();
//!         }
//!         self.channel.poll(&mut self.idle);
//!         let is_drained = !self.idle.is_empty();
//!         let ends = |it: &mut Flusher| is_drained && (self.guard.is_to_stop() || it.is_finished());
//!         if let Some(queue) = self.queue.take_if(ends) {
//!             self.guard.hand_back(queue);
//!             return Activity::Finished;
//!         }
//!         if self.channel.is_open()
//!             && let Some((queue, mut request)) = self.queue.as_mut().zip(self.idle.pop())
//!         {
//!             queue.left -= 1;
//!             request.prepare(Op::Flush, 0);
//!             self.channel.submit(request);
//!             return Activity::Worked;
//!         }
//!         Activity::Idle
//!     }
//!
//!     // The channel and the guard wake the poller by themselves.
//!     fn park(&mut self) -> bool {
//!         true
//!     }
//!
//!     fn unpark(&mut self) {}
//! }
//!
//! let cpus = executor::allowed_cpus()?;
//! let cores = Cores::start(&cpus[..1], PollMode::Adaptive)?;
//! let meter = Meter::new(ErrorPolicy::new(OnError::Wait, drop));
//! let disk = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
//! let queue = Flusher { disk, meter: meter.clone(), left: 1000 };
//!
//! let (finished, is_finished) = mpsc::channel();
//! let device = cores.serve("flusher", "demo", |_, mut queues| {
//!     queues.insert(queue)?;
//!     Ok(async move {
//!         // A front end with clients would wait for the next one in place of `pending`.
//!         loop {
//!             match queues.next(std::future::pending::<()>()).await {
//!                 Event::Finished(_) => _ = finished.send(()),
//!                 Event::Stop => return,
//!                 _ => {}
//!             }
//!         }
//!     })
//! })?;
//!
//! // The queue goes on from where it was, after a freeze and on another core.
//! drop(cores.freeze(std::time::Duration::from_secs(60))?);
//! cores.set_cpus(&cpus[cpus.len() - 1..])?;
//! is_finished.recv()?;
//! assert_eq!(meter.stats().flushes.count, 1000);
//! drop(device);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod cores;
mod limit;
mod meter;

pub use cores::{
    Command, Commands, CoreStatus, Cores, DeviceHandle, Event, Frozen, Handover, HandoverError,
    HandoverRecord, PlacementHint, Queue, QueuePlacement, QueueSet, RunState, ServedDevice,
    WorkerGuard, WorkerHandle,
};
pub use limit::{Direction, Limit};
pub use meter::{
    Admission, AdmissionControl, DiskStats, Histogram, Meter, Metered, OpStats, RECENT_CHANGES,
    Refusal, can_repeat, failure,
};
