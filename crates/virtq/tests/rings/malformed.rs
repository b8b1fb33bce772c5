//! What a broken or hostile driver gets.

use driver::{Buffer, F_INDIRECT, F_NEXT, INDIRECT, PACKED};
use guest_mem::{GuestAddr, Mapping, MemoryMap, Region};
use virtq::{Areas, Position, QueueConfig, RingError};

use crate::fixture::{BORDER, DATA, END, Guest, LAYOUTS, pop_all};

/// The error that follows a good chain, which must itself be served, once `spoil` has run.
fn error_of(features: u64, spoil: impl FnOnce(&mut Guest)) -> RingError {
    let mut guest = Guest::new(8, features);
    let mut queue = guest.queue();
    let good = guest.offer();
    let mut popped = Vec::new();
    queue.pop(8, &mut popped).unwrap();
    spoil(&mut guest);
    let error = queue.pop(8, &mut popped).unwrap_err();
    assert_eq!(popped.len(), 1);
    queue.complete(popped[0], 1);
    queue.publish();
    assert_eq!(guest.driver.take().map(|used| used.id), Some(good));
    error
}

fn offering(buffers: &[Buffer]) -> impl FnOnce(&mut Guest) {
    move |guest| _ = guest.driver.offer(buffers).unwrap()
}

fn through_table(buffers: &[Buffer]) -> impl FnOnce(&mut Guest) {
    move |guest| offering(&[guest.driver.table(DATA, buffers)])(guest)
}

#[test]
fn a_bad_chain_is_named_and_the_chains_before_it_complete() {
    let byte = Buffer::readable(DATA, 1);
    let table = |addr, len| Buffer { addr, len, flags: F_INDIRECT };
    for layout in LAYOUTS {
        let features = layout | INDIRECT;
        for outside in
            [Buffer::readable(END - 1, 2), Buffer::writable(u64::MAX, 2), table(END - 8, 16)]
        {
            assert!(matches!(error_of(features, offering(&[outside])), RingError::Unmapped(_)));
        }
        let backwards = [Buffer::writable(DATA, 1), byte];
        assert_eq!(error_of(features, offering(&backwards)), RingError::ReadableAfterWritable);
        for len in [0, 17] {
            assert_eq!(
                error_of(features, offering(&[table(DATA, len)])),
                RingError::IndirectLength(len)
            );
        }
        assert_eq!(error_of(layout, through_table(&[byte])), RingError::MisplacedIndirect);
        assert_eq!(
            error_of(features, offering(&[table(DATA, 16), byte])),
            RingError::MisplacedIndirect
        );
        assert_eq!(error_of(features, through_table(&[byte; 1025])), RingError::ChainTooLong);
        let everything = Buffer::readable(0, END.try_into().unwrap());
        assert_eq!(
            error_of(features, through_table(&[everything; 1024])),
            RingError::ChainTooLarge
        );
    }
}

#[test]
fn a_split_ring_refuses_loops_stray_indices_and_nested_tables() {
    // The good chain took descriptors 0 and 1, so this one is descriptor 2.
    let linking_to = |next: u16| {
        move |guest: &mut Guest| {
            offering(&[Buffer::readable(DATA, 1)])(guest);
            guest.memory.write(GuestAddr(2 * 16 + 12), &[F_NEXT.to_le(), next.to_le()]).unwrap();
        }
    };
    assert_eq!(error_of(0, linking_to(2)), RingError::ChainTooLong);
    assert_eq!(error_of(0, linking_to(8)), RingError::Index(8));

    let nested = [Buffer { addr: DATA, len: 16, flags: F_INDIRECT }];
    assert_eq!(error_of(INDIRECT, through_table(&nested)), RingError::MisplacedIndirect);
    let past_its_table = [Buffer { addr: DATA, len: 1, flags: F_NEXT }];
    assert_eq!(error_of(INDIRECT, through_table(&past_its_table)), RingError::Index(1));

    for index in [9_u16, 0, u16::MAX] {
        let jump =
            |guest: &mut Guest| guest.memory.write(GuestAddr(4096 + 2), &index.to_le()).unwrap();
        assert_eq!(error_of(0, jump), RingError::Overrun);
    }
}

