//! LUNs that come, go and grow.

use std::thread;

use bdev::File;
use vhost::VhostBackend;
use vhost_target::ScsiError;

use super::*;
use crate::LAYOUTS;
use crate::target::DISK_SIZE;

const LUNS_CHANGED: End = End::Check(6, 0x3f0e);

#[test]
fn a_new_lun_and_a_new_size_are_announced_by_event_and_by_attention() {
    let (first, second) = (at(2, 0), at(2, 300));
    let controller = Controller::new(&[first]);
    let mut guest = controller.boot(0);
    let file = File::options().size(DISK_SIZE).create(true);
    let file = Arc::new(file.open(&controller.dir.path().join("image")).unwrap());
    guest.offer(EVENTS, &[Buffer::writable(DATA - 16, 16)]);
    controller.server.add_lun(second, Lun::new(file.clone(), "second")).unwrap();
    assert_eq!(guest.take_event(), (1, [1, 2, 0x41, 0x2c, 0, 0, 0, 0], 1));
    assert_eq!([first, first].map(|lun| guest.ready(lun)), [LUNS_CHANGED, End::Good]);
    assert_eq!([second, second].map(|lun| guest.ready(lun)), [POWER_ON, End::Good]);

    let beyond = ten(WRITE, 0, 1 << 15, 1);
    guest.blocks(second, 0, 1);
    assert_eq!(guest.tell(second, &beyond, &[1; 512]), End::Check(5, 0x2100));
    file.grow(2 * DISK_SIZE).unwrap();
    controller.server.refresh();
    assert_eq!(guest.next_event(), (3, [1, 2, 0x41, 0x2c, 0, 0, 0, 0], 0x092a));
    assert_eq!(guest.tell(second, &beyond, &[1; 512]), End::Check(6, 0x2a09));
    assert_eq!(guest.tell(second, &beyond, &[1; 512]), End::Good);
    assert_eq!(guest.ask(second, &[0x25], 8), [0, 0, 0xff, 0xff, 0, 0, 2, 0]);
}

#[test]
fn a_removed_lun_is_drained_flushed_and_let_go_while_the_others_work() {
    let (lun, other) = (at(0, 0), at(0, 1));
    let controller = Controller::new(&[lun, other]);
    let (mut guest, held) = (controller.boot(0), controller.hold(Op::Write));
    guest.blocks(lun, 0, 1);
    guest.send(B, 1, lun, &ten(WRITE, 0, 0, 1), &[Buffer::readable(DATA, 512)]);
    held.recv().unwrap();
    let (announce, seen) = mpsc::channel();
    thread::scope(|scope| {
        let removal = scope.spawn(|| controller.server.remove_lun(lun));
        assert_eq!(guest.next_event(), (1, [1, 0, 0, 0, 0, 0, 0, 0], 2));
        assert_eq!(guest.tell(lun, &ten(WRITE, 0, 0, 1), &[0; 512]), NO_SUCH_LUN);
        assert_eq!(guest.ready(other), LUNS_CHANGED);
        guest.blocks(other, 0, 1);
        let early = controller.server.add_lun(lun, Lun::new(ram(), "next"));
        assert!(matches!(early, Err(ScsiError::Occupied(_))) && !removal.is_finished());
        controller.faults[0].set_rule(move |request| announce.send(request.op()).ok().and(None));
        removal.join().unwrap().unwrap();
    });
    guest.reap(B);
    assert_eq!(guest.end(1), End::Good);
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [Op::Write, Op::Flush]);
    assert_eq!(Arc::strong_count(&controller.faults[0]), 1);
}

#[test]
fn event_buffers_stay_in_the_ring_and_a_flood_becomes_one_missed_event() {
    for (layout, start) in LAYOUTS.into_iter().zip([0, 0x8000]) {
        let controller = Controller::new(&[]);
        let mut guest = controller.boot(layout);
        guest.offer(EVENTS, &[Buffer::writable(DATA - 16, 16)]);
        assert_eq!(guest.frontend.get_vring_base(EVENTS).unwrap() & 0xffff, u32::from(start));
        let disk = ram();
        for lun in 0..=64 {
            controller
                .server
                .add_lun(at(0, lun), Lun::new(disk.clone(), &lun.to_string()))
                .unwrap();
        }
        guest.start_ring(EVENTS, start);
        assert_eq!(guest.take_event(), (1 << 31, [0; 8], 0));
        controller.server.remove_lun(at(0, 5)).unwrap();
        assert_eq!(guest.next_event(), (1, [1, 0, 0, 5, 0, 0, 0, 0], 2));
    }
}

#[test]
fn what_cannot_be_served_is_refused_with_its_cause() {
    let controller = Controller::new(&[at(0, 0)]);
    let add = |lun, serial| controller.server.add_lun(at(0, lun), Lun::new(ram(), serial));
    for (result, cause) in [
        (add(0, "new"), "there is a LUN at 0:0"),
        (add(1, "0:0"), "LUN 0:0 has the serial"),
        (add(1, ""), "printable ASCII"),
        (add(1, "caf\u{e9}"), "printable ASCII"),
        (controller.server.remove_lun(at(0, 1)), "no LUN at 0:1"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_list_that_is_read_through_an_absent_lun_clears_the_attention_too() {
    let controller = Controller::new(&[at(0, 1)]);
    let mut guest = controller.boot(0);
    guest.blocks(at(0, 1), 0, 1);
    controller.server.add_lun(at(0, 2), Lun::new(ram(), "second")).unwrap();
    assert_eq!(guest.ask(at(0, 0), &[0xa0, 0, 0, 0, 0, 0, 0, 0, 0, 24], 24)[3], 16);
    assert_eq!(guest.ready(at(0, 1)), End::Good);
}
