//! The old daemon's side: it gives everything away, or else goes on as before.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, mem, thread};

use virtio_devices::{Frozen, Handover, HandoverError};

use super::stand_by::Departure;
use super::wire::{Entry, Estate, Go, Key, PROTOCOL, Paused, Progress, Wire};
use super::{ProcessState, TAKE_OVER, Upgraded, settle};
use engine::topology::{Id, Problem, Topology};
use engine::{Engine, KeptSockets};
use engine::{HandoverState, Running};

/// For each of the successor's steps: while guests run, and while they wait.
const PREPARATION: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(10);

const REMEDY: &str = "the old daemon goes on, and its log may say more";

fn failed(cause: impl Display) -> Problem {
    Problem::new(cause, REMEDY)
}

/// The new process, which is killed unless it has taken over.
struct Successor {
    child: Option<Child>,
    wire: Wire,
}

impl Successor {
    /// It gets our own arguments, for the sake of those that are no part of the estate.
    fn start(binary: &Path) -> Result<(Self, String), Problem> {
        let spawned = UnixStream::pair().and_then(|(ours, theirs)| {
            let mut command = Command::new(binary);
            command.args(env::args_os().skip(1)).env(TAKE_OVER, "1").stdin(OwnedFd::from(theirs));
            let wire = Wire(ours);
            wire.set_patience(PREPARATION)?;
            Ok(Self { child: Some(command.spawn()?), wire })
        });
        let mut this = spawned.map_err(|error| {
            let cause = format!("cannot start {binary:?}: {error}");
            Problem::new(cause, "give a --binary that the daemon can run")
        })?;
        match this.hear()? {
            Progress::Hello { version, protocols } if protocols.contains(&PROTOCOL) => {
                Ok((this, version))
            }
            _ => Err(failed(format_args!("{binary:?} cannot take over from this version"))),
        }
    }

    fn pid(&self) -> u32 {
        self.child.as_ref().map_or(0, Child::id)
    }

    fn hear(&mut self) -> Result<Progress, Problem> {
        match self.wire.receive().map_err(|error| self.lost(&error))?.message {
            Progress::Failed(why) => Err(failed(format_args!("the new daemon has failed: {why}"))),
            progress => Ok(progress),
        }
    }

    /// Sends a message, and waits for the answer.
    fn ask(
        &mut self,
        message: &impl serde::Serialize,
        (bytes, fds): (&[u8], &[BorrowedFd]),
        answer: Progress,
    ) -> Result<(), Problem> {
        self.wire.send(message, bytes, fds).map_err(|error| self.lost(&error))?;
        match self.hear()? {
            heard if mem::discriminant(&heard) == mem::discriminant(&answer) => Ok(()),
            heard => Err(failed(format_args!("the new daemon has answered {heard:?}"))),
        }
    }

    fn lost(&mut self, error: &io::Error) -> Problem {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        match (error.kind(), self.kill()) {
            (WouldBlock, _) => failed("the new daemon has not answered in time"),
            (BrokenPipe | ConnectionReset | UnexpectedEof, Some(status)) => {
                failed(format_args!("the new daemon has ended early ({status})"))
            }
            _ => failed(format_args!("cannot talk to the new daemon: {error}")),
        }
    }

