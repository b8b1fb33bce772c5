//! All jobs in memory, and which of them is due. Nothing here does I/O or reads the clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Weak;
use std::task::Waker;
use std::time::{Duration, Instant};

use control_api::job::{JobId, JobInfo, JobState};

use super::file::{Outcome, Record, Saved};
use super::kind::AnyJob;
use super::meter::{self, Meter};
use super::{Progress, Step};
use crate::topology::{Id, Problem};

/// How many jobs that have ended are kept.
pub(super) const MAX_ENDED: usize = 100;
/// A job that is not working is looked at after a quarter of its age, within these bounds.
const MIN_POLL: Duration = Duration::from_millis(5);
pub(super) const MAX_POLL: Duration = Duration::from_millis(200);

/// Whether jobs run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    /// The saved jobs have not been read. In an upgrade, they are still the old daemon's.
    #[default]
    Unloaded,
    Active,
    /// An upgrade is under way, so no step begins and the file is left alone.
    Paused,
    /// The daemon is stopping, or has handed over.
    Closed,
}

/// What a job has besides its record, until it ends.
pub(super) struct Active {
    pub(super) resource: Id,
    /// The job, unless its worker has taken it for a step.
    pub(super) job: Option<Box<dyn AnyJob>>,
    pub(super) waits_for: Option<String>,
    /// When the next step is due, and from when on the rate limit gives a step a budget.
    pub(super) due: Instant,
    work_at: Instant,
    since: Instant,
    /// Whether the record's progress was reported in this run, and not only loaded.
    is_progress_fresh: bool,
    /// The progress that the file has.
    pub(super) saved_progress: Progress,
    meter: Meter,
    /// Rises when the same work is asked for again, which outdates a step that finds it ended.
    pub(super) requests: u64,
    /// How many drivers are working on the job, and when the last one did.
    pub(super) drivers: usize,
    pub(super) driven_at: Instant,
}

impl Active {
    pub(super) fn new(resource: Id, job: Box<dyn AnyJob>, now: Instant) -> Self {
        Self {
            resource,
            job: Some(job),
            waits_for: None,
            due: now,
            work_at: now,
            since: now,
            is_progress_fresh: false,
            saved_progress: Progress::default(),
            meter: Meter::default(),
            requests: 0,
            drivers: 0,
            driven_at: now,
        }
    }

    pub(super) fn budget(&self, rate_limit: Option<u64>, now: Instant) -> u64 {
        if now >= self.work_at { meter::budget(rate_limit) } else { 0 }
    }

    /// Ends the pause that a former rate limit has set.
    pub(super) fn lift_pause(&mut self, now: Instant) {
        (self.work_at, self.due) = (now, now);
    }

    pub(super) fn poll_later(&mut self, now: Instant) {
        self.due = now + ((now - self.since) / 4).clamp(MIN_POLL, MAX_POLL);
    }
}

pub(super) struct Entry {
    pub(super) record: Record,
    pub(super) active: Option<Active>,
}

impl Entry {
    pub(super) fn set_progress(&mut self, progress: Progress, now: Instant) {
        self.record.progress = Progress { total: progress.total.max(progress.done), ..progress };
        if let Some(active) = &mut self.active {
            active.meter.note(progress.done, now);
            active.is_progress_fresh = true;
        }
    }

