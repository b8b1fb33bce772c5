//! A [`Sample`] in Prometheus's text format.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use serde_json::Value as Json;

use super::disk::{self, Disk, OPERATIONS};
use super::{Entry, Sample, items, members};

const PREFIX: &str = "vhost_target_";

/// Latency buckets end at these powers of two, in nanoseconds: from 4 µs to 9 s. The daemon's own
/// end there too, so no request is counted in the wrong one.
const BUCKET_POWERS: RangeInclusive<u32> = 12..=33;

/// What is taken from `status`: the section, or "" for any, where the value is, the metric and its
/// help. A name that ends in `_total` is a counter.
#[rustfmt::skip]
const FROM_STATUS: &[(&str, &str, &str, &str)] = &[
    ("", "/connected", "device_connected", "Whether a VMM is attached"),
    ("bdev", "/size", "bdev_size_bytes", "The capacity"),
    ("bdev", "/allocated", "bdev_allocated_bytes", "What a volume has taken from its pool"),
    ("bdev", "/bad_pages", "bdev_bad_pages", "Pages of persistent memory that have faulted"),
    ("bdev", "/raid/slots", "raid_slots", "The members that the array should have"),
    ("bdev", "/raid/active", "raid_active_members", "The members that are in service"),
    ("bdev", "/raid/progress/done_bytes", "raid_task_done_bytes", "How far a rebuild or scrub is"),
    ("bdev", "/raid/progress/total_bytes", "raid_task_size_bytes", "How far it has to go in all"),
    ("bdev", "/raid/scrub/mismatched", "raid_scrub_mismatched_rows", "Found by the last scrub"),
    ("bdev", "/raid/rebuilt_bytes", "raid_rebuilt_bytes_total", "Written by rebuilds"),
    ("bdev", "/reachable", "bdev_reachable", "Whether it is connected to its NBD server"),
    ("export", "/connections", "export_connections", "NBD clients"),
    ("pool", "/size", "pool_size_bytes", "The capacity"),
    ("pool", "/used", "pool_used_bytes", "Taken by volumes and snapshots"),
    ("pool", "/free", "pool_free_bytes", "Neither used nor reserved"),
    ("pool", "/provisioned", "pool_provisioned_bytes", "The sum of the volumes' sizes"),
    ("pool", "/volumes", "pool_volumes", "Volumes and snapshots"),
    ("pool", "/holding_writes", "pool_holding_writes", "Whether writes wait for space"),
    ("sriov", "/vfs_present", "sriov_vfs", "The VFs that the card has"),
    ("sriov", "/vfs_passed_through", "sriov_vfs_passed_through", "Those that a VMM has open"),
    ("switch", "/macs", "switch_macs", "Addresses learned"),
    ("port", "/up", "port_up", "Whether frames can pass"),
];

type Labels<'a> = [(&'a str, &'a str)];

pub fn text(sample: &Sample) -> prometheus::Result<String> {
    let mut page = Page::default();
    page.daemon(sample);
    sample.states().for_each(|entry| page.state(entry));
    for entry in sample.counters() {
        let mut has_disks = entry.members.get("luns").is_some();
        for disk in Disk::all_of(entry) {
            page.disk(entry, &disk);
            has_disks = true;
        }
        for (key, value) in members(entry.members).filter(|(key, _)| !has_disks || !Disk::owns(key))
        {
            page.counters(&format!("{}_{key}", entry.section), &[("name", entry.name)], value);
        }
    }
    prometheus::TextEncoder::new().encode_to_string(&Vec::from_iter(page.0.into_values()))
}

/// The families by name, since each one's lines must stay together.
#[derive(Default)]
struct Page(BTreeMap<String, MetricFamily>);

impl Page {
    fn daemon(&mut self, Sample { status, stats, .. }: &Sample) {
        self.value("build_info", "The daemon's version", &[("version", &status.version)], 1.0);
        for core in &status.cores {
            let labels = [("cpu", &*core.cpu.to_string())];
            self.value("core_queues", "The queues that it serves", &labels, core.queues as f64);
            self.value("core_io_uring", "Whether it has io_uring", &labels, core.io_uring.into());
        }
        for core in &stats.cores {
            let labels = [("cpu", &*core.cpu.to_string())];
            let help = "Time spent on work, and neither spinning nor asleep";
            self.value("core_busy_seconds_total", help, &labels, core.busy_seconds);
            self.value("core_sleeps_total", "Times gone to sleep", &labels, core.sleeps as f64);
        }
    }

    fn state(&mut self, Entry { section, name, members }: Entry) {
        let in_full = [("section", section), ("name", name)];
        let is_up = members["state"] == "running" && members["error"].is_null();
        self.value("resource_up", "Whether it runs and can be reached", &in_full, is_up.into());
        let warnings = items(&members["warnings"]).count() as f64;
        self.value("resource_warnings", "The warnings that status prints", &in_full, warnings);
        for &(own, place, metric, help) in FROM_STATUS {
            let value = members.pointer(place).filter(|_| own.is_empty() || own == section);
            if let Some(value) = value.and_then(|v| v.as_f64().or(v.as_bool().map(f64::from))) {
                self.value(metric, help, &in_full[usize::from(!own.is_empty())..], value);
            }
        }
        for member in items(&members["raid"]["members"]) {
            let labels = [("name", name), ("member", member["name"].as_str().unwrap_or_default())];
            let errors = member["read_errors"].as_f64().unwrap_or_default();
            self.value("raid_member_read_errors_total", "Reads that failed", &labels, errors);
        }
    }

