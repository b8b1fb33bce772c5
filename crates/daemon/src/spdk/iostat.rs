//! `bdev_get_iostat`. Requests are counted where they leave a VM, so a bdev has the sum of the disks
//! that serve it, and one that is only a base has zeros.

use std::collections::BTreeMap;

use control_api::stats::{Counters, DiskStats, Latency};
use control_api::status::BlkStatus;
use resources::section;
use serde_json::{Value as Json, json};

use super::{Args, Call, Draft, MethodKind, Reply, describe};

pub(super) const CALLS: &[Call] =
    &[Call::new("bdev_get_iostat", "name names reset_mode", MethodKind::Query(get_iostat))];

/// An operation's requests, bytes and latencies.
type Counts = fn(&DiskStats) -> (u64, u64, &Latency);

/// For each operation: SPDK's words for it and for its bytes, and our counters.
const OPERATIONS: [(&str, &str, Counts); 3] = [
    ("read", "bytes_read", |it| (it.reads, it.bytes_read, &it.latency.reads)),
    ("write", "bytes_written", |it| (it.writes, it.bytes_written, &it.latency.writes)),
    ("unmap", "bytes_unmapped", |it| (it.discards, it.bytes_discarded, &it.latency.discards)),
];

/// The counters of the VMs' disks, by the name of their bdev.
fn disks(draft: &Draft) -> BTreeMap<String, Vec<DiskStats>> {
    let mut disks = BTreeMap::<_, Vec<_>>::new();
    let mut add = |bdev, disk| disks.entry(bdev).or_default().push(disk);
    for (id, _) in draft.each(section::BLK).chain(draft.each(section::SCSI)) {
        match draft.engine.and_then(|engine| engine.instance(id)?.running.stats()) {
            Some(Counters::Blk(blk)) => {
                add(draft.status::<BlkStatus>(id).map(|it| it.bdev).unwrap_or_default(), blk.disk);
            }
            Some(Counters::Scsi(scsi)) => {
                scsi.luns.into_iter().for_each(|it| add(it.bdev, it.disk))
            }
            _ => {}
        }
    }
    disks
}

fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

fn entry(name: String, disks: &[DiskStats]) -> Json {
    let mut entry = json!({ "name": name, "bytes_copied": 0, "num_copy_ops": 0, "io_error": {} });
    for (op, bytes, counts) in OPERATIONS {
        let counts = disks.iter().map(counts);
        entry[bytes] = sum(counts.clone().map(|(_, bytes, _)| bytes)).into();
        entry[format!("num_{op}_ops")] = sum(counts.clone().map(|(requests, ..)| requests)).into();
        let latencies = counts.map(|(.., latency)| latency);
        entry[format!("{op}_latency_ticks")] = sum(latencies.clone().map(|it| it.total_ns)).into();
        let ends = latencies.flat_map(|it| &it.histogram).map(|&(end, _)| end);
        entry[format!("max_{op}_latency_ticks")] = ends.clone().max().unwrap_or(0).into();
        entry[format!("min_{op}_latency_ticks")] = ends.min().unwrap_or(0).into();
    }
    for key in ["copy_latency_ticks", "max_copy_latency_ticks", "min_copy_latency_ticks"] {
        entry[key] = 0.into();
    }
    if let errors @ 1.. = sum(disks.iter().map(|disk| disk.errors)) {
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
        entry(draft.spdk_name(&id), disks.get(id.name.as_str()).map_or(&[], Vec::as_slice))
    });
    let ticks = u64::try_from(draft.spdk.started.elapsed().as_nanos()).unwrap_or(u64::MAX);
    Ok(json!({ "tick_rate": 1_000_000_000, "ticks": ticks, "bdevs": Vec::from_iter(bdevs) }))
}
