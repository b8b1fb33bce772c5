//! A RAID 1 with a write quorum, on nbdkit servers that are killed and cut off.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use rig::net::Namespace;
use rig::remote::NbdServer;
use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::Value;

use crate::{Operator, assert_says, stopped};

const SIZE: u64 = 2 << 20;

/// A replica is tried again only once its connection has been given up, so that is soon.
const THREE: &str = r#"
version = 1
bdev.r0 = { kind = "nbd", uri = "nbd://10.0.0.2", timeout = "5s" }
bdev.r1 = { kind = "nbd", uri = "nbd://10.0.1.2", timeout = "5s" }
bdev.r2 = { kind = "nbd", uri = "nbd://10.0.2.2", timeout = "5s" }
bdev.array = { kind = "raid", level = "raid1", members = ["r0", "r1", "r2"], write_quorum = 2 }
blk.vda = { bdev = "array", socket = "vda.sock" }
"#;

fn report(daemon: &Daemon) -> Value {
    daemon.status()["bdev"]["array"]["raid"].take()
}

fn await_report(daemon: &Daemon, what: &str, test: impl Fn(&Value) -> bool) {
    let found = wait_until(what, WAIT_TIMEOUT, || Ok(test(&report(daemon)).then_some(())));
    found.unwrap_or_else(|error| panic!("{error}: {:#}", report(daemon)));
}

fn await_health(daemon: &Daemon) {
    await_report(daemon, "all replicas to be current", |it| it["health"] == "healthy");
}

/// Host `n`, joined to `home` by a link called `vN`.
fn host(home: &Namespace, n: usize) -> Namespace {
    let host = home.neighbour().unwrap();
    let (id, up) = (host.id(), |name: &str, end| {
        format!("ip address add 10.0.{n}.{end}/24 dev {name}; ip link set {name} up")
    });
    let pair = format!("ip link add v{n} type veth peer name eth0 netns {id}");
    home.run(&format!("{pair}; {}", up(&format!("v{n}"), 1))).unwrap();
    host.run(&up("eth0", 2)).unwrap();
    host
}

/// Ends the guest's verification even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn verification_goes_on_through_a_kill_and_a_partition_and_the_survivors_start_elsewhere() {
    let tools = ["ip", "nbdkit"].into_iter().try_for_each(|name| rig::program(name).map(drop));
    let Some(home) = rig::require(tools.and_then(|()| Namespace::new())) else { return };
    let (mut daemon, mut other, hosts) = (stopped(), stopped(), [0, 1, 2].map(|n| host(&home, n)));
    let images = [0, 1, 2].map(|n| daemon.path(format!("r{n}.raw")));
    images.iter().for_each(|image| File::create(image).unwrap().set_len(SIZE).unwrap());
    let serve = |n: usize| Some(NbdServer::nbdkit_in(&hosts[n], &images[n]).unwrap());
    let mut servers = [0, 1, 2].map(serve);
    [&mut daemon, &mut other].into_iter().for_each(|it| it.configure(home.entrance()));
    daemon.run(THREE).unwrap();

    let (stop, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    let data = thread::scope(|scope| {
        let guest = scope.spawn(|| {
            let mut vm = daemon.attach("vda.sock");
            loop {
                let data = vm.verify(rounds.load(SeqCst), 30).unwrap();
                rounds.fetch_add(1, SeqCst);
                if stop.load(SeqCst) {
                    break data;
                }
            }
        });
        let stop = Stop(&stop);
        let carries_on_without = |n: usize| {
            let enough = rounds.load(SeqCst) + 2;
            let has = || Ok((rounds.load(SeqCst) >= enough || guest.is_finished()).then_some(()));
            wait_until("the verification", WAIT_TIMEOUT, has).unwrap();
            assert_ne!(report(&daemon)["members"][n]["state"], "active");
        };
        servers[0] = None;
        carries_on_without(0);
        servers[0] = serve(0);
        await_report(&daemon, "r0", |it| it["members"][0]["state"] == "active");

        hosts[1].run("ip address flush dev eth0").unwrap();
        carries_on_without(1);
        assert_says(&daemon.ok("raid status"), &["write quorum: 2", "r1 lacks "]);
        hosts[1].run("ip address add 10.0.1.2/24 dev eth0").unwrap();
        drop(stop);
        guest.join().unwrap()
    });
    await_health(&daemon);
    for image in images.iter().map(|image| fs::read(image).unwrap()) {
        assert!(image[image.len() - data.len()..] == data);
    }

    // The last writes miss r2. Then the host is lost, and with it r0.
    servers[2] = None;
    daemon.attach("vda.sock").fill(7).unwrap();
    daemon.kill().unwrap();
    servers = [None, None, serve(2)];
    let refusal = format!("{:#}", other.run(THREE).unwrap_err());
    assert_says(&refusal, &["may hold acknowledged writes", "bring back 1 more"]);
    servers[1] = serve(1);
    other.run(THREE).unwrap();
    other.attach("vda.sock").check(7).unwrap();
    other.attach("vda.sock").fill(8).unwrap();
    assert_eq!(report(&other)["members"][0]["state"], "unreachable");
    servers[0] = serve(0);
    await_health(&other);
}

#[test]
fn a_host_restarts_without_its_remote_replica_and_the_quorum_changes_under_a_guest() {
    let Some(_) = rig::require(rig::program("nbdkit")) else { return };
    let topology = r#"
        version = 1
        bdev.far = { kind = "nbd", uri = "nbd+unix:///?socket=far.sock" }
        bdev.near = { kind = "file", path = "near.raw", size = "2MiB" }
        bdev.array = { kind = "raid", level = "raid1", members = ["near", "far"], write_quorum = 1 }
        blk.vda = { bdev = "array", socket = "vda.sock" }
    "#;
    let mut daemon = stopped();
    File::create(daemon.path("far.raw")).unwrap().set_len(SIZE).unwrap();
    let socket = daemon.path("far.sock");
    let serve = || NbdServer::nbdkit(&socket, ["file", "far.raw"]).unwrap();
    let server = serve();
    daemon.run(topology).unwrap();
    daemon.ok("set raid array --max-lag 1m");
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.kill().unwrap();
    drop(server);
    daemon.restart().unwrap();

    let mut vm = daemon.attach("vda.sock");
    vm.check(1).and_then(|()| vm.fill(2)).unwrap();
    daemon.ok("set raid array --write-quorum 2 --write-timeout 100ms");
    assert_says(&daemon.ok("status"), &["below-quorum", "\"far\" is unreachable"]);
    vm.check(2).unwrap();
    assert!(vm.fill(3).is_err());
    drop(vm);

    daemon.ok("set raid array --write-timeout 5m");
    let _server = serve();
    daemon.attach("vda.sock").fill(4).unwrap();
    assert_eq!(report(&daemon)["health"], "healthy");
}
