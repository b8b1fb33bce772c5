//! What waits in a stopped ring: the chains that were put back, and a token.

use std::collections::BTreeMap;

use driver::{Buffer, IN_ORDER, PACKED};
use guest_mem::GuestAddr;

use crate::fixture::{DATA, Guest, LAYOUTS, serve};

const SIZE: u16 = 32;

#[test]
fn with_no_log_each_chain_completes_once_and_each_token_arrives_through_random_stops() {
    for features in [0, IN_ORDER, PACKED, PACKED | IN_ORDER] {
        let (mut rng, mut guest) = (fastrand::Rng::with_seed(features), Guest::new(SIZE, features));
        let (mut queue, mut outstanding, mut in_flight) =
            (guest.queue(), BTreeMap::new(), Vec::new());
        let (mut serial, mut tokens) = (0, 0);
        while serial < 4000 || !outstanding.is_empty() {
            let mut chain = vec![Buffer::writable(DATA, 1); rng.usize(1..=4)];
            chain[0] = Buffer::readable(0, serial + 1);
            if let Some(id) =
                (serial < 4000 && rng.u8(..3) == 0).then(|| guest.driver.offer(&chain)).flatten()
            {
                serial += 1;
                outstanding.insert(id, serial);
            }
            queue.pop(rng.usize(..4), &mut in_flight).unwrap();
            if !in_flight.is_empty() && rng.bool() {
                let id = in_flight.swap_remove(rng.usize(..in_flight.len()));
                queue.complete(id, queue.chain(id).readable().len().try_into().unwrap());
            }
            queue.publish();
            if rng.u8(..20) == 0 {
                queue.close();
                assert!(in_flight.drain(..).all(|id| queue.leave(id)));
                queue.put_back();
                guest.config = guest.config.clone().position(queue.position());
                let area = || guest.config.token_area(&guest.memory).unwrap();
                let token: Vec<_> = (0..area().room()).map(|_| rng.u64(..)).collect();
                area().put(&token);
                tokens += usize::from(!token.is_empty());
                assert_eq!([area().take(), area().take()], [token, Vec::new()]);
                queue = guest.queue();
            }
            for used in guest.take_all() {
                assert_eq!(outstanding.remove(&used.id), Some(used.len));
            }
        }
        assert!(tokens > 100);
    }
}

/// The fields are those that `docs/formats.md` specifies, and a release must go on reading them.
#[test]
fn a_token_has_its_documented_layout_and_is_dropped_if_damaged() {
    const WORD: u64 = 0x1122_3344_5566_7788;
    let quarters =
        |word: u64| [0, 16, 32, 48].map(|shift| u16::try_from(word >> shift & 0xffff).unwrap());
    for (layout, header) in LAYOUTS.into_iter().zip([0xced1_ea9b_0001_d501, 0xe999_2af7_0001_d501])
    {
        let mut guest = Guest::new(SIZE, layout);
        let mut queue = guest.queue();
        (0..8).for_each(|_| _ = guest.offer());
        serve(&mut queue);
        let area =
            guest.config.clone().position(queue.position()).token_area(&guest.memory).unwrap();
        area.put(&[WORD]);

        let field = |nth: u64| match layout {
            PACKED => GuestAddr(16 * (15 - nth / 4) + 2 * (nth % 4)),
            _ => GuestAddr(4096 + 4 + 2 * (7 - nth)),
        };
        let found = (0..8).map(|nth| u16::from_le(guest.memory.read(field(nth)).unwrap()));
        assert_eq!(found.collect::<Vec<_>>(), [quarters(header), quarters(WORD)].concat());
        guest.memory.write(field(6), &0_u16).unwrap();
        assert_eq!(area.take(), [0_u64; 0]);
    }
}

#[test]
fn a_split_ring_whose_memory_was_cleared_under_the_device_has_no_room_for_a_token() {
    let mut guest = Guest::new(SIZE, 0);
    let mut queue = guest.queue();
    (0..8).for_each(|_| _ = guest.offer());
    serve(&mut queue);
    let config = guest.config.clone().position(queue.position());
    let room = || config.token_area(&guest.memory).unwrap().room();
    assert_eq!(room(), 5);
    for &ring in &guest.driver.areas()[1..] {
        guest.memory.write(ring, &0_u64).unwrap();
    }
    assert_eq!(room(), 0);
}
