//! Only making a key allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use mbuf_crypto::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it is the system's allocator, whose reallocation by default goes through these two.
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
