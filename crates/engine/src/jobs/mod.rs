//! Jobs: long work that has an id, progress and a time left, can be cancelled, and goes on after a
//! restart or an upgrade.
//!
//! A kind of job is a [`Job`] and one [`JobKind`] in the registry. Its work is done in one of three
//! ways:
//!
//! | The work is done by | The job's step | It starts with |
//! |---|---|---|
//! | The job | Does a little, within the rate limit: [`Step::Working`] | [`Jobs::start`] |
//! | Its resource | Looks how far that is: [`Step::Watching`] | [`Watch::notify`] or [`Jobs::follow`] |
//! | A client, through a [`Driver`] | Checks that the client is still there | [`Jobs::start`] |
//!
//! Jobs take no lock that a change needs. A job waits while its resource is not running, and is
//! cancelled when its resource is deleted.

mod file;
mod handles;
mod kind;
mod meter;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod worker;

use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use control_api::job::{JobId, JobInfo};
use parking_lot::{Condvar, Mutex};

use self::file::Outcome;
pub use self::handles::{Driver, Paused, Watch};
pub use self::kind::{CleanUp, Job, JobContext, JobKind, Progress, Step};
use self::store::{NewJob, Origin};
use self::table::{MAX_ENDED, Phase, Table};
use crate::Engine;
use crate::topology::{Id, Problem};

/// How long [`Jobs::pause`] waits for a write of the file that is under way.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// All the jobs of one engine.
pub struct Jobs(Arc<Shared>);

struct Shared {
    kinds: Vec<JobKind>,
    path: PathBuf,
    /// The engine, once jobs run on threads.
    engine: OnceLock<Weak<Engine>>,
    /// Held while the file is written, and taken before `table`.
    file: Mutex<()>,
    table: Mutex<Table>,
    /// Wakes the workers.
    changed: Condvar,
}

impl Jobs {
    pub(crate) fn new(kinds: Vec<JobKind>, state_dir: &Path) -> Self {
        let (path, (engine, file, table, changed)) =
            (state_dir.join(file::NAME), Default::default());
        Self(Arc::new(Shared { kinds, path, engine, file, table, changed }))
    }

    /// Reads the saved jobs of `engine`, and has them go on. Only the first call does anything. In
    /// an upgrade it must come after the old daemon has [paused](Self::pause) its jobs for good.
    pub fn resume(engine: &Arc<Engine>) {
        let shared = &engine.jobs.0;
        if shared.engine.set(Arc::downgrade(engine)).is_ok() {
            shared.activate(engine, Instant::now());
        }
    }

    /// Starts a job on `resource`, and returns once it is stored. If a job is doing the
    /// [same work](Job::is_same_work), that one gets the rate limit, and its id is returned.
    pub fn start<J: Job>(
        &self,
        resource: &Id,
        subject: Option<&str>,
        rate_limit: Option<u64>,
        job: J,
    ) -> Result<JobId, Problem> {
        let (subject, job) = (subject.map(str::to_owned), Box::new(job));
        let new =
            NewJob { kind: J::KIND, resource, subject, rate_limit, origin: Origin::Request, job };
        self.0.add(new, Instant::now())
    }

    /// Makes a job of work that a request has just had `resource` begin, or returns the job that is
    /// watching it. Unlike [`start`](Self::start), this succeeds if the job cannot be stored.
    pub fn follow<J: Job>(
        &self,
        resource: &Id,
        subject: Option<&str>,
        job: J,
    ) -> Result<JobId, Problem> {
        let (subject, job, origin) = (subject.map(str::to_owned), Box::new(job), Origin::Resource);
        let new = NewJob { kind: J::KIND, resource, subject, rate_limit: None, origin, job };
        self.0.add(new, Instant::now())
    }

    /// A handle for `resource` to keep while it runs, if it begins work by itself.
    pub fn watch(&self, resource: &Id) -> Watch {
        Watch { shared: Arc::downgrade(&self.0), resource: resource.clone(), token: Arc::default() }
    }

    /// The jobs that are under way and the last that have ended, in the order of their ids.
    pub fn list(&self) -> Vec<JobInfo> {
        let (mut table, now) = (self.0.table.lock(), Instant::now());
        self.0.start_missing_workers(&mut table);
        table.entries.values().map(|entry| entry.info(now)).collect()
    }