    /// Takes the result of a step that ran from `start` to `now`, and returns the outcome if the
    /// job is to end.
    pub(super) fn stepped(
        &mut self,
        result: Result<Step, Problem>,
        (start, now): (Instant, Instant),
    ) -> Option<Outcome> {
        let active = self.active.as_mut()?;
        active.poll_later(now);
        let (progress, waits_for) = match result {
            Ok(Step::Working(progress)) => {
                let before = Some(self.record.progress.done).filter(|_| active.is_progress_fresh);
                let bytes = progress.done.saturating_sub(before.unwrap_or(progress.done));
                active.work_at =
                    active.work_at.max(start) + meter::time_for(bytes, self.record.rate_limit);
                active.due = active.due.min(active.work_at.max(now));
                (Some(progress), None)
            }
            Ok(Step::Watching { progress, waits_for }) => (progress, waits_for),
            Ok(Step::Done) => return Some(Outcome::Done),
            Ok(Step::Cancelled(reason)) => return Some(Outcome::Cancelled(Some(reason))),
            Err(problem) if problem.may_pass => (None, Some(problem.message)),
            Err(problem) => return Some(Outcome::Failed(problem.message)),
        };
        if waits_for.is_some() {
            active.meter = Meter::default();
        }
        active.waits_for = waits_for;
        progress.into_iter().for_each(|progress| self.set_progress(progress, now));
        None
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they saturate")]
    pub(super) fn info(&self, now: Instant) -> JobInfo {
        let Record { id, progress: Progress { done, total }, rate_limit, started, ended, .. } =
            self.record;
        let waits_for = self.active.as_ref().and_then(|active| active.waits_for.clone());
        let (state, reason) = match (&self.record.outcome, ended) {
            (Some(outcome), Some(_)) => outcome.state_and_reason(),
            (Some(outcome), None) => {
                (JobState::Stopping, waits_for.or(outcome.state_and_reason().1))
            }
            (None, _) if waits_for.is_some() => (JobState::Waiting, waits_for),
            (None, _) => (JobState::Running, None),
        };
        let running = self.active.as_ref().filter(|_| state == JobState::Running);
        let speed = running.and_then(|active| active.meter.speed(now));
        let speed = speed.map(|speed| speed.min(rate_limit.map_or(f64::MAX, |it| it as f64)));
        JobInfo {
            id,
            kind: self.record.kind.clone(),
            resource: format!("{}.{}", self.record.section, self.record.name),
            subject: self.record.subject.clone(),
            state,
            reason,
            done_bytes: done,
            total_bytes: total,
            percent: match state {
                JobState::Done => 100.0,
                _ => (1000.0 * done as f64 / total.max(1) as f64).floor() / 10.0,
            },
            bytes_per_second: speed.map(|speed| speed.round() as u64),
            seconds_left: speed
                .map(|speed| (total.saturating_sub(done) as f64 / speed).ceil() as u64),
            rate_limit,
            started,
            ended,
        }
    }
}

/// The thread that steps the jobs of one resource, or that is wanted for them.
#[derive(Default)]
pub(super) struct Worker {
    pub(super) has_thread: bool,
    /// Whether a new job is being stored, for which the thread has to stay.
    pub(super) is_job_coming: bool,
    /// Set if the resource may have begun work by itself. While the token lives, a resource that
    /// is not running yet is waited for.
    pub(super) discovery: Option<Weak<()>>,
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) phase: Phase,
    pub(super) next_id: JobId,
    pub(super) entries: BTreeMap<JobId, Entry>,
    pub(super) workers: BTreeMap<Id, Worker>,
    /// The tasks that wait for a job to end.
    pub(super) waiters: Vec<Waker>,
    /// When the file was last written.
    pub(super) saved_at: Option<Instant>,
}

impl Table {
    pub(super) fn active(&mut self, id: JobId) -> Option<&mut Active> {
        self.entries.get_mut(&id)?.active.as_mut()
    }

    /// The latest job that has not ended and is doing the same work as `job`.
    pub(super) fn same_work(
        &mut self,
        kind: &str,
        resource: &Id,
        job: &dyn AnyJob,
    ) -> Option<&mut Entry> {
        self.entries.values_mut().rev().find(|Entry { record, active }| {
            active.as_ref().is_some_and(|active| active.resource == *resource)
                && record.kind == kind
                && job.is_same_work(&record.data)
        })
    }

    /// The job of `resource` that is due first, and when.
    pub(super) fn first_due(&self, resource: &Id) -> Option<(Instant, JobId)> {
        let active = self.entries.iter().filter_map(|(id, it)| Some((it.active.as_ref()?, *id)));
        active.filter(|(it, _)| it.resource == *resource).map(|(it, id)| (it.due, id)).min()
    }

    /// What the file is to hold, with `changed` in place of the record of its id.
    pub(super) fn to_save(&self, changed: Option<&Record>) -> Saved {
        let records = self.entries.values().map(|entry| &entry.record).chain(changed);
        let records = BTreeMap::from_iter(records.map(|record| (record.id, record.clone())));
        Saved::new(self.next_id, records.into_values().collect())
    }

    /// Forgets jobs that have ended, beyond [`MAX_ENDED`]. The first to go is the one that ended
    /// first of the most common kind, so that frequent jobs do not crowd out the others.
    pub(super) fn trim(&mut self) {
        let ended = self.entries.values().map(|it| &it.record).filter(|it| it.ended.is_some());
        let mut counts = HashMap::new();
        ended.clone().for_each(|record| *counts.entry(&record.kind).or_insert(0_usize) += 1);
        let rank = |it: &&Record| (std::cmp::Reverse(counts[&it.kind]), it.ended, it.id);
        if let Some(id) = ended.clone().min_by_key(rank).map(|record| record.id)
            && ended.count() > MAX_ENDED
        {
            self.entries.remove(&id);
        }
    }
}
