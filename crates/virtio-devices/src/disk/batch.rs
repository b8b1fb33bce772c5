//! A device's own requests, which no guest has made. They fail fast if storage is full or out of reach.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bdev::{Bdev, IoError, Op, Opening, Request};
use executor::Local;
use futures_lite::future::poll_fn;

/// How long a stop waits for storage that does not answer.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs `requests` together on a channel of their own, which is hurried once `hurry` is ready.
/// Returns them in order if all have succeeded.
pub(super) async fn run(
    local: &Local,
    bdev: &dyn Bdev,
    requests: Vec<Request>,
    hurry: impl Future,
) -> Result<Vec<Request>, IoError> {
    let (waker, count) = (poll_fn(|cx| Poll::Ready(cx.waker().clone())).await, requests.len());
    let mut channel = bdev.open(&Opening::new(local, &waker, count))?;
    for (mut request, tag) in requests.into_iter().zip(0..) {
        request.set_tag(tag);
        request.set_failfast(true);
        channel.submit(request);
    }
    let (mut done, mut hurry, mut is_hurried) = (Vec::new(), pin!(hurry), false);
    poll_fn(|cx| {
        if !is_hurried && hurry.as_mut().poll(cx).is_ready() {
            is_hurried = true;
            channel.hurry();
        }
        channel.poll(&mut done);
        if done.len() == count { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    done.sort_by_key(Request::tag);
    done.iter().try_for_each(Request::result).map(|()| done)
}

pub(super) async fn flush(
    local: &Local,
    bdev: &dyn Bdev,
    hurry: impl Future,
) -> Result<(), IoError> {
    let mut flush = Request::new();
    flush.prepare(Op::Flush, 0);
    run(local, bdev, vec![flush], hurry).await.map(drop)
}
