//! One request, for code off the fast path.

use std::future::poll_fn;
use std::task::Poll;

use executor::Local;

use crate::{Bdev, Opening, Request};

/// Runs one request on a channel opened for it, and returns it with its result.
pub async fn execute(local: &Local, bdev: &dyn Bdev, mut request: Request) -> Request {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let mut channel = match bdev.open(&Opening::new(local, &waker, 1)) {
        Ok(channel) => channel,
        Err(error) => {
            request.set_result(Err(error.into()));
            return request;
        }
    };
    channel.submit(request);
    let mut done = Vec::new();
    poll_fn(|_| {
        channel.poll(&mut done);
        done.pop().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
