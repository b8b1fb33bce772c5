//! Starts the declared resources that no request is starting, side by side.
//!
//! | A resource is | Until |
//! |---|---|
//! | Waiting | Each of its bases has started or failed. One that it can do without is given [`OPTIONAL_BASE_TIMEOUT`] |
//! | Starting | Its start returns, which may be never |
//! | Failed | A base of it starts, a request names it, or a retry is due |
//!
//! A failure that [may pass](Problem::may_pass) is retried without end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::lifecycle::{Started, end_one};
use crate::topology::{Id, Problem, Resource, Topology};
use crate::workers::{TICK, Task};
use crate::{Engine, KeptSockets, Running};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// How long a base may take to start, before what can do without it starts anyway.
const OPTIONAL_BASE_TIMEOUT: Duration = Duration::from_secs(3);

/// How often resources that wait for a slow start are looked at.
const SLOW_TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Schedule {
    /// To be started once their bases allow it.
    waiting: BTreeSet<Id>,
    /// Given to the workers, each with the time at which one took it.
    starting: BTreeMap<Id, Option<Instant>>,
    /// Failed for a cause that may pass, each with the time of its next attempt and the pause before
    /// that. An attempt in progress has no time.
    retries: BTreeMap<Id, (Option<Instant>, Duration)>,
    /// Running, and to be told that something under them has started.
    to_update: BTreeSet<Id>,
    updating: BTreeSet<Id>,
    /// Started or updated, and their users have yet to follow.
    changed: Vec<Id>,
    last_progress: Option<Instant>,
    /// Whether the supervisor will look again within a tick, woken or not.
    is_ticking: bool,
    is_woken: bool,
    is_closed: bool,
}

impl Schedule {
    fn is_pending(&self, id: &Id) -> bool {
        self.waiting.contains(id) || self.starting.contains_key(id)
    }

    fn is_settled(&self) -> bool {
        let is_updated = self.changed.is_empty() && self.to_update.is_empty();
        self.waiting.is_empty()
            && self.starting.is_empty()
            && is_updated
            && self.updating.is_empty()
    }

    /// The start that has kept `id` from running for too long, which may be its own.
    fn slow_start<'a>(&self, topology: &'a Topology, id: &'a Id) -> Option<(&'a Id, Duration)> {
        if let Some(since) = self.starting.get(id) {
            return Some((id, (*since)?.elapsed())).filter(|it| it.1 > OPTIONAL_BASE_TIMEOUT);
        }
        let bases = topology.resources.get(id).filter(|_| self.waiting.contains(id))?.bases();
        bases.iter().filter(|it| !it.optional).find_map(|it| self.slow_start(topology, &it.base))
    }

    fn can_start(&self, topology: &Topology, resource: &Resource) -> bool {
        resource.bases().iter().all(|used| {
            !self.is_pending(&used.base)
                || used.optional && self.slow_start(topology, &used.base).is_some()
        })
    }

    fn set_retry(&mut self, id: &Id, may_pass: bool) {
        let last = self.retries.remove(id);
        if may_pass {
            let pause = last.map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
            self.retries.insert(id.clone(), (Some(Instant::now() + pause), pause));
        }
    }
}

#[derive(Default)]
pub(crate) struct Supervisor {
    schedule: Mutex<Schedule>,
    woken: Condvar,
    progressed: Condvar,
}

impl Supervisor {
    pub(crate) fn spawn(engine: &Arc<Engine>) -> Result<(), Problem> {
        let (this, engine) = (engine.supervisor.clone(), Arc::downgrade(engine));
        let spawned =
            thread::Builder::new().name("supervisor".into()).spawn(move || this.run(&engine));
        spawned.map(drop).map_err(|error| {
            Problem::new(format_args!("cannot start a thread: {error}"), "raise the limit on tasks")
        })
    }

    fn edit(&self, edit: impl FnOnce(&mut Schedule)) {
        let mut schedule = self.schedule.lock();
        edit(&mut schedule);
        schedule.is_woken = true;
        self.woken.notify_one();
    }

    /// Has the supervisor look again, since a lock has been given up.
    pub(crate) fn wake(&self) {
        self.edit(|_| ());
    }

    pub(crate) fn close(&self) {
        self.edit(|schedule| schedule.is_closed = true);
    }

    pub(crate) fn will_retry(&self, id: &Id) -> bool {
        self.schedule.lock().retries.contains_key(id)
    }

    /// Takes over a resource that a session has tried to start.
    pub(crate) fn set_retry(&self, id: &Id, may_pass: bool) {
        self.edit(|schedule| {
            schedule.waiting.remove(id);
            schedule.set_retry(id, may_pass);
        });
    }

