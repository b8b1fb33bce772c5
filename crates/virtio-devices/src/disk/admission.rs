//! Whether a disk is the one that its guest had, and so whether the guest's requests are let in.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt;

use bdev::OnError;
use futures_channel::oneshot;
use queue_runtime::{Admission, Refusal};

use super::fingerprint::Fingerprint;
use super::record::Identity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CheckResult {
    Pending,
    /// The disk stays closed until the in-flight log no longer asks for a check, which would fail
    /// once the guest has written.
    Passed,
    Refused(Refusal),
}

/// What a disk knows about its present guest.
#[derive(Debug, Default)]
pub(super) struct Guest {
    /// The disk that the guest had, if that is not this one.
    pub(super) other_disk: Option<Identity>,
    /// The state that the guest expects, until the disk is found to be in it.
    pub(super) expected: Option<(Fingerprint, CheckResult)>,
    /// Dropping this ends the check that is under way.
    pub(super) check: Option<oneshot::Sender<Infallible>>,
    pub(super) has_lost_writes: bool,
    /// The disk has just been plugged in, and the guest may have had it before.
    pub(super) is_unexamined: bool,
}

#[derive(Default)]
pub(super) struct AdmissionState {
    pub(super) guest: Guest,
    /// The operator has said to serve any guest.
    pub(super) is_unverified: bool,
    /// How many threads are dropping this host's cache of the disk, which may be stale.
    pub(super) cache_drops: usize,
    /// The latest states that guests have left the disk in, each with its count of changes then.
    pub(super) departures: VecDeque<(Fingerprint, u64)>,
    /// Has the session bring the in-flight log up to date.
    pub(super) notify: Option<Box<dyn Fn() + Send>>,
}

impl AdmissionState {
    pub(super) fn admission(&self, on_error: OnError) -> Admission {
        match (self.guest.other_disk, &self.guest.expected) {
            (_, Some((_, CheckResult::Pending))) => Admission::Closed,
            (Some(_), _) => Admission::Failing,
            (_, Some((_, CheckResult::Refused(_)))) if on_error == OnError::Fail => {
                Admission::Failing
            }
            (_, Some(_)) => Admission::Closed,
            _ if self.guest.is_unexamined || self.cache_drops > 0 => Admission::Closed,
            _ if self.guest.has_lost_writes => Admission::FailsFlush,
            _ => Admission::Open,
        }
    }

    pub(super) fn refusal(&self) -> Option<Refusal> {
        match (self.guest.other_disk, &self.guest.expected) {
            (_, Some((_, CheckResult::Pending))) => None,
            (Some(_), _) => Some(Refusal::Replaced),
            (_, Some((_, CheckResult::Refused(refusal)))) => Some(*refusal),
            _ => None,
        }
    }

    /// The state that the disk has not been found to be in.
    pub(super) fn unconfirmed(&self) -> Option<&Fingerprint> {
        let expected = self.guest.expected.as_ref();
        expected.filter(|(_, result)| *result != CheckResult::Passed).map(|(it, _)| it)
    }

    /// Records how a check has gone so far, and returns whether that is a change.
    pub(super) fn record_result(&mut self, result: CheckResult) -> bool {
        match &mut self.guest.expected {
            Some((_, last)) if *last != result && *last != CheckResult::Passed => *last = result,
            _ => return false,
        }
        match result {
            CheckResult::Passed => self.guest.other_disk = None,
            // A guest that has reconnected to no copy of its disk gets errors, and does not wait.
            CheckResult::Refused(Refusal::Different) if self.guest.other_disk.is_some() => {
                self.guest.expected = None;
            }
            _ => {}
        }
        self.changed();
        true
    }

    pub(super) fn changed(&self) {
        self.notify.iter().for_each(|notify| notify());
    }
}

impl fmt::Debug for AdmissionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.guest.fmt(f)
    }
}
