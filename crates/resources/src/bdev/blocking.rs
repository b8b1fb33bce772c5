//! Requests of the control plane's own to a running bdev, on the calling thread. None waits for
//! what may never come, such as free space.

use std::sync::{Arc, mpsc};

use bdev::{Bdev, Blocking, IoError, Op, Request, execute};
use executor::Handle;

pub(crate) fn hurried(bdev: &Arc<dyn Bdev>) -> Result<Blocking, IoError> {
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

/// Flushes a bdev as its user stops. If the calling thread can get no descriptors for an executor,
/// the flush runs on `fallback`.
pub(crate) fn last_flush(bdev: &Arc<dyn Bdev>, fallback: &Handle) -> Result<(), IoError> {
    let cause = match hurried(bdev) {
        Ok(mut io) => return io.run(Op::Flush, 0),
        Err(cause) => cause,
    };
    let ((reply, result), bdev) = (mpsc::channel(), bdev.clone());
    fallback.send(move |local| {
        let executor = local.clone();
        local.spawn(async move {
            let mut flush = Request::new();
            flush.set_failfast(true);
            let flushed = execute(&executor, &*bdev, flush).await.result();
            // The bdev may be closed and opened again as soon as the caller has the result.
            drop(bdev);
            let _ = reply.send(flushed);
        });
    });
    result.recv().unwrap_or(Err(cause))
}
