//! memcpy, libpmem and ISA-L. The two libraries are Debian's, loaded at run time.

use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;
use std::mem::transmute;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libc::{RTLD_NOW, dlopen, dlsym, memcpy};
use pmem_raid::Kernels;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::{Bench, DEPTH, DISK_LEN, Direction, Pair, REQUEST_LEN};

/// Sources and parities together: 5+1 for XOR, and 4+2 for P and Q.
const VECTORS: usize = 6;

type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
type Generate = unsafe extern "C" fn(c_int, c_int, *mut *mut u8) -> c_int;

#[derive(Clone)]
#[repr(align(4096))]
struct Block([u8; REQUEST_LEN]);

/// It is never unloaded.
pub(super) struct Library(*mut c_void);

impl Library {
    pub(super) fn open(package: &str, name: &CStr) -> Result<Self> {
        xtask::setup::packages(&[package])?;
        // SAFETY: the name is a string, and these libraries' initialisers only examine the host.
        let handle = unsafe { dlopen(name.as_ptr(), RTLD_NOW) };
        ensure!(!handle.is_null(), "{name:?} cannot be loaded (Debian has it in {package})");
        Ok(Self(handle))
    }

    pub(super) fn function(&self, name: &CStr) -> Result<unsafe extern "C" fn()> {
        // SAFETY: the handle is open, and a function's address is a function pointer or null.
        let found: Option<unsafe extern "C" fn()> =
            unsafe { transmute(dlsym(self.0, name.as_ptr())) };
        found.with_context(|| format!("the library has no {name:?}"))
    }
}

/// Calls a second, in the second of two periods.
fn rate(periods: [Duration; 2], mut call: impl FnMut(usize)) -> f64 {
    const CALLS: usize = 1024;
    periods.map(|period| {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < period {
            (0..CALLS).for_each(&mut call);
            calls += CALLS;
        }
        calls as f64 / start.elapsed().as_secs_f64()
    })[1]
}

/// One mapped file on tmpfs, as large as an array, with the same advice.
pub(super) struct Plain {
    start: usize,
    buffers: Vec<Block>,
    /// `pmem_memcpy_persist`: streaming stores and a fence.
    persist: Copy,
}

impl Plain {
    pub(super) fn new(bench: &Bench) -> Result<Self> {
        let persist =
            Library::open("libpmem1", c"libpmem.so.1")?.function(c"pmem_memcpy_persist")?;
        let file = tempfile::tempfile_in(rig::tmpfs_dir()?.path())?;
        file.set_len(DISK_LEN as u64)?;
        let (len, access) = (DISK_LEN, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new and ours, and libpmem(7) gives the function's type.
        rig::cpu::run_on(bench.backend_cpu, || unsafe {
            let start = mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0)?;
            // The call fails only on a kernel without huge pages.
            let _ = madvise(start, DISK_LEN, Advice::LinuxHugepage);
            start.cast::<u8>().write_bytes(1, DISK_LEN);
            let (buffers, persist) = (
                vec![Block([2; REQUEST_LEN]); DEPTH],
                transmute::<unsafe extern "C" fn(), Copy>(persist),
            );
            Ok(Self { start: start.expose_provenance(), buffers, persist })
        })
    }

    pub(super) fn rate(&mut self, bench: &Bench, direction: Direction) -> Result<f64> {
        let periods = [bench.schedule.warmup, bench.schedule.length];
        rig::cpu::run_on(bench.backend_cpu, || {
            // Hidden from the compiler, which would put a copy of its own in its place.
            let (read, mut rng) = (black_box(memcpy as Copy), fastrand::Rng::new());
            Ok(rate(periods, |index| {
                let address = self.start + rng.usize(..DISK_LEN / REQUEST_LEN) * REQUEST_LEN;
                let block = std::ptr::with_exposed_provenance_mut(address);
                let buffer = self.buffers[index % DEPTH].0.as_mut_ptr().cast();
                // SAFETY: these are two distinct blocks of this length.
                unsafe {
                    match direction {
                        Direction::Read => read(buffer, block, REQUEST_LEN),
                        Direction::Write => (self.persist)(block, buffer, REQUEST_LEN),
                    };
                }
            }))
        })
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: the mapping is ours, and no longer used.
        let _ = unsafe { munmap(start, DISK_LEN) };
    }
}

/// Gigabytes of sources a second, over blocks in the cache. The two must first agree.
pub(super) fn race(
    bench: &Bench,
    kernels: &Kernels,
    theirs: unsafe extern "C" fn(),
    parities: usize,
) -> Result<Vec<Pair>> {
    let (mut blocks, mut rng) =
        (vec![Block([0; REQUEST_LEN]); VECTORS], fastrand::Rng::with_seed(1));
    blocks.iter_mut().for_each(|block| rng.fill(&mut block.0));
    let (mut copies, count) = (blocks.clone(), VECTORS - parities);
    let (sources, results) = blocks.split_at_mut(count);
    let sources: Vec<_> = sources.iter().map(|block| &block.0[..]).collect();
    let ours = |results: &mut [Block]| match results {
        [p, q] => kernels.pq(black_box(&sources), &mut p.0, &mut q.0),
        _ => kernels.xor(black_box(&sources), &mut results[0].0),
    };
    let mut vectors: Vec<_> = copies.iter_mut().map(|block| block.0.as_mut_ptr()).collect();
    let (many, len) = (c_int::try_from(VECTORS)?, c_int::try_from(REQUEST_LEN)?);
    // SAFETY: ISA-L's raid.h gives the type, and there are so many aligned blocks of that length.
    let mut theirs = || unsafe {
        transmute::<unsafe extern "C" fn(), Generate>(theirs)(many, len, vectors.as_mut_ptr())
    };
    ours(results);
    ensure!(theirs() == 0, "ISA-L refused the blocks");
    let agree = results.iter().zip(&copies[count..]).all(|(a, b)| a.0 == b.0);
    ensure!(agree, "our parity differs from ISA-L's");

    let periods = [bench.schedule.warmup / 4, bench.schedule.length / 4];
    let scale = (count * REQUEST_LEN) as f64 / 1e9;
    bench.schedule.alternate(
        || Ok(scale * rate(periods, |_| ours(results))),
        || Ok(scale * rate(periods, |_| _ = theirs())),
    )
}
