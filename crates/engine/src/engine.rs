//! What is declared, and what runs.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use control_api::Outcome;
use parking_lot::{Mutex, MutexGuard};
use queue_runtime::Cores;

use crate::detached::DetachedStops;
use crate::jobs::Jobs;
use crate::locks::{Locks, Phase};
use crate::startup::Startup;
use crate::state::SavedTopology;
use crate::supervisor::Supervisor;
use crate::topology::host::Identity;
use crate::topology::settings::Settings;
use crate::topology::{Id, Problem, Problems, Topology, Users};
use crate::workers::Workers;
use crate::{
    ChangeError, ChangeOptions, HandoverState, Instance, Pins, Probe, Registry, Request, Running,
    Session, StateDir, check_cores, cores,
};

/// How long [`Engine::open`] waits for a start that makes no progress.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a stop waits for changes and starts, before it stops all that they do not use.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Running resources, by id.
pub type Instances = BTreeMap<Id, Arc<Instance>>;

/// What the engine has been told to serve.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declared {
    /// All of it.
    pub topology: Topology,
    /// The resources of the demo, which are not saved and give way to a user's.
    pub demo: BTreeSet<Id>,
}

impl Declared {
    /// The part that outlives the process.
    pub fn saved(&self) -> Topology {
        self.topology.filtered(|id| !self.demo.contains(id))
    }
}

/// `status` reads this, so its lock is never held while something is opened, drained or closed.
#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) declared: Arc<Declared>,
    /// The index of `declared`.
    pub(crate) users: Arc<Users>,
    pub(crate) running: Instances,
    /// The resources whose stops have begun and not ended.
    pub(crate) stopping: BTreeSet<Id>,
    /// Why a declared resource is not running.
    pub(crate) failures: BTreeMap<Id, String>,
    /// What each resource's path led to at its last start. Looking again could hang.
    pub(crate) claims: HashMap<Id, Identity>,
    /// Why the cores in use are not those declared.
    pub(crate) cores_failure: Option<String>,
    /// For resources that ran in the last daemon, and have yet to start here.
    pub(crate) handovers: BTreeMap<Id, HandoverState>,
}

impl Inventory {
    pub(crate) fn is_running(&self, id: &Id) -> bool {
        self.running.contains_key(id)
    }
}

/// Runs the resources of one state directory. Any number of threads may use it at once.
pub struct Engine {
    /// The polling cores.
    pub cores: Cores,
    /// The long work on the resources.
    pub jobs: Jobs,
    /// The identity that each resource's storage had when it last ran.
    pub pins: Pins,
    pub(crate) saved: SavedTopology,
    pub(crate) locks: Locks,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) startup: Startup,
    pub(crate) detached: DetachedStops,
    pub(crate) workers: Workers,
    inventory: Mutex<Inventory>,
    probe: Probe,
    registry: Registry,
    shared: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    this: Weak<Self>,
    /// Last, so that its lock outlasts all else.
    state: StateDir,
}

impl Engine {
    /// Locks the state directory, which is created if need be, and starts what was saved there.
    /// A resource that fails or hangs does not fail this: see [`Self::status`].
    pub fn open(state_dir: &Path, registry: Registry) -> Result<Arc<Self>, Problem> {
        let state = StateDir::lock(state_dir).map_err(Problem::from_error)?;
        let topology = state.load(&registry).map_err(Problem::from_error)?.unwrap_or_default();
        let engine = Self::new(state, Declared { topology, ..Declared::default() }, registry)?;
        engine.restore_all();
        engine.wait_for_starts(OPEN_TIMEOUT);
        Ok(engine)
    }

    /// Starts the cores, and none of what is `declared` until [`Self::restore_all`].
    pub fn new(
        state: StateDir,
        declared: Declared,
        registry: Registry,
    ) -> Result<Arc<Self>, Problem> {
        let pins = Pins::load(state.path()).map_err(Problem::from_error)?;
        let settings = &declared.topology.settings;
        let cores = cores::start(settings)?;
        let cores_failure = check_cores(settings).err().map(|problem| problem.message);
        if let Some(failure) = &cores_failure {
            tracing::error!("not all of the saved cores are in use: {failure}");
        }
        let users = Arc::new(Users::index(&declared.topology));
        let inventory = Inventory {
            declared: Arc::new(declared),
            users,
            cores_failure,
            ..Inventory::default()
        };
        let workers = Workers::default();
        let engine = Arc::new_cyclic(|this| Self {
            cores,
            jobs: Jobs::new(registry.jobs.clone(), state.path()),
            pins,
            saved: SavedTopology::new(state.path()),
            locks: Locks::default(),
            supervisor: Arc::default(),
            startup: Startup::default(),
            detached: DetachedStops::default(),
            probe: Probe::new(workers.clone()),
            workers,
            inventory: Mutex::new(inventory),
            registry,
            shared: Mutex::default(),
            this: this.clone(),
            state,
        });
        Supervisor::spawn(&engine)?;
        Ok(engine)
    }

