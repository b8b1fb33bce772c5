//! Every kind of bdev keeps what is written to it.

use rig::blk::{Memory, Options, pattern};
use rig::{Daemon, require};
use tempfile::TempDir;

use crate::{BINARY, DISK_LEN, REQUESTS, SOCKET};
use crate::{assert_image_holds, connect, file, one_disk, ram};

#[derive(Clone, Copy, PartialEq)]
enum Segments {
    SectorAligned,
    AtAnyByte,
}
use Segments::{AtAnyByte, SectorAligned};

/// Returns what the disk holds afterwards.
fn verify(bdev: &str, block_size: usize, segments: Segments) -> Vec<u8> {
    let topology = one_disk(&format!("{bdev}, block_size = {block_size}"));
    let daemon = Daemon::start(BINARY, &topology).unwrap();
    let mut disk = connect(&daemon, SOCKET, Options::default());
    assert_eq!((disk.span(), disk.block_size()), (DISK_LEN, block_size));
    if segments == AtAnyByte {
        disk.unalign_segments();
    }
    disk.verify(1, REQUESTS).unwrap()
}

fn verify_file(dir: Option<TempDir>, direct: bool, block_size: usize, segments: Segments) {
    let Some(dir) = dir else { return };
    let image = dir.path().join("disk.raw");
    let content = verify(&file(&image, direct), block_size, segments);
    assert_image_holds(&image, &content);
}

#[test]
fn a_ram_disk_matches_the_model() {
    verify(&ram(), 512, SectorAligned);
}

#[test]
fn a_ram_disk_takes_segments_cut_at_any_byte() {
    verify(&ram(), 512, AtAnyByte);
}

#[test]
fn a_ram_disk_with_4096_byte_blocks_matches_the_model() {
    verify(&ram(), 4096, SectorAligned);
}

#[test]
fn a_buffered_file_on_disk_matches_the_model() {
    verify_file(require(rig::disk_dir()), false, 512, AtAnyByte);
}

#[test]
fn a_buffered_file_on_tmpfs_matches_the_model() {
    verify_file(require(rig::tmpfs_dir()), false, 512, AtAnyByte);
}

#[test]
fn a_direct_file_matches_the_model() {
    verify_file(require(rig::disk_dir()), true, 512, SectorAligned);
}

#[test]
fn a_direct_file_takes_segments_cut_at_any_byte() {
    verify_file(require(rig::disk_dir()), true, 512, AtAnyByte);
}

#[test]
fn a_direct_file_with_4096_byte_blocks_matches_the_model() {
    verify_file(require(rig::disk_dir()), true, 4096, AtAnyByte);
}

#[test]
fn splits_of_one_file_keep_to_their_own_ranges() {
    const MIB: usize = 1 << 20;
    let mut daemon = Daemon::new(BINARY).unwrap();
    let image = daemon.path("base.raw");
    let mut expected = pattern(7, 0..DISK_LEN);
    std::fs::write(&image, &expected).unwrap();
    // The two touch in the middle of a page, and leave a margin at either end.
    let (start, border, end) = (MIB, 8 * MIB + 512, 15 * MIB);
    let topology = format!(
        "version = 1
         bdev.base = {{ kind = 'file', path = 'base.raw' }}
         bdev.low = {{ kind = 'split', base = 'base', offset = {start}, size = {} }}
         bdev.high = {{ kind = 'split', base = 'base', offset = {border}, size = {} }}
         blk.vda = {{ bdev = 'low', socket = 'low.sock' }}
         blk.vdb = {{ bdev = 'high', socket = 'high.sock' }}",
        border - start,
        end - border,
    );
    daemon.run(&topology).unwrap();

    let verify = |socket, seed| {
        connect(&daemon, socket, Options::default()).verify(seed, REQUESTS / 2).unwrap()
    };
    std::thread::scope(|scope| {
        let low = scope.spawn(|| verify("low.sock", 1));
        expected[border..end].copy_from_slice(&verify("high.sock", 2));
        expected[start..border].copy_from_slice(&low.join().unwrap());
    });
    assert_image_holds(&image, &expected);
}

#[test]
fn an_encrypted_file_matches_the_model_and_holds_none_of_it() {
    for (cipher, sector_size) in [("aes-xts-plain64", 4096), ("aes-cbc-essiv:sha256", 512)] {
        let mut daemon = Daemon::new(BINARY).unwrap();
        let image = daemon.path("base.raw");
        std::fs::write(daemon.path("key"), pattern(9, 0..32)).unwrap();
        let crypt = format!(
            "kind = 'crypt', base = 'base', key_file = 'key', \
             cipher = '{cipher}', sector_size = {sector_size}"
        );
        let base = format!("bdev.base = {{ {} }}", file(&image, false));
        daemon.run(&format!("{}\n{base}", one_disk(&crypt))).unwrap();
        let mut disk = connect(&daemon, SOCKET, Options::default());
        assert_eq!((disk.span(), disk.block_size()), (DISK_LEN, sector_size));
        disk.unalign_segments();
        let content = disk.verify(1, REQUESTS / 4).unwrap();
        let stored = std::fs::read(image).unwrap();
        assert!(stored.chunks(16).zip(content.chunks(16)).all(|(stored, plain)| stored != plain));
    }
}

#[test]
fn memory_may_come_as_a_table_that_grows_under_live_rings() {
    let daemon = Daemon::start(BINARY, &one_disk(&ram())).unwrap();
    let options = Options { memory: Memory::Table, ..Options::default() };
    connect(&daemon, SOCKET, options).verify(1, REQUESTS).unwrap();
}

#[test]
fn a_null_disk_completes_writes_and_does_not_keep_them() {
    let topology = one_disk(&format!("kind = 'null', size = {DISK_LEN}"));
    let daemon = Daemon::start(BINARY, &topology).unwrap();
    let mut disk = connect(&daemon, SOCKET, Options::default());
    disk.fill(1).unwrap();
    // This also shows that the checker notices wrong data.
    let error = format!("{:#}", disk.check(1).unwrap_err());
    assert!(error.contains("Read of") && error.contains("byte "), "{error}");
}
