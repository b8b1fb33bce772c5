//! Guest memory that changes while rings run, and the log of what was written to it.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use driver::Buffer;
use rustix::fs::MemfdFlags;
use vhost::VhostBackend;
use vhost::vhost_user::VhostUserFrontend;

use crate::LAYOUTS;
use crate::migration::LOG_ALL;
use crate::target::Target;
use crate::vmm::*;

const HOTPLUG: u64 = 1 << 40;

fn is_mapped(file: &fs::File) -> bool {
    let inode = format!(" {} ", file.metadata().unwrap().ino());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| line.contains("memfd:guest") && line.contains(&inode))
}

#[test]
fn memory_comes_and_goes_under_load() {
    for layout in LAYOUTS {
        let target = Target::new();
        let mut vmm = Vmm::boot(&target.socket(), layout);
        vmm.write(0, &[9; 512]);
        for round in 0..20 {
            for slot in 1..=30 {
                vmm.submit(0, slot, header(T_IN, 0), &[Buffer::writable(DATA, 1 << 16)]);
            }
            // Neither its offset nor its size is a multiple of a page.
            let file = memfd(10_000, MemfdFlags::empty());
            let added = region(&file, 100, HOTPLUG, 5000);
            vmm.frontend.add_mem_region(&added).unwrap();
            (1..=30).for_each(|_| assert_eq!(vmm.reap(0).len, (1 << 16) + 1));

            assert_eq!(vmm.run(T_IN, 0, &[Buffer::writable(HOTPLUG + 4488, 512)]), (S_OK, 513));
            let mut edges = [0; 514];
            file.read_exact_at(&mut edges, 4587).unwrap();
            assert_eq!(edges[..], [&[0][..], &[9; 512], &[0]].concat());

            assert!(is_mapped(&file));
            if round % 2 == 0 {
                vmm.share_memory();
            } else {
                vmm.frontend.remove_mem_region(&added).unwrap();
            }
            assert!(!is_mapped(&file));
        }
        assert_eq!(target.server.status().last_error, None);
    }
}

#[test]
fn a_request_that_came_before_its_memory_is_served_once_that_arrives() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let read = vmm.submit(0, 0, header(T_IN, 0), &[Buffer::writable(HOTPLUG, 512)]);
    await_signal(&vmm.rings[0].error);
    vmm.frontend
        .add_mem_region(&region(&memfd(4096, MemfdFlags::empty()), 0, HOTPLUG, 4096))
        .unwrap();
    assert_eq!((vmm.reap(0).id, vmm.status(0)), (read, S_OK));
}

#[test]
fn a_bad_region_is_refused_and_the_rest_stays() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let file = memfd(4096, MemfdFlags::empty());
    assert!(vmm.frontend.add_mem_region(&region(&file, 0, DATA, 4096)).is_err());
    target.expect_error("refused ADD_MEM_REG: the region at guest address 0x200000 overlaps");
    assert!(vmm.frontend.set_mem_table(&[region(&file, 0, 0, 8192)]).is_err());
    target.expect_error("8192 bytes at 0 are not within a file of 4096");
    assert!(vmm.frontend.remove_mem_region(&region(&file, 0, HOTPLUG, 4096)).is_err());
    vmm.assert_works();
}

#[test]
fn a_vmm_that_cuts_its_memory_short_harms_only_its_own_queue() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let file = memfd(4096, MemfdFlags::empty());
    vmm.frontend.add_mem_region(&region(&file, 0, HOTPLUG, 4096)).unwrap();
    file.set_len(0).unwrap();
    assert_eq!(vmm.run(T_IN, 0, &[Buffer::writable(HOTPLUG, 512)]).0, S_IOERR);
    vmm.submit(0, 0, header(T_FLUSH, 0), &[]);
    await_signal(&vmm.rings[0].error);
    target.expect_error("queue 0 stopped: the VMM cut guest memory short");
    drop(vmm);
    Vmm::boot(&target.socket(), 0).assert_works();
}

#[test]
fn a_write_in_flight_fails_if_its_memory_is_detached() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let file = memfd(8192, MemfdFlags::empty());
    vmm.frontend.add_mem_region(&region(&file, 0, HOTPLUG, 8192)).unwrap();
    let held = target.hold_writes();
    for (slot, addr) in [(0, HOTPLUG + 4096), (1, HOTPLUG)] {
        vmm.submit(0, slot, header(T_OUT, slot), &[Buffer::readable(addr, 512)]);
        held.recv().unwrap();
    }
    file.set_len(4096).unwrap();
    target.faults.heal();
    (0..2).for_each(|_| _ = vmm.reap(0));
    assert_eq!([vmm.status(0), vmm.status(1)], [S_IOERR; 2]);
}

#[test]
fn a_vmm_that_leaves_takes_its_memory_and_its_queues_along() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let file = memfd(4096, MemfdFlags::empty());
    vmm.frontend.add_mem_region(&region(&file, 0, HOTPLUG, 4096)).unwrap();
    vmm.submit(0, 0, header(T_IN, 0), &[Buffer::writable(HOTPLUG, 512)]);
    drop(vmm);
    assert!(target.wait_for("the hang-up", |status| !status.connected).queues.is_empty());
    assert!(!is_mapped(&file));
    assert_eq!(target.cores.status()[0].queues, 0);
}

#[test]
fn written_pages_are_logged_while_logging_is_on() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    let log = vmm.send_log();
    for (extra, page) in [(0, 600), (LOG_ALL, 610), (0, 620)] {
        vmm.frontend.set_features(BASIC | extra).unwrap();
        vmm.run(T_IN, 0, &[Buffer::writable(page * 4096 + 4000, 512)]);
        vmm.run(T_OUT, 0, &[Buffer::readable((page + 5) * 4096, 512)]);
    }
    // The used ring, the status byte, and the read's buffer.
    assert_eq!(log.take(), [2, 256, 610, 611].into());
}
