//! An array's own task, which does all that no request asks for.
//!
//! It assembles or creates the array and recovers it. From then on its three parts run side by
//! side: one [commits](scribe), one finishes the transactions that were cut short, and one takes
//! in members and [sweeps](sweep) over the rows. Replicas also have a [minder] each.

mod assemble;
mod catch_up;
mod claim;
mod create;
mod elect;
mod examine;
mod formatting;
mod history;
mod join;
mod leasing;
mod minder;
mod muster;
mod recover;
mod returns;
mod scribe;
pub(crate) mod sweep;
mod takeover;
mod witness;

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use bdev::{IoError, Opening};
use executor::Local;
use futures_lite::future::{or, yield_now};

use crate::desk::Desk;
use crate::desk::ports::Ports;
use crate::format::table::Table;
use crate::shared::{RETRY_INTERVAL, Shared, Standing, State, Viewer};
use crate::{ArrayOptions, Error, Member};
use assemble::Assembled;
pub use formatting::check_unleased;
use history::History;
pub(crate) use join::check_redundant;
pub(crate) use leasing::Leasing;
use returns::Returns;
use sweep::Sweeper;
pub(crate) use takeover::LEAP;
use witness::Witness;

const DEPTH: usize = 16;

/// The rows that a sweep takes at a time: up to 1 MiB of each member.
fn sweep_rows(shared: &Shared) -> usize {
    4 * shared.geometry.lane_rows
}

/// Calls `ready` once the array is open or cannot be, and ends once it is closed.
pub(crate) async fn keep(
    local: Local,
    options: ArrayOptions,
    members: Vec<Member>,
    ready: impl FnOnce(Result<Arc<Shared>, Error>),
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let ports = Ports::new(&Opening::new(&local, &waker, DEPTH));
    let set_up = async {
        let Assembled { table, roster, is_new, continues_run, stored } =
            assemble::assemble(&mut ports.sibling(), &options, &members).await?;
        let mut state = State::new(table, roster, options.rebuild_rate, waker.clone());
        (state.is_new, state.patience) = (is_new, options.quorum.unwrap_or(state.patience));
        (state.leasing, state.continues_run) = (Leasing::of(&options), continues_run);
        let mut witness = Witness::load(options.witness.as_ref());
        if is_new {
            // Without it, the array only asks for more at its next start.
            let _ = witness.note(&state.table, state.view.local);
        }
        let shared = Shared::new(&options.name, options.atomic_sectors, state)?;
        shared.publish(&mut shared.state());
        let history = open_history(&shared, &options, stored.as_ref())?;
        inherit_failed_flushes(&shared);
        let (viewer, lane_rows) = (Viewer::new(&shared, None), shared.geometry.lane_rows);
        let desk = |rows| Desk::new(&viewer, ports.sibling(), rows);
        let scribe = scribe::Scribe::new(&shared, ports.sibling(), witness, history)?;
        Ok((scribe, desk(lane_rows)?, desk(sweep_rows(&shared))?))
    };
    let (scribe, orphanage, mut desk) = match set_up.await {
        Ok(parts) => parts,
        Err(error) => return ready(Err(error)),
    };
    drop((members, options));
    let shared = desk.shared.clone();
    let hurry_to_close = async {
        shared.until(|state| state.closing.then_some(())).await;
        ports.hurry();
        pending().await
    };
    let main = async {
        match start(&mut desk).await {
            Ok(()) => ready(Ok(desk.shared.clone())),
            Err(error) => {
                leasing::release_those(&shared, &ports, |_| true).await;
                return ready(Err(error));
            }
        }
        let minders = minder::mind_all(desk.shared.clone(), ports.sibling());
        or(or(chores(&local, &mut desk), minders), leasing::watch(&shared, ports.new_timer()))
            .await;
        // If this fails, the next start recovers.
        let _ = close(&mut desk).await;
    };
    or(or(or(hurry_to_close, main), recover::finish_orphans(orphanage)), scribe.serve()).await;
    leasing::release_those(&shared, &ports, |_| true).await;
}

