//! What a kind of job implements, and what the engine gives it.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::Engine;
use crate::resource::Running;
use crate::topology::{Id, Problem};

/// A kind of job. The value is all that the job needs to go on: it is saved as JSON when the job
/// starts and every few seconds, so a step must be safe to repeat.
///
/// A job holds no resource between steps, so that the resource can stop or restart meanwhile.
pub trait Job: Serialize + DeserializeOwned + Send + 'static {
    /// The name of the kind, in reports and in the saved state.
    const KIND: &'static str;

    /// Does up to [`JobContext::budget`] bytes of the work, or looks how far the work is.
    ///
    /// After an error that [may pass](Problem::may_pass) the job waits, and is stepped again. After
    /// any other error it cleans up and fails.
    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem>;

    /// How far the job is before its first step.
    fn progress(&self) -> Progress {
        Progress::default()
    }

    /// Whether `self` is the work that `running` is doing on the same resource. A request for it
    /// then joins that job, and starts none.
    fn is_same_work(&self, running: &Self) -> bool;

    /// Refuses to be cancelled, for a kind that cannot be.
    fn check_cancel() -> Result<(), Problem> {
        Ok(())
    }

    /// Stops the work and removes what it leaves, because the job was cancelled or has failed.
    /// This is repeated after an error that may pass.
    fn clean_up(&mut self, _: &JobContext) -> Result<CleanUp, Problem> {
        Ok(CleanUp::Stopped)
    }

    /// The work of this kind that a resource has begun by itself, each with its subject. It is
    /// asked for after [`Watch::notify`](super::Watch::notify), and must not block.
    fn discover(_: &JobContext) -> Vec<(Option<String>, Self)> {
        Vec::new()
    }
}

/// How far a job is, in bytes.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Serialize, serde::Deserialize)]
pub struct Progress {
    /// The bytes that are done.
    pub done: u64,
    /// The bytes of the whole job.
    pub total: u64,
}

/// The outcome of [`Job::step`].
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The job does its work in steps, and takes the next as soon as its rate limit allows.
    Working(Progress),
    /// Something else does the work, and the job looks again in a moment.
    Watching {
        /// How far the work is, unless a [`Driver`](super::Driver) reports that.
        progress: Option<Progress>,
        /// Why the work is not going on, if it is not.
        waits_for: Option<String>,
    },
    /// All the work is done and durable.
    Done,
    /// The work was called off by other means than `job cancel`, for this reason. There is
    /// nothing to clean up.
    Cancelled(String),
}

/// The outcome of [`Job::clean_up`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CleanUp {
    /// The work has stopped.
    Stopped,
    /// The work was complete before it could be stopped, so the job is done after all.
    WasDone,
}

/// What the engine gives to each method of a [`Job`].
pub struct JobContext<'a> {
    /// The whole engine. A job holds none of its locks.
    pub engine: &'a Engine,
    /// The resource that the job works on.
    pub resource: &'a Id,
    /// The most bytes to do in this step. It is 0 while the rate limit holds the job back: the
    /// step then only checks whether there is still work to do.
    pub budget: u64,
    /// How long ago a [`Driver`](super::Driver) last worked on the job, or this daemon took it up.
    pub idle: std::time::Duration,
}

impl JobContext<'_> {
    /// Takes from the running resource what a step needs. The resource cannot stop while `take`
    /// runs, so `take` must not block. The error, if it is not running, is one that may pass.
    pub fn with_resource<T: Running, R>(&self, take: impl FnOnce(&T) -> R) -> Result<R, Problem> {
        let instance = self.engine.instance(self.resource);
        instance.as_ref().and_then(|it| it.downcast()).map(take).ok_or_else(|| {
            let message = format!("{} is not running", self.resource);
            Problem { may_pass: true, ..Problem::from_error(message) }
        })
    }
}

/// A [`Job`] of any kind.
pub(super) trait AnyJob: Send {
    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem>;
    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem>;
    fn progress(&self) -> Progress;
    fn is_same_work(&self, running: &Json) -> bool;
    fn save(&self) -> Json;
}

impl<J: Job> AnyJob for J {
    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        Job::step(self, cx)
    }

    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem> {
        Job::clean_up(self, cx)
    }

    fn progress(&self) -> Progress {
        Job::progress(self)
    }

    fn is_same_work(&self, running: &Json) -> bool {
        J::deserialize(running).is_ok_and(|running| Job::is_same_work(self, &running))
    }

    fn save(&self) -> Json {
        serde_json::to_value(self).unwrap_or_default()
    }
}

type Discovered = Vec<(Option<String>, Box<dyn AnyJob>)>;

/// One type of [`Job`], as the [`Registry`](crate::Registry) holds it.
#[derive(Clone, Copy)]
pub struct JobKind {
    pub(super) name: &'static str,
    pub(super) load: fn(&Json) -> serde_json::Result<Box<dyn AnyJob>>,
    pub(super) check_cancel: fn() -> Result<(), Problem>,
    pub(super) discover: fn(&JobContext) -> Discovered,
}

impl JobKind {
    /// The kind that `J` implements.
    pub const fn of<J: Job>() -> Self {
        Self {
            name: J::KIND,
            load: |json| Ok(Box::new(J::deserialize(json)?)),
            check_cancel: J::check_cancel,
            discover: |cx| {
                let boxed = |(subject, job)| (subject, Box::new(job) as Box<dyn AnyJob>);
                J::discover(cx).into_iter().map(boxed).collect()
            },
        }
    }
}
