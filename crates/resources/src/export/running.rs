//! An export while it runs: its limits, what it gives the next daemon, and its last flush.

use std::fs;
use std::net::TcpListener;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, IoError};
use control_api::stats::{Counters, ExportStats};
use engine::topology::Problem;
use nbd::{Server, WriteCount};
use parking_lot::Mutex;
use queue_runtime::Limit;

use super::ExportSpec;
use crate::bdev::blocking;
use crate::disk::{disk_stats, disk_warning, flush_problem};
use crate::limit::Buckets;
use crate::{Context, HandoverState, Running};

/// For how long unused `bandwidth` is saved up.
const BANDWIDTH_BURST: Duration = Duration::from_millis(50);

pub(super) struct RunningExport {
    pub(super) server: Server,
    /// The cores' control thread.
    pub(super) control: executor::Handle,
    pub(super) limits: Limits,
    /// The spec that the export started with, for the keys that cannot change while it runs.
    pub(super) spec: ExportSpec,
    pub(super) tcp_listener: Option<TcpListener>,
    /// The bdev, if clients may write it.
    pub(super) writable: Option<Arc<dyn Bdev>>,
    pub(super) write_count: Option<WriteCount>,
}

/// The buckets of an export's `limit` and `bandwidth`, which last for as long as their rates do.
#[derive(Default)]
pub(super) struct Limits {
    own: Buckets,
    bandwidth: Mutex<Option<(NonZeroU64, Limit)>>,
}

impl Limits {
    /// Takes up the rates of `spec`, and returns all limits that the export is under.
    pub(super) fn update(&self, spec: &ExportSpec, cx: &Context) -> Result<Vec<Limit>, Problem> {
        let mut limits = spec.limit.limits(&self.own, cx)?;
        let rate = spec.bandwidth.and_then(|rate| NonZeroU64::new(rate.0));
        let mut bandwidth = self.bandwidth.lock();
        if bandwidth.as_ref().map(|(rate, _)| *rate) != rate {
            *bandwidth = rate.map(|rate| (rate, Limit::bandwidth(rate, BANDWIDTH_BURST)));
        }
        limits.extend(bandwidth.iter().map(|(_, limit)| limit.clone()));
        Ok(limits)
    }
}

/// Opens the count of unflushed writes. An export serves without one, with a warning.
pub(super) fn write_count(bdev: &dyn Bdev, cx: &Context) -> Option<WriteCount> {
    let path = cx.state_dir.join(format!("export-{}.writes", cx.id.name.abbreviated(64)));
    if !cx.options.is_known && cx.handover.is_none() {
        // A file that is there was left by an export that has since been deleted.
        let _ = fs::remove_file(&path);
    }
    let count = WriteCount::open(&path, bdev.cache_epoch());
    let warn =
        |error: &_| tracing::warn!("{}: a crash could hide lost writes: {path:?}: {error}", cx.id);
    count.inspect_err(warn).ok()
}

impl Running for RunningExport {
    fn is_connected(&self) -> bool {
        self.server.status().connections > 0
    }

    fn warnings(&self) -> Vec<String> {
        Vec::from_iter(disk_warning(&self.server.stats()))
    }

    fn stats(&self) -> Option<Counters> {
        let (requests, disk) = (self.server.status().requests, disk_stats(&self.server.stats()));
        Some(ExportStats { requests, disk }.into())
    }

    fn set_cpus(&self, cpus: &[usize]) {
        self.server.set_cpus(cpus);
    }

    /// The connections are not here: the cores pass them on with every other device's clients.
    fn save(&self) -> Result<HandoverState, Problem> {
        // Whichever daemon starts the export next reads its certificates again.
        self.spec.check_certificates()?;
        HandoverState::of(&self.tcp_listener)
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        drop((self.server, self.tcp_listener));
        let Some(bdev) = self.writable else { return Ok(()) };
        match blocking::last_flush(&bdev, &self.control) {
            // After a transient error the bdev still has all the writes, and keeps them.
            Err(error) if error.is_transient() => {}
            // The bdev keeps this report for the next client's flush.
            Err(error @ IoError::WritesLost) => {
                tracing::error!("an export's last flush has found that {error}");
            }
            Err(error) => return Err(flush_problem(std::io::Error::other(error))),
            Ok(()) => self.write_count.iter().for_each(WriteCount::note_flush),
        }
        Ok(())
    }
}
