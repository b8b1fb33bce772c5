//! A driver that outlives its back end.

use std::os::fd::AsRawFd;

use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;

use super::*;
use crate::LAYOUTS;
use crate::vmm::RING_SIZE;

/// Whether a write to the controller's `nth` LUN is durable when it completes.
fn writes_through(controller: &Controller, guest: &mut Guest, nth: u16) -> bool {
    let (announce, seen) = mpsc::channel();
    controller.faults[usize::from(nth)]
        .set_rule(move |request| announce.send(request.is_fua()).ok().and(None));
    assert_eq!(guest.tell(at(0, nth), &ten(WRITE, 0, 9, 1), &[1; 512]), End::Good);
    seen.recv().unwrap()
}

#[test]
fn a_new_back_end_finishes_the_commands_and_keeps_the_settings_of_the_old() {
    for (layout, protects) in LAYOUTS.into_iter().zip([false, true]) {
        let luns = [0, 1, 2].map(|lun| (at(0, lun), ram()));
        let [old, new] = [(); 2].map(|()| Controller::with(luns.clone()));
        let mut guest = old.boot(layout);
        let shape = VhostUserInflight::new(0, 0, 4, RING_SIZE);
        let (shape, log) = guest.frontend.get_inflight_fd(&shape).unwrap();
        guest.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        guest.select(at(0, 0), 8, 2, 4);
        guest.select(at(0, 1), 8, 2, 0);
        guest.select(at(0, 2), 0x0a, 4, if protects { 8 } else { 0 });
        let held = old.hold(Op::Write);
        guest.put(DATA + 4096, &[5; 512]);
        let write = [Buffer::readable(DATA + 4096, 512)];
        let id = guest.send(B, 1, at(0, 0), &ten(WRITE, 0, 3, 1), &write);
        held.recv().unwrap();

        // The old one hangs in its drain, which to the guest is as good as dead.
        guest.reconnect(&new.socket());
        guest.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        (CONTROL..=B).for_each(|ring| guest.start_ring(ring, 0));
        assert_eq!(guest.reap(B).id, id);
        if protects {
            assert_eq!([guest.end(1), guest.ready(at(0, 2))], [POWER_ON; 2]);
            assert_eq!(
                guest.tell(at(0, 2), &ten(WRITE, 0, 0, 1), &[0; 512]),
                End::Check(7, 0x2702)
            );
        } else {
            assert_eq!((guest.end(1), guest.blocks(at(0, 0), 3, 1)), (End::Good, vec![5; 512]));
            assert_eq!([0, 1].map(|nth| writes_through(&new, &mut guest, nth)), [false, true]);
        }
        // LUNs may have come, gone or grown meanwhile.
        assert_eq!([(); 4].map(|()| guest.next_event().0), [1 << 31, 3, 3, 3]);
        drop(new);
        old.faults[0].heal();
    }
}

#[test]
fn a_guest_that_has_run_elsewhere_has_no_cache_until_it_reboots() {
    let lun = at(0, 0);
    let [old, new] = [(); 2].map(|()| Controller::new(&[lun]));
    let has_cache = |guest: &mut Guest| guest.ask(lun, &[0x1a, 8, 8, 0, 255], 255)[6] == 4;
    let mut guest = old.boot(0);
    assert!(writes_through(&old, &mut guest, 0), "a driver that never asks may never flush");
    assert!(has_cache(&mut guest));
    // A machine that is paused and goes on is still the same.
    let base = guest.frontend.get_vring_base(A).unwrap();
    guest.start_ring(A, base.try_into().unwrap());
    assert!(!writes_through(&old, &mut guest, 0));

    // As in a migration. Only the third ring shows that it has run.
    guest.reconnect(&new.socket());
    drop(old);
    [0, 0, 3, 0].into_iter().enumerate().for_each(|(ring, base)| guest.start_ring(ring, base));
    assert_eq!(guest.ready(lun), POWER_ON);
    assert!(!has_cache(&mut guest) && writes_through(&new, &mut guest, 0));

    guest.frontend.reset_device().unwrap();
    guest.rings.clear();
    (CONTROL..=B).for_each(|_| guest.add_ring());
    assert!(has_cache(&mut guest) && !writes_through(&new, &mut guest, 0));
}

#[test]
fn a_crash_just_after_a_migration_completes_each_command_once_with_a_slow_one_outstanding() {
    for layout in LAYOUTS {
        let (lun, disk) = (at(0, 0), ram());
        let [source, crashing, next] = [(); 3].map(|()| Controller::with([(lun, disk.clone())]));
        let mut guest = source.boot(layout);
        (0..50).for_each(|_| _ = guest.blocks(lun, 0, 1));
        let inflight = guest.migrate(&crashing.socket());
        assert_eq!(guest.ready(lun), POWER_ON);

        let _held = crashing.hold(Op::Write);
        guest.put(DATA + 4096, &[5; 512]);
        let slow =
            guest.send(A, 1, lun, &ten(WRITE, 0, 3, 1), &[Buffer::readable(DATA + 4096, 512)]);
        (0..300).for_each(|_| _ = guest.blocks(lun, 0, 1));
        guest.recover(&next.socket(), &inflight);
        assert_eq!((guest.reap(A).id, guest.end(1)), (slow, End::Good));
        assert_eq!(guest.blocks(lun, 3, 1), [5; 512]);

        let done = |controller: &Controller| controller.server.stats(lun).unwrap();
        let counts =
            [&source, &crashing, &next].map(|c| (done(c).reads.count, done(c).writes.count));
        assert_eq!(counts, [(50, 0), (300, 0), (1, 1)]);
        drop(next);
        crashing.faults[0].heal();
    }
}
