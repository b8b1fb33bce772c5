//! A device and a driver each go to sleep while the other gives it work (virtio 1.2, 2.7.7, 2.7.10).
//!
//! loom cannot see into guest memory, so the ring is a model. The handshakes on it are the product's.

use std::mem;
use std::sync::Arc;

use loom::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, fence};

use crate::always;

#[derive(Default)]
struct Ring {
    available: AtomicBool,
    used: AtomicBool,
    wants_kick: AtomicBool,
    wants_interrupt: AtomicBool,
}

impl Ring {
    fn set_notifications(&self, wanted: bool, _dirty: Option<&()>) {
        self.wants_kick.store(wanted, Relaxed);
    }

    fn has_available(&self) -> bool {
        self.available.load(Acquire)
    }

    fn wants_interrupt(&self) -> bool {
        self.wants_interrupt.load(Relaxed)
    }

    fn replays(&self) -> usize {
        0
    }
}

#[derive(Default)]
struct Chains {
    all: Vec<()>,
    free: Vec<()>,
}

macro_rules! with_ring {
    ($any:expr, $ring:ident => $body:expr) => {{
        let $ring = $any;
        $body
    }};
}

macro_rules! variants {
    ($($name:ident),*) => {$(
        #[allow(dead_code, clippy::nonminimal_bool, clippy::overly_complex_bool_expr)]
        mod $name {
            use super::*;

            #[derive(Default)]
            struct Device {
                ring: Arc<Ring>,
                chains: Chains,
                dirty: Option<()>,
                closed: bool,
                unsignalled: bool,
            }

            impl Device {
                fn depth(&self) -> usize {
                    1
                }

                fn release(&self, _count: usize) {}
            }

            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));

            pub(super) fn sees_offer() -> bool {
                let mut device = Device::default();
                let ring = device.ring.clone();
                let kicks = loom::thread::spawn(move || {
                    ring.available.store(true, Release);
                    fence(Ordering::SeqCst);
                    ring.wants_kick.load(Relaxed)
                });
                !device.enable_notifications() | kicks.join().unwrap()
            }

            pub(super) fn announces_use() -> bool {
                let mut device = Device { unsignalled: true, ..Device::default() };
                let ring = device.ring.clone();
                let sees = loom::thread::spawn(move || {
                    ring.wants_interrupt.store(true, Relaxed);
                    fence(Ordering::SeqCst);
                    ring.used.load(Acquire)
                });
                device.ring.used.store(true, Release);
                device.needs_interrupt() | sees.join().unwrap()
            }
        }
    )*};
}

variants!(queue_real, queue_no_fence, queue_no_look, stream_real, stream_no_fence, stream_no_look);

#[test]
fn neither_side_of_a_ring_sleeps_on_work() {
    assert!(always(queue_real::sees_offer) && always(queue_real::announces_use));
    assert!(always(stream_real::sees_offer) && always(stream_real::announces_use));
}

#[test]
fn without_the_fences_either_side_sleeps_on_work() {
    assert!(!always(queue_no_fence::sees_offer) && !always(queue_no_fence::announces_use));
    assert!(!always(stream_no_fence::sees_offer) && !always(stream_no_fence::announces_use));
}

#[test]
fn without_its_second_look_a_device_sleeps_on_work() {
    assert!(!always(queue_no_look::sees_offer) && !always(stream_no_look::sees_offer));
}
