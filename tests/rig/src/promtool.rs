//! Prometheus's `promtool`. It is unpacked and not installed, as that would start a server.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::guest::cache;
use crate::guest::debian::Apt;
use crate::scratch_dir;

const CACHE_ENTRY: &str = "promtool";

/// The unpacked program.
#[derive(Debug)]
pub struct Promtool(std::path::PathBuf);

impl Promtool {
    /// Downloads it, unless the cache has it.
    pub fn fetch() -> Result<()> {
        cache::fill(CACHE_ENTRY, |root| {
            let unpacked = root.join("package");
            Apt::update()?.unpack(&["prometheus".to_owned()], &unpacked)?;
            fs::rename(unpacked.join("usr/bin/promtool"), root.join("promtool"))?;
            Ok(fs::remove_dir_all(unpacked)?)
        })
    }

    /// Finds it in the cache.
    pub fn find() -> Result<Self> {
        cache::find(CACHE_ENTRY).map(|root| Self(root.join("promtool")))
    }

    /// Fails unless `page` is well-formed and follows Prometheus's conventions.
    pub fn check_metrics(&self, page: &str) -> Result<()> {
        let dir = scratch_dir()?;
        fs::write(dir.path().join("page"), page)?;
        let mut check = Command::new(&self.0);
        let output = check.args(["check", "metrics"]).stdin(File::open(dir.path().join("page"))?);
        let output = output.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }
}