    /// Has the users of `ids` start or update, since those have started.
    pub(crate) fn tell_users(&self, ids: impl IntoIterator<Item = Id>) {
        self.edit(|schedule| schedule.changed.extend(ids));
    }

    pub(crate) fn is_starting(&self, id: &Id) -> bool {
        self.schedule.lock().is_pending(id)
    }

    /// Waits up to `timeout` for `ids` to start or fail. Returns those that have done neither.
    pub(crate) fn wait_for(&self, ids: &BTreeSet<Id>, timeout: Duration) -> BTreeSet<Id> {
        let mut schedule = self.schedule.lock();
        let is_pending = |schedule: &mut Schedule| ids.iter().any(|id| schedule.is_pending(id));
        self.progressed.wait_while_for(&mut schedule, is_pending, timeout);
        ids.iter().filter(|id| schedule.is_pending(id)).cloned().collect()
    }

    /// Says why `id` is taking long to start, if it is.
    pub(crate) fn delay(&self, topology: &Topology, id: &Id) -> Option<Problem> {
        let (slow, time) = self.schedule.lock().slow_start(topology, id)?;
        let cause = match slow == id {
            true => format!("it has been starting for {} s", time.as_secs()),
            false => format!("it waits for {slow} to start"),
        };
        Some(Problem::new(cause, format_args!("check the storage of {slow}")))
    }

    fn run(&self, engine: &Weak<Engine>) {
        let mut next_look = None;
        loop {
            let mut schedule = self.schedule.lock();
            let is_quiet = |it: &mut Schedule| !it.is_woken;
            match next_look {
                Some(time) => _ = self.woken.wait_while_until(&mut schedule, is_quiet, time),
                None => self.woken.wait_while(&mut schedule, is_quiet),
            }
            schedule.is_woken = false;
            if schedule.is_closed {
                return;
            }
            if schedule.is_settled() && schedule.retries.is_empty() {
                next_look = None;
                continue;
            }
            drop(schedule);
            let Some(engine) = engine.upgrade() else { return };
            next_look = self.dispatch(&engine);
            if !engine.workers.has_backlog() {
                engine.pins.save_or_warn();
            }
        }
    }

    /// Hands the workers all that is due. Returns when to look again, unless woken.
    fn dispatch(&self, engine: &Arc<Engine>) -> Option<Instant> {
        let (mut schedule, now) = (self.schedule.lock(), Instant::now());
        if engine.ensure_active().is_err() {
            return None;
        }
        let (declared, users) = engine.graph();
        let topology = &declared.topology;

        for base in std::mem::take(&mut schedule.changed) {
            for user in users.of(&base).iter().cloned() {
                // A user that is starting may or may not have seen the base.
                let is_starting = schedule.starting.contains_key(&user)
                    || schedule.retries.get(&user).is_some_and(|(time, _)| time.is_none());
                if is_starting || engine.is_running(&user) {
                    schedule.to_update.insert(user.clone());
                }
                schedule.waiting.insert(user);
            }
        }
        let is_absent = |id: &Id| topology.resources.contains_key(id) && !engine.is_running(id);
        schedule.waiting.retain(is_absent);
        schedule.retries.retain(|id, _| is_absent(id));

        let is_due =
            |(_, (time, _)): &(&Id, &(Option<Instant>, _))| time.is_some_and(|it| it <= now);
        let retried = schedule.retries.iter().filter(is_due).map(|(id, _)| id);
        let mut due: BTreeSet<_> = schedule.waiting.iter().chain(retried).cloned().collect();
        due.retain(|id| schedule.can_start(topology, &topology.resources[id]));
        for id in due.into_iter().filter(|id| engine.locks.try_start(id)) {
            if schedule.waiting.remove(&id) {
                schedule.starting.insert(id.clone(), None);
            }
            schedule.retries.entry(id.clone()).and_modify(|(time, _)| *time = None);
            let this = engine.clone();
            engine.workers.submit(Task::new(move || this.supervisor.start(&this, &id)));
        }
        let updated: Vec<_> =
            schedule.to_update.extract_if(.., |id| engine.locks.try_start(id)).collect();
        for id in updated {
            schedule.updating.insert(id.clone());
            let this = engine.clone();
            engine.workers.submit(Task::new(move || this.supervisor.update(&this, &id)));
        }
        self.progressed.notify_all();

        engine.workers.top_up();
        schedule.is_ticking = engine.workers.has_backlog();
        let tick = match schedule.is_ticking {
            true => Some(now + TICK),
            false => (!schedule.waiting.is_empty()).then(|| now + SLOW_TICK),
        };
        // A retry that is overdue waits for a lock or for a base.
        let retries = schedule.retries.values().filter_map(|(time, _)| *time);
        retries.map(|time| if time > now { time } else { now + SLOW_TICK }).chain(tick).min()
    }

