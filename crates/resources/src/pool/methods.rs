//! The `lvol_*` methods and `fsck`. A pool keeps its own list of volumes, and these keep the bdevs
//! that stand for them in step with it.

use crate::section;
use control_api::methods::lvol as api;
use control_api::methods::lvol::{
    CloneParams, FsckParams, FsckResult, ListParams, RenameParams, ResizeParams, RevertParams,
    SnapshotParams, VolumeInfo, VolumeParams,
};
use std::time::SystemTime;

use bdev::Bdev;
use lvol::{Provisioning, Volume};

use super::lookup::{Found, Pools};
use crate::Methods;
use crate::bdev::lvol::LvolSpec;
use control_api::Action;
use control_api::text::list;
use control_api::{Change, Outcome};
use engine::Engine;
use engine::topology::size::Size;
use engine::topology::spec::Table;
use engine::topology::value::Value;
use engine::topology::{Id, Name, Problem};
use engine::{ChangeError, Request};
use engine::{ChangeOptions, Session};

pub(crate) fn register(methods: &mut impl Methods) {
    methods.query(api::LIST, list_volumes);
    methods.change(api::SNAPSHOT, snapshot);
    methods.change(api::CLONE, clone);
    methods.change(api::REVERT, revert);
    methods.change(api::INFLATE, inflate);
    methods.change(api::RENAME, rename);
    methods.change(api::RESIZE, resize);
    methods.change(api::DELETE, delete);
    methods.change(api::FSCK, fsck);
}

/// Finds a volume, and locks its pool.
fn find(session: &mut Session, pool: Option<&str>, name: &str) -> Result<Found, Problem> {
    let pool_name = Pools::of(session, pool)?.find(name)?.pool_name;
    session.lock([section::POOL.id(&pool_name)])?;
    let found = Pools::of(session, pool)?.find(name)?;
    session.lock([section::POOL.id(&found.pool_name)])?;
    Ok(found)
}

/// A change of a volume, as it is logged and reported.
fn changed(action: Action, volume: &Found, keys: &[&str]) -> Change {
    let keys: Vec<_> = keys.iter().map(|&key| key.to_owned()).collect();
    let change = Change::new(action, volume, &keys);
    tracing::info!("{}", control_api::text::printable(&change));
    change
}

fn outcome(changes: impl IntoIterator<Item = Change>, then: Option<Outcome>) -> Outcome {
    let mut outcome = then.unwrap_or(Outcome { changes: Vec::new(), warnings: Vec::new() });
    outcome.changes.splice(..0, changes);
    outcome
}

fn set(session: &mut Session, id: &Id, keys: Table) -> Result<Outcome, ChangeError> {
    session.change(Request::Set { id: id.clone(), kind: None, keys }, ChangeOptions::default())
}

/// Brings a volume's bdev in line with its name and size.
fn follow(
    session: &mut Session,
    volume: &Found,
    name: &Name,
) -> Result<Option<Outcome>, ChangeError> {
    let Some(id) = &volume.bdev else { return Ok(None) };
    let size =
        Size(volume.pool.volume(name.as_str()).map_err(crate::pool::pool_problem)?.info().size());
    let resource = session.declared().topology.find(id)?.clone();
    let spec = resource.spec::<LvolSpec>();
    // Without the key, a bdev keeps the volume that it has.
    let name = spec.is_some_and(|it| it.volume_name(id) != name.as_str()).then(|| name.clone());
    let size = spec.and_then(|it| it.size).map(|it| it.max(size));
    let keys = Table::from_iter([("volume".into(), name.write()), ("size".into(), size.write())]);
    set(session, id, keys).map(Some)
}

