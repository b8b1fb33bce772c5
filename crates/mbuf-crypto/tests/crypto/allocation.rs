//! Only making a key allocates, and what it allocated is wiped before it is freed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::slice;

use mbuf_crypto::*;

type Watcher = fn(&[u8]);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// While it is set, it is shown each allocation that is about to be freed.
    static WATCHER: Cell<Option<Watcher>> = const { Cell::new(None) };
}

struct Counting;

// SAFETY: it is the system's allocator, whose reallocation by default goes through these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if let Some(watcher) = WATCHER.get() {
            // SAFETY: a whole allocation, which began as zeros.
            watcher(std::hint::black_box(unsafe { slice::from_raw_parts(pointer, layout.size()) }));
        }
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn neither_jobs_nor_schedulers_allocate() {
    let raw: Vec<u8> = (0..32).collect();
    for cpu in crate::cpus() {
        let at_first = ALLOCATIONS.get();
        let (aes, mac) =
            (AesKey::with_cpu(&raw, cpu).unwrap(), HmacKey::with_cpu(Hash::Sha1, &raw, cpu));
        let (xts, gcm) =
            (XtsKey::with_cpu(&raw, cpu).unwrap(), GcmKey::with_cpu(&raw, cpu).unwrap());
        let mut packets = [([0; 96], [0; 12], Ok(())); 40];
        let with_keys = ALLOCATIONS.get();

        let mut sealer = InOrder::new();
        for (data, tag, _) in &mut packets {
            let job = CbcHmacSeal::new(&aes, &mac, [0; 16], &mut data[..], 16, tag);
            let _ = sealer.submit(job.unwrap(), ());
        }
        while sealer.flush().is_some() {}
        drop(sealer);
        batch(packets.iter_mut().map(|(data, tag, verdict)| {
            CbcHmacOpen::new(&aes, &mac, [0; 16], &mut data[..], 16, tag, verdict).unwrap()
        }));
        let (data, tag, verdict) = &mut packets[39];
        xts.encrypt(Sectors::new(32).unwrap(), &mut data[..]).unwrap();
        gcm.seal(&[0; 12], b"", &mut data[..], tag).unwrap();

        assert_eq!((*verdict, ALLOCATIONS.get()), (Ok(()), with_keys));
        assert!(with_keys > at_first, "the count works");
    }
}

#[test]
fn a_dropped_key_leaves_nothing_on_the_heap() {
    thread_local! {
        /// How many allocations were freed, and the most 16-byte blocks in one that were not zeros.
        static FREED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    }
    let raw: Vec<u8> = (1..=64).collect();
    for cpu in crate::cpus() {
        let mac = HmacKey::with_cpu(Hash::Sha256, &raw, cpu);
        let ciphers = (XtsKey::with_cpu(&raw, cpu), GcmKey::with_cpu(&raw[..32], cpu));
        FREED.set((0, 0));
        WATCHER.set(Some(|bytes| {
            let left = bytes.chunks(16).filter(|block| block.iter().any(|&byte| byte != 0)).count();
            FREED.set((FREED.get().0 + 1, FREED.get().1.max(left)));
        }));
        drop((mac, ciphers));
        WATCHER.set(None);
        // A count of rounds or an enum's tag, and padding, may be left.
        assert!(matches!(FREED.get(), (5, ..=2)), "{cpu:?} {:?}", FREED.get());
    }
}
