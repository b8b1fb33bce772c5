//! Import and export against qemu-img, and `nbdcopy` from an export against nbdkit.

use std::fs;
use std::iter::once;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use rig::cpu;
use rig::remote::NbdServer;

use super::pool::Pool;
use super::qemu::Qemu;
use super::turns::{Turn, against_best, sync};
use super::{MIB, SPAN, mib, row};
use crate::pairs::Pair;
use crate::{Bench, Comparison};

/// qemu-img's defaults, and writing out of order with its most coroutines.
const CONVERSIONS: [&str; 2] = ["", "-W -m 16"];

/// nbdkit's default number of threads, and the number that suits one CPU.
const NBDKIT_THREADS: [&str; 2] = ["--threads=16", "--threads=1"];

const COPIED_LEN: usize = 2 * SPAN;

pub(super) fn comparisons() -> Vec<Comparison> {
    vec![
        row("import-qcow2", "qemu-img", "MiB/s", [1.0, 2.0], |bench| import(bench, "")),
        row("import-compressed", "qemu-img", "MiB/s", [1.0, 2.0], |bench| import(bench, "-c -W")),
        row("export-qcow2", "qemu-img", "MiB/s", [1.0, 2.0], export),
        row("nbdcopy-snapshot", "nbdkit", "MiB/s", [1.0, 1.5], |bench| nbdcopy(bench, "base")),
        row("nbdcopy-file", "nbdkit", "MiB/s", [1.0, 1.5], |bench| nbdcopy(bench, "file")),
    ]
}

/// The CPUs that each side has for a conversion.
fn both_cpus(bench: &Bench) -> [usize; 2] {
    [bench.backend_cpu, bench.client_cpu]
}

/// A raw image with a span's worth of data, in runs of 8 MiB with longer holes between them.
fn sparse_image(qemu: &Qemu) -> Result<PathBuf> {
    const RUN: usize = 8 * MIB;
    qemu.raw_image(4 * SPAN, (0..4 * SPAN).step_by(4 * RUN).map(|start| start..start + RUN))
}

/// Runs a command that moves `bytes` on the filesystem of `image`.
fn time(mut command: Command, image: &Path, bytes: usize) -> Result<Turn> {
    sync(image)?;
    // The rig would poll for the command's end, which is too coarse to time it by.
    let start = Instant::now();
    let output = command.output()?;
    let elapsed = start.elapsed();
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({})\n{errors}", output.status);
    Ok(Turn { rate: mib(bytes) / elapsed.as_secs_f64(), p99: None })
}

/// qemu-img flushes its result only with a cache mode such as this, and the product always does.
fn convert(bench: &Bench, qemu: &Qemu, options: &str, image: &Path) -> Result<Turn> {
    let (mut command, copy) =
        (qemu.img(&format!("convert -t writeback {options}")), qemu.new_path());
    command.args([image, &copy]);
    cpu::confine_to(&mut command, &both_cpus(bench));
    let turn = time(command, image, SPAN)?;
    fs::remove_file(copy)?;
    Ok(turn)
}

/// Each turn has a new pool, as each of qemu-img's has a new file.
fn import(bench: &Bench, qcow2_options: &str) -> Result<Vec<Pair>> {
    let qemu = Qemu::new(bench)?;
    let image = qemu.to_qcow2(&sparse_image(&qemu)?, qcow2_options)?;
    let ours = || {
        let pool = Pool::on_cpus(bench, &both_cpus(bench))?;
        let mut command = pool.backend().daemon()?.command(["image", "import"]);
        command.arg(&image).args(["base", "--format", "qcow2", "--snapshot"]);
        time(command, &image, SPAN)
    };
    against_best(bench, ours, &CONVERSIONS, |options| {
        convert(bench, &qemu, &format!("-f qcow2 -O raw {options}"), &image)
    })
}

fn export(bench: &Bench) -> Result<Vec<Pair>> {
    let (qemu, pool) = (Qemu::new(bench)?, Pool::on_cpus(bench, &both_cpus(bench))?);
    let image = sparse_image(&qemu)?;
    pool.import_base(&image)?;
    let ours = || {
        let (mut command, copy) =
            (pool.backend().daemon()?.command(["image", "export", "base"]), qemu.new_path());
        command.arg(&copy).args(["--format", "qcow2"]);
        let turn = pool.backend().awake(|| time(command, &image, SPAN))?;
        fs::remove_file(copy)?;
        Ok(turn)
    };
    against_best(bench, ours, &CONVERSIONS, |options| {
        convert(bench, &qemu, &format!("-f raw -O qcow2 {options}"), &image)
    })
}

/// Copies the disk `name` to nowhere: the snapshot `base`, or the `file` that it was imported from.
fn nbdcopy(bench: &Bench, name: &str) -> Result<Vec<Pair>> {
    xtask::setup::program("nbdkit", "nbdkit")?;
    xtask::setup::program("nbdcopy", "libnbd-bin")?;
    let (qemu, pool) = (Qemu::new(bench)?, Pool::new(bench)?);
    let image = qemu.raw_image(COPIED_LEN, once(0..COPIED_LEN))?;
    if name == "base" {
        pool.import_base(&image)?;
        pool.run("create export out --pool main --socket nbd.sock")?;
    } else {
        pool.run(&format!("create file {name} --path {} --read-only", image.display()))?;
        pool.run(&format!("create export out --bdev {name} --socket nbd.sock"))?;
    }
    let daemon = pool.backend().daemon()?;
    let mut peers = Vec::new();
    for (n, threads) in NBDKIT_THREADS.into_iter().enumerate() {
        let socket = daemon.path(format!("nbdkit-{n}.sock"));
        let args = [threads, "--readonly", "file", &image.to_string_lossy()];
        let confine = |command: &mut Command| cpu::confine(command, bench.backend_cpu);
        peers.push((NbdServer::nbdkit_with(&socket, args, confine)?, socket));
    }
    let copy = |socket: &Path| {
        let mut command = Command::new(rig::program("nbdcopy")?);
        command.args([&format!("nbd+unix:///{name}?socket={}", socket.display()), "null:"]);
        cpu::confine(&mut command, bench.client_cpu);
        time(command, &image, COPIED_LEN)
    };
    let ours = || pool.backend().awake(|| copy(&daemon.path("nbd.sock")));
    against_best(bench, ours, &peers, |(_, socket)| copy(socket))
}
