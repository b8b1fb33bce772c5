//! What `save_config` gets: calls that rebuild the whole topology.
//!
//! A resource is given in SPDK's own methods if replaying them yields exactly its spec. Otherwise,
//! as for a pool, a key's file or a port, it is given as our `apply`, so that nothing is lost.

use std::collections::BTreeSet;

use engine::topology::spec::Spec;
use engine::topology::{Id, Name};
use resources::section;
use serde_json::{Value as Json, json};

use super::args::MIB;
use super::describe::bytes;
use super::names::{Lvol, alias, no_such};
use super::{Args, Draft, Reply, bdevs, file, qos, raid, vhost};

pub(super) const APPLY: &str = "apply";

/// SPDK's subsystems, each of which depends on those before it.
const SUBSYSTEMS: [&str; 4] = ["bdev", "vhost_blk", "vhost_scsi", "vhost_target"];

pub(super) fn subsystems(_: &Draft, _: &Args) -> Reply {
    let entry = |(place, name): (usize, &&str)| {
        let needs = if *name == "vhost_scsi" { 1 } else { place };
        json!({ "subsystem": name, "depends_on": SUBSYSTEMS[..needs] })
    };
    Ok(SUBSYSTEMS.iter().enumerate().map(entry).collect())
}

fn call(method: &str, params: Json) -> Json {
    json!({ "method": method, "params": params })
}

pub(super) fn config(actual: &Draft, args: &Args) -> Reply {
    let name = args.text("name")?;
    if !SUBSYSTEMS.contains(&name) {
        return Err(no_such("subsystem", name, "see framework_get_subsystems"));
    }
    let stored = actual.each(section::BDEV).chain(actual.each(section::POOL));
    let stored = actual.topology.with_bases(&stored.map(|(id, _)| id.clone()).collect());
    let stage = |id: &Id| match id.section.key() {
        _ if stored.contains(id) => (0, "bdev"),
        "limit" => (1, "bdev"),
        "blk" => (2, "vhost_blk"),
        "scsi" => (3, "vhost_scsi"),
        _ => (4, "vhost_target"),
    };
    let mut order = actual.topology.bottom_up();
    order.sort_by_key(|(id, _)| stage(id));

    let (mut rebuilt, mut calls) = (Draft::blank(actual.spdk, None), Vec::new());
    for (id, resource) in order {
        if rebuilt.has(id) {
            continue;
        }
        let mut own = in_their_words(actual, id).unwrap_or_default();
        if !replay(actual, &mut rebuilt, &own) || !rebuilt.has(id) {
            rebuilt.topology.resources.insert(id.clone(), resource.clone());
            let topology = json!({ id.section.key(): { id.name.as_str(): resource.write() } });
            own = vec![call(APPLY, json!({ "topology": topology }))];
        }
        if id.section == section::POOL && actual.topology.is_volatile(id) {
            own.extend(history(actual, id));
        }
        calls.extend(own.into_iter().filter(|_| stage(id).1 == name));
    }
    let settings = actual.topology.settings.write();
    if name == "vhost_target" && !settings.is_empty() {
        calls.push(call(APPLY, json!({ "topology": settings })));
    }
    Ok(calls.into())
}

/// Makes the calls on `rebuilt`, if each spec that they write equals the one in `actual`.
fn replay(actual: &Draft, rebuilt: &mut Draft, calls: &[Json]) -> bool {
    let mut trial = rebuilt.clone();
    trial.named.clear();
    let is_exact = calls.iter().all(|call| file::run_call(&mut trial, call).is_ok())
        && trial.named.iter().all(|id| trial.spec(id) == actual.spec(id));
    if is_exact {
        *rebuilt = trial;
    }
    is_exact
}

