//! Calls the cargo that started us.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// The root of the workspace.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// cargo, at the root of the workspace.
pub fn command() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    // A relative target directory starts where the user is, not where cargo will be.
    if let Some(Ok(dir)) = std::env::var_os("CARGO_TARGET_DIR").map(std::path::absolute) {
        command.env("CARGO_TARGET_DIR", dir);
    }
    command
}

/// Builds `package`'s program of the same name for release, and returns where cargo put it.
pub fn build_release(package: &str) -> Result<PathBuf> {
    build(package, ["--bin", package])
}

/// Builds `package`'s `cargo bench` program `name`, and returns where cargo put it.
pub fn build_bench(package: &str, name: &str) -> Result<PathBuf> {
    build(package, ["--bench", name])
}

fn build(package: &str, target: [&str; 2]) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Message {
        executable: Option<PathBuf>,
    }

    let mut build = command();
    build.args(["build", "--release", "--package", package]).args(target);
    build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = build.output().context("starting cargo")?;
    ensure!(output.status.success(), "{package} did not build");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Message>()
        .map_while(Result::ok)
        .find_map(|message| message.executable)
        .with_context(|| format!("cargo did not say where it put {package}"))
}
