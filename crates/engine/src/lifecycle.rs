//! Starting, updating and stopping resources. The caller holds their locks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::headroom::check_headroom;
use crate::topology::host::Identity;
use crate::topology::settings::Cpus;
use crate::topology::{Id, Problem, Problems, Resource, Topology, Users};
use crate::workers::{Next, Steps};
use crate::{Context, Engine, Instance, Instances, Role, Running, Socket, StartOptions};

/// More threads and descriptors than the start of one resource usually takes.
const START_THREADS: usize = 24;
const START_FDS: usize = 32;

/// Sockets that still listen although their devices are leaving.
pub type KeptSockets = BTreeMap<Identity, Arc<Socket>>;

/// [`Running::stop`], [`Running::shut_down`] or [`Running::undo`].
pub type Ending<T = ()> = fn(Box<dyn Running>) -> Result<T, Problem>;

pub(crate) type Started = Result<Arc<Instance>, Problem>;

/// All that it takes to start one resource, on any thread.
pub(crate) struct Start {
    pub(crate) id: Id,
    /// The resource and all under it, as they are to be.
    pub(crate) stack: Topology,
    /// Bases that have just started, and take the place of those in the inventory.
    pub(crate) fresh: Instances,
    pub(crate) options: StartOptions,
    pub(crate) socket: Option<Arc<Socket>>,
}

impl Engine {
    /// The context of `resource`, as it and its bases run now.
    pub fn context<'a>(&'a self, id: &'a Id, resource: &Resource) -> Context<'a> {
        let ids = resource.bases().iter().map(|used| &used.base).chain([id]);
        let instances = ids.filter_map(|id| Some((id.clone(), self.instance(id)?))).collect();
        Context {
            id,
            cores: &self.cores,
            state_dir: self.state().path(),
            pins: &self.pins,
            engine: self,
            options: StartOptions::default(),
            stack: Topology::default(),
            instances,
            socket: None,
            handover: None,
        }
    }

    /// Starts a resource, and does not add it to the inventory.
    pub(crate) fn start(&self, start: Start) -> Started {
        let Start { id, stack, mut fresh, options, socket } = start;
        let resource = stack.find(&id)?.clone();
        let bases = resource.bases();
        let handover = self.inventory().handovers.remove(&id);
        let mut cx = Context { options, socket, handover, stack, ..self.context(&id, &resource) };
        cx.instances.remove(&id);
        cx.instances.append(&mut fresh);
        cx.check_bases(bases)?;
        let mut storage = bases.iter().map(|used| &used.base).chain([&id]);
        storage.try_for_each(|id| self.check_released(id))?;
        // The preflight's remedies speak of keys, and a back end's own do not. What has its
        // predecessor's state needs none of the files that a preflight looks for.
        let checked = match cx.handover.as_ref().is_none_or(|handover| handover.is_empty()) {
            true => resource.preflight(&cx.preflight(bases)).map(drop),
            false => Ok(()),
        };
        let running = checked.and_then(|()| resource.start(&cx));
        let claimed = resource.claim().map(|claim| Identity::of(claim.path));
        self.inventory().claims.extend(claimed.clone().map(|claimed| (id.clone(), claimed)));
        let running = running?;
        place(&resource, &*running);
        let file = claimed.filter(|_| resource.socket().is_none());
        Ok(Arc::new(Instance { running, socket: cx.socket, file }))
    }

    /// Starts a declared resource with no request, so that no file is created.
    pub(crate) fn start_again(
        &self,
        id: &Id,
        (topology, users): (&Topology, &Users),
        kept: &KeptSockets,
    ) -> Started {
        let resource = topology.find(id)?;
        self.context(id, resource).check_bases(resource.bases())?;
        let is_retry = self.inventory().failures.contains_key(id);
        let options = StartOptions { is_retry, ..StartOptions::to_restart(topology, users, id) };
        let (id, stack, fresh) = (id.clone(), topology.stack(id), Instances::new());
        let started = socket_for(resource, kept)
            .and_then(|socket| self.start(Start { id, stack, fresh, options, socket }));
        // A lack of threads or descriptors shows in many errors, so it is looked for directly.
        started.map_err(|problem| {
            let may_pass = problem.may_pass || check_headroom(START_THREADS, START_FDS).is_err();
            Problem { may_pass, ..problem }
        })
    }

    /// Adds a resource to the inventory, or marks it as failed. Returns whether it is worth a retry.
    pub(crate) fn record_start(&self, id: &Id, started: Started) -> bool {
        let mut inventory = self.inventory();
        match started {
            Ok(instance) => {
                inventory.running.insert(id.clone(), instance);
                inventory.failures.remove(id);
                false
            }
            Err(Problem { message, may_pass, .. }) => {
                if inventory.failures.get(id) != Some(&message) {
                    tracing::error!("{id} has failed: {message}");
                }
                inventory.failures.insert(id.clone(), message);
                may_pass
            }
        }
    }

