//! Rings that stop, move, fail and start again.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;

use bdev::Op;
use driver::{Buffer, EVENT_IDX, PACKED};
use executor::PollMode;
use rustix::fs::MemfdFlags;
use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost_target::{Blk, Cores, Endpoint, ServeError};

use crate::LAYOUTS;
use crate::target::{Target, one_core, ram};
use crate::vmm::*;

const SECTOR: [Buffer; 1] = [Buffer { addr: DATA, len: 512, flags: 0 }];

#[test]
fn stopping_a_ring_waits_for_its_requests_and_for_no_other_disks() {
    for (layout, expected) in [(0, 1), (PACKED, 0x8003_8003_u32)] {
        let slow = Target::new();
        let neighbour = Target::with(ram(), &slow.cores, |blk| blk);
        let mut vmm = Vmm::boot(&slow.socket(), layout);
        let held = slow.hold_writes();
        let write = vmm.submit(0, 0, header(T_OUT, 0), &SECTOR);
        held.recv().unwrap();

        let frontend = vmm.frontend.clone();
        let stopping = thread::spawn(move || frontend.get_vring_base(0).unwrap());
        Vmm::boot(&neighbour.socket(), layout).assert_works();
        assert!(!stopping.is_finished());
        slow.faults.heal();
        assert_eq!(stopping.join().unwrap(), expected);
        assert_eq!(vmm.rings[0].driver.take().map(|used| used.id), Some(write));
        assert!(slow.server.status().queues.is_empty());

        // What is offered to a stopped ring waits for its start.
        let flush = vmm.submit(0, 0, header(T_FLUSH, 0), &[]);
        vmm.start_ring(0, (expected & 0xffff) as u16);
        assert_eq!(vmm.reap(0).id, flush);
    }
}

#[test]
fn a_disabled_ring_is_left_alone() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    vmm.frontend.set_vring_enable(0, false).unwrap();
    let flush = vmm.submit(0, 0, header(T_FLUSH, 0), &[]);
    assert_eq!(vmm.frontend.get_vring_base(0).unwrap(), 0);
    vmm.start_ring(0, 0);
    assert_eq!(vmm.reap(0).id, flush);
}

#[test]
fn firmware_and_kernel_may_each_negotiate_their_own_ring() {
    let resets: [fn(&mut Frontend); 3] = [
        |frontend| _ = frontend.get_vring_base(0).unwrap(),
        |frontend| frontend.reset_owner().unwrap(),
        |frontend| frontend.reset_device().unwrap(),
    ];
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let (shape, log) =
        vmm.frontend.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, RING_SIZE)).unwrap();
    for (reset, extra) in
        resets.iter().cycle().zip([PACKED | EVENT_IDX, PACKED, PACKED, 0, 0, PACKED, PACKED])
    {
        vmm.assert_works();
        reset(&mut vmm.frontend);
        (vmm.features, vmm.rings) = (BASIC | extra, Vec::new());
        vmm.frontend.set_features(vmm.features).unwrap();
        vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        vmm.add_ring();
        assert_eq!(target.server.status().queues[0].packed, extra & PACKED != 0);
    }
    vmm.assert_works();
}

#[test]
fn a_new_back_end_finishes_what_the_old_one_left_in_flight() {
    for layout in LAYOUTS {
        let (disk, cores) = (ram(), one_core());
        let [old, new] = [(); 2].map(|()| Target::with(disk.clone(), &cores, |blk| blk));
        let mut vmm = Vmm::connect(&old.socket(), BASIC | layout);
        let (shape, log) =
            vmm.frontend.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, RING_SIZE)).unwrap();
        vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        vmm.add_ring();
        let _held = old.hold_writes();
        vmm.put(DATA + 4096, &[5; 512]);
        let write = vmm.submit(0, 1, header(T_OUT, 3), &[Buffer::readable(DATA + 4096, 512)]);
        assert_eq!(vmm.read(3, 512), [0; 512]);

        // The old one hangs in its drain, which to the guest is as good as dead.
        vmm.reconnect(&new.socket());
        vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        vmm.start_ring(0, 0);
        assert_eq!((vmm.reap(0).id, vmm.status(1)), (write, S_OK));
        assert_eq!(vmm.read(3, 512), [5; 512]);
        assert_eq!((new.server.stats().writes.count, new.server.stats().reads.count), (1, 1));
        drop(new);
        old.faults.heal();
    }
}

#[test]
fn a_split_ring_resumes_from_its_used_index_whatever_the_base() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    vmm.assert_works();
    vmm.reconnect(&target.socket());
    vmm.start_ring(0, 0);
    vmm.assert_works();
    assert_eq!(target.server.stats().writes.count, 2);
}

