//! Members that are older than the host last saw them.

use std::path::Path;

use bdev::Bdev;

use super::fixture::*;
use crate::format::superblock;
use crate::geometry::bit;
use crate::{ArrayOptions, Health, Level, MemberState, Quorum};

const SIZE: usize = MIB / 2;

fn remembering(level: Level, folder: &Path) -> ArrayOptions {
    options(level).state_dir(folder)
}

fn images(disks: &Disks) -> Vec<Vec<u8>> {
    disks.0.iter().map(Disk::image).collect()
}

#[test]
fn a_mirror_that_was_failed_or_missing_does_not_start_alone_unless_it_is_adopted() {
    for is_failed in [true, false] {
        let (folder, disks) = (tempfile::tempdir().unwrap(), Disks::block(2, SIZE));
        let options = remembering(Level::Raid1, folder.path());
        let (array, old) = disks.filled(&options, 2);
        if is_failed {
            array.fail("1").unwrap();
        }
        let id = array.disk_id();
        drop(array);
        change(&disks.open(&options, bit(0)).unwrap(), &mut old.clone(), 0, 4096);
        let before = images(&disks);
        assert_refused(disks.open(&options, bit(1)), "older than this host last saw");
        assert!(images(&disks) == before);
        let adopted = disks.open(&options.clone().adopt(true), bit(1)).unwrap().disk_id();
        assert_ne!(adopted, id);
        assert_eq!(disks.open(&options, bit(1)).unwrap().disk_id(), adopted);
        assert!(contents(&disks.open(&options, bit(1)).unwrap()) == Ok(old));
    }
}

#[test]
fn a_copy_taken_while_the_array_ran_is_rebuilt_and_copies_of_all_are_refused() {
    let replicas = (Level::Raid1, 3, Some(Quorum::new(2).max_lag(std::time::Duration::MAX)));
    for (level, members, quorum) in
        SHAPES.map(|(it, n)| (it, n, None)).into_iter().chain([replicas])
    {
        for disks in Disks::both(members, SIZE) {
            let folder = tempfile::tempdir().unwrap();
            let options =
                quorum.into_iter().fold(remembering(level, folder.path()), ArrayOptions::quorum);
            let (array, old) = disks.filled(&options, members);
            array.session().unwrap().persist().unwrap();
            // A lease raises its counter only so often while writes follow each other closely.
            std::thread::sleep(std::time::Duration::from_millis(30));
            let (copies, mut data) = (images(&disks), old.clone());
            change(&array, &mut data, 0, old.len());
            array.session().unwrap().persist().unwrap();
            // What a kill would leave.
            let (killed, host) = (images(&disks), tempfile::tempdir().unwrap());
            for file in folder.path().read_dir().unwrap().map(Result::unwrap) {
                std::fs::copy(file.path(), host.path().join(file.file_name())).unwrap();
            }
            drop(array);

            let options = options.state_dir(host.path());
            disks.0.iter().zip(&killed).for_each(|(disk, image)| disk.write(0, image));
            disks.0[0].write(0, &copies[0]);
            if level.is_redundant() {
                let array = disks.open(&options, !0).unwrap();
                assert!(contents(&array) == Ok(data.clone()), "{level}");
                await_status(&array, |status| status.health == Health::Healthy);
                assert!(scrub(&array, false) == 0 && contents(&array) == Ok(data), "{level}");
            } else {
                assert_refused(disks.open(&options, !0), "older than");
            }
            disks.0.iter().zip(&copies).for_each(|(disk, image)| disk.write(0, image));
            assert_refused(disks.open(&options, !0), "older than");
            drop(disks.open(&options.clone().adopt(true), !0).unwrap());
            assert!(contents(&disks.open(&options, !0).unwrap()) == Ok(old), "{level}");
        }
    }
}

#[test]
fn adopting_changes_nothing_while_a_current_member_is_there() {
    let (folder, disks) = (tempfile::tempdir().unwrap(), Disks::block(2, SIZE));
    let options = remembering(Level::Raid1, folder.path()).adopt(true);
    let (array, mut data) = disks.filled(&options, 2);
    let (copy, epoch) = (disks.0[0].image(), array.cache_epoch());
    change(&array, &mut data, 0, 4096);
    drop(array);
    disks.0[0].write(0, &copy);
    let array = disks.open(&options, !0).unwrap();
    assert!(contents(&array) == Ok(data) && array.cache_epoch() == epoch);
}

#[test]
fn a_later_member_that_returns_after_an_adoption_is_kept_out_and_then_rebuilt_whole() {
    for (level, members) in [(Level::Raid1, 2), (Level::Raid5, 3)] {
        let (folder, disks) = (tempfile::tempdir().unwrap(), Disks::block(members, SIZE));
        let options = remembering(level, folder.path());
        let (array, old) = disks.filled(&options, members);
        drop(array);
        let backup = images(&disks);
        change(&disks.open(&options, !0).unwrap(), &mut old.clone(), 0, old.len());
        disks.0.iter().zip(&backup).skip(1).for_each(|(disk, image)| disk.write(0, image));
        drop(disks.open(&options.clone().adopt(true), !bit(0)).unwrap());

        let later = disks.0[0].image();
        let array = disks.open(&options, !0).unwrap();
        assert_eq!(state(&array, 0), MemberState::Failed, "{level}");
        assert!(contents(&array) == Ok(old.clone()) && disks.0[0].image() == later, "{level}");
        array.add(disks.member(0), false).unwrap();
        assert!(scrub(&array, false) == 0 && contents(&array) == Ok(old), "{level}");
    }
}

#[test]
fn damage_to_one_superblock_does_not_make_a_member_old() {
    let replicas = (Level::Raid1, Some(Quorum::new(2)));
    for (level, quorum) in [(Level::Raid0, None), (Level::Raid1, None), replicas] {
        for copy in [0, superblock::SIZE as u64] {
            let (folder, disks) = (tempfile::tempdir().unwrap(), Disks::block(2, SIZE));
            let options =
                quorum.into_iter().fold(remembering(level, folder.path()), ArrayOptions::quorum);
            let (_, data) = disks.filled(&options, 2);
            disks.0.iter().for_each(|disk| disk.write(copy, &[0xff; 512]));
            let array = disks.open(&options, !0).unwrap();
            assert!(array.status().health == Health::Healthy && contents(&array) == Ok(data));
        }
    }
}