#[test]
fn a_packed_chain_may_not_run_into_descriptors_in_flight() {
    let endless = [Buffer { addr: DATA, len: 1, flags: F_NEXT }; 6];
    assert_eq!(error_of(PACKED, offering(&endless)), RingError::ChainTooLong);
}

#[test]
fn buffers_that_cross_many_regions_cannot_multiply_without_bound() {
    let region = |start, len| Region::new(GuestAddr(start), Mapping::anonymous(len).unwrap());
    let ring = MemoryMap::new().with(region(0, 1 << 16)).unwrap();
    let memory = (0..500).fold(ring, |map, n| map.with(region(DATA + n, 1)).unwrap()).lease();
    let mut driver = driver::Driver::new(&memory, 0, 16, 0);
    let [descriptors, avail, used] = driver.areas();
    let config = QueueConfig::new(16, Areas::new(descriptors, avail, used), 0);
    driver.offer(&[Buffer::readable(DATA, 500); 4]).unwrap();
    driver.offer(&[Buffer::readable(DATA, 500); 5]).unwrap();
    let mut popped = Vec::new();
    assert_eq!(
        config.activate(&memory, 16).unwrap().pop(16, &mut popped),
        Err(RingError::ChainTooLong)
    );
    assert_eq!(popped.len(), 1);
}

#[test]
fn memory_that_is_cut_short_is_an_error_and_not_a_crash() {
    for layout in LAYOUTS {
        let mut guest = Guest::new(8, layout | INDIRECT);
        let mut queue = guest.queue();
        let table = guest.driver.table(BORDER, &[Buffer::readable(DATA, 1)]);
        guest.driver.offer(&[table]);
        guest.file.set_len(BORDER).unwrap();
        // The table reads as zeros: one empty buffer. After that, nothing is believed.
        let id = pop_all(&mut queue)[0];
        assert!(queue.chain(id).readable().is_empty());
        guest.offer();
        assert_eq!(queue.pop(8, &mut Vec::new()), Err(RingError::MemoryLost));
    }
}

#[test]
fn a_ring_that_cannot_exist_does_not_start() {
    let memory = Guest::new(8, 0).memory;
    let config = |size, at: [u64; 3], features| {
        let [descriptors, driver, device] = at.map(GuestAddr);
        QueueConfig::new(size, Areas::new(descriptors, driver, device), features)
    };
    let error = |config: QueueConfig| config.activate(&memory, 8).unwrap_err();
    let good = [0, 4096, 8192];
    for (size, features) in [(0, 0), (6, 0), (0, PACKED), (32769, PACKED)] {
        assert_eq!(error(config(size, good, features)), RingError::Size(size));
    }
    for layout in LAYOUTS {
        for area in 0..3 {
            for bad in [1, END, BORDER - 2, u64::MAX - 3] {
                let mut at = good;
                at[area] = bad;
                assert_eq!(error(config(8, at, layout)), RingError::Area(GuestAddr(bad)));
            }
        }
    }
    assert_eq!(
        error(config(8, good, PACKED).position(Position(0x8008))),
        RingError::Position(0x8008)
    );
}

#[test]
fn random_bytes_in_the_ring_never_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut served, mut refused) = (0, 0);
    for round in 0..1000 {
        let mut guest = Guest::new(8, LAYOUTS[round % 2] | rng.u64(..) & virtq::FEATURES & !PACKED);
        let mut queue = guest.queue();
        (0..4).for_each(|_| _ = guest.offer());
        let mut popped = Vec::new();
        for _ in 0..50 {
            // Small values in small places, so that many chains are nearly right.
            let at = [rng.u64(..64), 2048 + rng.u64(..12)][rng.usize(..2)] * 2;
            let value =
                [0, 0, rng.u16(..9), 0x80 | rng.u16(..8), 0x8000 | rng.u16(..8), rng.u16(..)]
                    [rng.usize(..6)];
            guest.memory.write(GuestAddr(at), &value.to_le()).unwrap();
            refused += usize::from(queue.pop(rng.usize(..8) / 6, &mut popped).is_err());
            if let Some(id) = popped.pop() {
                queue.complete(id, rng.u32(..2));
                served += 1;
            }
            queue.publish();
            queue.needs_interrupt();
        }
    }
    assert!(served > 100 && refused > 100, "served {served}, refused {refused}");
}
