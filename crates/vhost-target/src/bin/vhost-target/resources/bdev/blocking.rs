//! Requests of the control plane's own to a running bdev, on the calling thread.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bdev::{Bdev, IoError, Op, Opening, Request};
use executor::{Executor, PollMode};

/// Runs the requests side by side. None waits for what may never come, such as free space.
pub(crate) fn run_all(bdev: &Arc<dyn Bdev>, requests: Vec<Request>) -> Result<(), IoError> {
    let mut executor = Executor::new(PollMode::Adaptive)?;
    let (local, bdev, count) = (executor.local().clone(), bdev.clone(), requests.len());
    executor.block_on(async move {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let (mut channel, mut done) =
            (bdev.open(&Opening::new(&local, &waker, count))?, Vec::new());
        requests.into_iter().for_each(|request| channel.submit(request));
        channel.hurry();
        poll_fn(|_| {
            channel.poll(&mut done);
            if done.len() < count { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        done.iter().try_for_each(Request::result)
    })
}

/// Runs one operation that has no data.
pub(crate) fn run(bdev: &Arc<dyn Bdev>, op: Op, offset: u64) -> Result<(), IoError> {
    let mut request = Request::new();
    request.prepare(op, offset);
    run_all(bdev, vec![request])
}
