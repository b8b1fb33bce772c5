//! `upgrade`.

use std::path::{self, PathBuf};
use std::time::Duration;

use clap::Args;
use control_api::methods::{UpgradeParams, UpgradeResult};
use control_api::text::printable;

use super::flags::parse;
use super::remote::Remote;
use super::{Failure, print};

#[derive(Debug, Args)]
pub(super) struct Upgrade {
    /// The new daemon's program [default: this one]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Give up if requests in flight take longer, since every guest waits for them [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = parse::<Duration>)]
    drain_timeout: Option<Duration>,
}

impl Upgrade {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        let params = UpgradeParams {
            binary: Some(self.binary.map_or_else(std::env::current_exe, path::absolute)?),
            drain_timeout_ms: self.drain_timeout.map(|it| it.as_millis().try_into()).transpose()?,
        };
        let UpgradeResult { version, pid, pause_us } =
            remote.call(control_api::methods::UPGRADE, params)?;
        let (version, pause) = (printable(version), Duration::from_micros(pause_us));
        print(&format!("version {version} serves as process {pid}, after a pause of {pause:.1?}\n"))
    }
}
