//! The crate's tests. They are in the crate since the simulator of persistence has to see every
//! streamed line and every fence.

#![expect(clippy::cast_possible_truncation, reason = "all sizes here are small")]

mod ages;
mod allocation;
mod arithmetic;
mod costs;
mod crashes;
mod discards;
mod fixture;
mod formats;
mod mappings;
mod membership;
mod outages;
pub(crate) mod power;
mod replicas;
mod scrubs;
mod sectors;
mod server;
mod service;
mod stepped;
mod takeovers;
mod workload;

use std::cell::Cell;
use std::time::Instant;

use crate::Kernels;
use crate::shared::IntentLimits;
use crate::stripe::Flush;

thread_local! {
    /// What this thread uses in place of the best kernels.
    pub(crate) static CHOSEN_KERNELS: Cell<Option<&'static Kernels>> = const { Cell::new(None) };
    /// What this thread uses in place of the limits for intents, which suit only large arrays.
    pub(crate) static INTENT_LIMITS: Cell<Option<IntentLimits>> = const { Cell::new(None) };
    /// Flushes of this kind are left out.
    pub(crate) static TAKEN_OUT_FLUSH: Cell<Option<Flush>> = const { Cell::new(None) };
    /// The time on this thread, if it stands still.
    pub(crate) static TIME: Cell<Option<Instant>> = const { Cell::new(None) };
}
