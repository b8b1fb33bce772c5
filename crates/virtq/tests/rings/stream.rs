//! Queues whose chains are done with at once and in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use driver::{Buffer, IN_ORDER, INDIRECT, PACKED, Used};
use guest_mem::{DirtyLog, GuestAddr, Mapping, Shared};
use virtq::{Access, Position, RingError, Stream};

use crate::fixture::{BORDER, DATA, END, Guest, LAYOUTS};

fn start(guest: &Guest, access: Access) -> Stream {
    guest.config.stream(&guest.map, access).unwrap()
}

/// Fetches all that is on offer, and releases it with `written` bytes each.
fn release_all(stream: &mut Stream, written: usize) -> usize {
    stream.fetch(usize::MAX, |_| {}).unwrap();
    let count = stream.fetched();
    (0..count).for_each(|nth| stream.set_written(nth, written));
    stream.release(count);
    count
}

#[test]
fn each_chain_is_used_once_and_in_order_through_restarts_from_a_stale_position() {
    for (layout, size) in [(0, 16), (PACKED, 16), (PACKED, 7), (PACKED, 1)] {
        let mut random = fastrand::Rng::with_seed(size.into());
        let mut guest = Guest::new(size, layout | INDIRECT);
        let mut stream = start(&guest, Access::Write);
        // The chains that the device has not released, and those that the driver has not taken.
        let (mut offered, mut released) = (VecDeque::new(), VecDeque::new());
        for step in 0..20_000 {
            match random.u8(..8) {
                0..3 => {
                    let piece = |_| Buffer::writable(BORDER - random.u64(..40), random.u32(1..40));
                    let mut buffers: Vec<_> = (0..=step % 3).map(piece).collect();
                    let len = buffers.iter().map(|buffer| buffer.len).sum();
                    if random.bool() {
                        buffers = vec![guest.driver.table(DATA + step % 512 * 64, &buffers)];
                    }
                    offered.extend(guest.driver.offer(&buffers).map(|id| Used { id, len }));
                }
                3..5 => {
                    stream.fetch(random.usize(..9), |_| {}).unwrap();
                    let count = random.usize(..=stream.fetched());
                    for (nth, expected) in offered.drain(..count).enumerate() {
                        let (spans, len) = stream.chain(nth).unwrap();
                        assert_eq!(spans.iter().map(|span| span.len()).sum::<usize>(), len);
                        stream.set_written(nth, len);
                        released.push_back(expected);
                    }
                    stream.release(count);
                }
                5..7 => assert_eq!(guest.driver.take(), released.pop_front()),
                _ => {
                    let stale = random.u16(..size) | if random.bool() { 0x8000 } else { 0 };
                    let (before, config) = (stream.position(), guest.config.clone());
                    stream =
                        config.position(Position(stale)).stream(&guest.map, Access::Write).unwrap();
                    assert_eq!(stream.position(), before);
                }
            }
        }
    }
}

#[test]
fn a_packed_release_that_was_cut_short_anywhere_is_finished_with_empty_buffers() {
    let chain = [Buffer::writable(DATA, 9); 2];
    for (laps, unmarked) in (0..16).flat_map(|laps| (1..5).map(move |unmarked| (laps, unmarked))) {
        let mut guest = Guest::new(8, PACKED);
        let mut stream = start(&guest, Access::Write);
        for _ in 0..laps {
            guest.driver.offer(&chain[..1]);
            release_all(&mut stream, 1);
            guest.take_all();
        }
        let ids = [2, 1, 2].map(|count| guest.driver.offer(&chain[..count]).unwrap());
        let places = (laps..laps + unmarked).map(|place| GuestAddr(place % 8 * 16));
        let saved: Vec<_> =
            places.map(|at| (at, guest.memory.read::<[u8; 16]>(at).unwrap())).collect();
        release_all(&mut stream, 5);
        saved.iter().for_each(|(at, bytes)| guest.memory.write(*at, bytes).unwrap());
        let next = guest.driver.offer(&chain[..1]).unwrap();

        guest.config = guest.config.position(Position(((laps + 7) % 8).try_into().unwrap()));
        let mut stream = start(&guest, Access::Write);
        assert_eq!(guest.take_all(), ids.map(|id| Used { id, len: 0 }), "{laps} {unmarked}");
        assert_eq!(release_all(&mut stream, 3), 1);
        assert_eq!(guest.take_all(), [Used { id: next, len: 3 }]);
    }
}

#[test]
fn in_order_one_used_entry_stands_for_a_burst_that_was_only_read() {
    for (layout, id_at) in [(0, 0x2004), (PACKED, 12)] {
        let mut guest = Guest::new(8, layout | IN_ORDER);
        let ids = [(); 3].map(|()| guest.driver.offer(&[Buffer::readable(DATA, 60)]).unwrap());
        let mut stream = start(&guest, Access::Read);
        assert_eq!(release_all(&mut stream, 0), 3);
        assert_eq!(guest.memory.read::<u16>(GuestAddr(id_at)).unwrap(), ids[2]);
        assert_eq!(stream.position().0 & 0xff, 3);
    }
}

