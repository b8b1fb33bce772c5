//! The new daemon's side. Until it is told to go, it serves no one and must remove nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, mem, process};

use bdev::WriteClaim;
use virtio_devices::{Frozen, Handover};

use super::wire::{Estate, Go, Key, PROTOCOL, Parcel, Paused, Progress, Wire};
use super::{ProcessState, TAKE_OVER};
use crate::{Daemon, log, registry};
use engine::Declared;
use engine::HandoverState;
use engine::Socket;
use engine::StateDir;
use engine::topology::{Id, Problems, Topology};
use engine::{Engine, KeptSockets};

type Failure = Box<dyn Error>;

pub fn is_called_for() -> bool {
    env::var_os(TAKE_OVER).is_some()
}

/// Returns once it serves, and otherwise ends the process.
pub(crate) fn take_over() -> io::Result<Daemon> {
    let wire = Wire(io::stdin().as_fd().try_clone_to_owned()?.into());
    nix::unistd::dup2_stdin(fs::File::open("/dev/null")?)?;
    let mut heir = Heir::default();
    let failure = match heir.inherit(&wire) {
        Ok(()) => return heir.serve(&wire).ok_or(io::ErrorKind::Other.into()),
        Err(failure) => failure,
    };
    if wire.say(&Progress::Failed(failure.to_string())).is_err() {
        tracing::error!("cannot take over: {failure}");
    }
    log::flush();
    process::exit(1)
}

/// What must not be dropped on a failure, since that would close what the predecessor goes on with.
#[derive(Default)]
struct Heir {
    office: Option<ProcessState>,
    sockets: KeptSockets,
    daemon: Option<Daemon>,
    frozen: Option<Frozen>,
    /// On the locks that came with files, until their guests have made their own.
    claims: Vec<WriteClaim>,
}

impl Heir {
    fn inherit(&mut self, wire: &Wire) -> Result<(), Failure> {
        let version = env!("CARGO_PKG_VERSION").into();
        wire.say(&Progress::Hello { version, protocols: vec![PROTOCOL] })?;
        let [early, late] = self.take_estate(wire.receive()?)?;
        let engine = self.daemon.as_ref().ok_or("there is no estate")?.engine.clone();
        let start = |ids: &BTreeSet<Id>| {
            engine.restart(ids, &self.sockets);
            let failure =
                engine.failures().first_key_value().map(|(id, why)| format!("{id}: {why}"));
            failure.map_or(Ok(()), Err)
        };
        self.frozen = Some(engine.cores.freeze(Duration::ZERO)?);
        start(&early)?;
        wire.say(&Progress::Prepared)?;

        let Parcel { message: Paused { postscripts }, bytes, fds } = wire.receive()?;
        for (key, save_final) in postscripts {
            let instance = engine.instance(&key.id()?);
            self.claims.extend(instance.and_then(|it| it.running.restore_final(&save_final)));
        }
        start(&late)?;
        engine.cores.import(Handover::from_parts(bytes, fds))?;
        wire.say(&Progress::Ready)?;
        wire.receive::<Go>()?;
        Ok(())
    }

    /// Returns the resources that start before the pause, and those that start in it.
    fn take_estate(&mut self, parcel: Parcel<Estate>) -> Result<[BTreeSet<Id>; 2], Failure> {
        let (estate, mut fds) = (parcel.message, parcel.fds.into_iter());
        let topology = Topology::read(&registry(), &estate.topology, None)?;
        let demo = estate.demo.iter().map(Key::id).collect::<io::Result<_>>()?;
        let mut next = || -> Result<OwnedFd, &str> { fds.next().ok_or("a descriptor is missing") };
        let state = StateDir::adopt(estate.state_dir.into(), next()?);
        let office = self.office.insert(ProcessState::new(Socket::adopt(next()?, estate.control)));
        office.socket_dir = estate.socket_dir.map(Into::into);
        office.predecessor = Some(estate.pid);
        office.lifeline = estate.has_lifeline.then(&mut next).transpose()?.map(Into::into);

        let (mut handovers, mut turns) = (BTreeMap::new(), [BTreeSet::new(), BTreeSet::new()]);
        for entry in estate.resources {
            let id = entry.id.id()?;
            if let Some(made) = entry.socket {
                let socket = Arc::new(Socket::adopt(next()?, made));
                self.sockets.insert(socket.identity(), socket);
            }
            let fds = (0..entry.descriptors).map(|_| next()).collect::<Result<_, _>>()?;
            handovers.insert(id.clone(), HandoverState { facts: entry.facts, fds });
            turns[usize::from(!entry.overlaps)].insert(id);
        }
        let engine =
            Engine::new(state, Declared { topology, demo }, registry()).map_err(Problems::from)?;
        engine.inherit(handovers);
        self.daemon = self.office.take().map(|process| Daemon::new(engine, process));
        Ok(turns)
    }

    fn serve(mut self, wire: &Wire) -> Option<Daemon> {
        drop(self.frozen.take());
        // If the predecessor has died since it said to go, there is all the more reason to.
        let _ = wire.say(&Progress::Serving);
        let daemon = mem::take(&mut self.daemon)?;
        daemon.engine.restore_all();
        Some(daemon)
    }
}
