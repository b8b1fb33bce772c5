//! The `bdev_lvol_*` methods of a volume store, which is a pool.

use bdev::SetupIo;
use control_api::text::list;
use engine::topology::{Id, Name, Problem};
use engine::{Engine, Session};
use lvol::Pool;
use resources::bdev::crypt;
use resources::pool::image;
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::invalid;
use super::{Args, Call, Draft, MethodKind, Reply, Spdk, qos, refusal, volumes};

/// The limits of a pool.
const CLUSTER_SIZES: (u64, u64) = (16 << 10, 64 << 20);
const FEWEST_CLUSTERS: u64 = 16;

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "bdev_lvol_create_lvstore",
        "bdev_name lvs_name cluster_sz",
        MethodKind::Act(create, Some(|draft, args| declare(draft, args).map(|_| Json::Null))),
    )
    .ignoring("clear_method num_md_pages_per_cluster_ratio md_page_size"),
    Call::new("bdev_lvol_get_lvstores", "lvs_name uuid", MethodKind::Query(get_stores)),
    Call::new("bdev_lvol_grow_lvstore", "lvs_name uuid", MethodKind::Edit(grow)),
    Call::new("bdev_lvol_rename_lvstore", "old_name new_name", MethodKind::Act(rename, None)),
    Call::new("bdev_lvol_delete_lvstore", "lvs_name uuid", MethodKind::Act(delete, None)),
];

pub(super) fn named(draft: &Draft, args: &Args) -> Result<Id, Error> {
    let store = draft.store(args.optional_text("lvs_name")?, args.optional_text("uuid")?)?;
    store.ok_or_else(|| invalid("lvs_name", "is missing", "give it, or \"uuid\""))
}

/// A handle that keeps the pool open, so only for a change that has locked the pool.
pub(super) fn open(draft: &Draft, id: &Id) -> Result<Pool, Error> {
    let failed = || Problem::new("the pool has failed", "see `status`").of(id).into();
    draft.with_pool(id, Pool::clone).ok_or_else(failed)
}

fn declare(draft: &mut Draft, args: &Args) -> Result<Id, Error> {
    let (id, base) =
        (section::POOL.id(&args.name("lvs_name")?), draft.bdev(args.text("bdev_name")?)?);
    let cluster_size = match (args.amount("cluster_sz", 1)?, draft.saved.resources.get(&id)) {
        // The pool keeps the size that it was made with, though its base may have grown since.
        (Some(_), Some(saved)) if !draft.topology.is_volatile(&base) => {
            json!(saved.write().get("cluster_size"))
        }
        (asked, _) => json!(asked.map(|asked| nearest_cluster_size(asked, draft.size(&base)))),
    };
    let spec = json!({ "base": base.name.as_str(), "cluster_size": cluster_size });
    draft.create(&id, spec).map(|()| id)
}

/// SPDK takes smaller clusters than a pool does, and fewer of them. A guest sees no difference.
fn nearest_cluster_size(asked: u64, base_size: Option<u64>) -> u64 {
    if !asked.is_power_of_two() {
        return asked;
    }
    let fitting = base_size.and_then(|size| (size / FEWEST_CLUSTERS).checked_ilog2());
    let (least, most) = CLUSTER_SIZES;
    fitting.map_or(asked, |power| asked.min(1 << power)).clamp(least, most)
}

/// A pool that is there already is opened, and its volumes get bdevs, as when SPDK examines one.
fn create(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let id = spdk.edit(session, |draft| declare(draft, args))?;
    spdk.edit(session, |draft| {
        let mut found = draft.volumes().to_vec();
        found.retain(|volume| volume.store == id && !image::is_staging_volume(&volume.it.name));
        for volume in found {
            let name = Name::new(&volume.it.name)?;
            volumes::declare(draft, &id, &name, Some(volume.it.size), None)?;
        }
        Ok(draft.store_uuid(&id).into())
    })
}

fn get_stores(draft: &Draft, args: &Args) -> Reply {
    let chosen = draft.store(args.optional_text("lvs_name")?, args.optional_text("uuid")?)?;
    let stores =
        draft.each(section::POOL).filter(|(id, _)| chosen.as_ref().is_none_or(|it| it == *id));
    let described = stores.filter_map(|(id, resource)| {
        let base = resource.uses().pop()?.base;
        let (uuid, cluster, usage) =
            draft.with_pool(id, |pool| (pool.uuid(), pool.cluster_size(), pool.usage()))?;
        Some(json!({
            "uuid": uuid.to_string(),
            "name": id.name.as_str(),
            "base_bdev": draft.spdk_name(&base),
            "total_data_clusters": (usage.size - usage.metadata) / cluster,
            "free_clusters": usage.free / cluster,
            "block_size": draft.running(&base)?.info().block_size().bytes(),
            "cluster_size": cluster,
        }))
    });
    Ok(described.collect())
}

