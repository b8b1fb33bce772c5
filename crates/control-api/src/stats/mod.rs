//! The result of `stats`: counters since each core or resource started.

mod disk;
mod port;

use serde::{Deserialize, Serialize};

pub use self::disk::{BlkStats, DiskStats, ExportStats, Latencies, Latency, LunStats, ScsiStats};
pub use self::port::{Drops, PortStats};
use crate::by_section::{Entry, section_reports};
use crate::measure::{Metric, counter};
use crate::{BySection, ReportOf, Table, measured};

const RING_ERRORS: Metric = counter("{section}_ring_errors_total")
    .help("Times that a queue of the device could not start or had to stop.");

/// The counters of the cores and the resources.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Stats {
    /// The cores that serve queues.
    pub cores: Vec<CoreStats>,
    /// The running resources that count anything.
    #[serde(flatten)]
    pub resources: BySection<Counters>,
}

impl Stats {
    /// The resources whose counters are a `T`, in the order of their names.
    pub fn each<'a, T: ReportOf<Counters> + 'a>(
        &'a self,
    ) -> impl Iterator<Item = (&'a str, &'a T)> {
        self.resources.iter().filter_map(|(_, name, counters)| Some((name, T::of(counters)?)))
    }
}

measured! {
    /// The counters of a thread that serves queues.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct CoreStats {
        /// The CPU that the core runs on.
        pub cpu: usize,
        /// Time that the core spent on work, and neither spinning nor asleep.
        pub busy_seconds: f64 => counter("core_busy_seconds_total"),
        /// Times that the core went to sleep.
        pub sleeps: u64 => counter("core_sleeps_total"),
    }
}

section_reports! {
    /// One resource in `stats`.
    pub enum Counters {
        "blk" => Blk(BlkStats),
        "scsi" => Scsi(ScsiStats),
        "export" => Export(ExportStats),
        "port" => Port(PortStats),
    }
}

impl Entry for Counters {
    fn read(section: &str, members: Table) -> serde_json::Result<Self> {
        Ok(Self::read_report(section, members))
    }
}

impl Counters {
    /// The disk that the resource is, or the disks that it has, each with its address if it is a LUN.
    pub fn disks(&self) -> Vec<(Option<String>, &DiskStats)> {
        match self {
            Self::Blk(BlkStats { disk, .. }) | Self::Export(ExportStats { disk, .. }) => {
                vec![(None, disk)]
            }
            Self::Scsi(scsi) => scsi.luns.iter().map(|it| (Some(it.address()), &it.disk)).collect(),
            _ => Vec::new(),
        }
    }
}
