//! Starts the saved resources that have failed for a cause that may pass.
//!
//! A server may be away, and a daemon that was killed keeps its locks until its last I/O has ended.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::engine::Engine;
use super::lingering;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(super) async fn run(engine: Weak<Mutex<Engine>>, is_due: Arc<Notify>) {
    let mut pause = FIRST_PAUSE;
    loop {
        is_due.notified().await;
        tokio::time::sleep(pause).await;
        let Some(engine) = engine.upgrade() else { return };
        let mut engine = lingering::turn(&engine).await;
        let remains = tokio::task::spawn_blocking(move || engine.retry()).await;
        pause = if remains.unwrap_or(false) { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
    }
}
