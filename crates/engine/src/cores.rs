//! The polling cores that the top-level keys ask for.

use std::io;

use executor::PollMode;
use queue_runtime::Cores;

use crate::topology::Problem;
use crate::topology::settings::{Cpus, Poll, Settings};

pub(crate) fn start(settings: &Settings) -> Result<Cores, Problem> {
    let cores = cpus_for(settings).and_then(|cpus| Cores::start(&cpus, poll_mode(settings)));
    cores.inspect(|cores| cores.set_balancing(settings.balance())).map_err(cores_problem)
}

pub(crate) fn tune(cores: &Cores, settings: &Settings) -> Result<(), Problem> {
    cpus_for(settings).and_then(|cpus| cores.set_cpus(&cpus)).map_err(cores_problem)?;
    cores.set_mode(poll_mode(settings));
    cores.set_balancing(settings.balance());
    Ok(())
}

/// Checks that this host has the cores. They need not be in the affinity mask, which leaves out the
/// isolated ones that poll best.
pub fn check_cores(settings: &Settings) -> Result<(), Problem> {
    settings.check_cores(&executor::usable_cpus().map_err(cores_problem)?)
}

/// Checks a device's `cores` against the daemon's.
pub(crate) fn check_own_cores(cpus: &Cpus, settings: &Settings) -> Result<(), Problem> {
    cpus.check_among(&cpus_for(settings).map_err(cores_problem)?, "is none of the daemon's")
}

fn cpus_for(settings: &Settings) -> io::Result<Vec<usize>> {
    Ok(settings.cores_among(&executor::usable_cpus()?, &executor::allowed_cpus()?))
}

fn poll_mode(settings: &Settings) -> PollMode {
    match settings.poll() {
        Poll::Adaptive => PollMode::Adaptive,
        Poll::Busy => PollMode::Busy,
    }
}

fn cores_problem(error: io::Error) -> Problem {
    let remedy = match error.kind() {
        io::ErrorKind::WouldBlock => "raise the daemon's limit on tasks",
        _ => "choose others",
    };
    Problem::new(format_args!("cannot start the cores: {error}"), remedy).under("cores")
}
