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
use executor::Local;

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
    /// Tells the disk from the device's other disks, in 24 bits.
    pub(crate) key: u32,
    /// A checksum of the disk's serial number, if another disk can be plugged into its place.
    pub(crate) serial: u32,
    /// The prefix of log lines about the disk.
    pub(crate) prefix: String,
    pub(crate) bdev: Arc<dyn Bdev>,
    pub(crate) meter: Arc<GuestMeter>,
}

/// Runs `work` on the control thread, and returns once it has ended and dropped what it held. This
/// blocks, so it is not for one of the cores' own threads.
pub(crate) fn on_control_thread<T: Send + 'static>(
    cores: &Cores,
    work: impl AsyncFnOnce(Local) -> T + Send + 'static,
) -> io::Result<T> {
    let (reply, result) = mpsc::channel();
    cores.control().send(move |local| {
        let executor = local.clone();
        local.spawn(async move {
            let output = work(executor).await;
            _ = reply.send(output);
        });
    });
    result.recv().map_err(io::Error::other)
}

/// Flushes a disk whose queues have stopped.
///
/// Storage that is full or out of reach is not waited for, and is no error: the bdev has lost
/// nothing, and tells the next process if it does. Nor is a loss that the bdev has yet to report to
/// its guest, which it keeps for that guest's next flush.
pub(crate) async fn last_flush(local: &Local, bdev: &dyn Bdev, report: &Report) -> io::Result<()> {
    match batch::flush(local, bdev, std::future::ready(())).await {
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
