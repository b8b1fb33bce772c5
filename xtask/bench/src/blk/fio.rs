//! What a file can do with no back end in the way: fio, on the back end's core.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rig::{Process, WAIT_TIMEOUT, cpu};

use super::{Bench, REQUEST_LEN, Workload};

pub(super) fn iops(bench: &Bench, image: &Path, work: Workload) -> Result<f64> {
    let direction = work.direction.name();
    let mut fio = Command::new(rig::program("fio")?);
    fio.args(["--name=limit", "--ioengine=io_uring", "--direct=1", "--time_based", "--thread"]);
    // No record of blocks visited and no latencies, as either would slow it.
    fio.args(["--norandommap", "--randrepeat=0", "--gtod_reduce=1", "--output-format=json"]);
    fio.args([
        format!("--filename={}", image.display().to_string().replace(':', "\\:")),
        format!("--rw=rand{direction}"),
        format!("--bs={REQUEST_LEN}"),
        format!("--iodepth={}", work.depth),
        format!("--ramp_time={}ms", bench.schedule.warmup.as_millis()),
        format!("--runtime={}ms", bench.schedule.length.as_millis()),
    ]);
    cpu::confine(&mut fio, bench.backend_cpu);

    let printed = Process::stdout_of(fio, WAIT_TIMEOUT)?;
    // Notices can precede the report.
    let report: serde_json::Value =
        serde_json::from_str(&printed[printed.find('{').unwrap_or(0)..])?;
    let iops = report["jobs"][0][direction]["iops"].as_f64().filter(|&iops| iops > 0.0);
    iops.with_context(|| format!("fio reported no {direction}s:\n{printed}"))
}
