//! Installs outside the checkout, and has what was installed serve a disk as an ordinary user.
//!
//! Everything goes into a scratch folder, so the machine is left as it was.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use rig::blk::{Checker, Options};
use rig::{Daemon, Process};
use rustix::process::geteuid;

use super::{COMMAND_TIMEOUT, DOCS, NAME, SCHEMA, TOPOLOGY, UNIT, output, package, workspace};
use xtask::{cargo, setup};

const NOBODY: u32 = 65534;

/// The most that `systemd-analyze security` may give the unit, out of 100. One that is not hardened
/// at all gets 96.
const MAX_EXPOSURE: u8 = 30;

#[derive(Subcommand)]
pub(crate) enum Source {
    /// From a package, as `dist` makes it
    Deb {
        /// The build to package
        binary: PathBuf,
    },
    /// With `cargo install --git` from this repository's last commit, and with `--path`
    Cargo {
        /// Passed on to `cargo install`, such as `--debug --target-dir DIR`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

pub(crate) fn run(source: &Source) -> Result<()> {
    let scratch = rig::scratch_dir()?;
    fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
    match source {
        Source::Deb { binary } => from_package(binary, scratch.path()),
        Source::Cargo { arguments } => from_cargo(arguments, scratch.path()),
    }
}

fn from_cargo(arguments: &[String], scratch: &Path) -> Result<()> {
    let url = format!("file://{}", workspace().display());
    let ways: [&[&str]; 2] = [&["--git", &url, NAME], &["--path", "crates/vhost-target"]];
    for way in ways {
        let root = scratch.join(way[0].trim_start_matches('-'));
        let mut install = cargo::command();
        install.args(["install", "--locked", "--root"]).arg(&root).args(way).args(arguments);
        setup::run(install)?;
        serve(&root.join("bin").join(NAME), &workspace().join("examples"))?;
        eprintln!("installed with {}, it serves a disk", way[0]);
    }
    Ok(())
}

fn from_package(binary: &Path, scratch: &Path) -> Result<()> {
    let (package, root) = (package(binary, scratch)?, scratch.join("root"));
    output(scratch, "dpkg-deb", [Path::new("--raw-extract"), &package, &root])?;
    output(&root, "md5sum", ["--check", "--quiet", "DEBIAN/md5sums"])?;
    let program = root.join("usr/bin").join(NAME);
    output(&root, &program, ["check", TOPOLOGY])?;
    serde_json::from_slice::<serde_json::Value>(&fs::read(root.join(SCHEMA))?)?;

    let page = output(&root, "gzip", ["-dc", "usr/share/man/man1/vhost-target.1.gz"])?;
    ensure!(page.contains(".TH vhost-target 1") && page.contains("doctor"), "man page:\n{page}");
    let complete = "source usr/share/bash-completion/completions/vhost-target
        COMP_WORDS=(vhost-target doc) COMP_CWORD=1
        $(complete -p vhost-target | grep -o '_vhost[^ ]*') vhost-target doc vhost-target
        echo \"${COMPREPLY[*]}\"";
    let offered = output(&root, "bash", ["-c", complete])?;
    ensure!(offered == "doctor\n", "bash completes `doc` as {offered:?}");

    check_unit(&root, &program)?;
    serve(&program, &root.join(DOCS).join("examples"))?;
    eprintln!("unpacked from {}, it serves a disk", package.display());
    Ok(())
}

fn check_unit(root: &Path, program: &Path) -> Result<()> {
    setup::program("systemd-analyze", "systemd")?;
    let unit = fs::read_to_string(root.join(UNIT))?;
    // `verify` looks for the program where the unit says.
    let moved = root.join("vhost-target.service");
    fs::write(&moved, unit.replace("/usr/bin/vhost-target", &program.to_string_lossy()))?;
    let mut verify = Command::new("systemd-analyze");
    verify.args(["verify", "--man=no"]).arg(&moved);
    let verdict = Process::output(verify, COMMAND_TIMEOUT)?;
    // A key that it does not know is only a warning.
    let complaints = String::from_utf8_lossy(&verdict.stderr);
    ensure!(verdict.status.success() && !complaints.contains(NAME), "the unit:\n{complaints}");
    let threshold = format!("--threshold={MAX_EXPOSURE}");
    let security = ["security", "--offline=true", &threshold].map(Path::new);
    output(root, "systemd-analyze", security.into_iter().chain([&*moved]))?;

    for line in unit.lines().filter(|line| line.starts_with("Exec")) {
        let words = line.split(' ').skip(1).chain(["--help"]);
        output(root, program, words).with_context(|| format!("the unit's {line}"))?;
    }
    Ok(())
}

/// Runs the first example with the default paths, in a home of its own.
fn serve(program: &Path, examples: &Path) -> Result<()> {
    let mut daemon = Daemon::new(program)?;
    let (home, user) = (daemon.dir().to_owned(), geteuid().is_root().then_some(NOBODY));
    chown(&home, user, user)?;
    daemon.use_default_paths();
    daemon.configure(move |command| {
        command.env_clear().env("HOME", &home).env("XDG_RUNTIME_DIR", &home);
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
    });
    daemon.run(&fs::read_to_string(examples.join("first-vm.toml"))?)?;
    ensure!(fs::metadata(format!("/proc/{}", daemon.pid()))?.uid() != 0, "it runs as root");
    let options = Options { span: 4 << 20, ..Options::default() };
    Checker::connect(&daemon.path("vda.sock"), options)?.verify(1, 200)?;
    daemon.cli(["doctor"])?;
    ensure!(daemon.terminate()?.success(), "it did not stop cleanly:\n{}", daemon.log());
    Ok(())
}
