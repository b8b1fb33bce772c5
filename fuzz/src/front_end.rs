//! A vhost-user front end that sends whatever it is told to.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::LazyLock;

use executor::PollMode;
use guest_mem::{GuestAddr, Mapping, MemoryMap, Region};
use rustix::event::EventfdFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;
use vhost_target::Cores;

pub(crate) const MEMORY: usize = 1 << 20;
pub(crate) const VERSION_1: u64 = 1 << 32;

pub(crate) static CORES: LazyLock<Cores> = LazyLock::new(|| {
    let cpus = executor::allowed_cpus().unwrap();
    Cores::start(&[cpus[std::process::id() as usize % cpus.len()]], PollMode::Adaptive).unwrap()
});

pub(crate) fn listen() -> (TempDir, PathBuf, UnixListener) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    (folder, path, listener)
}

pub(crate) fn memfd(len: usize) -> File {
    let file =
        File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    file
}

pub(crate) fn map(file: &File, len: usize) -> MemoryMap {
    let mapping = Mapping::shared(file.try_clone().unwrap(), 0, len).unwrap();
    MemoryMap::new().with(Region::new(GuestAddr(0), mapping)).unwrap()
}

pub(crate) fn eventfd() -> OwnedFd {
    rustix::event::eventfd(0, EventfdFlags::NONBLOCK).unwrap()
}

pub(crate) fn ring(eventfd: &OwnedFd) {
    rustix::io::write(eventfd, &1_u64.to_ne_bytes()).unwrap();
}

pub(crate) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub(crate) fn message(request: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let header = [request.into(), flags.into(), u32::try_from(payload.len()).unwrap()];
    [header.map(u32::to_ne_bytes).as_flattened(), payload].concat()
}

/// Whether the back end was still there to take it.
pub(crate) fn send(socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> bool {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)));
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).is_ok()
}
