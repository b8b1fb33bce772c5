//! Huge pages for the peers and the guests, as DPDK is deployed.

use std::fs;

use anyhow::{Context, Result, ensure};

const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
const NEEDED: u64 = 512;

/// Holds the pool's size from before, if it had to grow, and puts that back when dropped.
pub(super) struct Reservation(Option<u64>);

fn read(name: &str) -> Result<u64> {
    let text =
        fs::read_to_string(format!("{POOL}/{name}")).context("the kernel has no 2 MiB pages")?;
    Ok(text.trim().parse()?)
}

fn resize(pages: u64) -> std::io::Result<()> {
    fs::write(format!("{POOL}/nr_hugepages"), pages.to_string())
}

impl Reservation {
    pub(super) fn new() -> Result<Self> {
        let (total, free) = (read("nr_hugepages")?, read("free_hugepages")?);
        if free >= NEEDED {
            return Ok(Self(None));
        }
        let wanted = total + NEEDED - free;
        resize(wanted)
            .with_context(|| format!("run as root, or set vm.nr_hugepages to {wanted}"))?;
        let reservation = Self(Some(total));
        ensure!(read("free_hugepages")? >= NEEDED, "the kernel cannot find {NEEDED} huge pages");
        Ok(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.map(resize) {
            eprintln!("warning: vm.nr_hugepages stays raised: {error}");
        }
    }
}
