//! Servers that stay up.

use std::fs;
use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op, Split};
use conformance::{Keeps, User};
use nbd::{ClientTls, Nbd, Trust};
use rig::remote::{NbdServer, free_port, make_certificates};

use crate::{Site, patient};

#[test]
fn it_conforms_on_nbdkit_with_little_room_for_unflushed_writes() {
    let Some(site) = Site::new() else { return };
    let _server = site.nbdkit("memory 16M");
    let device = Arc::new(site.open(patient().replay_size(1 << 20)));
    conformance::check(&*device, Keeps::Data);
    assert!(device.status().unflushed <= 1 << 20);
    assert_eq!(device.status().connections, 1);
    assert!(Split::new(device, 4096, None).unwrap().is_remote());
}

#[test]
fn it_conforms_on_qemu_nbd_which_takes_one_client_also_when_requests_are_delayed() {
    let Some(site) = Site::new() else { return };
    let _server = NbdServer::qemu(&site.path("nbd.sock"), &site.path("disk.raw")).unwrap();
    let device = Faulty::new(Arc::new(site.open(patient())));
    let mut rng = fastrand::Rng::with_seed(1);
    device.set_rule(move |_| rng.bool().then(|| Fault::Delay(rng.u32(..4))));
    conformance::check(&device, Keeps::Data);
}

#[test]
fn it_conforms_on_a_server_with_no_fua_no_zeroing_and_small_aligned_requests() {
    let Some(site) = Site::new() else { return };
    let _server = site.nbdkit(
        "--filter=blocksize-policy --filter=fua --filter=nozero memory 16M blocksize-minimum=4096 \
         blocksize-preferred=4096 blocksize-maximum=64K blocksize-error-policy=error",
    );
    let device = site.open(patient());
    assert_eq!(device.info().block_size().bytes(), 4096);
    conformance::check(&device, Keeps::Data);
}

#[test]
fn it_conforms_on_a_read_only_server_from_before_fixed_newstyle() {
    let Some(site) = Site::new() else { return };
    let _server = site.nbdkit("--readonly --mask-handshake=0 pattern 16M");
    let device = site.open(patient());
    assert!(device.info().read_only());
    conformance::check(&device, Keeps::Data);
}

#[test]
fn it_conforms_over_tcp_with_tls_and_refuses_a_stranger() {
    let Some(site) = Site::new() else { return };
    ["ours", "theirs"].iter().for_each(|name| make_certificates(&site.path(name)).unwrap());
    let port = free_port().unwrap();
    let tls = format!("--tls-certificates={}", site.path("ours").display());
    let args = ["--tls=require", "--tls-verify-peer", &tls, "memory", "16M"];
    let _server = NbdServer::nbdkit_on_port(site.0.path(), port, &args).unwrap();
    let open = |authority: &str| {
        let [authority, certificate, key] =
            [authority, "ours/client-cert.pem", "ours/client-key.pem"]
                .map(|name| fs::read(site.path(name)).unwrap());
        let tls =
            ClientTls::new(Trust::new(&authority).unwrap(), Some((&certificate, &key))).unwrap();
        patient().tls(tls).open(&format!("nbds://127.0.0.1:{port}").parse().unwrap())
    };
    conformance::check(&open("ours/ca-cert.pem").unwrap(), Keeps::Data);
    let refusal = open("theirs/ca-cert.pem").unwrap_err().to_string();
    assert!(refusal.starts_with("TLS failed: invalid peer certificate"), "{refusal}");
    let plain = Nbd::options().open(&format!("nbd://127.0.0.1:{port}").parse().unwrap());
    assert!(plain.unwrap_err().to_string().ends_with("use nbds://"));
}

#[test]
fn each_operation_reaches_the_server_as_itself() {
    let Some(site) = Site::new() else { return };
    for (filters, durable_write) in [
        ("memory 16M", &["Write offset=0x0 count=0x200 fua=1"][..]),
        ("--filter=fua memory 16M", &["Write offset=0x0 count=0x200 fua=0", "Flush"]),
    ] {
        let log = site.path("log");
        let _server = site.nbdkit(&format!("--filter=log {filters} logfile={}", log.display()));
        let device = site.open(patient());
        let mut user = User::new(&device, true);
        let mut request = User::request(Op::Write, 0, &[1; 512]);
        request.set_fua(true);
        user.submit(request);
        user.reap();
        let zeroes = |unmap| Op::WriteZeroes { len: 512, unmap };
        for op in [Op::Discard { len: 512 }, zeroes(true), zeroes(false), Op::Flush] {
            user.run(op, 0, &[]).unwrap();
        }
        let log = fs::read_to_string(log).unwrap();
        let calls = log.lines().filter_map(|line| line.strip_suffix(" ...")).map(|line| {
            let words = line.split(' ').skip(3).filter(|word| !word.starts_with("id="));
            words.collect::<Vec<_>>().join(" ")
        });
        let rest = [
            "Trim offset=0x0 count=0x200 fua=0",
            "Zero offset=0x0 count=0x200 trim=1 fua=0 fast=0",
            "Zero offset=0x0 count=0x200 trim=0 fua=0 fast=0",
            "Flush",
        ];
        assert_eq!(calls.skip(1).collect::<Vec<_>>(), [durable_write, &rest].concat());
    }
}

#[test]
fn the_servers_errors_are_passed_on_and_the_connection_stays() {
    let Some(site) = Site::new() else { return };
    let _server = site.nbdkit("--filter=error memory 16M error=ENOSPC error-pwrite-rate=1");
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    assert_eq!(user.write(0, &vec![1; 1 << 20]), Err(IoError::NoSpace));
    assert_eq!(user.read(0, 512), Ok(vec![0; 512]));
    assert_eq!((device.status().connections, device.status().unflushed), (1, 0));
}

#[test]
fn opening_says_what_is_wrong() {
    let Some(site) = Site::new() else { return };
    let refusal = || Nbd::options().open(&site.uri()).unwrap_err().to_string();
    assert!(refusal().starts_with("no server is listening"));
    for (line, words) in [
        ("--oldstyle memory 1M", "not newstyle NBD"),
        ("memory 100", "has 100 bytes"),
        ("--filter=exportname memory 1M exportname=a exportname-strict=true", "refuses the export"),
    ] {
        let _server = site.nbdkit(line);
        assert!(refusal().contains(words), "{}", refusal());
    }
}
