//! The RPC methods behind `raid`. Each returns arrays by name, as they are afterwards.

use std::sync::Arc;

use control_api::ChangeError;
use control_api::job::JobId;
use control_api::methods::raid::{
    self as api, AddParams, ArrayEntry, Arrays, FailParams, ScrubParams, StatusParams,
};
use engine::topology::spec::Table;
use engine::topology::value::Value;
use engine::topology::{Id, Name, Problem};
use engine::{ChangeOptions, Engine, Request, Session};
use pmem_raid::{Array, MemberState, Trust};

use super::jobs::{Rebuild, Scrub};
use super::keys::Names;
use super::{OpenArray, RaidSpec, problem};
use crate::{Methods, section};

pub(crate) fn register(methods: &mut impl Methods) {
    methods.query(api::STATUS, status);
    methods.change(api::FAIL, fail);
    methods.change(api::ADD, add);
    methods.change(api::SCRUB, scrub);
}

fn bdev(name: &str) -> Result<Id, Problem> {
    Ok(section::BDEV.id(&Name::new(name)?))
}

fn spec(engine: &Engine, id: &Id) -> Result<RaidSpec, Problem> {
    let spec = engine.declared().topology.find(id)?.spec().cloned();
    spec.ok_or_else(|| Problem::new("it is not an array", "name a bdev of kind raid").of(id))
}

fn running(engine: &Engine, id: &Id) -> Result<Arc<Array>, Problem> {
    spec(engine, id)?;
    let array =
        engine.instance(id).and_then(|found| Some(found.downcast::<OpenArray>()?.array.clone()));
    array.ok_or_else(|| engine.why_not_running(id).of(id))
}

fn report(engine: &Engine, ids: impl IntoIterator<Item = Id>) -> Arrays {
    let entry = |id: Id| {
        let instance = engine.instance(&id);
        let entry = match instance.as_ref().and_then(|found| found.downcast::<OpenArray>()) {
            Some(open) => ArrayEntry::Running(Box::new(super::report::status(&open.array))),
            None => {
                let error = engine.why_not_running(&id).message;
                ArrayEntry::Failed { health: "failed".into(), error }
            }
        };
        (id.name.as_str().to_owned(), entry)
    };
    ids.into_iter().map(entry).collect()
}

/// The array `id`, with the job that a method has started on it.
fn report_with_job(engine: &Engine, id: Id, job: Option<JobId>) -> Arrays {
    let mut arrays = report(engine, [id]);
    if let Some(ArrayEntry::Running(array)) = arrays.values_mut().next() {
        array.job = job;
    }
    arrays
}

fn status(engine: &Engine, params: StatusParams) -> Result<Arrays, ChangeError> {
    let StatusParams { array } = params;
    if let Some(name) = array {
        let id = bdev(&name)?;
        spec(engine, &id)?;
        return Ok(report(engine, [id]));
    }
    let declared = engine.declared();
    let arrays =
        declared.topology.section(section::BDEV).filter(|(_, it)| it.spec::<RaidSpec>().is_some());
    Ok(report(engine, arrays.map(|(id, _)| id.clone())))
}

fn fail(session: &mut Session, params: FailParams) -> Result<Arrays, ChangeError> {
    let FailParams { array, member } = params;
    let id = bdev(&array)?;
    session.lock_shared([id.clone()])?;
    fail_member(session, &id, &member)?;
    Ok(report(session, [id]))
}

/// Takes a member of the array `id` out of service.
pub fn fail_member(engine: &Engine, id: &Id, member: &str) -> Result<(), Problem> {
    running(engine, id)?.fail(member).map_err(|error| problem(error).of(id))
}

