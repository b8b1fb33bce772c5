//! Neither end allocates for a request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::Waker;

use bdev::{Bdev, Faulty, Op, Opening};
use conformance::User;
use executor::{Executor, PollMode};
use nbd::{Export, Server};

use crate::server::ram;
use crate::{Site, patient};

static COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

// SAFETY: it is the system's allocator, whose reallocation by default goes through these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.fetch_add(IS_COUNTED.get().into(), SeqCst);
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

#[test]
fn once_their_pools_have_grown_client_and_server_stop_allocating() {
    let Some(site) = Site::new() else { return };
    let base = Arc::new(Faulty::new(ram()));
    base.set_rule(|_| {
        IS_COUNTED.set(true);
        None
    });
    let _server = site.serve(Server::options(), Export::new(base));
    let device = site.open(patient().replay_size(1 << 20));
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let mut channel = device.open(&Opening::new(executor.local(), Waker::noop(), 32)).unwrap();
    let op = |n: usize| [Op::Read, Op::Write, Op::Write, Op::Discard { len: 4096 }][n % 4];
    let mut requests: Vec<_> = (0..32).map(|n| User::request(op(n), 0, &[1; 4096])).collect();
    IS_COUNTED.set(true);
    let mut stretch = || {
        let before = COUNT.load(SeqCst);
        for _ in 0..30 {
            requests.drain(..).for_each(|request| channel.submit(request));
            while requests.len() < 32 {
                executor.turn();
                channel.poll(&mut requests);
                std::thread::yield_now();
            }
        }
        COUNT.load(SeqCst) - before
    };
    assert!(stretch() > 0, "the counter must see the pools grow");
    assert!((0..20).any(|_| stretch() == 0));
}
