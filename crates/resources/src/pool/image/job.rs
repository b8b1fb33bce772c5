//! The `import` job. Its client does the work, and the job cleans up if the client does not finish.

use std::fs;
use std::time::Duration;

use bdev::Bdev;
use control_api::methods::image::Client;
use engine::Engine;
use engine::jobs::{CleanUp, Driver, Job, JobContext, Progress, Step};
use engine::topology::Problem;
use lvol::{Error, Volume};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::pool::handle::PoolHandle;
use crate::pool::{OpenPool, pool_problem};

/// How long an import may go without a call, if its client's process cannot be seen from here.
const HIDDEN_CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long any other import may. This also covers a process id that was used again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Deserialize, Serialize)]
pub(crate) struct Import {
    /// The name and the UUID of the staging volume.
    pub(super) staging: String,
    pub(super) volume: String,
    pub(super) size: u64,
    pub(super) client: Option<Client>,
    /// The volume's cache epoch when the import began. Another means that writes may be lost.
    pub(super) cache_epoch: u64,
}

/// Whether the client's process still runs, or `None` if that cannot be told from here.
fn is_alive(client: &Client) -> Option<bool> {
    fs::read_link("/proc/self/ns/pid").ok().filter(|own| *own == client.pid_namespace)?;
    let pid = Pid::from_raw(client.pid.try_into().ok()?)?;
    let process = match pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Some(false),
        opened => opened.ok()?,
    };
    // The descriptor is readable once the process has ended, even if no one has waited for it.
    let ready = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default()));
    ready.ok().map(|count| count == 0)
}

fn writes_lost() -> Problem {
    Problem::new("the pool was opened again without its last writes", "import the image again")
}

impl Import {
    /// A driver for the job that fills the volume `staging`. An import that began under a daemon
    /// without jobs has none.
    pub(super) fn driver<'a>(
        engine: &'a Engine,
        staging: &str,
    ) -> Result<Option<Driver<'a>>, Problem> {
        let job = engine.jobs.find(|job: &Self| job.staging == staging);
        job.map(|id| engine.jobs.drive(id)).transpose()
    }

    /// Fails the job for an error in one of its calls, if it has a [`Client`]. Such a client repeats
    /// a call for as long as the job goes on, which carries it through an upgrade.
    pub(super) fn note_failure(
        engine: &Engine,
        staging: &str,
        pool: &PoolHandle,
        error: &impl ToString,
    ) {
        let job = engine.jobs.find(|job: &Self| job.staging == staging && job.client.is_some());
        if let Some(driver) =
            job.filter(|_| !pool.is_stopping()).and_then(|id| engine.jobs.drive(id).ok())
        {
            // If this cannot be stored, the job still ends with its client.
            let _ = driver.abort(Some(error.to_string()));
        }
    }

    /// Fails if a restart may have lost writes to the volume `staging`, which no flush would report.
    pub(super) fn check_epoch(engine: &Engine, staging: &Volume) -> Result<(), Problem> {
        let (name, epoch) = (staging.name(), staging.cache_epoch());
        let job = engine.jobs.find(|job: &Self| job.staging == name && job.cache_epoch != epoch);
        job.map_or(Ok(()), |_| Err(writes_lost()))
    }

    /// The staging volume, or how the job ends if there is none any more.
    fn staging_volume(&self, pool: &PoolHandle) -> Result<Volume, Step> {
        match Uuid::parse_str(&self.volume).ok().and_then(|uuid| pool.volume_by_uuid(uuid)) {
            Some(volume) if volume.name() == self.staging => Ok(volume),
            // The daemon was killed between naming the volume and storing the job's end.
            Some(volume)
                if super::staged_name(&self.staging, super::IMPORTING) == Some(&volume.name()) =>
            {
                Err(Step::Done)
            }
            Some(_) => Err(Step::Cancelled("its volume was renamed".to_owned())),
            None => Err(Step::Cancelled("its volume was deleted".to_owned())),
        }
    }
}

impl Job for Import {
    const KIND: &str = "import";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        let pool = cx.with_resource(|own: &OpenPool| own.handle.clone())?;
        match self.staging_volume(&pool) {
            Err(end) => return Ok(end),
            Ok(volume) if volume.cache_epoch() != self.cache_epoch => return Err(writes_lost()),
            Ok(_) => {}
        }
        let timeout = match self.client.as_ref().map(is_alive) {
            Some(Some(false)) => return Err(Problem::new("its command has ended", "run it again")),
            Some(None) => HIDDEN_CLIENT_TIMEOUT,
            Some(Some(true)) | None => IDLE_TIMEOUT,
        };
        if cx.idle > timeout {
            let cause =
                format!("its client has been silent for {}", humantime::format_duration(timeout));
            return Err(Problem::new(cause, "import the image again"));
        }
        Ok(Step::Watching { progress: None, waits_for: None })
    }

    fn progress(&self) -> Progress {
        Progress { done: 0, total: self.size }
    }

    fn is_same_work(&self, _: &Self) -> bool {
        false
    }

    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem> {
        let pool = cx.with_resource(|own: &OpenPool| own.handle.clone())?;
        match self.staging_volume(&pool) {
            Err(Step::Done) => return Ok(CleanUp::WasDone),
            // A volume that someone has given a bdev is no longer the import's to delete.
            Ok(volume) if pool.server_of(&volume).is_none() => {}
            _ => return Ok(CleanUp::Stopped),
        }
        match pool.delete(&self.staging) {
            Ok(()) | Err(Error::NoSuchVolume(_) | Error::Deferred(_)) => Ok(CleanUp::Stopped),
            Err(error) => Err(Problem { may_pass: true, ..pool_problem(error) }),
        }
    }
}