/// SPDK's calls that come nearest to making `id`.
fn in_their_words(draft: &Draft, id: &Id) -> Option<Vec<Json>> {
    let (name, spec) = (id.name.as_str(), draft.spec(id));
    let bdev = |name: &str| Some(section::BDEV.id(&Name::new(name).ok()?));
    let lasting = |name: &Json| Some(draft.portable_name(&bdev(name.as_str()?)?));
    let in_blocks = |method| {
        let block = spec["block_size"].as_u64().unwrap_or(512);
        let blocks = bytes(&spec["size"]) / block;
        call(method, json!({ "name": name, "num_blocks": blocks, "block_size": block }))
    };
    let mut calls = vec![match (id.section.key(), spec["kind"].as_str()) {
        ("bdev", Some("ram")) => in_blocks("bdev_malloc_create"),
        ("bdev", Some("null")) => in_blocks("bdev_null_create"),
        ("bdev", Some("file")) => {
            let params = json!({
                "name": name,
                "filename": spec["path"],
                "block_size": spec["block_size"].as_u64().unwrap_or(0),
                "readonly": spec["read_only"] == true,
            });
            call("bdev_aio_create", params)
        }
        ("bdev", Some("split")) => {
            let (base, size) = (bdev(spec["base"].as_str()?)?, bytes(&spec["size"]));
            let exists =
                |n: &u64| bdev(&bdevs::split_name(&base, *n)).is_some_and(|it| draft.has(&it));
            let params = json!({
                "base_bdev": draft.portable_name(&base),
                "split_count": (0..).take_while(exists).count(),
                "split_size_mb": if size % MIB == 0 { size / MIB } else { 0 },
            });
            call("bdev_split_create", params)
        }
        ("bdev", Some("raid")) => {
            let params = json!({
                "name": name,
                "raid_level": raid::their_level(spec["level"].as_str()?),
                "strip_size_kb": bytes(&spec["stripe"]) / 1024,
                "base_bdevs": Vec::from_iter(spec["members"].as_array()?.iter().map(lasting)),
            });
            call("bdev_raid_create", params)
        }
        ("limit", _) => {
            let bdev = bdev(name.strip_prefix(qos::PREFIX)?)?;
            let mut params = qos::limits(draft, &bdev);
            params["name"] = draft.portable_name(&bdev).into();
            call("bdev_set_qos_limit", params)
        }
        ("blk", _) => {
            let (bdev, is_read_only) = (lasting(&spec["bdev"]), spec["read_only"] == true);
            let params = json!({ "ctrlr": name, "dev_name": bdev, "readonly": is_read_only });
            call("vhost_create_blk_controller", params)
        }
        ("scsi", _) => call("vhost_create_scsi_controller", json!({ "ctrlr": name })),
        _ => return None,
    }];
    calls.extend(vhost::luns(draft, id).iter().map(|lun| {
        let (target, bdev) = (vhost::target_of(lun), lasting(&lun["bdev"]));
        let params = json!({ "ctrlr": name, "scsi_target_num": target, "bdev_name": bdev });
        call("vhost_scsi_controller_add_target", params)
    }));
    if let delay @ 1.. = vhost::delay_us(&spec) {
        let params = json!({ "ctrlr": name, "delay_base_us": delay });
        calls.push(call("vhost_controller_set_coalescing", params));
    }
    Some(calls)
}

/// For a pool that starts empty, the calls that give its volumes their relations again. Whatever
/// these leave out or cannot say follows with the volumes' own specs.
fn history(draft: &Draft, store: &Id) -> Vec<Json> {
    let is_plain = |it: &&Lvol| it.bdev.as_ref().is_some_and(|id| id.name.as_str() == it.alias());
    let in_store = draft.volumes().iter().filter(|volume| volume.store == *store);
    let all: Vec<_> = in_store.filter(is_plain).map(|volume| &volume.it).collect();
    let named = |name: &Option<String>| all.iter().find(|it| Some(&it.name) == name.as_ref());
    let (mut made, mut calls) = (BTreeSet::new(), Vec::new());
    loop {
        let before = made.len();
        for it in &all {
            let is_made = |name: &String| made.contains(name);
            // A volume's own snapshots stand between it and the snapshot that it was cloned from.
            let ancestors = std::iter::successors(named(&it.parent), |it| named(&it.parent));
            let mut foreign = ancestors.take(all.len());
            let origin = foreign.find(|other| other.source.as_ref() != Some(&it.name));
            let next = match (it.provisioning, &it.source, origin) {
                _ if is_made(&it.name) => continue,
                (None, Some(source), _) if is_made(source) && it.parent.iter().all(is_made) => {
                    let source = alias(&store.name, source);
                    let size = json!({ "name": source, "size": it.size });
                    calls.push(call("bdev_lvol_resize", size));
                    call(
                        "bdev_lvol_snapshot",
                        json!({ "lvol_name": source, "snapshot_name": it.name }),
                    )
                }
                (Some(_), _, Some(origin)) if is_made(&origin.name) => {
                    let origin = alias(&store.name, &origin.name);
                    call(
                        "bdev_lvol_clone",
                        json!({ "snapshot_name": origin, "clone_name": it.name }),
                    )
                }
                (Some(_), _, None) => {
                    // The volume is made at its least size, since a snapshot may be older than its growth.
                    let own = all.iter().filter(|other| other.source.as_ref() == Some(&it.name));
                    let size = own.map(|snapshot| snapshot.size).fold(it.size, u64::min);
                    let params = json!({
                        "lvs_name": store.name.as_str(),
                        "lvol_name": it.name,
                        "size": size,
                        "thin_provision": true,
                    });
                    call("bdev_lvol_create", params)
                }
                _ => continue,
            };
            made.insert(it.name.clone());
            calls.push(next);
        }
        if made.len() == before {
            return calls;
        }
    }
}
