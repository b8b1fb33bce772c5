//! One core's rate of plain copies between 32 buffers and random places in a
//! disk's worth of memory: libc's `memcpy`, small pages, no prefetching.

use std::ffi::c_void;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::memcpy;
use rig::cpu;
use rustix::mm::{Advice, madvise};

use super::{Bench, DEPTH, DISK_LEN, Direction, REQUEST_LEN};

const BLOCKS: usize = DISK_LEN / REQUEST_LEN;
const COPIES_PER_CLOCK_READ: usize = 4096;

#[derive(Clone)]
#[repr(align(4096))]
struct Block([u8; REQUEST_LEN]);

pub(super) struct Memory {
    disk: Vec<Block>,
    buffers: Vec<Block>,
    /// A linear congruential generator, with Knuth's MMIX constants.
    random: u64,
}

impl Memory {
    pub(super) fn new(bench: &Bench) -> Result<Self> {
        // On the CPU that will copy, so that the pages come from its NUMA node.
        cpu::run_on(bench.backend_cpu, || {
            let mut disk = Vec::with_capacity(BLOCKS);
            let pages = disk.spare_capacity_mut().as_mut_ptr().cast();
            // SAFETY: the range is the vector's own, and this advice changes no contents.
            // The call fails only on a kernel that has no huge pages to refuse.
            let _ = unsafe { madvise(pages, DISK_LEN, Advice::LinuxNoHugepage) };
            disk.resize(BLOCKS, Block([1; REQUEST_LEN]));
            Ok(Self { disk, buffers: vec![Block([2; REQUEST_LEN]); DEPTH], random: 1 })
        })
    }

    /// Copies a second.
    pub(super) fn copy_rate(&mut self, bench: &Bench, direction: Direction) -> Result<f64> {
        let schedule = bench.schedule;
        cpu::run_on(bench.backend_cpu, || {
            self.copy_for(schedule.warmup, direction);
            Ok(self.copy_for(schedule.length, direction))
        })
    }

    fn copy_for(&mut self, length: Duration, direction: Direction) -> f64 {
        type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
        // Hidden from the compiler, which would put a copy of its own in its place.
        let copy = black_box(memcpy as Copy);
        let (start, mut copies, mut random) = (Instant::now(), 0, self.random);
        while start.elapsed() < length {
            for index in 0..COPIES_PER_CLOCK_READ {
                random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let block = self.disk[(random >> 33) as usize % BLOCKS].0.as_mut_ptr();
                let buffer = self.buffers[index % DEPTH].0.as_mut_ptr();
                let (to, from) = match direction {
                    Direction::Read => (buffer, block),
                    Direction::Write => (block, buffer),
                };
                // SAFETY: these are two distinct blocks of this length.
                unsafe { copy(to.cast(), from.cast(), REQUEST_LEN) };
            }
            copies += COPIES_PER_CLOCK_READ;
        }
        self.random = random;
        copies as f64 / start.elapsed().as_secs_f64()
    }
}
