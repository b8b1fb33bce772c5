//! The control queue.

use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use super::*;

const ABORT_TASK: u32 = 0;
const CLEAR_ACA: u32 = 2;
const NEXUS_RESET: u32 = 4;
const UNIT_RESET: u32 = 5;
const QUERY_TASK: u32 = 6;
const QUERY_TASK_SET: u32 = 7;

const COMPLETE: u8 = 0;
const SUCCEEDED: u8 = 10;

const BLOCK: [Buffer; 1] = [Buffer { addr: DATA + 4096, len: 512, flags: 0 }];

impl Guest {
    /// Offers a function, whose response will be at the returned address.
    fn ask_for(&mut self, subtype: u32, lun: LunAddress, tag: u64) -> u64 {
        let place = DATA - 4096 + 32 * u64::from(subtype);
        let kind = [0, subtype].map(u32::to_le_bytes).concat();
        self.put(place, &[&kind[..], &nexus(lun), &tag.to_le_bytes(), &[UNTOUCHED]].concat());
        self.offer(CONTROL, &[Buffer::readable(place, 24), Buffer::writable(place + 24, 1)]);
        place + 24
    }

    fn manage(&mut self, subtype: u32, lun: LunAddress, tag: u64) -> u8 {
        let response = self.ask_for(subtype, lun, tag);
        assert_eq!(self.reap(CONTROL).len, 1);
        self.get(response, 1)[0]
    }
}

#[test]
fn an_abort_waits_for_a_command_that_the_bdev_has_on_another_queue() {
    let (lun, other) = (at(0, 0), at(0, 1));
    let controller = Controller::new(&[lun, other]);
    let (mut guest, held) = (controller.boot(0), controller.hold(Op::Write));
    let write = guest.send(B, 7, lun, &ten(WRITE, 0, 0, 1), &BLOCK);
    held.recv().unwrap();

    let response = guest.ask_for(ABORT_TASK, lun, 7);
    assert_eq!(guest.manage(QUERY_TASK, lun, 7), SUCCEEDED);
    assert_eq!(guest.manage(QUERY_TASK, lun, 8), COMPLETE);
    assert_eq!(guest.manage(QUERY_TASK_SET, lun, 0), SUCCEEDED);
    assert_eq!(guest.manage(UNIT_RESET, other, 0), COMPLETE);
    assert_eq!(guest.get(response, 1), [UNTOUCHED]);

    controller.faults[0].heal();
    guest.reap(CONTROL);
    assert_eq!(guest.rings[B].driver.take().map(|used| used.id), Some(write));
    assert_eq!((guest.get(response, 1)[0], guest.end(7)), (COMPLETE, End::Good));
}

#[test]
fn an_abort_ends_commands_that_wait_or_are_still_in_the_ring() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let (mut guest, held) = (controller.boot(0), controller.hold(Op::Write));
    guest.send(B, 1, lun, &ten(WRITE, 0, 0, 1), &BLOCK);
    held.recv().unwrap();
    guest.send(A, 2, lun, &sixteen(0x8b, 0, 1), &BLOCK);
    assert_eq!(guest.manage(ABORT_TASK, lun, 2), COMPLETE);
    assert_eq!((guest.rings[A].driver.take().is_some(), guest.end(2)), (true, ABORTED));
    // Its claim is gone with it.
    guest.blocks(lun, 0, 1);

    // With no kick, a queue that sleeps learns of this command only by looking.
    guest.put(DATA, &header(lun, 3, &TEST_UNIT_READY));
    let chain = [Buffer::readable(DATA, HEADER), Buffer::writable(DATA + 64, RESPONSE)];
    std::thread::sleep(std::time::Duration::from_millis(5));
    guest.rings[A].driver.offer(&chain).unwrap();
    assert_eq!(guest.manage(ABORT_TASK, lun, 3), COMPLETE);
    assert!(guest.rings[A].driver.take().is_some());
    controller.faults[0].heal();
}