fn scrub(session: &mut Session, params: ScrubParams) -> Result<Arrays, ChangeError> {
    let ScrubParams { array, check, stop, trust, distrust, trust_data } = params;
    let rulings = [
        (!trust.is_empty()).then_some(Trust::Mirrors(trust)),
        (!distrust.is_empty()).then_some(Trust::AllBut(distrust)),
        trust_data.then_some(Trust::Data),
    ];
    let rulings: Vec<_> = rulings.into_iter().flatten().collect();
    let id = bdev(&array)?;
    session.lock_shared([id.clone()])?;
    let array = running(session, &id)?;
    let result = match &rulings[..] {
        [] if stop => array.stop_scrub(),
        [] => array.scrub(!check),
        [trust] if !check && !stop => array.scrub_trusting(trust),
        _ => {
            let remedy = "give only one of check, stop, trust, distrust and trust_data";
            return Err(Problem::new("the parameters contradict each other", remedy)
                .of(&id)
                .into());
        }
    };
    result.map_err(|error| problem(error).of(&id))?;
    let job = (!stop).then(|| Scrub::follow(session, &id, &array)).transpose()?;
    Ok(report_with_job(session, id, job))
}

fn add(session: &mut Session, params: AddParams) -> Result<Arrays, ChangeError> {
    let AddParams { array, member, force } = params;
    let (id, base, engine) = (bdev(&array)?, bdev(&member)?, session.engine());
    session.lock([id.clone(), base.clone()])?;
    engine.check_released(&base)?;
    let (array, mut spec) = (running(&engine, &id)?, spec(&engine, &id)?);
    let was_listed = spec.lists(&member);
    if !was_listed {
        spec.added.get_or_insert_default().0.push(base.name.clone());
    }
    spec.exclude.0.retain(|name| *name != base.name);
    spec.removed.0.retain(|name| *name != base.name);
    let set = |id: &Id, keys| Request::Set { id: id.clone(), kind: None, keys };
    let lists = [
        ("added", spec.added.write()),
        ("exclude", Names::write(&spec.exclude)),
        ("removed", Names::write(&spec.removed)),
    ];
    let keys = Table::from_iter(lists.map(|(key, names)| (key.to_owned(), names)));

    // Nothing is written to a bdev before it is known that no one else uses it.
    session.change(set(&id, keys.clone()), ChangeOptions::dry_run())?;
    // Another disk may have taken the member's place at the same path.
    let has_left = |it: &pmem_raid::MemberStatus| {
        use MemberState::{Failed, Foreign, Missing, Replaced};
        it.name == member && matches!(it.state, Failed | Foreign | Missing | Replaced)
    };
    let members = array.status().members;
    let is_known = members.iter().any(|it| it.name == member);
    if members.iter().any(has_left) || was_listed && !is_known {
        let detach = || if is_known { array.detach(&member).map_err(problem) } else { Ok(()) };
        session.reopen(&base, &id, detach).map_err(|problem| problem.of(&id))?;
    }
    let is_taken = || {
        let serves = |m: &pmem_raid::MemberStatus| m.name == member && m.note.is_none();
        array.status().members.iter().any(serves)
    };
    let was_running = engine.instance(&base).is_some();
    if !was_running {
        // The array takes a member by itself when its bdev is back, if it can.
        session.change(set(&base, Table::new()), ChangeOptions::default())?;
    }
    if was_running || !is_taken() {
        let resource = engine.declared().topology.find(&id)?.clone();
        let mut cx = engine.context(&id, &resource);
        cx.instances.extend(engine.instance(&base).map(|instance| (base.clone(), instance)));
        array.add(spec.member(&cx, &base.name), force).map_err(|error| problem(error).of(&id))?;
    }
    if let Err(error) = session.change(set(&id, keys), ChangeOptions::default()) {
        if !was_listed {
            // The member would be gone after a restart. Each call fails only if there is nothing to undo.
            let _ = (array.fail(&member), array.remove(&member));
        }
        return Err(error);
    }
    let job = Rebuild::follow(&engine, &id, &array, &member)?;
    Ok(report_with_job(&engine, id, job))
}
