//! Front ends go on with other cores, as they would in another process; and pauses fail no request.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, BlockSize, Ram};
use driver::{Buffer, IN_ORDER, PACKED};
use lvol::Pool;
use rig::WAIT_TIMEOUT;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost_target::{Frozen, Handover, HandoverError};

use crate::target::{Target, one_core, ram};
use crate::vmm::*;

/// Also returns what keeps the old one still.
pub(crate) fn hand_over(old: &Target, disk: Arc<dyn Bdev>) -> (Target, Frozen) {
    let cores = one_core();
    let (waiting, frozen) =
        (cores.freeze(WAIT_TIMEOUT).unwrap(), old.cores.freeze(WAIT_TIMEOUT).unwrap());
    let new = Target::with(disk, &cores, |blk| blk);
    let (bytes, fds) = frozen.export().unwrap().into_parts();
    cores.import(Handover::from_parts(bytes, fds)).unwrap();
    drop(waiting);
    (new, frozen)
}

pub(crate) fn with_log(target: &Target, features: u64) -> Vmm {
    let mut vmm = Vmm::connect(&target.socket(), BASIC | features);
    let shape = VhostUserInflight::new(0, 0, 1, RING_SIZE);
    let (shape, log) = vmm.frontend.get_inflight_fd(&shape).unwrap();
    vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
    vmm.add_ring();
    vmm
}

#[test]
fn rings_and_the_cache_mode_go_on_with_no_log_and_what_was_offered_meanwhile_is_served() {
    for layout in [0, PACKED] {
        let disk = ram();
        let old = Target::with(disk.clone(), &one_core(), |blk| blk);
        let mut vmm = Vmm::boot(&old.socket(), layout);
        (0..3).for_each(|_| vmm.assert_works());
        let held = old.cores.freeze(WAIT_TIMEOUT).unwrap();
        let flush = vmm.submit(0, 1, header(T_FLUSH, 0), &[]);

        let (new, frozen) = hand_over(&old, disk);
        assert_eq!((vmm.reap(0).id, vmm.status(1)), (flush, S_OK));
        let seen = new.watch();
        vmm.write(0, &[1; 512]);
        assert_eq!(seen.recv(), Ok((bdev::Op::Write, false)));
        vmm.add_ring();
        assert_eq!((old.server.stats().flushes.count, new.server.status().queues.len()), (0, 2));
        drop((old, held, frozen));
        vmm.assert_works();
    }
}

#[test]
fn half_a_message_is_finished_with_the_successor() {
    const GET_QUEUE_NUM: [u32; 3] = [17, 1, 0];
    let old = Target::new();
    let (mut socket, message) =
        (UnixStream::connect(old.socket()).unwrap(), GET_QUEUE_NUM.map(u32::to_ne_bytes).concat());
    let mut reply = [0; 20];
    socket.write_all(&[&message, &message[..5]].concat()).unwrap();
    socket.read_exact(&mut reply).unwrap();

    let (_new, frozen) = hand_over(&old, ram());
    socket.write_all(&message[5..]).unwrap();
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[12..], 64_u64.to_ne_bytes());
    drop((old, frozen));
}

#[test]
fn a_device_that_has_gone_on_and_lost_its_front_end_does_not_take_it_back() {
    const UNKNOWN_VERSION: [u32; 3] = [17, 2, 0];
    let target = Target::new();
    let mut socket = UnixStream::connect(target.socket()).unwrap();
    target.wait_for("the front end", |status| status.connected);
    let stale = target.cores.freeze(WAIT_TIMEOUT).unwrap().export().unwrap();
    socket.write_all(&UNKNOWN_VERSION.map(u32::to_ne_bytes).concat()).unwrap();
    target.wait_for("the hang-up", |status| !status.connected);

    target.cores.import(stale).unwrap();
    assert!(!target.server.status().connected);
}

