//! libblkio against the daemon: random multi-segment I/O, checked against a model.

mod cores;
mod moves;
mod restart;
mod sandbox;
mod storage;
mod upgrade;
mod volumes;

use std::path::Path;

use rig::Daemon;
use rig::blk::{Checker, Options};

const BINARY: &str = env!("CARGO_BIN_EXE_vhost-target");
/// Small, so that random requests keep meeting each other's data.
const DISK_LEN: usize = 16 << 20;
const REQUESTS: usize = 4000;
const SOCKET: &str = "vda.sock";

/// A topology that serves one bdev, whose keys are `bdev`, at [`SOCKET`].
fn one_disk(bdev: &str) -> String {
    format!(
        "version = 1
         bdev.disk = {{ {bdev} }}
         blk.vda = {{ bdev = 'disk', socket = '{SOCKET}' }}"
    )
}

/// The keys of a RAM bdev.
fn ram() -> String {
    format!("kind = 'ram', size = {DISK_LEN}")
}

/// The keys of a file bdev, which the daemon creates.
fn file(image: &Path, direct: bool) -> String {
    format!("kind = 'file', path = '{}', size = {DISK_LEN}, direct = {direct}", image.display())
}

fn connect(daemon: &Daemon, socket: &str, options: Options) -> Checker {
    Checker::connect(&daemon.path(socket), options).unwrap()
}

/// Catches a back end that reads back what it wrote, but keeps it in the wrong place.
#[track_caller]
fn assert_image_holds(image: &Path, expected: &[u8]) {
    let actual = std::fs::read(image).unwrap();
    assert_eq!(actual.len(), expected.len(), "the image's length");
    let difference = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
    assert_eq!(difference, None, "the first byte where the image differs");
}
