//! Compares the daemon with its peers.
//!
//! A virtual machine's speed can change threefold within seconds, as its host
//! moves its CPUs. So product and peer take short turns, and only the ratio within
//! each pair of turns counts. A suite is a list of [`Comparison`]s.

mod blk;
mod crypto;
mod fair;
mod front_end;
mod lvol;
mod net;
mod pairs;
mod raid;
mod report;
mod scsi;
mod tunnel;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::pairs::{Pair, Schedule};
use self::report::Row;
use crate::cargo;

#[derive(Args)]
pub(crate) struct Options {
    /// The suite to run [default: all]
    suite: Option<Suite>,
    /// Fewer runs
    #[arg(long)]
    quick: bool,
    /// Print one JSON line per comparison, instead of a table
    #[arg(long)]
    json: bool,
    /// Run only the comparisons whose names contain one of these
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// The back end's CPU [default: the last in the affinity mask]
    #[arg(long, value_name = "CPU")]
    backend_cpu: Option<usize>,
    /// The client's CPU [default: the first other one]
    #[arg(long, value_name = "CPU")]
    client_cpu: Option<usize>,
    /// Measure this vhost-target binary, instead of building one
    #[arg(long, value_name = "PATH")]
    daemon: Option<PathBuf>,
    #[command(flatten)]
    peer: blk::PeerOptions,
    #[command(flatten)]
    crypto: crypto::Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// vhost-user-blk: 4 KiB random I/O on one core, and the cost of idling
    Blk,
    /// What a VM keeps of its rate beside a neighbour at full load on its core
    Fair,
    /// Volumes and splits against their base, first writes, and opening a large pool
    Lvol,
    /// mbuf-crypto on one core, against intel-ipsec-mb, OpenSSL and RustCrypto
    Crypto,
    /// Arrays on mapped memory, against memcpy, libpmem, ISA-L and one another
    Raid,
    /// The nbd and rbd bdevs, against qemu-storage-daemon on the same server
    Remote,
    /// vhost-user-scsi, against vhost-user-blk under the same load
    Scsi,
    /// The switch: frames through one core, beside OVS-DPDK and DPDK's vhost library
    Net,
    /// Tunnels: VXLAN beside Linux's own, and sealing ESP in bursts
    Tunnel,
}

impl Suite {
    fn comparisons(self, options: &Options) -> Vec<Comparison> {
        match self {
            Self::Blk => blk::comparisons(&options.peer),
            Self::Fair => fair::comparisons(),
            Self::Lvol => lvol::comparisons(),
            Self::Crypto => crypto::comparisons(&options.crypto),
            Self::Raid => raid::comparisons(),
            Self::Remote => blk::remote::comparisons(),
            Self::Scsi => scsi::comparisons(),
            Self::Net => net::comparisons(),
            Self::Tunnel => tunnel::comparisons(),
        }
    }
}

/// What every comparison is given.
struct Bench {
    daemon: PathBuf,
    backend_cpu: usize,
    client_cpu: usize,
    schedule: Schedule,
}

type Measure = Box<dyn Fn(&Bench) -> Result<Vec<Pair>>>;

/// One line of the report.
struct Comparison {
    name: String,
    /// What the product is compared with.
    against: &'static str,
    /// The unit of both sides' own figures.
    unit: &'static str,
    /// The least ratio that is acceptable.
    floor: f64,
    /// The ratio hoped for.
    goal: f64,
    measure: Measure,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let comparisons = choose(options)?;
    let (backend_cpu, client_cpu) = cpus(options)?;
    if cfg!(debug_assertions) {
        // The load generator is part of this program, and must not be the limit.
        let optimised = cargo::build_release("xtask")?;
        ensure!(optimised != std::env::current_exe()?, "release builds have debug assertions on");
        return Err(Command::new(optimised).args(std::env::args_os().skip(1)).exec().into());
    }
    let daemon = options.daemon.clone().map_or_else(|| cargo::build_release("vhost-target"), Ok)?;
    let schedule = if options.quick { Schedule::QUICK } else { Schedule::FULL };
    let bench = Bench { daemon, backend_cpu, client_cpu, schedule };
    eprintln!("back end on CPU {backend_cpu}, client on CPU {client_cpu}");

    let (mut rows, mut failed) = (Vec::new(), 0);
    for comparison in &comparisons {
        eprint!("{} ", comparison.name);
        match (comparison.measure)(&bench) {
            Ok(pairs) => {
                let row = Row::new(comparison, &pairs);
                eprintln!(" {:.2}", row.ratio);
                if options.json {
                    println!("{}", serde_json::to_string(&row)?);
                }
                rows.push(row);
            }
            Err(error) => {
                eprintln!(" failed: {error:#}");
                failed += 1;
            }
        }
    }
    if !options.json {
        print!("{}", report::table(&rows));
    }
    ensure!(failed == 0, "{failed} of {} comparisons could not be made", comparisons.len());
    Ok(())
}

fn choose(options: &Options) -> Result<Vec<Comparison>> {
    let suites =
        if options.suite.is_some() { options.suite.as_slice() } else { Suite::value_variants() };
    let mut all: Vec<_> = suites.iter().flat_map(|suite| suite.comparisons(options)).collect();
    let names: Vec<_> = all.iter().map(|comparison| comparison.name.as_str()).collect();
    for wanted in &options.only {
        let known = names.iter().any(|name| name.contains(wanted));
        ensure!(known, "no comparison is named like {wanted:?}; there are {}", names.join(", "));
    }
    if !options.only.is_empty() {
        all.retain(|comparison| options.only.iter().any(|part| comparison.name.contains(part)));
    }
    Ok(all)
}

/// The back end's CPU and the client's.
fn cpus(options: &Options) -> Result<(usize, usize)> {
    let allowed = rig::cpu::allowed()?;
    let besides =
        |taken: Option<usize>| allowed.iter().copied().filter(move |&cpu| Some(cpu) != taken);
    let backend = options.backend_cpu.or(besides(options.client_cpu).next_back());
    let client = options.client_cpu.or(besides(backend).next());
    backend
        .zip(client)
        .filter(|(a, b)| a != b && allowed.contains(a) && allowed.contains(b))
        .with_context(|| {
            format!("back end and client each need a CPU of their own from {allowed:?}")
        })
}
