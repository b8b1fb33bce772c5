//! The `lvol_*` methods and `fsck`. A pool keeps its own list of volumes, and these keep the bdevs
//! that stand for them in step with it.

use std::time::SystemTime;

use bdev::Bdev;
use control_api::methods::lvol::{
    self as api, CloneParams, FsckParams, FsckResult, InflateParams, ListParams, RenameParams,
    ResizeParams, RevertParams, SnapshotParams, VolumeInfo, VolumeParams,
};
use control_api::text::list;
use control_api::{Action, Change, Outcome};
use engine::topology::size::Size;
use engine::topology::spec::Table;
use engine::topology::value::Value;
use engine::topology::{Id, Name, Problem};
use engine::{ChangeError, ChangeOptions, Engine, Request, Session};
use lvol::{Provisioning, Volume};

use super::lookup::{Found, Lock, Pools, find_locked};
use super::{pool_problem, start_inflate};
use crate::bdev::lvol::LvolSpec;
use crate::{Methods, section};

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

/// A change of a volume, as it is logged and reported.
fn changed(action: Action, volume: &Found, keys: &[&str]) -> Change {
    let keys: Vec<_> = keys.iter().map(|&key| key.to_owned()).collect();
    let change = Change::new(action, volume, &keys);
    tracing::info!("{}", control_api::text::printable(&change));
    change
}

