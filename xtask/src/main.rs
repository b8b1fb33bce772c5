//! Runs the tests and benchmarks: `cargo xtask --help`.

mod dist;
mod emulate;
mod fuzz;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use xtask::{cargo, setup};

/// Tests and benchmarks vhost-target.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install and fetch what the tests need
    Setup,
    /// Set up, then run every test; one that cannot run fails
    Test {
        /// Passed on to `cargo test`, such as `--test guest` or part of a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Set up, then run only the crypto tests under emulated older processors
    Emulate,
    /// Set up, then crash and upgrade the daemon under a busy guest, many times over
    Soak {
        /// How often to do each
        #[arg(long, default_value_t = 300)]
        rounds: u32,
    },
    /// Feed the parsers coverage-guided input
    Fuzz(fuzz::Options),
    /// Compare the daemon with its peers, in alternating runs
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Make a Debian package
    Dist(dist::Options),
    /// Install into a scratch folder, and serve a disk from there as an ordinary user
    #[command(subcommand)]
    TryInstall(dist::trial::Source),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Setup => setup::everything(),
        Task::Test { arguments } => test(&arguments),
        Task::Emulate => setup::everything().and_then(|()| emulate::older_processors()),
        Task::Soak { rounds } => soak(rounds),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Bench { arguments } => bench(&arguments),
        Task::Dist(options) => dist::run(options),
        Task::TryInstall(source) => dist::trial::run(&source),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn test(arguments: &[OsString]) -> Result<()> {
    setup::run(test_command(arguments)?)?;
    if !arguments.is_empty() {
        return Ok(());
    }
    // The tests have built the daemon beside this program.
    let binary = std::env::current_exe()?.with_file_name("vhost-target");
    dist::trial::run(&dist::trial::Source::Deb { binary })?;
    emulate::older_processors()
}

/// The load generators are part of that program, and must not be the limit.
fn bench(arguments: &[OsString]) -> Result<()> {
    Err(Command::new(cargo::build_release("bench")?).args(arguments).exec().into())
}

fn soak(rounds: u32) -> Result<()> {
    let mut command = test_command(&["--test", "guest", "endurance"].map(OsString::from))?;
    command.env("VHOST_TARGET_SOAK_ROUNDS", rounds.to_string());
    setup::run(command)
}

fn test_command(arguments: &[OsString]) -> Result<Command> {
    setup::everything()?;
    let mut command = cargo::command();
    command.args(["test", "--workspace", "--all-features", "--no-fail-fast"]).args(arguments);
    // With CI set, a test that lacks something fails instead of skipping.
    command.env("CI", "true");
    Ok(command)
}
