//! Servers that come back with another disk, or with one that another host has written.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use bdev::{Bdev, IoError};
use conformance::User;
use nbd::{Nbd, Past};
use rig::remote::NbdServer;
use rig::{WAIT_TIMEOUT, wait_until};

use crate::outages::{FORGETFUL, stored};
use crate::{Site, await_reachable, flush, patient};

const LEASE: Range<u64> = 32768..36864;

/// Writes as another host does.
fn overwrite(site: &Site, offset: u64, byte: u8) {
    let file = File::options().write(true).open(site.path("disk.raw")).unwrap();
    file.write_all_at(&[byte; 4096], offset).unwrap();
}

/// Kills the server, and starts it again after `meanwhile`.
fn restart(site: &Site, device: &Nbd, server: NbdServer, meanwhile: impl FnOnce()) -> NbdServer {
    drop(server);
    await_reachable(device, false);
    meanwhile();
    site.nbdkit(FORGETFUL)
}

fn with_state(site: &Site) -> Nbd {
    site.open(patient().state(site.path("state"), Past::Same))
}

/// A device with a flushed 1 and then an unflushed 2 at its start.
fn with_unflushed(site: &Site, lease: Range<u64>) -> (Nbd, User) {
    let device = with_state(site);
    if !lease.is_empty() {
        device.set_lease_range(lease);
    }
    let mut user = User::new(&device, true);
    user.write(0, &[1; 4096]).unwrap();
    user.write(LEASE.start, &[1; 4096]).unwrap();
    flush(&mut user).unwrap();
    user.write(0, &[2; 4096]).unwrap();
    (device, user)
}

#[test]
fn heartbeats_neither_pile_up_nor_fence_when_the_server_loses_them() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let (device, mut user) = with_unflushed(&site, LEASE);
    (2..100).for_each(|beat| user.write(LEASE.start, &[beat; 4096]).unwrap());
    assert_eq!(device.status().unflushed, 2 * 4096);
    let _server = restart(&site, &device, server, || ());
    assert_eq!(user.read(LEASE.start, 4096), Ok(vec![99; 4096]));
    assert_eq!(stored(&site, 4096), [2; 4096]);
}

#[test]
fn a_lease_that_is_foreign_or_too_old_fences_and_nothing_is_replayed() {
    for found in [7, 0] {
        let Some(site) = Site::new() else { return };
        let server = site.nbdkit(FORGETFUL);
        let (device, mut user) = with_unflushed(&site, LEASE);
        let _server = restart(&site, &device, server, || overwrite(&site, LEASE.start, found));
        assert_eq!(user.write(0, &[3; 4096]), Err(IoError::Fenced));
        assert_eq!(flush(&mut user), Err(IoError::Fenced));
        assert!(device.status().fence.is_some());

        device.clear_lease_ranges(LEASE);
        flush(&mut user).unwrap();
        assert_eq!(user.read(0, 4096), Ok(vec![1; 4096]));
    }
}

#[test]
fn another_disk_is_refused_and_not_written_until_the_right_one_is_back() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let (device, mut user) = with_unflushed(&site, 0..0);
    let server = restart(&site, &device, server, || overwrite(&site, LEASE.start, 7));
    assert_eq!(user.read(0, 512), Err(IoError::Fenced));
    drop(user);
    assert_eq!(flush(&mut User::new(&device, true)), Err(IoError::Fenced));
    assert_eq!(stored(&site, 4096), [1; 4096]);

    let _server = restart(&site, &device, server, || overwrite(&site, LEASE.start, 1));
    await_reachable(&device, true);
    assert_eq!(stored(&site, 4096), [2; 4096]);
}

#[test]
fn a_disk_that_its_guest_has_written_elsewhere_is_taken_but_a_blank_one_is_not() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let (device, mut user) = with_unflushed(&site, 0..0);
    flush(&mut user).unwrap();
    drop(user);
    let fill = |byte| [0, LEASE.start].into_iter().for_each(|at| overwrite(&site, at, byte));
    let server = restart(&site, &device, server, || fill(7));
    assert_eq!(User::new(&device, true).read(0, 512), Ok(vec![7; 512]));
    let _server = restart(&site, &device, server, || fill(0));
    assert_eq!(User::new(&device, true).read(0, 512), Err(IoError::Fenced));
}

