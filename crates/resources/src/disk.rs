//! What every disk has, whichever protocol its guest speaks: a serial number and counters.

use std::time::Duration;

use bdev::IoError;
use control_api::stats::{DiskStats, Latencies, Latency};
use serde_json::Value as Json;
use virtio_devices::{OpStats, Refusal};

use control_api::text::quoted;
use engine::topology::spec::Folder;
use engine::topology::value::{Value, verbatim, words};
use engine::topology::{Name, Problem, schema};

/// VIRTIO_BLK_ID_BYTES (virtio 1.2, section 5.2.6).
const MAX_SERIAL_BYTES: usize = 20;

/// A serial number of at most `MAX` bytes, which is virtio-blk's 20 or SCSI's 36.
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

/// The warning in `status` while a disk's requests are held for this cause.
fn held_warning(cause: IoError) -> String {
    let remedy = match cause {
        IoError::NoSpace => "there is space",
        _ => "it is back",
    };
    format!("its requests are held: {cause}; they go on by themselves once {remedy}")
}

/// Refuses an interval so long that a guest would take its disk for hung.
pub(crate) fn check_interrupt_interval(interval: Duration) -> Result<(), Problem> {
    if interval <= Duration::from_secs(1) {
        return Ok(());
    }
    Err(Problem::new("the interval is too long", "give at most 1s").under("interrupt_interval"))
}

/// Storage that is merely busy answers sooner than this.
const LONGEST_HEALTHY_WAIT: Duration = Duration::from_secs(2);

/// The warning in `status` if the disk's guest is refused, its requests are held or its storage seems
/// to hang.
pub(crate) fn disk_warning(stats: &virtio_devices::DiskStats) -> Option<String> {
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

pub(crate) fn flush_problem(error: std::io::Error) -> Problem {
    let cause = format!("the last flush failed: {error}");
    Problem::new(cause, "check the storage and the guest's data")
}

fn latency(stats: &OpStats) -> Latency {
    let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    let [p50_ns, p99_ns, p999_ns] =
        [0.5, 0.99, 0.999].map(|fraction| stats.latency.quantile(fraction).map(nanos));
    let histogram = stats.latency.buckets().map(|(end, count)| (nanos(end), count)).collect();
    Latency { total_ns: nanos(stats.time), p50_ns, p99_ns, p999_ns, histogram }
}

/// A disk's counters, for `stats`.
pub(crate) fn disk_stats(stats: &virtio_devices::DiskStats) -> DiskStats {
    DiskStats {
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
            reads: latency(&stats.reads),
            writes: latency(&stats.writes),
            flushes: latency(&stats.flushes),
            discards: latency(&stats.discards),
            write_zeroes: latency(&stats.write_zeroes),
        },
    }
}
