//! Lets a daemon that starts wait for its cards, which can take many seconds to make their VFs.

use std::convert::Infallible;
use std::time::Duration;

use engine::{Context, Engine};
use parking_lot::RwLock;

/// Each card holds this for reading while it is being set up.
#[derive(Default)]
struct Setups(RwLock<()>);

pub(super) fn during_setup<T>(cx: &Context, work: impl FnOnce() -> T) -> T {
    let setups = cx.engine.shared::<Setups>();
    let _in_progress = setups.0.read();
    work()
}

/// Waits until no card is being set up, or for `timeout`.
pub fn wait_for_cards(engine: &Engine, timeout: Duration) {
    let setups = engine.shared::<Setups>();
    // A writer that blocked would hold up the cards that have yet to begin.
    let is_idle = || Ok::<_, Infallible>((!setups.0.is_locked()).then_some(()));
    let _ = durable_file::retry(timeout, is_idle);
}
