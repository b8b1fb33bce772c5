//! Polling, sleeping and sharing cores lose no request and no interrupt.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use rig::blk::{Notify, Options};
use rig::{Daemon, require};

use crate::{BINARY, REQUESTS, SOCKET, connect, file, one_disk, ram};

/// The topology keys for `count` cores.
fn cores(count: usize, poll: &str) -> Result<String> {
    let allowed = rig::cpu::allowed()?;
    let chosen = allowed.rchunks_exact(count).next();
    let chosen = chosen.with_context(|| format!("it needs {count} CPUs"))?;
    Ok(format!("cores = {chosen:?}\npoll = '{poll}'\n"))
}

/// On a RAM disk, which completes at once, and on a file, which completes later.
fn verify_on_cores(count: usize, poll: &str, options: Options) {
    let Some(cores) = require(cores(count, poll)) else { return };
    let Some(dir) = require(rig::disk_dir()) else { return };
    for bdev in [ram(), file(&dir.path().join("disk.raw"), true)] {
        let daemon = Daemon::start(BINARY, &format!("{cores}{}", one_disk(&bdev))).unwrap();
        connect(&daemon, SOCKET, options).verify(2, REQUESTS / 2).unwrap();
    }
}

fn client(queues: usize, depth: usize, notify: Notify) -> Options {
    Options { queues, depth, notify, ..Options::default() }
}

#[test]
fn an_adaptive_core_interrupts_a_sleeping_client() {
    verify_on_cores(1, "adaptive", client(1, 32, Notify::Eventfd));
}

#[test]
fn no_interrupt_is_lost_when_no_later_request_would_hide_it() {
    verify_on_cores(1, "adaptive", client(1, 1, Notify::Eventfd));
}

#[test]
fn a_busy_core_serves_a_polling_client() {
    verify_on_cores(1, "busy", client(1, 32, Notify::Poll));
}

#[test]
fn a_busy_core_interrupts_a_sleeping_client() {
    verify_on_cores(1, "busy", client(1, 32, Notify::Eventfd));
}

#[test]
fn a_client_may_keep_its_ring_full() {
    verify_on_cores(1, "adaptive", client(1, 128, Notify::Eventfd));
}

#[test]
fn queues_on_two_adaptive_cores_serve_a_polling_client() {
    verify_on_cores(2, "adaptive", client(4, 8, Notify::Poll));
}

#[test]
fn queues_on_two_adaptive_cores_interrupt_a_sleeping_client() {
    verify_on_cores(2, "adaptive", client(4, 8, Notify::Eventfd));
}

#[test]
fn queues_on_two_busy_cores_interrupt_a_sleeping_client() {
    verify_on_cores(2, "busy", client(4, 8, Notify::Eventfd));
}

#[test]
fn a_kick_wakes_the_core_at_every_stage_of_falling_asleep() {
    let daemon = Daemon::start(BINARY, &one_disk(&ram())).unwrap();
    let one_block = Options { span: 512, ..client(1, 1, Notify::Eventfd) };
    let mut disk = connect(&daemon, SOCKET, one_block);
    // The pauses grow by 1% from a microsecond to 20 ms, across any idle window.
    for step in 0..1000 {
        std::thread::sleep(Duration::from_micros(1).mul_f64(1.01f64.powi(step)));
        let seed = step.unsigned_abs().into();
        disk.fill(seed).unwrap();
        disk.check(seed).unwrap();
    }
}

#[test]
fn many_devices_on_one_core_all_progress() {
    const DEVICES: usize = 24;
    let mut topology = format!("version = 1\n{}", cores(1, "adaptive").unwrap());
    for n in 0..DEVICES {
        let bdev = ["kind = 'ram'".into(), format!("kind = 'file', path = '{n}.raw'")];
        topology += &format!(
            "bdev.disk{n} = {{ {}, size = '1MiB' }}
             blk.vd{n} = {{ bdev = 'disk{n}', socket = '{n}.sock' }}\n",
            bdev[n % 2]
        );
    }
    let daemon = Daemon::start(BINARY, &topology).unwrap();

    // Every client keeps the core busy until the last one is through, so a
    // starved device cannot catch up once the others have left.
    let waiting = AtomicUsize::new(DEVICES);
    let work = |n: usize| {
        let options = client(1, 8, Notify::Eventfd);
        let first = rig::blk::Checker::connect(&daemon.path(format!("{n}.sock")), options)
            .and_then(|mut disk| disk.verify(n as u64, 300).map(|_| disk));
        waiting.fetch_sub(1, Ordering::Relaxed);
        let mut disk = first.unwrap();
        while waiting.load(Ordering::Relaxed) > 0 {
            disk.verify(n as u64, 50).unwrap();
        }
    };
    std::thread::scope(|scope| {
        for n in 0..DEVICES {
            scope.spawn(move || work(n));
        }
    });
}
