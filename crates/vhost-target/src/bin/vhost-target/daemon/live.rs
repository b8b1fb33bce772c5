//! What is running now.
//!
//! Only one thread changes it at a time, but `status` reads it from another. The lock is therefore
//! never held while something is opened, drained or closed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use bdev::OpenError;
use executor::PollMode;
use vhost_target::{Blk, BlkServer, Cores, Endpoint};

use super::request::Declared;
use super::socket::Socket;
use crate::topology::bdev::{BdevSpec, Opened};
use crate::topology::blk::{BlkSpec, Role};
use crate::topology::host::Identity;
use crate::topology::settings::{Poll, Settings};
use crate::topology::{Id, Problem, Problems, Resource, Section};

pub(super) struct OpenBdev {
    pub(super) opened: Opened,
    /// The file that it has locked, which may since have moved from its path.
    pub(super) file: Option<Identity>,
}

pub(super) struct Device {
    pub(super) server: BlkServer,
    /// Absent in client mode. Shared with a change in progress, which can pass it to a successor.
    pub(super) socket: Option<Arc<Socket>>,
}

/// Sockets that still listen although their devices are leaving.
pub(super) type Spare = BTreeMap<Identity, Arc<Socket>>;

#[derive(Default)]
pub(super) struct Inventory {
    pub(super) declared: Declared,
    pub(super) bdevs: BTreeMap<Id, OpenBdev>,
    pub(super) devices: BTreeMap<Id, Device>,
    /// Why a declared resource is not running.
    pub(super) failures: BTreeMap<Id, String>,
    /// Why the cores in use are not those declared.
    pub(super) cores_failure: Option<String>,
}

impl Inventory {
    pub(super) fn is_running(&self, id: &Id) -> bool {
        self.bdevs.contains_key(id) || self.devices.contains_key(id)
    }
}

pub(super) struct Live {
    inventory: Mutex<Inventory>,
    pub(super) cores: Cores,
}

fn poll_mode(settings: &Settings) -> PollMode {
    match settings.poll() {
        Poll::Adaptive => PollMode::Adaptive,
        Poll::Busy => PollMode::Busy,
    }
}

fn cores_problem(error: io::Error) -> Problem {
    Problem::new(format_args!("cannot start the cores: {error}"), "choose others").under("cores")
}

/// A core need not be in the affinity mask, which leaves out the isolated ones that poll best.
pub(crate) fn check_cores(settings: &Settings) -> Result<(), Problem> {
    settings.check_cores(&executor::usable_cpus().map_err(cores_problem)?)
}

fn cpus_for(settings: &Settings) -> io::Result<Vec<usize>> {
    Ok(settings.cores_among(&executor::usable_cpus()?, &executor::allowed_cpus()?))
}

