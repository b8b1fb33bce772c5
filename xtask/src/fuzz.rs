//! Builds the package `fuzz` with coverage counters, and runs its targets.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use xtask::{cargo, setup};

const TARGETS: [&str; 6] = ["vhost-user", "rings", "scsi", "frames", "metadata", "rpc"];

/// The compiler flags that libFuzzer needs. Without a sanitizer, stable Rust has it all.
const FLAGS: &str = "--cfg fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The target; each in turn by default
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long to run each
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Only run this input
    #[arg(long, value_name = "FILE", requires = "target")]
    replay: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let folder = std::env::current_exe()?.with_file_name("../fuzz");
    for target in options.target.as_deref().map_or(TARGETS.to_vec(), |target| vec![target]) {
        let corpus = folder.join(target);
        fs::create_dir_all(&corpus)?;
        let corpus = corpus.canonicalize()?;
        let mut command = cargo::command();
        // Naming the platform keeps the flags from build scripts, and the build apart from others.
        command.args(["run", "--package", "fuzz", "--target", "host-tuple", "--"]);
        command.env("RUSTFLAGS", FLAGS).env("FUZZ_TARGET", target).env("FUZZ_SEEDS", &corpus);
        command.args(["-timeout=60", "-max_len=4096", "-print_final_stats=1"]);
        command.arg(format!("-max_total_time={}", options.seconds));
        command.arg(format!("-artifact_prefix={}-", corpus.display()));
        command.arg(std::path::absolute(options.replay.as_ref().unwrap_or(&corpus))?);
        setup::run(command)?;
    }
    Ok(())
}
