//! The reports in Prometheus's text format.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use control_api::measure::{Measure, Metric, MetricType, Reading, Value, gauge};
use control_api::stats::Latency;
use control_api::{Stats, Status};
use prometheus::proto::{self, Bucket, Counter, Gauge, Histogram, LabelPair, MetricFamily};

const PREFIX: &str = "vhost_target_";

const BUILD_INFO: Metric =
    gauge("build_info").help("Always 1, with the daemon's version as a label.");

/// Latency buckets end at these powers of two, in nanoseconds: from 4 µs to 9 s. The daemon's own
/// buckets end there too, so no request is counted in the wrong one.
const BUCKET_POWERS: RangeInclusive<u32> = 12..=33;

/// The metrics that the reports declare, as a page for Prometheus.
pub fn text(status: &Status, stats: &Stats) -> prometheus::Result<String> {
    let mut page = Page::default();
    page.add("", ("version", &status.version), BUILD_INFO.reading("version", Value::Number(1.0)));
    for core in &status.cores {
        page.add_report("", ("cpu", &core.cpu.to_string()), core);
    }
    for core in &stats.cores {
        page.add_report("", ("cpu", &core.cpu.to_string()), core);
    }
    for (section, name, entry) in status.resources.iter() {
        page.add_report(section, ("name", name), entry);
    }
    for (section, name, counters) in stats.resources.iter() {
        page.add_report(section, ("name", name), counters);
    }
    for job in &status.jobs {
        let labels = [("kind", job.kind.clone()), ("target", job.target())];
        for reading in job.readings() {
            page.add(
                "",
                ("id", &job.id.to_string()),
                Reading { labels: labels.to_vec(), ..reading },
            );
        }
    }
    prometheus::TextEncoder::new().encode_to_string(&Vec::from_iter(page.0.into_values()))
}

/// The families by name, since the lines of each must stay together.
#[derive(Default)]
struct Page(BTreeMap<String, MetricFamily>);

impl Page {
    /// `subject` is the label that says whose report this is.
    fn add_report(&mut self, section: &str, subject: (&str, &str), report: &impl Measure) {
        report.readings().into_iter().for_each(|reading| self.add(section, subject, reading));
    }

    fn add(&mut self, section: &str, subject: (&str, &str), reading: Reading) {
        let Some(Metric { name, help, kind, is_shared, label }) = reading.metric else { return };
        let parts = reading.labels.iter().map(|(name, value)| (*name, value.as_str()));
        let labels = is_shared.then_some(("section", section)).into_iter().chain([subject]);
        let mut sample =
            proto::Metric::from_label(labels.chain(parts).chain(label).map(label_pair).collect());
        let kind = match reading.value {
            Value::Latency(latency) => {
                sample.set_histogram(histogram(&latency));
                proto::MetricType::HISTOGRAM
            }
            Value::Number(value) if kind == MetricType::Counter => {
                let mut counter = Counter::default();
                counter.set_value(value);
                sample.set_counter(counter);
                proto::MetricType::COUNTER
            }
            Value::Number(value) => {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                sample.set_gauge(gauge);
                proto::MetricType::GAUGE
            }
        };
        let name =
            name.replace("{section}", section).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let family = self.0.entry(name).or_insert_with_key(|name| {
            let mut family = MetricFamily::default();
            family.set_name(format!("{PREFIX}{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(sample);
    }
}

fn label_pair((name, value): (&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}

fn histogram(latency: &Latency) -> Histogram {
    let up_to = |limit| {
        let buckets = latency.histogram.iter().filter(|&&(end, _)| end <= limit);
        buckets.map(|&(_, count)| count).fold(0, u64::saturating_add)
    };
    let buckets = BUCKET_POWERS.map(|power| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound((1_u64 << power) as f64 / 1e9);
        bucket.set_cumulative_count(up_to(1 << power));
        bucket
    });
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(up_to(u64::MAX));
    histogram.set_sample_sum(latency.total_ns as f64 / 1e9);
    histogram
}

#[cfg(test)]
mod tests {
    use control_api::Custom;
    use control_api::stats::{Counters, PortStats};

    use super::*;

    #[test]
    fn a_request_is_counted_in_each_bucket_from_the_one_that_its_own_ends_in() {
        let histogram = histogram(&Latency {
            total_ns: 2_000_000_000,
            histogram: vec![(4096, 3), (5120, 4), (1 << 35, 1)],
            ..Latency::default()
        });
        let counts: Vec<_> = histogram.get_bucket().iter().map(Bucket::cumulative_count).collect();
        assert_eq!((counts[0], counts[1], counts[counts.len() - 1]), (3, 7, 7));
        assert_eq!((histogram.get_sample_count(), histogram.get_sample_sum()), (8, 2.0));
    }

    control_api::measured! {
        #[derive(serde::Serialize)]
        struct NatStats {
            /// Flows that the port has
            /// translated.
            pub flows: u64 => counter("{section}_flows_total"),
        }
    }

    #[test]
    fn a_counter_that_a_kind_declares_reaches_json_and_the_page_with_its_help() {
        let custom = Custom::of(&NatStats { flows: 7 });
        let counters = Counters::from(PortStats { custom, ..PortStats::default() });
        assert_eq!(serde_json::json!(counters)["flows"], 7);

        let mut page = Page::default();
        page.add_report("port", ("name", "out"), &counters);
        let family = [page.0.remove("port_flows_total").unwrap()];
        assert_eq!(
            prometheus::TextEncoder::new().encode_to_string(&family).unwrap(),
            "# HELP vhost_target_port_flows_total Flows that the port has translated.\n\
             # TYPE vhost_target_port_flows_total counter\n\
             vhost_target_port_flows_total{name=\"out\"} 7\n"
        );
    }
}
