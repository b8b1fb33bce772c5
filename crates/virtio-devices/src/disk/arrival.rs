//! How a disk receives a guest that may have run before: under the last process, or on another host.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use executor::Local;
use futures_channel::oneshot;

use super::GuestDisk;
use super::admission::{CheckResult, Guest};
use super::check::Check;
use super::fingerprint::{Fingerprint, MAX_SAMPLES};
use super::record::{Fact, Identity};
use crate::Refusal;
use crate::report::Report;

/// The time between attempts to start the thread that drops a cache.
const THREAD_RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl GuestDisk {
    /// Has `notify` called whenever its [notes](Self::notes) change by themselves.
    pub(crate) fn watch(&self, notify: impl Fn() + Send + 'static) {
        self.meter.with_admission(|admission| admission.notify = Some(Box::new(notify)));
    }

    /// What the next process must know if it gets this guest.
    pub(crate) fn notes(&self) -> Vec<Fact> {
        let mut identity = Identity::of(self);
        self.meter.with_admission(|admission| {
            if admission.guest.has_lost_writes {
                identity.cache_epoch = !identity.cache_epoch;
            }
            let identity = Fact::Identity(admission.guest.other_disk.unwrap_or(identity));
            let has_lost_writes = admission.guest.has_lost_writes;
            let expected = admission.unconfirmed().cloned();
            let expected =
                expected.map(|it| Fact::Fingerprint(Fingerprint { has_lost_writes, ..it }));
            expected.into_iter().chain([identity]).collect()
        })
    }

    /// What only a process that takes over in an upgrade can be told.
    pub(crate) fn written(&self) -> Fact {
        let blocks = self.meter.last_written(MAX_SAMPLES);
        Fact::Written { blocks, is_unflushed: self.meter.is_unflushed() }
    }

    /// Takes one of the [notes](Self::notes) of the last process that served this guest.
    pub(crate) fn restore(&self, fact: Fact, report: &Report) {
        match fact {
            Fact::Identity(had) => self.compare_identity(had, report),
            Fact::Fingerprint(expected) => self.expect(expected, CheckResult::Pending),
            Fact::Written { blocks, is_unflushed } => self.meter.inherit(blocks, is_unflushed),
            Fact::Paused(_) => {}
        }
    }

    fn compare_identity(&self, had: Identity, report: &Report) {
        let now = Identity::of(self);
        // A server that is out of reach has not said which disk it has.
        let is_unknown = self.bdev.is_remote() && (had.disk == 0 || now.disk == 0);
        let is_other = had.disk != now.disk && !is_unknown;
        let is_refused = self.meter.with_admission(|admission| {
            // A guest that was waiting for its own disk has never had the last one.
            if admission.guest.expected.is_none() {
                admission.guest.other_disk =
                    Some(had).filter(|_| is_other && !admission.is_unverified);
                admission.guest.has_lost_writes |= !is_other && had.cache_epoch != now.cache_epoch;
            }
            admission.guest.other_disk.is_some()
        });
        if is_refused {
            log_refusal(report, &self.prefix, Refusal::Replaced);
        }
    }

    /// Takes the fingerprint that a guest has brought in its rings. `is_known` says that the guest
    /// was on this host before, so that its [notes](Self::notes) have been restored.
    pub(crate) fn receive(&self, mut left: Fingerprint, is_known: bool, report: &Report) {
        let changes = self.meter.changes();
        // A guest that was paused may be given a copy in place of its disk, if a check can tell so.
        let can_tell_copy = left.was_read && !left.was_replaced;
        let (is_settled, changes_then) = self.meter.with_admission(|admission| {
            let Guest { other_disk, expected, has_lost_writes, .. } = &admission.guest;
            let own = admission.departures.iter().rev().find(|(it, _)| *it == left);
            let stays_refused = other_disk.is_some() && !can_tell_copy;
            (stays_refused || expected.is_some() || *has_lost_writes, own.map(|it| it.1))
        });
        if is_known && is_settled {
            return;
        }
        left.is_unflushed &= !is_known && changes_then.is_none();
        self.meter.inherit(left.contents.blocks(), false);
        // The samples could miss these changes.
        let is_used_since =
            left.content_id.is_none() && changes_then.is_some_and(|it| it != changes);
        let result = if is_used_since {
            CheckResult::Refused(Refusal::Different)
        } else {
            CheckResult::Pending
        };
        self.expect(left, result);
        self.meter
            .with_admission(|it| it.refusal())
            .inspect(|&it| log_refusal(report, &self.prefix, it));
    }

    fn expect(&self, expected: Fingerprint, result: CheckResult) {
        self.meter.with_admission(|admission| {
            admission.guest.has_lost_writes |= expected.has_lost_writes;
            admission.guest.expected =
                Some((expected, result)).filter(|_| !admission.is_unverified);
            admission.guest.check = None;
        });
    }

    /// Drops this host's cache of storage that other hosts can write, and keeps the guest out
    /// meanwhile. Even a guest that boots here may have run on one of those last.
    pub(crate) fn drop_stale_cache(&self, local: &Local, report: &Arc<Report>) {
        if self.bdev.is_exclusive() || self.bdev.is_remote() || self.bdev.info().read_only() {
            return;
        }
        self.meter.with_admission(|admission| admission.cache_drops += 1);
        self.start_cache_drop(local, report);
    }

    /// Without a thread, the guest stays out and this is tried again: the cache may be stale.
    fn start_cache_drop(&self, local: &Local, report: &Arc<Report>) {
        let (disk, own_report) = (self.clone(), report.clone());
        let drop_cache = move || {
            disk.end_cache_drop(disk.bdev.drop_cache(0..disk.bdev.info().size()), &own_report);
        };
        let Err(cause) = thread::Builder::new().name("drop-cache".into()).spawn(drop_cache) else {
            return;
        };
        let Self { key, serial, prefix, .. } = self.clone();
        report.warn(format_args!("{prefix}requests wait for a thread to drop the cache: {cause}"));
        // Weak, so that a disk which is removed meanwhile lets go of its storage.
        let (bdev, meter) = (Arc::downgrade(&self.bdev), Arc::downgrade(&self.meter));
        let (executor, report) = (local.clone(), report.clone());
        local.spawn(async move {
            executor.sleep(THREAD_RETRY_INTERVAL).await;
            if let Some((bdev, meter)) = bdev.upgrade().zip(meter.upgrade()) {
                Self { key, serial, prefix, bdev, meter }.start_cache_drop(&executor, &report);
            }
        });
    }

    fn end_cache_drop(&self, result: io::Result<()>, report: &Report) {
        if let Err(cause) = result {
            report
                .error(format_args!("{}the host's cache cannot be dropped: {cause}", self.prefix));
        }
        self.meter.with_admission(|admission| admission.cache_drops -= 1);
    }

    /// Starts to check the disk in a task, if that is due.
    pub(crate) fn start_check(&self, local: &Local, report: &Arc<Report>) {
        let (check, cancelled) = oneshot::channel();
        let expected = self.meter.with_admission(|admission| {
            let (expected, result) = admission.guest.expected.clone()?;
            let is_final =
                matches!(result, CheckResult::Passed | CheckResult::Refused(Refusal::Different));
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
        self.meter.with_admission(|admission| admission.guest.check = None);
    }

    /// Keeps the guest out until the session has seen this disk.
    pub(crate) fn plug_in(&self) {
        self.meter.with_admission(|admission| admission.guest.is_unexamined = true);
    }

    /// Whether a check has passed, and the guest has yet to be [let in](Self::open_to_guest).
    pub(crate) fn has_passed(&self) -> bool {
        self.meter.with_admission(|it| matches!(it.guest.expected, Some((_, CheckResult::Passed))))
    }

    /// Called once the in-flight log has [notes](Self::notes) that were taken after `has_passed`.
    pub(crate) fn open_to_guest(&self, has_passed: bool) {
        self.meter.with_admission(|admission| {
            admission.guest.is_unexamined = false;
            if has_passed {
                (admission.guest.expected, admission.guest.check) = (None, None);
            }
        });
    }

    /// The guest has reset the device or has gone, so the next one starts afresh.
    pub(crate) fn forget_guest(&self) {
        self.meter.with_admission(|admission| admission.guest = Guest::default());
    }
}

pub(super) fn log_refusal(report: &Report, prefix: &str, refusal: Refusal) {
    report.warn(format_args!("{prefix}the guest is not served: {refusal}"));
}
