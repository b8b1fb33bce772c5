//! The manager: an array's own task, which does all the work that no request asks for.
//!
//! The manager assembles or creates the array and recovers it. From then on it does three things
//! concurrently: it [writes superblocks](superblock_writer), it finishes transactions that were cut
//! short, and it adds members and [resyncs](resync) rows. Each replica also has a
//! [monitor](replica_monitor).

mod assemble;
mod catch_up;
mod claim;
mod create;
mod examine;
mod formatting;
mod freshest;
mod history;
mod hot_add;
mod last_primary;
mod leasing;
pub(crate) mod narrow;
mod re_add;
mod recover;
mod replica_monitor;
pub(crate) mod resync;
mod scan;
mod superblock_writer;
mod takeover;

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bdev::{IoError, Opening};
use executor::Local;
use futures_lite::future::{or, yield_now};

use crate::array::tasks::report_new_tasks;
use crate::clock::now;
use crate::format::table::Table;
use crate::shared::{CachedView, MemberRole, RETRY_INTERVAL, Shared, State};
use crate::stripe::StripeBatch;
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error, Member};
use assemble::Assembled;
pub use formatting::check_unleased;
use history::History;
pub(crate) use hot_add::check_redundant;
use last_primary::LastPrimary;
pub(crate) use leasing::Leasing;
use re_add::ReAdd;
use resync::Resync;
pub(crate) use takeover::TAKEOVER_JUMP;

const DEPTH: usize = 16;

/// An upgrade counts as ended after this long. An array that is resumed because the upgrade has
/// failed is never told so.
pub(crate) const LONGEST_UPGRADE: Duration = Duration::from_secs(600);

/// The rows that a resync takes at a time: up to 1 MiB of each member.
fn resync_rows(shared: &Shared) -> usize {
    4 * shared.geometry.lane_rows
}

/// Runs the manager. Calls `ready` once the array is open or cannot be, and ends once it is closed.
pub(crate) async fn manage(
    local: Local,
    options: ArrayOptions,
    members: Vec<Member>,
    ready: impl FnOnce(Result<Arc<Shared>, Error>),
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let channels = MemberChannels::new(&Opening::new(&local, &waker, DEPTH));
    let set_up = async {
        let Assembled { table, member_list, is_new, continues_run, stored } =
            assemble::assemble(&mut channels.sibling(), &options, &members).await?;
        let mut state = State::new(table, member_list, options.rebuild_rate, waker.clone());
        (state.is_new, state.quorum_timing) =
            (is_new, options.quorum.unwrap_or(state.quorum_timing));
        (state.leasing, state.continues_run) =
            (Leasing::of(&options).map(Leasing::after_start), continues_run);
        let mut last_primary = LastPrimary::load(options.last_primary.as_ref());
        if is_new {
            // Without the record, the array merely needs more replicas at its next start.
            let _ = last_primary.note(&state.table, state.view.local);
        }
        let shared = Shared::new(&options.name, options.atomic_sectors, state)?;
        *shared.upgrade_deadline.lock() = options.resumes.then(|| now() + LONGEST_UPGRADE);
        shared.publish(&mut shared.state());
        let history = open_history(&shared, &options, stored.as_ref())?;
        inherit_failed_flushes(&shared);
        let (cached, lane_rows) = (CachedView::new(&shared, None), shared.geometry.lane_rows);
        let stripes = |rows| StripeBatch::new(&cached, channels.sibling(), rows);
        let superblock_writer = superblock_writer::SuperblockWriter::new(
            &shared,
            channels.sibling(),
            last_primary,
            history,
        )?;
        Ok((superblock_writer, [stripes(lane_rows)?, stripes(1)?, stripes(resync_rows(&shared))?]))
    };
    let (superblock_writer, [orphan_stripes, narrow_stripes, mut stripes]) = match set_up.await {
        Ok(parts) => parts,
        Err(error) => return ready(Err(error)),
    };
    let on_task = options.on_task.clone();
    drop((members, options));
    let shared = stripes.shared.clone();
    let drain_on_close = async {
        shared.until(|state| state.closing.then_some(())).await;
        channels.hurry();
        pending().await
    };
    let main = async {
        match start(&mut stripes).await {
            Ok(()) => ready(Ok(stripes.shared.clone())),
            Err(error) => {
                leasing::release_where(&shared, &channels, |_| true).await;
                return ready(Err(error));
            }
        }
        let monitors = replica_monitor::monitor_all(stripes.shared.clone(), channels.sibling());
        let watchers =
            or(leasing::watch(&shared, channels.new_timer()), report_new_tasks(&shared, on_task));
        or(or(run_background(&local, &mut stripes), monitors), watchers).await;
        // If this fails, the next start recovers.
        let _ = close(&mut stripes).await;
    };
    or(
        or(or(drain_on_close, main), recover::finish_orphans(orphan_stripes)),
        or(superblock_writer.serve(), narrow::narrow_intents(narrow_stripes)),
    )
    .await;
    leasing::release_where(&shared, &channels, |_| true).await;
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
            state.request_commit();
        }
    }
    Ok(history)
}

