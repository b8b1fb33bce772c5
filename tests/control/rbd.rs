//! `kind = "rbd"`.

use std::fs;
use std::net::TcpListener;

use rig::remote::Ceph;
use rig::{WAIT_TIMEOUT, wait_until};

use crate::{Operator, assert_says, start, stopped};

#[test]
fn an_image_is_served_grown_and_kept_through_a_kill() {
    let Some(_) = rig::require(Ceph::find()) else { return };
    let ceph = Ceph::start(|_| ()).unwrap();
    ceph.run("rbd namespace create rbd/vms").unwrap();
    ceph.run("rbd create rbd/vms/root --size 4M").unwrap();
    let mut daemon = start(&format!(
        "version = 1
         bdev.root = {{ kind = 'rbd', namespace = 'vms', image = 'root', config = {:?} }}
         blk.vda = {{ bdev = 'root', socket = 'vda.sock' }}",
        ceph.config()
    ));
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    daemon.attach("vda.sock").check(1).unwrap();
    // The killed process was blocklisted, so Ceph does not wait for it to give up its lock.
    assert_eq!(ceph.run("rbd status rbd/vms/root").unwrap().matches("watcher=").count(), 1);

    ceph.run("rbd resize rbd/vms/root --size 6M").unwrap();
    daemon.ok("apply topology.toml");
    assert_says(&daemon.ok("status"), &["rbd/vms/root", "6MiB"]);
    daemon.attach("vda.sock").verify(2, 100).unwrap();
    let line = format!("create rbd other --image rot --config {}", ceph.config().display());
    assert_says(&daemon.refused(&line), &["bdev.other.image", "\"rot\"", "rbd create"]);

    daemon.terminate().unwrap();
    ceph.run("rbd rename rbd/vms/root rbd/vms/old").unwrap();
    ceph.run("rbd create rbd/vms/root --size 6M").unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["is not the image that had this name", "--adopt"]);
    assert_says(&daemon.refused("apply topology.toml"), &["is not the image that had this name"]);
    daemon.ok("apply topology.toml --adopt root");
    daemon.attach("vda.sock").verify(3, 10).unwrap();

    // A cluster that is away when the daemon starts is used once it is back.
    daemon.ok("set rbd root --open-timeout 2s");
    daemon.terminate().unwrap();
    let (config, silent) =
        (fs::read(ceph.config()).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    fs::write(ceph.config(), config_for(&silent)).unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["has not answered"]);
    fs::write(ceph.config(), config).unwrap();
    let has_started = || Ok((!daemon.ok("status").contains("failed")).then_some(()));
    wait_until("the bdev to start", WAIT_TIMEOUT, has_started).unwrap();
    daemon.attach("vda.sock").verify(4, 10).unwrap();
}

fn config_for(monitor: &TcpListener) -> String {
    let address = monitor.local_addr().unwrap();
    format!("[global]\nmon_host = [v2:{address}]\nauth_client_required = none\n")
}

#[test]
fn a_cluster_that_does_not_answer_is_given_up() {
    let Some(_) = rig::require(Ceph::find()) else { return };
    let (daemon, silent) = (start("version = 1"), TcpListener::bind("127.0.0.1:0").unwrap());
    daemon.write("ceph.conf", config_for(&silent));
    let refusal = daemon.refused("create rbd root --image a --config ceph.conf --open-timeout 1s");
    assert_says(&refusal, &["has not answered within 1s", "mon_host"]);
}

#[test]
fn without_a_usable_library_only_that_bdev_is_refused() {
    let mut daemon = stopped();
    daemon.write("librbd.so.1", "");
    daemon.write("ceph.conf", "[global]\n");
    let dir = daemon.dir().to_owned();
    daemon.configure(move |command| _ = command.env("LD_LIBRARY_PATH", &dir));
    daemon.run("version = 1").unwrap();
    let refusal = daemon.refused("create rbd root --image root --config ceph.conf");
    assert_says(&refusal, &["bdev.root", "librbd.so.1", "install", "librbd1"]);
    daemon.ok("create ram scratch --size 1M");
}
