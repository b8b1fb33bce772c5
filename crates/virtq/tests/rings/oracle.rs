//! Split rings against `virtio-queue`: two guests do the same, and must see the same.

use std::io::{Read, Write};

use driver::{Buffer, EVENT_IDX, INDIRECT};
use guest_mem::GuestAddr;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use virtio_queue::QueueT;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use crate::fixture::{BORDER, DATA, Guest, bytes};

const DATA_LEN: usize = 128 << 10;
/// Each indirect table gets a place of its own from here on.
const TABLES: u64 = BORDER + (1 << 20);

#[derive(Clone, Debug)]
enum Step {
    /// The buffers after the first `direct` go through an indirect table.
    Offer {
        buffers: Vec<Buffer>,
        direct: usize,
    },
    Pop {
        max: usize,
    },
    /// Fills the first `share` 256ths of one chain in flight.
    Complete {
        which: usize,
        share: usize,
    },
    Take,
    WantInterrupts,
}

fn step() -> impl Strategy<Value = Step> {
    // Some cross the border between the regions.
    let place = || (prop_oneof![DATA..BORDER + 60_000, BORDER - 600..BORDER], 1..600_u32);
    let readable = vec(place().prop_map(|(addr, len)| Buffer::readable(addr, len)), 0..4);
    let writable = vec(place().prop_map(|(addr, len)| Buffer::writable(addr, len)), 1..4);
    prop_oneof![
        4 => (readable, writable, 0..9_usize).prop_map(|(readable, writable, direct)| {
            Step::Offer { buffers: [readable, writable].concat(), direct }
        }),
        3 => (1..6_usize).prop_map(|max| Step::Pop { max }),
        4 => (any::<usize>(), 0..=256_usize).prop_map(|(which, share)| Step::Complete { which, share }),
        2 => Just(Step::Take),
        1 => Just(Step::WantInterrupts),
    ]
}

fn oracle_for(guest: &Guest, size: u16, event_idx: bool) -> (virtio_queue::Queue, GuestMemoryMmap) {
    let half = |start| {
        let file = FileOffset::new(guest.file.try_clone().unwrap(), start);
        (GuestAddress(start), usize::try_from(BORDER).unwrap(), Some(file))
    };
    let memory = GuestMemoryMmap::from_ranges_with_files([half(0), half(BORDER)]).unwrap();
    let [table, avail, used] = guest.driver.areas().map(|area| GuestAddress(area.0));
    let mut queue = virtio_queue::Queue::new(size).unwrap();
    queue.try_set_desc_table_address(table).unwrap();
    queue.try_set_avail_ring_address(avail).unwrap();
    queue.try_set_used_ring_address(used).unwrap();
    queue.set_event_idx(event_idx);
    queue.set_ready(true);
    (queue, memory)
}

fn data_of(guest: &Guest) -> [u8; DATA_LEN] {
    guest.memory.read(GuestAddr(DATA)).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn split_rings_agree_with_virtio_queue(
        size in (3..7_u32).prop_map(|bits| 1_u16 << bits),
        event_idx: bool,
        steps in vec(step(), 1..300),
    ) {
        let features = INDIRECT | if event_idx { EVENT_IDX } else { 0 };
        let mut guests = [Guest::new(size, features), Guest::new(size, features)];
        let mut noise = vec![0; DATA_LEN];
        fastrand::Rng::with_seed(size.into()).fill(&mut noise);
        guests.iter().for_each(|guest| guest.memory.write(GuestAddr(DATA), &noise[..]).unwrap());
        let mut ours = guests[0].queue();
        let (mut theirs, memory) = oracle_for(&guests[1], size, event_idx);
        let mut in_flight = Vec::new();

        for (table_at, step) in (TABLES..).step_by(256).zip(steps) {
            match step {
                Step::Offer { buffers, direct } => {
                    let [a, b] = guests.each_mut().map(|guest| {
                        let (direct, indirect) = buffers.split_at(direct.min(buffers.len()));
                        let table = (!indirect.is_empty()).then(|| guest.driver.table(table_at, indirect));
                        guest.driver.offer(&[direct, table.as_slice()].concat())
                    });
                    prop_assert_eq!(a, b);
                }
                Step::Pop { max } => {
                    let mut ids = Vec::new();
                    ours.pop(max, &mut ids).unwrap();
                    let chains: Vec<_> = (0..max).map_while(|_| theirs.pop_descriptor_chain(&memory)).collect();
                    prop_assert_eq!(ids.len(), chains.len());
                    for (id, chain) in ids.into_iter().zip(chains) {
                        let mut expected = Vec::new();
                        chain.clone().reader(&memory).unwrap().read_to_end(&mut expected).unwrap();
                        prop_assert_eq!(bytes(ours.chain(id).readable()), expected);
                        in_flight.push((id, chain));
                    }
                }
                Step::Complete { .. } if in_flight.is_empty() => {}
                Step::Complete { which, share } => {
                    let (id, chain) = in_flight.swap_remove(which % in_flight.len());
                    let mut writer = chain.clone().writer(&memory).unwrap();
                    prop_assert_eq!(ours.chain(id).writable().len(), writer.available_bytes());
                    let answer = &noise[which % 1000..][..writer.available_bytes() * share / 256];
                    let len = answer.len().try_into().unwrap();

                    ours.chain(id).writable().write(0, answer).unwrap();
                    ours.complete(id, len);
                    ours.publish();
                    writer.write_all(answer).unwrap();
                    theirs.add_used(&memory, chain.head_index(), len).unwrap();
                    prop_assert_eq!(ours.needs_interrupt(), theirs.needs_notification(&memory).unwrap());
                }
                Step::Take => prop_assert_eq!(guests[0].driver.take(), guests[1].driver.take()),
                Step::WantInterrupts => guests.iter_mut().for_each(|guest| guest.driver.want_interrupts(true)),
            }
        }
        prop_assert_eq!(guests[0].take_all(), guests[1].take_all());
        prop_assert_eq!(ours.position().0, theirs.next_used());
        prop_assert!(data_of(&guests[0]) == data_of(&guests[1]), "the buffers differ");
    }
}
