//! `vhost_*`. A controller is a `blk` or a `scsi` of the same name, and so is its socket.

use std::time::Duration;

use control_api::status::{BlkStatus, Details, LunStatus, ScsiStatus};
use engine::topology::value::Value;
use engine::topology::{Id, Name, Problem, Section};
use resources::disk::Serial;
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::invalid;
use super::names::no_such;
use super::{Args, Call, Draft, MethodKind, Reply, refusal};

const TRANSPORT: &str = "vhost_user_blk";

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "vhost_create_blk_controller",
        "ctrlr dev_name readonly transport",
        MethodKind::Edit(blk),
    )
    .ignoring("cpumask packed_ring packed_ring_recovery"),
    Call::new("vhost_create_scsi_controller", "ctrlr", MethodKind::Edit(scsi))
        .ignoring("cpumask delay"),
    Call::new("vhost_start_scsi_controller", "ctrlr", MethodKind::Edit(start)),
    Call::new(
        "vhost_scsi_controller_add_target",
        "ctrlr scsi_target_num bdev_name",
        MethodKind::Edit(add),
    ),
    Call::new(
        "vhost_scsi_controller_remove_target",
        "ctrlr scsi_target_num",
        MethodKind::Edit(remove),
    ),
    Call::new("vhost_controller_set_coalescing", "ctrlr delay_base_us", MethodKind::Edit(coalesce))
        .ignoring("iops_threshold"),
    Call::new("vhost_delete_controller", "ctrlr", MethodKind::Edit(delete)),
    Call::new("vhost_get_controllers", "name", MethodKind::Query(get_controllers)),
    Call::new(
        "virtio_blk_get_transports",
        "name",
        MethodKind::Query(|_, _| Ok(json!([{ "name": TRANSPORT }]))),
    ),
];

fn controllers<'a>(draft: &'a Draft) -> impl Iterator<Item = &'a Id> {
    draft.each(section::BLK).chain(draft.each(section::SCSI)).map(|(id, _)| id)
}

fn find(draft: &Draft, name: &str) -> Result<Id, Error> {
    let found = controllers(draft).find(|id| id.name.as_str() == name).cloned();
    found.ok_or_else(|| no_such("controller", name, "see vhost_get_controllers"))
}

fn find_scsi(draft: &Draft, args: &Args) -> Result<Id, Error> {
    let id = section::SCSI.id(&args.name("ctrlr")?);
    let missing = || no_such("SCSI controller", id.name.as_str(), "see vhost_get_controllers");
    draft.has(&id).then(|| id.clone()).ok_or_else(missing)
}

/// The two kinds share their names, so a name that either has is refused under that one.
fn create(draft: &mut Draft, args: &Args, section: Section, mut spec: Json) -> Reply {
    let name = args.name("ctrlr")?;
    spec["socket"] = draft.spdk.sockets.join(name.as_str()).to_str().into();
    draft.create(&find(draft, name.as_str()).unwrap_or(section.id(&name)), spec)?;
    Ok(true.into())
}

/// SPDK shows a guest the bdev's name as the serial, by which it may find its disk.
fn blk(draft: &mut Draft, args: &Args) -> Reply {
    if args.optional_text("transport")?.is_some_and(|transport| transport != TRANSPORT) {
        return Err(invalid("transport", "is not supported", "use vhost_user_blk"));
    }
    let bdev = draft.bdev(args.text("dev_name")?)?;
    let serial = json!(bdev.name.as_str().chars().take(20).collect::<String>());
    let is_usable = draft.place(&bdev).is_none() && <Serial>::read(&serial, None).is_ok();
    let spec = json!({
        "bdev": bdev.name.as_str(),
        "read_only": args.flag("readonly")?,
        "serial": is_usable.then_some(serial),
    });
    create(draft, args, section::BLK, spec)
}

fn scsi(draft: &mut Draft, args: &Args) -> Reply {
    create(draft, args, section::SCSI, json!({}))
}

/// Does nothing, since a controller serves from when it is made.
fn start(draft: &mut Draft, args: &Args) -> Reply {
    find_scsi(draft, args).map(|_| true.into())
}

/// A controller's LUNs, each as a table.
pub(super) fn luns(draft: &Draft, id: &Id) -> Vec<Json> {
    let in_full = |lun: &Json| if lun.is_object() { lun.clone() } else { json!({ "bdev": lun }) };
    draft.spec(id)["luns"].as_array().into_iter().flatten().map(in_full).collect()
}

pub(super) fn target_of(lun: &Json) -> u64 {
    lun["target"].as_u64().unwrap_or(0)
}