#[test]
fn saved_writes_are_replayed_once_and_only_if_no_other_writer_has_had_the_disk() {
    let cases = [(0..0, None), (LEASE, None), (0..0, Some(0)), (LEASE, Some(LEASE.start))];
    for (lease, overwritten) in cases {
        let Some(site) = Site::new() else { return };
        let server = site.nbdkit(FORGETFUL);
        let (device, user) = with_unflushed(&site, lease.clone());
        drop((server, user, device));
        let file = site.path("state.unflushed");
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);
        overwritten.inspect(|&offset| overwrite(&site, offset, 7));
        let before = stored(&site, 4096);

        let _server = site.nbdkit(FORGETFUL);
        let device = with_state(&site);
        let flushed = flush(&mut User::new(&device, true));
        match (overwritten, lease.is_empty()) {
            (None, _) => assert_eq!((flushed, stored(&site, 4096)), (Ok(()), vec![2; 4096])),
            (_, true) => assert_eq!((flushed, stored(&site, 4096)), (Err(IoError::Fenced), before)),
            _ => assert_eq!((flushed, stored(&site, 4096)), (Ok(()), before)),
        }
        assert_eq!(device.cache_epoch() != 0, overwritten == Some(LEASE.start));
        let is_kept = flushed == Err(IoError::Fenced);
        wait_until("the file to go", WAIT_TIMEOUT, || Ok((file.exists() == is_kept).then_some(())))
            .unwrap();
    }
}

#[test]
fn saved_writes_that_are_damaged_fail_one_flush() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let (device, user) = with_unflushed(&site, 0..0);
    drop((server, user, device));
    fs::write(site.path("state.unflushed"), "damaged").unwrap();
    let _server = site.nbdkit(FORGETFUL);
    let device = with_state(&site);
    let mut user = User::new(&device, true);
    assert_eq!([flush(&mut user), flush(&mut user)], [Err(IoError::WritesLost), Ok(())]);
}

const SECOND_LEASE: Range<u64> = 65536..69632;

fn with_two_leases(site: &Site) -> (Nbd, User) {
    let (device, mut user) = with_unflushed(site, LEASE);
    device.set_lease_range(SECOND_LEASE);
    user.read(SECOND_LEASE.start, 4096).unwrap();
    (device, user)
}

#[test]
fn each_of_two_leases_fences_the_device_until_both_users_have_given_up() {
    for taken in [LEASE, SECOND_LEASE] {
        let Some(site) = Site::new() else { return };
        let server = site.nbdkit(FORGETFUL);
        let (device, mut user) = with_two_leases(&site);
        let _server = restart(&site, &device, server, || overwrite(&site, taken.start, 7));
        for lease in [LEASE, SECOND_LEASE] {
            assert_eq!(user.read(0, 4096), Err(IoError::Fenced));
            device.clear_lease_ranges(lease);
        }
        assert_eq!(user.read(0, 4096), Ok(vec![1; 4096]));
    }
}

#[test]
fn a_lease_that_was_given_up_may_go_to_another_host_while_a_second_is_held() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let (device, mut user) = with_two_leases(&site);
    device.clear_lease_ranges(SECOND_LEASE);
    let server = restart(&site, &device, server, || overwrite(&site, SECOND_LEASE.start, 7));
    assert_eq!(user.read(0, 4096), Ok(vec![2; 4096]));
    let _server = restart(&site, &device, server, || overwrite(&site, LEASE.start, 7));
    assert_eq!(user.read(0, 4096), Err(IoError::Fenced));
}

#[test]
fn after_a_reboot_a_blank_disk_is_still_refused_and_no_flush_fails_on_the_right_one() {
    for (byte, expected) in [(0, Err(IoError::Fenced)), (1, Ok(()))] {
        let Some(site) = Site::new() else { return };
        let server = site.nbdkit(FORGETFUL);
        let (device, user) = with_unflushed(&site, 0..0);
        drop((server, user, device));
        // A power cut saves no changes, and the next boot has another id.
        fs::remove_file(site.path("state.unflushed")).unwrap();
        let samples = File::options().write(true).open(site.path("state.samples")).unwrap();
        samples.write_all_at(&[0; 8], 8).unwrap();
        [0, LEASE.start].into_iter().for_each(|offset| overwrite(&site, offset, byte));

        let _server = site.nbdkit(FORGETFUL);
        assert_eq!(flush(&mut User::new(&with_state(&site), true)), expected);
    }
}
