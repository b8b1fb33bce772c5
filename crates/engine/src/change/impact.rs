//! What a plan would cost its user, found before anything is closed.

use std::fs;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;

use bdev::Signature;

use super::admission::Admitted;
use super::request::Goal;
use crate::Engine;
use crate::resource::{Claim, PreflightInput, StartOptions};
use crate::topology::host::Identity;
use crate::topology::plan::Plan;
use crate::topology::{Id, Problem, Resource, Topology};
use control_api::Action;
use control_api::text::list;

#[derive(Default)]
struct Impact {
    /// Side effects, which only `--force` accepts.
    needs_force: Vec<Problem>,
    losses: Vec<Loss>,
}

/// Data that goes with a running bdev when it stops.
struct Loss {
    id: Id,
    data: String,
    is_deletion: bool,
}

impl Loss {
    fn warning(&self) -> Problem {
        let change = if self.is_deletion { "deleting" } else { "replacing" };
        Problem::from_error(format_args!("{change} it drops {}", self.data)).of(&self.id)
    }

    fn refusal(&self) -> Problem {
        let cause = format!("this change would drop {}", self.data);
        Problem::new(cause, "leave the bdev as it is, or copy its data out first").of(&self.id)
    }
}

/// A bdev that has or wants a file, with that file.
type Holding<'a> = (&'a Id, &'a Resource, Identity);

/// Returns the reasons to refuse the plan, and the warnings that go with it otherwise.
pub(super) fn judge(
    engine: &Engine,
    change: &Admitted,
    plan: &Plan,
    force: bool,
) -> (Vec<Problem>, Vec<Problem>) {
    let Admitted { current, goal, delta, .. } = change;
    let impact = assess(engine, current, goal, plan);
    let mut refusals = if force { Vec::new() } else { impact.needs_force };
    let mut warnings = Vec::new();
    for loss in impact.losses {
        let needs_no_erase = goal.is_about(&loss.id) || delta.before.demo.contains(&loss.id);
        match goal.erased.contains(&loss.id) || needs_no_erase && (force || loss.is_deletion) {
            true => warnings.push(loss.warning()),
            false => refusals.push(loss.refusal()),
        }
    }
    warnings.extend(erasures(goal, plan));
    (refusals, warnings)
}

fn assess(engine: &Engine, current: &Topology, goal: &Goal, plan: &Plan) -> Impact {
    let wanted: Vec<Holding> = (plan.ids(Action::starts))
        .filter_map(|id| {
            let spec = goal.declared.topology.resources.get(id).filter(|r| r.socket().is_none())?;
            Some((id, spec, Identity::of(spec.claim()?.path)))
        })
        .collect();
    let held: Vec<Holding> = (plan.ids(Action::stops))
        .filter_map(|id| Some((id, current.resources.get(id)?, engine.instance(id)?.file.clone()?)))
        .collect();

    let mut impact = Impact::default();
    for step in plan.steps.iter().filter(|step| step.action.stops()) {
        let id = &step.id;
        if engine.is_connected(id) {
            let cause = "this change would disconnect the attached VM";
            impact
                .needs_force
                .push(Problem::new(cause, "stop the VM first, or use --force").of(id));
        }
        let deleted = current.resources.get(id).filter(|_| step.action == Action::Delete);
        impact.needs_force.extend(deleted.and_then(|it| Some(it.check_removal().err()?.of(id))));
        let file = held.iter().find(|(holder, ..)| *holder == id);
        let Some(data) = only_copy(engine, id, file, &wanted) else { continue };
        impact.losses.push(Loss {
            id: id.clone(),
            data,
            is_deletion: step.action == Action::Delete,
        });
    }
    impact.needs_force.extend(no_way_back(&held, &wanted));
    impact
}

/// Describes the data that would go with a running bdev.
fn only_copy(
    engine: &Engine,
    id: &Id,
    file: Option<&Holding>,
    wanted: &[Holding],
) -> Option<String> {
    if engine.instance(id)?.running.holds_only_copy() {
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
        let successors: Vec<_> = wanted.iter().filter(|(.., other)| other == file).collect();
        may_fail |=
            successors.iter().any(|(_, new, _)| !old.differs_only_in(new, &["size", "path"]));
        closed.extend((!successors.is_empty()).then_some((id, old)));
    }
    let stranded = closed.into_iter().filter(|_| may_fail).filter_map(|(id, old)| {
        let bases = vec![None; old.bases().len()];
        let options = StartOptions { is_known: true, ..StartOptions::default() };
        let obstacle = old.preflight(&PreflightInput { bases, options, running: None }).err()?;
        let cause = format!(
            "if this change failed, the bdev could not be reopened as it is now ({})",
            obstacle.message
        );
        Some(Problem::new(cause, "fix that in a change of its own, or use --force").of(id))
    });
    stranded.collect()
}

/// Says, for each resource that may be made afresh, what lies on the storage under it.
fn erasures(goal: &Goal, plan: &Plan) -> Vec<Problem> {
    let topology = &goal.declared.topology;
    let may_erase = |id: &&Id| {
        let options = goal.options(id);
        let formats = topology.resources[id].keeps_state_on_bases() && !options.is_volatile;
        options.erase || options.force && formats && id.section.stores_data()
    };
    let describe = |id: &Id| {
        let stack = topology.with_bases(&[id.clone()].into());
        let bottom = stack.iter().filter(|it| topology.resources[it].bases().is_empty());
        let places = list(bottom.map(|it| storage(it, &topology.resources[it])));
        let warning = format!(
            "unless it is found intact, it is made afresh, which destroys what is in its place on {places}"
        );
        Problem::from_error(warning).of(id)
    };
    plan.ids(Action::starts).filter(may_erase).map(describe).collect()
}

/// Names the storage of a bdev that has no base, and what that is seen to hold.
fn storage(id: &Id, resource: &Resource) -> String {
    let Some(Claim { path, .. }) = resource.claim() else { return id.to_string() };
    let is_disk = |it: fs::Metadata| it.is_file() || it.file_type().is_block_device();
    let mut start = Vec::new();
    if fs::metadata(path).is_ok_and(is_disk) {
        // What cannot be read is only described less well.
        let _ = fs::File::open(path)
            .and_then(|it| it.take(Signature::SPAN as u64).read_to_end(&mut start));
    }
    match Signature::find(&start) {
        Some(found) => format!("{path:?} (which holds {})", found.description()),
        None => format!("{path:?}"),
    }
}
