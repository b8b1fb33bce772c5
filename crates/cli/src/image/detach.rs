//! `image import --detach`. The command does an import's work, so a copy of it stays behind.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};

use crate::{Failure, print};

/// Set for the copy that stays behind.
const VARIABLE: &str = "VHOST_TARGET_DETACHED";

/// Leaves the terminal and returns true, if this process is the copy.
pub(super) fn enter_background() -> io::Result<bool> {
    let is_copy = env::var_os(VARIABLE).is_some();
    if is_copy {
        rustix::process::setsid()?;
    }
    Ok(is_copy)
}

/// Starts the copy, and passes on its first line, or the error that it ends with before that.
pub(super) fn spawn_copy() -> Result<(), Failure> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(VARIABLE, "1");
    let mut copy = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let line = copy.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next());
    if let Some(line) = line.transpose()? {
        return print(&(line + "\n"));
    }
    io::stderr().write_all(&copy.wait_with_output()?.stderr)?;
    process::exit(1)
}
