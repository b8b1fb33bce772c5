//! Commands, from the ring to the bdev and back.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bdev::IoError;
use rig::blk::pattern;
use rustix::fs::MemfdFlags;
use vhost::{VhostBackend, VhostUserDirtyLogRegion};
use vhost_target::{Direction, Limit};

use super::*;
use crate::LAYOUTS;
use crate::vmm::memfd;

const COMPARE_AND_WRITE: u8 = 0x89;

#[test]
fn a_scan_finds_every_lun_even_behind_an_absent_first_one() {
    let controller = Controller::new(&[at(3, 1), at(3, 300), at(0, 0)]);
    let mut guest = controller.boot(0);
    assert_eq!(guest.ready(at(1, 0)), BAD_TARGET);
    assert_eq!(guest.ready(at(3, 0)), NO_SUCH_LUN);
    assert_eq!(guest.ask(at(3, 0), &[0x12, 0, 0, 0, 36], 36)[0], 0x7f);
    let list = guest.ask(at(3, 0), &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0], 256);
    assert_eq!(list, [16 << 32, 1 << 48, 0x412c << 48].map(u64::to_be_bytes).concat());
    assert_eq!(guest.ask(at(3, 300), &[0x12, 1, 0x80, 0, 255], 255), b"\0\x80\0\x053:300");

    assert_eq!(guest.tell(at(3, 300), &ten(WRITE, 0, 0, 1), &[7; 512]), End::Good);
    assert_eq!(guest.blocks(at(3, 1), 0, 1), [0; 512]);
    assert_eq!(guest.blocks(at(3, 300), 0, 1), [7; 512]);
}

