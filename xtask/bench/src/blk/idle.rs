//! What the daemon costs while a client is attached and does nothing.

use std::collections::HashSet;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use rig::blk::{Checker, Notify, Options};

use super::backend::{Backend, Storage};
use super::{Bench, Comparison, DISK_LEN, Pair};

pub(crate) const CPU_LIMIT_PERCENT: f64 = 1.0;
const MEMORY_LIMIT_MIB: f64 = 20.0;

type Probe = fn(&Bench, u32) -> Result<f64>;

pub(super) fn comparisons() -> [Comparison; 2] {
    let under = |name: &str, unit, limit, probe: Probe| Comparison {
        name: name.into(),
        against: "the limit",
        unit,
        floor: 1.0,
        goal: 1.0,
        measure: Box::new(move |bench| measure(bench, limit, probe)),
    };
    [
        under("idle-cpu", "%", CPU_LIMIT_PERCENT, cpu_percent),
        under("idle-memory", "MiB", MEMORY_LIMIT_MIB, overhead_mib),
    ]
}

fn measure(bench: &Bench, limit: f64, probe: Probe) -> Result<Vec<Pair>> {
    let product = Backend::product(bench, Storage::Ram)?;
    let pid = product.pid.context("the daemon has no process id")?;
    product.awake(|| {
        // As a VM would: interrupts on, and some work done before it falls silent.
        let options = Options { notify: Notify::Eventfd, ..product.options() };
        let mut client = Checker::connect(&product.socket, options)?;
        client.fill(1)?;
        let sample = |_| {
            std::thread::sleep(bench.schedule.warmup);
            Ok(Pair::of_cost(probe(bench, pid)?, limit))
        };
        bench.schedule.rounds().map(sample).collect()
    })
}

pub(crate) fn cpu_percent(bench: &Bench, pid: u32) -> Result<f64> {
    cpu_percent_during(pid, || {
        std::thread::sleep(bench.schedule.length * 2);
        Ok(())
    })
}

/// The share of one core that all the threads of `pid` use while `work` runs.
pub(crate) fn cpu_percent_during<T>(pid: u32, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let (start, before) = (Instant::now(), cpu_time(pid)?);
    work()?;
    Ok(100.0 * (cpu_time(pid)? - before).div_duration_f64(start.elapsed()))
}

/// The CPU time that all the threads of `pid` have used.
pub(crate) fn cpu_time(pid: u32) -> Result<std::time::Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value, through a valid pointer.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    anyhow::ensure!(is_read, "cannot read the CPU time of process {pid}");
    Ok(std::time::Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

/// Resident memory, less the full RAM disk and the client's own memory.
fn overhead_mib(_: &Bench, pid: u32) -> Result<f64> {
    let theirs = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    let resident = resident_besides_shared(&theirs, &fs::read_to_string("/proc/self/maps")?)?;
    let overhead = resident.checked_sub(DISK_LEN).context("the RAM disk is not all resident")?;
    Ok(overhead as f64 / f64::from(1 << 20))
}

/// The resident bytes in `smaps`, except those of memfds that are in `our_maps` too.
fn resident_besides_shared(smaps: &str, our_maps: &str) -> Result<usize> {
    // A mapping's line holds its range, mode, offset, device, inode and name.
    fn memfd(line: &str) -> Option<(&str, &str)> {
        let mut fields = line.split_whitespace().skip(3);
        let file = (fields.next()?, fields.next()?);
        fields.next()?.starts_with("/memfd:").then_some(file)
    }
    let ours: HashSet<_> = our_maps.lines().filter_map(memfd).collect();
    let (mut kib, mut counted) = (0, true);
    for line in smaps.lines() {
        match line.split_once(' ') {
            Some(("Rss:" | "Shared_Hugetlb:" | "Private_Hugetlb:", size)) if counted => {
                kib += size.trim_end_matches("kB").trim().parse::<usize>()?;
            }
            Some((first, _)) if !first.ends_with(':') => {
                counted = memfd(line).is_none_or(|file| !ours.contains(&file));
            }
            _ => {}
        }
    }
    Ok(kib << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clients_own_memfds_are_left_out() {
        let ours = "a000-b000 rw-s 0 00:01 7 /memfd:client (deleted)\n\
                    c000-d000 r-xp 0 fe:00 9 /usr/lib/libc.so.6\n";
        let theirs = "1000-2000 rw-s 0 00:01 7 /memfd:client (deleted)\nRss:   100 kB\n\
                      2000-3000 rw-s 0 00:01 8 /memfd:own (deleted)\nRss:    20 kB\n\
                      3000-4000 r-xp 0 fe:00 9 /usr/lib/libc.so.6\nRss:     3 kB\nPss:   1 kB\n\
                      4000-5000 rw-p 0 00:00 0 \nRss:  4000 kB\n";
        assert_eq!(resident_besides_shared(theirs, ours).unwrap(), 4023 << 10);
    }
}
