//! The command line and the daemon, as an operator meets them.

mod accidents;
mod changes;
mod check;
mod crypt;
mod drift;
mod export;
mod export_clients;
mod golden;
mod growth;
mod images;
mod jobs;
mod limits;
mod monitoring;
mod nbd;
mod ports;
mod process;
mod published;
mod raid;
mod rbd;
mod replicas;
mod rollback;
mod rpc;
mod run_file;
mod scsi;
mod sockets;
mod spdk;
mod sriov;
mod state;
mod tunnels;
mod uplinks;
mod volumes;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Output;

use rig::blk::{Checker, Options};
use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_vhost-target");

const RAM: &str = r#"
[bdev.ram]
kind = "ram"
size = "1MiB"

[blk.vda]
bdev = "ram"
socket = "vda.sock"
"#;

const FILE: &str = r#"
[bdev.image]
kind = "file"
path = "disk.raw"
size = "1MiB"

[blk.vdb]
bdev = "image"
socket = "vdb.sock"
"#;

/// What the tests do to a daemon. Command lines are split at spaces.
trait Operator {
    /// Runs a command that must succeed, and returns its output.
    fn ok(&self, line: &str) -> String;
    /// Runs a command that must exit with 1, and returns its complaint.
    fn refused(&self, line: &str) -> String;
    /// Runs a command that must succeed, and returns its warnings.
    fn warned(&self, line: &str) -> String;
    fn write(&self, name: &str, contents: impl AsRef<[u8]>);
    fn status(&self) -> Value;
    /// Attaches a client, as a VM would.
    fn attach(&self, socket: &str) -> Checker;
    /// Waits until the daemon has seen the device's client come or go.
    fn await_connected(&self, device: &str, connected: bool);
    /// Waits for a daemon that was started by hand.
    fn await_answer(&self);
    fn mode_of(&self, name: &str) -> u32;
    /// Runs a topology over saved state, stops again, and returns what could not be applied.
    fn run_unapplied(&mut self, topology: &str) -> String;
}

impl Operator for Daemon {
    fn ok(&self, line: &str) -> String {
        self.cli(line.split(' ')).unwrap()
    }

    fn refused(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.try_cli(line.split(' ')).unwrap();
        let complaint = String::from_utf8(stderr).unwrap();
        assert_eq!((status.code(), stdout.as_slice()), (Some(1), &[][..]), "{line}: {complaint}");
        complaint
    }

    fn warned(&self, line: &str) -> String {
        let Output { status, stderr, .. } = self.try_cli(line.split(' ')).unwrap();
        let warnings = String::from_utf8(stderr).unwrap();
        assert!(status.success(), "{line}: {warnings}");
        warnings
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.ok("status --json")).unwrap()
    }

    fn attach(&self, socket: &str) -> Checker {
        Checker::connect(&self.path(socket), Options::default()).unwrap()
    }

    fn await_connected(&self, device: &str, connected: bool) {
        let seen = || Ok((self.status()["blk"][device]["connected"] == connected).then_some(()));
        wait_until("the client to come or go", WAIT_TIMEOUT, seen).unwrap();
    }

    fn await_answer(&self) {
        wait_until("the daemon to answer", WAIT_TIMEOUT, || Ok(self.cli(["status"]).ok())).unwrap();
    }

    fn run_unapplied(&mut self, topology: &str) -> String {
        self.run(topology).unwrap();
        let unapplied = run_file::settled_unapplied(self);
        self.terminate().unwrap();
        unapplied
    }

    fn mode_of(&self, name: &str) -> u32 {
        fs::symlink_metadata(self.path(name)).unwrap().mode() & 0o777
    }
}

fn start(topology: &str) -> Daemon {
    Daemon::start(BINARY, topology).unwrap()
}

/// A directory with no daemon in it yet.
fn stopped() -> Daemon {
    Daemon::new(BINARY).unwrap()
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}
