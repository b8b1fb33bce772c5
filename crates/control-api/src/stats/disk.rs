//! The counters of disks, whichever protocol serves them.

use serde::{Deserialize, Serialize};

use super::RING_ERRORS;
use crate::measure::{Measure, Metric, MetricType, Reading, Value, counter};
use crate::measured;

const REQUESTS: Metric =
    counter("disk_requests_total").help("Requests to the disk that succeeded.").shared();
const BYTES: Metric =
    counter("disk_bytes_total").help("Bytes read from or written to the disk.").shared();
const LATENCY: Metric = Metric::new("disk_latency_seconds", MetricType::Histogram)
    .help("Time from a request's arrival at the disk until its bdev had completed it.")
    .shared();

measured! {
    /// What a disk has done. A counter that the daemon does not report reads as 0.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    #[serde(default)]
    pub struct DiskStats {
        /// Reads that succeeded.
        pub reads: u64 => REQUESTS.label("op", "read"),
        /// Writes that succeeded.
        pub writes: u64 => REQUESTS.label("op", "write"),
        /// Flushes that succeeded.
        pub flushes: u64 => REQUESTS.label("op", "flush"),
        /// Discards that succeeded.
        pub discards: u64 => REQUESTS.label("op", "discard"),
        /// Writes of zeroes that succeeded.
        pub write_zeroes: u64 => REQUESTS.label("op", "write_zeroes"),
        /// Bytes read from the disk.
        pub bytes_read: u64 => BYTES.label("op", "read"),
        /// Bytes written to the disk.
        pub bytes_written: u64 => BYTES.label("op", "write"),
        /// Bytes of the disk that were discarded.
        pub bytes_discarded: u64 => counter("{section}_bytes_discarded_total"),
        /// Requests to the disk that failed, were malformed or are not supported.
        pub errors: u64 => counter("disk_errors_total").shared(),
        /// Requests to the disk that waited for a rate limit.
        pub throttled: u64 => counter("disk_throttled_total").shared(),
        /// How long the requests that succeeded took.
        pub latency: Latencies => nested(),
    }
}

impl DiskStats {
    /// The requests of all kinds that succeeded.
    pub fn requests(&self) -> u64 {
        let all = [self.reads, self.writes, self.flushes, self.discards, self.write_zeroes];
        all.into_iter().fold(0, u64::saturating_add)
    }
}

measured! {
    /// The latencies of each kind of request.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct Latencies {
        /// The latencies of reads.
        pub reads: Latency => LATENCY.label("op", "read"),
        /// The latencies of writes.
        pub writes: Latency => LATENCY.label("op", "write"),
        /// The latencies of flushes.
        pub flushes: Latency => LATENCY.label("op", "flush"),
        /// The latencies of discards.
        pub discards: Latency,
        /// The latencies of writes of zeroes.
        pub write_zeroes: Latency,
    }
}

/// The latencies of one kind of request, in nanoseconds.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Latency {
    /// The sum of the latencies.
    pub total_ns: u64,
    /// The median.
    pub p50_ns: Option<u64>,
    /// The 99th percentile.
    pub p99_ns: Option<u64>,
    /// The 99.9th percentile.
    pub p999_ns: Option<u64>,
    /// For each bucket that is not empty, in order: the latency at which it ends, and its requests.
    pub histogram: Vec<(u64, u64)>,
}

measured! {
    /// The counters of a virtio-blk device.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct BlkStats {
        /// The counters of the device's disk.
        #[serde(flatten)]
        pub disk: DiskStats => nested(),
        /// Times that a queue could not start or had to stop.
        pub ring_errors: u64 => RING_ERRORS,
    }
}

measured! {
    /// The counters of a virtio-scsi controller.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct ScsiStats {
        /// The disks that are present.
        pub luns: Vec<LunStats> => each("lun", LunStats::address),
        /// Times that a queue could not start or had to stop.
        pub ring_errors: u64 => RING_ERRORS,
    }
}

measured! {
    /// The counters of one disk of a SCSI controller.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct LunStats {
        /// The disk's target.
        pub target: u8,
        /// The disk's number in its target.
        pub lun: u16,
        /// The bdev that the disk serves.
        pub bdev: String,
        /// The disk's counters.
        #[serde(flatten)]
        pub disk: DiskStats => nested(),
    }
}

impl LunStats {
    /// The disk's address, as `TARGET:LUN`.
    pub fn address(&self) -> String {
        format!("{}:{}", self.target, self.lun)
    }
}

/// The counters of an NBD export.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ExportStats {
    /// The requests of all kinds that the export's clients have made.
    pub requests: u64,
    /// The counters of the export's disks together.
    #[serde(flatten)]
    pub disk: DiskStats,
}

/// Three of the disk's counters also have metrics that only exports have.
impl Measure for ExportStats {
    fn measure(&self, readings: &mut Vec<Reading>) {
        let Self { requests, disk } = self;
        let own = [
            ("requests", *requests, "export_requests_total", "Requests made to the export."),
            ("errors", disk.errors, "export_errors_total", "Requests to the export that failed."),
            (
                "bytes_read",
                disk.bytes_read,
                "export_bytes_read_total",
                "Bytes read from the export.",
            ),
            (
                "bytes_written",
                disk.bytes_written,
                "export_bytes_written_total",
                "Bytes written to the export.",
            ),
        ];
        readings.extend(own.map(|(member, count, name, help)| {
            counter(name).help(help).reading(member, Value::Number(count as f64))
        }));
        disk.measure(readings);
    }
}
