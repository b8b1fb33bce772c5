//! Locks on resources, which let independent changes run side by side.
//!
//! | Lock | Taken by | Excludes |
//! |---|---|---|
//! | Exclusive | A session, on what it may start, stop or update | All others |
//! | Shared | A session, on all that is under those | Exclusive |
//! | Start | The supervisor, on what it starts or updates | Exclusive, start |
//!
//! A change locks all that it needs in one step, so two changes cannot deadlock. Whoever changes a
//! base also locks its users, which is why the supervisor needs no lock on bases.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::state::Delta;
use crate::topology::{Id, Problem};

/// How long a session waits for a lock before it is refused.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// A session's number.
pub(crate) type Owner = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Phase {
    #[default]
    Active,
    Stopping,
    HandedOver,
}

/// The locks that a session wants or has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scope {
    pub(crate) exclusive: BTreeSet<Id>,
    pub(crate) shared: BTreeSet<Id>,
    /// Whether it has the top-level keys to itself.
    pub(crate) settings: bool,
}

/// What keeps a session waiting.
#[derive(Debug)]
pub(crate) enum Conflict {
    /// Another session has this resource.
    Changing(Id),
    /// The supervisor is starting this resource.
    Starting(Id),
    /// Another session has the top-level keys or the whole engine.
    Engine,
}

impl Conflict {
    pub(crate) fn refusal(&self) -> Problem {
        let remedy = "check the storage under it, and try again";
        match self {
            Self::Changing(id) => Problem::new("an earlier change still uses it", remedy).of(id),
            Self::Starting(id) => Problem::new("it is still starting", remedy).of(id),
            Self::Engine => Problem::new("an earlier change or upgrade has not ended", "try again"),
        }
    }
}

#[derive(Default)]
struct Holder {
    scope: Scope,
    /// What its change in progress is about to declare.
    pending: Option<Arc<Delta>>,
}

#[derive(Default)]
pub(crate) struct Table {
    phase: Phase,
    sessions: BTreeMap<Owner, Holder>,
    starts: BTreeSet<Id>,
    /// Starts whose resources are no longer wanted, with the storage that each may still write. Each
    /// is stopped if it ever ends.
    abandoned: BTreeMap<Id, BTreeSet<Id>>,
    /// The session that keeps all others, and the supervisor, from beginning anything.
    whole: Option<Owner>,
    next_owner: Owner,
}

impl Table {
    pub(crate) fn ensure_active(&self) -> Result<(), Problem> {
        match self.phase {
            Phase::Active => Ok(()),
            Phase::Stopping => Err(Problem::new("the daemon is stopping", "start it again first")),
            Phase::HandedOver => Err(Problem::just_upgraded()),
        }
    }

    fn others(&self, owner: Owner) -> impl Iterator<Item = &Holder> {
        self.sessions.iter().filter(move |(other, _)| **other != owner).map(|(_, holder)| holder)
    }

    pub(crate) fn conflict(&self, owner: Owner, wanted: &Scope) -> Option<Conflict> {
        // A session that has begun may finish, since the holder of the whole engine waits for that.
        if self.whole.is_some_and(|it| it != owner) && !self.sessions.contains_key(&owner) {
            return Some(Conflict::Engine);
        }
        for Holder { scope: held, .. } in self.others(owner) {
            let mut clashes = (wanted.exclusive.intersection(&held.exclusive))
                .chain(wanted.exclusive.intersection(&held.shared))
                .chain(wanted.shared.intersection(&held.exclusive));
            if let Some(id) = clashes.next() {
                return Some(Conflict::Changing(id.clone()));
            }
            if wanted.settings && held.settings {
                return Some(Conflict::Engine);
            }
        }
        wanted.exclusive.intersection(&self.starts).next().cloned().map(Conflict::Starting)
    }

    /// The resources that the supervisor or other sessions are starting, stopping or updating.
    pub(crate) fn busy(&self, owner: Owner) -> BTreeSet<Id> {
        let changing = self.others(owner).flat_map(|holder| &holder.scope.exclusive);
        changing.chain(&self.starts).cloned().collect()
    }

