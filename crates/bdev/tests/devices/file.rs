//! `File`, on a disk and on tmpfs.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use bdev::{Bdev, BlockSize, File, FileOptions, IoError, Op, OpenError};
use conformance::{Keeps, User, check};
use tempfile::TempDir;

use crate::{BLOCK_SIZES, SIZE};

fn creating() -> FileOptions {
    File::options().size(SIZE).create(true)
}

fn image_in(dir: &TempDir) -> PathBuf {
    dir.path().join("image")
}

/// A directory on a disk and one on tmpfs, or as many of them as this machine has.
fn dirs() -> impl Iterator<Item = TempDir> {
    [rig::disk_dir(), rig::tmpfs_dir()].into_iter().filter_map(rig::require)
}

#[test]
fn a_buffered_file_conforms() {
    for (dir, block) in dirs().zip(BLOCK_SIZES.into_iter().rev()) {
        check(&creating().block_size(block).open(&image_in(&dir)).unwrap(), Keeps::Data);
        check(&File::options().read_only(true).open(&image_in(&dir)).unwrap(), Keeps::Data);
    }
}

#[test]
fn a_direct_file_conforms() {
    for dir in dirs() {
        check(&creating().direct(true).open(&image_in(&dir)).unwrap(), Keeps::Data);
    }
}

#[test]
fn writes_that_are_each_flushed_reach_the_file_however_they_are_made() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    for (direct, io_uring) in [(false, true), (true, true), (true, false)] {
        let path = dir.path().join(format!("{direct}-{io_uring}"));
        let mut user = User::new(&creating().direct(direct).open(&path).unwrap(), io_uring);
        for nth in 0..16 {
            user.write(u64::from(nth) * 4096, &[nth + 1; 4096]).unwrap();
            user.run(Op::Flush, 0, &[]).unwrap();
        }
        let expected = Vec::from_iter((1..=16).flat_map(|value| [value; 4096]));
        assert!(fs::read(&path).unwrap().starts_with(&expected));
    }
}

#[test]
fn small_blocks_on_storage_with_large_ones_conform() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let options = creating().direct(true).least_direct_block(4096);
    check(&options.open(&image_in(&dir)).unwrap(), Keeps::Data);
}

#[test]
fn channels_that_change_sectors_of_the_same_blocks_undo_none_of_each_others() {
    const SECTORS: usize = 43;
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let options = creating().size(SECTORS as u64 * 512).direct(true).least_direct_block(4096);
    let file = options.open(&image_in(&dir)).unwrap();
    let mut expected = Vec::new();
    for round in 1..=20 {
        // Each sector gets one value, so the order of a round's requests does not matter.
        let value = |sector: usize| if sector % 7 == usize::from(round) % 7 { 0 } else { round };
        expected = (0..SECTORS).flat_map(|sector| [value(sector); 512]).collect();
        let (file, expected) = (&file, &expected);
        let change = move |first: usize, count: usize| match (count, value(first)) {
            (1, 0) => {
                User::request(Op::WriteZeroes { len: 512, unmap: true }, first as u64 * 512, &[])
            }
            _ => User::request(
                Op::Write,
                first as u64 * 512,
                &expected[first * 512..][..count * 512],
            ),
        };
        let plans = [
            Vec::from_iter((0..SECTORS).step_by(2).filter(|&it| it != 10).map(|it| (it, 1))),
            Vec::from_iter(
                (1..SECTORS).step_by(2).filter(|it| !(20..35).contains(it)).map(|it| (it, 1)),
            ),
            vec![(8, 8), (20, 15)],
        ];
        std::thread::scope(|scope| {
            for plan in plans {
                scope.spawn(move || {
                    let (mut user, mut left) = (User::new(file, true), plan.len());
                    plan.into_iter().for_each(|(first, count)| user.submit(change(first, count)));
                    while left > 0 {
                        left -= user.reap().iter().map(|it| it.result().unwrap()).count();
                    }
                });
            }
        });
        assert!(User::new(file, true).read(0, expected.len()).as_ref() == Ok(expected));
    }
    assert!(fs::read(image_in(&dir)).unwrap() == expected);
}

