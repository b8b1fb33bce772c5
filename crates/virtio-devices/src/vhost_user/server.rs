//! Serves a device's front ends, one at a time, until it is told to stop.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use executor::Local;
use futures_channel::oneshot;
use futures_lite::future::{or, pending, yield_now};
use parking_lot::Mutex;

use super::connection::{Connection, Frame};
use super::endpoint::{Endpoint, OpenEndpoint};
use super::error::Error;
use super::handover::{Handover, frames};
use super::session::{Outcome, Session};
use super::watchdog::Watchdog;
use crate::Cores;
use crate::device::Device;
use crate::report::Report;
use queue_runtime::{Command, Commands, DeviceHandle, RunState};

/// How long a front end that has filled its socket with unread replies can hold up a handover.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

/// Keeps a device served by the control thread.
#[derive(Debug)]
pub(crate) struct Server {
    pub(crate) handle: Arc<DeviceHandle>,
    /// Dropping this is the request to stop.
    stop: Option<oneshot::Sender<Infallible>>,
    /// Disconnects once the device is released.
    stopped: Mutex<mpsc::Receiver<Infallible>>,
}

impl Server {
    pub(crate) fn start(
        device: Arc<dyn Device>,
        report: Arc<Report>,
        cores: &Cores,
        endpoint: Endpoint,
    ) -> io::Result<Self> {
        let watchdog = cores.shared(Watchdog::start)?;
        report.watchdog.get_or_init(|| watchdog);
        let (stop, stop_requested) = oneshot::channel();
        let (alive, stopped) = mpsc::channel();
        let (reply, started) = mpsc::channel();
        let (handle, commands) = cores.register(device.kind(), report.name());
        let server = Self { handle: handle.clone(), stop: Some(stop), stopped: stopped.into() };
        cores.control().send(move |local| {
            let result = OpenEndpoint::new(local, endpoint).map(|endpoint| {
                let task =
                    Task { local: local.clone(), device, report, handle, commands, stop_requested };
                local.spawn(async move {
                    task.run(endpoint).await;
                    drop(alive);
                });
            });
            drop(reply.send(result));
        });
        started.recv().map_err(io::Error::other)??;
        Ok(server)
    }

    /// Has the front end read the configuration space again.
    pub(crate) fn config_changed(&self) {
        self.handle.send(Command::ConfigChanged);
    }

    /// Says that a disk has come or gone.
    pub(crate) fn disks_changed(&self) {
        self.handle.send(Command::DisksChanged);
    }

    /// Has the queues submit again what waits in their bdevs.
    pub(crate) fn restart_queues(&self) {
        self.handle.send(Command::PlaceAgain);
    }

    /// Drains the queues and hangs up. Returns false if that was done before.
    pub(crate) fn stop(&mut self) -> bool {
        let was_running = self.stop.take().is_some();
        let Err(mpsc::RecvError) = self.stopped.get_mut().recv();
        was_running
    }
}

enum Event<T> {
    Stop,
    Command(Command),
    /// A connection or a message from a front end.
    Input(T),
}

struct Task {
    local: Local,
    device: Arc<dyn Device>,
    report: Arc<Report>,
    handle: Arc<DeviceHandle>,
    commands: Commands,
    stop_requested: oneshot::Receiver<Infallible>,
}

impl Task {
    async fn run(mut self, endpoint: OpenEndpoint) {
        let (local, report) = (self.local.clone(), self.report.clone());
        let mut is_new = true;
        while let Some((mut connection, mut session)) = self.accept(&endpoint, is_new).await {
            is_new = false;
            let others = async { match endpoint.refuse_others(&local, &report).await {} };
            let keep_serving =
                or(self.serve_connection(&mut connection, &mut session), others).await;
            // Drained before hanging up: the front end then takes the rings back.
            session.end().await;
            if !keep_serving {
                return;
            }
        }
    }

    /// `input` is waited for only while the device is running.
    async fn next<T>(&mut self, input: impl Future<Output = T>) -> Event<T> {
        let is_open = self.commands.run_state() == RunState::Running;
        let input = async { if is_open { Event::Input(input.await) } else { pending().await } };
        let command = async { Event::Command(self.commands.next().await) };
        or(until(&mut self.stop_requested, Event::Stop), or(command, input)).await
    }