    /// The resources that other sessions have locked in any way.
    pub(crate) fn locked_by_others(&self, owner: Owner) -> BTreeSet<Id> {
        self.others(owner).flat_map(|it| &it.scope.exclusive | &it.scope.shared).collect()
    }

    /// The changes that other sessions have begun, and may yet declare.
    pub(crate) fn pending(&self, owner: Owner) -> impl Iterator<Item = &Delta> {
        self.others(owner).filter_map(|holder| holder.pending.as_deref())
    }

    /// There must be no [conflict](Self::conflict).
    pub(crate) fn grant(&mut self, owner: Owner, mut scope: Scope, pending: Option<Arc<Delta>>) {
        let holder = self.sessions.entry(owner).or_default();
        holder.scope.exclusive.append(&mut scope.exclusive);
        holder.scope.shared.append(&mut scope.shared);
        holder.scope.settings |= scope.settings;
        holder.pending = pending;
    }

    /// Takes the start lock from `id`, which is to be deleted. Returns false if there was none.
    pub(crate) fn abandon(&mut self, id: &Id, storage: BTreeSet<Id>) -> bool {
        self.starts.take(id).is_some_and(|id| self.abandoned.insert(id, storage).is_none())
    }
}

#[derive(Default)]
pub(crate) struct Locks {
    table: Mutex<Table>,
    released: Condvar,
    waiting: AtomicUsize,
}

impl Locks {
    /// Nothing may touch storage while it holds this.
    pub(crate) fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    pub(crate) fn new_owner(&self) -> Owner {
        let mut table = self.table();
        table.next_owner += 1;
        table.next_owner
    }

    /// Waits while `is_blocked`. Returns false if it still is at `deadline`.
    pub(crate) fn wait(
        &self,
        table: &mut MutexGuard<'_, Table>,
        deadline: Instant,
        mut is_blocked: impl FnMut(&Table) -> bool,
    ) -> bool {
        self.waiting.fetch_add(1, Relaxed);
        self.released.wait_while_until(table, |table| is_blocked(table), deadline);
        self.waiting.fetch_sub(1, Relaxed);
        !is_blocked(table)
    }

    /// Whether anyone is waiting for a lock, or has begun a session after one that still has locks.
    pub(crate) fn is_contended(&self) -> bool {
        let table = self.table();
        self.waiting.load(Relaxed) > 0 || table.sessions.keys().any(|&it| it < table.next_owner)
    }

    pub(crate) fn acquire(&self, owner: Owner, scope: Scope) -> Result<(), Problem> {
        let mut table = self.table();
        let is_blocked =
            |it: &Table| it.phase == Phase::Active && it.conflict(owner, &scope).is_some();
        if is_blocked(&table) {
            self.wait(&mut table, Instant::now() + LOCK_TIMEOUT, is_blocked);
        }
        table.ensure_active()?;
        table.conflict(owner, &scope).map_or(Ok(()), |conflict| Err(conflict.refusal()))?;
        table.grant(owner, scope, None);
        Ok(())
    }

    /// Keeps all others from beginning anything, and waits for those that have begun. Returns the
    /// resources that are still busy after `timeout`.
    pub(crate) fn acquire_whole(
        &self,
        owner: Owner,
        timeout: Duration,
    ) -> Result<BTreeSet<Id>, Problem> {
        let mut table = self.table();
        let is_taken = |it: &Table| it.whole.is_some_and(|other| other != owner);
        if !self.wait(&mut table, Instant::now() + LOCK_TIMEOUT, is_taken) {
            return Err(Conflict::Engine.refusal());
        }
        table.ensure_active()?;
        table.whole = Some(owner);
        table.grant(owner, Scope::default(), None);
        let is_busy = |it: &Table| it.others(owner).next().is_some() || !it.starts.is_empty();
        self.wait(&mut table, Instant::now() + timeout, is_busy);
        let used = table.others(owner).flat_map(|holder| &holder.scope.shared).cloned().collect();
        let busy = &table.busy(owner) | &used;
        match busy.is_empty() && is_busy(&table) {
            true => Err(Conflict::Engine.refusal()),
            false => Ok(busy),
        }
    }

