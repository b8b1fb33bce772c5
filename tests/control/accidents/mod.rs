//! What operators and hosts do by accident, none of which may lose, swap or leak data.

mod arrays;
mod consent;
mod encryption;
mod exhaustion;
mod files;
mod hung_mount;
mod identity;
mod pools;
mod remote;
mod simulation;

use std::collections::BTreeSet;

use rig::Daemon;
use rig::remote::{NbdClient, NbdRequest};

const MIB: u32 = 1 << 20;

/// A `file` bdev of 64 MiB in `NAME.raw`.
fn file(name: &str) -> String {
    format!("bdev.{name} = {{ kind = 'file', path = '{name}.raw', size = '64M' }}\n")
}

/// An export of a bdev, on a socket of the same name.
fn export(name: &str) -> String {
    format!("export.{name} = {{ bdev = '{name}', socket = '{name}' }}\n")
}

/// An exported volume of 16 MiB in pool `p`.
fn volume(name: &str) -> String {
    format!("bdev.{name} = {{ kind = 'lvol', pool = 'p', size = '16M' }}\n{}", export(name))
}

/// Fills an export's first MiB with `byte`, and flushes.
fn put(daemon: &Daemon, socket: &str, byte: u8) {
    let mut client = NbdClient::connect(&daemon.path(socket)).unwrap();
    client.call(0, NbdRequest::Write(&vec![byte; MIB as usize])).unwrap();
    client.call(0, NbdRequest::Flush).unwrap();
}

/// The distinct bytes in an export's first MiB, or `None` if it cannot be read.
fn get(daemon: &Daemon, socket: &str) -> Option<Vec<u8>> {
    let mut client = NbdClient::connect(&daemon.path(socket)).ok()?;
    let data = client.call(0, NbdRequest::Read(MIB)).ok()?;
    Some(BTreeSet::from_iter(data).into_iter().collect())
}
