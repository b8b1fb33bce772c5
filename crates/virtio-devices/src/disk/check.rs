//! The task that compares a disk with the fingerprint that its guest has brought.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use bdev::{Bdev, IoError};
use executor::Local;
use futures_channel::oneshot;
use futures_lite::future::{or, poll_fn};

use super::GuestMeter;
use super::admission::CheckResult;
use super::arrival::log_refusal;
use super::fingerprint::{Contents, Fingerprint};
use crate::Refusal;
use crate::report::Report;

/// The time between attempts to check a disk that is out of reach, or has yet to grow.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Check {
    pub(super) local: Local,
    pub(super) bdev: Arc<dyn Bdev>,
    pub(super) expected: Fingerprint,
    pub(super) cancelled: oneshot::Receiver<Infallible>,
}

impl Check {
    pub(super) async fn run(
        mut self,
        meter: Weak<GuestMeter>,
        report: Arc<Report>,
        prefix: String,
    ) {
        loop {
            let outcome = self.compare().await;
            let result = outcome.map_or_else(CheckResult::Refused, |()| CheckResult::Passed);
            let Some(meter) = meter.upgrade().filter(|_| self.cancelled.try_recv().is_ok()) else {
                return;
            };
            if let (true, Err(refusal)) =
                (meter.with_admission(|it| it.record_result(result)), outcome)
            {
                log_refusal(&report, &prefix, refusal);
            }
            drop(meter);
            let may_pass = matches!(outcome, Err(Refusal::Smaller(_) | Refusal::Unreadable(_)));
            if !may_pass || self.wait(self.local.sleep(RETRY_INTERVAL)).await.is_err() {
                return;
            }
        }
    }

    async fn compare(&mut self) -> Result<(), Refusal> {
        let (bdev, expected) = (self.bdev.clone(), self.expected.clone());
        let ids = expected.content_id.zip(bdev.content_id());
        if expected.was_replaced || ids.is_some_and(|(left, found)| left != found) {
            return Err(Refusal::Different);
        } else if expected.is_unflushed {
            return Err(Refusal::Unflushed);
        } else if !bdev.is_reachable() {
            return Err(Refusal::Unreadable(IoError::Unavailable));
        } else if bdev.info().size() < expected.size {
            return Err(Refusal::Smaller(expected.size));
        } else if ids.is_some() {
            return Ok(());
        }
        let found = self.read().await.map_err(Refusal::Unreadable)?;
        if found.is_none_or(|it| it == expected.contents) {
            Ok(())
        } else {
            Err(Refusal::Different)
        }
    }

    /// Reads what the last host has read, once nothing that it reads can be stale.
    async fn read(&mut self) -> Result<Option<Contents>, IoError> {
        let claim = self.bdev.claim_writing();
        let is_granted = |cx: &mut Context<'_>| {
            let is_granted = claim.as_ref().is_none_or(|claim| claim.is_granted(cx.waker()));
            if is_granted { Poll::Ready(()) } else { Poll::Pending }
        };
        self.wait(poll_fn(is_granted)).await?;
        if !self.bdev.is_exclusive() {
            let ((reply, dropped), bdev) = (oneshot::channel(), self.bdev.clone());
            let drop_cache = move || _ = reply.send(bdev.drop_cache(0..bdev.info().size()));
            thread::Builder::new().name("drop-cache".into()).spawn(drop_cache)?;
            self.wait(dropped).await?.map_err(|_| IoError::Unavailable)??;
        }
        let Self { local, bdev, expected, cancelled } = self;
        if !expected.was_read {
            return Ok(None);
        }
        let blocks = expected.contents.blocks();
        Contents::read(local, &**bdev, expected.size, &blocks, cancelled).await.map(Some)
    }

    /// Fails if the check is cancelled first.
    async fn wait<T>(&mut self, event: impl Future<Output = T>) -> Result<T, IoError> {
        let cancelled = async {
            let Err(oneshot::Canceled) = (&mut self.cancelled).await;
            Err(IoError::Unavailable)
        };
        or(cancelled, async { Ok(event.await) }).await
    }
}