fn add(draft: &mut Draft, args: &Args) -> Reply {
    let (id, bdev) = (find_scsi(draft, args)?, draft.bdev(args.text("bdev_name")?)?);
    let mut luns = luns(draft, &id);
    let is_free = |target: &u64| luns.iter().all(|lun| target_of(lun) != *target);
    let target = match args.get("scsi_target_num").and_then(Json::as_i64) {
        Some(..0) => (0..).find(is_free),
        _ => Some(target(args)?).filter(is_free),
    };
    let Some(target) = target else {
        let problem = Problem::new("the target already has a disk", "choose another, or give -1");
        return Err(refusal(Errno::EXIST, problem.of(&id)));
    };
    luns.push(json!({ "bdev": bdev.name.as_str(), "target": target }));
    luns.sort_by_key(target_of);
    draft.set(&id, json!({ "luns": luns }))?;
    Ok(target.into())
}

fn target(args: &Args) -> Result<u64, Error> {
    let number = args.optional_number("scsi_target_num")?;
    number.ok_or_else(|| invalid("scsi_target_num", "is missing", "give 0 to 255"))
}

fn remove(draft: &mut Draft, args: &Args) -> Reply {
    let (id, target) = (find_scsi(draft, args)?, target(args)?);
    let (gone, kept): (Vec<_>, Vec<_>) =
        luns(draft, &id).into_iter().partition(|lun| target_of(lun) == target);
    if gone.is_empty() {
        return Err(no_such("target", &target.to_string(), "see vhost_get_controllers"));
    }
    draft.set(&id, json!({ "luns": kept }))?;
    Ok(true.into())
}

fn coalesce(draft: &mut Draft, args: &Args) -> Reply {
    let interval = args.amount("delay_base_us", 1)?.map(|micros| format!("{micros}us"));
    draft.set(&find(draft, args.text("ctrlr")?)?, json!({ "interrupt_interval": interval }))?;
    Ok(true.into())
}

pub(super) fn delay_us(spec: &Json) -> u64 {
    let interval = Duration::read(&spec["interrupt_interval"], None).unwrap_or_default();
    u64::try_from(interval.as_micros()).unwrap_or(u64::MAX)
}

fn delete(draft: &mut Draft, args: &Args) -> Reply {
    let id = find(draft, args.text("ctrlr")?)?;
    if draft.details(&id).attachment().is_some_and(|device| device.connected) {
        return Err(refusal(
            Errno::BUSY,
            Problem::new("a VM is attached", "stop it first").of(&id),
        ));
    }
    draft.remove([id])?;
    Ok(true.into())
}

fn get_controllers(draft: &Draft, args: &Args) -> Reply {
    let chosen = args.optional_text("name")?.map(|name| find(draft, name)).transpose()?;
    let cores = draft.engine.into_iter().flat_map(|engine| engine.cores.status());
    let mask = cpu_mask(&Vec::from_iter(cores.map(|core| core.cpu)));
    let shown = |bdev: &str| Some(draft.spdk_name(&section::BDEV.id(&Name::new(bdev).ok()?)));
    let target = |luns: &[LunStatus]| {
        let lun = |it: &LunStatus| json!({ "id": it.lun, "bdev_name": shown(&it.bdev) });
        let number = luns[0].target;
        json!({
            "scsi_dev_num": number,
            "id": number,
            "target_name": format!("Target {number}"),
            "luns": Vec::from_iter(luns.iter().map(lun)),
        })
    };
    let describe = |id: &Id| {
        let (specifics, device) = match draft.details(id) {
            Details::Scsi(ScsiStatus { luns, attachment }) => {
                let targets = luns.chunk_by(|a, b| a.target == b.target).map(target);
                (json!({ "scsi": Vec::from_iter(targets) }), attachment)
            }
            Details::Blk(BlkStatus { read_only, bdev, attachment, .. }) => {
                let block =
                    json!({ "readonly": read_only, "bdev": shown(&bdev), "transport": TRANSPORT });
                (json!({ "block": block }), attachment)
            }
            _ => return None,
        };
        let (name, queues) = (id.name.as_str(), device.queues.len());
        let session = json!({
            "vid": 0, "id": 0, "name": format!("{name}s0"), "started": queues > 0, "max_queues": queues,
        });
        Some(json!({
            "ctrlr": name,
            "cpumask": mask,
            "delay_base_us": delay_us(&draft.spec(id)),
            "iops_threshold": 0,
            "socket": device.socket,
            "sessions": Vec::from_iter(device.connected.then_some(session)),
            "backend_specific": specifics,
        }))
    };
    Ok(controllers(draft)
        .filter(|id| chosen.as_ref().is_none_or(|it| it == *id))
        .filter_map(describe)
        .collect())
}

fn cpu_mask(cpus: &[usize]) -> String {
    let nibble =
        |place| cpus.iter().filter(|&cpu| cpu / 4 == place).map(|cpu| 1 << (cpu % 4)).sum();
    let places = (0..=cpus.iter().max().map_or(0, |cpu| cpu / 4)).rev();
    "0x".chars().chain(places.filter_map(|place| char::from_digit(nibble(place), 16))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_has_a_bit_for_each_core_however_high() {
        assert_eq!(super::cpu_mask(&[0, 1, 3, 130]), format!("0x4{}b", "0".repeat(31)));
    }
}
