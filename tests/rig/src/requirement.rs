//! What a test does when the machine lacks something that it needs.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// Unwraps a test's prerequisite. If it is missing, says that the test is
/// skipped and returns `None`, for the test to return early.
///
/// # Panics
/// Instead of skipping, when the environment variable `CI` is set.
#[track_caller]
pub fn require<T>(prerequisite: Result<T>) -> Option<T> {
    if let Err(reason) = &prerequisite {
        assert!(std::env::var_os("CI").is_none(), "this test cannot run: {reason:#}");
    }
    optional(prerequisite)
}

/// Unwraps a prerequisite that no setup can provide. If it is missing, the test is skipped as by
/// [`require`], also in CI.
pub fn optional<T>(prerequisite: Result<T>) -> Option<T> {
    let reason = match prerequisite {
        Ok(value) => return Some(value),
        Err(reason) => reason,
    };
    let thread = std::thread::current();
    let notice = format!("\nSKIPPED {}: {reason:#}\n", thread.name().unwrap_or("a test"));
    // The test harness captures `eprintln!`, but not the stream itself.
    let _ = std::io::stderr().write_all(notice.as_bytes());
    None
}

/// Finds an installed program, also where only root's `PATH` would look.
pub fn program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|dir| dir.join(name))
        .find(|candidate| candidate.is_file())
        .with_context(|| format!("{name} is not installed; `cargo xtask setup` installs it"))
}