    /// Returns once it has let go of everything.
    fn kill(&mut self) -> Option<std::process::ExitStatus> {
        let mut child = self.child.take()?;
        child.kill().and_then(|()| child.wait()).ok()
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What stops in the pause, with what it takes to start it again here.
#[derive(Default)]
struct Closing {
    ids: BTreeSet<Id>,
    handovers: BTreeMap<Id, HandoverState>,
    sockets: KeptSockets,
}

pub(super) fn hand_over(
    engine: &Arc<Engine>,
    process: &mut ProcessState,
    binary: &Path,
    patience: Duration,
) -> Result<Upgraded, Problem> {
    let engine = engine.clone();
    let topology = engine.declared().topology.clone();
    let (mut successor, version) = Successor::start(binary)?;
    let mut departure =
        Departure::new(binary, successor.pid(), process.lifeline.is_some()).map_err(failed)?;
    let closing = prepare(&engine, process, &topology, &mut successor, &departure)?;
    departure.drop_daemons_end();
    settle::flush(&engine, &topology, &closing.ids)?;
    successor.wire.set_patience(PAUSE).map_err(failed)?;

    let start = Instant::now();
    let frozen = engine.cores.freeze(patience).map_err(|error| match error {
        HandoverError::Busy(_) => {
            Problem::new(error, "check their storage, or give a longer --drain-timeout")
        }
        _ => failed(error),
    })?;
    let (bytes, fds) = frozen.export().map_err(failed)?.into_parts();
    let mut frozen = Some(frozen);
    let outcome = close(&engine, &topology, &closing.ids, &mut frozen).and_then(|()| {
        settle::wait_for_rest(&engine, patience)?;
        let borrowed: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        successor.ask(&postscripts(&engine), (&bytes, &borrowed), Progress::Ready)?;
        successor.wire.say(&Go {}).map_err(|error| successor.lost(&error))
    });
    if let Err(problem) = outcome {
        drop(successor);
        let sessions = Handover::from_parts(bytes, fds);
        thaw_after(PAUSE, &mut frozen, || take_back(&engine, closing, sessions));
        return Err(problem);
    }

    // From here on it may have served requests, so nothing of ours may run or be closed in order.
    let (pid, _released) = (successor.pid(), successor.child.take());
    engine.mark_handed_over();
    mem::forget((frozen, closing, engine));
    let serving = successor.hear();
    let pause = start.elapsed();
    departure.announce();
    process.departure = Some(departure);
    process.handed_over.take().map(|handed_over| handed_over.send(()));
    serving.map_err(|problem| {
        tracing::error!("{problem}");
        Problem::new("the new daemon has failed after it took over", "start the daemon again")
    })?;
    tracing::info!("process {pid}, of version {version}, has taken over after {pause:.1?}");
    Ok(Upgraded { version, pid, pause_us: pause.as_micros().try_into().unwrap_or(u64::MAX) })
}

/// Has the successor start all that it can while we serve.
fn prepare(
    engine: &Engine,
    process: &ProcessState,
    topology: &Topology,
    successor: &mut Successor,
    departure: &Departure,
) -> Result<Closing, Problem> {
    let (running, demo) = (engine.instances(), engine.declared().demo.clone());
    let alone = topology.resources.iter().filter(|(_, resource)| !resource.can_overlap());
    let mut closing = Closing {
        ids: topology.with_users(&alone.map(|(id, _)| id.clone()).collect()),
        ..Closing::default()
    };
    closing.ids.retain(|id| running.contains_key(id));

    let (mut resources, mut fds) = (Vec::new(), Vec::new());
    for (id, instance) in &running {
        let save = || instance.running.save().map_err(|problem| problem.of(id));
        let (handover, overlaps) = (save()?, !closing.ids.contains(id));
        if let Some(socket) = &instance.socket {
            fds.push(socket.listener()?.into());
            closing.sockets.insert(socket.identity(), socket.clone());
        }
        if !overlaps {
            // If its files have gone, neither daemon could start it again.
            if handover.fds.is_empty() {
                engine.check_restart(topology, id)?;
            }
            closing.handovers.insert(id.clone(), save()?);
        }
        let socket = instance.socket.as_ref().map(|socket| socket.file().clone());
        let (facts, descriptors) = (handover.facts, handover.fds.len());
        resources.push(Entry { id: Key::of(id), overlaps, socket, facts, descriptors });
        fds.extend(handover.fds);
    }
    drop(running);

    let lifeline = process.lifeline.as_ref().or(departure.daemons_end());
    let estate = Estate {
        protocol: PROTOCOL,
        pid: std::process::id(),
        state_dir: engine.state().path().into(),
        control: process.control.file().clone(),
        socket_dir: process.socket_dir.clone().map(Into::into),
        has_lifeline: lifeline.is_some(),
        topology: topology.write(),
        demo: demo.iter().map(Key::of).collect(),
        resources,
    };
    let control = process.control.listener()?;
    let own =
        [engine.state().as_fd(), control.as_fd()].into_iter().chain(lifeline.map(AsFd::as_fd));
    let fds: Vec<_> = own.chain(fds.iter().map(AsFd::as_fd)).collect();
    successor.ask(&estate, (&[], &fds), Progress::Prepared)?;
    Ok(closing)
}

/// Stops `ids`. If that takes too long, it lets the other devices go on, and fails in the end.
fn close(
    engine: &Engine,
    topology: &Topology,
    ids: &BTreeSet<Id>,
    frozen: &mut Option<Frozen>,
) -> Result<(), Problem> {
    if ids.is_empty() {
        return Ok(());
    }
    thaw_after(PAUSE, frozen, || engine.end(engine.take(ids), topology, Running::stop))
        .or(())
        .map_err(failed)?;
    frozen.as_ref().map(drop).ok_or_else(|| failed("the storage was too slow to close"))
}

/// Does `work`, which may hang with one guest's storage, and lets all others go on after `limit`.
fn thaw_after<T>(limit: Duration, frozen: &mut Option<Frozen>, work: impl FnOnce() -> T) -> T {
    let (done, waiting) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watchdog = move || {
            frozen.take_if(|_| waiting.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout));
        };
        if let Err(error) = thread::Builder::new().spawn_scoped(scope, watchdog) {
            tracing::warn!("cannot limit the pause: {error}");
        }
        let outcome = work();
        drop(done);
        outcome
    })
}

fn postscripts(engine: &Engine) -> Paused {
    let running = engine.instances();
    let said = running.iter().map(|(id, instance)| (Key::of(id), instance.running.save_final()));
    Paused { postscripts: said.filter(|(_, save_final)| !save_final.is_null()).collect() }
}

fn take_back(engine: &Engine, closing: Closing, sessions: Handover) {
    engine.inherit(closing.handovers);
    engine.restart(&closing.ids, &closing.sockets);
    engine.inherit(BTreeMap::new());
    if let Err(error) = engine.cores.import(sessions) {
        tracing::error!("{error}; its VMM must connect again");
    }
}
