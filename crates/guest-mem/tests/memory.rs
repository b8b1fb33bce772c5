//! Maps, scatter lists and copies, against plain vectors.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use guest_mem::{Copier, GuestAddr, Lease, MapError, Mapping, MemoryMap, Region, Scatter, Shared};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn region(start: u64, len: usize) -> Region {
    Region::new(GuestAddr(start), Mapping::anonymous(len).unwrap())
}

fn file_of(len: u64) -> File {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(len).unwrap();
    file
}

fn list(memory: &Lease, buffers: impl IntoIterator<Item = (u64, usize)>) -> Scatter {
    let mut list = Scatter::new();
    list.reset(memory);
    buffers.into_iter().for_each(|(addr, len)| list.push(GuestAddr(addr), len).unwrap());
    list
}

fn bytes(list: &Scatter) -> Vec<u8> {
    let mut bytes = vec![0; list.len()];
    list.read_into(0, &mut bytes).unwrap();
    bytes
}

fn contents(mapping: &Mapping) -> Vec<u8> {
    let buffer = Scatter::allocate(mapping.size()).unwrap();
    Copier::new(mapping).read(0, &buffer, None).unwrap();
    bytes(&buffer)
}

fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

#[test]
fn a_map_refuses_regions_that_overlap_wrap_or_cannot_be_written() {
    let map = MemoryMap::new().with(region(100, 100)).unwrap();
    for (start, len) in [(199, 5), (50, 51), (120, 1), (0, 500)] {
        assert_eq!(map.with(region(start, len)).unwrap_err(), MapError::Overlap(GuestAddr(start)));
    }
    assert_eq!(map.with(region(u64::MAX, 1)).unwrap_err(), MapError::Wraps(GuestAddr(u64::MAX)));
    let read_only = Region::new(GuestAddr(0), Mapping::shared_read_only(file_of(9), 0, 9).unwrap());
    assert_eq!(map.with(read_only).unwrap_err(), MapError::ReadOnly(GuestAddr(0)));
    assert_eq!(map.without(GuestAddr(100), 99).unwrap_err(), MapError::NotFound(GuestAddr(100)));
}

#[test]
fn exactly_the_mapped_addresses_translate_with_few_regions_and_with_many() {
    for count in [1, 8, 9, 100] {
        let add = |map: MemoryMap, n: u64| map.with(region(10 + 10 * n, 7)).unwrap();
        let memory = (0..count).rev().fold(MemoryMap::new(), add).lease();
        for addr in 0..20 + 10 * count {
            let is_mapped = (10..10 + 10 * count).contains(&addr) && addr % 10 < 7;
            assert_eq!(memory.read::<u8>(GuestAddr(addr)).is_ok(), is_mapped, "{addr}");
        }
    }
}

#[test]
fn a_list_keeps_a_removed_region_mapped() {
    let map = MemoryMap::new().with(region(0, 4096)).unwrap();
    let buffer = list(&map.lease(), [(8, 3)]);
    let smaller = map.without(GuestAddr(0), 4096).unwrap();
    drop(map);
    buffer.write(0, b"abc").unwrap();
    assert_eq!(bytes(&buffer), b"abc");
    assert!(smaller.lease().read::<u8>(GuestAddr(8)).is_err());
}

#[test]
fn a_file_is_mapped_at_any_offset_but_not_past_its_end() {
    let file = file_of(10_000);
    file.write_all_at(b"hello", 5000).unwrap();
    let map = |offset, len| Mapping::shared(file.try_clone().unwrap(), offset, len);
    assert_eq!(contents(&map(5001, 3).unwrap()), b"ell");
    for (offset, len) in [(0, 0), (0, 10_001), (9999, 2), (u64::MAX, 2)] {
        assert!(map(offset, len).is_err(), "{len} at {offset}");
    }
}

#[test]
fn a_file_cut_short_faults_its_own_mapping_alone() {
    let (cut, whole) = (file_of(8192), file_of(8192));
    [&cut, &whole].iter().for_each(|file| file.write_all_at(&[1; 8192], 0).unwrap());
    let [a, b] = [&cut, &whole].map(|f| Mapping::shared(f.try_clone().unwrap(), 0, 8192).unwrap());
    cut.set_len(0).unwrap();
    assert!(!a.is_faulted());
    assert_eq!((contents(&a), a.is_faulted()), (vec![0; 8192], true));
    assert_eq!((contents(&b), b.is_faulted()), (vec![1; 8192], false));
    drop(a);
    assert!(!Mapping::shared(whole, 0, 8192).unwrap().is_faulted());
}

