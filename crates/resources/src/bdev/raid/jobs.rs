//! An array's jobs. The array does the work on its own thread and keeps its progress in its
//! superblocks, so these jobs only watch it.

use control_api::job::JobId;
use engine::Engine;
use engine::jobs::{CleanUp, Job, JobContext, Progress, Step};
use engine::topology::{Id, Problem};
use pmem_raid::{Array, MemberState, PendingTask, Task};
use serde::{Deserialize, Serialize};

use super::OpenArray;

/// Which array a job is for. Another array may be created under the same name.
#[derive(Deserialize, PartialEq, Serialize)]
struct ArrayId(String);

impl ArrayId {
    fn of(array: &Array) -> Self {
        Self(format!("{:032x}", array.id()))
    }

    /// Has `stop` end the array's work, and waits until the array has stored that.
    fn clean_up(
        &self,
        cx: &JobContext,
        stop: impl FnOnce(&Array) -> CleanUp,
    ) -> Result<CleanUp, Problem> {
        cx.with_resource(|own: &OpenArray| {
            if Self::of(&own.array) != *self {
                return Ok(CleanUp::Stopped);
            }
            let (outcome, cause) = (stop(&own.array), "the array is writing its superblocks");
            own.array
                .is_committed()
                .then_some(outcome)
                .ok_or_else(|| Problem { may_pass: true, ..Problem::from_error(cause) })
        })?
    }

    /// Has `look` say how the job stands, unless the array is gone.
    fn look(
        &self,
        cx: &JobContext,
        look: impl FnOnce(&Array) -> Result<Step, Problem>,
    ) -> Result<Step, Problem> {
        cx.with_resource(|own: &OpenArray| match Self::of(&own.array) == *self {
            true => look(&own.array),
            false => Ok(Step::Cancelled(format!("{} was deleted", cx.resource))),
        })?
    }
}

fn pending(array: &Array, task: Task) -> impl Iterator<Item = PendingTask> + use<> {
    array.tasks().into_iter().filter(move |pending| pending.task == task)
}

fn discover<J>(
    cx: &JobContext,
    task: Task,
    job: fn(&Array, &PendingTask) -> J,
) -> Vec<(Option<String>, J)> {
    let jobs = |own: &OpenArray| {
        pending(&own.array, task).map(|it| (it.member.clone(), job(&own.array, &it))).collect()
    };
    cx.with_resource(jobs).unwrap_or_default()
}

fn watching(task: PendingTask, total: u64) -> Step {
    let progress = Some(Progress { done: total.saturating_sub(task.left), total });
    Step::Watching { progress, waits_for: task.waits_for }
}

/// Brings one member up to date, from the start or from where it left.
#[derive(Deserialize, Serialize)]
pub(crate) struct Rebuild {
    array: ArrayId,
    member: String,
    /// The most that was ever left to do. An array does not remember that across a restart.
    total: u64,
    /// Whether the member has left service, so that there is no rebuild to stop.
    has_left: bool,
}

impl Rebuild {
    fn new(array: &Array, task: &PendingTask) -> Self {
        let member = task.member.clone().unwrap_or_default();
        Self { array: ArrayId::of(array), member, total: task.total, has_left: false }
    }

    /// The job for a member that was just added, unless it is a spare or is in sync already.
    pub(super) fn follow(
        engine: &Engine,
        id: &Id,
        array: &Array,
        member: &str,
    ) -> Result<Option<JobId>, Problem> {
        // A replica counts as unreachable until the array has looked at it.
        let is_behind = |state| !matches!(state, MemberState::Active | MemberState::Spare);
        let status = array.status();
        if !status
            .members
            .iter()
            .any(|it| it.name == member && it.slot.is_some() && is_behind(it.state))
        {
            return Ok(None);
        }
        let task = pending(array, Task::Rebuild).find(|it| it.member.as_deref() == Some(member));
        let total = task.map_or(0, |task| task.total);
        let job = Self { array: ArrayId::of(array), member: member.into(), total, has_left: false };
        engine.jobs.follow(id, Some(member), job).map(Some)
    }
}

