//! `bdev_get_iostat`. Requests are counted where they leave a VM, so a bdev has the sum of the disks
//! that serve it, and one that is only a base has zeros.

use resources::section;
use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::{Args, Call, Draft, MethodKind, Reply, describe};

pub(super) const CALLS: &[Call] =
    &[Call::new("bdev_get_iostat", "name names reset_mode", MethodKind::Query(get_iostat))];

/// Each operation as SPDK and as `stats` call it, and then its bytes likewise.
const OPERATIONS: [[&str; 4]; 3] = [
    ["read", "reads", "bytes_read", "bytes_read"],
    ["write", "writes", "bytes_written", "bytes_written"],
    ["unmap", "discards", "bytes_unmapped", "bytes_discarded"],
];

/// The entries of `stats`, by the name of their bdev.
fn disks(draft: &Draft) -> BTreeMap<String, Vec<Json>> {
    let mut disks = BTreeMap::<_, Vec<_>>::new();
    for (id, _) in draft.each(section::BLK).chain(draft.each(section::SCSI)) {
        let Some(stats) = draft.engine.and_then(|engine| engine.instance(id)?.running.stats())
        else {
            continue;
        };
        let spec = draft.spec(id);
        for disk in stats["luns"].as_array().map_or(std::slice::from_ref(&stats), Vec::as_slice) {
            let bdev = disk["bdev"].as_str().or(spec["bdev"].as_str()).unwrap_or_default();
            disks.entry(bdev.to_owned()).or_default().push(disk.clone());
        }
    }
    disks
}

fn entry(name: String, disks: &[Json]) -> Json {
    let mut entry = json!({ "name": name, "bytes_copied": 0, "num_copy_ops": 0, "io_error": {} });
    let sum = |path: String| -> u64 {
        disks.iter().filter_map(|it| it.pointer(&path)?.as_u64()).fold(0, u64::saturating_add)
    };
    for [op, ours, bytes, our_bytes] in OPERATIONS {
        entry[bytes] = sum(format!("/{our_bytes}")).into();
        entry[format!("num_{op}_ops")] = sum(format!("/{ours}")).into();
        entry[format!("{op}_latency_ticks")] = sum(format!("/latency/{ours}/total_ns")).into();
        let histograms = disks.iter().filter_map(|it| it["latency"][ours]["histogram"].as_array());
        let ends = histograms.flatten().filter_map(|bucket| bucket[0].as_u64());
        entry[format!("max_{op}_latency_ticks")] = ends.clone().max().unwrap_or(0).into();
        entry[format!("min_{op}_latency_ticks")] = ends.min().unwrap_or(0).into();
    }
    for key in ["copy_latency_ticks", "max_copy_latency_ticks", "min_copy_latency_ticks"] {
        entry[key] = 0.into();
    }
    if let errors @ 1.. = sum("/errors".into()) {
        entry["io_error"]["FAILED"] = errors.into();
    }
    entry
}

fn get_iostat(draft: &Draft, args: &Args) -> Reply {
    if args.optional_text("reset_mode")?.is_some_and(|mode| mode != "none") {
        let remedy = "counters are never reset here, so subtract an earlier reading";
        return Err(super::args::invalid("reset_mode", "cannot be honoured", remedy));
    }
    let (mut names, disks) = (args.texts("names")?, disks(draft));
    names.extend(args.optional_text("name")?);
    let bdevs = describe::chosen(draft, &names)?.into_iter().map(|(id, _)| {
        entry(draft.shown(&id), disks.get(id.name.as_str()).map_or(&[], Vec::as_slice))
    });
    let ticks = u64::try_from(draft.spdk.started.elapsed().as_nanos()).unwrap_or(u64::MAX);
    Ok(json!({ "tick_rate": 1_000_000_000, "ticks": ticks, "bdevs": Vec::from_iter(bdevs) }))
}