    fn disk(&mut self, entry: Entry, Disk { lun, counters }: &Disk) {
        let mut labels = vec![("section", entry.section), ("name", entry.name)];
        labels.extend(lun.as_deref().map(|lun| ("lun", lun)));
        let of = |operation| [&labels[..], &[("op", operation)]].concat();
        let count = |key: &str| counters[key].as_f64().unwrap_or_default();
        for (key, op) in OPERATIONS {
            self.value("disk_requests_total", "Requests that succeeded", &of(op), count(key));
        }
        for (key, op) in [("bytes_read", "read"), ("bytes_written", "write")] {
            self.value("disk_bytes_total", "Data moved", &of(op), count(key));
        }
        let help = "Requests that failed, were malformed or are not supported";
        self.value("disk_errors_total", help, &labels, count("errors"));
        let help = "Requests that waited for a limit";
        self.value("disk_throttled_total", help, &labels, count("throttled"));
        for (key, op) in &OPERATIONS[..3] {
            let mut metric = metric(&of(op));
            metric.set_histogram(histogram(counters, key));
            let help = "From the ring until the bdev has finished";
            self.add("disk_latency_seconds", help, MetricType::HISTOGRAM, metric);
        }
    }

    /// Any member of `stats`: a number, a table of them, or a list of tables.
    fn counters(&mut self, name: &str, labels: &Labels, value: &Json) {
        if let Some(count) = value.as_f64() {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            let help = format!("The counter {name} of stats");
            self.value(&format!("{name}_total"), &help, labels, count);
        }
        for (key, inner) in members(value) {
            match name.ends_with("_drops") {
                true => self.counters(name, &[labels, &[("reason", key)]].concat(), inner),
                false => self.counters(&format!("{name}_{key}"), labels, inner),
            }
        }
        // A second list within would need a second label of this name.
        if labels.iter().all(|&(label, _)| label != "index") {
            for (index, item) in items(value).enumerate().filter(|(_, item)| item.is_object()) {
                let index = item["index"].as_u64().unwrap_or(index as u64).to_string();
                for (key, inner) in members(item).filter(|&(key, _)| key != "index") {
                    let labels = [labels, &[("index", &*index)]].concat();
                    self.counters(&format!("{name}_{key}"), &labels, inner);
                }
            }
        }
    }

    fn value(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        let mut metric = metric(labels);
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            self.add(name, help, MetricType::COUNTER, metric);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            self.add(name, help, MetricType::GAUGE, metric);
        }
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metric: Metric) {
        let family = self.0.entry(name.to_owned()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("{PREFIX}{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }
}

fn metric(labels: &Labels) -> Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}

fn histogram(counters: &Json, operation: &str) -> Histogram {
    let own: Vec<_> = disk::buckets(counters, operation).collect();
    let up_to = |limit| own.iter().filter(|&&(end, _)| end <= limit).map(|(_, count)| count).sum();
    let buckets = BUCKET_POWERS.map(|power| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound((1_u64 << power) as f64 / 1e9);
        bucket.set_cumulative_count(up_to(1 << power));
        bucket
    });
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(up_to(u64::MAX));
    let nanos = counters["latency"][operation]["total_ns"].as_f64().unwrap_or_default();
    histogram.set_sample_sum(nanos / 1e9);
    histogram
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_is_counted_in_each_bucket_from_the_one_that_its_own_ends_in() {
        let counters = json!({ "latency": { "reads": {
            "total_ns": 2_000_000_000_u64, "histogram": [[4096, 3], [5120, 4], [1_u64 << 35, 1]],
        }}});
        let histogram = histogram(&counters, "reads");
        let counts: Vec<_> = histogram.get_bucket().iter().map(Bucket::cumulative_count).collect();
        assert_eq!((counts[0], counts[1], counts[counts.len() - 1]), (3, 7, 7));
        assert_eq!((histogram.get_sample_count(), histogram.get_sample_sum()), (8, 2.0));
    }

    #[test]
    fn counters_of_any_shape_get_names_and_labels() {
        let mut page = Page::default();
        let counters =
            json!({ "drops": { "full": 1 }, "vfs": [{ "rx": { "a-b": 2 }, "mac": "x" }] });
        page.counters("new", &[("name", "n")], &counters);
        let families = Vec::from_iter(page.0.into_values());
        let text = prometheus::TextEncoder::new().encode_to_string(&families).unwrap();
        assert_eq!(
            Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))),
            [
                r#"vhost_target_new_drops_total{name="n",reason="full"} 1"#,
                r#"vhost_target_new_vfs_rx_a_b_total{name="n",index="0"} 2"#,
            ]
        );
    }
}
