//! `doctor`: whether this host, and this user on it, can do all that the daemon offers.
//!
//! The command changes nothing. The checks of [`machine`] and [`rights`] are functions of a [`Host`].

mod host;
mod machine;
mod rights;

use std::path::PathBuf;

use clap::Args;
use control_api::text::printable;
use serde::Serialize;

use self::host::Host;
use crate::paths::Defaults;
use crate::remote::Remote;
use crate::{Failure, print};

/// Where a finding's text starts, and where it is wrapped.
const INDENT: usize = 21;
const WIDTH: usize = 80;

#[derive(Debug, Args)]
pub(crate) struct Doctor {
    /// The state folder that `run` is given [default: that of `run`]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Only a feature that may not be wanted is affected.
    Note,
    /// The daemon runs, but slower or with less room than it should.
    Warn,
    /// The daemon cannot run.
    Fail,
}

#[derive(Debug, Serialize)]
struct Verdict {
    level: Level,
    found: String,
    remedy: Option<String>,
}

impl Verdict {
    fn ok(found: impl Into<String>) -> Self {
        Self { level: Level::Ok, found: found.into(), remedy: None }
    }
}

impl Level {
    fn verdict(self, found: impl Into<String>, remedy: impl Into<String>) -> Verdict {
        Verdict { level: self, found: found.into(), remedy: Some(remedy.into()) }
    }
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

impl Doctor {
    pub(crate) fn run(self, remote: Result<Remote, Failure>) -> Result<(), Failure> {
        let host = Host::this();
        let state_dir = match self.state_dir {
            Some(dir) => Ok(dir),
            None => Defaults::of_this_user().state().trusted().map_err(Failure::from),
        };
        let control = rights::control(remote);
        let findings = [
            ("io_uring", machine::io_uring(&host, machine::try_io_uring())),
            ("open files", rights::open_files(&host)),
            ("locked memory", rights::locked_memory(&host)),
            ("CPU features", machine::features(mbuf_crypto::Cpu::detect())),
            ("CPU time", machine::cpu_time(&host)),
            ("huge pages", machine::huge_pages(&host)),
            ("NUMA", machine::numa(&host)),
            ("IOMMU", machine::iommu(&host)),
            ("KVM", rights::kvm(&host)),
            ("TAP", rights::tap(&host)),
            ("uplinks", rights::uplinks(&host)),
            ("VFIO", rights::vfio(&host)),
            ("state folder", rights::state(state_dir, control.1)),
            ("control socket", control.0),
        ]
        .map(|(check, verdict)| Finding { check, verdict });
        match self.json {
            true => print(&format!("{:#}\n", serde_json::json!({ "checks": findings })))?,
            false => print(&findings.iter().map(Finding::lines).collect::<String>())?,
        }
        match findings.iter().find(|finding| finding.verdict.level == Level::Fail) {
            Some(failed) => Err(format!("fix the {} first, as said above", failed.check).into()),
            None => Ok(()),
        }
    }
}

impl Finding {
    fn lines(&self) -> String {
        let Verdict { level, found, remedy } = &self.verdict;
        let level = format!("{level:?}").to_lowercase();
        let mut text = wrapped(format!("{level:5}{}", self.check), found);
        text.extend(remedy.iter().map(|remedy| wrapped(format!("{:>19}", "to fix:"), remedy)));
        text
    }
}

fn wrapped(label: String, text: &str) -> String {
    let mut lines = vec![format!("{label:0$}", INDENT - 1)];
    for word in printable(text).split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() < INDENT || line.len() + word.len() < WIDTH => {
                *line += &format!(" {word}");
            }
            _ => lines.push(format!("{:INDENT$}{word}", "")),
        }
    }
    lines.join("\n") + "\n"
}
