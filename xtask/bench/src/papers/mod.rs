//! The `papers` suite: the experiments of the four papers behind this project, on our system.
//!
//! An experiment visits all of its points in each round, so that a drift of the host's speed shows
//! as spread and not as a trend.

mod raid;
mod spdk;
mod sriov;

use super::crypto::workloads;
use super::experiment::Experiment;

pub(super) fn experiments() -> Vec<Experiment> {
    let experiment = |name, title, axis, measure| Experiment { name, title, axis, measure };
    vec![
        experiment("spdk-cores", "Scaling over cores, with six disks a core", "Cores", spdk::cores),
        experiment("spdk-limited", "Disks limited to 10,000 IOPS each", "Disks", spdk::limited),
        experiment("spdk-depths", "Two disks on one core, by queue depth", "Depth", spdk::depths),
        experiment("raid-threads", "RAID levels over threads", "Threads", raid::threads),
        experiment("sriov-uplink", "Frames through an uplink and back", "Guests", sriov::uplink),
        experiment("sriov-chain", "Frames along a chain of guests", "Guests", sriov::chain),
        experiment("multi-buffer", "Time for one buffer", "Workload", workloads::measure),
    ]
}

/// "1 core" or "4 cores".
fn cores(count: usize) -> String {
    format!("{count} core{}", if count == 1 { "" } else { "s" })
}
