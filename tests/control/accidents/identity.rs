//! Pools that are swapped, restored from a copy, or opened twice.

use std::fs;

use rig::remote::{NbdClient, NbdRequest, NbdServer};
use rig::{Daemon, WAIT_TIMEOUT, wait_until};

use super::{MIB, export, file, get, put, volume};
use crate::{Operator, assert_says, start, stopped};

const POOL: &str = "pool.p = { base = 'f' }\n";

fn error_of(daemon: &Daemon, pool: &str) -> String {
    daemon.status()["pool"][pool]["error"].to_string()
}

/// Serves `lun.raw` in the daemon's folder, on a socket of this name.
fn serve(daemon: &Daemon, socket: &str) -> Option<NbdServer> {
    let image = fs::File::options().create(true).append(true).open(daemon.path("lun.raw"));
    image.unwrap().set_len(64 << 20).unwrap();
    rig::require(NbdServer::nbdkit(&daemon.path(socket), ["file", "lun.raw"]))
}

fn remote_pool(host: &Daemon) -> String {
    let uri = format!("nbd+unix:///?socket={}", host.path("lun").display());
    format!("bdev.f = {{ kind = 'nbd', uri = '{uri}' }}\n{POOL}{}", volume("v"))
}

#[test]
fn pools_whose_contents_trade_places_are_not_served() {
    let pool = |it| {
        let volume = format!(
            "bdev.{it} = {{ kind = 'lvol', pool = 'p{it}', volume = 'root', size = '16M' }}\n"
        );
        format!(
            "{}pool.p{it} = {{ base = 'f{it}' }}\n{volume}{}",
            file(&format!("f{it}")),
            export(it)
        )
    };
    let mut daemon = start(&(pool("a") + &pool("b")));
    put(&daemon, "a", 1);
    put(&daemon, "b", 2);
    let swap = |daemon: &mut Daemon| {
        daemon.terminate().unwrap();
        let [a, b] = ["fa.raw", "fb.raw"].map(|name| fs::read(daemon.path(name)).unwrap());
        daemon.write("fa.raw", b);
        daemon.write("fb.raw", a);
        daemon.restart().unwrap();
    };
    swap(&mut daemon);
    assert_eq!((get(&daemon, "a"), get(&daemon, "b")), (None, None));
    assert_says(&error_of(&daemon, "pa"), &["another pool"]);
    assert_says(&daemon.refused("set pool pa --force"), &["another pool"]);
    swap(&mut daemon);
    assert_eq!((get(&daemon, "a"), get(&daemon, "b")), (Some(vec![1]), Some(vec![2])));
}

#[test]
fn an_older_copy_of_a_pool_is_served_only_once_it_is_adopted() {
    for end in [|it: &mut Daemon| it.kill(), |it: &mut Daemon| it.terminate().map(drop)] {
        let mut daemon = start(&(file("f") + POOL + &volume("v")));
        put(&daemon, "v", 1);
        let copy = fs::read(daemon.path("f.raw")).unwrap();
        // This changes no metadata.
        put(&daemon, "v", 2);
        end(&mut daemon).unwrap();
        daemon.write("f.raw", copy);
        daemon.restart().unwrap();
        assert_eq!(get(&daemon, "v"), None);
        assert_says(&error_of(&daemon, "p"), &["older than this host last saw it"]);

        daemon.write("renamed.toml", file("f") + "pool.q = { base = 'f' }");
        assert_says(&daemon.refused("apply renamed.toml --prune"), &["pool.q", "older"]);

        daemon.ok("set pool p --adopt p");
        assert_eq!(get(&daemon, "v"), Some(vec![1]));
        daemon.kill().unwrap();
        daemon.restart().unwrap();
        put(&daemon, "v", 3);
    }
}

#[test]
fn a_journal_is_not_replayed_onto_a_copy_that_lacks_its_writes() {
    let mut daemon =
        start(&(file("f") + "pool.p = { base = 'f', discard = false }\n" + &volume("v")));
    daemon.ok("create lvol old --pool p --size 48M");
    daemon.ok("create export old --bdev old --socket old");
    let mut old = NbdClient::connect(&daemon.path("old")).unwrap();
    for offset in 0..48 {
        old.call(offset << 20, NbdRequest::Write(&vec![9; MIB as usize])).unwrap();
    }
    drop(old);
    daemon.ok("delete export old --force");
    daemon.ok("lvol delete old");
    daemon.terminate().unwrap();
    daemon.restart().unwrap();

    let copy = fs::read(daemon.path("f.raw")).unwrap();
    let mut vm = NbdClient::connect(&daemon.path("v")).unwrap();
    vm.call(0, NbdRequest::Write(&vec![1; MIB as usize])).unwrap();
    daemon.kill().unwrap();
    daemon.write("f.raw", copy);
    daemon.restart().unwrap();
    daemon.ok("set pool p --adopt p");
    assert_eq!(get(&daemon, "v"), Some(vec![0]));
}

#[test]
fn a_pool_on_a_server_has_one_writer() {
    let (mut first, mut second) = (stopped(), stopped());
    let Some(_server) = serve(&first, "lun") else { return };
    let topology = remote_pool(&first);
    first.run(&topology).unwrap();
    put(&first, "v", 1);
    assert_says(&second.run(&topology).unwrap_err().to_string(), &["in use by a daemon on host"]);
    first.kill().unwrap();
    first.restart().unwrap();
    assert!(!first.log().contains("has its lease"), "{}", first.log());

    // A host that stalls is taken over, and writes nothing when it wakes.
    let mut vm = NbdClient::connect(&first.path("v")).unwrap();
    first.process().set_frozen(true).unwrap();
    vm.send(0, NbdRequest::Write(&[3; 4096])).unwrap();
    second.run(&topology).unwrap();
    assert_eq!(get(&second, "v"), Some(vec![1]));
    put(&second, "v", 2);
    first.process().set_frozen(false).unwrap();
    assert!(vm.reply_within(WAIT_TIMEOUT).unwrap().is_err());
    assert_says(&first.ok("status"), &["another host has taken over"]);
    first.terminate().unwrap();
    assert_eq!(get(&second, "v"), Some(vec![2]));
}

#[test]
fn a_pool_whose_server_is_away_at_the_start_starts_when_it_returns() {
    let mut daemon = stopped();
    let Some(server) = serve(&daemon, "lun") else { return };
    daemon.run(&remote_pool(&daemon)).unwrap();
    put(&daemon, "v", 1);
    daemon.kill().unwrap();
    drop(server);
    daemon.restart().unwrap();
    assert_says(&error_of(&daemon, "p"), &["out of reach"]);
    let _server = serve(&daemon, "lun");
    assert_eq!(wait_until("the pool", WAIT_TIMEOUT, || Ok(get(&daemon, "v"))).unwrap(), [1]);
}
