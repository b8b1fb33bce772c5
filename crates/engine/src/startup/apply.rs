//! Applying a file's parts side by side, and trying again those that wait.

use std::sync::Arc;
use std::time::Duration;

use control_api::text::list;

use super::attempt::{Consented, Failure};
use super::parts::Part;
use super::progress::Phase;
use crate::topology::{Id, Problem, Problems, Users};
use crate::workers::Task;
use crate::{Engine, Session};

/// How long pruning waits for another part that makes no progress.
const PART_TIMEOUT: Duration = Duration::from_secs(3);

impl Engine {
    /// Applies `parts`, and starts all else that was saved. If nothing has started yet
    /// (`is_first`), no saved resource starts before the part that changes it has been tried.
    ///
    /// Parts that prune go last, and only if no other is refused.
    pub(super) fn apply_parts(&self, parts: Vec<Part>, consented: Consented, is_first: bool) {
        let (progress, consented) = (&self.startup.progress, Arc::new(consented));
        let declared = self.declared();
        let users = Users::index(&declared.topology);
        let (mut changing, mut pruning) = (Vec::new(), Vec::new());
        for part in parts {
            let mut session = self.session();
            if part.is_faulty {
                let reason = "the file has a mistake; correct that, and `apply` the file";
                progress.settle(progress.add(part), Some((Phase::Refused, reason.into())));
                continue;
            }
            if is_first {
                // The attempt locks again, and reports a failure.
                let _ = session.lock(users.above(&part.ids()));
            }
            match part.prunes() {
                true => pruning.push((part, session)),
                false => changing.push((progress.add(part), session)),
            }
        }
        self.restore_all();
        for (number, session) in changing {
            self.submit_attempt(number, session, consented.clone());
        }
        progress.wait(&self.startup.workers, PART_TIMEOUT);
        let refused = progress.numbers(Phase::Refused).into_iter();
        let refused = refused.filter_map(|it| Some((it, progress.part(it)?)));
        let refused: Vec<_> = refused.filter(|(_, part)| !part.is_faulty).collect();
        if refused.is_empty() {
            for (part, session) in pruning {
                self.submit_attempt(progress.add(part), session, consented.clone());
            }
        } else if refused.len() + pruning.len() > 1 {
            let reason = "nothing is pruned while another change in the file is refused";
            let mut numbers: Vec<_> = refused.iter().map(|(number, _)| *number).collect();
            for (part, _) in pruning {
                let number = progress.add(part);
                progress.settle(number, Some((Phase::Refused, reason.into())));
                numbers.push(number);
            }
            self.submit_joint_attempt(numbers, consented);
        }
    }

    /// Tries each waiting part again. `--erase` and `--adopt` were given for what was there at the
    /// start, so they no longer count.
    pub(super) fn retry_parts(&self) {
        let progress = &self.startup.progress;
        for number in progress.begin_retries() {
            self.submit_attempt(number, self.session(), Arc::default());
        }
        self.startup.workers.top_up();
    }

    fn submit_attempt(&self, number: usize, mut session: Session, consented: Arc<Consented>) {
        self.startup.workers.submit(Task::new(move || {
            let engine = session.engine();
            let progress = &engine.startup.progress;
            let Some(part) = progress.part(number) else { return };
            let outcome = match session.attempt_and_record(&part, &consented) {
                Ok(()) => None,
                Err(Failure::Overruled) => {
                    let ids = list(part.edits.keys());
                    tracing::warn!("a later command has overruled the file's change to {ids}");
                    None
                }
                Err(Failure::Problems(problems)) => {
                    let may_pass = problems.clone().into_iter().all(|problem| problem.may_pass);
                    let reason = progress.locate(engine.with_prune_hint(problems));
                    Some((if may_pass { Phase::Waiting } else { Phase::Refused }, reason))
                }
            };
            drop(session);
            progress.settle(number, outcome);
        }));
    }

    /// Tries refused parts as one, since each may need what another gives up, such as an address.
    fn submit_joint_attempt(&self, numbers: Vec<usize>, consented: Arc<Consented>) {
        let (progress, mut session) = (&self.startup.progress, self.session());
        let parts = numbers.iter().filter_map(|&number| progress.part(number));
        let edits = parts.flat_map(|part| part.edits.clone()).collect();
        let joint = Part { edits, is_faulty: false };
        let own_number = progress.add(joint.clone());
        self.startup.workers.submit(Task::new(move || {
            let (is_applied, engine) =
                (session.attempt_and_record(&joint, &consented).is_ok(), session.engine());
            drop(session);
            for number in numbers.into_iter().filter(|_| is_applied).chain([own_number]) {
                engine.startup.progress.settle(number, None);
            }
        }));
    }

    /// A file that is sound by itself can clash with what was saved under other names, and its
    /// author would look for those names in vain.
    fn with_prune_hint(&self, mut problems: Problems) -> Problems {
        let (text, declared) = (problems.to_string(), self.declared());
        let is_leftover = |id: &&Id| text.contains(&id.to_string()) && !self.is_in_run_file(id);
        if let Some(id) = declared.topology.resources.keys().find(is_leftover) {
            let cause = format!("{id} comes from the saved state");
            let remedy = "run with --prune to forget what the file does not have";
            problems.push(Problem::new(cause, remedy));
        }
        problems
    }
}

impl Session {
    fn attempt_and_record(&mut self, part: &Part, consented: &Consented) -> Result<(), Failure> {
        let outcome = self.attempt(part, consented);
        match outcome {
            // While the locks are held, so that no later change is taken for an earlier one.
            Ok(()) => self.edit_record(|it| part.edits.keys().for_each(|id| it.mark_applied(id))),
            Err(Failure::Overruled) => {
                self.edit_record(|it| it.drop_overruled(&self.declared().topology));
            }
            Err(Failure::Problems(_)) => {}
        }
        // A change that was undone has taken these from the supervisor.
        let mut stack = self.declared().topology.with_users(&part.ids());
        let inventory = self.inventory();
        stack.retain(|id| !inventory.is_running(id) && !inventory.failures.contains_key(id));
        drop(inventory);
        if !stack.is_empty() {
            self.restore(stack);
        }
        outcome
    }
}
