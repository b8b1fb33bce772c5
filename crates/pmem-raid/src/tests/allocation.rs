//! Once its pools have grown, no path allocates.

#![expect(unsafe_code, reason = "it wraps the allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::task::Waker;

use bdev::{Bdev, Op, Opening};
use conformance::User;
use executor::{Executor, PollMode};

use super::fixture::*;
use super::server::Server;
use crate::{Level, Quorum};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Whether the same round of requests comes to allocate nothing, twenty times running.
fn stops_allocating(device: &dyn Bdev) -> bool {
    let executor = Executor::without_io_uring(PollMode::Adaptive).unwrap();
    let mut channel = device.open(&Opening::new(executor.local(), Waker::noop(), 16)).unwrap();
    let mut requests: Vec<_> = (0..16).map(|_| User::request(Op::Read, 0, &[1; 6144])).collect();
    let round = |_| {
        let before = ALLOCATIONS.get();
        for (n, mut request) in requests.drain(..).enumerate() {
            request.prepare([Op::Read, Op::Write, Op::Write, Op::Flush][n % 4], n as u64 * 6144);
            channel.submit(request);
        }
        while requests.len() < 16 {
            channel.poll(&mut requests);
        }
        assert!(requests.iter().all(|request| request.result().is_ok()));
        ALLOCATIONS.get() - before
    };
    (0..100).map(round).skip(80).sum::<usize>() == 0
}

#[test]
fn requests_allocate_nothing_on_any_path() {
    assert!(stops_allocating(&*Disks::mapped(1, MIB).0[0].bdev()));
    for (level, members) in SHAPES {
        for disks in Disks::both(members, MIB) {
            let array = disks.open(&options(level), !0).unwrap();
            assert!(stops_allocating(&array), "{level}");
            assert!(array.fail("0").is_err() || stops_allocating(&array), "degraded {level}");
        }
    }
}

#[test]
fn requests_to_replicas_allocate_nothing() {
    let (disks, hour) = (Disks::block(3, MIB), std::time::Duration::from_secs(3600));
    let members = disks.0.iter().enumerate().map(|(n, it)| Server::new(it.bdev(), false).member(n));
    let array = options(Level::Raid1).quorum(Quorum::new(2).max_lag(hour)).open(members).unwrap();
    assert!(stops_allocating(&array));
    array.fail("0").unwrap();
    assert!(stops_allocating(&array));
}
