//! The changes of jobs that are stored: each is in the file before anyone sees it.
//!
//! The table's lock is never held while the file is written, so listing jobs waits for no storage.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use control_api::job::JobId;
use parking_lot::MutexGuard;
use serde_json::Value as Json;

use super::file::{Outcome, Record, Saved, seconds_since_1970};
use super::kind::AnyJob;
use super::table::{Active, Entry, Phase};
use super::{Progress, Shared};
use crate::resource::Registry;
use crate::topology::{Id, Name, Problem};

/// Who began the work of a new job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// A request, which is refused if the job cannot be stored or has no thread.
    Request,
    /// The resource, which does the work in any case.
    Resource,
}

pub(super) struct NewJob<'a> {
    pub(super) kind: &'static str,
    pub(super) resource: &'a Id,
    pub(super) subject: Option<String>,
    pub(super) rate_limit: Option<u64>,
    pub(super) origin: Origin,
    pub(super) job: Box<dyn AnyJob>,
}

impl Shared {
    /// Reads the saved jobs into the table.
    pub(super) fn load(&self, registry: &Registry, now: Instant) {
        let Saved { next_id, jobs, .. } = Saved::load(&self.path);
        let mut table = self.table.lock();
        (table.next_id, table.saved_at) = (next_id, Some(now));
        for mut record in jobs {
            let resumed = record.ended.is_none().then(|| self.resume(&record, registry, now));
            let active = resumed.transpose().unwrap_or_else(|problem| {
                record.outcome = Some(Outcome::Failed(format!("it cannot go on: {problem}")));
                record.ended = Some(seconds_since_1970());
                None
            });
            if let Some(active) = &active {
                table.workers.entry(active.resource.clone()).or_default();
            }
            table.entries.insert(record.id, Entry { record, active });
        }
    }

    fn resume(
        &self,
        record: &Record,
        registry: &Registry,
        now: Instant,
    ) -> Result<Active, Problem> {
        let resource = registry.section(&record.section)?.id(&Name::new(&record.name)?);
        let kind = self.kinds.iter().find(|kind| kind.name == record.kind);
        let kind =
            kind.ok_or_else(|| Problem::from_error("this version has no such kind of job"))?;
        let job = (kind.load)(&record.data).map_err(Problem::from_error)?;
        let mut active = Active::new(resource, job, now);
        active.saved_progress = record.progress;
        Ok(active)
    }