#[test]
fn data_written_before_opening_is_read_and_holes_stay_holes() {
    for dir in dirs() {
        let host = fs::File::create(image_in(&dir)).unwrap();
        host.set_len(SIZE).unwrap();
        host.write_all_at(&[3; 4096], 1 << 20).unwrap();
        let allocated = || host.metadata().unwrap().blocks() * 512;

        let mut user = User::new(&File::options().open(&image_in(&dir)).unwrap(), true);
        assert_eq!(user.read(1 << 20, 4096), Ok(vec![3; 4096]));
        user.write(4 << 20, &vec![1; 4 << 20]).unwrap();
        user.run(Op::Flush, 0, &[]).unwrap();
        assert!(allocated() > 4 << 20);
        user.run(Op::Discard { len: 4 << 20 }, 4 << 20, &[]).unwrap();
        assert_eq!(user.read(2 << 20, 8 << 20), Ok(vec![0; 8 << 20]));
        assert!(allocated() < 1 << 20);
    }
}

#[test]
fn large_reads_are_spread_over_many_polls_even_if_the_kernel_finishes_them_at_once() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    for direct in [false, true] {
        let options = creating().direct(direct).block_size(BlockSize::B4096);
        let mut user = User::new(&options.open(&image_in(&dir)).unwrap(), true);
        (0..16).for_each(|nth| user.submit(User::request(Op::Read, nth << 18, &[1; 1 << 18])));
        assert!((0..8).flat_map(|_| user.poll()).count() <= 8);
    }
}

#[test]
fn flushes_on_many_channels_all_complete_even_if_one_is_dropped_during_its_own() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let file = creating().open(&image_in(&dir)).unwrap();
    std::thread::scope(|scope| {
        for stays in [true, true, false] {
            let file = &file;
            scope.spawn(move || {
                for _ in 0..20 {
                    let mut user = User::new(file, true);
                    user.write(0, &[1; 512]).unwrap();
                    user.submit(User::request(Op::Flush, 0, &[]));
                    let done = if stays { user.reap() } else { user.poll() };
                    assert!(done.iter().all(|flush| flush.result().is_ok()));
                }
            });
        }
    });
}

#[test]
fn a_file_cut_short_fails_every_request_and_is_not_extended_even_if_it_has_grown_back() {
    let cuts: [&[u64]; 5] = [&[0], &[8192], &[SIZE - 512], &[0, SIZE], &[SIZE / 2, 2 * SIZE]];
    for dir in dirs() {
        let cases = [false, true].into_iter().flat_map(|direct| cuts.map(|cut| (direct, cut)));
        for (number, (direct, lengths)) in cases.enumerate() {
            let path = dir.path().join(number.to_string());
            let file = creating().direct(direct).open(&path).unwrap();
            let (mut user, mut other) = (User::new(&file, true), User::new(&file, true));
            user.write(0, &[5; 16384]).unwrap();
            user.write(SIZE - 4096, &[5; 4096]).unwrap();
            let host = fs::File::options().write(true).open(&path).unwrap();
            lengths.iter().for_each(|&length| host.set_len(length).unwrap());

            assert_eq!(user.write(SIZE - 512, &[6; 512]), Err(IoError::Truncated), "{path:?}");
            assert_eq!(other.read(0, 4096), Err(IoError::Truncated));
            assert_eq!(other.run(Op::Flush, 0, &[]), Err(IoError::Truncated));
            assert_eq!(Some(&host.metadata().unwrap().len()), lengths.last());
        }
    }
}

