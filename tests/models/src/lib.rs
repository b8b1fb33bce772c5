//! Checks the sleep and wake handshakes with loom, on code that `build.rs` takes from the product.

#![cfg(test)]

mod mailbox;
mod ring;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mailbox::{Local, PollMode};

/// Whether `scenario` is true in every interleaving.
fn always(scenario: fn() -> bool) -> bool {
    let holds = Arc::new(AtomicBool::new(true));
    let shared = holds.clone();
    loom::model(move || _ = shared.fetch_and(scenario(), Ordering::Relaxed));
    holds.load(Ordering::Relaxed)
}