fn grow(draft: &mut Draft, args: &Args) -> Reply {
    draft.set(&named(draft, args)?, json!({}))?;
    Ok(true.into())
}

/// The bdevs of a store's volumes, if nothing stands on them.
fn idle_volumes(draft: &Draft, id: &Id) -> Result<Vec<Id>, Error> {
    let users = draft.topology.users();
    let bdevs = users.get(id).cloned().unwrap_or_default();
    let above: Vec<_> = bdevs.iter().filter_map(|bdev| users.get(bdev)).flatten().collect();
    if above.is_empty() {
        return Ok(bdevs.into_iter().cloned().collect());
    }
    let cause = format!("its volumes are in use by {}", list(above));
    Err(refusal(Errno::BUSY, Problem::new(cause, "detach or delete those first").of(id)))
}

/// A pool's name is only in the topology, so it is closed and opened under the other.
fn rename(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let (engine, new) = (session.engine(), section::POOL.id(&args.name("new_name")?));
    spdk.lock(session, |draft| {
        Ok(Vec::from_iter(draft.store(Some(args.text("old_name")?), None)?))
    })?;
    let before = Draft::of(spdk, &engine);
    let Some(old) = before.store(Some(args.text("old_name")?), None)?.filter(|old| *old != new)
    else {
        return Ok(true.into());
    };
    let bdevs = idle_volumes(&before, &old)?;
    let reopen = |draft: &mut Draft, store: &Id| {
        draft.create(store, before.spec(&old))?;
        for bdev in &bdevs {
            let own = bdev.name.as_str().strip_prefix(&super::names::alias(&old.name, ""));
            let name = own.map(|own| Name::new(&super::names::alias(&store.name, own)));
            let id = name.transpose()?.map_or(bdev.clone(), |name| section::BDEV.id(&name));
            let mut spec = before.spec(bdev);
            spec["pool"] = store.name.as_str().into();
            spec["volume"] = before.place(bdev).map(|(_, volume)| volume).into();
            draft.create(&id, spec)?;
            let limit = qos::group_of(bdev).filter(|group| before.has(group));
            if let Some((from, to)) = limit.zip(qos::group_of(&id)) {
                draft.create(&to, before.spec(&from))?;
            }
        }
        Ok(Json::from(true))
    };
    let mut trial = before.clone();
    trial.remove([old.clone()])?;
    reopen(&mut trial, &new)?;

    spdk.edit(session, |draft| draft.remove([old.clone()]))?;
    let renamed = spdk.edit(session, |draft| reopen(draft, &new));
    renamed.inspect_err(|_| drop(spdk.edit(session, |draft| reopen(draft, &old))))
}

/// As in SPDK, this destroys every volume, and leaves a base that can be put to any use.
fn delete(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    spdk.lock(session, |draft| Ok(draft.with_direct_bases(named(draft, args)?)))?;
    let bases = spdk.edit(session, |draft| {
        let id = named(draft, args)?;
        idle_volumes(draft, &id)?;
        // The base of a pool that has failed may hold something else.
        open(draft, &id)?;
        let bases = draft.topology.resources[&id].uses();
        draft.remove([id]).map(|()| bases)
    })?;
    bases.iter().try_for_each(|used| wipe(session, &used.base))?;
    Ok(true.into())
}

/// Erases a bdev that nothing uses. The caller has locked it, so nothing can begin to.
pub(super) fn wipe(engine: &Engine, id: &Id) -> Result<(), Problem> {
    engine.check_released(id)?;
    let running = engine.instance(id).and_then(|instance| instance.running.bdev());
    let mut bdev = running.ok_or_else(|| engine.why_not_running(id).of(id))?;
    while let Some(stored) = bdev.ciphertext() {
        bdev = stored;
    }
    let size = bdev.info().size();
    let wiped = SetupIo::new(bdev).and_then(|mut bdev| bdev.zero(0..size));
    let stack = engine.declared().topology.with_bases(&[id.clone()].into());
    stack.iter().filter_map(|id| engine.instance(id)).for_each(|it| crypt::note_wiped(&it));
    wiped.map_err(|error| {
        Problem::new(format_args!("cannot erase the bdev: {error}"), "check its storage").of(id)
    })
}
