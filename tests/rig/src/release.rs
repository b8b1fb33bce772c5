//! The released daemon, whose processes and stored data every later build must take over.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::guest::cache;

/// The last release of `vhost-target`.
#[derive(Debug)]
pub struct Release;

impl Release {
    /// The commit that was released.
    pub const COMMIT: &str = "b60740f8d1307ae85efc2c2c5c9ea0e0601c1d63";

    /// The environment variable that names a binary of the release, so that none is built.
    pub const VARIABLE: &str = "VHOST_TARGET_RELEASE";

    /// The release's binary, which `cargo xtask setup` builds.
    pub fn binary() -> Result<PathBuf> {
        let Some(named) = std::env::var_os(Self::VARIABLE).map(PathBuf::from) else {
            return Ok(cache::find(&Self::cache_entry())?.join("vhost-target"));
        };
        ensure!(named.is_file(), "{} names {named:?}, which is no file", Self::VARIABLE);
        Ok(named)
    }

    /// Has `build` write the release's binary to the path that it is given, unless there is one.
    pub fn provide(build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        if std::env::var_os(Self::VARIABLE).is_none() {
            cache::fill(&Self::cache_entry(), |folder| build(&folder.join("vhost-target")))?;
        }
        Self::binary()
    }

    fn cache_entry() -> String {
        format!("release-{:.7}", Self::COMMIT)
    }
}
