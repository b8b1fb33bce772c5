//! What every kind of disk has, whichever protocol its guest speaks: its meter, and the check
//! that it is the disk which its guest had.

mod admission;
mod arrival;
mod batch;
mod check;
pub(crate) mod departure;
mod fingerprint;
mod meter;
pub(crate) mod record;

use std::io;
use std::sync::{Arc, mpsc};

use bdev::{Bdev, ErrorPolicy, IoError, OnError};

pub(crate) use meter::GuestMeter;
pub(crate) use queue_runtime::{Metered, can_repeat, failure};

use crate::Cores;
use crate::report::Report;

/// A policy that logs the start of a hold. `prefix` says which of a device's disks it is for.
pub(crate) fn policy(on_error: OnError, report: &Arc<Report>, prefix: String) -> Arc<ErrorPolicy> {
    let report = report.clone();
    ErrorPolicy::new(on_error, move |cause| {
        report.warn(format_args!("{prefix}requests are held: {cause}"));
    })
}

/// One of a device's disks.
#[derive(Clone)]
pub(crate) struct GuestDisk {
    /// Tells it from the device's others, in 24 bits.
    pub(crate) key: u32,
    /// A checksum of its serial number, if another disk can be plugged into its place.
    pub(crate) serial: u32,
    /// What starts a line about it in the log.
    pub(crate) prefix: String,
    pub(crate) bdev: Arc<dyn Bdev>,
    pub(crate) meter: Arc<GuestMeter>,
}

/// Flushes `bdev` and lets go of it. This blocks, so it is not for one of the cores' own threads.
///
/// Storage that is full or out of reach is not waited for, and is no error: the bdev has lost
/// nothing, and tells the next process if it does. Nor is a loss that the bdev has yet to report to
/// its guest, which it keeps for that guest's next flush.
pub(crate) fn last_flush(cores: &Cores, bdev: Arc<dyn Bdev>, report: &Report) -> io::Result<()> {
    let (reply, flushed) = mpsc::channel();
    cores.control().send(move |local| {
        let executor = local.clone();
        local.spawn(async move {
            let result = batch::flush(&executor, &*bdev, std::future::ready(())).await;
            drop(bdev);
            // The receiver waits for this.
            _ = reply.send(result);
        });
    });
    match flushed.recv().map_err(io::Error::other)? {
        Err(error) if error.is_transient() => {
            report.warn(format_args!("the last flush was left out: {error}"));
            Ok(())
        }
        Err(error @ IoError::WritesLost) => {
            report.error(format_args!("the last flush has found that {error}"));
            Ok(())
        }
        result => result.map_err(io::Error::other),
    }
}
