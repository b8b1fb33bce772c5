//! Keeps a host interface's queues on the cores, and opens it again if it is deleted and returns.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use executor::{Local, Team};
use futures_channel::oneshot;
use futures_lite::StreamExt;
use futures_lite::future::or;
use vswitch::Port;
use vswitch::host::{Driver, Interface, OpenError};

use super::poller::Stoppable;
use crate::Cores;
use crate::cores::{Pool, Seat};
use crate::running::Running;

/// How often it is checked that the interface still exists.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Opener = Box<dyn Fn(&Port) -> Result<Interface, OpenError> + Send + Sync>;

/// A host interface's port, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostStatus {
    /// How it is open, if it is.
    pub driver: Option<Driver>,
    /// Its queues.
    pub queues: usize,
    /// Why it carries no frames, if it does not.
    pub why_down: Option<String>,
    /// Why `AF_XDP` was tried and is not in use.
    pub why_not_xdp: Option<String>,
}

struct Shared {
    port: Port,
    open: Opener,
    /// Or else why it is not open.
    interface: Mutex<Result<Arc<Interface>, String>>,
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
        let interface = Mutex::new(Ok(Arc::new(open(&port)?)));
        let shared = Arc::new(Shared { port, open: Box::new(open), interface });
        let ((stop, stop_requested), (alive, stopped)) = (oneshot::channel(), mpsc::channel());
        let (own, pool) = (shared.clone(), cores.pool.clone());
        cores.control.handle().send(move |local| {
            let task = own.run(local.clone(), pool, stop_requested);
            local.spawn(async move {
                task.await;
                drop(alive);
            });
        });
        Ok(Self { shared, stop: Some(stop), stopped: stopped.into(), _cores: cores.clone() })
    }

    /// Its port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.shared.port
    }

    /// How the interface is doing.
    pub fn status(&self) -> HostStatus {
        let state = self.shared.interface();
        let interface = state.as_ref().ok();
        HostStatus {
            driver: interface.map(|interface| interface.driver()),
            queues: interface.map_or(0, |interface| interface.queues()),
            why_down: state.as_ref().map_or_else(|why| Some(why.clone()), |open| open.why_down()),
            why_not_xdp: interface.and_then(|interface| interface.why_not_xdp()).map(Into::into),
        }
    }
}

impl Drop for HostPort {
    fn drop(&mut self) {
        self.stop = None;
        if let Ok(stopped) = self.stopped.get_mut() {
            let Err(mpsc::RecvError) = stopped.recv();
        }
    }
}

impl std::fmt::Debug for HostPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostPort").field("port", self.port()).finish_non_exhaustive()
    }
}

enum Event {
    Stop,
    CoresChanged,
    Tick,
}

impl Shared {
    fn interface(&self) -> MutexGuard<'_, Result<Arc<Interface>, String>> {
        self.interface.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run(
        self: Arc<Self>,
        local: Local,
        pool: Arc<Pool>,
        mut stop: oneshot::Receiver<Infallible>,
    ) {
        let (mut changes, mut queues) = (pool.changes(), Vec::new());
        loop {
            if queues.is_empty()
                && let Err(cause) = self.start(&pool, &mut queues).await
            {
                stop_all(&mut queues).await;
                *self.interface() = Err(cause.to_string());
            }
            let stopped = async { (&mut stop).await.map_or(Event::Stop, |never| match never {}) };
            let changed =
                async { changes.next().await.map_or(Event::Stop, |()| Event::CoresChanged) };
            let tick = async {
                local.sleep(CHECK_INTERVAL).await;
                Event::Tick
            };
            match or(stopped, or(changed, tick)).await {
                Event::Stop => return stop_all(&mut queues).await,
                Event::CoresChanged => stop_all(&mut queues).await,
                Event::Tick if self.interface().as_ref().is_ok_and(|open| !open.is_gone()) => {}
                Event::Tick => {
                    stop_all(&mut queues).await;
                    *self.interface() = Err("the interface is gone".into());
                    let opened = (self.open)(&self.port);
                    *self.interface() = opened.map(Arc::new).map_err(|cause| cause.to_string());
                }
            }
        }
    }

    async fn start(
        self: &Arc<Self>,
        pool: &Pool,
        queues: &mut Vec<(Seat, Running)>,
    ) -> io::Result<()> {
        let Ok(interface) = self.interface().clone() else { return Ok(()) };
        let mut teams = BTreeMap::<_, Team>::new();
        for nth in 0..interface.queues() {
            let siblings: Vec<_> = queues.iter().map(|(seat, _)| seat.cpu()).collect();
            let seat = pool.seat(&siblings, false, |_| true)?;
            let team = teams.entry(seat.cpu()).or_default().clone();
            let (own, interface) = (self.clone(), interface.clone());
            let running = seat.run(move |core| {
                Running::spawn(core, &team, |waker, lifeline| {
                    let pump = interface.pump(nth, &own.port, core, waker)?;
                    Ok(Stoppable::new(pump, lifeline, |_| None))
                })
            });
            let running = running.await?;
            queues.push((seat, running));
        }
        Ok(())
    }
}

async fn stop_all(queues: &mut Vec<(Seat, Running)>) {
    for (_seat, running) in queues.drain(..) {
        running.stopped().await;
    }
}
