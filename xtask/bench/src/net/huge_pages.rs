//! Huge pages for the peers and the guests, as DPDK is deployed.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const NEEDED: u64 = 512;

/// If the pool had to grow, a process that puts its size back once its input ends. So that happens
/// when this is dropped, and also if we are interrupted or killed.
pub(super) struct Reservation(Option<Child>);

fn read(name: &str) -> Result<u64> {
    let text =
        fs::read_to_string(format!("{POOL}/{name}")).context("the kernel has no 2 MiB pages")?;
    Ok(text.trim().parse()?)
}

fn restorer(pages: u64) -> std::io::Result<Child> {
    let script = format!("trap '' HUP INT TERM; read -r _; echo {pages} >{POOL}/nr_hugepages");
    Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).process_group(0).spawn()
}

impl Reservation {
    pub(super) fn new() -> Result<Self> {
        let (total, free) = (read("nr_hugepages")?, read("free_hugepages")?);
        if free >= NEEDED {
            return Ok(Self(None));
        }
        let wanted = total + NEEDED - free;
        // Surplus pages are counted while someone still holds them, but are not part of the setting.
        let setting = total.saturating_sub(read("surplus_hugepages")?);
        let reservation = Self(Some(restorer(setting).context("starting sh")?));
        fs::write(format!("{POOL}/nr_hugepages"), wanted.to_string())
            .with_context(|| format!("run as root, or set vm.nr_hugepages to {wanted}"))?;
        ensure!(read("free_hugepages")? >= NEEDED, "the kernel cannot find {NEEDED} huge pages");
        Ok(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // Waiting closes its input. If it fails, it says so itself.
        let _ = self.0.as_mut().map(Child::wait);
    }
}