#[test]
fn holes_and_growth_are_no_cut_and_a_cut_in_what_has_grown_is_one() {
    for dir in dirs() {
        let file = creating().open(&image_in(&dir)).unwrap();
        assert_eq!(fs::metadata(image_in(&dir)).unwrap().blocks(), 0);
        let mut user = User::new(&file, true);
        for size in [SIZE, 2 * SIZE] {
            file.grow(size).unwrap();
            user.write(size - 4096, &[1; 4096]).unwrap();
            user.run(Op::Discard { len: size }, 0, &[]).unwrap();
            file.drop_cache(0..size).unwrap();
            assert_eq!(user.read(size - 4096, 4096), Ok(vec![0; 4096]));
        }
        let host = fs::File::options().write(true).open(image_in(&dir)).unwrap();
        host.set_len(SIZE).unwrap();
        assert_eq!(user.write(SIZE + 4096, &[1; 512]), Err(IoError::Truncated));
    }
}

#[test]
fn a_file_that_ends_within_a_block_keeps_its_tail_and_grows_only_when_that_is_written() {
    for dir in dirs() {
        for (direct, block) in [false, true].into_iter().flat_map(|d| BLOCK_SIZES.map(|b| (d, b))) {
            for length in [1usize, 300_001] {
                let (path, unit) = (image_in(&dir), block.bytes() as usize);
                let mut model = vec![7; length];
                fs::write(&path, &model).unwrap();
                model.resize(length.next_multiple_of(unit), 0);
                let options = File::options().direct(direct).block_size(block).round_up(true);
                for read_only in [true, false] {
                    let file = options.clone().read_only(read_only).open(&path).unwrap();
                    assert_eq!(file.info().size(), model.len() as u64);
                    assert!(User::new(&file, true).read(0, model.len()).as_ref() == Ok(&model));
                }
                assert_eq!(fs::metadata(&path).unwrap().len(), length as u64);

                let mut user = User::new(&options.open(&path).unwrap(), true);
                let last = model.len() - unit;
                model[last..].fill(9);
                user.write(last as u64, &model[last..]).unwrap();
                assert!(user.read(0, model.len()).as_ref() == Ok(&model));
                assert!(fs::read(&path).unwrap() == model);
            }
        }
    }
}

#[test]
fn reserved_space_is_taken_at_once_and_outlasts_a_full_filesystem() {
    let Some(small) = rig::require(rig::SmallFilesystem::new(SIZE / 2)) else { return };
    let file = creating().open(&small.path("image")).unwrap();
    let before = file.free_space().unwrap();
    assert_eq!(file.reserve(0..SIZE).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    file.reserve(0..1 << 20).unwrap();
    assert_eq!(file.free_space(), Some(before - (1 << 20)));
    assert_eq!(file.unallocated(), Some(SIZE - (1 << 20)));

    small.fill().unwrap();
    let mut user = User::new(&file, true);
    assert_eq!(user.write(0, &vec![1; 1 << 20]), Ok(()));
    assert_eq!(user.write(1 << 20, &[2; 4096]), Err(IoError::NoSpace));
    small.free().unwrap();
    assert_eq!(user.write(1 << 20, &[2; 4096]), Ok(()));
    assert!(user.run(Op::Flush, 0, &[]).is_ok() && file.is_exclusive());
}

#[test]
fn dropping_the_cache_keeps_what_was_written() {
    for dir in dirs() {
        let file = creating().open(&image_in(&dir)).unwrap();
        let mut user = User::new(&file, true);
        user.write(4096, &[3; 512]).unwrap();
        file.drop_cache(4096..u64::MAX).unwrap();
        assert_eq!(user.read(4096, 512), Ok(vec![3; 512]));
    }
}

#[test]
fn a_file_has_one_writer_or_many_readers() {
    let dir = tempfile::tempdir().unwrap();
    let path = image_in(&dir);
    let open = |read_only| File::options().read_only(read_only).open(&path);
    let writer = creating().open(&path).unwrap();
    std::thread::scope(|scope| {
        for read_only in [false, true] {
            scope.spawn(move || assert!(matches!(open(read_only), Err(OpenError::InUse { .. }))));
        }
    });
    drop(writer);
    let readers = [open(true).unwrap(), open(true).unwrap()];
    assert!(matches!(open(false), Err(OpenError::InUse { .. })));
    drop(readers);
    open(false).unwrap();
}

#[test]
fn a_direct_reader_waits_for_the_one_that_it_succeeds() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    drop(creating().open(&image_in(&dir)).unwrap());
    let options = File::options().read_only(true).direct(true).block_size(BlockSize::B4096);
    let open = |number| options.clone().reader(number).open(&image_in(&dir));
    let [first, _other] = [1, 2].map(|number| open(number).unwrap());
    assert!(matches!(open(1), Err(OpenError::InUse { .. })));
    drop(first);
    open(1).unwrap();
}

