//! How long clients wait during an upgrade.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rig::blk::{Checker, Fleet, Options};
use rig::{Daemon, cpu};

use super::{Bench, Comparison, Pair};

const DEVICES: usize = 72;
const LIMIT_MS: f64 = 100.0;

/// The old process takes a moment to end, and the new to find its pages.
const AFTERMATH: Duration = Duration::from_millis(200);

pub(super) fn comparisons() -> [Comparison; 2] {
    let pause = |name: &str, base: &'static str, disk: fn(usize) -> String| Comparison {
        name: name.into(),
        against: "the limit",
        unit: "ms",
        floor: 1.0,
        goal: 10.0,
        measure: Box::new(move |bench| {
            cpu::run_on(bench.client_cpu, || measure(bench, base, disk))
        }),
    };
    [
        pause("upgrade-splits", "", |n| {
            format!("kind = 'split', base = 'ram', offset = '{}M', size = '4M'", 4 * n)
        }),
        pause("upgrade-volumes", "pool.main.base = 'ram'", |_| {
            "kind = 'lvol', pool = 'main', size = '4M'".into()
        }),
    ]
}

/// Both daemons have only the one CPU, for all of their threads.
fn measure(bench: &Bench, base: &str, disk: fn(usize) -> String) -> Result<Vec<Pair>> {
    let mut topology = format!("bdev.ram = {{ kind = 'ram', size = '1G' }}\n{base}\n");
    for n in 0..DEVICES {
        topology += &format!(
            "bdev.{n} = {{ {} }}\nblk.{n} = {{ bdev = '{n}', socket = '{n}.sock' }}\n",
            disk(n)
        );
    }
    let daemon = bench.start(&topology)?;
    let sockets: Vec<_> = (0..DEVICES).map(|n| daemon.path(format!("{n}.sock"))).collect();
    for socket in &sockets {
        Checker::connect(socket, Options::default())?.fill(1)?;
    }
    let mut fleet = Fleet::connect(&sockets, Options { depth: 4, ..Options::default() })?;
    fleet.read_for(bench.schedule.warmup)?;
    let run = |_| Ok(Pair::of_cost(upgrade(&daemon, &mut fleet)?.as_secs_f64() * 1e3, LIMIT_MS));
    bench.schedule.rounds().map(run).collect()
}

/// By RPC, since a command's process would take the client's CPU.
fn upgrade(daemon: &Daemon, fleet: &mut Fleet) -> Result<Duration> {
    let mut control = UnixStream::connect(daemon.control_socket())?;
    control.write_all(br#"{"jsonrpc":"2.0","id":1,"method":"upgrade"}"#)?;
    control.set_nonblocking(true)?;
    let (mut reply, mut answered) = ([0; 1024], None::<Instant>);
    fleet.longest_gap(|| match answered {
        Some(time) => Ok(time.elapsed() < AFTERMATH),
        None => match control.read(&mut reply) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(true),
            len => {
                let reply = String::from_utf8_lossy(&reply[..len?]);
                ensure!(reply.contains("pause_us"), "the upgrade failed: {reply}");
                answered = Some(Instant::now());
                Ok(true)
            }
        },
    })
}
