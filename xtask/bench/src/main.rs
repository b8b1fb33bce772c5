//! Compares the daemon with its peers.
//!
//! A virtual machine's speed can change threefold within seconds, as its host
//! moves its CPUs. So product and peer take short turns, and only the ratio within
//! each pair of turns counts. A suite is a list of such [`Comparison`]s, or of experiments.

mod blk;
mod cpus;
mod crypto;
mod disk;
mod disks;
mod experiment;
mod fair;
mod front_end;
mod generator;
mod growth;
mod lvol;
mod net;
mod pairs;
mod papers;
mod raid;
mod report;
mod scsi;
mod suite;
mod tunnel;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rig::Daemon;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use xtask::cargo;

use self::cpus::{Cpus, Lane};
use self::pairs::{Pair, Schedule};
use self::report::{Line, Origin, Outcome};
use self::suite::Suite;

/// Compares the daemon with its peers, in alternating runs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The suite to run [default: all]
    suite: Option<Suite>,
    /// Fewer runs
    #[arg(long)]
    quick: bool,
    /// Print one JSON line per comparison or experiment, instead of tables
    #[arg(long)]
    json: bool,
    /// Print the tables in Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also draw SVG charts into this folder
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
    /// Measure nothing, and report these files of saved --json lines
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["suite", "quick", "only", "json", "daemon"])]
    from: Vec<PathBuf>,
    /// Run only the comparisons and experiments whose names contain one of these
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

/// The options of every comparison and experiment.
#[derive(Clone)]
struct Bench {
    daemon: PathBuf,
    backend_cpu: usize,
    client_cpu: usize,
    cpus: Cpus,
    schedule: Schedule,
}

impl Bench {
    /// The product on the back end's CPU, serving `resources`.
    fn start(&self, resources: &str) -> Result<Daemon> {
        start_on(Daemon::new(&self.daemon)?, &[self.backend_cpu], resources)
    }
}

/// Has `daemon` serve `resources` on `cores`. Its other threads share the first of them.
fn start_on(mut daemon: Daemon, cores: &[usize], resources: &str) -> Result<Daemon> {
    let first = cores[0];
    daemon.configure(move |command| rig::cpu::confine(command, first));
    daemon.run(&format!("cores = {cores:?}\n{resources}"))?;
    Ok(daemon)
}

/// A process's resident memory, without files, RAM disks and guests.
fn anonymous_kib(pid: u32) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    Ok(line.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?)
}

type Measure = Box<dyn Fn(&Bench) -> Result<Vec<Pair>>>;

/// One line of the report.
struct Comparison {
    name: String,
    /// The peer that the product is compared with.
    against: &'static str,
    /// The unit of both sides' own figures.
    unit: &'static str,
    /// The least ratio that is acceptable.
    floor: f64,
    /// The ratio hoped for.
    goal: f64,
    measure: Measure,
}

fn main() -> ExitCode {
    let outcome = run(&Options::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    let (lines, failed) =
        if options.from.is_empty() { measure(options)? } else { (report::read(&options.from)?, 0) };
    if !options.json {
        print!(
            "{}",
            if options.markdown { report::markdown(&lines) } else { report::plain(&lines) }
        );
    }
    if let Some(dir) = &options.charts {
        report::draw(&lines, dir)?;
    }
    ensure!(failed == 0, "{failed} of {} measurements could not be made", failed + lines.len());
    Ok(())
}

/// The results, and how many more could not be had.
fn measure(options: &Options) -> Result<(Vec<Line>, usize)> {
    let chosen = suite::choose(options)?;
    let cpus = Cpus::new(&rig::cpu::allowed()?, options.backend_cpu, options.client_cpu)?;
    // Each of hundreds of guests has a few descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let daemon = options.daemon.clone().map_or_else(|| cargo::build_release("vhost-target"), Ok)?;
    let schedule = if options.quick { Schedule::QUICK } else { Schedule::FULL };
    let Lane { core: backend_cpu, client: client_cpu } = cpus.paired(1)[0];
    let bench =
        Bench { daemon: std::path::absolute(daemon)?, backend_cpu, client_cpu, cpus, schedule };
    eprintln!("back end on CPU {backend_cpu}, client on CPU {client_cpu}");

    let (mut lines, mut failed) = (Vec::new(), 0);
    for (suite, item) in &chosen {
        eprint!("{} ", item.name());
        let outcome = match item.run(&bench) {
            Ok(outcome) => outcome,
            Err(error) => {
                eprintln!(" failed: {error:#}");
                failed += 1;
                continue;
            }
        };
        match &outcome {
            Outcome::Comparison(row) => eprintln!(" {:.2}", row.ratio),
            Outcome::Experiment(matrix) => eprintln!(" {} points", matrix.points.len()),
        }
        let origin =
            Origin::find(suite.words(options), options.quick, &bench.daemon, suite.peers())?;
        let line = Line { outcome, origin };
        if options.json {
            println!("{}", serde_json::to_string(&line)?);
        }
        lines.push(line);
    }
    Ok((lines, failed))
}