    fn start(&self, engine: &Engine, id: &Id) {
        self.schedule.lock().starting.entry(id.clone()).and_modify(|it| *it = Some(Instant::now()));
        // A change may have ended between the look at the topology and the taking of the lock.
        let (declared, users) = engine.graph();
        let graph = (&declared.topology, &*users);
        let is_absent = declared.topology.resources.contains_key(id) && !engine.is_running(id);
        let started = is_absent.then(|| engine.start_again(id, graph, &KeptSockets::new()));

        let had_failed = engine.inventory().failures.contains_key(id);
        let (mut has_started, mut may_pass) = (matches!(started, Some(Ok(_))), false);
        let publish =
            |it: Option<Started>| may_pass = it.is_some_and(|it| engine.record_start(id, it));
        if let Some(abandoned) = engine.locks.finish_start(id, started, publish) {
            if let Some(Err(problem)) =
                abandoned.and_then(Result::ok).map(|it| end_one(it, Running::stop))
            {
                tracing::warn!("{}", problem.of(id));
            }
            if !engine.is_declared(id) {
                engine.pins.forget(id);
            }
            engine.locks.forget_abandoned(id);
            // The deletion may have been refused after all.
            (has_started, may_pass) = (false, true);
        } else if has_started && had_failed {
            tracing::info!("{id} has started");
        }
        self.finish(engine, |schedule| {
            let is_first_attempt = schedule.starting.remove(id).is_some();
            schedule.set_retry(id, may_pass);
            schedule.changed.extend(has_started.then(|| id.clone()));
            is_first_attempt
        });
    }

    fn update(&self, engine: &Engine, id: &Id) {
        let (declared, ids) = (engine.declared(), BTreeSet::from([id.clone()]));
        if let Err(problem) = engine.adjust(&declared.topology, &ids, |it, cx| it.update(cx)) {
            tracing::warn!("{problem}");
        }
        let is_running = engine.is_running(id);
        if engine.locks.finish_start(id, (), drop).is_some() {
            engine.locks.forget_abandoned(id);
        }
        self.finish(engine, |schedule| {
            schedule.changed.extend(is_running.then(|| id.clone()));
            schedule.updating.remove(id)
        });
    }

    /// Ends a task. `note` returns whether that was progress.
    fn finish(&self, engine: &Engine, note: impl FnOnce(&mut Schedule) -> bool) {
        let mut schedule = self.schedule.lock();
        if note(&mut schedule) {
            schedule.last_progress = Some(Instant::now());
        }
        self.progressed.notify_all();
        // While the workers have enough to do, the next tick is soon enough.
        if !(schedule.is_ticking && engine.workers.has_backlog()) || schedule.starting.is_empty() {
            schedule.is_woken = true;
            self.woken.notify_one();
        }
    }
}

impl Engine {
    /// Has the supervisor start all that is declared, and neither runs nor has failed. The
    /// saved jobs go on too.
    pub fn restore_all(&self) {
        crate::jobs::Jobs::resume(&self.share());
        let inventory = self.inventory();
        let declared = inventory.declared.topology.resources.keys();
        let untried: Vec<_> =
            declared.filter(|id| !inventory.failures.contains_key(id)).cloned().collect();
        drop(inventory);
        self.restore(untried);
    }

    /// Has the supervisor start those of `ids` that do not run. It does not start their bases.
    pub fn restore(&self, ids: impl IntoIterator<Item = Id>) {
        self.supervisor.edit(|schedule| {
            let ids: Vec<_> =
                ids.into_iter().filter(|id| !schedule.starting.contains_key(id)).collect();
            schedule.waiting.extend(ids);
            schedule.last_progress = Some(Instant::now());
        });
    }

    /// Waits until all that the supervisor was given has started or failed, or until nothing has for
    /// `timeout`. Returns false in the second case.
    pub fn wait_for_starts(&self, timeout: Duration) -> bool {
        let is_applied = self.wait_for_file(timeout);
        let mut schedule = self.supervisor.schedule.lock();
        while !schedule.is_settled()
            && let Some(deadline) = schedule.last_progress.map(|time| time + timeout)
            && Instant::now() < deadline
        {
            self.supervisor.progressed.wait_until(&mut schedule, deadline);
        }
        let is_settled = schedule.is_settled();
        drop(schedule);
        self.pins.save_or_warn();
        is_settled && is_applied
    }
}
