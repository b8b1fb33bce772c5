//! Handing a device over, mostly on a qemu-nbd that exits when its last client leaves.

use std::fs;
use std::os::fd::OwnedFd;

use bdev::{Bdev, Op};
use conformance::User;
use nbd::{ClientTls, Nbd, Options, Past, Trust, Uri};
use rig::remote::{NbdServer, make_certificates};

use crate::outages::{FORGETFUL, stored};
use crate::{Site, await_reachable, flush, patient};

fn qemu(site: &Site, options: &[&str]) -> NbdServer {
    NbdServer::qemu_with(&site.path("nbd.sock"), &site.path("disk.raw"), options).unwrap()
}

fn hand_over(device: Nbd) -> Vec<OwnedFd> {
    device.hand_over().unwrap()
}

fn take_over(options: &Options, uri: &Uri, fds: &[OwnedFd]) -> Nbd {
    options.clone().take_over(uri, fds).unwrap()
}

#[test]
fn the_connection_passes_from_each_device_to_the_next() {
    let Some(site) = Site::new() else { return };
    let _server = qemu(&site, &[]);
    let mut device = site.open(patient());
    for round in 1..4 {
        User::new(&device, true).write(0, &[round; 512]).unwrap();
        device = take_over(&patient(), &site.uri(), &hand_over(device));
        assert_eq!(User::new(&device, true).read(0, 512).unwrap(), [round; 512]);
    }
}

#[test]
fn requests_that_a_silent_server_has_half_received_are_finished_first() {
    let Some(site) = Site::new() else { return };
    let mut server = qemu(&site, &[]);
    let device = site.open(patient());
    await_reachable(&device, true);
    server.set_frozen(true).unwrap();
    let mut user = User::new(&device, true);
    user.submit(User::request(Op::Read, 0, &vec![0; 1 << 20]));
    user.submit(User::request(Op::Write, 0, &vec![1; 8 << 20]));
    (0..100).for_each(|_| assert!(user.poll().is_empty()));
    drop(user);
    let fds = hand_over(device);
    server.set_frozen(false).unwrap();

    let device = take_over(&patient(), &site.uri(), &fds);
    let mut user = User::new(&device, true);
    user.write(512, &[2; 512]).unwrap();
    assert_eq!(user.read(0, 1536).unwrap(), [[1; 512], [2; 512], [1; 512]].concat());
}

#[test]
fn a_receiver_that_is_still_finishing_old_writes_passes_their_socket_on() {
    let Some(site) = Site::new() else { return };
    let mut server = qemu(&site, &["--persistent"]);
    let device = site.open(patient());
    await_reachable(&device, true);
    server.set_frozen(true).unwrap();
    let mut user = User::new(&device, true);
    user.submit(User::request(Op::Write, 0, &vec![1; 8 << 20]));
    (0..100).for_each(|_| assert!(user.poll().is_empty()));
    drop(user);
    let fds = hand_over(take_over(&patient(), &site.uri(), &hand_over(device)));
    assert_eq!(fds.len(), 3, "the state, the unflushed writes and the socket");
    server.set_frozen(false).unwrap();

    let device = take_over(&patient(), &site.uri(), &fds);
    let mut user = User::new(&device, true);
    user.write(0, &[2; 512]).unwrap();
    assert_eq!(user.read(0, 512).unwrap(), [2; 512]);
}

#[test]
fn the_sender_goes_on_after_a_receiver_that_died_idle_and_repeats_no_old_write() {
    let Some(site) = Site::new() else { return };
    let _server = qemu(&site, &[]);
    let device = site.open(patient());
    User::new(&device, true).write(0, &[1; 512]).unwrap();
    let fds = hand_over(device);
    let dead = take_over(&patient(), &site.uri(), &fds);
    User::new(&dead, true).write(0, &[2; 512]).unwrap();
    std::mem::forget(dead);
    let device = take_over(&patient(), &site.uri(), &fds);
    assert_eq!(User::new(&device, true).read(0, 512).unwrap(), [2; 512]);
}

#[test]
fn the_sender_connects_anew_after_a_receiver_that_died_amid_a_request() {
    let Some(site) = Site::new() else { return };
    let mut server = qemu(&site, &["--persistent"]);
    let device = site.open(patient());
    await_reachable(&device, true);
    let fds = hand_over(device);
    let dead = take_over(&patient(), &site.uri(), &fds);
    await_reachable(&dead, true);
    server.set_frozen(true).unwrap();
    let mut user = User::new(&dead, true);
    user.submit(User::request(Op::Write, 4096, &vec![1; 8 << 20]));
    (0..100).for_each(|_| assert!(user.poll().is_empty()));
    drop((user, hand_over(dead)));
    server.set_frozen(false).unwrap();

    let device = take_over(&patient(), &site.uri(), &fds);
    let mut user = User::new(&device, true);
    user.write(4096, &[2; 512]).unwrap();
    assert_eq!(user.read(3584, 1024).unwrap(), [[0; 512], [2; 512]].concat());
}

#[test]
fn unflushed_writes_pass_without_a_server_or_a_state_directory() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    fs::create_dir(site.path("state")).unwrap();
    let options = patient().state(site.path("state/disk"), Past::Same);
    let device = site.open(options.clone());
    User::new(&device, true).write(0, &[1; 512]).unwrap();
    drop(server);
    await_reachable(&device, false);
    fs::remove_dir_all(site.path("state")).unwrap();

    let device = take_over(&options, &site.uri(), &hand_over(device));
    assert_eq!(device.info().size(), 16 << 20);
    let _server = site.nbdkit(FORGETFUL);
    flush(&mut User::new(&device, true)).unwrap();
    assert_eq!(stored(&site, 512), [1; 512]);
}

#[test]
fn with_tls_the_next_connection_comes_first_unless_the_server_takes_only_one() {
    let Some(_) = rig::require(rig::program("openssl")) else { return };
    for sharing in ["--shared=3", "--persistent"] {
        let Some(site) = Site::new() else { return };
        make_certificates(&site.path("pki")).unwrap();
        let object = "--object=tls-creds-x509,id=tls,endpoint=server,dir=pki,verify-peer=off";
        let _server = qemu(&site, &[sharing, object, "--tls-creds=tls"]);
        let trust = Trust::new(&fs::read(site.path("pki/ca-cert.pem")).unwrap()).unwrap();
        let options = patient().tls(ClientTls::new(trust, None).unwrap());
        let socket = site.path("nbd.sock");
        let uri = format!("nbds+unix:///?socket={}&tls-hostname=localhost", socket.display());
        let uri = uri.parse().unwrap();
        let device = options.clone().open(&uri).unwrap();
        let mut user = User::new(&device, true);
        user.write(0, &[1; 512]).and_then(|()| flush(&mut user)).unwrap();
        drop(user);
        let device = take_over(&options, &uri, &hand_over(device));
        assert_eq!(User::new(&device, true).read(0, 512).unwrap(), [1; 512], "{sharing}");
    }
}
