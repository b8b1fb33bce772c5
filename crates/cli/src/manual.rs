//! Man pages and shell completions, made from the commands' own help.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::Failure;
use super::args::Cli;

pub(super) fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "vhost-target", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub(super) fn write_pages(dir: &Path) -> Result<(), Failure> {
    clap_mangen::generate_to(Cli::command(), dir).map_err(|error| {
        format!("cannot write to {dir:?}: {error}; name a folder that exists and is yours").into()
    })
}
