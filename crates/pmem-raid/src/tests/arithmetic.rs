//! Every kernel that this processor can run, against the field's definition.

use super::CHOSEN_KERNELS;
use super::fixture::*;
use super::stepped::SteppedArray;
use crate::{Kernels, Level};

/// Shift and add, which shares nothing with the tables.
fn product(mut a: u8, b: u8) -> u8 {
    (0..8).fold(0, |sum, bit| {
        let term = if b >> bit & 1 == 1 { a } else { 0 };
        a = (a << 1) ^ if a >= 0x80 { 0x1d } else { 0 };
        sum ^ term
    })
}

#[test]
fn syndromes_match_their_definition_for_any_number_of_unaligned_sources() {
    let memory = noise(1, 32 * 1000);
    for (kernels, count) in Kernels::available().flat_map(|k| (1..=30).map(move |n| (k, n))) {
        let sources: Vec<_> = memory.chunks(999).take(count).map(|chunk| &chunk[..768]).collect();
        let (mut xor, mut p, mut q) = ([1; 768], [2; 768], [3; 768]);
        kernels.xor(&sources, &mut xor);
        kernels.pq(&sources, &mut p, &mut q);
        for at in 0..768 {
            let column = sources.iter().rev().map(|source| source[at]);
            let expected = column.fold((0, 0), |(p, q), byte| (p ^ byte, product(q, 2) ^ byte));
            assert_eq!((xor[at], (p[at], q[at])), (expected.0, expected), "{}", kernels.name());
        }
    }
}

#[test]
fn every_product_is_right() {
    let bytes: Vec<u8> = (0..=255).collect();
    for (kernels, weight) in Kernels::available().flat_map(|k| (0..=255).map(move |w| (k, w))) {
        let mut sum = [0x55; 256];
        kernels.add_multiple(&mut sum, &bytes, weight);
        let expected = bytes.iter().map(|&byte| product(byte, weight) ^ 0x55);
        assert!(expected.eq(sum), "{} times {weight}", kernels.name());
    }
}

#[test]
fn the_fused_path_writes_the_same_members_with_every_kernel() {
    for (level, members) in
        [(Level::Raid1, 3), (Level::Raid5, 3), (Level::Raid6, 4), (Level::Raid6, 9)]
    {
        let written = |kernels| {
            CHOSEN_KERNELS.set(Some(kernels));
            let (disks, data) =
                (Disks::mapped(members, MIB / 4), guest_mem::Scatter::allocate(100 << 10).unwrap());
            let mut stepped = SteppedArray::open(
                &options(level),
                (0..members).map(|n| disks.member(n)).collect(),
            )
            .unwrap();
            for offset in [0, 1536] {
                data.write(0, &noise(offset, data.len())).unwrap();
                stepped.run(bdev::Op::Write, offset, &data).unwrap();
            }
            assert_eq!(stepped.mismatches(), 0);
            let start = stepped.array.shared.geometry.data_start as usize;
            disks.0.iter().map(|disk| disk.image().split_off(start)).collect::<Vec<_>>()
        };
        let all: Vec<_> = Kernels::available().map(written).collect();
        assert!(all.iter().all(|images| *images == all[0]), "{level}");
    }
}
