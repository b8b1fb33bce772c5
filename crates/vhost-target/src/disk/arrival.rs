//! Compares a disk with what a guest that has run before knows of its own.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use bdev::{Bdev, IoError};
use executor::Local;
use futures_channel::oneshot;
use futures_lite::future::{or, poll_fn};

use super::admission::{Guest, Refusal, Verdict};
use super::fingerprint::{Contents, Fingerprint, MAX_SAMPLES};
use super::record::{Fact, Identity};
use super::{GuestDisk, Meter};
use crate::report::Report;

/// The time between attempts to check a disk that is out of reach, or has yet to grow.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

impl GuestDisk {
    /// Has `notify` called whenever its [notes](Self::notes) change by themselves.
    pub(crate) fn watch(&self, notify: impl Fn() + Send + 'static) {
        self.meter.admit(|admission| admission.notify = Some(Box::new(notify)));
    }

    /// What the next process must know if it gets this guest.
    pub(crate) fn notes(&self) -> Vec<Fact> {
        let mut identity = Identity::of(&*self.bdev);
        self.meter.admit(|admission| {
            if admission.guest.has_lost_writes {
                identity.cache_epoch = !identity.cache_epoch;
            }
            let identity = Fact::Identity(admission.guest.other_disk.unwrap_or(identity));
            let expected = admission.unconfirmed().cloned().map(Fact::Fingerprint);
            [identity].into_iter().chain(expected).collect()
        })
    }

    /// What only a process that takes over in an upgrade can be told.
    pub(crate) fn written(&self) -> Fact {
        let blocks = self.meter.last_written(MAX_SAMPLES);
        Fact::Written { blocks, is_unflushed: self.meter.is_unflushed() }
    }

    /// Takes one of the [notes](Self::notes) of the last process that served this guest.
    pub(crate) fn recall(&self, fact: Fact, report: &Report) {
        match fact {
            Fact::Identity(had) => self.compare_identity(had, report),
            Fact::Fingerprint(expected) => self.expect(expected, Verdict::Pending),
            Fact::Written { blocks, is_unflushed } => self.meter.inherit(blocks, is_unflushed),
        }
    }

    fn compare_identity(&self, had: Identity, report: &Report) {
        let now = Identity::of(&*self.bdev);
        // A server that is out of reach has not said which disk it has.
        let is_unknown = self.bdev.is_remote() && (had.disk == 0 || now.disk == 0);
        let is_other = had.disk != now.disk && !is_unknown;
        let is_refused = self.meter.admit(|admission| {
            admission.guest.other_disk = Some(had).filter(|_| is_other && !admission.is_unverified);
            admission.guest.has_lost_writes |= had.cache_epoch != now.cache_epoch;
            admission.guest.other_disk.is_some()
        });
        if is_refused {
            announce(report, &self.prefix, Refusal::Replaced);
        }
    }

    /// Takes the fingerprint that a guest has brought in its rings. `is_known` says that the guest
    /// was on this host before, so that its [notes](Self::notes) have been recalled.
    pub(crate) fn receive(&self, mut left: Fingerprint, is_known: bool, report: &Report) {
        let changes = self.meter.changes();
        let (is_settled, changes_then) = self.meter.admit(|admission| {
            let Guest { other_disk, expected, has_lost_writes, .. } = &admission.guest;
            let own = admission.departures.iter().rev().find(|(it, _)| *it == left);
            (other_disk.is_some() || expected.is_some() || *has_lost_writes, own.map(|it| it.1))
        });
        if is_known && is_settled {
            return;
        }
        left.is_unflushed &= !is_known && changes_then.is_none();
        self.meter.admit(|admission| admission.guest.has_lost_writes |= left.has_lost_writes);
        self.meter.inherit(left.contents.blocks(), false);
        // The samples could miss these changes.
        let is_used_since =
            left.content_id.is_none() && changes_then.is_some_and(|it| it != changes);
        let verdict =
            if is_used_since { Verdict::Refused(Refusal::Different) } else { Verdict::Pending };
        self.expect(left, verdict);
        self.meter.admit(|it| it.refusal()).inspect(|&it| announce(report, &self.prefix, it));
    }

    fn expect(&self, expected: Fingerprint, verdict: Verdict) {
        self.meter.admit(|admission| {
            admission.guest.expected =
                Some((expected, verdict)).filter(|_| !admission.is_unverified);
            admission.guest.check = None;
        });
    }

    /// Starts to check the disk in a task, if that is due.
    pub(crate) fn start_check(&self, local: &Local, report: &Arc<Report>) {
        let (check, cancelled) = oneshot::channel();
        let expected = self.meter.admit(|admission| {
            let (expected, verdict) = admission.guest.expected.clone()?;
            let is_final =
                matches!(verdict, Verdict::Passed | Verdict::Refused(Refusal::Different));
            (!is_final && admission.guest.check.is_none())
                .then(|| admission.guest.check = Some(check))?;
            Some(expected)
        });
        let Some(expected) = expected else { return };
        let check = Check { local: local.clone(), bdev: self.bdev.clone(), expected, cancelled };
        local.spawn(check.run(Arc::downgrade(&self.meter), report.clone(), self.prefix.clone()));
    }

    /// Ends the check, which may be waiting for the storage's lock.
    pub(crate) fn stop_check(&self) {
        self.meter.admit(|admission| admission.guest.check = None);
    }

    /// Whether a check has passed, and the guest has yet to be [let in](Self::let_in).
    pub(crate) fn has_passed(&self) -> bool {
        self.meter.admit(|it| matches!(it.guest.expected, Some((_, Verdict::Passed))))
    }

    /// Called once [notes](Self::notes) from after the check are in the in-flight log.
    pub(crate) fn let_in(&self) {
        self.meter
            .admit(|admission| (admission.guest.expected, admission.guest.check) = (None, None));
    }

    /// The guest has reset the device or has gone, so the next one starts afresh.
    pub(crate) fn forget_guest(&self) {
        self.meter.admit(|admission| admission.guest = Guest::default());
    }
}

fn announce(report: &Report, prefix: &str, refusal: Refusal) {
    report.warn(format_args!("{prefix}the guest is not served: {refusal}"));
}

struct Check {
    local: Local,
    bdev: Arc<dyn Bdev>,
    expected: Fingerprint,
    cancelled: oneshot::Receiver<Infallible>,
}

impl Check {
    async fn run(mut self, meter: Weak<Meter>, report: Arc<Report>, prefix: String) {
        loop {
            let outcome = self.compare().await;
            let verdict = outcome.map_or_else(Verdict::Refused, |()| Verdict::Passed);
            let Some(meter) = meter.upgrade().filter(|_| self.cancelled.try_recv().is_ok()) else {
                return;
            };
            if let (true, Err(refusal)) = (meter.admit(|it| it.judge(verdict)), outcome) {
                announce(&report, &prefix, refusal);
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
        let is_granted = |cx: &mut std::task::Context<'_>| {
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
