//! The scripted front end against the binary, where `status`, a second process or `/proc` is needed.

mod containment;
mod dirty_log;
mod handover;
mod holding;
mod leaks;
mod restart;
mod succession;

use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_vhost-target");

/// On one core, which all of its devices share.
fn on_one_core(topology: &str) -> String {
    format!("cores = [{}]\n{topology}", rig::cpu::allowed().unwrap()[0])
}

fn start(topology: &str) -> Daemon {
    Daemon::start(BINARY, &on_one_core(topology)).unwrap()
}

fn status(daemon: &Daemon) -> Value {
    serde_json::from_str(&daemon.cli(["status", "--json"]).unwrap()).unwrap()
}

/// Waits until the part of `status --json` at `pointer` holds `text`.
#[track_caller]
fn await_status(daemon: &Daemon, pointer: &str, text: &str) {
    let mut last = Value::Null;
    let seen = wait_until(text, WAIT_TIMEOUT, || {
        last = status(daemon).pointer(pointer).cloned().unwrap_or_default();
        Ok(last.to_string().contains(text).then_some(()))
    });
    assert!(seen.is_ok(), "{pointer} lacks {text:?}: {last}");
}

/// What a command that must fail says.
#[track_caller]
fn refusal(daemon: &Daemon, line: &str) -> String {
    let output = daemon.try_cli(line.split(' ')).unwrap();
    assert_eq!(output.status.code(), Some(1), "{line}");
    String::from_utf8(output.stderr).unwrap()
}
