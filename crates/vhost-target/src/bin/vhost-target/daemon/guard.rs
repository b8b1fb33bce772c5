//! What a plan would cost its user, found before anything is closed.

use std::collections::BTreeSet;
use std::fs;

use super::live::Live;
use super::request::Goal;
use crate::resources::{Intent, Survey};
use crate::topology::host::Identity;
use crate::topology::plan::{Action, Plan};
use crate::topology::{Id, Problem, Resource, Topology};

#[derive(Default)]
pub(super) struct Costs {
    /// Side effects, which only `--force` accepts.
    pub(super) harms: Vec<Problem>,
    /// Losses that the request asks for in so many words.
    pub(super) warnings: Vec<Problem>,
}

/// A bdev that has or wants a file, with that file.
type Holding<'a> = (&'a Id, &'a Resource, Identity);

pub(super) fn assess(live: &Live, current: &Topology, goal: &Goal, plan: &Plan) -> Costs {
    let wanted: Vec<Holding> = (plan.ids(Action::starts))
        .filter_map(|id| {
            let spec = goal.declared.topology.resources.get(id).filter(|r| r.socket().is_none())?;
            Some((id, spec, Identity::of(spec.claim()?.path)))
        })
        .collect();
    let held: Vec<Holding> = (plan.ids(Action::stops))
        .filter_map(|id| Some((id, current.resources.get(id)?, live.instance(id)?.file.clone()?)))
        .collect();

    let mut costs = Costs::default();
    for step in plan.steps.iter().filter(|step| step.action.stops()) {
        let id = &step.id;
        if live.is_connected(id) {
            let cause = "this change would disconnect the attached VM";
            costs.harms.push(Problem::new(cause, "stop the VM first, or use --force").of(id));
        }
        let deleted = current.resources.get(id).filter(|_| step.action == Action::Delete);
        costs.harms.extend(deleted.and_then(|it| Some(it.check_removal().err()?.of(id))));
        let file = held.iter().find(|(holder, ..)| *holder == id);
        let Some(data) = only_copy(live, id, file, &wanted) else { continue };
        if step.action == Action::Delete {
            costs
                .warnings
                .push(Problem::from_error(format_args!("deleting it drops {data}")).of(id));
        } else {
            let cause = format!("this change would drop {data}");
            costs.harms.push(Problem::new(cause, "use --force if that is no longer needed").of(id));
        }
    }
    costs.harms.extend(no_way_back(&held, &wanted));
    costs.warnings.extend(made_anew(current, goal, &wanted));
    costs
}

/// Describes the data that would go with a running bdev.
fn only_copy(live: &Live, id: &Id, file: Option<&Holding>, wanted: &[Holding]) -> Option<String> {
    if live.instance(id)?.running.holds_only_copy() {
        return Some("what was written to the RAM disk".to_owned());
    }
    let (_, spec, file) = file?;
    let path = spec.claim()?.path;
    // A block device outlives its names, and a file that is wanted again has only moved.
    let is_safe = matches!(file, Identity::BlockDevice(_))
        || Identity::of(path) == *file
        || wanted.iter().any(|(.., other)| other == file);
    (!is_safe).then(|| {
        format!("what may be the only copy of its file, which was removed or replaced at {path:?}")
    })
}

/// A file that is opened again has to be closed first, so a rollback must be able to reopen it.
///
/// Following files to their new sizes or paths asks for no lock or mode that is not held already.
/// That leaves next to nothing to fail, and needs no way back.
fn no_way_back(held: &[Holding], wanted: &[Holding]) -> Vec<Problem> {
    let mut closed = Vec::new();
    let mut may_fail = false;
    for (id, old, file) in held {
        let heirs: Vec<_> = wanted.iter().filter(|(.., other)| other == file).collect();
        may_fail |= heirs.iter().any(|(_, new, _)| !old.differs_only_in(new, &["size", "path"]));
        closed.extend((!heirs.is_empty()).then_some((id, old)));
    }
    let stranded = closed.into_iter().filter(|_| may_fail).filter_map(|(id, old)| {
        let bases = vec![None; old.uses().len()];
        let intent = Intent { is_known: true, ..Intent::default() };
        let obstacle = old.survey(&Survey { bases, intent, running: None }).err()?;
        let cause = format!(
            "if this change failed, the bdev could not be reopened as it is now ({})",
            obstacle.message
        );
        Some(Problem::new(cause, "mend that in a change of its own, or use --force").of(id))
    });
    stranded.collect()
}

/// Files that a declared bdev had, and that are about to be created blank.
fn made_anew(current: &Topology, goal: &Goal, wanted: &[Holding]) -> Vec<Problem> {
    let blank: Vec<_> = (wanted.iter().filter(|(id, ..)| goal.may_create(id)))
        .filter_map(|(id, spec, file)| {
            let claim = spec.claim()?;
            let state = match fs::metadata(claim.path) {
                Ok(found) if found.is_file() && found.len() == 0 => "empty",
                Ok(_) => return None,
                Err(_) => "missing",
            };
            Some((id, claim, file, state))
        })
        .collect();
    if blank.is_empty() {
        return Vec::new();
    }
    let known: BTreeSet<_> = (current.resources.keys())
        .filter_map(|id| Some(Identity::of(current.resources.get(id)?.claim()?.path)))
        .collect();
    (blank.into_iter().filter(|(_, _, file, _)| known.contains(file)))
        .map(|(id, claim, _, state)| {
            let cause = format!(
                "{:?} was in use before and is now {state}, so a blank disk takes its place",
                claim.path
            );
            let remedy = "if it held data, stop the daemon and put the real file back";
            Problem::new(cause, remedy).under(claim.key).of(id)
        })
        .collect()
}
