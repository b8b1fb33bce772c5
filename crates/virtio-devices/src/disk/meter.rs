//! A disk's meter, with what is known of its guest: whether it is let in, and what it has written.

use std::ops::Deref;
use std::sync::Arc;

use bdev::{ErrorPolicy, OnError};
use parking_lot::Mutex;
use queue_runtime::{Admission, AdmissionControl, Meter, Refusal};

use super::admission::{AdmissionState, CheckResult};
use super::fingerprint::block_at;

/// A [`Meter`] that serves a guest only the disk which it had.
#[derive(Debug)]
pub(crate) struct GuestMeter {
    meter: Arc<Meter>,
    admission: Arc<SharedAdmission>,
    inherited: Mutex<InheritedWrites>,
}

/// What the guest has written under another process.
#[derive(Debug, Default)]
struct InheritedWrites {
    /// The blocks that the guest wrote last.
    blocks: Vec<u64>,
    /// The meter's count of changes when the guest came here.
    changes_before: u64,
}

#[derive(Debug, Default)]
struct SharedAdmission(Mutex<AdmissionState>);

impl AdmissionControl for SharedAdmission {
    fn admission(&self, on_error: OnError) -> Admission {
        self.0.lock().admission(on_error)
    }

    fn take_lost_writes(&self) -> bool {
        let mut admission = self.0.lock();
        admission.changed();
        std::mem::take(&mut admission.guest.has_lost_writes)
    }

    fn refusal(&self) -> Option<Refusal> {
        self.0.lock().refusal()
    }
}

impl Deref for GuestMeter {
    type Target = Arc<Meter>;

    fn deref(&self) -> &Arc<Meter> {
        &self.meter
    }
}

impl GuestMeter {
    pub(crate) fn new(policy: Arc<ErrorPolicy>) -> Arc<Self> {
        let admission = Arc::<SharedAdmission>::default();
        let meter = Meter::with_admission_control(policy, admission.clone());
        Arc::new(Self { meter, admission, inherited: Mutex::default() })
    }

    /// Looks at or changes the admission, and has the channels take up a change.
    pub(super) fn with_admission<T>(&self, act: impl FnOnce(&mut AdmissionState) -> T) -> T {
        let (mut state, on_error) = (self.admission.0.lock(), self.policy().get());
        let before = state.admission(on_error);
        let output = act(&mut state);
        if state.admission(on_error) != before {
            self.meter.refresh();
        }
        output
    }

    /// Whether a guest is served only the disk that it had. Turning that off lets in one that waits.
    pub(crate) fn set_verified(&self, is_verified: bool) {
        self.with_admission(|admission| {
            admission.is_unverified = !is_verified;
            if !is_verified {
                admission.record_result(CheckResult::Passed);
                admission.guest.other_disk.take().inspect(|_| admission.changed());
            }
        });
    }

    /// Has the guest's next flush fail.
    pub(crate) fn lose_writes(&self) {
        self.with_admission(|admission| {
            admission.guest.has_lost_writes = true;
            admission.changed();
        });
    }

    /// Up to `most` different blocks, among them the last that each queue has written.
    pub(super) fn last_written(&self, most: usize) -> Vec<u64> {
        let inherited = self.inherited.lock();
        let since = self.changes() - inherited.changes_before;
        let own = self.recent_changes().into_iter().filter_map(block_at);
        let own = own.take(since.try_into().unwrap_or(usize::MAX));
        let mut blocks = Vec::new();
        for block in own.chain(inherited.blocks.iter().copied()) {
            if blocks.len() < most && !blocks.contains(&block) {
                blocks.push(block);
            }
        }
        blocks
    }

    /// Takes over what the guest has written under another process.
    pub(super) fn inherit(&self, blocks: Vec<u64>, is_unflushed: bool) {
        *self.inherited.lock() = InheritedWrites { blocks, changes_before: self.changes() };
        if is_unflushed {
            self.mark_unflushed();
        }
    }
}
