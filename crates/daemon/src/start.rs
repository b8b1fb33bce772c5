//! How a daemon starts: from its saved state, a topology file, or the demo.

use engine::topology::{Id, Problem, Problems};
use engine::{ChangeError, ChangeOptions, Declared, Engine, Request, Socket, StateDir};

use crate::upgrade::ProcessState;
use crate::{Config, Daemon, RunError, demo, registry};

/// The file goes first and the rest of the saved state after it, so that a VM which is waiting to
/// reconnect never meets a saved spec that the file is about to replace.
pub(crate) fn start(config: Config) -> Result<Daemon, RunError> {
    let state = StateDir::lock(&config.state_dir)?;
    let saved = state.load(&registry())?;
    let control =
        Socket::bind(&config.control, config.control_access).map_err(RunError::Control)?;
    let leftovers: Vec<_> = (saved.iter().flat_map(|saved| saved.resources.keys()))
        .filter(|id| config.topology.as_ref().is_some_and(|file| !file.resources.contains_key(id)))
        .cloned()
        .collect();
    let request = match (config.topology, &saved) {
        (Some(topology), _) => Some(Request::Apply { topology, prune: config.prune }),
        (None, None) => Some(Request::Demo { topology: demo::topology(&config.control)? }),
        (None, Some(saved)) => {
            let is_needed = !config.consent.erase.is_empty() || !config.consent.adopt.is_empty();
            is_needed.then(|| Request::Apply { topology: saved.clone(), prune: false })
        }
    };
    let declared = Declared { topology: saved.unwrap_or_default(), ..Declared::default() };
    let engine = Engine::new(state, declared, registry()).map_err(Problems::from)?;
    let process = ProcessState { socket_dir: config.socket_dir, ..ProcessState::new(control) };
    let daemon = Daemon::new(engine, process);
    if let Some(request) = request {
        let options =
            ChangeOptions { consent: config.consent, is_start: true, ..ChangeOptions::default() };
        daemon.engine.change(request, options).map_err(|error| with_hint(error, &leftovers))?;
    }
    daemon.engine.restore_all();
    Ok(daemon)
}

/// A file that is sound by itself can clash with what was saved under other names, and its author
/// would look for those names in vain.
fn with_hint(error: ChangeError, leftovers: &[Id]) -> Problems {
    let (ChangeError::Invalid(mut problems) | ChangeError::Refused(mut problems)) = error;
    let text = problems.to_string();
    if let Some(id) = leftovers.iter().find(|id| text.contains(&id.to_string())) {
        let cause = format!("{id} comes from the saved state");
        problems
            .push(Problem::new(cause, "run with --prune to forget what the file does not have"));
    }
    problems
}
