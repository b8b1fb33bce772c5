//! The new daemon's side. Until it is told to go, it serves no one and must remove nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fmt::Display;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, io, mem, process};

use bdev::WriteClaim;
use control_api::text::list;
use engine::topology::{Id, Problem, Topology};
use engine::{
    Declared, Engine, HandoverState, HandoverStates, Registry, Session, Socket, StateDir,
};
use parking_lot::Mutex;
use virtio_devices::{Frozen, Handover};

use super::messages::{Manifest, PROTOCOLS, Payload, Progress, Request, take_fds};
use super::plan::{Sockets, sockets_of};
use super::wire::{Message, Wire};
use super::{ProcessState, TAKE_OVER, spawn, transfer};
use crate::{Daemon, log};

/// How often the predecessor is told that this process is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// How long the preparation may go without any resource having started.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a file under a stack that is handed back may take to give up its lock.
const REST_TIMEOUT: Duration = Duration::from_secs(10);

/// Why this process cannot take over.
struct Failure(String);

impl<T: Display> From<T> for Failure {
    fn from(cause: T) -> Self {
        Self(cause.to_string())
    }
}

/// Whether a daemon has started this process to take over from it.
pub fn is_called_for() -> bool {
    env::var_os(TAKE_OVER).is_some()
}

/// Returns once this process serves, and otherwise ends it.
pub(crate) fn take_over() -> io::Result<Daemon> {
    let wire = Arc::new(Wire::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
    let mut inherited = Inherited::default();
    let failure = match inherited.await_go(&wire, crate::registry()) {
        Ok(engine) => {
            let process = inherited.serve(&wire).ok_or(io::ErrorKind::Other)?;
            engine.instances().values().for_each(|instance| instance.running.end_upgrade());
            return Ok(Daemon::new(engine, process));
        }
        Err(Failure(cause)) => cause,
    };
    if wire.say(&Progress::Failed(failure.clone())).is_err() {
        tracing::error!("cannot take over: {failure}");
    }
    log::flush();
    process::exit(1)
}

/// Inherited things that must not be dropped on a failure, since the predecessor goes on with them.
#[derive(Default)]
struct Inherited {
    process: Option<ProcessState>,
    sockets: Sockets,
    /// Keeps the supervisor from starting anything.
    session: Option<Session>,
    frozen: Option<Frozen>,
    /// The claims on locks that came with files, until their guests have made their own.
    claims: Arc<Mutex<Vec<WriteClaim>>>,
}

/// Some resources, with all that any thread needs to open or close them.
struct Part {
    engine: Arc<Engine>,
    ids: BTreeSet<Id>,
    sockets: engine::KeptSockets,
    claims: Arc<Mutex<Vec<WriteClaim>>>,
}

impl Inherited {
    fn await_go(&mut self, wire: &Arc<Wire>, registry: Registry) -> Result<Arc<Engine>, Failure> {
        let version = env!("CARGO_PKG_VERSION").into();
        wire.say(&Progress::Hello { version, protocols: PROTOCOLS.into() })?;
        let manifest: Message<Manifest> = wire.receive()?;
        let moves_stacks = manifest.body.protocol > 1;
        let _heartbeat = moves_stacks.then(|| send_heartbeats(wire.clone())).transpose()?;
        let (engine, [overlapping, mut closed]) = self.adopt(manifest, registry)?;
        if moves_stacks {
            closed.clear();
        }
        self.frozen = Some(engine.cores.freeze(Duration::ZERO)?);
        self.part(&engine, &overlapping).prepare(overlapping)?;
        wire.say(&Progress::Prepared)?;

        let (mut stacks, mut is_ready) = (BTreeMap::new(), false);
        loop {
            let Message { body: Request { open, close, resources, postscripts }, bytes, fds } =
                wire.receive()?;
            let is_pause = postscripts.is_some();
            let states = [resources, postscripts.unwrap_or_default()];
            let payload = Payload::decode(engine.registry(), states, (bytes, fds))?;
            let wire = wire.clone();
            if let Some(stack) = open {
                let part = Arc::new(self.part(&engine, &payload.closed));
                stacks.insert(stack, part.clone());
                // If the wire has broken, this process is about to end.
                spawn(move || match part.open(payload) {
                    Ok(()) => drop(wire.say(&Progress::Opened(stack))),
                    Err(problem) => drop(part.hand_back(&wire, stack, Some(problem))),
                })?;
            } else if let Some(stack) = close {
                let part = stacks.remove(&stack).ok_or("it was told to close an unknown stack")?;
                spawn(move || drop(part.hand_back(&wire, stack, None)))?;
            } else if is_pause {
                let payload = Payload { closed: mem::take(&mut closed), ..payload };
                let opened = self.part(&engine, &payload.closed).open(payload);
                is_ready = opened.is_ok();
                // After a failure, the predecessor still asks for its stacks.
                wire.say(
                    &opened
                        .map_or_else(|it| Progress::Failed(it.to_string()), |()| Progress::Ready),
                )?;
            } else {
                return is_ready.then_some(engine).ok_or("it was told to serve too early".into());
            }
        }
    }

    /// Makes the engine. Also returns the states of the resources that overlap, and of the others.
    fn adopt(
        &mut self,
        Message { body: manifest, fds, .. }: Message<Manifest>,
        registry: Registry,
    ) -> Result<(Arc<Engine>, [HandoverStates; 2]), Failure> {
        let topology = Topology::read(&registry, &manifest.topology, None)?;
        let demo = manifest.demo.iter().map(|key| key.id(&registry)).collect::<io::Result<_>>()?;
        let fds = &mut fds.into_iter();
        let one = |fds: &mut _| take_fds(fds, 1).map(|mut one| one.remove(0));
        let state = StateDir::adopt(manifest.state_dir.into(), one(fds)?);
        let control = Socket::adopt(one(fds)?, manifest.control);
        let process = self.process.insert(ProcessState::new(control));
        process.socket_dir = manifest.socket_dir.map(Into::into);
        process.predecessor = Some(manifest.pid);
        process.lifeline = manifest.has_lifeline.then(|| one(fds)).transpose()?.map(Into::into);

        let mut states = [HandoverStates::new(), HandoverStates::new()];
        for entry in manifest.resources {
            let id = entry.id.id(&registry)?;
            if let Some(file) = entry.socket {
                self.sockets.insert(id.clone(), Arc::new(Socket::adopt(one(fds)?, file)));
            }
            let state =
                HandoverState { facts: entry.facts, fds: take_fds(fds, entry.descriptors)? };
            states[usize::from(!entry.overlaps)].insert(id, state);
        }
        let engine = Engine::new(state, Declared { topology, demo }, registry)?;
        self.session.insert(engine.session()).lock_all(Duration::ZERO)?;
        Ok((engine, states))
    }

    fn part(&self, engine: &Arc<Engine>, states: &HandoverStates) -> Part {
        Part {
            engine: engine.clone(),
            ids: states.keys().cloned().collect(),
            sockets: sockets_of(&self.sockets, states.keys()),
            claims: self.claims.clone(),
        }
    }

    fn serve(mut self, wire: &Wire) -> Option<ProcessState> {
        drop(self.frozen.take());
        // If the predecessor has died since it said to go, there is all the more reason to.
        let _ = wire.say(&Progress::Serving);
        self.claims.lock().clear();
        self.session.take()?.restore_all();
        self.process.take()
    }
}

impl Part {
    /// Starts the resources that overlap. If their starts stall, it names them.
    fn prepare(self, states: HandoverStates) -> Result<(), Problem> {
        let (engine, sockets) = (self.engine.clone(), self.sockets);
        let (sender, outcome) = mpsc::channel();
        spawn(move || drop(sender.send(engine.take_over(states, &sockets))))?;
        let (mut waiting, declared) = (self.ids, self.engine.declared());
        loop {
            if let Ok(outcome) = outcome.recv_timeout(STALL_TIMEOUT) {
                return outcome;
            }
            let before = waiting.len();
            waiting.retain(|id| self.engine.instance(id).is_none());
            if waiting.len() == before {
                let has_its_bases = |id: &&Id| {
                    let bases =
                        declared.topology.resources.get(id).map_or(&[][..], |it| it.bases());
                    bases.iter().all(|used| !waiting.contains(&used.base))
                };
                let names = list(waiting.iter().filter(has_its_bases));
                let cause = format!("the start of {names} does not end");
                return Err(Problem::new(cause, "check the storage"));
            }
        }
    }

    /// Starts the resources, and gives the devices of the payload their clients.
    fn open(&self, payload: Payload) -> Result<(), Problem> {
        let Payload { closed, finals, sessions: (bytes, fds) } = payload;
        let mut claims = Vec::new();
        let restored = transfer::restore_finals(&self.engine, finals, &mut claims);
        self.claims.lock().append(&mut claims);
        restored?;
        self.engine.take_over(closed, &self.sockets)?;
        self.engine.cores.import(Handover::from_parts(bytes, fds)).map_err(Problem::from_error)
    }

    /// Closes whichever of the resources run, and gives them back to the predecessor.
    fn hand_back(&self, wire: &Wire, stack: usize, failure: Option<Problem>) -> io::Result<()> {
        let mut payload = Payload::default();
        let closed = transfer::close(&self.engine, &self.ids, &mut payload, REST_TIMEOUT);
        let error = failure.or(closed.err()).map(|problem| problem.to_string());
        let (resources, postscripts, fds) = payload.encode();
        wire.send(&Progress::Closed { stack, error, resources, postscripts }, &[], &fds)
    }
}

/// Sends signs of life until the result is dropped.
fn send_heartbeats(wire: Arc<Wire>) -> Result<mpsc::Sender<Infallible>, Problem> {
    let (guard, ended) = mpsc::channel();
    spawn(move || {
        while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout)
            && wire.say(&Progress::Working).is_ok()
        {}
    })?;
    Ok(guard)
}
