//! The threads that step jobs: one for each resource that has any, so that storage which hangs
//! delays only its own jobs.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use control_api::job::JobId;

use super::file::Outcome;
use super::store::{NewJob, Origin};
use super::table::{MAX_POLL, Phase, Table};
use super::{CleanUp, JobContext, Shared};
use crate::Engine;
use crate::topology::{Id, Problem};

/// How often the progress of running jobs is saved.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

impl Shared {
    /// Has a thread run for `resource`, once jobs are active.
    pub(super) fn start_worker(
        self: &Arc<Self>,
        table: &mut Table,
        resource: &Id,
    ) -> Result<(), Problem> {
        let is_wanted = table.phase == Phase::Active;
        let worker = table.workers.entry(resource.clone()).or_default();
        if let Some(engine) = self.engine.get().filter(|_| is_wanted && !worker.has_thread) {
            let (shared, engine, resource) = (self.clone(), engine.clone(), resource.clone());
            let thread = thread::Builder::new().name("job".into());
            thread.spawn(move || shared.work(&engine, &resource)).map_err(|error| {
                let cause = format!("cannot start a thread for the job: {error}");
                Problem::new(cause, "raise the daemon's limit on threads")
            })?;
            worker.has_thread = true;
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Starts the threads that are wanted. One that cannot be had is tried at the next call.
    pub(super) fn start_missing_workers(self: &Arc<Self>, table: &mut Table) {
        let missing = table.workers.iter().filter(|(_, worker)| !worker.has_thread);
        for resource in Vec::from_iter(missing.map(|(resource, _)| resource.clone())) {
            if let Err(problem) = self.start_worker(table, &resource) {
                let all = table.entries.values_mut().filter_map(|entry| entry.active.as_mut());
                for active in all.filter(|active| active.resource == resource) {
                    active.waits_for = Some(problem.message.clone());
                }
            }
        }
    }

    fn work(self: &Arc<Self>, engine: &Weak<Engine>, resource: &Id) {
        while let Some(engine) = engine.upgrade() {
            self.turn(&engine, resource, &Instant::now);
            drop(engine);
            let mut table = self.table.lock();
            let worker = table.workers.get(resource);
            let stays = worker.is_some_and(|it| it.discovery.is_some() || it.is_job_coming);
            let due = table.first_due(resource).map(|(due, _)| due);
            match (table.phase, due) {
                (Phase::Paused, _) => self.changed.wait(&mut table),
                (Phase::Active, Some(due)) => _ = self.changed.wait_until(&mut table, due),
                (Phase::Active, None) if stays => {
                    self.changed.wait_for(&mut table, MAX_POLL / 10);
                }
                _ => return drop(table.workers.remove(resource)),
            }
        }
    }

    /// Looks for new jobs of `resource` if it may have any, and steps the job that is due.
    pub(super) fn turn(
        self: &Arc<Self>,
        engine: &Engine,
        resource: &Id,
        now: &dyn Fn() -> Instant,
    ) {
        let mut table = self.table.lock();
        if table.phase != Phase::Active {
            return;
        }
        let discovery = table.workers.get_mut(resource).and_then(|it| it.discovery.take());
        let due = table.first_due(resource).filter(|(due, _)| *due <= now());
        drop(table);
        if let Some(token) = discovery
            && !self.discover(engine, resource, now())
            && (token.strong_count() > 0 || self.table.lock().phase == Phase::Paused)
        {
            let mut table = self.table.lock();
            table.workers.entry(resource.clone()).or_default().discovery.get_or_insert(token);
        }
        if let Some((_, id)) = due {
            self.step(engine, id, now);
        }
    }

    /// Makes jobs of the work that `resource` has begun. Returns false if it is to be tried again.
    pub(super) fn discover(self: &Arc<Self>, engine: &Engine, resource: &Id, now: Instant) -> bool {
        if !engine.is_declared(resource) || engine.instance(resource).is_none() {
            return false;
        }
        let cx = JobContext { engine, resource, budget: 0, idle: Duration::ZERO };
        self.kinds.iter().all(|kind| {
            (kind.discover)(&cx).into_iter().all(|(subject, job)| {
                let new = NewJob {
                    kind: kind.name,
                    resource,
                    subject,
                    job,
                    rate_limit: None,
                    origin: Origin::Resource,
                };
                self.add(new, now).is_ok()
            })
        })
    }

    fn step(self: &Arc<Self>, engine: &Engine, id: JobId, now: &dyn Fn() -> Instant) -> Option<()> {
        let (mut table, start) = (self.table.lock(), now());
        let entry = table.entries.get_mut(&id)?;
        let (active, stopping) = (entry.active.as_mut()?, entry.record.outcome.clone());
        active.poll_later(start);
        if stopping.is_some() && active.drivers > 0 {
            return None;
        }
        let idle = if active.drivers > 0 { Duration::ZERO } else { start - active.driven_at };
        let (budget, requests) = (active.budget(entry.record.rate_limit, start), active.requests);
        let (mut job, resource) = (active.job.take()?, &active.resource.clone());
        drop(table);

        let cx = JobContext { engine, resource, budget, idle };
        let deleted = Outcome::Cancelled(Some(format!("{resource} was deleted")));
        let (mut result, mut ended) = (None, None);
        match stopping {
            _ if !engine.is_declared(resource) => ended = stopping.or(Some(deleted)),
            None => result = Some(job.step(&cx)),
            Some(outcome) => match job.clean_up(&cx) {
                Ok(CleanUp::WasDone) => ended = Some(Outcome::Done),
                Ok(CleanUp::Stopped) => ended = Some(outcome),
                Err(problem) if problem.may_pass => result = Some(Err(problem)),
                Err(problem) => {
                    ended = Some(Outcome::Failed(format!("it could not clean up: {problem}")));
                }
            },
        }

        let (data, mut table, end) = (job.save(), self.table.lock(), now());
        let is_save_due = table.saved_at.is_none_or(|at| end >= at + SAVE_INTERVAL);
        let entry = table.entries.get_mut(&id)?;
        let active = entry.active.as_mut()?;
        active.job = Some(job);
        let (is_outdated, is_driven) = (active.requests != requests, active.drivers > 0);
        let outcome = result.and_then(|result| entry.stepped(result, (start, end)));
        entry.record.data = data;
        let has_moved = entry.record.progress != entry.active.as_ref()?.saved_progress;
        drop(table);
        // If an upgrade keeps the outcome from being stored, the step is repeated, here or there.
        let _ = match (ended, outcome) {
            (Some(outcome), _) => self.end(id, outcome, None, end),
            (None, Some(_)) if is_outdated || is_driven => Ok(()),
            (None, Some(failed @ Outcome::Failed(_))) => self.stop(id, failed, end),
            (None, Some(outcome)) => self.end(id, outcome, Some(requests), end),
            (None, None) if is_save_due && has_moved => self.save_progress(end),
            (None, None) => Ok(()),
        };
        Some(())
    }
}