#[test]
fn an_abort_waits_for_a_paused_ring_and_finds_its_command_there() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let mut guest = controller.boot(0);
    guest.frontend.set_vring_enable(B, false).unwrap();
    guest.put(BLOCK[0].addr, &[9; 512]);
    guest.send(B, 7, lun, &ten(WRITE, 0, 0, 1), &BLOCK);
    let response = guest.ask_for(ABORT_TASK, lun, 7);
    // Once this is answered, the abort has been taken from its ring.
    assert_eq!(guest.manage(CLEAR_ACA, lun, 0), 11);
    assert_eq!((guest.blocks(lun, 0, 1)[0], guest.get(response, 1)[0]), (0, UNTOUCHED));

    guest.frontend.set_vring_enable(B, true).unwrap();
    guest.reap(CONTROL);
    assert_eq!((guest.get(response, 1)[0], guest.end(7)), (COMPLETE, ABORTED));
    assert_eq!(guest.blocks(lun, 0, 1), [0; 512]);
}

#[test]
fn a_reset_stops_long_commands_restores_the_settings_and_says_so() {
    let luns = [at(0, 0), at(0, 1), at(1, 0)];
    let controller = Controller::new(&luns);
    let mut guest = controller.boot(0);
    guest.select(luns[0], 0x0a, 4, 8);
    assert_eq!(guest.tell(luns[0], &ten(WRITE, 0, 0, 1), &[0; 512]), End::Check(7, 0x2702));
    let held = controller.hold(Op::Read);
    guest.send(B, 1, luns[0], &ten(0x2f, 0, 0, 30000), &[]);
    held.recv().unwrap();
    guest.ask_for(UNIT_RESET, luns[0], 0);
    assert_eq!(guest.manage(QUERY_TASK, luns[0], 1), SUCCEEDED);
    controller.faults[0].heal();
    guest.reap(CONTROL);
    assert_eq!(guest.end(1), End::Response(4));

    assert_eq!(luns.map(|lun| guest.ready(lun)), [End::Check(6, 0x2903), End::Good, End::Good]);
    assert_eq!(guest.tell(luns[0], &ten(WRITE, 0, 0, 1), &[0; 512]), End::Good);
    assert_eq!(guest.manage(NEXUS_RESET, at(0, 9), 0), COMPLETE);
    let lost = End::Check(6, 0x2907);
    assert_eq!(luns.map(|lun| guest.ready(lun)), [lost, lost, End::Good]);
}

#[test]
fn other_requests_get_a_plain_answer() {
    let controller = Controller::new(&[at(0, 0)]);
    let mut guest = controller.boot(driver::PACKED);
    assert_eq!(guest.manage(CLEAR_ACA, at(0, 0), 0), 11);
    assert_eq!(guest.manage(UNIT_RESET, at(0, 1), 0), 12);
    assert_eq!(guest.manage(UNIT_RESET, at(1, 0), 0), 3);

    for (kind, len, reply) in [
        (1, 16, &[0; 5][..]),
        (2, 16, &[0; 5]),
        (2, 15, &[0, 0, 0, 0, 9]),
        (0, 23, &[9]),
        (3, 16, &[]),
    ] {
        guest.put(DATA, &[&[kind, 0, 0, 0][..], &nexus(at(0, 0)), &[0xff; 64]].concat());
        guest.offer(CONTROL, &[Buffer::readable(DATA, len), Buffer::writable(DATA + 32, 5)]);
        let used = guest.reap(CONTROL).len;
        assert_eq!(guest.get(DATA + 32, used.into()), reply);
    }
}

#[test]
fn a_ring_stops_without_waiting_for_another_rings_hung_command() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let (mut guest, held) = (controller.boot(0), controller.hold(Op::Write));
    guest.send(B, 1, lun, &ten(WRITE, 0, 0, 1), &BLOCK);
    held.recv().unwrap();
    guest.send(A, 2, lun, &sixteen(0x8b, 0, 1), &BLOCK);
    let response = guest.ask_for(ABORT_TASK, lun, 1);
    // Once this is answered, both have been taken from their rings.
    assert_eq!(guest.manage(QUERY_TASK, lun, 2), SUCCEEDED);

    let bases = [CONTROL, A].map(|ring| guest.frontend.get_vring_base(ring).unwrap());
    assert_eq!((guest.get(response, 1)[0], bases[1]), (5, 0), "one is BUSY, and one put back");
    controller.faults[0].heal();
    guest.start_ring(A, 0);
    guest.reap(A);
    assert_eq!(guest.end(2), End::Good);
}