#[test]
fn a_bad_chain_is_an_error_that_spares_those_before_it() {
    type Test = fn(RingError) -> bool;
    let unmapped = |error| matches!(error, RingError::Unmapped(_));
    let cases: [(_, Test); 3] = [
        (Buffer::writable(DATA, 1), |error| error == RingError::Direction),
        (Buffer::readable(END - 1, 2), unmapped),
        (Buffer { flags: driver::F_INDIRECT, ..Buffer::readable(DATA, 16) }, |error| {
            error == RingError::MisplacedIndirect
        }),
    ];
    for (layout, (bad, is_expected)) in
        LAYOUTS.into_iter().flat_map(|l| cases.map(|case| (l, case)))
    {
        let mut guest = Guest::new(8, layout);
        let good = guest.driver.offer(&[Buffer::readable(DATA, 1)]).unwrap();
        guest.driver.offer(&[bad]);
        let mut stream = start(&guest, Access::Read);
        assert!(is_expected(stream.fetch(8, |_| {}).unwrap_err()));
        stream.release(8);
        assert_eq!(guest.take_all(), [Used { id: good, len: 0 }]);
    }
}

#[test]
fn chains_of_one_buffer_are_plain_in_any_region_and_round_the_rings_end() {
    for layout in LAYOUTS {
        let mut guest = Guest::new(8, layout);
        let mut stream = start(&guest, Access::Write);
        // The fourth crosses the border, which ends the run.
        let places = [BORDER - 8, BORDER, DATA, BORDER - 7, END - 8];
        for lap in 0..8_u64 {
            let ids = places.map(|at| guest.driver.offer(&[Buffer::writable(at, 8)]).unwrap());
            stream.fetch(8, |_| {}).unwrap();
            assert_eq!((stream.fetched(), stream.plain().len()), (5, 3));
            assert_eq!(
                stream.fill_plain(1, |buffer| Some(buffer.write(&lap.to_ne_bytes()) + 1)),
                2
            );
            stream.release(5);
            let used = ids.into_iter().zip([0, 8, 8, 0, 0]).map(|(id, len)| Used { id, len });
            assert_eq!(guest.take_all(), used.collect::<Vec<_>>());
            assert_eq!([BORDER, DATA].map(|at| guest.memory.read(GuestAddr(at))), [Ok(lap); 2]);
        }
    }
}

#[test]
fn chains_of_empty_buffers_are_fetched_a_few_at_a_time() {
    for layout in LAYOUTS {
        let mut guest = Guest::new(64, layout | INDIRECT);
        let table = guest.driver.table(DATA, &[Buffer::writable(DATA, 0); 1024]);
        (0..64).for_each(|_| _ = guest.driver.offer(&[table]).unwrap());
        let mut stream = start(&guest, Access::Write);
        assert_eq!([(); 32].map(|()| release_all(&mut stream, 0)), [2; 32]);
    }
}

#[test]
fn a_ring_full_of_noise_gives_errors_and_no_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for layout in LAYOUTS {
        let guest = Guest::new(8, layout | INDIRECT);
        let failures = (0..3000).filter(|_| {
            let noise = |_| [0, 0, 0, 1, 2, 4, 0x80, 0x81, 16, random.u8(..)][random.usize(..10)];
            let noise: Vec<_> = (0..256).map(noise).collect();
            for at in [0, 0x1000] {
                guest.memory.write(GuestAddr(at), &noise[..]).unwrap();
            }
            let mut stream = start(&guest, Access::Read);
            let result = stream.fetch(64, |_| {});
            stream.release(64);
            result.is_err()
        });
        assert!(failures.count() > 100);
    }
}

#[test]
fn the_dirty_log_marks_what_was_written_and_released() {
    for (layout, ring_pages) in [(0, vec![2]), (PACKED, vec![0, 2])] {
        let bitmap = Arc::new(Mapping::anonymous(4096).unwrap());
        let mut guest = Guest::new(8, layout);
        guest.config = guest.config.dirty_log(DirtyLog::new(&bitmap).unwrap());
        guest.driver.offer(&[Buffer::writable(BORDER - 1, 40_000)]);
        guest.driver.offer(&[Buffer::writable(BORDER + 400 * 4096, 4096)]);
        let mut stream = start(&guest, Access::Write);
        stream.fetch(2, |_| {}).unwrap();
        stream.set_written(0, 4098);
        stream.release(1);

        let bits: Shared<AtomicU8> = Shared::new(&bitmap, 0, 4096).unwrap();
        let is_set = |page: &usize| bits[page / 8].load(Ordering::Relaxed) >> (page % 8) & 1 == 1;
        let marked: Vec<_> = (0..8 * 4096).filter(is_set).collect();
        assert_eq!(marked, [ring_pages, vec![511, 512, 513]].concat());
    }
}