#[test]
fn atomics_must_be_aligned_in_range_and_writable() {
    let mapping = Arc::new(Mapping::anonymous(16).unwrap());
    let len =
        |offset, count| Shared::<AtomicU32>::new(&mapping, offset, count).ok().map(|s| s.len());
    assert_eq!([len(4, 3), len(4, 4), len(2, 1), len(0, usize::MAX)], [Some(3), None, None, None]);

    let read_only = Arc::new(Mapping::shared_read_only(file_of(16), 0, 16).unwrap());
    assert!(Shared::<AtomicU32>::new(&read_only, 0, 1).is_err());
    assert!(read_only.zero(0, 1).is_err());
    assert!(Copier::new(&read_only).write(0, &Scatter::allocate(1).unwrap()).is_err());
}

/// Memory of many small regions, and a list of disjoint buffers in it with these lengths.
fn scattered(lengths: &[usize]) -> Scatter {
    let add = |map: MemoryMap, n: u64| map.with(region(n * 5001, 5001)).unwrap();
    let memory = (0..12).fold(MemoryMap::new(), add).lease();
    list(&memory, (0..).step_by(10_003).zip(lengths.iter().copied()))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_view_is_that_part_of_its_list(
        lengths in vec(0..10_000_usize, 0..6),
        start in 0..30_000_usize,
        len in 0..20_000_usize,
    ) {
        let whole = scattered(&lengths);
        let mut model = pattern(whole.len());
        whole.write(0, &model).unwrap();
        let mut view = Scatter::new();
        let assigned = view.assign(&whole, start..start + len);
        prop_assert_eq!(assigned.is_ok(), start + len <= model.len());
        if assigned.is_ok() {
            prop_assert_eq!(bytes(&view), &model[start..start + len]);
            view.zero();
            model[start..start + len].fill(0);
        }
        prop_assert_eq!(bytes(&whole), model);
    }

    #[test]
    fn a_copy_between_lists_ends_with_the_shorter(
        from in vec(0..10_000_usize, 0..6),
        to in vec(0..10_000_usize, 0..6),
    ) {
        let (from, to) = (scattered(&from), scattered(&to));
        let mut model = pattern(from.len());
        from.write(0, &model).unwrap();
        to.copy_from(&from);
        model.resize(to.len(), 0);
        prop_assert_eq!(bytes(&to), model);
    }

    #[test]
    fn bulk_transfers_touch_their_own_bytes_at_any_alignment(
        lengths in vec(prop_oneof![0..200_usize, 0..10_000_usize], 0..6),
        offset in 0..9000_usize,
        cleared in (0..20_000_usize, 0..20_000_usize),
    ) {
        let mapping = Mapping::anonymous_huge(60_000).unwrap();
        let buffers = scattered(&lengths);
        let data = pattern(buffers.len());
        buffers.write(0, &data).unwrap();
        Copier::new(&mapping).write(offset, &buffers).unwrap();
        mapping.release(cleared.0, cleared.1).unwrap();

        let mut model = vec![0; 60_000];
        model[offset..][..data.len()].copy_from_slice(&data);
        model[cleared.0..][..cleared.1].fill(0);
        prop_assert_eq!(&contents(&mapping), &model);
        Copier::new(&mapping).read(offset + 1, &buffers, Some(usize::MAX)).unwrap();
        prop_assert_eq!(bytes(&buffers), &model[offset + 1..][..data.len()]);
        prop_assert!(Copier::new(&mapping).read(60_001 - data.len(), &buffers, None).is_err());
    }
}

#[test]
fn a_memfd_on_hugetlbfs_is_not_mapped_over_its_neighbours() {
    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    use std::os::fd::AsFd;

    let map = |flags| {
        let file = File::from(memfd_create("disk", flags | MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(1 << 30).unwrap();
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        Mapping::memfd_huge(file.as_fd(), 4096).map(|it| it.size()).map_err(|error| error.kind())
    };
    assert_eq!(map(MemfdFlags::empty()), Ok(4096));
    assert_eq!(map(MemfdFlags::HUGETLB), Err(std::io::ErrorKind::InvalidInput));
}