#[test]
fn qemu_may_read_what_we_read_and_write_nothing_that_we_hold() {
    let Some(qemu_io) = rig::require(rig::program("qemu-io")) else { return };
    let dir = tempfile::tempdir().unwrap();
    let path = image_in(&dir);
    let qemu = |flags: &[&str]| {
        let mut command = Command::new(&qemu_io);
        command.args(flags).args(["-f", "raw", "-c", "read 0 512"]).arg(&path);
        command.output().unwrap().status.success()
    };
    let copy = |flags: &[&str]| {
        let mut command = Command::new(qemu_io.with_file_name("qemu-img"));
        command.args(["convert", "-f", "raw"]).args(flags).arg(&path).arg(dir.path().join("copy"));
        command.output().unwrap().status.success()
    };
    let writer = creating().open(&path).unwrap();
    for migratable in [false, true, false] {
        writer.set_migratable(migratable).unwrap();
        assert_eq!([qemu(&[]), copy(&[]), copy(&["-U"])], [false, false, true]);
    }
    drop(writer);
    let _reader = File::options().read_only(true).open(&path).unwrap();
    assert_eq!([qemu(&[]), qemu(&["-r"]), copy(&[])], [false, true, true]);
}

#[test]
fn a_file_keeps_its_disk_id_under_another_name_and_loses_it_when_it_is_cut_short() {
    let dir = tempfile::tempdir().unwrap();
    let [path, moved] = ["image", "moved"].map(|name| dir.path().join(name));
    let id = creating().open(&path).unwrap().disk_id();
    fs::rename(&path, &moved).unwrap();
    fs::copy(&moved, &path).unwrap();
    let [copy, own] = [&path, &moved].map(|path| File::options().open(path).unwrap());
    assert!(id.is_some() && own.disk_id() == id && copy.disk_id() != id);
    fs::copy(&path, &moved).unwrap();
    assert_ne!(own.disk_id(), id);
}

#[test]
fn a_file_is_created_only_when_asked_and_never_resized() {
    let dir = tempfile::tempdir().unwrap();
    let path = image_in(&dir);
    for options in [File::options(), creating().create(false), creating().read_only(true)] {
        assert!(matches!(options.open(&path), Err(OpenError::Missing { .. })));
    }
    assert!(matches!(creating().size(1000).open(&path), Err(OpenError::Unaligned { .. })));
    assert!(matches!(creating().size(u64::MAX - 511).open(&path), Err(OpenError::Io { .. })));
    assert!(!path.exists());

    assert!(creating().open(&path).unwrap().was_created());
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    assert!(!creating().open(&path).unwrap().was_created());
    for wrong in [SIZE - 512, SIZE + 512] {
        assert!(matches!(creating().size(wrong).open(&path), Err(OpenError::SizeDiffers { .. })));
    }
    assert_eq!(fs::metadata(&path).unwrap().len(), SIZE);
    for other in [dir.path(), Path::new("/dev/null")] {
        assert!(matches!(creating().open(other), Err(OpenError::NotStorage { .. })));
    }
    assert_eq!(File::options().open(&path).unwrap().info().size(), SIZE);
}