fn outcome(changes: impl IntoIterator<Item = Change>, then: Option<Outcome>) -> Outcome {
    let mut outcome = then.unwrap_or_default();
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
    let size = Size(volume.pool.volume(name.as_str()).map_err(pool_problem)?.info().size());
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
    let entry = |pool: &Name, volume: Volume, bdev: Option<Id>| {
        let it = volume.describe();
        let kind = match it.provisioning {
            None => "snapshot",
            Some(Provisioning::Thick) => "thick",
            Some(_) => "thin",
        };
        VolumeInfo {
            pool: pool.as_str().to_owned(),
            bdev: bdev.map(|id| id.name.as_str().to_owned()),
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
    let mut entries = Vec::new();
    for (id, pool) in pools.each() {
        let idle = pools.idle_bdevs(id);
        for volume in pool.volumes() {
            let bdev =
                pool.server_of(&volume).or_else(|| idle.get(&*volume.name()).copied().cloned());
            entries.push(entry(&id.name, volume, bdev));
        }
    }
    Ok(entries)
}

fn snapshot(session: &mut Session, params: SnapshotParams) -> Result<Outcome, ChangeError> {
    let SnapshotParams { snapshots, pool } = params;
    let first = snapshots.first().ok_or_else(|| Problem::new("no volume is named", "name one"))?;
    let first = find_locked(session, pool.as_deref(), &first.volume, Lock::Shared)?;
    let (pools, mut volumes) = (Pools::of(session, pool.as_deref())?, Vec::new());
    for wanted in &snapshots {
        Name::new(&wanted.name)?;
        volumes.push(pools.find_beside(&first, &wanted.volume)?);
    }
    let pairs =
        volumes.iter().zip(&snapshots).map(|(volume, wanted)| (&*volume.name, &*wanted.name));
    first.pool.snapshot(&pairs.collect::<Vec<_>>()).map_err(pool_problem)?;
    let taken =
        volumes.into_iter().zip(snapshots).map(|(it, wanted)| Found { name: wanted.name, ..it });
    Ok(outcome(taken.map(|snapshot| changed(Action::Create, &snapshot, &[])), None))
}

fn clone(session: &mut Session, params: CloneParams) -> Result<Outcome, ChangeError> {
    let CloneParams { snapshot, name, thick, pool } = params;
    let origin = find_locked(session, pool.as_deref(), &snapshot, Lock::Exclusive)?;
    let id = section::BDEV.id(&Name::new(&name)?);
    let keys = Table::from_iter([
        ("kind".into(), "lvol".into()),
        ("pool".into(), origin.pool_id.name.write()),
    ]);
    let declare = || Request::Create { id: id.clone(), keys: keys.clone() };
    session.change(declare(), ChangeOptions::dry_run())?;

    let how = if thick { Provisioning::Thick } else { Provisioning::Thin };
    origin.pool.create_clone(&origin.name, &name, how).map_err(pool_problem)?;
    // If the clone cannot be deleted either, the pool has failed and says so.
    let declared = session.change(declare(), ChangeOptions::default());
    let declared = declared.inspect_err(|_| drop(origin.pool.delete(&name)))?;
    Ok(outcome([changed(Action::Create, &Found { name, ..origin }, &[])], Some(declared)))
}

fn revert(session: &mut Session, params: RevertParams) -> Result<Outcome, ChangeError> {
    let RevertParams { volume, snapshot, pool } = params;
    let volume = find_locked(session, pool.as_deref(), &volume, Lock::Exclusive)?;
    let pools = Pools::of(session, pool.as_deref())?;
    let snapshot = pools.find_beside(&volume, &snapshot)?;
    // A paused VM has no queue running, but still counts on what its disk holds.
    let above = pools.declared.topology.with_users(&volume.bdev.iter().cloned().collect());
    drop(pools);
    let is_attached = |id: &&Id| session.instance(id).is_some_and(|it| it.running.is_connected());
    if let Some(device) = above.iter().find(is_attached) {
        let cause = format!("a VM is attached to {volume}, through {device}");
        return Err(Problem::new(cause, "stop the VM first").into());
    }
    volume.pool.revert(&volume.name, &snapshot.name).map_err(pool_problem)?;
    // The volume may have grown, and what stands on it must then grow too.
    let grown =
        Name::new(&volume.name).ok().and_then(|name| follow(session, &volume, &name).ok()?);
    Ok(outcome([changed(Action::Update, &volume, &["data"])], grown))
}

fn inflate(session: &mut Session, params: InflateParams) -> Result<Outcome, ChangeError> {
    let InflateParams { volume, pool, rate, detach } = params;
    let found = find_locked(session, pool.as_deref(), &volume, Lock::Shared)?;
    let job = start_inflate(session, &found.pool_id, &found.volume, rate.map(u64::from))?;
    if !detach {
        session.complete_with(job);
    }
    let change = Change::new(Action::Update, &found, &["parent".to_owned()]);
    Ok(Outcome { job: Some(job), ..outcome([change], None) })
}

/// A bdev keeps its own name, which devices and topology files know it by. It finds its volume by
/// UUID, so a kill between the two steps does no harm, and the same command then does the rest.
fn rename(session: &mut Session, params: RenameParams) -> Result<Outcome, ChangeError> {
    let RenameParams { volume, name, pool } = params;
    let (volume, new_name) =
        (find_locked(session, pool.as_deref(), &volume, Lock::Exclusive)?, Name::new(&name)?);
    if volume.name != name {
        volume.pool.rename(&volume.name, &name).map_err(pool_problem)?;
    }
    let followed = follow(session, &volume, &new_name);
    let followed = followed.inspect_err(|_| drop(volume.pool.rename(&name, &volume.name)))?;
    Ok(outcome([changed(Action::Update, &volume, &["name"])], followed))
}

fn resize(session: &mut Session, params: ResizeParams) -> Result<Outcome, ChangeError> {
    let ResizeParams { volume, size, pool } = params;
    let size = Size::read(&size, None)
        .map_err(|problem| ChangeError::Invalid(problem.under("size").into()))?;
    let volume = find_locked(session, pool.as_deref(), &volume, Lock::Exclusive)?;
    if let Some(id) = &volume.bdev {
        return set(session, id, Table::from_iter([("size".into(), size.write())]));
    }
    volume.pool.resize(&volume.name, size.0).map_err(pool_problem)?;
    Ok(outcome([changed(Action::Update, &volume, &["size"])], None))
}

/// The bdev goes first, so that a crash between the two leaves a volume and no bdev without one.
fn delete(session: &mut Session, params: VolumeParams) -> Result<Outcome, ChangeError> {
    let VolumeParams { volume, pool } = params;
    let volume = find_locked(session, pool.as_deref(), &volume, Lock::Exclusive)?;
    volume.pool.check_deletion().map_err(pool_problem)?;
    let undeclare =
        |id| session.change(Request::Delete { id, kind: None }, ChangeOptions::default());
    let undeclared = volume.bdev.clone().map(undeclare).transpose()?;
    volume.pool.delete(&volume.name).map_err(pool_problem)?;
    Ok(outcome([changed(Action::Delete, &volume, &[])], undeclared))
}

fn fsck(session: &mut Session, params: FsckParams) -> Result<FsckResult, ChangeError> {
    let FsckParams { bdev } = params;
    let id = section::BDEV.id(&Name::new(&bdev)?);
    session.declared().topology.find(&id)?;
    session.lock([id.clone()])?;
    let mut users = session.declared().topology.with_users(&[id.clone()].into());
    users.retain(|user| *user != id && session.instance(user).is_some());
    if !users.is_empty() {
        let cause = format!("it is in use by {}", list(users));
        return Err(Problem::new(cause, "delete those first, which removes no data")
            .of(&id)
            .into());
    }
    let base = session.instance(&id).and_then(|instance| instance.running.bdev());
    let base = base.ok_or_else(|| Problem::new("it has failed", "see `status`").of(&id))?;
    Ok(check(&*base).map_err(|problem| problem.of(&id))?)
}

/// Checks the pool on `base`, and changes nothing.
pub fn check(base: &dyn Bdev) -> Result<FsckResult, Problem> {
    let remedy = "name the file, device or bdev that is the pool's own base";
    let found = lvol::check(base).map_err(|error| match error {
        lvol::Error::Occupied(what) => Problem::new(format_args!("it holds {what}"), remedy),
        lvol::Error::Blank => Problem::new("it is blank, and holds no pool", remedy),
        error => pool_problem(error),
    })?;
    let lvol::Findings { uuid, size, used, volumes, problems, .. } = found;
    Ok(FsckResult { uuid: uuid.to_string(), size, used, volumes, problems })
}
