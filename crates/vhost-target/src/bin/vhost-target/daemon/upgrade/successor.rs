//! The new daemon's side. Until it is told to go, it serves no one and must remove nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, mem, process};

use bdev::WriteClaim;
use vhost_target::{Frozen, Handover};

use super::wire::{Estate, Go, Key, PROTOCOL, Parcel, Paused, Progress, Wire};
use super::{Office, TAKE_OVER};
use crate::daemon::engine::Engine;
use crate::daemon::live::{Live, Spare};
use crate::daemon::request::Declared;
use crate::daemon::socket::Socket;
use crate::daemon::state::StateDir;
use crate::log;
use crate::resources::Legacy;
use crate::topology::{Id, Problems, Topology};

type Failure = Box<dyn Error>;

pub(crate) fn is_called_for() -> bool {
    env::var_os(TAKE_OVER).is_some()
}

/// Returns once it serves, and otherwise ends the process.
pub(in crate::daemon) fn take_over() -> io::Result<Engine> {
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
    office: Option<Office>,
    sockets: Spare,
    engine: Option<Engine>,
    frozen: Option<Frozen>,
    /// On the locks that came with files, until their guests have made their own.
    claims: Vec<WriteClaim>,
}

impl Heir {
    fn inherit(&mut self, wire: &Wire) -> Result<(), Failure> {
        let version = env!("CARGO_PKG_VERSION").into();
        wire.say(&Progress::Hello { version, protocols: vec![PROTOCOL] })?;
        let [early, late] = self.take_estate(wire.receive()?)?;
        let live = self.engine.as_ref().ok_or("there is no estate")?.live.clone();
        let start = |ids: &BTreeSet<Id>| {
            live.revive(ids, &self.sockets);
            let failure =
                live.lock().failures.first_key_value().map(|(id, why)| format!("{id}: {why}"));
            failure.map_or(Ok(()), Err)
        };
        self.frozen = Some(live.cores.freeze(Duration::ZERO)?);
        start(&early)?;
        wire.say(&Progress::Prepared)?;

        let Parcel { message: Paused { postscripts }, bytes, fds } = wire.receive()?;
        for (key, postscript) in postscripts {
            let instance = live.instance(&key.id()?);
            self.claims.extend(instance.and_then(|it| it.running.catch_up(&postscript)));
        }
        start(&late)?;
        live.cores.import(Handover::from_parts(bytes, fds))?;
        wire.say(&Progress::Ready)?;
        wire.receive::<Go>()?;
        Ok(())
    }

    /// Returns the resources that start before the pause, and those that start in it.
    fn take_estate(&mut self, parcel: Parcel<Estate>) -> Result<[BTreeSet<Id>; 2], Failure> {
        let (estate, mut fds) = (parcel.message, parcel.fds.into_iter());
        let topology = Topology::read(&estate.topology, None)?;
        let demo = estate.demo.iter().map(Key::id).collect::<io::Result<_>>()?;
        let mut next = || -> Result<OwnedFd, &str> { fds.next().ok_or("a descriptor is missing") };
        let state = StateDir::adopt(estate.state_dir.into(), next()?);
        let office = self.office.insert(Office::new(Socket::adopt(next()?, estate.control)));
        office.socket_dir = estate.socket_dir.map(Into::into);
        office.predecessor = Some(estate.pid);
        office.lifeline = estate.has_lifeline.then(&mut next).transpose()?.map(Into::into);

        let (mut legacies, mut turns) = (BTreeMap::new(), [BTreeSet::new(), BTreeSet::new()]);
        for entry in estate.resources {
            let id = entry.id.id()?;
            if let Some(made) = entry.socket {
                let socket = Arc::new(Socket::adopt(next()?, made));
                self.sockets.insert(socket.identity(), socket);
            }
            let fds = (0..entry.descriptors).map(|_| next()).collect::<Result<_, _>>()?;
            legacies.insert(id.clone(), Legacy { facts: entry.facts, fds });
            turns[usize::from(!entry.overlaps)].insert(id);
        }
        let live =
            Live::new(Declared { topology, demo }, state.path().into()).map_err(Problems::from)?;
        live.inherit(legacies);
        self.engine = self.office.take().map(|office| Engine::new(live, state, office));
        Ok(turns)
    }

    fn serve(mut self, wire: &Wire) -> Option<Engine> {
        drop(self.frozen.take());
        // If the predecessor has died since it said to go, there is all the more reason to.
        let _ = wire.say(&Progress::Serving);
        let mut engine = mem::take(&mut self.engine)?;
        engine.restore();
        Some(engine)
    }
}
