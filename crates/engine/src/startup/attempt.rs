//! One attempt at applying one part of a file.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use super::parts::Part;
use crate::topology::{Id, Problem, Problems, Topology};
use crate::{ChangeError, ChangeOptions, Consent, Engine, Request, Session};

/// How long a part keeps saved resources from starting while it waits for a base or a path.
const BASE_TIMEOUT: Duration = Duration::from_secs(3);

/// The wait for a base without which none of the part's saved resources could start anyway.
const NEEDED_BASE_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a wait for bases checks whether the engine is stopping.
const TICK: Duration = Duration::from_millis(100);

pub(super) enum Failure {
    Overruled,
    Problems(Problems),
}

fn passing(problem: Problem) -> Failure {
    Failure::Problems(Problem { may_pass: true, ..problem }.into())
}

/// The resources for which the user has given `--erase` and `--adopt`.
#[derive(Clone, Default)]
pub(super) struct Consented {
    pub(super) erased: BTreeSet<Id>,
    pub(super) adopted: BTreeSet<Id>,
}

impl Consented {
    fn within(&self, part: &Part) -> Consent {
        let names = |ids: &BTreeSet<Id>| {
            ids.iter().filter(|id| part.edits.contains_key(id)).map(Id::to_string).collect()
        };
        Consent { erase: names(&self.erased), adopt: names(&self.adopted) }
    }
}

impl Session {
    /// Applies `part`. The session keeps its locks, also after a failure.
    pub(super) fn attempt(&mut self, part: &Part, consented: &Consented) -> Result<(), Failure> {
        let ids = part.ids();
        self.lock(self.declared().topology.with_users(&ids)).map_err(passing)?;
        let saved = self.declared();
        if part.is_overruled(&saved.topology) {
            return Err(Failure::Overruled);
        }
        let mut desired = saved.topology.clone();
        part.apply_to(&mut desired);
        let (deleted, changed): (BTreeSet<_>, _) =
            ids.into_iter().partition(|id| !desired.resources.contains_key(id));
        self.probe_paths(&desired.part(&changed))?;

        let stack = desired.with_users(&changed);
        let mut bases = &desired.with_bases(&stack) - &stack;
        bases.retain(|id| desired.resources.contains_key(id));
        self.wait_for_bases(&saved.topology, &stack, &bases);
        bases.retain(|id| !self.is_running(id));
        if let Some(base) = desired.with_needs(&changed).intersection(&bases).next() {
            return Err(passing(self.why_not_running(base).of(base)));
        }
        // Users must start on the changed resources, unless they lack another base.
        let can_start = |id: &Id| desired.with_needs(&[id.clone()].into()).is_disjoint(&bases);
        let topology = desired.part(&stack.into_iter().filter(can_start).collect());
        let request = Request::Amend { resources: topology.resources, deleted };
        let options = ChangeOptions { consent: consented.within(part), ..ChangeOptions::default() };
        match self.change(request, options) {
            Ok(_) => Ok(()),
            Err(ChangeError::Invalid(problems) | ChangeError::Refused(problems)) => {
                Err(Failure::Problems(problems))
            }
        }
    }
}

impl Engine {
    /// Fails for a path on a filesystem that hangs, where a change would keep its locks for ever.
    fn probe_paths(&self, changed: &Topology) -> Result<(), Failure> {
        for (id, resource) in &changed.resources {
            let Some(path) = resource.path().map(ToOwned::to_owned) else { continue };
            // Only the filesystem could tell its number, so the path stands in for that.
            let key = twox_hash::XxHash3_64::oneshot(path.as_os_str().as_bytes());
            let problem = Problem::new(format_args!("{path:?} does not answer"), "check its mount");
            let answers = |path: PathBuf| self.probe().ask(key, move || drop(path.metadata()));
            let start = Instant::now();
            while answers(path.clone()).is_none() {
                if start.elapsed() > BASE_TIMEOUT {
                    return Err(passing(problem.of(id)));
                }
                thread::sleep(TICK);
            }
        }
        Ok(())
    }

    /// Waits for the supervisor to start the unchanged `bases` of `stack`.
    fn wait_for_bases(&self, saved: &Topology, stack: &BTreeSet<Id>, bases: &BTreeSet<Id>) {
        let start = Instant::now();
        while self.ensure_active().is_ok() {
            let starting = self.supervisor.wait_for(bases, TICK);
            let is_blocked =
                |id: &Id| !saved.with_needs(&[id.clone()].into()).is_disjoint(&starting);
            let all_are_blocked =
                || stack.iter().filter(|id| saved.resources.contains_key(id)).all(is_blocked);
            if starting.is_empty()
                || start.elapsed() > NEEDED_BASE_TIMEOUT
                || start.elapsed() > BASE_TIMEOUT && !all_are_blocked()
            {
                return;
            }
        }
    }
}