fn list_volumes(engine: &Engine, params: ListParams) -> Result<Vec<VolumeInfo>, ChangeError> {
    let ListParams { pool } = params;
    let pools = Pools::of(engine, pool.as_deref())?;
    let bdevs = pools.bdevs();
    let entry = |pool: &Name, volume: Volume| {
        let it = volume.describe();
        let kind = match it.provisioning {
            None => "snapshot",
            Some(Provisioning::Thick) => "thick",
            Some(_) => "thin",
        };
        VolumeInfo {
            pool: pool.as_str().to_owned(),
            bdev: bdevs.get(&(pool, &it.name)).map(|id| id.name.as_str().to_owned()),
            name: it.name,
            uuid: it.uuid.to_string(),
            kind: kind.to_owned(),
            size: it.size,
            allocated: it.allocated,
            exclusive: volume.exclusive(),
            parent: it.parent,
            source: it.source,
            created: it.created.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_secs()),
            in_use: it.in_use,
            held: it.held,
            damage: it.damage,
        }
    };
    let all =
        pools.each().flat_map(|(name, pool)| pool.volumes().into_iter().map(move |it| (name, it)));
    Ok(all.map(|(pool, volume)| entry(pool, volume)).collect())
}

fn snapshot(session: &mut Session, params: SnapshotParams) -> Result<Outcome, ChangeError> {
    let SnapshotParams { snapshots, pool } = params;
    let pools = Pools::of(session, pool.as_deref())?;
    let first = snapshots.first().ok_or_else(|| Problem::new("no volume is named", "name one"))?;
    let (first, mut volumes) = (pools.find(&first.volume)?, Vec::new());
    for wanted in &snapshots {
        Name::new(&wanted.name)?;
        volumes.push(pools.find_beside(&first, &wanted.volume)?);
    }
    let pairs =
        volumes.iter().zip(&snapshots).map(|(volume, wanted)| (&*volume.name, &*wanted.name));
    first.pool.snapshot(&pairs.collect::<Vec<_>>()).map_err(crate::pool::pool_problem)?;
    let taken =
        volumes.into_iter().zip(snapshots).map(|(it, wanted)| Found { name: wanted.name, ..it });
    Ok(outcome(taken.map(|snapshot| changed(Action::Create, &snapshot, &[])), None))
}

fn clone(session: &mut Session, params: CloneParams) -> Result<Outcome, ChangeError> {
    let CloneParams { snapshot, name, thick, pool } = params;
    let (origin, id) =
        (find(session, pool.as_deref(), &snapshot)?, section::BDEV.id(&Name::new(&name)?));
    let keys = Table::from_iter([
        ("kind".into(), "lvol".into()),
        ("pool".into(), origin.pool_name.write()),
    ]);
    let declare = || Request::Create { id: id.clone(), keys: keys.clone() };
    session.change(declare(), ChangeOptions::dry_run())?;

    let how = if thick { Provisioning::Thick } else { Provisioning::Thin };
    origin.pool.create_clone(&origin.name, &name, how).map_err(crate::pool::pool_problem)?;
    // If it cannot be deleted either, the pool has failed and says so.
    let declared = session.change(declare(), ChangeOptions::default());
    let declared = declared.inspect_err(|_| drop(origin.pool.delete(&name)))?;
    Ok(outcome([changed(Action::Create, &Found { name, ..origin }, &[])], Some(declared)))
}

fn revert(session: &mut Session, params: RevertParams) -> Result<Outcome, ChangeError> {
    let RevertParams { volume, snapshot, pool } = params;
    let pools = Pools::of(session, pool.as_deref())?;
    let volume = pools.find(&volume)?;
    let snapshot = pools.find_beside(&volume, &snapshot)?;
    // A paused VM has no queue running, but still counts on what its disk holds.
    let above = pools.topology.with_users(&volume.bdev.iter().cloned().collect());
    drop(pools);
    let is_attached = |id: &&Id| session.instance(id).is_some_and(|it| it.running.is_connected());
    if let Some(device) = above.iter().find(is_attached) {
        let cause = format!("a VM is attached to {volume}, through {device}");
        return Err(Problem::new(cause, "stop the VM first").into());
    }
    volume.pool.revert(&volume.name, &snapshot.name).map_err(crate::pool::pool_problem)?;
    // It may have grown, which what stands on it has to take up.
    let grown =
        Name::new(&volume.name).ok().and_then(|name| follow(session, &volume, &name).ok()?);
    Ok(outcome([changed(Action::Update, &volume, &["data"])], grown))
}

