//! `sriov`: what this host's cards have, and whether to use them. Neither needs a daemon.

mod advise;
mod chain;
mod layout;
mod list;
mod measure;
mod report;

use clap::Subcommand;
use engine::topology::Topology;

use super::Failure;
use super::args::Format;
use super::remote::Remote;

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show the physical functions and their VFs, and who uses each
    List {
        /// One physical function [default: all]
        pf: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Predict what VFs, a switch and a mix of them would carry, and print a topology for the best
    Advise(Box<advise::Args>),
}

impl Command {
    pub(super) fn run(self, remote: impl Fn() -> Result<Remote, Failure>) -> Result<(), Failure> {
        match self {
            Self::List { pf, format } => {
                // Only a daemon knows which ports have VFs.
                let config = remote()
                    .ok()
                    .and_then(|remote| remote.report(control_api::methods::CONFIG).ok());
                let topology =
                    config.and_then(|json| Topology::read(&daemon::registry(), &json, None).ok());
                list::run(pf.as_deref(), &topology.unwrap_or_default(), format.json)
            }
            Self::Advise(args) => args.run(),
        }
    }
}
