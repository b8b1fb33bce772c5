//! Parity, copies and streaming stores, in the best instructions that the processor has.

#![expect(unsafe_code, reason = "SIMD over raw pointers")]

pub(crate) mod field;
mod loops;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

#[cfg(not(target_arch = "x86_64"))]
use elsewhere as arch;
#[cfg(target_arch = "x86_64")]
use x86 as arch;

pub(crate) use arch::{prefetch, prefetch_far, prefetch_for_write, write_back};

pub(crate) const LINE: usize = 64;

/// Every length that a kernel takes is a multiple of this.
const GRAIN: usize = 256;

/// Whether streaming stores and a [`fence`] reach persistent memory on this architecture.
pub(crate) const CAN_PERSIST: bool = cfg!(target_arch = "x86_64");

/// The parity routines for one instruction set.
///
/// ```
/// let (a, b) = ([0x80; 512], [0x81; 512]);
/// let (mut p, mut q) = ([0; 512], [0; 512]);
/// pmem_raid::Kernels::best().pq(&[&a, &b], &mut p, &mut q);
/// assert_eq!((p[0], q[0]), (0x01, 0x9f));
/// ```
#[derive(Debug)]
pub struct Kernels {
    name: &'static str,
    pub(crate) copy: unsafe fn(from: *const u8, to: *mut u8, len: usize, ahead: *const u8),
    pub(crate) spread: unsafe fn(from: *const u8, to: &[*mut u8], len: usize, ahead: *const u8),
    pub(crate) log_partial: unsafe fn(job: &Parity, next: &Parity),
    pub(crate) apply: unsafe fn(from: *const u8, job: &Parity, ahead: *const u8),
    xor: unsafe fn(&[&[u8]], *mut u8, usize),
    pq: unsafe fn(&[&[u8]], *mut u8, *mut u8, usize),
    add_multiple: unsafe fn(*mut u8, *const u8, u8, usize),
}

impl Kernels {
    /// The kernels that this processor can run, best first.
    pub fn available() -> impl Iterator<Item = &'static Self> {
        arch::available().chain([&portable::PORTABLE])
    }

    /// The kernels that arrays use: the best that this processor can run.
    pub fn best() -> &'static Self {
        static BEST: LazyLock<&Kernels> =
            LazyLock::new(|| Kernels::available().next().unwrap_or(&portable::PORTABLE));
        #[cfg(test)]
        if let Some(chosen) = crate::tests::CHOSEN_KERNELS.get() {
            return chosen;
        }
        &BEST
    }

    /// The instruction set, such as `avx2` or `portable`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Sets `p` to the exclusive or of `sources`.
    ///
    /// # Panics
    ///
    /// Unless there is a source, and all buffers have one length, a multiple of 256.
    pub fn xor(&self, sources: &[&[u8]], p: &mut [u8]) {
        check(sources, p.len());
        // SAFETY: the lengths were checked, and only `available` hands kernels out.
        unsafe { (self.xor)(sources, p.as_mut_ptr(), p.len()) }
    }

    /// Sets `p` and `q` to the two syndromes of RAID 6, as Linux and ISA-L define them.
    ///
    /// # Panics
    ///
    /// As for [`xor`](Self::xor).
    pub fn pq(&self, sources: &[&[u8]], p: &mut [u8], q: &mut [u8]) {
        check(sources, p.len());
        assert_eq!(p.len(), q.len());
        // SAFETY: as for `xor`.
        unsafe { (self.pq)(sources, p.as_mut_ptr(), q.as_mut_ptr(), p.len()) }
    }

    /// Adds `weight` times `from` to `to`, in the field.
    pub(crate) fn add_multiple(&self, to: &mut [u8], from: &[u8], weight: u8) {
        check(&[from], to.len());
        // SAFETY: as for `xor`.
        unsafe { (self.add_multiple)(to.as_mut_ptr(), from.as_ptr(), weight, to.len()) }
    }
}

#[inline]
fn check(sources: &[&[u8]], len: usize) {
    assert!(!sources.is_empty() && len.is_multiple_of(GRAIN));
    assert!(sources.iter().all(|source| source.len() == len));
}

/// The addresses of one write to a parity row. Each pair is for P and for Q.
#[derive(Clone, Copy)]
pub(crate) struct Parity {
    pub(crate) len: usize,
    pub(crate) has_q: bool,
    pub(crate) data: *mut u8,
    /// The data's weight in Q.
    pub(crate) weight: u8,
    /// The old data, to be subtracted from the old parity. In a row of two data units it is the
    /// other unit, which gives the same result from one read.
    pub(crate) old: *const u8,
    pub(crate) old_weight: u8,
    pub(crate) parity: [*mut u8; 2],
    pub(crate) log: [*mut u8; 2],
    /// Private copies of what goes to the log, which streaming takes out of the cache.
    pub(crate) kept: [*mut u8; 2],
}

/// What a fence makes durable. The power-loss tests omit each kind in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fence {
    Payload,
    Header,
    Data,
    Retirement,
}

/// Makes this thread's streamed and written-back lines durable, before any later store.
#[inline]
pub(crate) fn fence(_what: Fence) {
    #[cfg(test)]
    crate::tests::power::fenced(_what);
    arch::store_fence();
}

#[cfg(not(target_arch = "x86_64"))]
mod elsewhere {
    use std::sync::atomic::{Ordering, fence};

    pub(super) fn available() -> impl Iterator<Item = &'static super::Kernels> {
        std::iter::empty()
    }

    pub(crate) fn prefetch(_: *const u8) {}

    pub(crate) fn prefetch_far(_: *const u8) {}

    pub(crate) fn prefetch_for_write(_: *const u8) {}

    pub(crate) unsafe fn write_back(_: *const u8, _: usize) {}

    pub(super) fn store_fence() {
        fence(Ordering::SeqCst);
    }
}
