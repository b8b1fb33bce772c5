//! The `inflate` job, which gives a volume its own copy of all that it shares.

use bdev::IoError;
use control_api::job::JobId;
use engine::Engine;
use engine::jobs::{Job, JobContext, Progress, Step};
use engine::topology::{Id, Problem};
use lvol::{Error, Inflation, Volume};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{OpenPool, pool_problem};

#[derive(Deserialize, Serialize)]
pub(crate) struct Inflate {
    /// The volume's UUID, since its name may change.
    volume: String,
    progress: Progress,
    /// After a restart, the volume's map tells what is left.
    #[serde(skip)]
    inflation: Option<Inflation>,
}

/// Starts inflating a volume of the pool `pool`, unless that is bound to fail.
pub fn start_inflate(
    engine: &Engine,
    pool: &Id,
    volume: &Volume,
    rate: Option<u64>,
) -> Result<JobId, Problem> {
    let inflation = volume.pool().check_base().and_then(|()| Inflation::new(volume));
    let inflation = inflation.map_err(pool_problem)?;
    let progress = Progress { done: 0, total: inflation.left() };
    let job = Inflate { volume: volume.uuid().to_string(), progress, inflation: Some(inflation) };
    engine.jobs.start(pool, Some(&volume.name()), rate, job)
}

impl Inflate {
    fn advance(&mut self, volume: &Volume, budget: u64) -> Result<Step, Error> {
        let Progress { done, total } = &mut self.progress;
        let inflation = match &mut self.inflation {
            Some(inflation) if budget > 0 => {
                if inflation.step(volume, budget)? {
                    return Ok(Step::Done);
                }
                *done += inflation.copied();
                inflation
            }
            Some(inflation) => inflation,
            None => {
                let inflation = self.inflation.insert(Inflation::new(volume)?);
                *done = (*done).max(total.saturating_sub(inflation.left()));
                inflation
            }
        };
        *total = *done + inflation.left();
        Ok(Step::Working(self.progress))
    }
}

impl Job for Inflate {
    const KIND: &str = "inflate";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        let pool = cx.with_resource(|own: &OpenPool| own.handle.clone())?;
        let volume = Uuid::parse_str(&self.volume).ok().and_then(|it| pool.volume_by_uuid(it));
        match volume.map(|volume| self.advance(&volume, cx.budget)) {
            Some(Ok(step)) => Ok(step),
            None | Some(Err(Error::NoSuchVolume(_))) => {
                Ok(Step::Cancelled("the volume was deleted".to_owned()))
            }
            Some(Err(error)) => {
                self.inflation = None;
                // To wait for space would be to compete for it with the guests whose writes are held.
                let is_full = matches!(error, Error::Io { cause: IoError::NoSpace, .. });
                let is_retried = matches!(error, Error::Failed(_) | Error::Deferred(_));
                let may_pass = pool.is_stopping() || is_retried || error.is_transient() && !is_full;
                Err(Problem { may_pass, ..pool_problem(error) })
            }
        }
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn is_same_work(&self, running: &Self) -> bool {
        self.volume == running.volume
    }
}
