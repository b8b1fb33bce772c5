//! A guest that has run before is refused just those LUNs which are not its own.

use vhost_target::Refusal;

use super::*;
use crate::LAYOUTS;
use crate::target::Seen;

const LUNS: u16 = 12;

/// Boots a guest that has a log, and writes to each LUN.
fn boot(controller: &Controller, layout: u64) -> (Guest, crate::migration::Inflight) {
    let mut guest = controller.boot(layout);
    let inflight = guest.keep_inflight(4);
    for lun in 0..LUNS {
        assert_eq!(guest.tell(at(0, lun), &ten(WRITE, 0, 9000, 1), &[7; 512]), End::Good);
    }
    (guest, inflight)
}

fn disks() -> Vec<(LunAddress, Arc<dyn Bdev>)> {
    (0..LUNS).map(|lun| (at(0, lun), ram())).collect()
}

#[test]
fn after_a_restart_a_replaced_lun_fails_and_one_that_lost_its_cache_fails_a_flush() {
    let mut disks = disks();
    let old = Controller::with(disks.clone());
    let (mut guest, inflight) = boot(&old, 0);
    disks[11].1 = ram();
    disks[1].1 = Arc::new(Seen { cache_epoch: 1, ..Seen::of(&disks[1].1) });
    let new = Controller::with(disks);
    guest.recover(&new.socket(), &inflight);

    assert_eq!(guest.blocks(at(0, 10), 9000, 1), [7; 512]);
    let read = guest.execute(at(0, 11), &ten(READ, 0, 9000, 1), &[Buffer::writable(DATA, 512)]);
    assert_eq!(read.0, End::Check(3, 0x1100));
    assert_eq!(new.server.stats(at(0, 11)).unwrap().refusal, Some(Refusal::Replaced));
    let flushes = [0, 1, 1].map(|lun| guest.tell(at(0, lun), &ten(0x35, 0, 0, 0), &[]));
    assert_eq!(flushes, [End::Good, End::Check(4, 0x4400), End::Good]);
}

#[test]
fn after_a_migration_only_the_lun_that_is_another_disk_waits() {
    for layout in LAYOUTS {
        let mut disks = disks();
        let source = Controller::with(disks.clone());
        let (mut guest, _) = boot(&source, layout);
        disks[11].1 = ram();
        disks.push((at(1, 0), ram()));
        let destination = Controller::with(disks);
        guest.migrate(&destination.socket());
        let (own, other, new) = (at(0, 10), at(0, 11), at(1, 0));
        assert_eq!([own, other, new].map(|lun| guest.ready(lun)), [POWER_ON; 3]);

        guest.send(A, 1, other, &ten(READ, 0, 9000, 1), &[Buffer::writable(DATA + 4096, 512)]);
        assert_eq!(
            (guest.blocks(own, 9000, 1), guest.blocks(new, 0, 1)),
            (vec![7; 512], vec![0; 512])
        );
        let refusal = || Ok(destination.server.stats(other).unwrap().refusal);
        assert_eq!(
            rig::wait_until("the check", rig::WAIT_TIMEOUT, refusal).unwrap(),
            Refusal::Different
        );
        assert_eq!(guest.rings[A].driver.take(), None);
        destination.server.set_verify_disk(other, false).unwrap();
        guest.reap(A);
        assert_eq!(guest.end(1), End::Good);
    }
}

#[test]
fn a_lun_that_was_absent_after_a_restart_is_checked_when_it_returns_unless_it_is_a_new_one() {
    let mut disks = disks();
    let old = Controller::with(disks.clone());
    let (mut guest, inflight) = boot(&old, 0);
    let own = disks.split_off(9).swap_remove(0).1;
    let new = Controller::with(disks);
    guest.recover(&new.socket(), &inflight);

    for (lun, disk, serial, end) in [
        (9, own, "0:9", End::Good),
        (10, ram(), "0:10", End::Check(3, 0x1100)),
        (11, ram(), "new", End::Good),
    ] {
        let lun = at(0, lun);
        new.server.add_lun(lun, Lun::new(disk, serial)).unwrap();
        assert_eq!(guest.ready(lun), POWER_ON);
        assert_eq!(guest.execute(lun, &ten(READ, 0, 0, 1), &[Buffer::writable(DATA, 512)]).0, end);
    }
}
