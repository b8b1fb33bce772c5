//! What is running now.
//!
//! Only one thread changes it at a time, but `status` reads it from another. The lock is therefore
//! never held while something is opened, drained or closed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use executor::PollMode;
use tokio::sync::Notify;
use vhost_target::Cores;

use super::pins::Pins;
use super::reporter::Reporter;
use super::request::Declared;
use super::socket::Socket;
use crate::resources::device::Role;
use crate::resources::{Context, Instance, Intent, Legacy, Running};
use crate::topology::host::Identity;
use crate::topology::settings::{Cpus, Poll, Settings};
use crate::topology::{Id, Problem, Problems, Resource, Topology};

pub(super) type Instances = BTreeMap<Id, Arc<Instance>>;

/// Sockets that still listen although their devices are leaving.
pub(super) type Spare = BTreeMap<Identity, Arc<Socket>>;

/// [`Running::stop`], [`Running::shut_down`] or [`Running::undo`].
pub(super) type Ending = fn(Box<dyn Running>) -> Result<(), Problem>;

#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) declared: Declared,
    pub(crate) running: Instances,
    /// Why a declared resource is not running.
    pub(super) failures: BTreeMap<Id, String>,
    /// Those that last failed for a cause that may pass.
    pub(super) to_retry: BTreeSet<Id>,
    /// Why the cores in use are not those declared.
    pub(super) cores_failure: Option<String>,
}

impl Inventory {
    pub(super) fn is_running(&self, id: &Id) -> bool {
        self.running.contains_key(id)
    }
}

pub(crate) struct Live {
    inventory: Mutex<Inventory>,
    pub(crate) cores: Cores,
    state_dir: PathBuf,
    pub(crate) pins: Pins,
    /// For resources that ran in the last daemon, and have yet to start here.
    legacies: Mutex<BTreeMap<Id, Legacy>>,
    pub(super) reporter: Reporter,
    /// Signalled when a resource has failed for a cause that may pass.
    pub(super) retry_is_due: Arc<Notify>,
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

/// Checks a device's `cores` against the daemon's.
pub(super) fn check_own_cores(cpus: &Cpus, settings: &Settings) -> Result<(), Problem> {
    cpus.check_among(&cpus_for(settings).map_err(cores_problem)?, "is none of the daemon's")
}

fn cpus_for(settings: &Settings) -> io::Result<Vec<usize>> {
    Ok(settings.cores_among(&executor::usable_cpus()?, &executor::allowed_cpus()?))
}

impl Live {
    /// Starts the cores and nothing else.
    pub(super) fn new(declared: Declared, state_dir: PathBuf) -> Result<Self, Problem> {
        let pins = Pins::load(&state_dir).map_err(Problem::from_error)?;
        let settings = &declared.topology.settings;
        let cores = cpus_for(settings).and_then(|cpus| Cores::start(&cpus, poll_mode(settings)));
        let cores = cores.map_err(cores_problem)?;
        cores.set_balancing(settings.balance());
        let cores_failure = check_cores(settings).err().map(|problem| problem.message);
        let inventory = Inventory { declared, cores_failure, ..Inventory::default() };
        Ok(Self {
            inventory: Mutex::new(inventory),
            cores,
            state_dir,
            pins,
            legacies: Mutex::default(),
            reporter: Reporter::default(),
            retry_is_due: Arc::default(),
        })
    }

    /// Has these resources take up their legacies when they next start.
    pub(super) fn inherit(&self, legacies: BTreeMap<Id, Legacy>) {
        *self.legacies() = legacies;
    }

    fn legacies(&self) -> MutexGuard<'_, BTreeMap<Id, Legacy>> {
        self.legacies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A running resource. It cannot stop until this is dropped, so drop it soon.
    pub(crate) fn instance(&self, id: &Id) -> Option<Arc<Instance>> {
        self.lock().running.get(id).cloned()
    }

