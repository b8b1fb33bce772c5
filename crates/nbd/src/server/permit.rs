//! Counts of the connections that are in some state.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// How many [`Permit`]s there are.
#[derive(Default)]
pub(super) struct Permits(Arc<AtomicUsize>);

impl Permits {
    pub(super) fn take(&self) -> Permit {
        self.0.fetch_add(1, SeqCst);
        Permit(self.0.clone())
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Counts as one for as long as it lives.
pub(super) struct Permit(Arc<AtomicUsize>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