    /// One job as it is now.
    pub fn get(&self, id: JobId) -> Result<JobInfo, Problem> {
        let mut table = self.0.table.lock();
        self.0.start_missing_workers(&mut table);
        info(&table, id)
    }

    /// The latest job of kind `J` that has not ended and that `is_it` accepts.
    pub fn find<J: Job>(&self, is_it: impl Fn(&J) -> bool) -> Option<JobId> {
        let table = self.0.table.lock();
        let records = table.entries.values().rev().map(|entry| &entry.record);
        let mut active = records.filter(|record| record.kind == J::KIND && record.ended.is_none());
        active.find(|it| J::deserialize(&it.data).is_ok_and(|job| is_it(&job))).map(|it| it.id)
    }

    /// Waits until a job has ended, and holds no thread meanwhile. It fails if the daemon stops or
    /// hands over first.
    pub async fn wait(&self, id: JobId) -> Result<JobInfo, Problem> {
        poll_fn(|cx| {
            let mut table = self.0.table.lock();
            let info = info(&table, id)?;
            if info.state.has_ended() {
                return Poll::Ready(Ok(info));
            } else if table.phase == Phase::Closed {
                let cause =
                    format!("the daemon is stopping or was upgraded, and {info} is not done");
                let remedy = format!("it goes on in the next daemon, so run `job wait {id}`");
                return Poll::Ready(Err(Problem::new(cause, remedy)));
            }
            if !table.waiters.iter().any(|waker| waker.will_wake(cx.waker())) {
                table.waiters.push(cx.waker().clone());
            }
            Poll::Pending
        })
        .await
    }

    /// Has a job stop and clean up. This returns once that is stored, and before it is done.
    pub fn cancel(&self, id: JobId) -> Result<JobInfo, Problem> {
        let job = self.get(id)?;
        if job.state.has_ended() {
            return Err(Problem::new(
                format_args!("{job} has ended: {}", job.state),
                "see `job list`",
            ));
        }
        if let Some(kind) = self.0.kinds.iter().find(|kind| kind.name == job.kind) {
            (kind.check_cancel)().map_err(|problem| {
                Problem::from_error(format_args!("{job} cannot be cancelled: {problem}"))
            })?;
        }
        self.0.stop(id, Outcome::Cancelled(None), Instant::now())?;
        self.get(id)
    }

    /// Lets one call of a client work on a job, unless the job is stopping or has ended.
    pub fn drive(&self, id: JobId) -> Result<Driver<'_>, Problem> {
        let mut table = self.0.table.lock();
        let job = info(&table, id)?;
        let is_stopping = table.entries.get(&id).is_some_and(|it| it.record.outcome.is_some());
        let Some(active) = table.active(id).filter(|_| !is_stopping) else {
            let failure = job.failure().unwrap_or_else(|| format!("{job} is {}", job.state));
            return Err(Problem::from_error(failure));
        };
        active.drivers += 1;
        Ok(Driver { shared: &self.0, id })
    }

    /// Holds all jobs for an upgrade: no step begins and the file is not written, so that the next
    /// daemon can read it. A step that is under way ends by itself, or when its resource stops.
    pub fn pause(&self) -> Paused {
        let mut table = self.0.table.lock();
        if table.phase == Phase::Active {
            table.phase = Phase::Paused;
        }
        drop(table);
        drop(self.0.file.try_lock_for(WRITE_TIMEOUT));
        Paused(self.0.clone())
    }

    /// Leaves the jobs to the next daemon, and fails the calls that [wait](Self::wait) for them.
    pub fn close(&self) {
        let mut table = self.0.table.lock();
        table.phase = Phase::Closed;
        let waiters = std::mem::take(&mut table.waiters);
        drop(table);
        self.0.changed.notify_all();
        waiters.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn activate(self: &Arc<Self>, engine: &Engine, now: Instant) {
        self.load(engine.registry(), now);
        let mut table = self.table.lock();
        if table.phase == Phase::Unloaded {
            table.phase = Phase::Active;
            self.start_missing_workers(&mut table);
        }
    }
}

fn info(table: &Table, id: JobId) -> Result<JobInfo, Problem> {
    table.entries.get(&id).map(|entry| entry.info(Instant::now())).ok_or_else(|| {
        let cause = match (1..table.next_id).contains(&id) {
            true => format!("job {id} has ended, and only {MAX_ENDED} such jobs are kept"),
            false => format!("there is no job {id}"),
        };
        Problem::new(cause, "see `job list`")
    })
}