    /// For a resource that is declared and has no instance.
    pub(crate) fn why_not_running(&self, id: &Id) -> Problem {
        match self.lock().failures.get(id) {
            Some(reason) => Problem::from_error(reason),
            None => Problem::new("it is being changed", "try again"),
        }
    }

    /// Whether `id` is a device with a VM attached.
    pub(super) fn is_connected(&self, id: &Id) -> bool {
        self.instance(id).is_some_and(|instance| instance.running.is_connected())
    }

    pub(super) fn tune(&self, settings: &Settings) -> Result<(), Problem> {
        cpus_for(settings).and_then(|cpus| self.cores.set_cpus(&cpus)).map_err(cores_problem)?;
        self.cores.set_mode(poll_mode(settings));
        self.cores.set_balancing(settings.balance());
        let failure = check_cores(settings).err().map(|problem| problem.message);
        self.lock().cores_failure = failure;
        Ok(())
    }

    /// For `resource`, as it and its bases run now.
    pub(crate) fn context<'a>(&'a self, id: &'a Id, resource: &Resource) -> Context<'a> {
        let ids = resource.uses().into_iter().map(|used| used.base).chain([id.clone()]);
        let instances = ids.filter_map(|id| self.instance(&id).map(|found| (id, found))).collect();
        Context {
            id,
            cores: &self.cores,
            state_dir: &self.state_dir,
            pins: &self.pins,
            reporter: &self.reporter,
            intent: Intent::default(),
            stack: Topology::default(),
            instances,
            socket: None,
            legacy: None,
        }
    }

    /// Starts a resource without making it live. Bases in `fresh` stand in for live ones.
    pub(super) fn start(
        &self,
        (id, topology): (&Id, &Topology),
        fresh: &Instances,
        intent: Intent,
        socket: Option<Arc<Socket>>,
    ) -> Result<Arc<Instance>, Problem> {
        let (resource, stack) = (topology.find(id)?, topology.stack(id));
        let uses = resource.uses();
        let legacy = self.legacies().remove(id);
        let mut cx = Context { intent, socket, legacy, stack, ..self.context(id, resource) };
        cx.instances.remove(id);
        let stand_ins = uses.iter().filter_map(|used| fresh.get_key_value(&used.base));
        cx.instances.extend(stand_ins.map(|(id, base)| (id.clone(), base.clone())));
        cx.check_bases(&uses)?;
        uses.iter().map(|used| &used.base).chain([id]).try_for_each(super::lingering::check)?;
        // The survey's remedies speak of keys, and a back end's own do not. What has its
        // predecessor's descriptors needs none of the files that a survey looks for.
        if cx.legacy.as_ref().is_none_or(|legacy| legacy.fds.is_empty()) {
            resource.survey(&cx.survey(&uses))?;
        }
        let running = resource.start(&cx)?;
        place(resource, &*running);
        let locks = resource.claim().filter(|_| resource.socket().is_none());
        let file = locks.map(|claim| Identity::of(claim.path));
        Ok(Arc::new(Instance { running, socket: cx.socket, file }))
    }

    /// Calls `change`, which is `update` or `grow`, on those of `ids` that run, from the bottom up.
    pub(super) fn adjust(
        &self,
        topology: &Topology,
        ids: &BTreeSet<Id>,
        change: fn(&Resource, &Context) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut chosen = topology.bottom_up().into_iter().filter(|(id, _)| ids.contains(id));
        chosen.try_for_each(|(id, resource)| {
            let cx = self.context(id, resource);
            let result = cx.instances.get(id).map(|own| {
                place(resource, &*own.running);
                change(resource, &cx)
            });
            result.unwrap_or(Ok(())).map_err(|problem| problem.of(id))
        })
    }

    /// Takes those of `ids` that run out of the inventory.
    pub(super) fn take<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> Instances {
        let mut inventory = self.lock();
        ids.into_iter().filter_map(|id| inventory.running.remove_entry(id)).collect()
    }

