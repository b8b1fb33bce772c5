//! Clients that break the rules, written out byte by byte.

use conformance::User;
use nbd::{Export, Server};
use rig::{WAIT_TIMEOUT, wait_until};

use crate::raw::{BLOCK_STATUS, READ, Raw, SIZE, TRIM, WRITE};
use crate::server::ram;
use crate::{Site, patient};

#[test]
fn a_bad_request_gets_its_error_and_the_connection_goes_on() {
    let Some(site) = Site::new() else { return };
    let _server = site.serve(Server::options(), Export::new(ram()));
    let mut raw = Raw::attach(&site);
    for (command, flags, offset, len, error) in [
        (READ, 0, SIZE, 512, 22),
        (READ, 0, u64::MAX - 511, 1024, 22),
        (READ, 0, 1, 512, 22),
        (READ, 0, 0, (32 << 20) + 512, 22),
        (READ, 0x80, 0, 512, 22),
        (WRITE, 0, SIZE, 1 << 20, 28),
        (WRITE, 0, 0, 100, 22),
        (TRIM, 0, 512, u32::MAX, 22),
        (BLOCK_STATUS, 0, 0, 512, 22),
        (99, 0, 0, 512, 22),
        (WRITE, 1, 0, 32 << 20, 0),
    ] {
        raw.request(command, flags, offset, len);
        raw.put(&[&vec![7; if command == WRITE { len as usize } else { 0 }]]);
        assert_eq!(raw.error(), error, "command {command} of {len} at {offset}");
    }
    raw.request(READ, 0, (32 << 20) - 512, 1024);
    assert_eq!((raw.error(), raw.take(1024)), (0, [[7; 512], [0; 512]].concat()));
    raw.request(WRITE, 0, 0, (32 << 20) + 512);
    assert!(raw.is_dropped());
}

#[test]
fn a_read_only_export_refuses_changes_from_a_client_that_ignores_its_flags() {
    let Some(site) = Site::new() else { return };
    let _server = site.serve(Server::options(), Export::new(ram()).read_only(true));
    let mut raw = Raw::attach(&site);
    for command in [WRITE, TRIM, 6] {
        raw.request(command, 0, 0, 512);
        raw.put(&[&vec![7; if command == WRITE { 512 } else { 0 }]]);
        assert_eq!(raw.error(), 1);
    }
}

#[test]
fn any_option_is_answered_unless_it_is_too_large() {
    let Some(site) = Site::new() else { return };
    let server = site.serve(Server::options(), Export::new(ram()));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut raw = Raw::greet(&site);
    for _ in 0..1000 {
        let (option, len) = (rng.choice([3, 5, 6, 8, 9, 10, 11, 1000]).unwrap(), rng.u32(..16));
        let data: Vec<_> = (0..len).map(|_| rng.choice([0, 0, 0, 0, 1, 255]).unwrap()).collect();
        raw.option(option, len, &data);
        let verdict = raw.verdict();
        assert!(verdict == 1 || verdict >> 31 == 1);
        // Each connection has only so long.
        if rng.u8(..20) == 0 {
            raw = Raw::greet(&site);
        }
    }
    raw.option(7, u32::MAX, &[]);
    assert!(raw.is_dropped());
    let complaint = wait_until("its complaint", WAIT_TIMEOUT, || Ok(server.status().last_error));
    assert!(complaint.unwrap().contains("over 64 KiB"));
}

#[test]
fn clients_that_stall_hold_up_no_other_and_leave_nothing_behind() {
    let Some(site) = Site::new() else { return };
    let server = site.serve(Server::options(), Export::new(ram()));
    let (silent, mut deaf, mut slow) = (Raw::greet(&site), Raw::attach(&site), Raw::attach(&site));
    (0..100).for_each(|_| deaf.request(READ, 0, 0, 32 << 20));
    slow.request(WRITE, 0, 0, 1024);
    slow.put(&[&[7; 1000]]);

    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.write(4096, &[1; 512]).unwrap();
    assert!(server.stats().reads.bytes <= 32 << 20, "it must not read ahead of its client");
    drop((silent, deaf, slow));
    let are_gone = || Ok((server.status().connections == 1).then_some(()));
    wait_until("their connections to end", WAIT_TIMEOUT, are_gone).unwrap();
    assert_eq!(user.read(0, 1024), Ok(vec![0; 1024]), "half a write is none");
}
