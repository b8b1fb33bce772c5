//! Keeps a device's queues running where and when the runtime's commands say.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, io};

use executor::{Local, SchedulingGroup};
use futures_channel::oneshot;
use futures_lite::future::{or, pending, poll_fn, yield_now};
use parking_lot::Mutex;

use super::placement::run_on;
use super::{
    Command, Commands, Cores, DeviceHandle, PlacementHint, QueuePlacement, RunState, WorkerHandle,
};

/// A source of requests at rest: a ring, or a connection. This is what travels between cores.
pub trait Queue: Send + Sized + 'static {
    /// Starts the queue's poller with [`WorkerHandle::spawn`]. Called on the thread that is to run it.
    ///
    /// Once told to stop, the poller takes no more requests, drains without waiting for its client,
    /// and hands the queue back. A queue that is handed back unasked is started again, unless it
    /// [is finished](Self::is_finished).
    fn start(self, local: &Local, group: &SchedulingGroup) -> io::Result<WorkerHandle<Self>>;

    /// Whether the queue has ended for good, as when its client has left.
    fn is_finished(&self) -> bool {
        false
    }

    /// Whether the queue is to run on the [background thread](Cores::background) for now, and not
    /// on a polling core.
    fn is_background(&self) -> bool {
        false
    }

    /// Whether a NUMA node is near the queue's data. See [`bdev::Bdev::is_near`].
    fn is_near(&self, _node: u32) -> bool {
        true
    }
}

/// What [`QueueSet::next`] has waited for.
#[derive(Debug)]
pub enum Event<Q, T> {
    /// The front end's own input is ready.
    Input(T),
    /// A queue has finished, and has left the set.
    Finished(Q),
    /// A queue could not be started, and is dropped.
    Failed(io::Error),
    /// A command that the set cannot obey by itself, such as [`Command::Export`].
    Command(Command),
    /// The [`ServedDevice`](super::ServedDevice) was dropped, and every queue has stopped.
    Stop,
}

/// The CPU of each queue that is on a polling core, by the queue's number.
pub(super) type Locations = Arc<Mutex<BTreeMap<u16, usize>>>;

/// One device's queues. The set places them, moves them, and stops them while the device is frozen.
pub struct QueueSet<Q> {
    cores: Cores,
    device: Arc<DeviceHandle>,
    commands: Commands,
    stop_requested: oneshot::Receiver<Infallible>,
    stopped: BTreeMap<u16, Q>,
    running: BTreeMap<u16, WorkerHandle<Q>>,
    /// A queue keeps its place while the device is frozen.
    placements: BTreeMap<u16, QueuePlacement>,
    locations: Locations,
    /// The queue that the balancer is moving, and its next CPU.
    destination: Option<(u16, usize)>,
    /// Gives the device one share of the background thread.
    background_group: SchedulingGroup,
}

enum Wakeup<Q, T> {
    Event(Event<Q, T>),
    HandedBack(u16, Option<Q>),
}

impl<Q: Queue> QueueSet<Q> {
    pub(super) fn new(
        cores: Cores,
        (device, commands): (Arc<DeviceHandle>, Commands),
        stop_requested: oneshot::Receiver<Infallible>,
        locations: Locations,
    ) -> Self {
        Self {
            cores,
            device,
            commands,
            stop_requested,
            stopped: BTreeMap::new(),
            running: BTreeMap::new(),
            placements: BTreeMap::new(),
            locations,
            destination: None,
            background_group: SchedulingGroup::default(),
        }
    }

    /// Adds a queue under the lowest free number. It starts in the next call of [`next`](Self::next),
    /// or when the device is thawed.
    pub fn insert(&mut self, queue: Q) -> io::Result<u16> {
        let is_free = |n: &u16| !self.stopped.contains_key(n) && !self.running.contains_key(n);
        let index = (0..=u16::MAX).find(is_free);
        let index = index.ok_or_else(|| io::Error::other("the device has 65536 queues already"))?;
        self.stopped.insert(index, queue);
        Ok(index)
    }

    /// The queues that do not run. While the device is frozen, that is all of them.
    pub fn stopped(&self) -> impl Iterator<Item = &Q> {
        self.stopped.values()
    }

