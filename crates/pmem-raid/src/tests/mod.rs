//! The crate's tests. They are in the crate since the simulator of persistence has to see every
//! streamed line and every fence.

#![expect(clippy::cast_possible_truncation, reason = "all sizes here are small")]

mod allocation;
mod arithmetic;
mod crashes;
mod fixture;
mod formats;
mod mappings;
mod membership;
pub(crate) mod power;
mod sectors;
mod service;
mod stage;
mod workload;

use std::cell::Cell;

use crate::Kernels;

thread_local! {
    /// What this thread uses in place of the best kernels.
    pub(crate) static CHOSEN_KERNELS: Cell<Option<&'static Kernels>> = const { Cell::new(None) };
}
