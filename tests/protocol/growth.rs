//! Disks that grow while they are in use.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bdev::{Bdev, File, Split};
use vhost::vhost_user::VhostUserFrontend;

use crate::target::{DISK_SIZE, Target, one_core};
use crate::vmm::*;

/// `VHOST_USER_BACKEND_CONFIG_CHANGE_MSG`, version 1, no payload.
const CONFIG_CHANGE: [u8; 12] = [2, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0];

fn listen(vmm: &mut Vmm) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    vmm.frontend.set_backend_request_fd(&theirs).unwrap();
    ours.set_read_timeout(Some(rig::WAIT_TIMEOUT)).unwrap();
    ours
}

fn expect_config_change(channel: &mut UnixStream) {
    let mut message = [0; 12];
    channel.read_exact(&mut message).unwrap();
    assert_eq!(message, CONFIG_CHANGE);
}

fn sectors(vmm: &mut Vmm) -> u64 {
    u64::from_le_bytes(vmm.config()[..8].try_into().unwrap())
}

#[test]
fn growth_reaches_open_queues_through_layers_and_is_announced() {
    for dir in [rig::tmpfs_dir(), rig::disk_dir()] {
        let Some(dir) = rig::require(dir) else { continue };
        let path = dir.path().join("image");
        let file = Arc::new(File::options().size(DISK_SIZE).create(true).open(&path).unwrap());
        let split = Arc::new(Split::new(file.clone(), 512, None).unwrap());
        let target = Target::with(split.clone(), &one_core(), |blk| blk);
        let mut vmm = Vmm::boot(&target.socket(), 0);
        let mut backend_channel = listen(&mut vmm);
        let end = sectors(&mut vmm);
        assert_eq!(vmm.write(end - 1, &[1; 1024]).0, S_IOERR);

        file.grow(2 * DISK_SIZE).unwrap();
        split.refresh().unwrap();
        target.server.refresh();
        expect_config_change(&mut backend_channel);
        assert_eq!(sectors(&mut vmm), 2 * end + 1);
        for byte in [1, 2] {
            assert_eq!(vmm.write(end - 1, &[byte; 1024]).0, S_OK);
            assert_eq!(vmm.read(end - 1, 1024), [byte; 1024]);
        }
        assert_eq!(vmm.write(2 * end + 1, &[1; 512]).0, S_IOERR);
        assert_eq!(path.metadata().unwrap().len(), 2 * DISK_SIZE);
    }
}

#[test]
fn a_file_that_was_cut_short_is_not_grown_over_its_loss() {
    let dir = rig::scratch_dir().unwrap();
    let path = dir.path().join("image");
    let file = File::options().size(DISK_SIZE).create(true).open(&path).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_len(512).unwrap();
    assert!(file.grow(2 * DISK_SIZE).unwrap_err().to_string().contains("cut short"));
    assert_eq!(path.metadata().unwrap().len(), 512);
}

#[test]
fn a_vmm_that_reconnects_is_told_to_look_since_it_may_have_missed_a_change() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    vmm.reconnect(&target.socket());
    let mut backend_channel = listen(&mut vmm);
    vmm.start_ring(0, 0);
    expect_config_change(&mut backend_channel);
}