impl Job for Rebuild {
    const KIND: &str = "rebuild";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        let Self { array, member, total, has_left } = self;
        array.look(cx, |array| {
            if let Some(task) =
                pending(array, Task::Rebuild).find(|it| it.member.as_ref() == Some(member))
            {
                *total = task.total.max(*total);
                return Ok(watching(task, *total));
            }
            let Some(status) = array.status().members.into_iter().find(|it| it.name == *member)
            else {
                return Ok(Step::Cancelled(format!("{member:?} was removed from the array")));
            };
            let note = status.note.map(|note| format!(": {note}")).unwrap_or_default();
            let cause = format!("{member:?} is {}{note}", status.state);
            match status.state {
                MemberState::Active => Ok(Step::Done),
                MemberState::Failed
                | MemberState::Replaced
                | MemberState::Foreign
                | MemberState::Spare => {
                    *has_left = true;
                    Err(Problem::new(cause, "see `raid status`"))
                }
                _ => Ok(Step::Watching { progress: None, waits_for: Some(cause) }),
            }
        })
    }

    fn progress(&self) -> Progress {
        Progress { done: 0, total: self.total }
    }

    fn is_same_work(&self, running: &Self) -> bool {
        (&self.array, &self.member) == (&running.array, &running.member) && !running.has_left
    }

    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem> {
        if self.has_left {
            return Ok(CleanUp::Stopped);
        }
        self.array.clean_up(cx, |array| match array.cancel_rebuild(&self.member) {
            Ok(false) => CleanUp::WasDone,
            // The one error is that the member is no longer listed.
            Ok(true) | Err(_) => CleanUp::Stopped,
        })
    }

    fn discover(cx: &JobContext) -> Vec<(Option<String>, Self)> {
        discover(cx, Task::Rebuild, Self::new)
    }
}

/// Gives the unwritten rows of a new array their redundancy.
#[derive(Deserialize, Serialize)]
pub(crate) struct InitialSync {
    array: ArrayId,
}

impl Job for InitialSync {
    const KIND: &str = "sync";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        self.array.look(cx, |array| {
            Ok(pending(array, Task::Sync)
                .next()
                .map_or(Step::Done, |it| watching(it.clone(), it.total)))
        })
    }

    fn is_same_work(&self, running: &Self) -> bool {
        self.array == running.array
    }

    fn check_cancel() -> Result<(), Problem> {
        let cause = "only the sync gives the rest of the array its redundancy";
        Err(Problem::new(cause, "lower the array's rebuild_rate if it is in the way"))
    }

    fn discover(cx: &JobContext) -> Vec<(Option<String>, Self)> {
        discover(cx, Task::Sync, |array, _| Self { array: ArrayId::of(array) })
    }
}

/// Reads and compares everything.
#[derive(Deserialize, Serialize)]
pub(crate) struct Scrub {
    array: ArrayId,
    /// The bytes of one member, since a short scrub ends before the job has looked at it.
    #[serde(skip)]
    total: u64,
}

impl Scrub {
    fn new(array: &Array) -> Self {
        Self { array: ArrayId::of(array), total: array.member_data_size() }
    }

    /// The job for a scrub that was just started, even if it has ended since.
    pub(super) fn follow(engine: &Engine, id: &Id, array: &Array) -> Result<JobId, Problem> {
        engine.jobs.follow(id, None, Self::new(array))
    }
}

/// Whether the last scrub has covered every row.
fn is_complete(array: &Array) -> bool {
    array.status().scrub.is_some_and(|scrub| scrub.scanned == array.member_data_size())
}

impl Job for Scrub {
    const KIND: &str = "scrub";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        self.array.look(cx, |array| {
            Ok(match pending(array, Task::Scrub).next() {
                Some(task) => watching(task.clone(), task.total),
                None if is_complete(array) => Step::Done,
                None => Step::Cancelled("the scrub was stopped".to_owned()),
            })
        })
    }

    fn progress(&self) -> Progress {
        Progress { done: 0, total: self.total }
    }

    fn is_same_work(&self, running: &Self) -> bool {
        self.array == running.array
    }

    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem> {
        self.array.clean_up(cx, |array| {
            array.cancel_scrub();
            if is_complete(array) { CleanUp::WasDone } else { CleanUp::Stopped }
        })
    }

    fn discover(cx: &JobContext) -> Vec<(Option<String>, Self)> {
        discover(cx, Task::Scrub, |array, _| Self::new(array))
    }
}