    /// Starts, side by side, whichever of `ids` are declared and not running, and returns those
    /// that now run. One that cannot is marked as failed. No file is created.
    pub fn restart(&self, ids: &BTreeSet<Id>, kept: &KeptSockets) -> Vec<Id> {
        let (declared, users) = self.graph();
        let absent = ids.iter().filter(|id| !self.is_running(id)).cloned().collect();
        let part = declared.topology.part(&absent);
        let order: Vec<_> = part.bottom_up().into_iter().map(|(id, _)| id).collect();
        if order.is_empty() {
            return Vec::new();
        }
        let shared = Arc::new((users, declared, kept.clone()));
        let mut steps = Steps::new(&self.workers, order.len(), bases_first(&order, &part));
        while let Some(next) = steps.next() {
            match next {
                Next::Ready(step) => {
                    let (engine, shared, id) = (self.share(), shared.clone(), order[step].clone());
                    steps.run(step, move || {
                        let (users, declared, kept) = &*shared;
                        engine.start_again(&id, (&declared.topology, users), kept)
                    });
                }
                Next::Done(step, started) => {
                    let may_pass = self.record_start(order[step], started);
                    self.supervisor.set_retry(order[step], may_pass);
                }
            }
        }
        self.pins.save_or_warn();
        order.into_iter().filter(|id| self.is_running(id)).cloned().collect()
    }

    /// Calls `change`, such as `update` or `grow`, on those of `ids` that run, from the bottom up.
    pub(crate) fn adjust(
        &self,
        topology: &Topology,
        ids: &BTreeSet<Id>,
        change: fn(&Resource, &Context) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let part = topology.part(&topology.with_bases(ids));
        let mut chosen = part.bottom_up().into_iter().filter(|(id, _)| ids.contains(id));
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
    pub fn take<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> Instances {
        let mut inventory = self.inventory();
        ids.into_iter().filter_map(|id| inventory.running.remove_entry(id)).collect()
    }

    /// Ends resources of `topology` side by side, each after its users. So one that is stuck on its
    /// storage keeps no other's data from being flushed.
    pub fn end(&self, instances: Instances, topology: &Topology, how: Ending) -> Problems {
        self.end_each(instances, topology, how).1
    }

    /// Ends resources as [`Self::end`] does, and also returns what `how` gave for each.
    pub(crate) fn end_each<T: Send + 'static>(
        &self,
        mut instances: Instances,
        topology: &Topology,
        how: Ending<T>,
    ) -> (BTreeMap<Id, T>, Problems) {
        let ids = topology.with_bases(&instances.keys().cloned().collect());
        let order: Vec<_> = ids.iter().collect();
        let users_first =
            bases_first(&order, topology).into_iter().map(|(base, user)| (user, base));
        let mut steps = Steps::new(&self.workers, order.len(), users_first);
        let (mut results, mut problems) = (BTreeMap::new(), BTreeMap::new());
        while let Some(next) = steps.next() {
            if let Next::Done(step, _) = next {
                self.inventory().stopping.remove(order[step]);
            }
            match next {
                Next::Ready(step) => match instances.remove(order[step]) {
                    Some(instance) => {
                        self.inventory().stopping.insert(order[step].clone());
                        steps.run(step, move || end_one(instance, how));
                    }
                    None => steps.skip(step),
                },
                Next::Done(step, Ok(result)) => _ = results.insert(order[step].clone(), result),
                Next::Done(step, Err(problem)) => _ = problems.insert(order[step], problem),
            }
        }
        (results, problems.into_iter().rev().map(|(id, problem)| problem.of(id)).collect())
    }
}

/// The pairs of positions in `ids` of which the second stands on the first.
pub(crate) fn bases_first(ids: &[&Id], topology: &Topology) -> Vec<(usize, usize)> {
    let positions: HashMap<_, _> = ids.iter().copied().zip(0..).collect();
    let mut pairs = Vec::new();
    for (user, id) in ids.iter().enumerate() {
        let bases = topology.resources.get(id).map_or(&[][..], Resource::bases);
        pairs.extend(bases.iter().filter_map(|used| Some((*positions.get(&used.base)?, user))));
    }
    pairs
}

fn place(resource: &Resource, running: &dyn Running) {
    running.set_cpus(&resource.cores().map(Cpus::list).unwrap_or_default());
}

/// Waits for any report that is still looking at `instance`, and ends it.
pub(crate) fn end_one<T>(mut instance: Arc<Instance>, how: Ending<T>) -> Result<T, Problem> {
    loop {
        match Arc::try_unwrap(instance) {
            Ok(Instance { running, socket: _kept_until_it_has_stopped, .. }) => {
                return how(running);
            }
            Err(shared) => instance = shared,
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// The socket that `resource` listens on: one of `kept` if it is there already, or else a new one.
pub(crate) fn socket_for(
    resource: &Resource,
    kept: &KeptSockets,
) -> Result<Option<Arc<Socket>>, Problem> {
    let Some(keys) = resource.socket().filter(|keys| keys.role == Role::Server) else {
        return Ok(None);
    };
    let access = keys.access()?;
    let socket = match kept.get(&Identity::of(keys.path)).filter(|socket| socket.is_at(keys.path)) {
        Some(socket) => socket.set_access(access).map(|()| socket.clone()),
        None => Socket::bind(keys.path, access).map(Arc::new),
    };
    socket.map(Some).map_err(|problem| problem.under("socket"))
}
