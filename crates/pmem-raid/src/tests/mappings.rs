//! The pmem device, faults in mappings, and the direct mapping of an array.

#![expect(unsafe_code, reason = "it uses a direct mapping")]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use bdev::{Bdev, IoError, OpenError};
use conformance::{Keeps, User};

use super::fixture::*;
use crate::pmem::media::READ_WRITE;
use crate::{Level, MemberState, Persistence, Pmem};

fn create(path: &Path, size: usize, assume_persistent: bool) -> Pmem {
    let options = Pmem::options().size(size as u64).create(true);
    options.assume_persistent(assume_persistent).open(path).unwrap()
}

/// Makes one page raise `SIGBUS`, as a bad block does, by mapping an empty file over it.
fn poison(disk: &Disk, offset: u64) {
    let (Disk::Mapped(pmem), empty) = (disk, tempfile::tempfile().unwrap()) else { panic!() };
    let (page, flags) = (pmem.media.at(offset, 4096).cast(), libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the page is the device's, which is made to survive this.
    assert_eq!(unsafe { libc::mmap(page, 4096, READ_WRITE, flags, empty.as_raw_fd(), 0) }, page);
}

#[test]
fn pmem_conforms_however_it_persists() {
    let Some(folder) = rig::require(rig::disk_dir()) else { return };
    for (assume, expected) in [(false, Persistence::Msync), (true, Persistence::Cpu)] {
        let pmem = create(&folder.path().join(expected.to_string()), 8 * MIB, assume);
        assert_eq!((pmem.persistence(), pmem.media.is_direct), (expected, assume));
        conformance::check(&pmem, Keeps::Data);
    }
    conformance::check(&Pmem::like_dax(8 << 20), Keeps::Data);
}

#[test]
fn pmem_has_one_writer_and_is_no_other_kind_of_device() {
    let folder = tempfile::tempdir().unwrap();
    let (path, open) = (folder.path().join("pmem"), |path: &Path| Pmem::options().open(path));
    assert!(matches!(open(&path), Err(OpenError::Missing { .. })));
    let _first = create(&path, MIB, false);
    assert!(matches!(open(&path), Err(OpenError::InUse { .. })));
    assert!(matches!(open(folder.path()), Err(OpenError::NotStorage { .. })));
    assert!(matches!(open(Path::new("/dev/null")), Err(OpenError::NotStorage { .. })));
}

#[test]
fn a_bad_page_of_device_dax_fails_only_the_requests_that_touch_it() {
    let disks = Disks::mapped(1, MIB);
    disks.0[0].write(0, &noise(1, MIB));
    poison(&disks.0[0], 8192);
    let mut user = User::new(&*disks.0[0].bdev(), false);
    assert_eq!(user.read(4096, 8192), Err(EIO));
    assert_eq!(user.write(8192, &[1; 4096]), Err(EIO));
    assert_eq!(user.read(12288, 4096).unwrap(), noise(1, MIB)[12288..][..4096]);
}

#[test]
fn a_bad_page_under_any_access_costs_an_array_at_most_that_member() {
    for (level, members) in [(Level::Raid1, 2), (Level::Raid5, 3), (Level::Raid6, 5)] {
        // The superblocks' pages are left out: those are not touched here.
        for (page, writes_first) in (4..24).flat_map(|page| [(page, false), (page, true)]) {
            let disks = Disks::mapped(members, MIB / 8);
            let (array, mut data) = disks.filled(&options(level), members);
            poison(&disks.0[0], page * 4096);
            assert!(writes_first || contents(&array) == Ok(data.clone()));
            let len = data.len();
            change(&array, &mut data, 0, len);
            assert!(contents(&array) == Ok(data.clone()), "{level}, page {page}");
            assert!(page < 16 || state(&array, 0) == MemberState::Failed);
            assert!(array.status().active >= members - 1);
        }
    }
}

#[test]
fn a_faulting_page_of_a_file_is_served_by_system_calls_and_the_member_stays() {
    let folder = tempfile::tempdir().unwrap();
    let file =
        |n: usize| Disk::Mapped(Arc::new(create(&folder.path().join(n.to_string()), MIB, true)));
    let disks = Disks((0..3).map(file).collect());
    let (array, mut data) = disks.filled(&options(Level::Raid5), 3);
    poison(&disks.0[0], array.shared.geometry.data_start);
    assert!(contents(&array) == Ok(data.clone()));
    change(&array, &mut data, 0, 65536);
    assert!(
        scrub(&array, false) == 0 && array.status().active == 3 && contents(&array) == Ok(data)
    );
}

#[test]
fn a_member_whose_file_is_cut_short_is_failed_and_never_filled_up_with_zeros() {
    let folder = tempfile::tempdir().unwrap();
    let path = |n: usize| folder.path().join(n.to_string());
    let disks =
        Disks((0..3).map(|n| Disk::Mapped(Arc::new(create(&path(n), 4 * MIB, true)))).collect());
    let (array, data) = disks.filled(&options(Level::Raid5), 3);
    File::options().write(true).open(path(1)).unwrap().set_len(0).unwrap();
    assert!(contents(&array) == Ok(data));
    assert_eq!((state(&array, 1), path(1).metadata().unwrap().len()), (MemberState::Failed, 0));
    assert_eq!(User::new(&*disks.0[1].bdev(), false).write(0, &[1; 512]), Err(IoError::Truncated));
}

#[test]
fn the_page_in_which_a_file_was_cut_short_is_not_read_as_zeros() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pmem");
    let mut user = User::new(&create(&path, MIB, true), false);
    user.write(8192, &[1; 4096]).unwrap();
    File::options().write(true).open(&path).unwrap().set_len(8192 + 100).unwrap();
    assert_eq!(user.read(8192, 4096), Err(IoError::Truncated));
}

#[test]
fn a_direct_mapping_shows_the_array_as_one_range() {
    let Some(folder) = rig::require(rig::disk_dir()) else { return };
    for (level, assume) in [(Level::Linear, true), (Level::Raid0, true), (Level::Raid0, false)] {
        let path = |n| folder.path().join(format!("{level}{assume}{n}"));
        let disks =
            Disks((0..3).map(|n| Disk::Mapped(Arc::new(create(&path(n), MIB, assume)))).collect());
        let (array, data) = disks.filled(&options(level), 3);
        let mapping = array.map().unwrap();
        // SAFETY: nothing else is using the array.
        let bytes = unsafe { std::slice::from_raw_parts_mut(mapping.as_ptr(), mapping.size()) };
        assert!(*bytes == data);
        bytes.reverse();
        mapping.persist(3, mapping.size() - 3).unwrap();
        assert!(mapping.persist(3, mapping.size()).is_err());
        assert!(contents(&array).unwrap().iter().eq(data.iter().rev()));
        assert_eq!(array.info().size(), mapping.size() as u64);
    }
    let refusal = |disks: Disks, level| disks.open(&options(level), !0).unwrap().map();
    assert_refused(refusal(Disks::mapped(2, MIB), Level::Raid1), "bypass its redundancy");
    assert_refused(refusal(Disks::block(2, MIB), Level::Raid0), "is not pmem");
}