    /// Adds `topology` to what is declared, entirely or not at all, and saves the result.
    pub fn apply(&self, topology: Topology) -> Result<Outcome, ChangeError> {
        self.change(Request::Apply { topology, prune: false }, ChangeOptions::default())
    }

    /// Makes one change in a [`Session`] of its own.
    pub fn change(&self, request: Request, options: ChangeOptions) -> Result<Outcome, ChangeError> {
        self.session().change(request, options)
    }

    /// Begins an operation of several steps.
    pub fn session(&self) -> Session {
        Session::new(self.share())
    }

    /// Stops everything, and refuses changes from now on. Fails if a flush did.
    ///
    /// A start that hangs has nothing to flush, and is not waited for.
    pub fn stop(&self) -> Result<(), Problems> {
        // An upgrade that is under way decides who has the resources.
        if self.locks.begin_stop() == Phase::HandedOver {
            return Ok(());
        }
        self.jobs.close();
        let stop_all_but = |busy: BTreeSet<Id>| {
            let declared = self.declared();
            let topology = &declared.topology;
            let in_use = topology.with_bases(&busy);
            let free = topology.resources.keys().filter(|id| !in_use.contains(id));
            self.end(self.take(free), topology, Running::shut_down)
        };
        let mut problems = stop_all_but(self.locks.wait_until_idle(STOP_GRACE));
        self.locks.wait_for_changes(|id| self.is_running(id));
        problems.extend(stop_all_but(self.locks.abandon_starts()));
        self.detached.finish();
        self.note_orderly_stop();
        problems.or(())
    }

    /// Refuses changes from now on, and stops nothing, since another process has all that ran here.
    pub fn mark_handed_over(&self) {
        self.jobs.close();
        self.locks.mark_handed_over();
    }

    /// Fails once the engine is stopping or has handed over.
    pub fn ensure_active(&self) -> Result<(), Problem> {
        self.locks.table().ensure_active()
    }

    /// What is declared at this moment. This copies nothing.
    pub fn declared(&self) -> Arc<Declared> {
        self.inventory().declared.clone()
    }

    /// Whether `id` is declared at this moment.
    pub fn is_declared(&self, id: &Id) -> bool {
        self.inventory().declared.topology.resources.contains_key(id)
    }

    /// Whether every declared resource runs.
    pub fn is_all_running(&self) -> bool {
        let inventory = self.inventory();
        inventory.running.len() == inventory.declared.topology.resources.len()
    }

    /// A running resource. It cannot stop until this is dropped, so drop it soon.
    pub fn instance(&self, id: &Id) -> Option<Arc<Instance>> {
        self.inventory().running.get(id).cloned()
    }

    /// All running resources. None can stop until they are dropped.
    pub fn instances(&self) -> Instances {
        self.inventory().running.clone()
    }

    /// The resources that are being started, changed or stopped at this moment.
    pub fn busy(&self) -> BTreeSet<Id> {
        let locked = self.locks.table().busy(0);
        &locked | &self.inventory().stopping
    }

    /// Why each failed resource is not running.
    pub fn failures(&self) -> BTreeMap<Id, String> {
        self.inventory().failures.clone()
    }

    /// Explains why a declared resource has no instance.
    pub fn why_not_running(&self, id: &Id) -> Problem {
        let failure = self.inventory().failures.get(id).cloned();
        match failure {
            Some(reason) => Problem::from_error(reason),
            None if self.supervisor.is_starting(id) => {
                Problem::new("it is still starting", "see `status`")
            }
            None => Problem::being_changed(),
        }
    }

    /// The kinds that this engine knows.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The state directory.
    pub fn state(&self) -> &StateDir {
        &self.state
    }

    /// The way to ask about a filesystem that may hang.
    pub fn probe(&self) -> &Probe {
        &self.probe
    }

    /// This engine's one value of type `T`, for what several resources of a kind share.
    pub fn shared<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut all = self.shared.lock();
        let value = all.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        value.clone().downcast().expect("each value is stored under its own type")
    }

    /// A handle that a resource may keep, since it does not keep the engine alive.
    pub fn downgrade(&self) -> Weak<Self> {
        self.this.clone()
    }

    /// Another handle on this engine.
    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("an engine exists only inside an Arc")
    }

    pub(crate) fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }

    /// What is declared at this moment, with its index.
    pub(crate) fn graph(&self) -> (Arc<Declared>, Arc<Users>) {
        let inventory = self.inventory();
        (inventory.declared.clone(), inventory.users.clone())
    }

    /// `ids` and all that is declared above them. This does not look at the other resources.
    pub fn with_users(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.graph().1.above(ids)
    }

    pub(crate) fn is_running(&self, id: &Id) -> bool {
        self.inventory().is_running(id)
    }

    /// Whether `id` is a device with a VM attached.
    pub(crate) fn is_connected(&self, id: &Id) -> bool {
        self.instance(id).is_some_and(|instance| instance.running.is_connected())
    }

    pub(crate) fn tune(&self, settings: &Settings) -> Result<(), Problem> {
        cores::tune(&self.cores, settings)?;
        let failure = check_cores(settings).err().map(|problem| problem.message);
        self.inventory().cores_failure = failure;
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.supervisor.close();
    }
}
