//! Closing resources in one daemon and opening them in the other, whichever way they go.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use bdev::WriteClaim;
use engine::topology::{Id, Problem};
use engine::{Engine, HandoverStates};

use super::messages::Payload;

/// Closes a stack whose devices are frozen, and adds to `payload` what the other daemon needs to
/// open it. The stack is closed even if this fails.
pub(super) fn close(
    engine: &Engine,
    stack: &BTreeSet<Id>,
    payload: &mut Payload,
    timeout: Duration,
) -> Result<(), Problem> {
    let (states, problems) = engine.hand_over(stack);
    payload.closed.extend(states);
    let mut bases = &engine.declared().topology.with_storage(stack) - stack;
    bases.retain(|id| id.section.stores_data());
    payload.finals = save_finals(engine, &bases, timeout)?;
    problems.into_iter().next().map_or(Ok(()), Err)
}

/// Waits for what `ids` do by themselves, such as once their devices are closed. A lock that this
/// process gave up after the handover would be the other daemon's.
pub(super) fn await_rest(
    engine: &Engine,
    ids: &BTreeSet<Id>,
    timeout: Duration,
) -> Result<(), Problem> {
    let is_busy = |id: &&Id| engine.instance(id).is_some_and(|it| it.running.is_busy());
    let start = Instant::now();
    while let Some(id) = ids.iter().find(is_busy) {
        if start.elapsed() >= timeout {
            let remedy = "try again, or give a longer --drain-timeout";
            return Err(Problem::new("it is still giving up its lock", remedy).of(id));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// The final states of `ids`, for those that have one.
pub(super) fn save_finals(
    engine: &Engine,
    ids: &BTreeSet<Id>,
    timeout: Duration,
) -> Result<HandoverStates, Problem> {
    await_rest(engine, ids, timeout)?;
    let mut finals = HandoverStates::new();
    for (id, instance) in ids.iter().filter_map(|id| Some((id, engine.instance(id)?))) {
        let state = instance.running.save_final().map_err(|problem| problem.of(id))?;
        if !state.is_empty() {
            finals.insert(id.clone(), state);
        }
    }
    Ok(finals)
}

/// Gives running resources the other daemon's final states. The locks that came with them stay for
/// as long as `claims`, or any claim made meanwhile.
pub(super) fn restore_finals(
    engine: &Engine,
    finals: HandoverStates,
    claims: &mut Vec<WriteClaim>,
) -> Result<(), Problem> {
    for (id, state) in finals {
        if let Some(instance) = engine.instance(&id) {
            claims.extend(instance.running.restore_final(state).map_err(|it| it.of(&id))?);
        }
    }
    Ok(())
}
