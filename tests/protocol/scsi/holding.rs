//! Commands that are held while a LUN's storage is full or out of reach.

use bdev::IoError;

use super::*;
use crate::LAYOUTS;

const FUA: u8 = 8;

#[test]
fn held_commands_get_no_answer_through_a_pause_and_delay_no_other_lun() {
    for (layout, cause) in LAYOUTS.into_iter().zip([IoError::NoSpace, IoError::Unavailable]) {
        let (lun, other) = (at(0, 0), at(0, 1));
        let controller = Controller::new(&[lun, other]);
        let mut guest = controller.boot(layout);
        controller.faults[0]
            .set_rule(move |it| (it.op() != Op::Read).then_some(Fault::Fail(cause)));
        guest.put(DATA + 4096, &[5; 512]);
        let block = [Buffer::readable(DATA + 4096, 512)];
        guest.send(A, 1, lun, &ten(WRITE, FUA, 1, 1), &block);
        guest.send(A, 2, lun, &ten(0x35, 0, 0, 0), &[]);
        guest.send(A, 3, lun, &ten(0x41, 0, 2, 2), &block);
        guest.send(A, 4, lun, &sixteen(0x8b, 4, 1), &block);
        let is_held = || Ok(controller.server.stats(lun).unwrap().held.filter(|&it| it == cause));
        rig::wait_until("the hold", rig::WAIT_TIMEOUT, is_held).unwrap();
        (0..50).for_each(|_| _ = guest.blocks(other, 0, 1));

        let bases = guest.stop_rings();
        assert_eq!(guest.rings[A].driver.take(), None);
        guest.start_rings(&bases);
        controller.faults[0].heal();
        (0..4).for_each(|_| _ = guest.reap(A));
        assert_eq!([1, 2, 3, 4].map(|slot| guest.end(slot)), [End::Good; 4]);
        assert_eq!(guest.blocks(lun, 1, 4), [5; 2048]);
        assert_eq!(controller.server.stats(lun).unwrap().errors, 0);
    }
}

#[test]
fn a_held_command_that_migrates_leaves_the_unit_attention_to_the_next() {
    let (lun, disk) = (at(0, 0), ram());
    let [source, destination] = [(); 2].map(|()| Controller::with([(lun, disk.clone())]));
    let mut guest = source.boot(0);
    guest.blocks(lun, 0, 1);
    let full = Fault::Fail(IoError::NoSpace);
    source.faults[0].set_rule(move |it| (it.op() == Op::Write).then_some(full));
    guest.put(DATA + 4096, &[5; 512]);
    guest.send(A, 1, lun, &ten(WRITE, 0, 1, 1), &[Buffer::readable(DATA + 4096, 512)]);
    rig::wait_until("the hold", rig::WAIT_TIMEOUT, || Ok(source.server.stats(lun).unwrap().held))
        .unwrap();

    guest.migrate(&destination.socket());
    guest.reap(A);
    assert_eq!([guest.end(1), guest.ready(lun)], [End::Good, POWER_ON]);
    assert_eq!(guest.blocks(lun, 1, 1), [5; 512]);
}
