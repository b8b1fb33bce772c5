//! What a switch or a port passes to the process that takes over from this one.
//!
//! Both processes may hold a port open at once, but only one may move frames at a time.
//! `docs/formats.md` specifies the serialized states.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::{Deserialize, Serialize};

/// A port's state, and the descriptors to which the state refers by index.
#[derive(Debug)]
pub struct Saved<T> {
    /// The part that is serialized.
    pub state: T,
    /// The descriptors, which the new process must receive in this order.
    pub fds: Vec<OwnedFd>,
}

impl<T> Saved<T> {
    /// A duplicate of the descriptor at `index`.
    pub(crate) fn fd(&self, index: usize) -> io::Result<OwnedFd> {
        self.fds.get(index).ok_or_else(|| io::Error::other("a descriptor is missing"))?.try_clone()
    }
}

/// Appends a duplicate of `fd` to `fds`, and returns its index.
pub(crate) fn pass(fds: &mut Vec<OwnedFd>, fd: impl AsFd) -> io::Result<usize> {
    fds.push(fd.as_fd().try_clone_to_owned()?);
    Ok(fds.len() - 1)
}

/// Memory of a fixed size that another process can map. It starts as zeros.
pub(crate) fn memfd(name: &str, len: usize) -> io::Result<File> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Learned addresses, by the name of the port or peer that has them.
///
/// Each is two numbers in a flat list, its key and its age, since guests wait while it is parsed.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct SavedMacs(pub(crate) BTreeMap<String, Vec<u64>>);
