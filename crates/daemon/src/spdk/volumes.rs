//! The `bdev_lvol_*` methods of a volume. As in SPDK, each volume and snapshot has a bdev.

use engine::Session;
use engine::topology::{Id, Name};
use lvol::{Pool, Provisioning};
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::MIB;
use super::names::{Lvol, alias};
use super::{Args, Call, Draft, MethodKind, Reply, Spdk, bdevs, examine, refusal, stores};

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "bdev_lvol_create",
        "lvol_name size_in_mib size thin_provision lvs_name uuid",
        MethodKind::Act(create, Some(|draft, args| declare_new(draft, args).map(|_| Json::Null))),
    )
    .ignoring("clear_method"),
    Call::new(
        "bdev_lvol_snapshot",
        "lvol_name snapshot_name",
        MethodKind::Act(
            snapshot,
            Some(|it, args| declare_copy(it, args, "lvol_name", "snapshot_name")),
        ),
    ),
    Call::new(
        "bdev_lvol_clone",
        "snapshot_name clone_name",
        MethodKind::Act(
            clone,
            Some(|it, args| declare_copy(it, args, "snapshot_name", "clone_name")),
        ),
    ),
    Call::new("bdev_lvol_rename", "old_name new_name", MethodKind::Act(rename, None)),
    Call::new("bdev_lvol_resize", "name size_in_mib size", MethodKind::Edit(resize)),
    Call::new("bdev_lvol_inflate", "name", MethodKind::Act(inflate, None)),
    Call::new("bdev_lvol_decouple_parent", "name", MethodKind::Act(decouple, None)),
    Call::new("bdev_lvol_delete", "name", MethodKind::Act(delete, None)),
    Call::new("bdev_lvol_get_lvols", "lvs_name lvs_uuid", MethodKind::Query(get_volumes)),
];

fn refused(error: lvol::Error) -> Error {
    let errno = match error {
        lvol::Error::NameTaken(_) => Errno::EXIST,
        lvol::Error::NoSpace(_) => Errno::NOSPC,
        lvol::Error::InUse(_) => Errno::BUSY,
        _ => return resources::pool::pool_problem(error).into(),
    };
    refusal(errno, resources::pool::pool_problem(error))
}

/// Declares the bdev of a volume. With a size, a volume that the pool lacks is made blank.
pub(super) fn declare(
    draft: &mut Draft,
    store: &Id,
    volume: &Name,
    size: Option<u64>,
    thick: Option<bool>,
) -> Result<Id, Error> {
    let (pool, volume) = (store.name.as_str(), volume.as_str());
    let alias = alias(&store.name, volume);
    if draft.bdev(&alias).is_ok() {
        return Err(refused(lvol::Error::NameTaken(volume.to_owned())));
    }
    // A volume that was renamed may have left its bdev with that name.
    let spell = |number| if number == 0 { alias.clone() } else { format!("{alias}~{number}") };
    let id = section::BDEV.id(&bdevs::free_name(draft, spell)?);
    let spec =
        json!({ "kind": "lvol", "pool": pool, "volume": volume, "size": size, "thick": thick });
    draft.create(&id, spec).map(|()| id)
}

/// The size that a call asks for. Older releases of SPDK gave it in bytes.
fn size(args: &Args) -> Result<u64, Error> {
    args.amount("size", 1)?.map_or_else(|| args.required_amount("size_in_mib", MIB), Ok)
}

fn declare_new(draft: &mut Draft, args: &Args) -> Result<Id, Error> {
    let (store, name) = (stores::named(draft, args)?, args.name("lvol_name")?);
    // A spec would take up a volume of that name, with someone else's data.
    if draft.with_pool(&store, |pool| pool.volume(name.as_str()).is_ok()) == Some(true) {
        return Err(refused(lvol::Error::NameTaken(name.as_str().to_owned())));
    }
    let thick = (!args.flag("thin_provision")?).then_some(true);
    declare(draft, &store, &name, Some(size(args)?), thick)
}

fn create(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let id = spdk.edit(session, |draft| declare_new(draft, args))?;
    Ok(Draft::of(spdk, session).uuid(&id).into())
}

/// A file is run at each start, so there a snapshot or clone must be in its pool already. In a pool
/// that starts empty, it is as blank as its origin.
fn declare_copy(draft: &mut Draft, args: &Args, origin: &str, name: &str) -> Reply {
    let origin = draft.bdev_of_kind(args.text(origin)?, "lvol")?;
    let store = draft.place(&origin).map_or(origin.clone(), |(pool, _)| section::POOL.id(pool));
    let size = examine::starts_empty(draft, &store).then(|| draft.spec(&origin)["size"].take());
    let size = size.map(|size| super::describe::bytes(&size));
    declare(draft, &store, &args.name(name)?, size, None).map(|_| Json::Null)
}

/// Locks the pool of the volume `name`.
fn lock_store(spdk: &Spdk, session: &mut Session, name: &str) -> Result<(), Error> {
    spdk.lock(session, |draft| Ok(vec![draft.volume(name)?.store]))
}

/// Has `make` add the volume `name` to the pool of `origin`, and gives it a bdev.
fn copy(
    spdk: &Spdk,
    session: &mut Session,
    (origin, name): (&str, Name),
    make: fn(&Pool, &str, &str) -> Result<(), lvol::Error>,
) -> Reply {
    lock_store(spdk, session, origin)?;
    let mut made = None;
    let id = spdk.edit(session, |draft| {
        let Lvol { store, it, .. } = draft.volume(origin)?;
        let size = draft.topology.is_volatile(&store).then_some(it.size);
        let (id, pool) = (declare(draft, &store, &name, size, None)?, stores::open(draft, &store)?);
        make(&pool, &it.name, name.as_str()).map_err(refused)?;
        made = Some(pool);
        Ok(id)
    });
    // If the new volume cannot be deleted either, the pool has failed and says so.
    let id = id.inspect_err(|_| drop(made.map(|pool| pool.delete(name.as_str()))))?;
    Ok(Draft::of(spdk, session).uuid(&id).into())
}

