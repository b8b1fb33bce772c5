//! What a well-behaved driver sees, on both layouts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use driver::{Buffer, EVENT_IDX, IN_ORDER, INDIRECT, PACKED, Used};
use guest_mem::{DirtyLog, GuestAddr, Mapping, Shared};

use crate::fixture::{BORDER, DATA, Guest, LAYOUTS, bytes, pop_all, serve};

#[test]
fn chains_come_back_once_each_in_any_order_across_wraps_and_restarts() {
    for (size, features) in
        [(1, 0), (16, 0), (16, IN_ORDER), (1, PACKED), (7, PACKED), (13, PACKED | IN_ORDER)]
    {
        let mut rng = fastrand::Rng::with_seed(size.into());
        let mut guest = Guest::new(size, features);
        let mut queue = guest.queue();
        // A chain's serial number is the length of its first buffer, and comes back as `len`.
        let (mut offered, mut returned) = (0, 0);
        let (mut serials, mut in_flight) = (HashMap::new(), Vec::new());
        while returned < 70_000 {
            for _ in 0..rng.usize(..4) {
                let mut chain = vec![Buffer::writable(DATA, 1); rng.usize(1..=3)];
                chain[0] = Buffer::readable(0, offered + 1);
                if let Some(id) = guest.driver.offer(&chain) {
                    offered += 1;
                    serials.insert(id, offered);
                }
            }
            queue.pop(rng.usize(..5), &mut in_flight).unwrap();
            rng.shuffle(&mut in_flight);
            for id in in_flight.split_off(rng.usize(..=in_flight.len())) {
                queue.complete(id, queue.chain(id).readable().len().try_into().unwrap());
            }
            queue.publish();
            for Used { id, len } in guest.take_all() {
                returned += 1;
                assert_eq!(serials.remove(&id), Some(len));
                assert!(features & IN_ORDER == 0 || len == returned, "{len} is out of order");
            }
            if queue.is_drained() && rng.u8(..50) == 0 {
                guest.config = guest.config.position(queue.position());
                queue = guest.queue();
            }
        }
    }
}

#[test]
fn buffers_and_tables_may_be_unaligned_empty_and_cross_regions() {
    for layout in LAYOUTS {
        for table_at in [DATA + 3, BORDER - 21] {
            let mut guest = Guest::new(4, layout | INDIRECT);
            let text_at = if table_at == DATA + 3 { BORDER - 3 } else { DATA };
            guest.memory.write(GuestAddr(text_at), b"abcdef").unwrap();
            // More descriptors than the ring has, as Linux makes on a small ring.
            let mut buffers = vec![Buffer::readable(text_at, 6), Buffer::readable(u64::MAX, 0)];
            buffers.extend((0..6).rev().map(|n| Buffer::writable(DATA + 999 + n, 1)));
            let table = guest.driver.table(table_at, &buffers);
            guest.driver.offer(&[table]).unwrap();

            let mut queue = guest.queue();
            let id = pop_all(&mut queue)[0];
            assert_eq!(bytes(queue.chain(id).readable()), b"abcdef");
            queue.chain(id).writable().write(0, b"uvwxyz").unwrap();
            assert_eq!(guest.memory.read(GuestAddr(DATA + 999)), Ok(*b"zyxwvu"));
        }
    }
}

#[test]
fn a_parked_queue_is_kicked_and_a_polled_one_is_not() {
    for features in [0, EVENT_IDX, PACKED, PACKED | EVENT_IDX] {
        let mut guest = Guest::new(8, features);
        let mut queue = guest.queue();
        for _ in 0..20 {
            guest.offer();
            assert!(!guest.driver.must_kick());
            assert!(!queue.enable_notifications(), "the chain on offer must prevent sleep");
            assert_eq!(serve(&mut queue), 1);

            assert!(queue.enable_notifications());
            guest.offer();
            assert!(guest.driver.must_kick());
            queue.disable_notifications();
            assert_eq!(serve(&mut queue), 1);
            guest.take_all();
        }
    }
}

#[test]
fn an_interrupt_is_sent_only_when_asked_for() {
    for features in [0, EVENT_IDX, PACKED, PACKED | EVENT_IDX] {
        let mut guest = Guest::new(8, features);
        let mut queue = guest.queue();
        let mut round = |guest: &mut Guest| {
            guest.offer();
            serve(&mut queue);
            let needed = queue.needs_interrupt();
            assert!(!queue.needs_interrupt(), "nothing new was published");
            needed
        };
        for _ in 0..20 {
            guest.driver.want_interrupts(true);
            assert!(round(&mut guest));
            // By index, the driver has not yet seen the first, and so has not asked again.
            assert_eq!(round(&mut guest), features & EVENT_IDX == 0);
            guest.take_all();
            guest.driver.want_interrupts(false);
            assert!(!round(&mut guest));
            guest.take_all();
        }
    }
}

#[test]
fn a_queue_at_its_depth_or_closed_leaves_chains_in_the_ring() {
    for layout in LAYOUTS {
        let mut guest = Guest::new(16, layout);
        let mut queue = guest.config.activate(&guest.memory, 3).unwrap();
        (0..7).for_each(|_| _ = guest.offer());
        assert_eq!([serve(&mut queue), serve(&mut queue)], [3, 3]);
        queue.close();
        assert_eq!(serve(&mut queue), 0);
        guest.config = guest.config.position(queue.position());
        assert_eq!(serve(&mut guest.queue()), 1);
    }
}

#[test]
fn a_new_packed_ring_may_be_started_at_zero() {
    let mut guest = Guest::new(8, PACKED);
    guest.config = guest.config.position(virtq::Position(0));
    let mut queue = guest.queue();
    guest.offer();
    assert_eq!(serve(&mut queue), 1);
}

#[test]
fn the_dirty_log_marks_the_pages_written_and_no_others() {
    // The ring's areas start at pages 0, 1 and 2.
    for (layout, ring_pages) in [(0, vec![2]), (PACKED, vec![0, 2])] {
        let bitmap = Arc::new(Mapping::anonymous(4096).unwrap());
        let mut guest = Guest::new(8, layout | EVENT_IDX);
        guest.config = guest.config.dirty_log(DirtyLog::new(&bitmap).unwrap());
        guest.driver.offer(&[Buffer::readable(DATA, 9000), Buffer::writable(BORDER - 1, 40_000)]);
        guest.driver.offer(&[Buffer::writable(BORDER + 400 * 4096, 3 * 4096)]);
        guest.driver.offer(&[Buffer::writable(BORDER + 300 * 4096, 4 * 4096)]);
        let mut queue = guest.queue();
        let [partly, failed, plain] = pop_all(&mut queue)[..] else { panic!("three were offered") };
        queue.complete_with_status(partly, 4099);
        queue.complete(plain, 4097);
        queue.mark_written(failed);
        queue.complete(failed, 0);
        queue.publish();

        let bits: Shared<AtomicU8> = Shared::new(&bitmap, 0, 4096).unwrap();
        let is_set = |page: &usize| bits[page / 8].load(Ordering::Relaxed) >> (page % 8) & 1 == 1;
        let marked: Vec<_> = (0..8 * 4096).filter(is_set).collect();
        assert_eq!(
            marked,
            [ring_pages, vec![511, 512, 513, 521, 812, 813, 912, 913, 914]].concat()
        );
    }
}