/// Clears the flush failures that members had in an earlier run. Recovery makes those members agree
/// with the ones that kept their caches. If too few did, the array's next flush reports the loss,
/// and its new cache epoch tells each guest.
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

async fn start(stripes: &mut StripeBatch) -> Result<(), Error> {
    if stripes.shared.state().requested > 0 {
        stripes.shared.commit().await?;
    }
    recover::recover(stripes).await?;
    stripes.follow();
    let leases = stripes.cached.view.serving().filter_map(|(_, device)| device.lease.get());
    leases.for_each(|lease| lease.clear_lost_writes());
    stripes.shared.state().served_this_run = stripes.alive;
    match hot_add::admit(stripes).await {
        // Adding the member is tried again once the array runs.
        Err(Error::Io(IoError::NoSpace)) => Ok(()),
        admitted => admitted,
    }
}

async fn run_background(local: &Local, stripes: &mut StripeBatch) {
    let (shared, mut resync) = (stripes.shared.clone(), Resync::default());
    let mut re_add = ReAdd::default();
    while !shared.state().closing {
        let addition = shared.state().additions.pop_front();
        if let Some(addition) = addition {
            // The caller may have stopped waiting.
            let _ =
                addition.reply.send(hot_add::add(stripes, &addition.member, addition.force).await);
        }
        let look = |state: &State| {
            (state.barrier, state.rate, state.rejoining, state.departures, state.stall())
        };
        let seen = look(&shared.state());
        leasing::release_where(&shared, &stripes.channels, MemberRole::has_left).await;
        let next_return = re_add.step(stripes).await;
        let pause = match hot_add::admit(stripes).await {
            Ok(()) => resync.step(stripes).await,
            Err(Error::Io(_)) => Some(RETRY_INTERVAL),
            // An array that has stopped does nothing more, and says so itself.
            Err(_) => None,
        };
        let pause = pause.into_iter().chain(next_return).min();
        stripes.follow();
        let rest = async {
            match pause {
                Some(pause) => local.sleep(pause).await,
                None => pending().await,
            }
        };
        let change = shared.until(|state| {
            let has_changed = look(state) != seen || !state.additions.is_empty();
            (has_changed || state.closing).then_some(())
        });
        or(rest, change).await;
        yield_now().await;
    }
    resync.save(stripes).await;
}

/// Leaves nothing in the logs, so that the next start has nothing to do.
async fn close(stripes: &mut StripeBatch) -> Result<(), Error> {
    hot_add::quiesce(&stripes.shared).await?;
    stripes.follow();
    if !stripes.cached.view.is_unwritten && !stripes.shared.replays_writes() {
        stripes.flush().await?;
        match stripes.shared.locks.lanes_used() {
            0 => {}
            used => recover::clear_logs(stripes, 0..used).await?,
        }
    }
    if !stripes.cached.view.has_extended_log {
        return Ok(());
    }
    stripes.shared.set_extended_log(false);
    let committed = stripes.shared.commit().await;
    warn_of_extended_logs(&stripes.shared);
    committed
}

/// Names the members that the commit has not reached, and which may so keep the feature.
fn warn_of_extended_logs(shared: &Shared) {
    use MemberRole::{Foreign, Serving, Spare};
    let state = shared.state();
    let listed = state.member_list.iter();
    let out = listed.filter(|it| !matches!(it.role, Serving(_) | Spare { .. } | Foreign));
    let names: Vec<_> = out.map(|it| &it.name).collect();
    if !names.is_empty() {
        tracing::warn!(
            "array {:?}: an earlier release may refuse it, as {names:?} are out of service; add \
             them again or leave them out before you go back to one",
            shared.name
        );
    }
}
