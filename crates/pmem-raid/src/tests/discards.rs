//! Discards and writes of zeros on arrays with redundancy.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{fs, io};

use bdev::{Bdev, BlockSize, Channel, Info, IoError, Op, Opening};
use conformance::{PowerLoss, User};

use super::fixture::*;
use crate::{Array, Level, Member};

const REDUNDANT: [(Level, usize); 4] =
    [(Level::Raid1, 3), (Level::Raid5, 4), (Level::Raid6, 5), (Level::Raid10, 4)];

fn run(array: &Array, op: Op, offset: usize) -> Result<(), IoError> {
    User::new(array, false).run(op, offset as u64, &[]).map(drop)
}

fn fill(array: &Array) -> Vec<u8> {
    let data = noise(1, array.info().size() as usize);
    array.session().unwrap().write(0, &data).unwrap();
    data
}

#[test]
fn a_discard_frees_the_space_in_the_files_of_all_members() {
    for (level, members) in REDUNDANT {
        let folder = tempfile::tempdir().unwrap();
        let path = |n: usize| folder.path().join(n.to_string());
        let member = |n: usize| {
            let file = bdev::File::options().size(MIB as u64 / 2).create(true).open(&path(n));
            Member::file(&n.to_string(), Arc::new(file.unwrap()))
        };
        let array = options(level).open((0..members).map(member)).unwrap();
        let len = fill(&array).len() as u64;
        // The first half goes in parts that are no whole stripes.
        for offset in (0..len / 2).step_by(4096) {
            run(&array, Op::Discard { len: 4096 }, offset as usize).unwrap();
        }
        run(&array, Op::Discard { len: len / 2 }, len as usize / 2).unwrap();
        array.session().unwrap().persist().unwrap();
        // The parity of the first half stays.
        let geometry = &array.shared.geometry;
        let parity = geometry.rows[0] * 4096 / 2 * geometry.parities() as u64 / members as u64;
        for n in 0..members {
            let allocated = fs::metadata(path(n)).unwrap().blocks() * 512;
            assert!(
                allocated < geometry.data_start + parity + 32768,
                "{level}: member {n} keeps {allocated} bytes"
            );
        }
    }
}

#[test]
fn a_discard_of_a_part_of_a_row_leaves_its_parity_allocated() {
    let disks = Disks::block(3, MIB);
    let array = options(Level::Raid5).open((0..3).map(|n| disks.member(n))).unwrap();
    await_rest(&array);
    let (sender, unmapped) = std::sync::mpsc::channel();
    for (n, disk) in disks.0.iter().enumerate() {
        let sender = sender.clone();
        disk.fail_if(move |request| {
            if matches!(request.op(), Op::WriteZeroes { unmap: true, .. }) {
                let _ = sender.send(n);
            }
            false
        });
    }
    run(&array, Op::Discard { len: 4096 }, 0).unwrap();
    assert_eq!(unmapped.try_iter().collect::<Vec<_>>(), [array.shared.geometry.locate(0).member]);
}

#[test]
fn a_resumed_array_extends_its_log_only_once_the_upgrade_has_ended_or_is_long_past() {
    for is_told in [true, false] {
        let disks = Disks::block(3, MIB);
        let (_, mut data) = disks.filled(&options(Level::Raid5), 3);
        let array = disks.open(&options(Level::Raid5).resume(true), !0).unwrap();
        let discard = Op::Discard { len: data.len() as u64 };
        run(&array, Op::WriteZeroes { len: 65536, unmap: true }, 0).unwrap();
        run(&array, Op::Discard { len: 65536 }, 65536).unwrap();
        data[..2 * 65536].fill(0);
        assert!(contents(&array) == Ok(data.clone()));
        assert!(!array.shared.state().table.has_extended_log);
        match is_told {
            true => array.end_upgrade(),
            false => super::TIME.set(Some(crate::clock::now() + crate::manager::LONGEST_UPGRADE)),
        }
        run(&array, discard, 0).unwrap();
        super::TIME.set(None);
        assert!(contents(&array) == Ok(vec![0; data.len()]));
        assert!(array.shared.state().table.has_extended_log);
    }
}

/// These members keep the data of every other plain discard.
#[test]
fn a_discard_zeroes_exactly_its_range_and_the_members_still_agree() {
    for (level, members) in REDUNDANT {
        let info = Info::new(MIB as u64 / 4, BlockSize::B512).unwrap();
        let member =
            |n: usize| Member::new(&n.to_string(), Arc::new(PowerLoss::new(info, n as u64)));
        let array = options(level).open((0..members).map(member)).unwrap();
        let mut data = fill(&array);
        let unit = match level {
            Level::Raid1 => 4096,
            Level::Raid10 => 2 * 8192,
            _ => 3 * 8192,
        };
        run(&array, Op::Discard { len: 3 * unit as u64 }, 512).unwrap();
        data[512..3 * unit + 512].fill(0);
        run(&array, Op::WriteZeroes { len: 2 * unit as u64, unmap: true }, 4 * unit - 512).unwrap();
        data[4 * unit - 512..6 * unit - 512].fill(0);
        assert!(contents(&array) == Ok(data.clone()), "{level}");
        assert_eq!(scrub(&array, false), 0, "{level}");
        array.fail("0").unwrap();
        assert!(contents(&array) == Ok(data), "degraded {level}");
    }
}

#[test]
fn a_member_that_has_missed_a_discard_catches_up_on_it() {
    for (level, members) in REDUNDANT {
        let disks = Disks::block(members, MIB);
        let (array, data) = disks.filled(&options(level), members);
        array.fail("1").unwrap();
        run(&array, Op::Discard { len: data.len() as u64 }, 0).unwrap();
        array.add(disks.member(1), false).unwrap();
        assert_eq!(scrub(&array, false), 0, "{level}");
        assert!(contents(&array) == Ok(vec![0; data.len()]), "{level}");
    }
}

/// A device that can zero a range only by writing it, as an encrypted one does.
#[derive(Debug)]
struct WritesZeros(Arc<dyn Bdev>);

impl Bdev for WritesZeros {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        self.0.open(opening)
    }

    fn unmaps_zeroes(&self) -> bool {
        false
    }
}

#[test]
fn discards_go_on_leaving_zeros_after_a_member_has_joined_that_must_write_them() {
    let disks = Disks::block(3, MIB);
    let (array, data) = disks.filled(&options(Level::Raid1), 2);
    array.fail("1").unwrap();
    array.add(Member::new("2", Arc::new(WritesZeros(disks.0[2].bdev()))), false).unwrap();
    run(&array, Op::Discard { len: data.len() as u64 }, 0).unwrap();
    assert!(scrub(&array, false) == 0 && contents(&array) == Ok(vec![0; data.len()]));
}

#[test]
fn a_discard_is_ignored_if_a_member_would_have_to_write_the_zeros() {
    let disks = Disks::block(2, MIB);
    let members = [disks.member(0), Member::new("1", Arc::new(WritesZeros(disks.0[1].bdev())))];
    let array = options(Level::Raid1).open(members).unwrap();
    let data = fill(&array);
    run(&array, Op::Discard { len: data.len() as u64 }, 0).unwrap();
    assert!(contents(&array) == Ok(data));
}
