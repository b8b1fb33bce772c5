//! Going on from the in-flight log, as a new process would.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;

use driver::{Buffer, IN_ORDER, PACKED};
use guest_mem::{GuestAddr, Mapping};
use virtq::{InflightRegion, Queue, RingError};

use crate::fixture::{DATA, Guest, LAYOUTS, pop_all, serve};

const SIZE: u16 = 16;

/// The second queue of two is the one in use.
const LOG_START: usize = 64 + (64 + 32 * SIZE as usize);
const PROGRESS: usize = LOG_START + 16;

struct Log(File);

impl Log {
    fn new() -> Self {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        file.set_len(InflightRegion::size(2, SIZE) as u64).unwrap();
        Self(file)
    }

    fn region(&self) -> Result<InflightRegion, RingError> {
        let mapping =
            Mapping::shared(self.0.try_clone().unwrap(), 0, InflightRegion::size(2, SIZE));
        InflightRegion::open(mapping.unwrap(), 2, SIZE)
    }

    /// A queue that knows nothing but the ring's place and this log.
    fn start(&self, guest: &Guest) -> Result<Queue, RingError> {
        guest
            .config
            .clone()
            .inflight(self.region()?.log(1, SIZE).unwrap())
            .activate(&guest.memory, SIZE)
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; InflightRegion::size(2, SIZE)];
        self.0.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn restore(&self, bytes: &[u8]) {
        self.0.write_all_at(bytes, 0).unwrap();
    }
}

/// Offers a chain of `count` descriptors that is known by its readable length, `serial`.
fn offer(guest: &mut Guest, serial: u32, count: usize) -> Option<u16> {
    let mut chain = vec![Buffer::writable(DATA, 1); count];
    chain[0] = Buffer::readable(0, serial);
    guest.driver.offer(&chain)
}

fn serials(queue: &mut Queue) -> Vec<usize> {
    pop_all(queue).into_iter().map(|id| queue.chain(id).readable().len()).collect()
}

#[test]
fn each_chain_completes_exactly_once_through_random_crashes_and_stops() {
    for features in [0, IN_ORDER, PACKED, PACKED | IN_ORDER] {
        let mut rng = fastrand::Rng::with_seed(features);
        let (mut guest, log) = (Guest::new(SIZE, features), Log::new());
        let mut queue = log.start(&guest).unwrap();
        let (mut outstanding, mut in_flight) = (BTreeMap::new(), Vec::new());
        let (mut serial, mut crashes) = (0, 0);
        while serial < 20_000 || !outstanding.is_empty() {
            let count = rng.usize(1..=4);
            if serial < 20_000
                && let Some(id) = offer(&mut guest, serial + 1, count)
            {
                serial += 1;
                outstanding.insert(id, serial);
            }
            queue.pop(rng.usize(..4), &mut in_flight).unwrap();
            if !in_flight.is_empty() && rng.bool() {
                let id = in_flight.swap_remove(rng.usize(..in_flight.len()));
                queue.complete(id, queue.chain(id).readable().len().try_into().unwrap());
            }
            if rng.bool() {
                queue.publish();
            }
            if rng.u8(..20) == 0 {
                if rng.bool() {
                    queue.close();
                    assert!(in_flight.iter().all(|&id| queue.leave(id)));
                    queue.publish();
                    queue.put_back();
                    assert!(queue.is_drained());
                }
                (queue, in_flight) = (log.start(&guest).unwrap(), Vec::new());
                crashes += 1;
            }
            for used in guest.take_all() {
                assert_eq!(outstanding.remove(&used.id), Some(used.len));
            }
        }
        assert!(crashes > 1000);
    }
}

#[test]
fn a_closed_queue_still_replays_oldest_first() {
    for layout in LAYOUTS {
        let (mut guest, log) = (Guest::new(SIZE, layout), Log::new());
        (1..=3).for_each(|serial| _ = offer(&mut guest, serial, 2));
        let mut queue = log.start(&guest).unwrap();
        let second = pop_all(&mut queue)[1];
        queue.complete(second, 0);
        queue.publish();
        offer(&mut guest, 4, 2);

        let mut queue = log.start(&guest).unwrap();
        queue.close();
        assert!(!queue.is_drained());
        assert_eq!(serials(&mut queue), [1, 3]);
        assert_eq!(serials(&mut queue), [0; 0]);
    }
}

/// Two chains are in flight and the second is being returned. The log is as it was before, but
/// for a packed ring's note of intent, and the ring has been written or not.
#[test]
fn a_crash_while_publishing_neither_repeats_nor_loses_the_chain() {
    for (layout, published) in [(0, true), (PACKED, true), (PACKED, false)] {
        let (mut guest, log) = (Guest::new(SIZE, layout), Log::new());
        (1..=2).for_each(|serial| _ = offer(&mut guest, serial, 3));
        let mut queue = log.start(&guest).unwrap();
        let second = pop_all(&mut queue)[1];
        let mut before = log.bytes();
        if layout == PACKED {
            let intent: u64 = 0x8000 | 3 << 16 | 3 << 32;
            before[PROGRESS..][..8].copy_from_slice(&intent.to_le_bytes());
        }
        if published {
            queue.complete(second, 0);
            queue.publish();
        }
        log.restore(&before);

        let mut queue = log.start(&guest).unwrap();
        assert_eq!(serve(&mut queue), if published { 1 } else { 2 });
        let returned: BTreeSet<_> = guest.take_all().iter().map(|used| used.id).collect();
        assert_eq!(returned.len(), 2);
        offer(&mut guest, 3, 3);
        assert_eq!(serials(&mut queue), [3]);
    }
}

