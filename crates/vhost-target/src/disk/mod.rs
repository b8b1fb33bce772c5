//! What every kind of disk has, whichever protocol its guest speaks: counters, latency histograms
//! and rate limits.

mod debt;
mod histogram;
mod limit;
mod meter;
mod overdue;
mod stats;
mod throttle;

use std::io;
use std::sync::{Arc, mpsc};

use bdev::{Bdev, ErrorPolicy, IoError, OnError, Op, Request};
use executor::Local;

pub use histogram::Histogram;
pub use limit::{Direction, Limit};
pub(crate) use meter::{Meter, Metered};
pub use stats::{DiskStats, OpStats};

use crate::Cores;
use crate::report::Report;

/// A policy that logs the start of a hold. `prefix` says which of a device's disks it is for.
pub(crate) fn policy(on_error: OnError, report: &Arc<Report>, prefix: String) -> Arc<ErrorPolicy> {
    let report = report.clone();
    ErrorPolicy::new(on_error, move |cause| {
        report.warn(format_args!("{prefix}requests are held: {cause}"));
    })
}

/// Flushes `bdev` and lets go of it. This blocks, so it is not for one of the cores' own threads.
pub(crate) fn flush(cores: &Cores, bdev: Arc<dyn Bdev>) -> io::Result<()> {
    let (reply, flushed) = mpsc::channel();
    cores.control.handle().send(move |local| {
        // The receiver waits for this.
        start_flush(local, bdev, move |result| _ = reply.send(result));
    });
    flushed.recv().map_err(io::Error::other)?.map_err(io::Error::other)
}

/// Flushes `bdev` in a task, lets go of it, and calls `done`.
pub(crate) fn start_flush(
    local: &Local,
    bdev: Arc<dyn Bdev>,
    done: impl FnOnce(Result<(), IoError>) + 'static,
) {
    let executor = local.clone();
    local.spawn(async move {
        let mut flush = Request::new();
        flush.prepare(Op::Flush, 0);
        let result = bdev::execute(&executor, &*bdev, flush).await.result();
        drop(bdev);
        done(result);
    });
}

/// Says what failed, for the log.
#[cold]
pub(crate) fn failure(request: &Request, error: IoError) -> String {
    let what = match request.op() {
        Op::Flush => return format!("a flush failed: {error}"),
        Op::Read => "reading",
        Op::Write => "writing",
        Op::Discard { .. } => "discarding",
        _ => "zeroing",
    };
    format!("{what} {} bytes at {} failed: {error}", request.size(), request.offset())
}
