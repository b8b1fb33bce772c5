//! The tables of `stats`.

use std::time::Duration;

use control_api::Stats;
use control_api::measure::{Measure, MetricType, Reading, Value};
use control_api::stats::{BlkStats, Counters, DiskStats, ExportStats, PortStats, ScsiStats};
use engine::topology::size::Size;

use super::{list_or_dash, or_dash, paragraphs, table};

/// The members that the tables of disks and of ports have columns for.
const DISK_COLUMNS: &str =
    "requests reads writes flushes discards write_zeroes bytes_read bytes_written errors throttled";
const PORT_COLUMNS: &str = "frames_in bytes_in frames_out bytes_out dropped drops";

pub(crate) fn stats(stats: &Stats) -> String {
    let cores = stats.cores.iter().map(|core| {
        [core.cpu.to_string(), format!("{:.3}s", core.busy_seconds), core.sleeps.to_string()]
    });
    let blks = stats.each::<BlkStats>().map(|(name, BlkStats { disk, ring_errors })| {
        (name.to_owned(), DiskStats { errors: disk.errors + ring_errors, ..disk.clone() })
    });
    let luns = stats.each::<ScsiStats>().flat_map(|(name, scsi)| {
        scsi.luns.iter().map(move |lun| (format!("{name} {}", lun.address()), lun.disk.clone()))
    });
    let served = stats.each::<ExportStats>().map(|(name, it)| (name.to_owned(), it.disk.clone()));
    paragraphs([
        table(["CORE", "BUSY", "SLEEPS"], cores),
        disks("BLK", blks.collect()),
        disks("LUN", luns.collect()),
        exports(stats),
        disks("EXPORT", served.collect()),
        ports(stats),
        others(stats),
    ])
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20))
}

/// A table of counters and one of latencies, with the disks' names under `title`.
fn disks(title: &str, disks: Vec<(String, DiskStats)>) -> String {
    let counters = disks.iter().map(|(name, disk)| {
        [
            name.clone(),
            disk.reads.to_string(),
            mebibytes(disk.bytes_read),
            disk.writes.to_string(),
            mebibytes(disk.bytes_written),
            disk.flushes.to_string(),
            disk.discards.to_string(),
            disk.write_zeroes.to_string(),
            disk.errors.to_string(),
        ]
    });
    let time = |ns: Option<u64>| or_dash(ns.map(|ns| format!("{:.1?}", Duration::from_nanos(ns))));
    let latencies = disks.iter().map(|(name, DiskStats { latency, throttled, .. })| {
        [
            name.clone(),
            time(latency.reads.p50_ns),
            time(latency.reads.p99_ns),
            time(latency.writes.p50_ns),
            time(latency.writes.p99_ns),
            time(latency.flushes.p99_ns),
            throttled.to_string(),
        ]
    });
    let counted =
        [title, "READS", "READ", "WRITES", "WRITTEN", "FLUSHES", "DISCARDS", "ZEROES", "ERRORS"];
    let timed = [title, "READ_P50", "READ_P99", "WRITE_P50", "WRITE_P99", "FLUSH_P99", "THROTTLED"];
    paragraphs([table(counted, counters), table(timed, latencies)])
}

fn exports(stats: &Stats) -> String {
    let rows = stats.each::<ExportStats>().map(|(name, ExportStats { requests, disk })| {
        let [read, written] = [disk.bytes_read, disk.bytes_written].map(|it| Size(it).to_string());
        [name.to_owned(), requests.to_string(), read, written, disk.errors.to_string()]
    });
    table(["EXPORT", "REQUESTS", "READ", "WRITTEN", "ERRORS"], rows)
}

fn ports(stats: &Stats) -> String {
    let rows = stats.each::<PortStats>().map(|(name, port)| {
        let reasons = port.drops.0.iter().filter(|(_, count)| *count > 0);
        [
            name.to_owned(),
            port.frames_in.to_string(),
            mebibytes(port.bytes_in),
            port.frames_out.to_string(),
            mebibytes(port.bytes_out),
            port.dropped.to_string(),
            list_or_dash(reasons.map(|(why, count)| format!("{why}={count}"))),
        ]
    });
    table(["PORT", "FRAMES IN", "IN", "FRAMES OUT", "OUT", "DROPPED", "REASONS"], rows)
}

/// A resource's counters that no table has a column for, each after its name.
pub(crate) fn other_counters(counters: &Counters) -> Vec<(String, f64)> {
    let columns = match counters {
        Counters::Blk(_) | Counters::Scsi(_) | Counters::Export(_) => DISK_COLUMNS,
        Counters::Port(_) => PORT_COLUMNS,
        Counters::Custom(_) => "",
    };
    let other = |Reading { member, metric, labels, value }| {
        let Value::Number(count) = value else { return None };
        let is_counter = metric.is_none_or(|metric| metric.kind == MetricType::Counter);
        let is_other = is_counter && columns.split(' ').all(|column| column != member);
        let parts = labels.into_iter().map(|(_, part)| part + " ");
        is_other.then(|| (parts.chain([member]).collect(), count))
    };
    counters.readings().into_iter().filter_map(other).collect()
}

/// The counters that have no column, where they are not zero.
fn others(stats: &Stats) -> String {
    let rows = stats.resources.iter().filter_map(|(section, name, counters)| {
        let mut others = other_counters(counters);
        others.retain(|&(_, count)| count > 0.0);
        let shown = others.iter().map(|(counter, count)| format!("{counter}={count}"));
        (!others.is_empty()).then(|| [format!("{section} {name}"), list_or_dash(shown)])
    });
    table(["OTHER", "COUNTERS"], rows)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn counters_without_a_column_are_listed_once_they_have_counted() {
        let reply = json!({
            "cores": [],
            "scsi": { "hba": { "ring_errors": 0, "luns": [
                { "target": 0, "lun": 2, "bdev": "b", "reads": 9, "bytes_discarded": 4096 },
            ] } },
            "port": { "quiet": { "frames_in": 5 }, "nat": { "moves": 1, "flows": 7 } },
            "cache": { "hot": { "hits": 3, "misses": 0 } },
        });
        let text = super::stats(&serde_json::from_value(reply).unwrap());
        let expected = "OTHER      COUNTERS\n\
                        scsi hba   0:2 bytes_discarded=4096\n\
                        port nat   moves=1, flows=7\n\
                        cache hot  hits=3\n";
        assert_eq!(text.rsplit("\n\n").next(), Some(expected));
    }
}
