//! A guest that reconnects with its in-flight log, to the disk that it had or to another.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use driver::Buffer;
use vhost::vhost_user::VhostUserFrontend;
use vhost_target::Refusal;

use crate::LAYOUTS;
use crate::handover::hand_over;
use crate::migration::Inflight;
use crate::target::{Seen, Target, ram};
use crate::vmm::*;

fn boot(target: &Target, features: u64) -> (Vmm, Inflight) {
    let mut vmm = Vmm::connect(&target.socket(), BASIC | features);
    let inflight = vmm.keep_inflight(1);
    vmm.add_ring();
    assert_eq!(vmm.write(9, &[7; 512]).0, S_OK);
    (vmm, inflight)
}

#[track_caller]
fn assert_refused(vmm: &mut Vmm, target: &Target) {
    vmm.put(DATA, &[UNTOUCHED; 512]);
    assert_eq!(vmm.run(T_IN, 9, &[Buffer::writable(DATA, 512)]).0, S_IOERR);
    assert_eq!(vmm.get(DATA, 512), [UNTOUCHED; 512]);
    assert_eq!([vmm.write(9, &[1; 512]).0, vmm.run(T_FLUSH, 0, &[]).0], [S_IOERR; 2]);
    assert_eq!(target.server.stats().refusal, Some(Refusal::Replaced));
}

#[test]
fn an_emptied_ram_disk_gives_errors_through_pauses_handovers_and_restarts_until_the_own_is_back() {
    for layout in LAYOUTS {
        let (own, blank) = (ram(), ram());
        let [first, second, third, last] =
            [&own, &blank, &blank, &own].map(|it| Target::on(it.clone()));
        let (mut vmm, inflight) = boot(&first, layout);
        vmm.recover(&second.socket(), &inflight);
        assert_refused(&mut vmm, &second);
        let bases = vmm.stop_rings();
        vmm.start_rings(&bases);
        assert_refused(&mut vmm, &second);
        let (upgraded, frozen) = hand_over(&second, blank.clone());
        assert_refused(&mut vmm, &upgraded);
        drop((second, frozen, upgraded));
        vmm.recover(&third.socket(), &inflight);
        assert_refused(&mut vmm, &third);
        drop(third);
        vmm.recover(&last.socket(), &inflight);
        assert_eq!((vmm.read(9, 512), vmm.run(T_FLUSH, 0, &[]).0), (vec![7; 512], S_OK));
    }
}

#[test]
fn a_reset_in_any_form_or_the_operators_word_lets_the_guest_use_the_new_disk() {
    let resets: [fn(&mut Vmm, &Inflight); 3] = [
        |vmm, _| vmm.frontend.reset_device().unwrap(),
        |vmm, _| _ = (vmm.stop_rings(), vmm.keep_inflight(1)),
        |vmm, (shape, log)| {
            vmm.stop_rings();
            vmm.frontend.set_inflight_fd(shape, log.as_raw_fd()).unwrap();
        },
    ];
    for reset in resets.map(Some).into_iter().chain([None]) {
        let [old, new] = [(); 2].map(|()| Target::new());
        let (mut vmm, inflight) = boot(&old, 0);
        vmm.recover(&new.socket(), &inflight);
        assert_refused(&mut vmm, &new);
        match reset {
            Some(reset) => {
                reset(&mut vmm, &inflight);
                vmm.rings.clear();
                vmm.add_ring();
            }
            None => {
                new.server.set_verify_disk(false);
                vmm.share_memory();
            }
        }
        assert_eq!((vmm.read(9, 512), new.server.stats().refusal), (vec![0; 512], None));
    }
}

#[test]
fn after_a_cache_was_lost_the_next_flush_fails_also_if_that_comes_after_a_restart_or_a_migration() {
    let disk = ram();
    let epoch = |cache_epoch| Target::on(Arc::new(Seen { cache_epoch, ..Seen::of(&disk) }));
    let [first, second, third, elsewhere, last] = [1, 2, 2, 5, 5].map(epoch);
    let (mut vmm, inflight) = boot(&first, 0);
    vmm.recover(&second.socket(), &inflight);
    vmm.assert_works();
    drop(second);
    vmm.recover(&third.socket(), &inflight);
    let inflight = vmm.migrate(&elsewhere.socket());
    assert_eq!([(); 2].map(|()| vmm.run(T_FLUSH, 0, &[]).0), [S_IOERR, S_OK]);
    drop(elsewhere);
    vmm.recover(&last.socket(), &inflight);
    assert_eq!(vmm.run(T_FLUSH, 0, &[]).0, S_OK);
}
