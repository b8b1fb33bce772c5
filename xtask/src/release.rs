//! Builds the released daemon from the repository's history, for the tests of upgrades.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rig::Release;

use crate::{cargo, setup};

/// The release optimises these crates for its own long tests. Ours move only a few MiB through
/// it, which takes less time than optimising would.
const UNOPTIMISED: [&str; 7] =
    ["bdev", "executor", "guest-mem", "lvol", "pmem-raid", "virtq", "vswitch"];

/// Builds the release's binary, unless it is in the cache or [`Release::VARIABLE`] names one.
pub fn provide() -> Result<()> {
    Release::provide(build).map(drop)
}

fn build(binary: &Path) -> Result<()> {
    find_commit()?;
    let source = tempfile::tempdir()?;
    let archive = source.path().join("source.tar");
    let mut export = git(&["archive", Release::COMMIT, "--output"]);
    export.arg(&archive);
    setup::run(export)?;
    let mut unpack = Command::new("tar");
    unpack.arg("--extract").arg("--file").arg(&archive).current_dir(&source);
    setup::run(unpack)?;

    // Not the workspace's target directory: there cargo would take the release's crates for ours,
    // since their names, versions and relative paths are the same.
    let target = source.path().join("target");
    let mut build = cargo::command();
    build.args(["build", "--quiet", "--locked", "--bin", "vhost-target", "--manifest-path"]);
    build.arg(source.path().join("Cargo.toml")).arg("--target-dir").arg(&target);
    build.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_DEBUG", "0");
    for name in UNOPTIMISED {
        build.args(["--config", &format!("profile.dev.package.{name}.opt-level=0")]);
    }
    setup::run(build)?;
    fs::copy(target.join("debug/vhost-target"), binary).context("keeping the release's binary")?;
    Ok(())
}

/// Fetches the released commit if the history lacks it, as a shallow clone does.
fn find_commit() -> Result<()> {
    let has_commit = || {
        let found = git(&["cat-file", "-e", Release::COMMIT]).output();
        found.is_ok_and(|found| found.status.success())
    };
    let fetch_from = |remote: &str| {
        // A server may refuse a commit by its id, and still give the whole history.
        [[remote, Release::COMMIT], ["--unshallow", remote]].iter().any(|what| {
            setup::run(git(&[&["fetch", "--quiet"], &what[..]].concat())).is_ok() && has_commit()
        })
    };
    let remotes = git(&["remote"]).output().context("starting git")?.stdout;
    anyhow::ensure!(
        has_commit() || String::from_utf8_lossy(&remotes).lines().any(fetch_from),
        "the released commit {} is neither in this repository's history nor on a remote of it, so \
         upgrades from the release cannot be tested; use a full clone, or set {} to its binary",
        Release::COMMIT,
        Release::VARIABLE
    );
    Ok(())
}

fn git(args: &[&str]) -> Command {
    let mut git = Command::new("git");
    git.current_dir(cargo::root()).args(args);
    git
}