    /// Foresees whether `id`, which runs, could be revived once it has stopped.
    pub(super) fn check_revival(&self, topology: &Topology, id: &Id) -> Result<(), Problem> {
        let resource = topology.find(id)?;
        let intent = Intent::to_revive(topology, id);
        let mut cx = Context { intent, ..self.context(id, resource) };
        cx.instances.remove(id);
        resource.survey(&cx.survey(&resource.uses())).map(drop).map_err(|problem| problem.of(id))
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
            let bases = self.context(id, resource).check_bases(&resource.uses());
            let started = bases.and_then(|()| socket_for(resource, spare)).and_then(|socket| {
                let is_retry = self.lock().failures.contains_key(id);
                let intent = Intent { is_retry, ..Intent::to_revive(&topology, id) };
                self.start((id, &topology), &Instances::new(), intent, socket)
            });
            let mut inventory = self.lock();
            inventory.to_retry.remove(id);
            match started {
                Ok(instance) => {
                    inventory.running.insert(id.clone(), instance);
                    inventory.failures.remove(id);
                    revived.push(id.clone());
                }
                Err(problem) => {
                    if inventory.failures.get(id) != Some(&problem.message) {
                        tracing::error!("{id} has failed: {}", problem.message);
                    }
                    if problem.may_pass {
                        inventory.to_retry.insert(id.clone());
                        self.retry_is_due.notify_one();
                    }
                    inventory.failures.insert(id.clone(), problem.message);
                }
            }
        }
        if let Err(error) = self.pins.save() {
            tracing::warn!("{error}");
        }
        revived
    }
}

fn place(resource: &Resource, running: &dyn Running) {
    running.set_cpus(&resource.cores().map(Cpus::list).unwrap_or_default());
}

/// Ends resources of `topology`: the devices side by side, so that one stuck on its storage keeps
/// no other's data from being flushed, and then the bases from the top down.
pub(super) fn end(mut instances: Instances, topology: &Topology, how: Ending) -> Problems {
    let end_one = move |id: &Id, instance| {
        let Instance { running, socket: _kept_until_it_has_stopped, .. } = sole(instance);
        how(running).err().map(|problem| problem.of(id))
    };
    let devices = instances.extract_if(.., |id, _| id.section.family().is_device);
    let mut problems: Problems = thread::scope(|scope| {
        // A device for which there is no thread is dropped here, which stops it too.
        let spawn = |(id, device)| {
            thread::Builder::new().spawn_scoped(scope, move || end_one(&id, device)).ok()
        };
        let threads: Vec<_> = devices.filter_map(spawn).collect();
        let failures: Vec<_> = threads.into_iter().filter_map(|t| t.join().ok()?).collect();
        failures.into_iter().collect()
    });
    if !instances.is_empty() {
        for (id, _) in topology.bottom_up().into_iter().rev() {
            problems.extend(instances.remove(id).and_then(|base| end_one(id, base)));
        }
    }
    problems
}

/// Waits for a report that is still looking at `instance`.
fn sole(mut instance: Arc<Instance>) -> Instance {
    loop {
        match Arc::try_unwrap(instance) {
            Ok(instance) => return instance,
            Err(shared) => instance = shared,
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// The socket that `resource` listens on: one of `spare` if it is there already, or else a new one.
pub(super) fn socket_for(
    resource: &Resource,
    spare: &Spare,
) -> Result<Option<Arc<Socket>>, Problem> {
    let Some(keys) = resource.socket().filter(|keys| keys.role == Role::Server) else {
        return Ok(None);
    };
    let access = keys.access()?;
    let socket = match spare.get(&Identity::of(keys.path)).filter(|socket| socket.is_at(keys.path))
    {
        Some(socket) => socket.set_access(access).map(|()| socket.clone()),
        None => Socket::bind(keys.path, access).map(Arc::new),
    };
    socket.map(Some).map_err(|problem| problem.under("socket"))
}
