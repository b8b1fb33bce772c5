//! Requests of the control plane's own to a running bdev, on the calling thread. None waits for
//! what may never come, such as free space.

use std::sync::Arc;

use bdev::{Bdev, Blocking, IoError, Op, Request};

fn hurried(bdev: &Arc<dyn Bdev>) -> Result<Blocking, IoError> {
    Ok(Blocking::new(bdev.clone())?.hurry_when(|| true))
}

/// Runs the requests side by side.
pub fn run_all(bdev: &Arc<dyn Bdev>, requests: Vec<Request>) -> Result<(), IoError> {
    hurried(bdev)?.run_all(requests).map(drop)
}

/// Runs one operation that has no data.
pub fn run(bdev: &Arc<dyn Bdev>, op: Op, offset: u64) -> Result<(), IoError> {
    hurried(bdev)?.run(op, offset)
}