    /// Obeys the runtime until there is something for the front end to do. `input`, such as a new
    /// client, is polled only while the device is not frozen. Await the future to its end.
    pub async fn next<T>(&mut self, input: impl Future<Output = T>) -> Event<Q, T> {
        let mut input = std::pin::pin!(input);
        loop {
            // A device whose input never pauses must not keep the control thread from the others.
            yield_now().await;
            if let Some((index, queue)) = self.stopped.extract_if(.., |_, q| q.is_finished()).next()
            {
                self.unplace(index);
                return Event::Finished(queue);
            }
            while self.is_running()
                && let Some((index, queue)) = self.stopped.pop_first()
            {
                if let Err(cause) = self.start(index, queue).await {
                    self.unplace(index);
                    return Event::Failed(cause);
                }
            }
            match self.wait(input.as_mut()).await {
                Wakeup::HandedBack(index, queue) => self.take_back(index, queue),
                Wakeup::Event(Event::Command(command)) => {
                    if let Some(command) = self.obey(command).await {
                        return Event::Command(command);
                    }
                }
                Wakeup::Event(Event::Stop) => {
                    self.stop_all().await;
                    return Event::Stop;
                }
                Wakeup::Event(event) => return event,
            }
        }
    }

    fn is_running(&self) -> bool {
        self.commands.run_state() == RunState::Running
    }

    async fn wait<T>(&mut self, input: impl Future<Output = T>) -> Wakeup<Q, T> {
        let is_running = self.is_running();
        let stop = async {
            let Err(oneshot::Canceled) = (&mut self.stop_requested).await;
            Wakeup::Event(Event::Stop)
        };
        let command = async { Wakeup::Event(Event::Command(self.commands.next().await)) };
        let handed_back = poll_fn(|cx| {
            for (&index, worker) in &mut self.running {
                if let Poll::Ready(queue) = worker.poll_stopped(cx) {
                    return Poll::Ready(Wakeup::HandedBack(index, queue));
                }
            }
            Poll::Pending
        });
        let input = async {
            if is_running { Wakeup::Event(Event::Input(input.await)) } else { pending().await }
        };
        or(or(stop, command), or(handed_back, input)).await
    }

    /// Gives back a command that is the front end's to obey.
    async fn obey(&mut self, command: Command) -> Option<Command> {
        match command {
            Command::PlaceAgain => {
                self.stop_all().await;
                self.placements.clear();
                self.locations.lock().clear();
            }
            Command::Move { queue, cpu } if self.placements.contains_key(&queue) => {
                self.stop(queue).await;
                self.unplace(queue);
                self.destination = Some((queue, cpu));
            }
            Command::Move { .. } | Command::SetRunState(RunState::Running, _) => {}
            Command::SetRunState(_, _held_until_drained) => self.stop_all().await,
            command => return Some(command),
        }
        None
    }

    async fn start(&mut self, index: u16, queue: Q) -> io::Result<()> {
        let worker = if queue.is_background() {
            self.unplace(index);
            let group = self.background_group.clone();
            run_on(&self.cores.background()?, move |local| queue.start(local, &group)).await?
        } else {
            let placement = match self.placements.remove(&index) {
                Some(placement) => placement,
                None => self.place(index, &queue)?,
            };
            self.locations.lock().insert(index, placement.cpu());
            let group = placement.group();
            let worker = placement.run(move |local| queue.start(local, &group)).await?;
            self.placements.insert(index, placement);
            worker
        };
        self.running.insert(index, worker);
        Ok(())
    }

    fn place(&mut self, index: u16, queue: &Q) -> io::Result<QueuePlacement> {
        self.device.place(&PlacementHint {
            queue: index,
            siblings: &self.placements.values().map(QueuePlacement::cpu).collect::<Vec<_>>(),
            cpu: self.destination.take_if(|(moved, _)| *moved == index).map(|(_, cpu)| cpu),
            is_near: Some(&|node| queue.is_near(node)),
            ..PlacementHint::default()
        })
    }

    fn unplace(&mut self, index: u16) {
        self.placements.remove(&index);
        self.locations.lock().remove(&index);
    }

    fn take_back(&mut self, index: u16, queue: Option<Q>) {
        self.running.remove(&index);
        match queue {
            Some(queue) => _ = self.stopped.insert(index, queue),
            None => self.unplace(index),
        }
    }

    async fn stop(&mut self, index: u16) {
        if let Some(worker) = self.running.remove(&index) {
            let queue = worker.stopped().await;
            self.take_back(index, queue);
        }
    }

    /// The queues drain side by side.
    async fn stop_all(&mut self) {
        self.running.values().for_each(WorkerHandle::request_stop);
        while let Some(&index) = self.running.keys().next() {
            self.stop(index).await;
        }
    }
}

impl<Q> fmt::Debug for QueueSet<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueSet").field("device", &self.device).finish_non_exhaustive()
    }
}
