//! Serves a device's front ends, one at a time, until it is told to stop.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, mpsc};

use executor::Local;
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_channel::oneshot;
use futures_lite::StreamExt;
use futures_lite::future::{or, yield_now};

use super::connection::{Connection, Frame};
use super::door::{Door, Endpoint};
use super::error::Error;
use super::session::{Outcome, Session};
use crate::Cores;
use crate::cores::Pool;
use crate::device::Device;
use crate::report::Report;

/// Keeps a device served by the control thread.
#[derive(Debug)]
pub(crate) struct Server {
    /// Dropping this is the request to stop.
    stop: Option<oneshot::Sender<Infallible>>,
    config_changes: UnboundedSender<()>,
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
        let (stop, stop_requested) = oneshot::channel();
        let (alive, stopped) = mpsc::channel();
        let (reply, started) = mpsc::channel();
        let (config_changes, config_changed) = unbounded();
        let pool = cores.pool.clone();
        cores.control.handle().send(move |local| {
            let result = Door::new(local, endpoint).map(|door| {
                let task = Task {
                    local: local.clone(),
                    device,
                    report,
                    changes: pool.changes(),
                    pool,
                    config_changed,
                    stop_requested,
                };
                local.spawn(async move {
                    task.run(door).await;
                    drop(alive);
                });
            });
            drop(reply.send(result));
        });
        started.recv().map_err(io::Error::other)??;
        Ok(Self { stop: Some(stop), config_changes, stopped: stopped.into() })
    }

    /// Has the front end read the configuration space again.
    pub(crate) fn config_changed(&self) {
        // A server that has stopped has no one to tell.
        let _ = self.config_changes.unbounded_send(());
    }

    /// Drains the queues and hangs up. Returns false if that was done before.
    pub(crate) fn stop(&mut self) -> bool {
        let was_running = self.stop.take().is_some();
        if let Ok(stopped) = self.stopped.get_mut() {
            let Err(mpsc::RecvError) = stopped.recv();
        }
        was_running
    }
}

enum Event {
    Received(Result<Option<Frame>, Error>),
    CoresChanged,
    ConfigChanged,
    Stop,
}

struct Task {
    local: Local,
    device: Arc<dyn Device>,
    report: Arc<Report>,
    pool: Arc<Pool>,
    changes: UnboundedReceiver<()>,
    config_changed: UnboundedReceiver<()>,
    stop_requested: oneshot::Receiver<Infallible>,
}

impl Task {
    async fn run(mut self, door: Door) {
        let (local, report) = (self.local.clone(), self.report.clone());
        loop {
            let arrival = async { Some(door.next(&local, &report).await) };
            let Some(mut connection) = or(until(&mut self.stop_requested, None), arrival).await
            else {
                return;
            };
            let mut session = Session::new(self.device.clone(), report.clone(), self.pool.clone());
            let others = async { match door.turn_away(&local, &report).await {} };
            let go_on = or(self.converse(&mut connection, &mut session), others).await;
            // Drained before hanging up: the front end then takes the rings back.
            session.end().await;
            if !go_on {
                return;
            }
        }
    }

    /// Serves one front end. Returns false if the server is to stop.
    async fn converse(&mut self, connection: &mut Connection, session: &mut Session) -> bool {
        let failure = loop {
            // A front end that never pauses must not keep the other devices waiting.
            yield_now().await;
            let changed = async {
                self.changes.next().await;
                Event::CoresChanged
            };
            let changed = or(changed, async {
                self.config_changed.next().await;
                Event::ConfigChanged
            });
            let received = async { Event::Received(connection.receive(&self.report).await) };
            let frame =
                match or(until(&mut self.stop_requested, Event::Stop), or(changed, received)).await
                {
                    Event::Stop => return false,
                    Event::CoresChanged => {
                        session.reseat().await;
                        continue;
                    }
                    Event::ConfigChanged => {
                        session.config_changed();
                        continue;
                    }
                    Event::Received(Ok(Some(frame))) => frame,
                    Event::Received(Ok(None)) => return true,
                    Event::Received(Err(error)) => break error,
                };
            let request = frame.request;
            let reply = match session.handle(frame).await {
                Outcome::Reply(reply) => reply,
                Outcome::Silence => continue,
                Outcome::HangUp => return true,
            };
            let sent = async { Some(connection.send(request, reply, &self.report).await) };
            match or(sent, until(&mut self.stop_requested, None)).await {
                Some(Ok(())) => {}
                Some(Err(error)) => break error,
                None => return false,
            }
        };
        self.report.error(format_args!("hung up on the VMM: {failure}"));
        true
    }
}

/// Gives `value` once the server is to stop.
async fn until<T>(stop_requested: &mut oneshot::Receiver<Infallible>, value: T) -> T {
    let Err(oneshot::Canceled) = stop_requested.await;
    value
}