    fn new_session(&self) -> Session {
        Session::new(
            self.device.clone(),
            self.report.clone(),
            self.handle.clone(),
            self.local.clone(),
        )
    }

    /// The next front end, unless the server is to stop. Only a new device imports one: any other
    /// has gone on since the export, and would serve requests a second time.
    async fn accept(
        &mut self,
        endpoint: &OpenEndpoint,
        is_new: bool,
    ) -> Option<(Connection, Session)> {
        let (local, report) = (self.local.clone(), self.report.clone());
        loop {
            match self.next(endpoint.next(&local, &report)).await {
                Event::Stop => return None,
                Event::Input(connection) => return Some((connection, self.new_session())),
                Event::Command(Command::Import(..)) if !is_new => {}
                Event::Command(Command::Import(handover, reply)) => {
                    match self.import(handover).await {
                        Ok(imported) => return Some(imported),
                        Err(error) => match error.downcast::<Error>() {
                            // Refusing would let one VMM fail every handover.
                            Ok(cause) if cause.is_bad_memory() => {
                                report.error(format_args!("hung up on the VMM: {cause}"));
                            }
                            Ok(cause) => drop(reply.send(Err(io::Error::other(cause)))),
                            Err(error) => drop(reply.send(Err(error))),
                        },
                    }
                }
                Event::Command(_) => {}
            }
        }
    }

    async fn import(&self, handover: Handover) -> io::Result<(Connection, Session)> {
        let mut records = frames(handover).unwrap_or_default().into_iter();
        let first = records.next().ok_or(io::ErrorKind::InvalidData)?;
        let connection = Connection::import(&self.local, first)?;
        let mut session = self.new_session();
        if let Err(error) = session.import(records).await {
            session.end().await;
            return Err(error);
        }
        session.set_run_state(self.commands.run_state()).await;
        Ok((connection, session))
    }

    /// Serves one front end. Returns false if the server is to stop.
    async fn serve_connection(
        &mut self,
        connection: &mut Connection,
        session: &mut Session,
    ) -> bool {
        let report = self.report.clone();
        let failure = loop {
            // A front end that never pauses must not keep the other devices waiting.
            yield_now().await;
            let frame: Frame = match self.next(connection.receive(&report)).await {
                Event::Stop => return false,
                Event::Command(command) => {
                    run_command(command, connection, session).await;
                    continue;
                }
                Event::Input(Ok(Some(frame))) => frame,
                Event::Input(Ok(None)) => return true,
                Event::Input(Err(error)) => break error,
            };
            let request = frame.request;
            let reply = match session.handle(frame).await {
                Outcome::Reply(reply) => reply,
                Outcome::Silence => continue,
                Outcome::HangUp => return true,
            };
            let sent = async { Some(connection.send(request, reply, &report).await) };
            let blocks_freeze = async {
                while !self.handle.is_frozen() {
                    self.local.sleep(SEND_TIMEOUT).await;
                }
                Some(Err(Error::Unread))
            };
            match or(or(sent, blocks_freeze), until(&mut self.stop_requested, None)).await {
                Some(Ok(())) => {}
                Some(Err(error)) => break error,
                None => return false,
            }
        };
        self.report.error(format_args!("hung up on the VMM: {failure}"));
        true
    }
}

async fn run_command(command: Command, connection: &Connection, session: &mut Session) {
    match command {
        Command::PlaceAgain => session.place_again().await,
        Command::Move { queue, cpu } => session.move_ring(queue, cpu).await,
        Command::ConfigChanged => session.config_changed(),
        Command::DisksChanged => session.save_disks(),
        Command::SetRunState(run_state, _held_until_it_is_done) => {
            session.set_run_state(run_state).await
        }
        Command::Export(reply) => {
            let mut handover = Handover::default();
            let done =
                connection.export(&mut handover).and_then(|()| session.export(&mut handover));
            // No one listens if the handover has failed already.
            let _ = reply.send(done.map(|()| handover));
        }
        Command::Import(..) => {}
    }
}

/// Gives `value` once the server is to stop.
async fn until<T>(stop_requested: &mut oneshot::Receiver<Infallible>, value: T) -> T {
    let Err(oneshot::Canceled) = stop_requested.await;
    value
}
