//! The disks in `stats`, whichever protocol serves them.

use serde_json::Value as Json;

use super::{Entry, items};

/// A disk's counters of requests, each with the word for one of them.
pub const OPERATIONS: [(&str, &str); 5] = [
    ("reads", "read"),
    ("writes", "write"),
    ("flushes", "flush"),
    ("discards", "discard"),
    ("write_zeroes", "write_zeroes"),
];

pub struct Disk<'a> {
    /// As `TARGET:LUN`, if its device has many.
    pub lun: Option<String>,
    pub counters: &'a Json,
}

impl<'a> Disk<'a> {
    /// The disk that a resource is, or those that it has.
    pub fn all_of(entry: Entry<'a>) -> impl Iterator<Item = Self> {
        let own = Self { lun: None, counters: entry.members };
        let luns = items(&entry.members["luns"]).map(|counters| Self {
            lun: Some(format!("{}:{}", counters["target"], counters["lun"])),
            counters,
        });
        [own].into_iter().chain(luns).filter(|disk| disk.counters["latency"]["reads"].is_object())
    }

    /// Whether this member of `stats` is a disk's, or holds disks.
    pub fn owns(key: &str) -> bool {
        ["bytes_read", "bytes_written", "errors", "throttled", "latency", "luns"].contains(&key)
            || OPERATIONS.iter().any(|&(counter, _)| counter == key)
    }
}

/// For each bucket of a disk's histogram that is not empty, in order: the nanoseconds at which it
/// ends, and its requests.
pub fn buckets<'a>(
    counters: &'a Json,
    operation: &str,
) -> impl Iterator<Item = (u64, u64)> + use<'a> {
    let pairs = items(&counters["latency"][operation]["histogram"]);
    pairs.filter_map(|pair| pair[0].as_u64().zip(pair[1].as_u64()))
}
