//! `run`: from flags and a file to a daemon, and what it prints when it is ready.

use std::fmt::Write;
use std::path::{self, PathBuf};
use std::thread;

use super::args::Run;
use super::paths::{CONTROL, Defaults};
use super::vmm::VmmArgs;
use super::{Failure, print};
use control_api::{Health, State, Status};
use daemon::log;
use daemon::{Config, FileArgument, RunError, demo};
use engine::topology::access::Access;
use engine::topology::{Name, Topology};

pub(super) fn run(args: Run, control: Option<PathBuf>) -> Result<(), Failure> {
    let file = args.file.map(|path| FileArgument { path, prune: args.prune });
    if daemon::is_successor() {
        return Ok(daemon::run(None, file, |status, _| {
            tracing::info!("serving {}", summary(status))
        })?);
    }
    let control_access = Access::new(args.control_group.as_ref(), args.control_mode);
    let control_access = control_access.map_err(RunError::Control)?;
    let control = match control {
        Some(path) => path::absolute(path)?,
        None => Defaults::of_this_user().runtime().create()?.join(CONTROL),
    };
    let state_dir = match args.state_dir {
        Some(path) => path::absolute(path)?,
        None => Defaults::of_this_user().state().create()?,
    };
    let socket_dir = args.socket_dir.map(path::absolute).transpose()?;
    let config = Config {
        control: control.clone(),
        control_access,
        state_dir,
        socket_dir,
        consent: engine::Consent { erase: args.consent.erase, adopt: args.consent.adopt },
    };
    let ready = |status: &Status, topology: &Topology| {
        let text = format!(
            "{}ready: {}, control socket {control:?}\n",
            demo_help(status, topology),
            summary(status)
        );
        let announce = move || {
            log::flush();
            let _ = print(&text);
        };
        // The daemon serves, and can be stopped, whether or not anyone reads this.
        if thread::Builder::new().spawn(announce.clone()).is_err() {
            announce();
        }
    };
    Ok(daemon::run(Some(config), file, ready)?)
}

fn devices(status: &Status) -> impl Iterator<Item = (&str, &Health)> {
    let registry = daemon::registry();
    let is_device = move |key| registry.section(key).is_ok_and(|section| section.is_device());
    let devices = status.resources.iter().filter(move |(section, ..)| is_device(section));
    devices.map(|(_, name, entry)| (name, &entry.health))
}

fn summary(status: &Status) -> String {
    let count = |state| devices(status).filter(|(_, health)| health.state == state).count();
    let (running, failed) = (count(State::Running), count(State::Failed));
    let mut text = format!("{running} device{}", if running == 1 { "" } else { "s" });
    if failed > 0 {
        let _ = write!(text, " and {failed} failed");
    }
    let starting = count(State::Starting);
    if starting > 0 {
        let _ = write!(text, " and {starting} still starting");
    }
    if !status.unapplied.is_empty() {
        text.push_str(", some of the file not applied (see `status`)");
    }
    text
}

fn demo_help(status: &Status, topology: &Topology) -> String {
    let arguments = |name: &str, no_memory| {
        devices(status).find(|(own, health)| *own == name && health.demo)?;
        VmmArgs::plain(Name::new(name).ok()?, no_memory).render(topology).ok()
    };
    let [first, second] = demo::PORTS;
    let lines = (arguments(demo::DISK, false), arguments(first, true), arguments(second, false));
    let (Some(disk), Some(first), Some(second)) = lines else { return String::new() };
    format!(
        "Serving a demo RAM disk of {} and a switch with two ports, of which nothing is saved.\n\
         To attach the disk and one port, add these arguments to a QEMU command:\n\n\
         {disk} {first}\n\n\
         For a second guest, on the other port:\n\n{second}\n\n",
        demo::SIZE
    )
}
