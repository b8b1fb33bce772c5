//! How a daemon starts: from its saved state, a topology file, or the demo.

use std::path::PathBuf;
use std::sync::Arc;

use engine::topology::Problems;
use engine::topology::file::TopologyFile;
use engine::{ChangeError, ChangeOptions, Declared, Engine, Request, RunFile, Socket, StateDir};

use crate::spdk::{self, Spdk};
use crate::upgrade::{self, ProcessState};
use crate::{Config, Daemon, RunError, demo, registry};

/// The FILE of `run`, which may be a topology or SPDK's configuration.
pub struct FileArgument {
    pub path: PathBuf,
    pub prune: bool,
}

impl FileArgument {
    fn with(self, spdk: Spdk) -> RunFile {
        let interpret =
            move |json: &_, folder: &_| spdk::file::interpret(json, folder, Some(&spdk));
        RunFile { path: self.path, prune: self.prune, interpret: Arc::new(interpret) }
    }
}

/// With saved state, no fault in `file` or in a resource fails this.
pub(crate) fn start(config: Config, file: Option<FileArgument>) -> Result<Daemon, RunError> {
    let Config { control, control_access, state_dir, consent, socket_dir } = config;
    let file = file.map(|file| file.with(Spdk::new(socket_dir.clone(), &control, &state_dir)));
    let state = StateDir::lock(&state_dir)?;
    let saved = state.load(&registry())?;
    let is_fresh = saved.is_none();
    let whole_file = file.as_ref().filter(|_| is_fresh).map(RunFile::load).transpose()?;
    let socket = Socket::bind(&control, control_access).map_err(RunError::Control)?;
    let declared = Declared { topology: saved.unwrap_or_default(), ..Declared::default() };
    let engine = Engine::new(state, declared, registry()).map_err(Problems::from)?;
    let daemon = Daemon::new(engine, ProcessState { socket_dir, ..ProcessState::new(socket) });

    if !is_fresh {
        daemon.engine.start_saved(file, &consent);
        return Ok(daemon);
    }
    daemon.engine.forget_files();
    let options = ChangeOptions { consent, ..ChangeOptions::default() };
    let problems = |(ChangeError::Invalid(problems) | ChangeError::Refused(problems))| problems;
    if let Some((file, TopologyFile { topology, source, .. })) = file.zip(whole_file) {
        let applied = daemon.engine.start_fresh(&file, topology, options);
        applied.map_err(|error| source.locate(problems(error)))?;
    } else {
        let request = Request::Demo { topology: demo::topology(&control)? };
        daemon.engine.change(request, options).map_err(problems)?;
        engine::jobs::Jobs::resume(&daemon.engine);
    }
    Ok(daemon)
}

/// Takes over from the daemon that has started this process, and that was run with `file` too.
pub(crate) fn take_over(file: Option<FileArgument>) -> Result<Daemon, RunError> {
    let daemon = upgrade::successor::take_over()?;
    if let Some(file) = file {
        let process = daemon.process.lock();
        let state_dir = daemon.engine.state().path();
        let spdk = Spdk::new(process.socket_dir.clone(), process.control.path(), state_dir);
        daemon.engine.resume_file(file.with(spdk));
    }
    Ok(daemon)
}