fn snapshot(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let names = (args.text("lvol_name")?, args.name("snapshot_name")?);
    copy(spdk, session, names, |pool, volume, name| pool.snapshot(&[(volume, name)]))
}

fn clone(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let names = (args.text("snapshot_name")?, args.name("clone_name")?);
    copy(spdk, session, names, |pool, snapshot, name| {
        pool.create_clone(snapshot, name, Provisioning::Thin).map(drop)
    })
}

fn rename(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let (name, mut renamed) = (args.name("new_name")?, None);
    lock_store(spdk, session, args.text("old_name")?)?;
    let followed = spdk.edit(session, |draft| {
        let Lvol { store, it, bdev } = draft.volume(args.text("old_name")?)?;
        if it.name != name.as_str() {
            let pool = stores::open(draft, &store)?;
            pool.rename(&it.name, name.as_str()).map_err(refused)?;
            renamed = Some((pool, it.name));
        }
        bdev.map_or(Ok(()), |id| draft.set(&id, json!({ "volume": name.as_str() })))
    });
    followed.inspect_err(|_| drop(renamed.map(|(pool, old)| pool.rename(name.as_str(), &old))))?;
    Ok(true.into())
}

fn resize(draft: &mut Draft, args: &Args) -> Reply {
    let id = draft.bdev_of_kind(args.text("name")?, "lvol")?;
    draft.set(&id, json!({ "size": size(args)? }))?;
    Ok(true.into())
}

/// SPDK copies only what the parent itself holds. Here, all that is shared is copied.
fn decouple(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let draft = Draft::of(spdk, session);
    let Lvol { store, it, .. } = draft.volume(args.text("name")?)?;
    drop(draft);
    session.lock_shared([store.clone()])?;
    let volume =
        stores::open(&Draft::of(spdk, session), &store)?.volume(&it.name).map_err(refused)?;
    // The job would refuse this too, but without SPDK's error number.
    lvol::Inflation::new(&volume).map_err(refused)?;
    let job = resources::pool::start_inflate(session, &store, &volume, None)?;
    session.complete_with(job);
    Ok(true.into())
}

fn inflate(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    spdk.edit(session, |draft| {
        let id = draft.bdev_of_kind(args.text("name")?, "lvol")?;
        draft.set(&id, json!({ "thick": true }))
    })?;
    decouple(spdk, session, args)
}

/// The bdev goes first, so that a crash between the two leaves no bdev without a volume.
fn delete(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    lock_store(spdk, session, args.text("name")?)?;
    let (pool, name) = spdk.edit(session, |draft| {
        let Lvol { store, it, bdev } = draft.volume(args.text("name")?)?;
        let pool = stores::open(draft, &store)?;
        draft.remove(bdev).map(|()| (pool, it.name))
    })?;
    pool.delete(&name).map_err(refused)?;
    tracing::info!("deleted volume {name:?}");
    Ok(true.into())
}

fn clusters(draft: &Draft, volume: &Lvol) -> Option<u64> {
    let is_thick = volume.it.provisioning == Some(Provisioning::Thick);
    let bytes = if is_thick { volume.it.size } else { volume.it.allocated };
    draft.with_pool(&volume.store, |pool| bytes.div_ceil(pool.cluster_size()))
}

fn get_volumes(draft: &Draft, args: &Args) -> Reply {
    let chosen = draft.store(args.optional_text("lvs_name")?, args.optional_text("lvs_uuid")?)?;
    let describe = |volume @ Lvol { store, it, .. }: &Lvol| {
        json!({
            "alias": volume.alias(),
            "uuid": it.uuid.to_string(),
            "name": it.name,
            "is_thin_provisioned": it.provisioning != Some(Provisioning::Thick),
            "is_snapshot": volume.is_snapshot(),
            "is_clone": it.parent.is_some(),
            "is_esnap_clone": false,
            "is_degraded": it.damage.is_some(),
            "num_allocated_clusters": clusters(draft, volume),
            "lvs": { "name": store.name.as_str(), "uuid": draft.store_uuid(store) },
        })
    };
    let is_chosen = |volume: &&Lvol| chosen.as_ref().is_none_or(|store| *store == volume.store);
    Ok(draft.volumes().iter().filter(is_chosen).map(describe).collect())
}

/// A volume's part of `bdev_get_bdevs`.
pub(super) fn describe(draft: &Draft, id: &Id) -> Option<Json> {
    let volume @ Lvol { store, it, .. } =
        draft.volumes().iter().find(|volume| volume.bdev.as_ref() == Some(id))?;
    let mut described = json!({
        "lvol_store_uuid": draft.store_uuid(store),
        "base_bdev": draft.spdk_name(&draft.topology.resources[store].uses().pop()?.base),
        "thin_provision": it.provisioning != Some(Provisioning::Thick),
        "num_allocated_clusters": clusters(draft, volume),
        "snapshot": volume.is_snapshot(),
        "clone": it.parent.is_some(),
        "esnap_clone": false,
    });
    if let Some(parent) = &it.parent {
        described["base_snapshot"] = parent.as_str().into();
    }
    if volume.is_snapshot() {
        let is_child = |c: &&Lvol| c.store == *store && c.it.parent.as_ref() == Some(&it.name);
        described["clones"] =
            draft.volumes().iter().filter(is_child).map(|c| &*c.it.name).collect();
    }
    Some(described)
}