    /// The change that `owner` had begun is declared or given up.
    pub(crate) fn clear_pending(&self, owner: Owner) {
        self.table().sessions.get_mut(&owner).map(|holder| holder.pending.take());
        self.released.notify_all();
    }

    pub(crate) fn release(&self, owner: Owner) {
        let mut table = self.table();
        table.sessions.remove(&owner);
        table.whole.take_if(|it| *it == owner);
        self.released.notify_all();
    }

    /// Takes the start lock on `id`, if that is free.
    pub(crate) fn try_start(&self, id: &Id) -> bool {
        let mut table = self.table();
        let is_free = table.phase == Phase::Active
            && table.whole.is_none()
            && !table.sessions.values().any(|holder| holder.scope.exclusive.contains(id))
            && !table.abandoned.contains_key(id);
        is_free && table.starts.insert(id.clone())
    }

    /// Gives up the start lock on `id`, once `publish` has made the outcome known. If the start was
    /// abandoned, `outcome` is given back instead, and [`Self::forget_abandoned`] must follow.
    pub(crate) fn finish_start<T>(
        &self,
        id: &Id,
        outcome: T,
        publish: impl FnOnce(T),
    ) -> Option<T> {
        let mut table = self.table();
        if !table.starts.remove(id) {
            return Some(outcome);
        }
        publish(outcome);
        self.released.notify_all();
        None
    }

    pub(crate) fn forget_abandoned(&self, id: &Id) {
        self.table().abandoned.remove(id);
    }

    /// The resources whose starts are abandoned, and the storage under them.
    pub(crate) fn abandoned(&self) -> BTreeSet<Id> {
        let table = self.table();
        table.abandoned.keys().chain(table.abandoned.values().flatten()).cloned().collect()
    }

    /// Abandons every start in progress, and returns all that are abandoned.
    pub(crate) fn abandon_starts(&self) -> BTreeSet<Id> {
        let mut table = self.table();
        let starts = std::mem::take(&mut table.starts);
        table.abandoned.extend(starts.into_iter().map(|id| (id, BTreeSet::new())));
        table.abandoned.keys().cloned().collect()
    }

    /// Refuses new locks, once no session has the whole engine. Returns the phase that it is then in.
    pub(crate) fn begin_stop(&self) -> Phase {
        let mut table = self.table();
        while !self.wait(&mut table, Instant::now() + LOCK_TIMEOUT, |it| it.whole.is_some()) {}
        if table.phase == Phase::Active {
            table.phase = Phase::Stopping;
        }
        self.released.notify_all();
        table.phase
    }

    pub(crate) fn mark_handed_over(&self) {
        self.table().phase = Phase::HandedOver;
        self.released.notify_all();
    }

    /// Waits for all locks to be given up, and returns those that are still held after `timeout`.
    pub(crate) fn wait_until_idle(&self, timeout: Duration) -> BTreeSet<Id> {
        let mut table = self.table();
        let is_busy = |it: &Table| !it.sessions.is_empty() || !it.starts.is_empty();
        self.wait(&mut table, Instant::now() + timeout, is_busy);
        let scopes = table.sessions.values().map(|holder| &holder.scope);
        let held = scopes.flat_map(|scope| scope.exclusive.iter().chain(&scope.shared));
        held.chain(&table.starts).cloned().collect()
    }

    /// Waits, however long it takes, until no session has a lock, and the supervisor has none on a
    /// resource that `is_running`.
    pub(crate) fn wait_for_changes(&self, is_running: impl Fn(&Id) -> bool) {
        let mut table = self.table();
        let is_busy = |it: &Table| !it.sessions.is_empty() || it.starts.iter().any(&is_running);
        while !self.wait(&mut table, Instant::now() + LOCK_TIMEOUT, is_busy) {}
    }
}
