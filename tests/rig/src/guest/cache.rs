//! Downloads that are kept between runs, in `~/.cache/vhost-target`.

use std::env::var_os;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// An entry with this file was made by [`fill_with_libraries`].
const HAS_ALL_LIBRARIES: &str = ".has-all-libraries";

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
    fill_unless(name, Path::exists, build)
}

/// A cache entry for programs that are unpacked with their libraries. An entry without the mark lacks
/// those that were installed when it was made, so it is made again.
pub(crate) fn fill_with_libraries(
    name: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let build =
        |root: &Path| build(root).and_then(|()| Ok(fs::write(root.join(HAS_ALL_LIBRARIES), "")?));
    match fill_unless(name, |entry| entry.join(HAS_ALL_LIBRARIES).exists(), build) {
        // The entry serves for as long as those stay installed.
        Err(error) if find(name).is_ok() => {
            eprintln!("keeping {name} as it is: {error:#}");
            Ok(())
        }
        filled => filled,
    }
}

fn fill_unless(
    name: &str,
    is_whole: fn(&Path) -> bool,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let root = root()?;
    fs::create_dir_all(&root).with_context(|| format!("making {}", root.display()))?;
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (entry, partial) = (root.join(name), root.join(format!("{name}.partial")));
    if is_whole(&entry) {
        return Ok(());
    }
    eprintln!("fetching {}", entry.display());
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir(&partial)?;
    build(&partial).with_context(|| format!("fetching {name}"))?;
    if !entry.exists() {
        return Ok(fs::rename(partial, entry)?);
    }
    renameat_with(CWD, &partial, CWD, &entry, RenameFlags::EXCHANGE)?;
    Ok(fs::remove_dir_all(partial)?)
}

/// The directory `name` in the user's cache, which `build` fills if it is missing.
pub fn cached(name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    fill(name, build).and_then(|()| find(name))
}
