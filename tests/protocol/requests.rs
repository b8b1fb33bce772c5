//! Each kind of request, with its status byte and its used length.

use std::sync::Arc;

use bdev::{BlockSize, Fault, IoError, Op, Ram};
use driver::{Buffer, EVENT_IDX, IN_ORDER, INDIRECT};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use zerocopy::IntoBytes;

use crate::LAYOUTS;
use crate::target::{DISK_SIZE, Target, one_core, ram};
use crate::vmm::*;

const SECTORS: u64 = DISK_SIZE / 512;

pub(crate) fn extent(vmm: &mut Vmm, kind: u32, sector: u64, count: u32, flags: u32) -> (u8, u32) {
    vmm.put(DATA, [sector.to_le(), (u64::from(count) | u64::from(flags) << 32).to_le()].as_bytes());
    vmm.run(kind, 0, &[Buffer::readable(DATA, 16)])
}

#[test]
fn good_requests_succeed_and_are_counted() {
    for layout in LAYOUTS {
        let target = Target::with(ram(), &one_core(), |blk| blk.serial("exactly-twenty-bytes"));
        let mut vmm = Vmm::boot(&target.socket(), layout);
        assert_eq!(vmm.write(SECTORS - 4, &[7; 2048]), (S_OK, 1));
        assert_eq!(vmm.run(T_FLUSH, 0, &[]), (S_OK, 1));
        assert_eq!(extent(&mut vmm, T_WRITE_ZEROES, SECTORS - 4, 1, 0), (S_OK, 1));
        assert_eq!(extent(&mut vmm, T_WRITE_ZEROES, SECTORS - 3, 1, 1), (S_OK, 1));
        assert_eq!(extent(&mut vmm, T_DISCARD, SECTORS - 1, 1, 0), (S_OK, 1));
        assert_eq!(vmm.read(SECTORS - 4, 2048), [[0; 512], [0; 512], [7; 512], [0; 512]].concat());
        assert_eq!(vmm.run(T_GET_ID, 0, &[Buffer::writable(DATA, 20)]), (S_OK, 21));
        assert_eq!(vmm.get(DATA, 20), b"exactly-twenty-bytes");
        assert_eq!(vmm.run(T_GET_ID, 0, &[Buffer::writable(DATA + 99, 7)]), (S_OK, 8));
        assert_eq!(vmm.get(DATA + 99, 8), b"exactly\0");

        let s = target.server.stats();
        let kinds = [&s.reads, &s.writes, &s.flushes, &s.discards, &s.write_zeroes];
        assert_eq!(kinds.map(|kind| kind.count), [1, 1, 1, 1, 2]);
        assert_eq!([s.reads.bytes, s.writes.bytes, s.errors], [2048, 2048, 0]);
    }
}

#[test]
fn bad_requests_get_their_status_and_change_nothing() {
    for layout in LAYOUTS {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), layout);
        vmm.write(0, &[7; 1024]);
        // The last two would be sector 0 if their offset in bytes wrapped.
        for sector in [SECTORS, SECTORS - 1, u64::MAX, 1 << 55, 1 << 63] {
            assert_eq!(vmm.write(sector, &[9; 1024]), (S_IOERR, 1), "{sector}");
            assert_eq!(vmm.run(T_IN, sector, &[Buffer::writable(DATA, 1024)]), (S_IOERR, 1));
            assert_eq!(extent(&mut vmm, T_DISCARD, sector, 2, 0), (S_IOERR, 1));
        }
        assert_eq!(vmm.write(0, &[9; 513]), (S_IOERR, 1));
        assert_eq!(vmm.run(T_OUT, 0, &[Buffer::writable(DATA, 512)]), (S_IOERR, 1));
        assert_eq!(vmm.run(T_IN, 0, &[Buffer::readable(DATA, 512)]), (S_IOERR, 1));
        assert_eq!(vmm.run(T_DISCARD, 0, &[Buffer::readable(DATA, 15)]), (S_IOERR, 1));
        assert_eq!(vmm.run(T_DISCARD, 0, &[Buffer::readable(DATA, 32)]), (S_UNSUPP, 1));
        assert_eq!(extent(&mut vmm, T_DISCARD, 0, 1, 1), (S_UNSUPP, 1));
        assert_eq!(extent(&mut vmm, T_WRITE_ZEROES, 0, 1, 2), (S_UNSUPP, 1));
        assert_eq!(vmm.run(99, 0, &[]), (S_UNSUPP, 1));

        vmm.put(DATA, &[UNTOUCHED]);
        vmm.offer(0, &[Buffer::readable(HEADERS, 15), Buffer::writable(DATA, 1)]);
        assert_eq!((vmm.reap(0).len, vmm.get(DATA, 1)[0]), (1, S_IOERR), "a short header");
        vmm.put(DATA, header(T_OUT, 0).as_bytes());
        vmm.offer(0, &[Buffer::readable(DATA, 16 + 512)]);
        assert_eq!(vmm.reap(0).len, 0, "no room for a status");

        assert_eq!(vmm.read(0, 1024), [7; 1024]);
        assert_eq!(target.server.stats().errors, 25);
        assert_eq!(target.server.status().last_error, None);
    }
}

