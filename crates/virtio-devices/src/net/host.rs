//! Keeps a host interface's queues on the cores, and opens it again if it is deleted and returns.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use executor::Local;
use futures_channel::oneshot;
use futures_lite::future::or;
use parking_lot::Mutex;
use queue_runtime::{Command, Commands, DeviceHandle, PlacementHint, QueuePlacement, RunState};
use vswitch::Port;
use vswitch::host::{Driver, Interface, OpenError};

use super::poller::Stoppable;
use crate::Cores;
use crate::running::Running;

/// How often the port checks that its interface still exists.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Opener = Box<dyn Fn(&Port) -> Result<Interface, OpenError> + Send + Sync>;

/// A host interface's port, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostStatus {
    /// The driver by which the interface is open, if it is.
    pub driver: Option<Driver>,
    /// How many queues the interface has.
    pub queues: usize,
    /// Why the interface carries no frames, if it does not.
    pub why_down: Option<String>,
    /// Why `AF_XDP` was tried and is not in use.
    pub why_not_xdp: Option<String>,
}

struct Shared {
    port: Port,
    handle: Arc<DeviceHandle>,
    open: Opener,
    /// The interface, or else why it is not open.
    interface: Mutex<Result<Arc<Interface>, String>>,
    /// Why the queues of an open interface could not start. They are tried again at each check.
    start_error: Mutex<Option<String>>,
}

/// A port on a TAP device or another of the host's interfaces. Dropping it closes the interface and
/// removes the port, and blocks until then, so it must not be dropped on one of the [`Cores`]' own
/// threads.
pub struct HostPort {
    shared: Arc<Shared>,
    /// Dropping this is the request to stop.
    stop: Option<oneshot::Sender<Infallible>>,
    /// Disconnects once the cores have let go.
    stopped: Mutex<mpsc::Receiver<Infallible>>,
    _cores: Cores,
}

impl HostPort {
    /// Serves the interface that `open` gives: now, and again whenever it has been deleted.
    pub fn serve(
        port: Port,
        cores: &Cores,
        open: impl Fn(&Port) -> Result<Interface, OpenError> + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        let interface = open(&port)?;
        Ok(Self::adopt(port, cores, Ok(interface), open))
    }

    /// Serves an `interface` that is open already, or says why there is none until `open` gives one.
    pub fn adopt(
        port: Port,
        cores: &Cores,
        interface: Result<Interface, String>,
        open: impl Fn(&Port) -> Result<Interface, OpenError> + Send + Sync + 'static,
    ) -> Self {
        let (interface, open) = (Mutex::new(interface.map(Arc::new)), Box::new(open));
        let (handle, commands) = cores.register("host", "interface");
        let shared = Arc::new(Shared { port, handle, open, interface, start_error: None.into() });
        let ((stop, stop_requested), (alive, stopped)) = (oneshot::channel(), mpsc::channel());
        let own = shared.clone();
        cores.control().send(move |local| {
            let task = own.run(local.clone(), commands, stop_requested);
            local.spawn(async move {
                task.await;
                drop(alive);
            });
        });
        Self { shared, stop: Some(stop), stopped: stopped.into(), _cores: cores.clone() }
    }

    /// The switch's port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.shared.port
    }

    /// Keeps the interface's queues to those of the cores that are on `cpus`, and moves them there.
    /// With no such core they may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.shared.handle.set_cpus(cpus);
    }

    /// The interface, while it is open.
    #[doc(hidden)]
    pub fn interface(&self) -> Option<Arc<Interface>> {
        self.shared.interface.lock().clone().ok()
    }

    /// How the interface is doing.
    pub fn status(&self) -> HostStatus {
        let state = self.shared.interface.lock().clone();
        let why_down = |open: &Arc<Interface>| {
            open.why_down().or_else(|| self.shared.start_error.lock().clone())
        };
        let interface = state.as_ref().ok();
        HostStatus {
            driver: interface.map(|interface| interface.driver()),
            queues: interface.map_or(0, |interface| interface.queues()),
            why_down: state.as_ref().map_or_else(|why| Some(why.clone()), why_down),
            why_not_xdp: interface.and_then(|interface| interface.why_not_xdp()).map(Into::into),
        }
    }
}

impl Drop for HostPort {
    fn drop(&mut self) {
        self.stop = None;
        let Err(mpsc::RecvError) = self.stopped.get_mut().recv();
    }
}

impl std::fmt::Debug for HostPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostPort").field("port", self.port()).finish_non_exhaustive()
    }
}

enum Event {
    Stop,
    Command(Command),
    Tick,
}

impl Shared {
    async fn run(
        self: Arc<Self>,
        local: Local,
        mut commands: Commands,
        mut stop: oneshot::Receiver<Infallible>,
    ) {
        let (mut queues, mut moved) = (Queues::new(), None);
        loop {
            let is_running = commands.run_state() == RunState::Running;
            if is_running {
                // The interface stays open, since a TAP device would go with its last descriptor.
                let failure = self.start(&mut queues, moved.take()).await.err();
                *self.start_error.lock() = failure.map(|it| format!("a queue cannot start: {it}"));
            }
            let stopped = async { (&mut stop).await.map_or(Event::Stop, |never| match never {}) };
            let command = async { Event::Command(commands.next().await) };
            let tick = async {
                local.sleep(CHECK_INTERVAL).await;
                Event::Tick
            };
            match or(stopped, or(command, tick)).await {
                Event::Stop => return stop_all(&mut queues).await,
                Event::Command(Command::Move { queue, cpu }) => {
                    moved = Some(cpu);
                    if let Some((_placement, running)) = queues.remove(&queue) {
                        running.stopped().await;
                    }
                }
                Event::Command(
                    _held_until_done @ (Command::PlaceAgain | Command::SetRunState(..)),
                ) => {
                    stop_all(&mut queues).await;
                }
                Event::Command(_) => {}
                Event::Tick if !is_running => {}
                Event::Tick if self.interface.lock().as_ref().is_ok_and(|open| !open.is_gone()) => {
                }
                Event::Tick => {
                    stop_all(&mut queues).await;
                    *self.interface.lock() = Err("the interface is gone".into());
                    let opened = (self.open)(&self.port);
                    *self.interface.lock() =
                        opened.map(Arc::new).map_err(|cause| cause.to_string());
                }
            }
        }
    }

    /// Starts the queues that do not run, on `cpu` if there is one.
    async fn start(self: &Arc<Self>, queues: &mut Queues, cpu: Option<usize>) -> io::Result<()> {
        let Ok(interface) = self.interface.lock().clone() else { return Ok(()) };
        for queue in (0..).take(interface.queues()) {
            if queues.contains_key(&queue) {
                continue;
            }
            let siblings =
                &queues.values().map(|(placement, _)| placement.cpu()).collect::<Vec<_>>();
            let placement = self.handle.place(&PlacementHint {
                queue,
                siblings,
                cpu,
                ..PlacementHint::default()
            })?;
            let (own, interface, group) = (self.clone(), interface.clone(), placement.group());
            let running = placement.run(move |core| {
                Running::spawn(core, &group, |waker, guard| {
                    let poller = interface.poller(queue.into(), &own.port, core, waker)?;
                    Ok(Stoppable::new(poller, guard, |_| None))
                })
            });
            let running = running.await?;
            queues.insert(queue, (placement, running));
        }
        Ok(())
    }
}

type Queues = BTreeMap<u16, (QueuePlacement, Running)>;

async fn stop_all(queues: &mut Queues) {
    while let Some((_, (_placement, running))) = queues.pop_first() {
        running.stopped().await;
    }
}
