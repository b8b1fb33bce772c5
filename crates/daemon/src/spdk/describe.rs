//! `bdev_get_bdevs`.

use bdev::Info;
use engine::topology::Id;
use engine::topology::size::Size;
use engine::topology::value::Value;
use resources::section;
use rpc::Error;
use serde_json::{Value as Json, json};

use super::{Args, Call, Draft, MethodKind, Reply, crypto, qos, raid, volumes};

pub(super) const CALLS: &[Call] =
    &[Call::new("bdev_get_bdevs", "name", MethodKind::Query(get_bdevs)).ignoring("timeout")];

/// The bdevs with these names, or all, with their shapes. A bdev that has failed is not among them.
pub(super) fn chosen(draft: &Draft, names: &[&str]) -> Result<Vec<(Id, Info)>, Error> {
    let shaped = |id: &Id| Some((id.clone(), draft.running(id)?.info()));
    if names.is_empty() {
        return Ok(draft.each(section::BDEV).filter_map(|(id, _)| shaped(id)).collect());
    }
    let named = |name: &&str| {
        let id = draft.bdev(name)?;
        let why =
            || draft.engine.map(|engine| engine.why_not_running(&id).message).unwrap_or_default();
        shaped(&id).ok_or_else(|| super::names::no_such("running bdev", name, &why()))
    };
    names.iter().map(named).collect()
}

fn get_bdevs(draft: &Draft, args: &Args) -> Reply {
    let users = draft.topology.users();
    let describe = |(id, info): (Id, Info)| {
        let (name, uuid, writes) = (draft.spdk_name(&id), draft.uuid(&id), !info.read_only());
        let aliases = draft.alias(&id).into_iter().chain((uuid != name).then(|| uuid.clone()));
        let (product_name, driver_specific) = specifics(draft, &id, info);
        json!({
            "name": name,
            "aliases": Vec::from_iter(aliases),
            "product_name": product_name,
            "block_size": info.block_size().bytes(),
            "num_blocks": info.size() / u64::from(info.block_size().bytes()),
            "uuid": uuid,
            "assigned_rate_limits": qos::limits(draft, &id),
            // A controller does not claim its bdev in SPDK.
            "claimed": users.get(&id).into_iter().flatten().any(|it| !it.section.is_device()),
            "zoned": false,
            "supported_io_types": {
                "read": true, "write": writes, "unmap": writes, "flush": true, "reset": true,
                "write_zeroes": writes, "nvme_admin": false, "nvme_io": false, "nvme_io_md": false,
                "zcopy": false, "get_zone_info": false, "zone_management": false,
                "zone_append": false, "compare": false, "compare_and_write": false, "abort": false,
                "seek_hole": false, "seek_data": false, "copy": false, "nvme_iov_md": false,
            },
            "driver_specific": driver_specific,
        })
    };
    let name = Vec::from_iter(args.optional_text("name")?);
    Ok(chosen(draft, &name)?.into_iter().map(describe).collect())
}

/// The bytes that a spec's key says, or 0.
pub(super) fn bytes(size: &Json) -> u64 {
    Size::read(size, None).map_or(0, |size| size.0)
}

fn specifics(draft: &Draft, id: &Id, info: Info) -> (&'static str, Json) {
    let (resource, spec) = (&draft.topology.resources[id], draft.spec(id));
    let base = resource.uses().first().map(|used| draft.spdk_name(&used.base));
    match resource.kind().unwrap_or_default() {
        "ram" => ("Malloc disk", json!({})),
        "null" => ("Null disk", json!({})),
        "file" => {
            let aio = json!({
                "filename": spec["path"],
                "block_size_override": !spec["block_size"].is_null(),
                "readonly": info.read_only(),
            });
            ("AIO disk", json!({ "aio": aio, "uring": { "filename": spec["path"] } }))
        }
        "split" => {
            let blocks = bytes(&spec["offset"]) / u64::from(info.block_size().bytes());
            ("Split Disk", json!({ "split": { "base_bdev": base, "offset_blocks": blocks } }))
        }
        "crypt" => {
            let (name, key) = (id.name.as_str(), crypto::key_name(draft, id));
            let crypto = json!({ "base_bdev_name": base, "name": name, "key_name": key });
            ("crypto", json!({ "crypto": crypto }))
        }
        "lvol" => ("Logical Volume", json!({ "lvol": volumes::describe(draft, id) })),
        "raid" => ("Raid Volume", json!({ "raid": raid::describe(draft, id) })),
        "rbd" => {
            let pool = spec["pool"].as_str().unwrap_or("rbd");
            let rbd =
                json!({ "pool_name": pool, "rbd_name": spec["image"], "user_id": spec["user"] });
            ("Ceph Rbd Disk", json!({ "rbd": rbd }))
        }
        other => (other, json!({})),
    }
}