#[test]
fn a_forgotten_log_replays_nothing_into_a_new_ring() {
    for layout in LAYOUTS {
        let (mut old, log) = (Guest::new(SIZE, layout), Log::new());
        offer(&mut old, 1, 2);
        assert_eq!(serials(&mut log.start(&old).unwrap()), [1]);
        log.region().unwrap().log(1, SIZE).unwrap().forget();
        let mut new = Guest::new(SIZE, layout);
        offer(&mut new, 2, 1);
        assert_eq!(serials(&mut log.start(&new).unwrap()), [2]);
    }
}

/// The words are those that `docs/formats.md` specifies, and a release must go on reading them.
#[test]
fn the_log_has_its_documented_layout() {
    let magic = u64::from_le_bytes(*b"VHTINFL\x01");
    let header = LOG_START / 8;
    let entry = |index: usize, word: usize| header + 8 + 4 * index + word;
    let split = vec![(0, magic), (1, 7), (header, 16), (entry(0, 0), 1)];
    let packed = vec![
        (0, magic),
        (1, 7),
        (header, 16 | 1 << 16),
        (header + 2, 0x8000),
        (entry(0, 0), 1),
        (entry(0, 1), 1),
        (entry(0, 3), 5 | 0xffff << 32 | 0x81 << 48),
        (entry(1, 2), DATA),
        (entry(1, 3), 1 | 15 << 32 | 0x82 << 48),
    ];
    for (layout, words) in [(0, split), (PACKED, packed)] {
        let mut golden = vec![0; InflightRegion::size(2, SIZE)];
        for (index, word) in words {
            golden[8 * index..][..8].copy_from_slice(&word.to_le_bytes());
        }
        let (mut guest, log) = (Guest::new(SIZE, layout), Log::new());
        offer(&mut guest, 5, 2);
        log.region().unwrap().set_device_state(7);
        pop_all(&mut log.start(&guest).unwrap());
        assert_eq!(log.bytes(), golden);
    }
}

/// The log is as a crash leaves it when only the last chain has been cleared from it.
#[test]
fn a_crash_while_chains_are_put_back_neither_repeats_nor_loses_any() {
    for layout in LAYOUTS {
        let (mut guest, log) = (Guest::new(SIZE, layout), Log::new());
        (1..=4).for_each(|serial| _ = offer(&mut guest, serial, 2));
        let mut queue = log.start(&guest).unwrap();
        let popped = pop_all(&mut queue);
        queue.complete(popped[1], 0);
        queue.publish();
        queue.close();
        popped.into_iter().for_each(|id| _ = queue.leave(id));
        let mut before = log.bytes();
        let last = *queue.put_back().last().unwrap();
        let entry = 2 * (queue.chain(last).readable().len() - 1);
        before[LOG_START + 64 + 32 * entry..][..8].fill(0);
        log.restore(&before);

        let mut queue = log.start(&guest).unwrap();
        let mut again = [serials(&mut queue), serials(&mut queue)].concat();
        again.sort_unstable();
        assert_eq!(again, [1, 3, 4]);
    }
}

#[test]
fn notes_take_the_spare_words_and_are_dropped_if_damaged() {
    let (log, notes) = (Log::new(), Vec::from_iter(1..=15));
    assert_eq!((log.region().unwrap().notes_room(), log.region().unwrap().notes()), (15, vec![]));
    log.region().unwrap().set_notes(&notes);
    pop_all(&mut log.start(&Guest::new(SIZE, 0)).unwrap());
    assert_eq!(log.region().unwrap().notes(), notes);

    let mut bytes = log.bytes();
    let word = |index: usize| u64::from_le_bytes(bytes[8 * index..][..8].try_into().unwrap());
    assert_eq!([2, 3, 7, 11, LOG_START / 8 + 7].map(word), [0x6cc8_7799_000f_0001, 1, 5, 6, 15]);
    bytes[24] ^= 2;
    log.restore(&bytes);
    assert_eq!(log.region().unwrap().notes(), [0_u64; 0]);
}

#[test]
fn a_damaged_log_is_refused_or_survived() {
    let foreign = Log::new();
    foreign.restore(b"someone else's");
    assert_eq!(foreign.region().unwrap_err(), RingError::Inflight);

    let mut rng = fastrand::Rng::with_seed(2);
    let mut refused = 0;
    for round in 0..1000 {
        let (mut guest, log) = (Guest::new(SIZE, LAYOUTS[round % 2]), Log::new());
        (1..=4).for_each(|serial| _ = offer(&mut guest, serial, 3));
        pop_all(&mut log.start(&guest).unwrap());
        let mut bytes = log.bytes();
        for _ in 0..20 {
            let at = rng.usize(PROGRESS..bytes.len());
            bytes[at] = [rng.u8(..), rng.u8(..20)][rng.usize(..2)];
        }
        log.restore(&bytes);
        guest.memory.write(GuestAddr(8192 + 2), &rng.u16(..3).to_le()).unwrap();
        let Ok(mut queue) = log.start(&guest) else {
            refused += 1;
            continue;
        };
        for _ in 0..3 {
            let mut popped = Vec::new();
            refused += usize::from(queue.pop(16, &mut popped).is_err());
            popped.into_iter().for_each(|id| queue.complete(id, 0));
            queue.publish();
        }
    }
    assert!(refused > 100);
}
