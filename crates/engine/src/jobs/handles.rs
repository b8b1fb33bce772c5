//! The handles with which a resource, a client and an upgrade each take part in jobs.

use std::sync::{Arc, Weak};
use std::time::Instant;

use control_api::job::JobId;

use super::file::Outcome;
use super::table::Phase;
use super::{Progress, Shared};
use crate::topology::{Id, Problem};

/// Lets a resource say that it has begun work by itself. [`Jobs::watch`](super::Jobs::watch) makes
/// one.
pub struct Watch {
    pub(super) shared: Weak<Shared>,
    pub(super) resource: Id,
    pub(super) token: Arc<()>,
}

impl Watch {
    /// Has each kind of job [discover](super::Job::discover) the resource's work, once the resource
    /// runs and unless this is dropped before. It does not block.
    pub fn notify(&self) {
        if let Some(shared) = self.shared.upgrade() {
            let mut table = shared.table.lock();
            let worker = table.workers.entry(self.resource.clone()).or_default();
            worker.discovery = Some(Arc::downgrade(&self.token));
            shared.start_missing_workers(&mut table);
            shared.changed.notify_all();
        }
    }
}

/// One call's share in a job that a client drives, such as one write of an import. While a driver
/// exists, the job neither cleans up nor ends by itself.
pub struct Driver<'a> {
    pub(super) shared: &'a Shared,
    pub(super) id: JobId,
}

impl Driver<'_> {
    /// Reports how far the client is.
    pub fn set_progress(&self, progress: impl FnOnce(Progress) -> Progress) {
        if let Some(entry) = self.shared.table.lock().entries.get_mut(&self.id) {
            entry.set_progress(progress(entry.record.progress), Instant::now());
        }
    }

    /// Ends the job as done, also if it was cancelled since this driver was made.
    pub fn finish(self) -> Result<(), Problem> {
        self.shared.end(self.id, Outcome::Done, None, Instant::now())
    }

    /// Has the job clean up and end: as failed if there is an `error`, and otherwise as cancelled.
    pub fn abort(&self, error: Option<String>) -> Result<(), Problem> {
        let outcome = error.map_or(Outcome::Cancelled(None), Outcome::Failed);
        self.shared.stop(self.id, outcome, Instant::now())
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if let Some(active) = self.shared.table.lock().active(self.id) {
            (active.drivers, active.driven_at) = (active.drivers - 1, Instant::now());
            active.requests += 1;
        }
    }
}

/// Keeps all jobs from going on until it is dropped. [`Jobs::pause`](super::Jobs::pause) makes one.
#[must_use]
pub struct Paused(pub(super) Arc<Shared>);

impl Drop for Paused {
    fn drop(&mut self) {
        let mut table = self.0.table.lock();
        if table.phase == Phase::Paused {
            table.phase = Phase::Active;
            self.0.start_missing_workers(&mut table);
            self.0.changed.notify_all();
        }
    }
}
