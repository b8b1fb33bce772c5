//! The commands of `vhost-target`. Most are one call to the daemon.

#![forbid(unsafe_code)]

mod args;
mod doctor;
#[cfg(test)]
mod examples;
mod flags;
mod image;
mod job;
mod lvol;
mod manual;
mod paths;
mod raid;
mod remote;
mod run;
mod sriov;
mod switch;
mod tables;
mod top;
mod upgrade;
mod vmm;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use control_api::methods::{self as api, Method, NoParams};
use control_api::text::printable;
use control_api::{ApplyParams, EditParams, Outcome};
use daemon::log;
use daemon::spdk::file::load;
use engine::check_cores;
use engine::topology::file::TopologyFile;
use engine::topology::spec::Table;
use engine::topology::{Problems, Topology, host, rules, schema};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use self::args::{ChangeFlags, Cli, Command, Consent, Format};
use self::paths::{CONTROL, Defaults};
use self::remote::{Remote, RemoteError};

/// A command's error. It is only printed, since its text already has the cause and the remedy.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Exits with 0 for success, 1 for failure and, through clap, 2 for usage.
pub fn main() -> ExitCode {
    let Cli { control, command } = Cli::parse();
    let code = match dispatch(command, control) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            complain("error", &failure.to_string());
            ExitCode::FAILURE
        }
    };
    log::flush();
    code
}

fn dispatch(command: Command, control: Option<PathBuf>) -> Result<(), Failure> {
    let remote = || -> Result<Remote, Failure> {
        let default = || Defaults::of_this_user().runtime().trusted().map(|dir| dir.join(CONTROL));
        Ok(Remote { socket: control.clone().map_or_else(default, Ok)? })
    };
    let edit = |method, kind, name, spec: Table, flags| {
        let ChangeFlags { dry_run, force, consent: Consent { erase, adopt } } = flags;
        let outcome = remote()?
            .call(method, EditParams { kind, name, spec, dry_run, force, erase, adopt })?;
        print_outcome(outcome, dry_run)
    };
    match command {
        Command::Run(args) => {
            log::configure(args.log);
            run::run(args, control)
        }
        Command::Check { file } => check(&file),
        Command::Apply { file, prune, flags } => apply(&remote()?, &file, prune, flags),
        Command::Create { edit: e, flags } => edit(api::CREATE, e.kind, e.name, e.keys, flags),
        Command::Set { edit: e, flags } => edit(api::SET, e.kind, e.name, e.keys, flags),
        Command::Delete { kind, name, flags } => {
            edit(api::DELETE, kind.to_owned(), name.as_str().to_owned(), Table::new(), flags)
        }
        Command::Upgrade(args) => args.run(&remote()?),
        Command::StandBy => std::process::exit(daemon::upgrade::stand_by::run()?),
        Command::Status(format) => {
            show(&remote()?, api::STATUS, &format, |s| Ok(tables::status(&s)))
        }
        Command::Stats(format) => show(&remote()?, api::STATS, &format, |s| Ok(tables::stats(&s))),
        Command::Config(format) => {
            show(&remote()?, api::CONFIG, &format, |json: Json| Ok(toml::to_string(&json)?))
        }
        Command::Top(command) => command.run(remote()?),
        Command::Metrics => print(&metrics(&remote()?)?),
        Command::Doctor(command) => command.run(remote()),
        Command::Schema => print(&format!("{:#}\n", schema::of_topology(&daemon::registry()))),
        Command::Completions { shell } => print(&manual::completions(shell)),
        Command::Manual { dir } => manual::write_pages(&dir),
        Command::Lvol(command) => command.run(&remote()?),
        Command::Image(command) => command.run(&remote()?),
        Command::Job(command) => command.run(&remote()?),
        Command::Fsck(command) => command.run(remote),
        Command::Raid(command) => raid::run(&remote()?, command),
        Command::Switch(command) => switch::run(command, &remote()?),
        Command::Sriov(command) => command.run(remote),
        Command::VmmArgs(args) => {
            let topology =
                Topology::read(&daemon::registry(), &remote()?.report(api::CONFIG)?, None)?;
            print(&(args.render(&topology).map_err(Problems::from)? + "\n"))
        }
    }
}

fn check(path: &Path) -> Result<(), Failure> {
    let TopologyFile { topology, source, .. } = load(path, false)?;
    let mut problems = Problems::default();
    problems.note(check_cores(&topology.settings));
    problems.note(rules::check(&daemon::registry(), &topology));
    problems.note(host::check(&topology));
    problems.or(()).map_err(|problems| source.locate(problems))?;
    complain("warning", &host::warnings(&topology, topology.resources.keys()).to_string());
    let count = topology.resources.len();
    let plural = if count == 1 { "" } else { "s" };
    print(&format!("{}: ok, {count} resource{plural}\n", printable(path.display())))
}

fn apply(remote: &Remote, path: &Path, prune: bool, flags: ChangeFlags) -> Result<(), Failure> {
    let TopologyFile { topology, source, .. } = load(path, prune)?;
    let ChangeFlags { dry_run, force, consent: Consent { erase, adopt } } = flags;
    let (topology, file) = (topology.write(), Some(engine::file_key(path)).filter(|it| it != "-"));
    let params = ApplyParams { topology, file, prune, dry_run, force, erase, adopt };
    let mut outcome = remote.call(api::APPLY, params.clone());
    // The daemon may be one that has yet to be upgraded.
    if outcome.as_ref().is_err_and(|error| error.to_string().contains("unknown field `file`")) {
        outcome = remote.call(api::APPLY, ApplyParams { file: None, ..params });
    }
    match outcome {
        Err(RemoteError::Refused(problems)) => Err(source.locate(problems).into()),
        outcome => print_outcome(outcome?, dry_run),
    }
}

fn show<T: DeserializeOwned>(
    remote: &Remote,
    method: Method<NoParams, T>,
    format: &Format,
    for_people: fn(T) -> Result<String, Failure>,
) -> Result<(), Failure> {
    if format.json {
        print(&format!("{:#}\n", remote.report(method.verbatim())?))
    } else {
        print(&for_people(remote.report(method)?)?)
    }
}

/// Only the daemon knows the metrics of an embedder's kinds. A daemon that lacks the method, as the
/// one being upgraded from may, has no such kinds.
fn metrics(remote: &Remote) -> Result<String, Failure> {
    match remote.report(api::METRICS) {
        Err(RemoteError::Call(_, rpc::CallError::Refused(error)))
            if error.code() == rpc::Error::METHOD_NOT_FOUND =>
        {
            Ok(daemon::metrics::text(&remote.report(api::STATUS)?, &remote.report(api::STATS)?)?)
        }
        page => Ok(page?),
    }
}

pub(crate) fn print_outcome(outcome: Outcome, dry_run: bool) -> Result<(), Failure> {
    outcome.warnings.iter().for_each(|warning| complain("warning", &warning.to_string()));
    if outcome.changes.is_empty() {
        return print("no changes\n");
    }
    let mood = if dry_run { "would " } else { "" };
    let lines = outcome.changes.iter().map(|change| format!("{mood}{}\n", printable(change)));
    print(&lines.collect::<String>())
}

/// Writes to standard output. A reader that closes the pipe early, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

fn complain(severity: &str, text: &str) {
    for line in text.lines() {
        // There is nowhere left to report that standard error is closed.
        let _ = log::Stderr.write_all(log::notice(severity, &printable(line)).as_bytes());
    }
}
