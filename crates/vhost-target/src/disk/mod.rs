//! What every kind of disk has, whichever protocol its guest speaks: counters, latency histograms
//! and rate limits.

mod debt;
mod histogram;
mod limit;
mod meter;
mod stats;
mod throttle;

use std::io;
use std::sync::{Arc, mpsc};

use bdev::{Bdev, IoError, Op, Request};

pub use histogram::Histogram;
pub use limit::{Direction, Limit};
pub(crate) use meter::{Meter, Metered};
pub use stats::{DiskStats, OpStats};

use crate::Cores;

/// Flushes `bdev` and lets go of it. This blocks, so it is not for one of the cores' own threads.
pub(crate) fn flush(cores: &Cores, bdev: Arc<dyn Bdev>) -> io::Result<()> {
    let (reply, flushed) = mpsc::channel();
    cores.control.handle().send(move |local| {
        let executor = local.clone();
        local.spawn(async move {
            let mut flush = Request::new();
            flush.prepare(Op::Flush, 0);
            let result = bdev::execute(&executor, &*bdev, flush).await.result();
            drop(bdev);
            // The receiver waits for this.
            let _ = reply.send(result);
        });
    });
    flushed.recv().map_err(io::Error::other)?.map_err(io::Error::other)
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
