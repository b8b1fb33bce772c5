//! The old daemon's side: it gives everything away, or else goes on as before.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use engine::topology::Problem;
use engine::{Engine, Session};
use virtio_devices::Frozen;

use super::link::{Channel, Link, failed};
use super::messages::{Entry, Key, Manifest, PROTOCOL, Payload, Progress, Request};
use super::plan::Plan;
use super::stacks::Stacks;
use super::stand_by::ExitMode;
use super::{ProcessState, UpgradeResult, handover_problem, preflight, transfer, within};

/// How long the successor may take to start what overlaps, while all guests run.
const PREPARATION_TIMEOUT: Duration = Duration::from_secs(60);

/// How long the successor may take to get ready, while all guests wait.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Has `binary` take over. `session` must have locked the whole engine.
pub(super) fn hand_over(
    session: &Session,
    process: &mut ProcessState,
    binary: &Path,
    drain_timeout: Duration,
) -> Result<UpgradeResult, Problem> {
    let plan = Arc::new(Plan::new(session));
    preflight::check(session, &plan, drain_timeout)?;
    let (link, version) = Link::start(binary)?;
    let mut exit = ExitMode::new(binary, link.pid, process.lifeline.is_some()).map_err(failed)?;
    let manifest = describe(session, process, &plan, &mut exit)?;
    let (main, channels) = link.listen(plan.stacks.len())?;
    let mut stacks = None;

    let prepare_and_pause = || {
        let main = prepare(main, manifest)?;
        preflight::flush(session, &plan, drain_timeout)?;
        transfer::await_rest(session, &plan.overlapping, drain_timeout)?;
        let paused_at =
            stacks.insert(Stacks::new(session, &plan, channels, drain_timeout)?).move_all()?;
        let (main, frozen) = pause_all(session, (main, &link), &plan, drain_timeout)?;
        link.commit().map(|()| (main, frozen, paused_at))
    };
    let (main, frozen, paused_at) = prepare_and_pause().inspect_err(|_| {
        stacks.take().into_iter().for_each(|stacks| stacks.take_back(&link));
        link.kill();
    })?;

    // The successor may have served requests by now, so nothing here may run or be closed in order.
    session.mark_handed_over();
    mem::forget((frozen, session.engine(), plan));
    let serving = main.hear();
    let (pid, pause) = (link.pid, paused_at.elapsed());
    stacks.into_iter().for_each(Stacks::commit);
    exit.announce();
    process.mark_handed_over(exit);
    serving.map_err(|problem| {
        tracing::error!("{problem}");
        Problem::new("the new daemon has failed after it took over", "start the daemon again")
    })?;
    tracing::info!("process {pid}, of version {version}, has taken over after {pause:.1?}");
    Ok(UpgradeResult { version, pid, pause_us: pause.as_micros().try_into().unwrap_or(u64::MAX) })
}

/// Returns the manifest with its descriptors.
fn describe(
    engine: &Engine,
    process: &ProcessState,
    plan: &Plan,
    exit: &mut ExitMode,
) -> Result<(Manifest, Vec<OwnedFd>), Problem> {
    let lifeline = match &process.lifeline {
        Some(lifeline) => Some(lifeline.try_clone().map_err(failed)?),
        None => exit.take_successors_end(),
    };
    let has_lifeline = lifeline.is_some();
    let lock = engine.state().as_fd().try_clone_to_owned().map_err(failed)?;
    let mut fds = vec![lock, process.control.listener()?.into()];
    fds.extend(lifeline.map(OwnedFd::from));

    let (mut states, mut resources) = (engine.save(&plan.overlapping)?, Vec::new());
    for id in plan.overlapping.iter().chain(plan.stacks.iter().flatten()) {
        let (socket, state) = (plan.sockets.get(id), states.remove(id).unwrap_or_default());
        fds.extend(socket.map(|socket| socket.listener()).transpose()?.map(OwnedFd::from));
        resources.push(Entry {
            id: Key::of(id),
            overlaps: plan.overlapping.contains(id),
            socket: socket.map(|socket| socket.file().clone()),
            facts: state.facts,
            descriptors: state.fds.len(),
        });
        fds.extend(state.fds);
    }
    let declared = engine.declared();
    let manifest = Manifest {
        protocol: PROTOCOL,
        pid: std::process::id(),
        state_dir: engine.state().path().into(),
        control: process.control.file().clone(),
        socket_dir: process.socket_dir.clone().map(Into::into),
        has_lifeline,
        topology: declared.topology.write(),
        demo: declared.demo.iter().map(Key::of).collect(),
        resources,
    };
    Ok((manifest, fds))
}

/// Has the successor start all that overlaps.
fn prepare(main: Channel, (manifest, fds): (Manifest, Vec<OwnedFd>)) -> Result<Channel, Problem> {
    let prepared = within(PREPARATION_TIMEOUT, move || {
        match main.ask(&manifest, &[], &Vec::from_iter(fds.iter().map(AsFd::as_fd)))?.body {
            Progress::Prepared => Ok(main),
            other => Err(main.reject(format_args!("{other:?}"))),
        }
    })?;
    prepared.unwrap_or_else(|| Err(failed("the new daemon has not prepared in time")))
}

/// Freezes the devices that overlap, and has the successor take up their clients.
fn pause_all(
    engine: &Engine,
    (main, link): (Channel, &Link),
    plan: &Arc<Plan>,
    drain_timeout: Duration,
) -> Result<(Channel, (Frozen, Payload)), Problem> {
    let frozen = engine.cores.freeze(drain_timeout).map_err(handover_problem)?;
    let sessions = frozen.export().map_err(handover_problem)?.into_parts();
    let (engine, plan) = (engine.share(), plan.clone());
    // Either daemon may yet meet a filesystem that hangs, and then all other guests must go on.
    let ready = within(drain_timeout.max(PAUSE_TIMEOUT), move || {
        let finals = transfer::save_finals(&engine, &plan.overlapping, drain_timeout)?;
        let payload = Payload { finals, sessions, ..Payload::default() };
        let (_, postscripts, fds) = payload.encode();
        let request = Request { postscripts: Some(postscripts), ..Request::default() };
        match main.ask(&request, &payload.sessions.0, &fds)?.body {
            // Closing the descriptors of the payload would lengthen the pause.
            Progress::Ready => Ok((main, payload)),
            other => Err(main.reject(format_args!("{other:?}"))),
        }
    })?;
    let Some(ready) = ready else {
        // The successor must not touch the VMMs' memory once they are served here again.
        link.kill();
        return Err(failed("the new daemon has not got ready in time"));
    };
    ready.map(|(main, payload)| (main, (frozen, payload)))
}
