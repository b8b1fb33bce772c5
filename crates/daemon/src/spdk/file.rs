//! SPDK's JSON configuration files, as `vhost -c` takes them and `save_config` writes them.

use std::mem;
use std::path::Path;

use control_api::text::{printable, quoted};
use engine::topology::file::{FileError, TopologyFile};
use engine::topology::{Name, Problem, Problems, Topology};
use engine::{ChangeError, StateDir};
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::Value as Json;

use super::args::invalid;
use super::{
    Args, Call, Draft, MethodKind, Spdk, examine, is_missing_base, qos, save, unsupported,
};

/// Each call looks at all that came before it, and may be tried more than once.
const MAX_CALLS: usize = 16384;
/// Each layer of bdevs may take one pass to be examined, and one to be made.
const MAX_PASSES: usize = 32;

/// Reads a topology file for a command, which refuses SPDK's configuration.
pub fn load(path: &Path, prune: bool) -> Result<TopologyFile, FileError> {
    TopologyFile::load(path, prune, |json, folder| interpret(json, folder, None))
}

/// Makes a topology of a file's values, which with `spdk` may also be SPDK's configuration.
pub(crate) fn interpret(
    json: &Json,
    folder: &Path,
    spdk: Option<&Spdk>,
) -> Result<Topology, Problems> {
    match is_config(json) {
        true => translate(spdk, json, folder),
        false => Topology::read(&crate::registry(), json, Some(folder)),
    }
}

fn is_config(json: &Json) -> bool {
    json.get("subsystems").or(json.get("subsystem")).is_some()
}

/// The topology that the calls add up to. Any keys among them are stored, unless a call is refused.
fn translate(spdk: Option<&Spdk>, json: &Json, folder: &Path) -> Result<Topology, Problems> {
    let remedy = "give it to `run`, or to a running daemon with SPDK's `load_config`";
    let spdk = spdk.ok_or_else(|| Problem::new("the file is an SPDK configuration", remedy))?;
    let mut draft = Draft::blank(spdk, Some(folder));
    // The daemon reports a saved state that it cannot read.
    draft.saved =
        StateDir::load_from(&spdk.state_dir, &spdk.registry).ok().flatten().unwrap_or_default();
    run_calls(&mut draft, calls(json)?)
        .inspect_err(|_| mem::take(&mut draft.written).undo(spdk))?;
    Ok(draft.topology)
}

fn run_calls(draft: &mut Draft, mut calls: Vec<(String, &Json)>) -> Result<(), Problems> {
    let mut failures = Vec::new();
    // SPDK lets a layer come before its base.
    for _ in 0..MAX_PASSES {
        let (tried, mut missing) = (mem::take(&mut calls), Vec::new());
        let count = tried.len();
        for (place, call) in tried {
            let problem = |error| Problem::from_error(format_args!("{place}: {error}"));
            match run_call(draft, call) {
                Ok(()) => {}
                Err(error) if is_missing_base(&error) || is_missing_key(&error) => {
                    missing.push(problem(error));
                    calls.push((place, call));
                }
                Err(error) => failures.push(problem(error)),
            }
        }
        let stuck: Vec<_> = calls.iter().map(|&(_, call)| call).collect();
        if calls.len() == count && !examine::supply(draft, &stuck) {
            failures.append(&mut missing);
            return Problems::from_iter(failures).or(());
        }
    }
    Err(Problem::new("too many calls come before what they need", "put them in order").into())
}

fn is_missing_key(error: &Error) -> bool {
    error.code() == -Errno::NOENT.raw_os_error()
}

/// Each call, with its place in words.
fn calls(json: &Json) -> Result<Vec<(String, &Json)>, Problem> {
    let misshapen = || {
        let remedy = "write {\"subsystems\": [{\"subsystem\": \"bdev\", \"config\": [...]}]}";
        Problem::new("the file does not have the shape of an SPDK configuration", remedy)
            .under("subsystems")
    };
    let mut calls = Vec::new();
    let subsystems = match json.get("subsystems") {
        // `save_subsystem_config` and `gen_nvme.sh` write one subsystem with nothing around it.
        None => std::slice::from_ref(json),
        Some(Json::Null) => &[],
        Some(list) => list.as_array().ok_or_else(misshapen)?,
    };
    for subsystem in subsystems {
        let name = quoted(subsystem["subsystem"].as_str().ok_or_else(misshapen)?);
        if subsystem["config"].is_null() {
            continue;
        }
        let entries = subsystem["config"].as_array().ok_or_else(misshapen)?.iter();
        // An entry that is a list is a batch.
        let flat = entries.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |it| it));
        calls.extend(flat.zip(1..).map(|(call, number): (_, usize)| {
            let method = printable(call["method"].as_str().unwrap_or("?"));
            (format!("call {number} of {name}, {method}"), call)
        }));
    }
    if calls.len() > MAX_CALLS {
        let cause = format!("there are more than {MAX_CALLS} calls");
        return Err(Problem::new(cause, "spread them over several daemons"));
    }
    Ok(calls)
}

/// Makes one call on a draft that no daemon runs.
pub(super) fn run_call(draft: &mut Draft, call: &Json) -> Result<(), Error> {
    let method =
        call["method"].as_str().ok_or_else(|| invalid("method", "is missing", "give it"))?;
    if method == save::APPLY {
        let read = Topology::read(&draft.spdk.registry, &call["params"]["topology"], None);
        let Topology { settings, resources } = read.map_err(ChangeError::Invalid)?;
        draft.topology.settings = settings.or(&draft.topology.settings);
        draft.topology.resources.extend(resources);
        return Ok(());
    }
    let Some(known) = Call::named(method) else { return unsupported::answer(method).map(drop) };
    let args = Args::new(known, &call["params"])?;
    match known.kind {
        MethodKind::Query(_) => Ok(()),
        MethodKind::Edit(edit) | MethodKind::Act(_, Some(edit)) => {
            edit(draft, &args)?;
            if let (Ok(uuid), Ok(name)) = (args.text("uuid"), args.text("name").map(Name::new)) {
                draft.uuids.insert(uuid.to_ascii_lowercase(), section::BDEV.id(&name?));
            }
            qos::link(draft)
        }
        MethodKind::Act(_, None) => {
            let cause = "a file says what there is to be at each start, and this happens once";
            Err(Problem::new(cause, "call it when the daemon runs").into())
        }
    }
}