#[test]
fn descriptors_may_be_cut_anywhere() {
    let controller = Controller::new(&[at(0, 0)]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cut = |whole: Buffer| {
        let mut ends: Vec<_> =
            (0..rng.usize(..5)).map(|_| rng.u32(0..130).min(whole.len)).collect();
        ends.extend([0, whole.len]);
        ends.sort_unstable();
        ends.dedup();
        let piece =
            |e: &[u32]| Buffer { addr: whole.addr + u64::from(e[0]), len: e[1] - e[0], ..whole };
        ends.windows(2).map(piece).collect::<Vec<_>>()
    };
    for layout in LAYOUTS {
        let mut guest = controller.boot(layout);
        for round in 0..40 {
            let (data, answer) = (pattern(round, 0..1024), DATA + 4096);
            for (opcode, data_out, data_in) in [(WRITE, 1024, 0), (READ, 0, 1024)] {
                guest.put(DATA, &[&header(at(0, 0), 0, &ten(opcode, 0, 9, 2))[..], &data].concat());
                guest.put(answer, &[UNTOUCHED; 2048]);
                let sent = cut(Buffer::readable(DATA, HEADER + data_out));
                guest.offer(A, &[sent, cut(Buffer::writable(answer, RESPONSE + data_in))].concat());
                assert_eq!(
                    (guest.reap(A).len, guest.get(answer, 12)),
                    (RESPONSE + data_in, vec![0; 12])
                );
            }
            assert_eq!(guest.get(answer + u64::from(RESPONSE), 1024), data);
        }
    }
}

#[test]
fn buffers_of_the_wrong_size_give_a_residual_or_an_error() {
    let (lun, failure) = (at(0, 0), End::Response(9));
    let controller = Controller::new(&[lun]);
    let mut guest = controller.boot(0);
    let (to, from) = (|len| Buffer::readable(DATA, len), |len| Buffer::writable(DATA, len));
    for (opcode, data, end, used, residual) in [
        (READ, &[from(1500)][..], End::Good, 1024, 476),
        (WRITE, &[to(1500)], End::Good, 0, 476),
        (READ, &[from(1023)], OVERRUN, 0, 1023),
        (WRITE, &[to(512)], OVERRUN, 0, 512),
        (READ, &[to(1024)], OVERRUN, 0, 1024),
        (WRITE, &[to(1024), from(1)], failure, 0, 1025),
        (0xff, &[from(64)], End::Check(5, 0x2000), 0, 64),
    ] {
        assert_eq!(guest.execute(lun, &ten(opcode, 0, 0, 2), data), (end, RESPONSE + used));
        assert_eq!(guest.residual(0), residual);
    }
    assert_eq!(controller.server.stats(lun).unwrap().errors, 4);

    guest.offer(A, &[Buffer::readable(HEADERS, 50), Buffer::writable(HEADERS + 64, RESPONSE)]);
    assert_eq!((guest.reap(A).len, guest.end(0)), (RESPONSE, failure));
    guest.offer(A, &[Buffer::readable(HEADERS, HEADER), from(11)]);
    assert_eq!(guest.reap(A).len, 0);
}

#[test]
fn commands_of_several_requests_agree_with_a_model() {
    const BLOCKS: u16 = 700;
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let mut guest = controller.boot(0);
    let mut model = pattern(1, 0..512 * usize::from(BLOCKS));
    assert_eq!(guest.tell(lun, &ten(0x2e, 2, 0, BLOCKS), &model), End::Good);

    let block = pattern(2, 0..512);
    assert_eq!(guest.tell(lun, &ten(0x41, 0, 10, 600), &block), End::Good);
    model[5120..512 * 610].copy_from_slice(&block.repeat(600));
    assert_eq!(guest.tell(lun, &ten(0x2f, 6, 10, 600), &block), End::Good);
    assert_eq!(guest.tell(lun, &ten(0x2f, 6, 10, 601), &block), MISCOMPARE);

    let bits = pattern(3, 0..512 * 300);
    assert_eq!(guest.tell(lun, &sixteen(0x8b, 1, 300), &bits), End::Good);
    model[512..].iter_mut().zip(bits).for_each(|(byte, bits)| *byte |= bits);

    let list = [0x0026_0020, 0, 0, 8, 8, 0, 0, 640, 16, 0].map(u32::to_be_bytes).concat();
    assert_eq!(guest.tell(lun, &ten(0x42, 0, 0, 40), &list), End::Good);
    model[4096..8192].fill(0);
    model[512 * 640..512 * 656].fill(0);

    guest.select(lun, 8, 2, 4);
    assert!(guest.ask(lun, &ten(READ, 8, 0, BLOCKS), 512 * u32::from(BLOCKS)) == model);
    model[300_000] ^= 1;
    assert_eq!(guest.tell(lun, &ten(0x2f, 2, 0, BLOCKS), &model), MISCOMPARE);
    assert_eq!(guest.get(HEADERS + 64 + 12 + 3, 4), 300_000_u32.to_be_bytes());
}

#[test]
fn the_bdevs_errors_become_sense_data_and_a_line_in_the_status() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    controller.server.set_on_error(lun, bdev::OnError::Fail).unwrap();
    let mut guest = controller.boot(0);
    for (error, cdb, end) in [
        (IoError::Os(5), ten(WRITE, 0, 0, 1), End::Check(3, 0x0c00)),
        (IoError::Os(5), ten(0x2f, 2, 0, 1), End::Check(3, 0x1100)),
        (IoError::NoSpace, ten(0x41, 0, 0, 1), End::Check(7, 0x2707)),
    ] {
        controller.faults[0].set_rule(move |_| Some(Fault::Fail(error)));
        assert_eq!(guest.tell(lun, &cdb, &[1; 512]), end);
    }
    let error = controller.server.status().last_error.unwrap();
    assert!(error.starts_with("LUN 0:0: writing 512 bytes at 0 failed"), "{error}");
}

#[test]
fn compare_and_write_waits_for_and_holds_back_only_overlapping_commands_of_other_queues() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let mut guest = controller.boot(0);
    guest.put(DATA + 4096, &[[1; 512], [2; 512], [3; 512]].concat());
    let data = |block: u64, len| [Buffer::readable(DATA + 4096 + 512 * block, len)];

    // It must see the write that was under way.
    let writes = controller.hold(Op::Write);
    guest.send(B, 1, lun, &ten(WRITE, 0, 5, 1), &data(0, 512));
    writes.recv().unwrap();
    guest.send(A, 2, lun, &sixteen(COMPARE_AND_WRITE, 5, 1), &data(0, 1024));
    guest.blocks(lun, 6, 1);
    let reads = controller.hold(Op::Read);
    reads.recv().unwrap();
    guest.reap(B);

    // No write may come between its read and its write.
    guest.send(B, 3, lun, &ten(WRITE, 0, 5, 1), &data(2, 512));
    let elsewhere = guest.send(B, 4, lun, &ten(WRITE, 0, 6, 1), &data(2, 512));
    assert_eq!(guest.reap(B).id, elsewhere);
    controller.faults[0].heal();
    let _ = (guest.reap(A), guest.reap(B));
    assert_eq!([1, 2, 3, 4].map(|slot| guest.end(slot)), [End::Good; 4]);
    assert_eq!(guest.blocks(lun, 5, 1), [3; 512]);
}

