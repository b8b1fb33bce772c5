//! A VMM's side of a migration, and what a device does around one.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bdev::{Fault, IoError, Op};
use driver::Buffer;
use rustix::fs::MemfdFlags;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost::{VhostBackend, VhostUserDirtyLogRegion};

use crate::LAYOUTS;
use crate::target::{Target, one_core, ram};
use crate::vmm::*;

pub(crate) const LOG_ALL: u64 = 1 << 26;
pub(crate) const PAGE: u64 = 4096;
const LOG_BYTES: u64 = MEMORY_SIZE / PAGE / 8;

/// A dirty log for all of a [`Vmm`]'s memory.
pub(crate) struct Log(File);

impl Log {
    /// The pages that were marked since the last call.
    pub(crate) fn take(&self) -> BTreeSet<u64> {
        let mut bits = vec![0; LOG_BYTES.try_into().unwrap()];
        self.0.read_exact_at(&mut bits, 0).unwrap();
        self.0.write_all_at(&vec![0; bits.len()], 0).unwrap();
        let marks = bits.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        (0..).zip(marks).filter_map(|(page, is_marked)| is_marked.then_some(page)).collect()
    }
}

/// An in-flight log, which a VMM keeps for the next back end.
pub(crate) type Inflight = (VhostUserInflight, File);

impl Vmm {
    pub(crate) fn send_log(&self) -> Log {
        let log = memfd(LOG_BYTES, MemfdFlags::empty());
        let mmap_handle = log.as_raw_fd();
        let place = VhostUserDirtyLogRegion { mmap_size: LOG_BYTES, mmap_offset: 0, mmap_handle };
        self.frontend.set_log_base(0, Some(place)).unwrap();
        Log(log)
    }

    pub(crate) fn start_logging(&self) -> Log {
        let log = self.send_log();
        self.frontend.set_features(self.features | LOG_ALL).unwrap();
        log
    }

    /// Returns where each ring goes on.
    pub(crate) fn stop_rings(&self) -> Vec<u16> {
        let base = |ring| (self.frontend.get_vring_base(ring).unwrap() & 0xffff) as u16;
        (0..self.rings.len()).map(base).collect()
    }

    pub(crate) fn start_rings(&mut self, bases: &[u16]) {
        bases.iter().enumerate().for_each(|(ring, &base)| self.start_ring(ring, base));
    }

    pub(crate) fn keep_inflight(&mut self, rings: u16) -> Inflight {
        let shape = VhostUserInflight::new(0, 0, rings, RING_SIZE);
        let (shape, log) = self.frontend.get_inflight_fd(&shape).unwrap();
        self.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        (shape, log)
    }

    /// Moves to the back end at `socket`, where the in-flight log is a new one.
    pub(crate) fn migrate(&mut self, socket: &Path) -> Inflight {
        self.start_logging();
        let bases = self.stop_rings();
        self.restore(socket, &bases)
    }

    /// Goes on at `socket` with rings that had stopped at `bases`, and a new in-flight log.
    pub(crate) fn restore(&mut self, socket: &Path, bases: &[u16]) -> Inflight {
        self.reconnect(socket);
        let inflight = self.keep_inflight(bases.len().try_into().unwrap());
        self.start_rings(bases);
        inflight
    }

    /// After a crash, when it does not know where the rings go on.
    pub(crate) fn recover(&mut self, socket: &Path, (shape, log): &Inflight) {
        self.reconnect(socket);
        self.frontend.set_inflight_fd(shape, log.as_raw_fd()).unwrap();
        self.start_rings(&vec![0; self.rings.len()]);
    }
}

#[test]
fn a_crash_just_after_a_migration_completes_each_request_once_with_a_slow_one_outstanding() {
    for layout in LAYOUTS {
        let (disk, cores) = (ram(), one_core());
        let [source, crashing, next] = [(); 3].map(|()| Target::with(disk.clone(), &cores, |b| b));
        let mut vmm = Vmm::boot(&source.socket(), layout);
        (0..50).for_each(|_| _ = vmm.read(0, 512));
        let inflight = vmm.migrate(&crashing.socket());

        let _held = crashing.hold_writes();
        vmm.put(DATA + PAGE, &[5; 512]);
        let slow = vmm.submit(0, 1, header(T_OUT, 3), &[Buffer::readable(DATA + PAGE, 512)]);
        // More than two laps of the ring overtake it.
        (0..300).for_each(|_| _ = vmm.read(0, 512));
        // This one hangs in its drain, which to the guest is as good as dead.
        vmm.recover(&next.socket(), &inflight);
        assert_eq!((vmm.reap(0).id, vmm.status(1)), (slow, S_OK));
        assert_eq!(vmm.read(3, 512), [5; 512]);

        let done = |target: &Target| target.server.stats();
        let counts =
            [&source, &crashing, &next].map(|t| (done(t).reads.count, done(t).writes.count));
        assert_eq!(counts, [(50, 0), (300, 0), (1, 1)]);
        drop(next);
        crashing.faults.heal();
    }
}

#[test]
fn a_disk_is_flushed_when_its_guest_leaves_and_not_when_it_pauses() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    vmm.add_ring();
    let seen = target.watch();
    let bases = vmm.stop_rings();
    vmm.start_rings(&bases);
    vmm.start_logging();
    vmm.frontend.get_vring_base(0).unwrap();
    let changes = || seen.try_iter().map(|(op, _)| op).filter(|&op| op != Op::Read);
    assert_eq!(changes().count(), 0);
    vmm.frontend.get_vring_base(1).unwrap();
    assert_eq!(changes().collect::<Vec<_>>(), [Op::Flush]);

    vmm.start_rings(&bases);
    target.faults.set_rule(|_| Some(Fault::Fail(IoError::Os(5))));
    vmm.stop_rings();
    target.expect_error("the flush for a migration failed");
    target.faults.heal();
}

/// QEMU sends the log after it has started the rings.
#[test]
fn no_write_is_lost_to_a_log_that_comes_after_its_rings_have_started() {
    const RING_IS_LOGGED: u32 = 1;
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let read_into = |page: u64| [Buffer::writable(page * PAGE, 512)];

    vmm.frontend.set_features(BASIC | LOG_ALL).unwrap();
    vmm.set_addresses(0, RING_IS_LOGGED);
    vmm.submit(0, 0, header(T_IN, 0), &read_into(600));
    assert!(target.server.status().queues.is_empty(), "there is no log to mark yet");
    let first = vmm.send_log();
    vmm.reap(0);
    assert!(first.take().contains(&600));

    let bases = vmm.stop_rings();
    vmm.start_rings(&bases);
    vmm.run(T_IN, 0, &read_into(610));
    assert!(vmm.send_log().take().contains(&610));
}