#[test]
fn a_malformed_ring_stops_alone_until_it_is_set_up_again() {
    for layout in LAYOUTS {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), layout);
        vmm.add_ring();
        vmm.offer(1, &[Buffer::readable(MEMORY_SIZE, 16)]);
        await_signal(&vmm.rings[1].error);
        let errors: Vec<_> =
            target.server.status().queues.into_iter().map(|queue| queue.error).collect();
        assert_eq!(
            errors,
            [None, Some("16 bytes at guest address 0x800000 are not in guest memory".into())]
        );
        assert_eq!(target.server.status().ring_errors, 1);
        vmm.assert_works();

        vmm.frontend.get_vring_base(1).unwrap();
        vmm.rings.pop();
        vmm.add_ring();
        let flush = vmm.submit(1, 1, header(T_FLUSH, 0), &[]);
        assert_eq!(vmm.reap(1).id, flush);
        assert!(target.server.status().queues.iter().all(|queue| queue.error.is_none()));
    }
}

#[test]
fn queues_spread_over_the_cores_and_move_when_those_change() {
    let two = executor::allowed_cpus().unwrap().get(..2).map(<[usize]>::to_vec);
    let Some(cpus) = rig::require(two.ok_or_else(|| anyhow::anyhow!("it needs two CPUs"))) else {
        return;
    };
    let cores = Cores::start(&cpus, PollMode::Adaptive).unwrap();
    let target = Target::with(ram(), &cores, |blk| blk);
    let mut vmm = Vmm::boot(&target.socket(), PACKED);
    (1..4).for_each(|_| vmm.add_ring());
    let [a, b] = cpus[..] else { unreachable!() };

    for (set, expected) in [(&[a, b][..], [a, b, a, b]), (&[b], [b; 4]), (&[b, a], [b, a, b, a])] {
        let ids: Vec<_> =
            (0..4).map(|ring| vmm.submit(ring, ring as u64, header(T_OUT, 0), &SECTOR)).collect();
        cores.set_cpus(set).unwrap();
        target.wait_for("the move", |status| {
            status.queues.iter().filter_map(|queue| queue.cpu).eq(expected)
        });
        assert_eq!((0..4).map(|ring| vmm.reap(ring).id).collect::<Vec<_>>(), ids);
        vmm.assert_works();
    }
    assert!(cores.set_cpus(&[a, 100_000]).is_err());
    assert_eq!(
        cores.status().iter().map(|core| (core.cpu, core.queues)).collect::<Vec<_>>(),
        [(b, 2), (a, 2)]
    );
}

#[test]
fn stopping_a_disk_completes_its_requests_flushes_and_lets_go_of_the_bdev() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let held = target.hold_writes();
    let write = vmm.submit(0, 0, header(T_OUT, 0), &SECTOR);
    held.recv().unwrap();
    let seen = target.watch();
    target.server.stop().unwrap();
    assert_eq!(seen.try_iter().map(|(op, _)| op).collect::<Vec<_>>(), [Op::Write, Op::Flush]);
    assert_eq!(vmm.rings[0].driver.take().map(|used| used.id), Some(write));
    assert_eq!(Arc::strong_count(&target.faults), 1);
    assert!(vmm.frontend.get_features().is_err());
}

#[test]
fn a_second_vmm_is_turned_away_and_the_first_goes_on() {
    let target = Target::new();
    let mut first = Vmm::boot(&target.socket(), 0);
    let second = Frontend::from_stream(UnixStream::connect(target.socket()).unwrap(), 1);
    assert!(second.get_features().is_err());
    target.wait_for("the report", |status| status.last_error.is_some());
    target.expect_error("second VMM");
    first.assert_works();
}

#[test]
fn as_a_client_it_waits_for_the_vmm_and_calls_again() {
    let dir = rig::scratch_dir().unwrap();
    let path = dir.path().join("vmm");
    let server =
        Blk::new(ram()).serve("disk", &one_core(), Endpoint::Connect(path.clone())).unwrap();
    let listener = UnixListener::bind(path).unwrap();
    for _ in 0..2 {
        let mut vmm =
            Vmm::on(listener.accept().unwrap().0, BASIC, memfd(MEMORY_SIZE, MemfdFlags::empty()));
        vmm.add_ring();
        vmm.assert_works();
    }
    assert_eq!((server.stats().writes.count, server.status().last_error), (2, None));
}

#[test]
fn settings_that_a_guest_could_not_be_given_are_refused() {
    let serve =
        |blk: Blk| blk.serve("disk", &one_core(), Endpoint::Connect("".into())).unwrap_err();
    for queues in [0, 257] {
        assert!(matches!(serve(Blk::new(ram()).queues(queues)), ServeError::Queues(_)));
    }
    for serial in ["twenty-one-bytes-long", "tab\t", "é"] {
        assert!(matches!(serve(Blk::new(ram()).serial(serial)), ServeError::Serial(_)));
    }
}