#[test]
fn a_device_that_does_not_drain_is_named_and_the_others_go_on() {
    let stuck = Target::new();
    let other = Target::with(ram(), &stuck.cores, |blk| blk);
    let [mut waiting, mut working] = [&stuck, &other].map(|it| Vmm::boot(&it.socket(), 0));
    let held = stuck.hold_writes();
    waiting.submit(0, 1, header(T_OUT, 0), &[Buffer::readable(DATA, 512)]);
    held.recv().unwrap();

    let error = stuck.cores.freeze(Duration::from_millis(50)).unwrap_err();
    assert!(matches!(&error, HandoverError::Busy(names) if names.contains(&"blk.disk".into())));
    working.assert_works();
    stuck.faults.heal();
    waiting.reap(0);
    waiting.assert_works();
}

#[test]
fn a_successor_that_lacks_a_feature_in_use_refuses_and_so_does_one_given_nonsense() {
    let old = Target::with(ram(), &one_core(), |blk| blk.read_only(true));
    let _vmm = Vmm::boot(&old.socket(), 1 << 5);
    let (new, frozen) = (Target::new(), old.cores.freeze(WAIT_TIMEOUT).unwrap());
    let error = new.cores.import(frozen.export().unwrap()).unwrap_err().to_string();
    assert!(error.contains("blk.disk") && error.contains("features 0x20"), "{error}");
    let (bytes, _) = frozen.export().unwrap().into_parts();
    assert!(new.cores.import(Handover::from_parts(bytes, Vec::new())).is_err());
    Vmm::boot(&new.socket(), 0).assert_works();
}

#[test]
fn a_front_end_that_has_shrunk_its_memory_is_left_behind_and_fails_no_handover() {
    let old = Target::new();
    let mut vmm = Vmm::boot(&old.socket(), 0);
    vmm.assert_works();
    vmm.file.set_len(0).unwrap();

    let (new, frozen) = hand_over(&old, ram());
    let status = new.server.status();
    assert!(!status.connected && format!("{status:?}").contains("not within a file"), "{status:?}");
    Vmm::boot(&new.socket(), 0).assert_works();
    drop((old, frozen));
}

#[test]
fn a_write_that_a_full_pool_holds_outlasts_a_change_of_memory_and_a_handover() {
    const CLUSTER: u64 = 1 << 20;
    for layout in [0, PACKED, IN_ORDER, PACKED | IN_ORDER] {
        let base = Arc::new(Ram::new(32 * CLUSTER, BlockSize::B512).unwrap());
        let pool = Pool::options().create(base).unwrap();
        let volume = Arc::new(pool.create("disk", CLUSTER, lvol::Provisioning::Thin).unwrap());
        let hog = |n: u32| pool.create(&n.to_string(), CLUSTER, lvol::Provisioning::Thick).is_ok();
        assert!((0..).take_while(|&n| hog(n)).count() > 4);
        let old = Target::with(volume.clone(), &one_core(), |blk| blk);
        let mut vmm = with_log(&old, layout);
        vmm.put(DATA, &[9; 512]);
        let write = vmm.submit(0, 1, header(T_OUT, 0), &[Buffer::readable(DATA, 512)]);
        let read = vmm.submit(0, 2, header(T_IN, 1), &[Buffer::writable(DATA + 512, 512)]);
        let is_held = || Ok(volume.describe().held.then_some(()));
        rig::wait_until("the write to be held", WAIT_TIMEOUT, is_held).unwrap();

        vmm.share_memory();
        let (new, frozen) = hand_over(&old, volume.clone());
        assert_eq!(vmm.status(1), UNTOUCHED);
        (0..4).for_each(|n| pool.delete(&n.to_string()).unwrap());
        let mut done = [vmm.reap(0).id, vmm.reap(0).id];
        done.sort_by_key(|&id| id != write);
        assert_eq!((done, vmm.status(1), vmm.status(2)), ([write, read], S_OK, S_OK));
        assert_eq!(vmm.read(0, 512), [9; 512]);
        assert_eq!((old.server.status().last_error, new.server.status().last_error), (None, None));
        drop((old, frozen));
    }
}
