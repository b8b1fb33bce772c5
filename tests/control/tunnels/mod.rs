//! `vxlan` ports: against Linux's own, and against sockets that play the peer and the wire.

mod linux;
mod mistakes;
mod protection;

use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::Operator;

fn drops(daemon: &Daemon, port: &str) -> Value {
    serde_json::from_str::<Value>(&daemon.ok("stats --json")).unwrap()["port"][port]["drops"].take()
}

/// Waits until exactly `count` have been dropped for `reason`.
#[track_caller]
fn await_drops(daemon: &Daemon, port: &str, reason: &str, count: u64) {
    let seen = || Ok(drops(daemon, port)[reason].as_u64().filter(|&seen| seen >= count));
    assert_eq!(wait_until(reason, WAIT_TIMEOUT, seen).unwrap(), count, "{reason}");
}