/// Compares the members' caches with the last run's, and notes what the members have now.
fn open_history(
    shared: &Shared,
    options: &ArrayOptions,
    stored: Option<&Table>,
) -> Result<History, Error> {
    let mut state = shared.state();
    let mut history = History::load(options.state_dir.as_deref(), state.table.array);
    // A write through the log is durable when it completes.
    history.compare_caches(&mut state, !shared.replays_writes())?;
    match stored {
        Some(stored) => history.note(stored, &state.view, state.cache_epoch, true),
        None => {
            history.forget_commits();
            state.ask();
        }
    }
    Ok(history)
}

/// Lets members flush again that failed to in an earlier run. Recovery makes them agree with those
/// that have kept their caches. If those are too few, the array's next flush reports the loss, as its
/// new cache epoch does to each guest.
fn inherit_failed_flushes(shared: &Shared) {
    let view = shared.state().view.clone();
    let failed: Vec<_> = view.serving().filter(|(_, it)| it.bdev.has_failed_flush()).collect();
    for (_, device) in &failed {
        tracing::warn!("array {:?}: {:?} has failed a flush before", shared.name, device.name);
        device.io().clear_flush_failure();
    }
    let state = &mut *shared.state();
    let is_kept = shared.replays_writes() || shared.geometry.survives_on(state.kept_cache);
    if !failed.is_empty() && !is_kept {
        shared.lose_writes(state, IoError::WritesLost);
    }
}

async fn start(desk: &mut Desk) -> Result<(), Error> {
    if desk.shared.state().asked > 0 {
        desk.shared.commit().await?;
    }
    recover::recover(desk).await?;
    desk.follow();
    let leases = desk.viewer.view.serving().filter_map(|(_, device)| device.lease.get());
    leases.for_each(|lease| lease.clear_lost_writes());
    desk.shared.state().vouched = desk.alive;
    match join::admit(desk).await {
        // It is tried again once the array runs.
        Err(Error::Io(IoError::NoSpace)) => Ok(()),
        admitted => admitted,
    }
}

async fn chores(local: &Local, desk: &mut Desk) {
    let (shared, mut sweeper) = (desk.shared.clone(), Sweeper::default());
    let mut returns = Returns::default();
    while !shared.state().closing {
        let addition = shared.state().additions.pop_front();
        if let Some(addition) = addition {
            // The one who asked may have stopped waiting.
            let _ = addition.reply.send(join::add(desk, &addition.member, addition.force).await);
        }
        let look = |state: &State| {
            (state.gate, state.rate, state.rejoining, state.departures, state.stall())
        };
        let seen = look(&shared.state());
        leasing::release_those(&shared, &desk.ports, Standing::has_left).await;
        let next_return = returns.step(desk).await;
        let pause = match join::admit(desk).await {
            Ok(()) => sweeper.step(desk).await,
            Err(Error::Io(_)) => Some(RETRY_INTERVAL),
            // An array that has stopped does nothing more, and says so itself.
            Err(_) => None,
        };
        let pause = pause.into_iter().chain(next_return).min();
        desk.follow();
        let rest = async {
            match pause {
                Some(pause) => local.sleep(pause).await,
                None => pending().await,
            }
        };
        let news = shared.until(|state| {
            let is_news = look(state) != seen || !state.additions.is_empty();
            (is_news || state.closing).then_some(())
        });
        or(rest, news).await;
        yield_now().await;
    }
    sweeper.save(desk).await;
}

/// Leaves nothing in the logs, so that the next start has nothing to do.
async fn close(desk: &mut Desk) -> Result<(), Error> {
    join::quiesce(&desk.shared).await?;
    desk.follow();
    if desk.viewer.view.is_dormant || desk.shared.replays_writes() {
        return Ok(());
    }
    desk.flush().await?;
    match desk.shared.locks.lanes_used() {
        0 => Ok(()),
        used => recover::clear_logs(desk, 0..used).await,
    }
}