impl Live {
    /// Starts the cores and nothing else.
    pub(super) fn new(declared: Declared) -> Result<Self, Problem> {
        let settings = &declared.topology.settings;
        let cores = cpus_for(settings).and_then(|cpus| Cores::start(&cpus, poll_mode(settings)));
        let cores_failure = check_cores(settings).err().map(|problem| problem.message);
        let inventory = Inventory { declared, cores_failure, ..Inventory::default() };
        Ok(Self { inventory: Mutex::new(inventory), cores: cores.map_err(cores_problem)? })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether `id` is a device with a VM attached.
    pub(super) fn is_connected(&self, id: &Id) -> bool {
        self.lock().devices.get(id).is_some_and(|device| device.server.status().connected)
    }

    pub(super) fn tune(&self, settings: &Settings) -> Result<(), Problem> {
        cpus_for(settings).and_then(|cpus| self.cores.set_cpus(&cpus)).map_err(cores_problem)?;
        self.cores.set_mode(poll_mode(settings));
        let failure = check_cores(settings).err().map(|problem| problem.message);
        self.lock().cores_failure = failure;
        Ok(())
    }

    fn bdev(&self, id: &Id) -> Result<Arc<dyn bdev::Bdev>, Problem> {
        let found = self.lock().bdevs.get(id).map(|open| open.opened.bdev.clone());
        found.ok_or_else(|| Problem::new(format_args!("{id} has failed"), "mend that first"))
    }

    /// Opens a bdev without making it live. Bases in `fresh` stand in for live ones.
    pub(super) fn open(
        &self,
        spec: &BdevSpec,
        fresh: &BTreeMap<Id, OpenBdev>,
        may_create: bool,
    ) -> Result<OpenBdev, Problem> {
        let backend = spec.backend();
        let base =
            |id| fresh.get(&id).map_or_else(|| self.bdev(&id), |b| Ok(b.opened.bdev.clone()));
        let bases: Vec<_> =
            backend.uses().into_iter().map(|used| base(used.bdev)).collect::<Result<_, _>>()?;
        let shapes: Vec<_> = bases.iter().map(|base| Some(base.info())).collect();
        // The survey's remedies speak of keys, and the back end's own do not.
        backend.survey(&shapes, may_create)?;
        let opened = backend.open(&bases, may_create).map_err(|error| {
            let key = match error {
                OpenError::Memory { .. } | OpenError::SizeDiffers { .. } => Some("size"),
                OpenError::NoDirectIo { .. } | OpenError::DirectBlockSize { .. } => Some("direct"),
                _ => backend.claim().map(|claim| claim.key),
            };
            key.into_iter().fold(Problem::from_error(error), Problem::under)
        })?;
        Ok(OpenBdev { opened, file: backend.claim().map(|claim| Identity::of(claim.path)) })
    }

    pub(super) fn serve(
        &self,
        id: &Id,
        spec: &BlkSpec,
        socket: Option<Arc<Socket>>,
    ) -> Result<(), Problem> {
        let bdev = self.bdev(&Section::Bdev.id(&spec.bdev))?;
        let serial = spec.serial(&id.name);
        let blk = (Blk::new(bdev).serial(&serial).queues(spec.queues()))
            .read_only(spec.read_only)
            .write_cache(spec.write_cache);
        let endpoint = match &socket {
            Some(socket) => Endpoint::Listen(socket.listener()?),
            None => Endpoint::Connect(spec.socket.clone()),
        };
        let server = blk.serve(id.name.as_str(), &self.cores, endpoint);
        let device = Device { server: server.map_err(Problem::from_error)?, socket };
        self.lock().devices.insert(id.clone(), device);
        Ok(())
    }

    /// Drains, flushes and ends those of `ids` that are running devices. They stop side by side,
    /// so that one stuck on its storage keeps no other's data from being flushed.
    pub(super) fn stop<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> Problems {
        let devices: Vec<_> =
            ids.into_iter().filter_map(|id| self.lock().devices.remove_entry(id)).collect();
        thread::scope(|scope| {
            // A device for which there is no thread is dropped here, which stops it too.
            let stopping: Vec<_> = (devices.into_iter())
                .filter_map(|(id, Device { server, socket })| {
                    let thread = thread::Builder::new().spawn_scoped(scope, || server.stop());
                    Some((id, thread.ok()?, socket))
                })
                .collect();
            let failures: Vec<_> = (stopping.into_iter())
                .filter_map(|(id, thread, _socket)| {
                    let cause = format!("the last flush failed: {}", thread.join().ok()?.err()?);
                    Some(Problem::new(cause, "check the storage and the guest's data").of(&id))
                })
                .collect();
            failures.into_iter().collect()
        })
    }

    /// Starts whichever of `ids` are declared and not running, and returns those that now run. One
    /// that cannot is marked as failed. No file is created.
    pub(super) fn revive(&self, ids: &BTreeSet<Id>, spare: &Spare) -> Vec<Id> {
        let topology = self.lock().declared.topology.clone();
        let mut revived = Vec::new();
        for (id, resource) in topology.bottom_up() {
            if !ids.contains(id) || self.lock().is_running(id) {
                continue;
            }
            let started = match resource {
                Resource::Bdev(spec) => (self.open(spec, &BTreeMap::new(), false))
                    .map(|open| drop(self.lock().bdevs.insert(id.clone(), open))),
                Resource::Blk(spec) => (self.bdev(&Section::Bdev.id(&spec.bdev)))
                    .and_then(|_| socket_for(spec, spare))
                    .and_then(|socket| self.serve(id, spec, socket)),
            };
            match started {
                Ok(()) => {
                    self.lock().failures.remove(id);
                    revived.push(id.clone());
                }
                Err(problem) => {
                    tracing::error!("{id} has failed: {}", problem.message);
                    self.lock().failures.insert(id.clone(), problem.message);
                }
            }
        }
        revived
    }
}

/// The socket that `spec` listens on: one of `spare` if it is there already, or else a new one.
pub(super) fn socket_for(spec: &BlkSpec, spare: &Spare) -> Result<Option<Arc<Socket>>, Problem> {
    if spec.mode == Role::Client {
        return Ok(None);
    }
    let access = spec.access()?;
    let socket =
        match spare.get(&Identity::of(&spec.socket)).filter(|socket| socket.is_at(&spec.socket)) {
            Some(socket) => socket.set_access(access).map(|()| socket.clone()),
            None => Socket::bind(&spec.socket, access).map(Arc::new),
        };
    socket.map(Some).map_err(|problem| problem.under("socket"))
}
