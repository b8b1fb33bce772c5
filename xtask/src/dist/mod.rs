//! `cargo xtask dist`: a Debian package.

pub(crate) mod trial;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use rig::Process;

use xtask::{cargo, setup};

const NAME: &str = "vhost-target";
const UNIT: &str = "lib/systemd/system/vhost-target.service";
const DOCS: &str = "usr/share/doc/vhost-target";
const TOPOLOGY: &str = "etc/vhost-target/topology.toml";
const SCHEMA: &str = "usr/share/vhost-target/topology.schema.json";

/// The dependencies that `dpkg-shlibdeps` cannot see: the programs that the maintainer scripts call.
const DEPENDS: &str = "init-system-helpers, systemd | systemd-sysusers";

/// From the workspace, to the package, with this mode.
const FILES: &[(&str, &str, &str)] = &[
    ("packaging/vhost-target.service", UNIT, "644"),
    ("packaging/sysusers.conf", "usr/lib/sysusers.d/vhost-target.conf", "644"),
    ("packaging/topology.toml", TOPOLOGY, "644"),
    ("packaging/postinst.sh", "DEBIAN/postinst", "755"),
    ("packaging/prerm.sh", "DEBIAN/prerm", "755"),
    ("packaging/postrm.sh", "DEBIAN/postrm", "755"),
    ("LICENSE", "usr/share/doc/vhost-target/copyright", "644"),
    ("README.md", "usr/share/doc/vhost-target/README.md", "644"),
    ("CHANGELOG.md", "usr/share/doc/vhost-target/CHANGELOG.md", "644"),
];

/// The commands whose output goes into the package, and where it goes.
const PRINTED: &[(&[&str], &str)] = &[
    (&["schema"], SCHEMA),
    (&["completions", "bash"], "usr/share/bash-completion/completions/vhost-target"),
    (&["completions", "zsh"], "usr/share/zsh/vendor-completions/_vhost-target"),
    (&["completions", "fish"], "usr/share/fish/vendor_completions.d/vhost-target.fish"),
];

const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub(crate) struct Options {
    /// Package this build, and make none for release
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Where the package goes [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(crate) fn run(Options { binary, out }: Options) -> Result<()> {
    let binary = binary.map_or_else(|| cargo::build_release(NAME), Ok)?;
    let out = out.unwrap_or_else(|| workspace().join("target/dist"));
    println!("{}", package(&binary, &out)?.display());
    Ok(())
}

fn workspace() -> &'static Path {
    let own = Path::new(env!("CARGO_MANIFEST_DIR"));
    own.parent().unwrap_or(own)
}

/// The standard output of a program that must succeed.
fn output<A: AsRef<OsStr>>(
    dir: &Path,
    program: impl AsRef<OsStr>,
    args: impl IntoIterator<Item = A>,
) -> Result<String> {
    let mut command = Command::new(program);
    command.args(args).current_dir(dir);
    Process::stdout_of(command, COMMAND_TIMEOUT)
}

/// Makes the package of `binary` in `out`, and returns its path.
fn package(binary: &Path, out: &Path) -> Result<PathBuf> {
    let binary = binary.canonicalize().with_context(|| format!("finding {}", binary.display()))?;
    for (program, package) in [("strip", "binutils"), ("dpkg-shlibdeps", "dpkg-dev")] {
        setup::program(program, package)?;
    }
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("debian").join(NAME);
    fs::create_dir_all(&root)?;
    let program = lay_out(&binary, &root)?;

    // `dpkg-shlibdeps` wants to be in a source package, and reads nothing of it.
    fs::write(scratch.path().join("debian/control"), "")?;
    let libraries = output(scratch.path(), "dpkg-shlibdeps", [Path::new("-O"), &program])?;
    let libraries =
        libraries.trim().strip_prefix("shlibs:Depends=").map(|list| format!("{list}, "));
    let version = output(&root, &program, ["--version"])?;
    // To dpkg, what comes before a release has a tilde.
    let version = version.split_whitespace().last().context("no version")?.replace('-', "~");
    let architecture = output(&root, "dpkg", ["--print-architecture"])?.trim().to_owned();
    let usage = output(&root, "du", ["--summarize", "--apparent-size", "-k", "."])?;
    let control = format!(
        "{}Version: {version}\nArchitecture: {architecture}\nInstalled-Size: {}\n\
         Depends: {}{DEPENDS}\n",
        include_str!("../../../packaging/control"),
        usage.split_whitespace().next().unwrap_or("0"),
        libraries.unwrap_or_default(),
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    fs::write(root.join("DEBIAN/conffiles"), format!("/{TOPOLOGY}\n"))?;
    let sums = output(&root, "find", "lib usr -type f -exec md5sum {} +".split(' '))?;
    fs::write(root.join("DEBIAN/md5sums"), sums)?;
    // Whatever our umask.
    output(&root, "chmod", ["-R", "u=rwX,go=rX", "."])?;

    fs::create_dir_all(out).with_context(|| format!("making {}", out.display()))?;
    let package = out.canonicalize()?.join(format!("{NAME}_{version}_{architecture}.deb"));
    let build = ["--root-owner-group", "-Zgzip", "-z6", "--build", "."].map(Path::new);
    output(&root, "dpkg-deb", build.into_iter().chain([&*package]))?;
    Ok(package)
}

/// Puts the package's files under `root`, and returns the program's path there.
fn lay_out(binary: &Path, root: &Path) -> Result<PathBuf> {
    let install = |options: &[&str], from: &Path, to: &Path| {
        let options = ["-D"].iter().chain(options).map(Path::new);
        output(root, "install", options.chain([from, to]))
    };
    let program = root.join("usr/bin").join(NAME);
    install(&["--strip"], binary, &program)?;
    for (from, to, mode) in FILES {
        install(&["-m", mode], &workspace().join(from), Path::new(to))?;
    }
    for folder in ["docs", "examples"] {
        output(root, "cp", [Path::new("-R"), &workspace().join(folder), Path::new(DOCS)])?;
    }
    for (args, to) in PRINTED {
        let to = root.join(to);
        fs::create_dir_all(to.parent().unwrap_or(root))?;
        fs::write(to, output(root, &program, *args)?)?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    output(&pages, &program, ["manual", "."])?;
    output(&pages, "gzip", ["-9", "--no-name", "--recursive", "."])?;
    Ok(program)
}
