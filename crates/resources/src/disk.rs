//! What every disk has, whichever protocol its guest speaks: a serial number and counters.

use std::time::Duration;

use bdev::IoError;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use virtio_devices::{OpStats, Refusal};

use control_api::tables::{or_dash, paragraphs, table};
use control_api::text::quoted;
use engine::topology::spec::Folder;
use engine::topology::value::{Value, verbatim, words};
use engine::topology::{Name, Problem, schema};

/// VIRTIO_BLK_ID_BYTES (virtio 1.2, section 5.2.6).
const MAX_SERIAL_BYTES: usize = 20;

/// At most `MAX` bytes, which is virtio-blk's 20 or SCSI's 36.
#[derive(Clone, Debug, PartialEq)]
pub struct Serial<const MAX: usize = MAX_SERIAL_BYTES>(pub String);

impl<const MAX: usize> Serial<MAX> {
    /// The serial of a disk that is given none.
    pub fn from_name(name: &Name) -> Self {
        Self(name.abbreviated(MAX))
    }
}

impl<const MAX: usize> Value for Serial<MAX> {
    const PLACEHOLDER: &'static str = "TEXT";
    const EXPECTED: &'static str = match MAX {
        MAX_SERIAL_BYTES => "1 to 20 printable ASCII characters",
        _ => "1 to 36 printable ASCII characters",
    };

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let text = verbatim::<Self>(json)?;
        let cause = match text.len() {
            _ if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => "is not printable ASCII",
            0 => "is empty",
            len if len <= MAX => return Ok(Self(text.to_owned())),
            _ => "is too long",
        };
        let cause = format!("the serial {} {cause}", quoted(text));
        Err(Problem::new(cause, format_args!("give {}", Self::EXPECTED)))
    }

    fn write(&self) -> Json {
        self.0.as_str().into()
    }

    fn schema() -> Json {
        schema::text(&format!("^[ -~]{{1,{MAX}}}$"))
    }
}

words! {
    /// The key `on_error`: what becomes of requests while the storage is full or out of reach.
    enum OnError { Wait = "wait", Fail = "fail" }
}

impl From<OnError> for bdev::OnError {
    fn from(key: OnError) -> Self {
        match key {
            OnError::Wait => Self::Wait,
            OnError::Fail => Self::Fail,
        }
    }
}

/// For `status`, while a disk's requests are held for this cause.
pub fn held_warning(cause: IoError) -> String {
    let remedy = match cause {
        IoError::NoSpace => "there is space",
        _ => "it is back",
    };
    format!("its requests are held: {cause}; they go on by themselves once {remedy}")
}

/// Longer than this, a guest would take its disk for hung.
pub fn check_interrupt_interval(interval: Duration) -> Result<(), Problem> {
    if interval <= Duration::from_secs(1) {
        return Ok(());
    }
    Err(Problem::new("the interval is too long", "give at most 1s").under("interrupt_interval"))
}

/// Storage that is merely busy answers sooner than this.
const LONGEST_HEALTHY_WAIT: Duration = Duration::from_secs(2);

/// For `status`, if the disk's guest is refused, its requests are held or its storage seems to hang.
pub fn disk_warning(stats: &virtio_devices::DiskStats) -> Option<String> {
    let seconds = stats.longest_wait.as_secs();
    let hung = || format!("its storage has not answered a request for {seconds}s; check its bdev");
    (stats.refusal.map(refusal_warning))
        .or_else(|| stats.held.map(held_warning))
        .or_else(|| (stats.longest_wait >= LONGEST_HEALTHY_WAIT).then(hung))
}

fn refusal_warning(refusal: Refusal) -> String {
    let remedy = match refusal {
        Refusal::Replaced => "reboot the guest or give it its own disk",
        Refusal::Unflushed => "see that the daemon there has reached its storage again",
        Refusal::Smaller(_) => "grow the bdev",
        Refusal::Unreadable(_) => "check its bdev",
        _ => "give it its own disk",
    };
    format!(
        "its guest is not served: {refusal}; {remedy}, and if you know that this disk is right, \
         set verify_disk to false"
    )
}

pub fn flush_problem(error: std::io::Error) -> Problem {
    let cause = format!("the last flush failed: {error}");
    Problem::new(cause, "check the storage and the guest's data")
}

/// A disk in `stats`.
#[derive(Debug, Deserialize, Serialize)]
pub struct DiskStats {
    reads: u64,
    writes: u64,
    flushes: u64,
    discards: u64,
    write_zeroes: u64,
    bytes_read: u64,
    bytes_written: u64,
    #[serde(default)]
    bytes_discarded: u64,
    pub errors: u64,
    throttled: u64,
    latency: Latencies,
}

#[derive(Debug, Deserialize, Serialize)]
struct Latencies {
    reads: Latency,
    writes: Latency,
    flushes: Latency,
    discards: Latency,
    write_zeroes: Latency,
}

#[derive(Debug, Deserialize, Serialize)]
struct Latency {
    total_ns: u64,
    p50_ns: Option<u64>,
    p99_ns: Option<u64>,
    p999_ns: Option<u64>,
    /// For each bucket that is not empty: the nanoseconds at which it ends, and its requests.
    histogram: Vec<(u64, u64)>,
}

impl Latency {
    fn of(stats: &OpStats) -> Self {
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let [p50_ns, p99_ns, p999_ns] =
            [0.5, 0.99, 0.999].map(|fraction| stats.latency.quantile(fraction).map(nanos));
        let histogram = stats.latency.buckets().map(|(end, count)| (nanos(end), count)).collect();
        Self { total_ns: nanos(stats.time), p50_ns, p99_ns, p999_ns, histogram }
    }
}

impl DiskStats {
    pub fn of(stats: &virtio_devices::DiskStats) -> Self {
        Self {
            reads: stats.reads.count,
            writes: stats.writes.count,
            flushes: stats.flushes.count,
            discards: stats.discards.count,
            write_zeroes: stats.write_zeroes.count,
            bytes_read: stats.reads.bytes,
            bytes_written: stats.writes.bytes,
            bytes_discarded: stats.discards.bytes,
            errors: stats.errors,
            throttled: stats.throttled,
            latency: Latencies {
                reads: Latency::of(&stats.reads),
                writes: Latency::of(&stats.writes),
                flushes: Latency::of(&stats.flushes),
                discards: Latency::of(&stats.discards),
                write_zeroes: Latency::of(&stats.write_zeroes),
            },
        }
    }

    /// A table of counters and one of latencies, with the disks' names under `title`.
    pub fn tables(title: &str, disks: &[(String, Self)]) -> String {
        let mebibytes = |bytes: u64| format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20));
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
        let time =
            |nanos: Option<u64>| or_dash(nanos.map(|n| format!("{:.1?}", Duration::from_nanos(n))));
        let latencies = disks.iter().map(|(name, Self { latency, throttled, .. })| {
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
        let counted = [
            title, "READS", "READ", "WRITES", "WRITTEN", "FLUSHES", "DISCARDS", "ZEROES", "ERRORS",
        ];
        let timed =
            [title, "READ_P50", "READ_P99", "WRITE_P50", "WRITE_P99", "FLUSH_P99", "THROTTLED"];
        paragraphs([table(counted, counters), table(timed, latencies)])
    }
}