#[test]
fn of_racing_compare_and_writes_exactly_one_wins() {
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    controller.faults[0].set_rule(|_| Some(Fault::Delay(3)));
    let (mut guest, mut value) = (controller.boot(0), 0);
    for round in 0..30 {
        let slots = || (1..=8).zip([A, B].into_iter().cycle());
        for (slot, ring) in slots() {
            let place = DATA + 1024 * u64::from(slot);
            guest.put(place, &[[value; 512], [8 * round + slot; 512]].concat());
            let cdb = sixteen(COMPARE_AND_WRITE, 0, 1);
            guest.send(ring, slot.into(), lun, &cdb, &[Buffer::readable(place, 1024)]);
        }
        slots().for_each(|(_, ring)| _ = guest.reap(ring));
        let winners: Vec<u8> =
            (1..=8).filter(|&slot| guest.end(slot.into()) != MISCOMPARE).collect();
        assert_eq!(winners.len(), 1);
        value = 8 * round + winners[0];
        assert_eq!(guest.blocks(lun, 0, 1), [value; 512]);
    }
}

#[test]
fn a_hung_lun_and_a_throttled_one_delay_no_other() {
    let luns = [at(0, 0), at(0, 1), at(0, 2)];
    let controller = Controller::new(&luns);
    let _held = controller.hold(Op::Read);
    let trickle = Limit::bytes(Direction::Both, 1.try_into().unwrap(), Duration::ZERO);
    controller.server.set_limits(luns[1], &[trickle]).unwrap();
    let mut guest = controller.boot(0);
    for (slot, lun) in (1..=40).zip(luns[..2].iter().cycle()) {
        guest.send(A, slot, *lun, &ten(READ, 0, 0, 1), &[Buffer::writable(DATA + 4096, 512)]);
    }
    // The first read of the throttled one may have gone on credit.
    let id = guest.send(A, 0, luns[2], &ten(READ, 0, 0, 1), &[Buffer::writable(DATA, 512)]);
    let early = (0..).take_while(|_| guest.reap(A).id != id).count();
    assert!(early <= 1);

    controller.faults[0].heal();
    controller.server.set_limits(luns[1], &[]).unwrap();
    (early..40).for_each(|_| _ = guest.reap(A));
    let stats = luns.map(|lun| controller.server.stats(lun).unwrap());
    assert_eq!(stats.each_ref().map(|stats| stats.reads.count), [20, 20, 1]);
    assert!(stats[1].throttled >= 19);
}

#[test]
fn only_request_queues_count_as_a_cores_load() {
    let controller = Controller::new(&[]);
    let _guest = controller.boot(0);
    let loads: Vec<_> = controller.cores.status().iter().map(|core| core.queues).collect();
    assert!(loads == [1, 1] || loads == [2], "{loads:?}");
}

#[test]
fn only_written_pages_are_logged() {
    const LOG_ALL: u64 = 1 << 26;
    let lun = at(0, 0);
    let controller = Controller::new(&[lun]);
    let mut guest = controller.boot(0);
    let log = memfd(256, MemfdFlags::empty());
    let place =
        VhostUserDirtyLogRegion { mmap_size: 256, mmap_offset: 0, mmap_handle: log.as_raw_fd() };
    guest.frontend.set_log_base(0, Some(place)).unwrap();
    guest.frontend.set_features(FEATURES | LOG_ALL).unwrap();
    guest.execute(lun, &ten(READ, 0, 0, 9), &[Buffer::writable(600 * 4096, 16384)]);
    guest.execute(lun, &[0x12, 0, 0, 0, 36], &[Buffer::writable(610 * 4096, 16384)]);
    guest.execute(lun, &ten(READ, 0, !0, 8), &[Buffer::writable(620 * 4096, 4096)]);
    guest.execute(lun, &ten(WRITE, 0, 0, 8), &[Buffer::readable(630 * 4096, 4096)]);
    let mut bits = [0_u8; 256];
    log.read_exact_at(&mut bits, 0).unwrap();
    // Beyond the rings: the responses, the read's blocks and the inquiry's data.
    let marked: Vec<_> = (64..2048).filter(|page| bits[page / 8] >> (page % 8) & 1 == 1).collect();
    assert_eq!(marked, [256, 600, 601, 610]);
}
