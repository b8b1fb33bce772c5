//! Queues move between cores under load: by command, and by themselves.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Context;
use rig::blk::{Options, Sweep};
use rig::{Daemon, WAIT_TIMEOUT, require, wait_until};
use serde_json::Value;

use crate::{BINARY, SOCKET, connect, one_disk, ram};

fn two_cpus() -> Option<[usize; 2]> {
    let allowed = rig::cpu::allowed().unwrap();
    require(allowed.last_chunk().copied().context("it needs 2 CPUs"))
}

/// The CPU of each of a disk's queues.
fn places(daemon: &Daemon, disk: &str) -> Vec<usize> {
    let status: Value = serde_json::from_str(&daemon.cli(["status", "--json"]).unwrap()).unwrap();
    let queues = status["blk"][disk]["queues"].as_array().unwrap().iter();
    queues.map(|queue| queue["cpu"].as_u64().unwrap().try_into().unwrap()).collect()
}

fn await_places(daemon: &Daemon, disk: &str, wanted: &[usize]) {
    let what = format!("{disk} to be on {wanted:?}");
    wait_until(&what, WAIT_TIMEOUT, || Ok((places(daemon, disk) == wanted).then_some(()))).unwrap();
}

#[test]
fn a_disks_queues_go_to_the_cores_that_it_is_given() {
    let Some([a, b]) = two_cpus() else { return };
    let topology = format!("cores = [{a}, {b}]\nbalance = false\n{}", one_disk(&ram()));
    let daemon = Daemon::start(BINARY, &topology).unwrap();
    let options = Options { queues: 2, depth: 8, span: 1 << 20, ..Options::default() };
    std::thread::scope(|scope| {
        let mover = scope.spawn(|| {
            await_places(&daemon, "vda", &[a, b]);
            for (cores, wanted) in
                [(b.to_string(), [b, b]), (a.to_string(), [a, a]), (format!("{a},{b}"), [a, b])]
            {
                daemon.cli(["set", "blk", "vda", "--cores", &cores]).unwrap();
                await_places(&daemon, "vda", &wanted);
            }
        });
        let mut disk = connect(&daemon, SOCKET, options);
        while !mover.is_finished() {
            disk.verify(1, 200).unwrap();
        }
    });
    let refusal = daemon.try_cli(["set", "blk", "vda", "--cores", &(b + 1).to_string()]).unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("is none of the daemon's"));
}

#[test]
fn two_busy_disks_on_one_core_are_parted() {
    let Some([a, b]) = two_cpus() else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    std::fs::write(daemon.path("key"), rig::blk::pattern(1, 0..32)).unwrap();
    // The slowest cipher, so that a client which has little of a CPU still fills a core.
    let cipher = "kind = 'crypt', cipher = 'aes-cbc-essiv:sha256', key_file = 'key'";
    let disks = ["x", "idle", "y"].map(|name| {
        format!(
            "bdev.{name}-ram = {{ kind = 'ram', size = '64M' }}
             bdev.{name} = {{ {cipher}, base = '{name}-ram' }}
             blk.{name} = {{ bdev = '{name}', socket = '{name}' }}\n"
        )
    });
    daemon.run(&format!("cores = [{a}, {b}]\n{}", disks.concat())).unwrap();

    let is_over = AtomicBool::new(false);
    let load = |name| {
        let sweep = Sweep { range: 0..64 << 20, request_len: 1 << 17, byte: 1, flushes: false };
        sweep.repeat(&daemon.path(name), Options::default(), || !is_over.load(SeqCst)).unwrap();
    };
    std::thread::scope(|scope| {
        let has_come = |name| Ok(Some(places(&daemon, name)).filter(|cpus| !cpus.is_empty()));
        scope.spawn(|| load("x"));
        let first = wait_until("x", WAIT_TIMEOUT, || has_come("x"));
        let _idle = connect(&daemon, "idle", Options::default());
        scope.spawn(|| load("y"));
        let parted = wait_until("x and y to part", WAIT_TIMEOUT, || {
            Ok(has_come("y")?.filter(|cpus| *cpus != places(&daemon, "x")))
        });
        is_over.store(true, SeqCst);
        assert_eq!((first.unwrap(), places(&daemon, "idle")), (vec![a], vec![b]));
        parted.unwrap();
    });
}