#[test]
fn a_request_may_be_cut_into_descriptors_anywhere() {
    let mut rng = fastrand::Rng::with_seed(1);
    for layout in LAYOUTS {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), layout | INDIRECT | EVENT_IDX);
        for round in 0..300 {
            let mut data = [0; 1024];
            rng.fill(&mut data);
            for (kind, readable) in [(T_OUT, 16 + 1024), (T_IN, 16)] {
                let body = if kind == T_OUT { data } else { [UNTOUCHED; 1024] };
                vmm.put(DATA, &[header(kind, round).as_bytes(), &body, &[UNTOUCHED]].concat());
                let total = 16 + 1024 + 1;
                let mut cuts = vec![0, readable, total];
                for _ in 0..rng.usize(..6) {
                    cuts.push(
                        [rng.u32(..20), rng.u32(..total), total - rng.u32(..3)][rng.usize(..3)],
                    );
                }
                cuts.sort_unstable();
                let buffer = |cut: &[u32]| {
                    let make = if cut[0] < readable { Buffer::readable } else { Buffer::writable };
                    make(DATA + u64::from(cut[0]), cut[1] - cut[0])
                };
                let mut chain: Vec<_> = cuts.windows(2).map(buffer).collect();
                if rng.bool() {
                    let direct = if layout == 0 { rng.usize(..chain.len()) } else { 0 };
                    let table = vmm.rings[0].driver.table(HEADERS, &chain.split_off(direct));
                    chain.push(table);
                }
                vmm.offer(0, &chain);
                assert_eq!(vmm.reap(0).len, total - readable, "{cuts:?}");
                assert_eq!(vmm.get(DATA + 16, 1025), [&data[..], &[S_OK]].concat(), "{cuts:?}");
            }
        }
    }
}

#[test]
fn the_configuration_describes_the_disk_and_large_blocks_are_enforced() {
    let disk = Arc::new(Ram::new(DISK_SIZE, BlockSize::B4096).unwrap());
    let target = Target::with(disk, &one_core(), |blk| blk.queues(3));
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let config = vmm.config();
    let flags = VhostUserConfigFlags::WRITABLE;
    let as_cloud_hypervisor_asks = vmm.frontend.get_config(0x100, 96, flags, &[0; 96]).unwrap();
    assert_eq!(as_cloud_hypervisor_asks.1, config);
    assert_eq!(config[..8], SECTORS.to_le_bytes());
    assert_eq!(config[20..24], 4096_u32.to_le_bytes());
    assert_eq!(config[32..36], [1, 0, 3, 0]);
    assert_eq!(config[56..], [&[1][..], &[0; 39]].concat());

    assert_eq!(vmm.write(8, &[1; 4096]), (S_OK, 1));
    assert_eq!(vmm.write(9, &[2; 4096]), (S_IOERR, 1));
    assert_eq!(vmm.write(8, &[2; 512]), (S_IOERR, 1));
    assert_eq!(vmm.read(8, 4096), [1; 4096]);
}

#[test]
fn a_read_only_disk_lets_no_change_reach_its_bdev() {
    const F_RO: u64 = 1 << 5;
    let target = Target::with(ram(), &one_core(), |blk| blk.read_only(true));
    let mut vmm = Vmm::boot(&target.socket(), F_RO);
    let seen = target.watch();
    assert_eq!(vmm.write(0, &[1; 512]), (S_IOERR, 1));
    assert_eq!(extent(&mut vmm, T_DISCARD, 0, 1, 0), (S_IOERR, 1));
    assert_eq!(extent(&mut vmm, T_WRITE_ZEROES, 0, 1, 0), (S_IOERR, 1));
    assert_eq!(vmm.read(0, 512), [0; 512]);
    assert_eq!(seen.try_iter().map(|(op, _)| op).collect::<Vec<_>>(), [Op::Read]);
}

#[test]
fn a_back_end_error_reaches_the_guest_and_the_operator() {
    let target = Target::with(ram(), &one_core(), |blk| blk.on_error(bdev::OnError::Fail));
    let mut vmm = Vmm::boot(&target.socket(), 0);
    target.faults.set_rule(|_| Some(Fault::Fail(IoError::NoSpace)));
    assert_eq!(vmm.write(2, &[1; 512]), (S_IOERR, 1));
    target.expect_error(
        "writing 512 bytes at 1024 failed: the storage under the device has no space",
    );
    assert_eq!(vmm.run(T_FLUSH, 0, &[]), (S_IOERR, 1));
    target.faults.heal();
    vmm.assert_works();
}

#[test]
fn a_slow_request_is_overtaken_unless_order_was_negotiated() {
    for features in LAYOUTS.into_iter().flat_map(|layout| [layout, layout | IN_ORDER]) {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), features);
        let _held = target.hold_writes();
        let write = vmm.submit(0, 0, header(T_OUT, 0), &[Buffer::readable(DATA, 512)]);
        let read = vmm.submit(0, 1, header(T_IN, 9), &[Buffer::writable(DATA + 512, 512)]);
        target.wait_for("the read", |_| target.server.stats().reads.count == 1);
        target.faults.heal();
        let expected = if features & IN_ORDER == 0 { [read, write] } else { [write, read] };
        assert_eq!([vmm.reap(0).id, vmm.reap(0).id], expected);
    }
}
