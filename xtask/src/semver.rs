//! Holds the crates' public API against an earlier commit's, with cargo-semver-checks.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use xtask::{cargo, setup};

const TOOL: &str = "cargo-semver-checks";

/// A release reads only a few versions of rustdoc's JSON, so a later Rust may need a later one.
const VERSION: &str = "0.51.0";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The commit, tag or branch whose API must still be there
    rev: String,
    /// The crates to check; by default all that REV has
    #[arg(value_name = "CRATE")]
    crates: Vec<String>,
}

pub(crate) fn run(Options { rev, crates }: &Options) -> Result<()> {
    let commit = git(&["rev-parse", "--verify", "--end-of-options", &format!("{rev}^{{commit}}")])
        .with_context(|| format!("{rev:?} is no commit; `git log` and `git tag` list them"))?;
    let listed = git(&["ls-tree", "-d", "--name-only", &format!("{commit}:crates")])
        .with_context(|| format!("{rev:?} has no crates; give a later commit"))?;
    let earlier: Vec<_> = listed.lines().map(str::to_owned).collect();
    let chosen = if crates.is_empty() { &earlier } else { crates };
    for name in chosen {
        ensure!(
            earlier.contains(name),
            "{rev:?} has no crate {name:?}, only {}",
            earlier.join(", ")
        );
        let is_there = cargo::root().join("crates").join(name).join("Cargo.toml").exists();
        ensure!(is_there, "the crate {name:?} has been removed since {rev:?}");
    }
    let mut check = Command::new(tool()?);
    check.current_dir(cargo::root()).args(["semver-checks", "--baseline-rev", &commit]);
    // No change of version number excuses a break.
    check.args(["--release-type", "minor", "--all-features"]);
    // It passes over a crate with `publish = false` unless that is named.
    check.args(chosen.iter().flat_map(|name| ["--package", name]));
    setup::run(check)
}

fn git(args: &[&str]) -> Result<String> {
    let output = Command::new("git").current_dir(cargo::root()).args(args).output();
    let output = output.context("starting git")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn tool() -> Result<PathBuf> {
    let folder = rig::cached(&format!("{TOOL}-{VERSION}"), |folder| {
        let mut install = cargo::command();
        install.args(["install", "--locked", "--version", VERSION, TOOL, "--root"]).arg(folder);
        setup::run(install)
    })?;
    Ok(folder.join("bin").join(TOOL))
}
