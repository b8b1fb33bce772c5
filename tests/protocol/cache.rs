//! When a write must be durable.

use std::os::fd::AsRawFd;

use bdev::Op;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserInflight};

use crate::target::{Target, one_core, ram};
use crate::vmm::*;

const WRITEBACK: u32 = 32;

fn writes_through(target: &Target, vmm: &mut Vmm) -> bool {
    let seen = target.watch();
    assert_eq!(vmm.write(0, &[1; 512]), (S_OK, 1));
    seen.try_recv().unwrap() == (Op::Write, true)
}

fn set_writeback(vmm: &mut Vmm, on: bool) {
    vmm.frontend.set_config(WRITEBACK, VhostUserConfigFlags::empty(), &[on.into()]).unwrap();
}

#[test]
fn the_setting_and_the_drivers_features_decide() {
    for (write_cache, declined, expected) in [
        (true, 0, false),
        (false, 0, true),
        (true, CONFIG_WCE, false),
        (false, CONFIG_WCE, true),
        (true, FLUSH | CONFIG_WCE, true),
    ] {
        let target = Target::with(ram(), &one_core(), |blk| blk.write_cache(write_cache));
        let mut vmm = Vmm::connect(&target.socket(), BASIC & !declined);
        assert_eq!(vmm.config()[WRITEBACK as usize], u8::from(write_cache));
        vmm.add_ring();
        assert_eq!(writes_through(&target, &mut vmm), expected, "{write_cache} {declined:#x}");
    }
}

#[test]
fn a_driver_switches_the_cache_and_the_next_vmm_starts_afresh() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    for on in [false, true, false] {
        set_writeback(&mut vmm, on);
        assert_eq!(vmm.config()[WRITEBACK as usize], u8::from(on));
        assert_eq!(writes_through(&target, &mut vmm), !on);
    }
    assert!(vmm.frontend.set_config(0, VhostUserConfigFlags::empty(), &[1; 8]).is_err());
    drop(vmm);
    assert!(!writes_through(&target, &mut Vmm::boot(&target.socket(), 0)));
}

#[test]
fn after_a_reconnection_the_mode_is_the_logged_one_or_else_the_safe_one() {
    for (on, has_log) in [(true, true), (false, true), (true, false)] {
        let [old, new] = Target::sharing(&ram());
        let mut vmm = Vmm::boot(&old.socket(), 0);
        let (shape, log) =
            vmm.frontend.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, RING_SIZE)).unwrap();
        vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        set_writeback(&mut vmm, on);

        vmm.reconnect(&new.socket());
        old.wait_for("the hang-up", |status| !status.connected);
        if has_log {
            vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        }
        vmm.start_ring(0, 0);
        assert_eq!(writes_through(&new, &mut vmm), !(on && has_log));
    }
}

#[test]
fn a_guest_that_has_run_elsewhere_is_not_taken_for_a_new_one() {
    for has_log in [false, true] {
        let [old, new] = Target::sharing(&ram());
        let mut vmm = Vmm::boot(&old.socket(), 0);
        let shape = VhostUserInflight::new(0, 0, 1, RING_SIZE);
        let (shape, log) = vmm.frontend.get_inflight_fd(&shape).unwrap();
        vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        set_writeback(&mut vmm, false);
        assert!(writes_through(&old, &mut vmm));

        // As at a migration's destination, the configuration is read as if for a new machine.
        vmm.reconnect(&new.socket());
        old.wait_for("the hang-up", |status| !status.connected);
        vmm.config();
        if has_log {
            vmm.frontend.set_inflight_fd(&shape, log.as_raw_fd()).unwrap();
        }
        vmm.start_ring(0, if has_log { 0 } else { 1 });
        assert_eq!(vmm.config()[WRITEBACK as usize], 0);
        assert!(writes_through(&new, &mut vmm));
    }
}

#[test]
fn nor_is_one_whose_first_ring_is_unused_or_has_come_round_to_its_start() {
    for (layout, ring, requests, bases) in
        [(0, 1, 1, [0, 1]), (driver::PACKED, 0, 2 * RING_SIZE, [0x8000; 2])]
    {
        let [old, new] = Target::sharing(&ram());
        let mut vmm = Vmm::boot(&old.socket(), layout);
        vmm.add_ring();
        set_writeback(&mut vmm, false);
        for _ in 0..requests {
            vmm.submit(ring, 0, header(T_FLUSH, 0), &[]);
            vmm.reap(ring);
        }
        vmm.reconnect(&new.socket());
        old.wait_for("the hang-up", |status| !status.connected);
        vmm.config();
        (0..2).for_each(|index| vmm.start_ring(index, bases[index]));
        assert!(writes_through(&new, &mut vmm), "{layout:#x}");
    }
}

#[test]
fn a_pause_of_the_guest_leaves_the_cache_on() {
    let target = Target::new();
    let mut vmm = Vmm::boot(&target.socket(), 0);
    vmm.assert_works();
    vmm.start_rings(&vmm.stop_rings());
    assert!(!writes_through(&target, &mut vmm));
}
