//! `kind = "nbd"`.

use rig::remote::NbdServer;
use rig::{Daemon, WAIT_TIMEOUT, wait_until};

use crate::{Operator, assert_says, stopped};

const REMOTE: &str = r#"
version = 1
bdev.remote = { kind = "nbd", uri = "nbd+unix:///?socket=remote.sock" }
blk.vda = { bdev = "remote", socket = "vda.sock" }
"#;

fn serve(daemon: &Daemon) -> NbdServer {
    NbdServer::nbdkit(&daemon.path("remote.sock"), ["file", "remote.raw"]).unwrap()
}

fn site() -> Option<Daemon> {
    rig::require(rig::program("nbdkit"))?;
    let daemon = stopped();
    daemon.write("remote.raw", vec![0; 8 << 20]);
    Some(daemon)
}

fn await_connected(daemon: &Daemon) {
    let seen = || Ok((daemon.status()["bdev"]["remote"]["reachable"] == true).then_some(()));
    wait_until("the bdev to connect", WAIT_TIMEOUT, seen).unwrap();
}

#[test]
fn a_new_bdev_needs_its_server_and_a_known_one_starts_without_it() {
    let Some(mut daemon) = site() else { return };
    let refusal = format!("{:#}", daemon.run(REMOTE).unwrap_err());
    assert_says(&refusal, &["bdev.remote.uri", "no server is listening", "start it"]);

    let server = serve(&daemon);
    daemon.run(REMOTE).unwrap();
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.kill().unwrap();
    drop(server);
    daemon.restart().unwrap();
    assert_says(&daemon.ok("status"), &["8MiB", "disconnected", "no server is listening"]);

    let _server = serve(&daemon);
    daemon.attach("vda.sock").check(1).unwrap();
    let mut attached = daemon.attach("vda.sock");
    daemon.ok("set nbd remote --timeout 1m");
    attached.verify(2, 300).unwrap();
    let uri = format!("nbd+unix:///?socket={}", daemon.path("remote.sock").display());
    assert_eq!(daemon.status()["bdev"]["remote"]["source"], uri);
}

#[test]
fn a_mirror_starts_elsewhere_without_a_member_that_it_has_never_reached() {
    let Some(mut daemon) = site() else { return };
    let topology = r#"
        version = 1
        bdev.remote = { kind = "nbd", uri = "nbd+unix:///?socket=remote.sock" }
        bdev.local = { kind = "file", path = "local.raw", size = "64MiB" }
        bdev.mirror = { kind = "raid", level = "raid1", members = ["local", "remote"] }
        blk.vda = { bdev = "mirror", socket = "vda.sock" }
    "#;
    std::fs::File::create(daemon.path("remote.raw")).unwrap().set_len(64 << 20).unwrap();
    let server = serve(&daemon);
    daemon.run(topology).unwrap();
    daemon.attach("vda.sock").verify(1, 50).unwrap();
    daemon.terminate().unwrap();
    drop(server);

    std::fs::remove_dir_all(daemon.state_dir()).unwrap();
    daemon.restart().unwrap();
    daemon.attach("vda.sock").verify(2, 50).unwrap();
    let _server = serve(&daemon);
    await_connected(&daemon);
    assert_eq!(daemon.status()["bdev"]["remote"]["size"], 64 << 20);
}

#[test]
fn an_upgrade_keeps_the_connection_to_a_server_that_exits_with_its_last_client() {
    let Some(mut daemon) = rig::require(rig::program("qemu-nbd")).and_then(|_| site()) else {
        return;
    };
    let (socket, image) = (daemon.path("remote.sock"), daemon.path("remote.raw"));
    let _server = NbdServer::qemu_with(&socket, &image, &[]).unwrap();
    daemon.run(REMOTE).unwrap();
    let mut attached = daemon.attach("vda.sock");
    for seed in 1..3 {
        attached.fill(seed).unwrap();
        daemon.ok("upgrade --drain-timeout 60s");
        attached.check(seed).unwrap();
    }
}

#[test]
fn keys_that_cannot_work_are_refused() {
    let mut daemon = stopped();
    daemon.run("version = 1").unwrap();
    for (flags, words) in [
        ("--uri nbds://localhost", "give tls_certificates"),
        ("--uri nbds://localhost --tls-certificates pki", "ca-cert.pem\" does not exist"),
        ("--uri nbd+unix:///?socket=s --timeout 1ms", "from 100ms to 1h"),
    ] {
        assert_says(&daemon.refused(&format!("create nbd remote {flags}")), &[words]);
    }
}
