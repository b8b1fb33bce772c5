//! How a resource reads the state of the whole daemon.

use std::sync::{Arc, OnceLock, Weak};

use super::live::Live;
use super::report::{Stats, Status};
use crate::monitor::Sample;

/// Weak, since the daemon owns whatever holds this.
#[derive(Clone, Default)]
pub(crate) struct Reporter(Arc<OnceLock<Weak<Live>>>);

impl Reporter {
    /// Shares `live`, and has its reporter report on it.
    pub(super) fn share(live: Live) -> Arc<Live> {
        let live = Arc::new(live);
        live.reporter.0.get_or_init(|| Arc::downgrade(&live));
        live
    }

    /// There is none once the daemon has gone.
    pub(crate) fn sample(&self) -> Option<Sample> {
        let live = self.0.get()?.upgrade()?;
        Some(Sample::new(Status::of(&live), Stats::of(&live)))
    }
}
