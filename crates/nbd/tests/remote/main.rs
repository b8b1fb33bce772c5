//! The client against nbdkit and qemu-nbd, and the server against clients good and bad.

mod allocation;
mod certificates;
mod client;
mod handover;
mod hostile;
mod identity;
mod on_cores;
mod outages;
mod raw;
mod server;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use bdev::{Bdev, IoError, Op};
use conformance::User;
use nbd::{Nbd, Options, Uri};
use rig::remote::NbdServer;
use rig::{WAIT_TIMEOUT, wait_until};
use tempfile::TempDir;

/// A folder with a blank image of 16 MiB, and a place for a socket.
struct Site(TempDir);

impl Site {
    /// `None` if the programs are not installed.
    fn new() -> Option<Self> {
        rig::require(rig::program("nbdkit").and(rig::program("qemu-nbd")))?;
        let site = Self(rig::tmpfs_dir().unwrap());
        File::create(site.path("disk.raw")).unwrap().set_len(16 << 20).unwrap();
        Some(site)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn uri(&self) -> Uri {
        format!("nbd+unix:///?socket={}", self.path("nbd.sock").display()).parse().unwrap()
    }

    fn nbdkit(&self, line: &str) -> NbdServer {
        let args = ["--threads=16"].into_iter().chain(line.split_whitespace());
        NbdServer::nbdkit(&self.path("nbd.sock"), args).unwrap()
    }

    fn open(&self, options: Options) -> Nbd {
        options.open(&self.uri()).unwrap()
    }
}

/// For a server that is expected to answer, however busy the machine is.
fn patient() -> Options {
    Nbd::options().timeout(WAIT_TIMEOUT)
}

fn hasty() -> Options {
    Nbd::options().timeout(Duration::from_millis(200))
}

fn await_reachable(device: &Nbd, wanted: bool) {
    let has_happened = || Ok((device.is_reachable() == wanted).then_some(()));
    wait_until("the connection to come or go", WAIT_TIMEOUT, has_happened).unwrap();
}

/// Flushes again for as long as the trouble is of a kind that passes.
fn flush(user: &mut User) -> Result<(), IoError> {
    let has_ended = |result: &Result<(), IoError>| !result.is_err_and(IoError::is_transient);
    let attempt = || Ok(Some(user.run(Op::Flush, 0, &[]).map(drop)).filter(has_ended));
    wait_until("a flush to end", WAIT_TIMEOUT, attempt).unwrap()
}
