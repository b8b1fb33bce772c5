//! Starts the saved resources whose files were still locked when the daemon started.
//!
//! A daemon that was killed keeps its locks until its last I/O has ended, however slow that is.

use std::sync::Weak;
use std::time::Duration;

use tokio::sync::Mutex;

use super::engine::Engine;
use super::lingering;

/// The seconds before each attempt. In all, they outlast a SCSI command with its retries.
const PAUSES: [u64; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

pub(super) async fn while_locked(engine: Weak<Mutex<Engine>>) {
    for pause in PAUSES {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        let Some(engine) = engine.upgrade() else { return };
        let mut engine = lingering::turn(&engine).await;
        if !tokio::task::spawn_blocking(move || engine.retry_locked()).await.unwrap_or(false) {
            return;
        }
    }
}