fn inflate(session: &mut Session, params: VolumeParams) -> Result<Outcome, ChangeError> {
    let VolumeParams { volume, pool } = params;
    let volume = find(session, pool.as_deref(), &volume)?;
    volume.pool.inflate(&volume.name).map_err(crate::pool::pool_problem)?;
    Ok(outcome([changed(Action::Update, &volume, &["parent"])], None))
}

/// A bdev keeps its own name, which devices and topology files know it by. It finds its volume by
/// UUID, so a kill between the two steps does no harm, and the same command then finishes the job.
fn rename(session: &mut Session, params: RenameParams) -> Result<Outcome, ChangeError> {
    let RenameParams { volume, name, pool } = params;
    let (volume, new_name) = (find(session, pool.as_deref(), &volume)?, Name::new(&name)?);
    if volume.name != name {
        volume.pool.rename(&volume.name, &name).map_err(crate::pool::pool_problem)?;
    }
    let followed = follow(session, &volume, &new_name);
    let followed = followed.inspect_err(|_| drop(volume.pool.rename(&name, &volume.name)))?;
    Ok(outcome([changed(Action::Update, &volume, &["name"])], followed))
}

fn resize(session: &mut Session, params: ResizeParams) -> Result<Outcome, ChangeError> {
    let ResizeParams { volume, size, pool } = params;
    let size = Size::read(&size, None)
        .map_err(|problem| ChangeError::Invalid(problem.under("size").into()))?;
    let volume = find(session, pool.as_deref(), &volume)?;
    if let Some(id) = &volume.bdev {
        return set(session, id, Table::from_iter([("size".into(), size.write())]));
    }
    volume.pool.resize(&volume.name, size.0).map_err(crate::pool::pool_problem)?;
    Ok(outcome([changed(Action::Update, &volume, &["size"])], None))
}

/// The bdev goes first, so that a crash between the two leaves a volume and no bdev without one.
fn delete(session: &mut Session, params: VolumeParams) -> Result<Outcome, ChangeError> {
    let VolumeParams { volume, pool } = params;
    let volume = find(session, pool.as_deref(), &volume)?;
    volume.pool.check_deletion().map_err(crate::pool::pool_problem)?;
    let undeclare =
        |id| session.change(Request::Delete { id, kind: None }, ChangeOptions::default());
    let undeclared = volume.bdev.clone().map(undeclare).transpose()?;
    volume.pool.delete(&volume.name).map_err(crate::pool::pool_problem)?;
    Ok(outcome([changed(Action::Delete, &volume, &[])], undeclared))
}

fn fsck(session: &mut Session, params: FsckParams) -> Result<FsckResult, ChangeError> {
    let FsckParams { bdev } = params;
    let (engine, id) = (session, section::BDEV.id(&Name::new(&bdev)?));
    let topology = engine.declared().topology.clone();
    topology.find(&id)?;
    let mut users = topology.with_users(&[id.clone()].into());
    users.retain(|user| *user != id && engine.instance(user).is_some());
    if !users.is_empty() {
        let cause = format!("it is in use by {}", list(users));
        return Err(Problem::new(cause, "delete those first, which removes no data")
            .of(&id)
            .into());
    }
    let base = engine.instance(&id).and_then(|instance| instance.running.bdev());
    let base = base.ok_or_else(|| Problem::new("it has failed", "see `status`").of(&id))?;
    Ok(check(&*base).map_err(|problem| problem.of(&id))?)
}

/// Checks the pool on `base`, and changes nothing.
pub fn check(base: &dyn Bdev) -> Result<FsckResult, Problem> {
    let remedy = "name the file, device or bdev that is the pool's own base";
    let found = lvol::check(base).map_err(|error| match error {
        lvol::Error::Occupied(what) => Problem::new(format_args!("it holds {what}"), remedy),
        lvol::Error::Blank => Problem::new("it is blank, and holds no pool", remedy),
        error => crate::pool::pool_problem(error),
    })?;
    let lvol::Findings { uuid, size, used, volumes, problems, .. } = found;
    Ok(FsckResult { uuid: uuid.to_string(), size, used, volumes, problems })
}
