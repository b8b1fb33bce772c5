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
        let open = |block| creating().direct(true).block_size(block).open(&image_in(&dir));
        // Some disks take nothing smaller than 4096 bytes.
        check(&open(BlockSize::B512).or_else(|_| open(BlockSize::B4096)).unwrap(), Keeps::Data);
    }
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
fn a_file_cut_short_gives_errors_past_its_end_and_its_data_before() {
    for dir in dirs() {
        let mut user = User::new(&creating().open(&image_in(&dir)).unwrap(), true);
        user.write(0, &[5; 16384]).unwrap();
        let host = fs::File::options().read(true).write(true).open(image_in(&dir)).unwrap();
        host.set_len(8192).unwrap();
        assert_eq!(user.read(4096, 8192), Err(IoError::Truncated));
        assert_eq!(user.read(0, 8192), Ok(vec![5; 8192]));

        user.write(0, &[6; 512]).unwrap();
        let mut first = [0; 512];
        host.read_exact_at(&mut first, 0).unwrap();
        assert_eq!(first, [6; 512]);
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
    let writer = creating().open(&path).unwrap();
    assert_eq!([qemu(&[]), qemu(&["-r"])], [false, false]);
    drop(writer);
    let _reader = File::options().read_only(true).open(&path).unwrap();
    assert_eq!([qemu(&[]), qemu(&["-r"])], [false, true]);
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
