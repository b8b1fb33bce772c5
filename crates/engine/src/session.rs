//! An operation of several steps, and the locks that it holds.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use control_api::job::JobId;

use crate::Engine;
use crate::jobs::Paused;
use crate::locks::{Owner, Scope};
use crate::topology::{Id, Problem};

/// Keeps each resource that it has locked or changed from all others, until it is dropped.
///
/// Sessions that use different resources run side by side. One that has waited a minute for a lock
/// is refused.
pub struct Session {
    engine: Arc<Engine>,
    pub(crate) owner: Owner,
    paused_jobs: Option<Paused>,
    awaited_job: Option<JobId>,
}

impl Session {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { owner: engine.locks.new_owner(), engine, paused_jobs: None, awaited_job: None }
    }

    /// Another handle on the engine.
    pub fn engine(&self) -> Arc<Engine> {
        self.engine.clone()
    }

    /// Keeps others from using or changing `ids`, and from changing what is under them. What stands
    /// on them goes on serving. Lock all that the operation needs in one call, before it reads them.
    pub fn lock(&mut self, ids: impl IntoIterator<Item = Id>) -> Result<(), Problem> {
        let exclusive = ids.into_iter().collect();
        let shared = &self.declared().topology.with_bases(&exclusive) - &exclusive;
        self.locks.acquire(self.owner, Scope { exclusive, shared, settings: false })
    }

    /// Keeps others from changing `ids` and what is under them, but not from using them.
    pub fn lock_shared(&mut self, ids: impl IntoIterator<Item = Id>) -> Result<(), Problem> {
        let shared = self.declared().topology.with_bases(&ids.into_iter().collect());
        self.locks.acquire(self.owner, Scope { shared, ..Scope::default() })
    }

    /// Keeps all other sessions and the supervisor from beginning anything, and waits up to
    /// `timeout` for those that have begun. Returns the resources that they still use. Jobs are
    /// [paused](crate::jobs::Jobs::pause) until the session ends.
    pub fn lock_all(&mut self, timeout: Duration) -> Result<BTreeSet<Id>, Problem> {
        let busy = self.locks.acquire_whole(self.owner, timeout)?;
        self.paused_jobs.get_or_insert_with(|| self.engine.jobs.pause());
        Ok(busy)
    }

    /// Says that the operation is complete only once this job is done. Whoever made the session
    /// [waits](crate::jobs::Jobs::wait) for the job after dropping it, and so holds no lock meanwhile.
    pub fn complete_with(&mut self, job: JobId) {
        self.awaited_job = Some(job);
    }

    /// The job that [`Self::complete_with`] was given.
    pub fn awaited_job(&self) -> Option<JobId> {
        self.awaited_job
    }
}

impl Deref for Session {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.paused_jobs = None;
        self.locks.release(self.owner);
        self.supervisor.wake();
    }
}
