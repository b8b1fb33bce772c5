//! Downloads that are kept between runs, in `~/.cache/vhost-target`.

use std::env::var_os;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

fn root() -> Result<PathBuf> {
    let chosen = var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home directory; set XDG_CACHE_HOME")?.join("vhost-target"))
}

/// The directory `name`, which must have been filled already.
pub(crate) fn find(name: &str) -> Result<PathBuf> {
    let entry = root()?.join(name);
    ensure!(entry.exists(), "{} is missing; `cargo xtask setup` fetches it", entry.display());
    Ok(entry)
}

/// Has `build` fill the directory `name`, unless it exists. An entry appears
/// whole or not at all, however many processes ask and wherever they are killed.
pub(crate) fn fill(name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let root = root()?;
    fs::create_dir_all(&root).with_context(|| format!("making {}", root.display()))?;
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (entry, partial) = (root.join(name), root.join(format!("{name}.partial")));
    if entry.exists() {
        return Ok(());
    }
    eprintln!("fetching {}", entry.display());
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir(&partial)?;
    build(&partial).with_context(|| format!("fetching {name}"))?;
    Ok(fs::rename(partial, entry)?)
}

/// The directory `name` in the user's cache, which `build` fills if it is missing.
pub fn cached(name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    fill(name, build).and_then(|()| find(name))
}