    /// Takes the right to write the file, which only a daemon whose jobs are active has.
    fn lock_file(&self) -> Result<MutexGuard<'_, ()>, Problem> {
        let file = self.file.lock();
        match self.table.lock().phase {
            Phase::Active => Ok(file),
            _ => {
                Err(Problem::new("the daemon is starting, stopping or being upgraded", "try again"))
            }
        }
    }

    fn write(&self, changed: Option<&Record>, now: Instant) -> Result<(), Problem> {
        let mut table = self.table.lock();
        let saved = table.to_save(changed);
        table.saved_at = Some(now);
        for Entry { record, active } in table.entries.values_mut() {
            active.iter_mut().for_each(|active| active.saved_progress = record.progress);
        }
        drop(table);
        saved.write(&self.path)
    }

    /// Writes a change that takes effect even if it cannot be stored. The next write includes it.
    fn write_or_warn(&self, changed: &Record, now: Instant) {
        if let Err(problem) = self.write(Some(changed), now) {
            tracing::warn!("job {} is not saved: {problem}", changed.id);
        }
    }

    pub(super) fn save_progress(&self, now: Instant) -> Result<(), Problem> {
        self.lock_file().and_then(|_file| self.write(None, now))
    }

    /// Adds a job, or returns the one that is doing the same work already.
    pub(super) fn add(self: &Arc<Self>, new: NewJob, now: Instant) -> Result<JobId, Problem> {
        let NewJob { kind, resource, subject, rate_limit, origin, job } = new;
        let (_file, mut table) = (self.lock_file()?, self.table.lock());
        if let Some(Entry { record, active: Some(active) }) = table.same_work(kind, resource, &*job)
        {
            if record.outcome.is_none() {
                active.requests += 1;
                if origin == Origin::Request {
                    record.rate_limit = rate_limit;
                    active.lift_pause(now);
                }
                return Ok(record.id);
            } else if origin == Origin::Resource {
                // The resource is asked again once this job has ended.
                return Ok(record.id);
            }
        }
        let record = Record {
            id: table.next_id,
            kind: kind.to_owned(),
            section: resource.section.key().to_owned(),
            name: resource.name.as_str().to_owned(),
            subject,
            rate_limit,
            progress: job.progress(),
            started: seconds_since_1970(),
            ended: None,
            outcome: None,
            data: job.save(),
        };
        let worker = self.start_worker(&mut table, resource);
        table.next_id += 1;
        table.workers.entry(resource.clone()).or_default().is_job_coming = true;
        drop(table);
        let stored = match origin {
            Origin::Request => worker.and_then(|()| self.write(Some(&record), now)),
            Origin::Resource => {
                self.write_or_warn(&record, now);
                Ok(())
            }
        };
        let (id, mut table) = (record.id, self.table.lock());
        table.workers.entry(resource.clone()).or_default().is_job_coming = false;
        self.changed.notify_all();
        stored?;
        let entry = Entry { record, active: Some(Active::new(resource.clone(), job, now)) };
        let info = table.entries.entry(id).or_insert(entry).info(now);
        drop(table);
        tracing::info!("{info} has started");
        Ok(id)
    }

    /// Has a job clean up, and then end with `outcome`, unless it has an outcome already.
    pub(super) fn stop(&self, id: JobId, outcome: Outcome, now: Instant) -> Result<(), Problem> {
        let _file = self.lock_file()?;
        let record = self.table.lock().entries.get(&id).map(|entry| entry.record.clone());
        let Some(record) = record.filter(|record| record.outcome.is_none()) else { return Ok(()) };
        let outcome = Some(outcome);
        self.write_or_warn(&Record { outcome: outcome.clone(), ..record }, now);
        if let Some(Entry { record, active: Some(active) }) = self.table.lock().entries.get_mut(&id)
        {
            (record.outcome, active.due, active.waits_for) = (outcome, now, None);
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Ends a job, and wakes those who wait for it. Given the job's count of `requests`, this does
    /// nothing if that has risen since.
    pub(super) fn end(
        &self,
        id: JobId,
        outcome: Outcome,
        requests: Option<u64>,
        now: Instant,
    ) -> Result<(), Problem> {
        let _file = self.lock_file()?;
        let is_current = |it: &Active| requests.is_none_or(|requests| requests == it.requests);
        let table = self.table.lock();
        let entry = table.entries.get(&id).filter(|it| it.active.as_ref().is_some_and(is_current));
        let record = entry.map(|entry| entry.record.clone());
        drop(table);
        let Some(mut record) = record else { return Ok(()) };
        if outcome == Outcome::Done {
            record.progress = Progress { done: record.progress.total, ..record.progress };
        }
        (record.outcome, record.data) = (Some(outcome), Json::Null);
        record.ended = Some(seconds_since_1970());
        self.write_or_warn(&record, now);

        let (entry, mut table) = (Entry { record, active: None }, self.table.lock());
        let info = entry.info(now);
        let former = table.entries.insert(id, entry).and_then(|entry| entry.active);
        if let Some(worker) = former.and_then(|active| table.workers.get_mut(&active.resource)) {
            worker.discovery.get_or_insert_with(Weak::new);
        }
        table.trim();
        let waiters = std::mem::take(&mut table.waiters);
        drop(table);
        match info.failure() {
            Some(failure) => tracing::warn!("{failure}"),
            None => tracing::info!("{info} is done"),
        }
        waiters.into_iter().for_each(Waker::wake);
        Ok(())
    }
}
