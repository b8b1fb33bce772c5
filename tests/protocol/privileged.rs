//! What takes root: huge pages, block devices and a full filesystem.
//! The test runs itself again inside a guest, where it may have them.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;

use bdev::{Bdev, BlockSize, File, IoError, OpenError};
use conformance::{Keeps, User};
use rig::guest::{Guest, Qemu};
use rustix::fs::MemfdFlags;

use crate::target::Target;
use crate::vmm::{BASIC, MEMORY_SIZE, Vmm, memfd};

const IN_GUEST: &str = "VHOST_TARGET_TEST_GUEST";

#[test]
fn huge_pages_block_devices_and_full_filesystems() {
    if std::env::var_os(IN_GUEST).is_some() {
        guest_memory_may_be_huge_pages();
        a_block_device_conforms_and_a_mounted_one_is_refused();
        for dir in ["/small-tmpfs", "/small-ext4"] {
            a_full_filesystem_fails_the_write_and_keeps_the_rest(Path::new(dir));
        }
        return;
    }
    let this = std::env::current_exe().unwrap();
    let this = this.to_str().unwrap();
    let guest = Qemu::system().and_then(|qemu| Guest::new(&qemu, &[this, "losetup", "mkfs.ext4"]));
    let Some(mut guest) = rig::require(guest) else { return };
    guest
        .modules(&["loop", "crc32c_generic", "ext4"])
        .env(IN_GUEST, &format!("/usr/local/bin/{this}"));
    let output = guest.run(include_str!("privileged.sh")).unwrap();
    assert!(output.contains(" 1 passed"), "{output}");
}

fn guest_memory_may_be_huge_pages() {
    let target = Target::new();
    let file = memfd(MEMORY_SIZE, MemfdFlags::HUGETLB);
    let mut vmm = Vmm::on(UnixStream::connect(target.socket()).unwrap(), BASIC, file);
    vmm.add_ring();
    vmm.assert_works();
    drop(vmm);
    target.wait_for("the hang-up", |status| !status.connected);
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:guest"));
}

fn a_block_device_conforms_and_a_mounted_one_is_refused() {
    let (device, mounted) = (Path::new("/dev/loop0"), Path::new("/dev/loop1"));
    let direct = File::options().direct(true);
    conformance::check(
        &direct.clone().block_size(BlockSize::B512).open(device).unwrap(),
        Keeps::Data,
    );
    let disk = direct.open(device).unwrap();
    assert_eq!((disk.info().size(), disk.info().block_size()), (8 << 20, BlockSize::B4096));
    conformance::check(&disk, Keeps::Data);
    assert!(matches!(File::options().open(mounted), Err(OpenError::InUse { .. })));
}

fn a_full_filesystem_fails_the_write_and_keeps_the_rest(dir: &Path) {
    // An odd size, so that the write which fills the filesystem is a short one.
    const CHUNK: usize = 100 << 10;
    let file = File::options().size(64 << 20).create(true).open(&dir.join("image")).unwrap();
    let mut user = User::new(&file, true);
    let offset = |nth: u8| u64::from(nth) * CHUNK as u64;
    let fails = |nth| Some((nth, user.write(offset(nth), &[nth; CHUNK]).err()?));
    let (written, error) = (0..=u8::MAX).find_map(fails).unwrap();
    assert_eq!(error, IoError::NoSpace);
    assert!(written > 10);
    for nth in 0..written {
        assert!(user.read(offset(nth), CHUNK) == Ok(vec![nth; CHUNK]));
    }
    user.run(bdev::Op::Discard { len: offset(10) }, 0, &[]).unwrap();
    user.run(bdev::Op::Flush, 0, &[]).unwrap();
    assert_eq!(user.write(offset(written), &[1; CHUNK]), Ok(()));
}
