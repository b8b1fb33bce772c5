//! Memory of our own that a trusted process fills or reads on request.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::Mapping;

/// A sealed memfd that is plain bytes to its owner, except while it is [lent](Self::lend).
///
/// This is never guest memory. The borrower is trusted to leave it alone between loans.
#[derive(Debug)]
pub struct LendableBuffer {
    memfd: OwnedFd,
    mapping: Mapping,
}

impl LendableBuffer {
    /// Makes `len` bytes of zeros, on huge pages if the host has them, since a borrower that maps
    /// the buffer for each loan would otherwise take a fault for each page.
    pub fn new(name: &str, len: usize) -> io::Result<Self> {
        let memfd = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memfd, len as u64)?;
        fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::memfd_huge(memfd.as_fd(), len)?;
        for page in 0..len / Mapping::HUGE_PAGE {
            mapping.make_huge(page * Mapping::HUGE_PAGE).map_err(io::Error::other)?;
        }
        Ok(Self { memfd, mapping })
    }

    /// The descriptor to pass on. No reference to the bytes exists while it is borrowed.
    pub fn lend(&mut self) -> BorrowedFd<'_> {
        self.memfd.as_fd()
    }
}

impl Deref for LendableBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the seals keep the bytes mapped, and they change only under `&mut self`.
        unsafe { std::slice::from_raw_parts(self.mapping.start(), self.mapping.size()) }
    }
}

impl DerefMut for LendableBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the seals keep the bytes mapped, and `&mut self` excludes a loan.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start(), self.mapping.size()) }
    }
}
