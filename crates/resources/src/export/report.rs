//! An export in `status` and `stats`.

use serde::{Deserialize, Serialize};

use control_api::Health;
use control_api::tables::{Rows, table};
use engine::topology::size::Size;

#[derive(Deserialize, Serialize)]
pub(super) struct ExportStatus {
    /// The bdev, or which snapshots.
    pub(super) source: String,
    pub(super) address: String,
    pub(super) tls: bool,
    pub(super) read_only: bool,
    pub(super) connections: usize,
    pub(super) last_error: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct ExportStats {
    pub(super) requests: u64,
    pub(super) errors: u64,
    pub(super) bytes_read: u64,
    pub(super) bytes_written: u64,
}

pub(super) fn status_table(rows: &Rows) -> String {
    let exports = rows.with_health().map(|(name, health, it): (_, Health, ExportStatus)| {
        let state = health.describe("listening", &[(it.read_only, "read-only"), (it.tls, "TLS")]);
        [name, it.source, state, it.connections.to_string(), it.address]
    });
    table(["EXPORT", "SOURCE", "STATE", "CLIENTS", "ADDRESS"], exports)
}

pub(super) fn stats_table(rows: &Rows) -> String {
    let exports = rows.each().map(|(name, it): (_, ExportStats)| {
        let [read, written] = [it.bytes_read, it.bytes_written].map(|n| Size(n).to_string());
        [name, it.requests.to_string(), read, written, it.errors.to_string()]
    });
    table(["EXPORT", "REQUESTS", "READ", "WRITTEN", "ERRORS"], exports)
}
