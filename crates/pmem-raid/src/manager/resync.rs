//! Work that goes over the rows in the background, throttled and resumable: a rebuild, a new
//! array's first sync, or a scrub.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::format::ranges::Ranges;
use crate::format::table::{Condition, ScrubMode, Table};
use crate::geometry::{Mask, ROW_BYTES, bit, each};
use crate::shared::{RETRY_INTERVAL, State};
use crate::stripe::{RepairMode, RepairStats, StripeBatch};
use crate::{Progress, Task};

/// Progress is committed at least this often.
const SAVE_AFTER: Duration = Duration::from_secs(2);
/// Progress is committed at least this many times in a run.
const SAVES: u64 = 16;

/// A throttled resync takes at least this many steps a second.
const STEPS: u64 = 20;

/// How long a rebuild waits before it tries an unreadable row again.
const RETRY: Duration = Duration::from_secs(5);

/// The work that a table calls for, and the row that it goes on from.
fn due(table: &Table) -> Option<(RepairMode, u64)> {
    let rebuilding = table.slots_where(|condition| condition == Condition::Rebuilding);
    if let Some(first) = each(rebuilding).next().map(|member| table.slots[member]) {
        let alike = |&m: &usize| {
            (table.slots[m].cursor, table.slots[m].trusted) == (first.cursor, first.trusted)
        };
        return Some((
            RepairMode::Rebuild(each(rebuilding).filter(alike).map(bit).sum()),
            first.cursor,
        ));
    }
    // A sync or scrub waits for all members, since its writes are not marked for one that is away.
    match table.scrub.mode {
        _ if table.in_sync() != table.geometry.all() => None,
        _ if table.synced < table.geometry.rows[0] => Some((RepairMode::Resync, table.synced)),
        ScrubMode::Check => Some((RepairMode::Check, table.scrub.cursor)),
        ScrubMode::Repair => Some((RepairMode::Repair(table.scrub.trust_rule), table.scrub.cursor)),
        ScrubMode::Off | ScrubMode::Ended => None,
    }
}

/// The next run of rows to do.
fn next_rows(table: &Table, mode: RepairMode, row: u64) -> Option<Range<u64>> {
    match mode {
        RepairMode::Rebuild(members) => table.rows_to_rebuild(each(members).next()?, row),
        _ => Some(row..table.geometry.rows[0]).filter(|rows| !rows.is_empty()),
    }
}

/// The members that the work which is due rebuilds.
pub(crate) fn rebuild_targets(table: &Table) -> Mask {
    match due(table) {
        Some((RepairMode::Rebuild(members), _)) => members,
        _ => 0,
    }
}

/// The bytes that the rebuild of `member` has left to copy, as far as the table shows it.
pub(crate) fn bytes_to_rebuild(table: &Table, member: usize) -> u64 {
    rows_left(table, RepairMode::Rebuild(bit(member)), table.slots[member].cursor) * ROW_BYTES
}

fn rows_left(table: &Table, mode: RepairMode, row: u64) -> u64 {
    let next = |row| next_rows(table, mode, row);
    std::iter::successors(next(row), |rows| next(rows.end)).map(|rows| rows.end - rows.start).sum()
}

/// The progress of the work that is due, as far as the table shows it.
pub(crate) fn progress(table: &Table) -> Option<Progress> {
    let (mode, row) = due(table)?;
    let left = rows_left(table, mode, row);
    let (task, done) = match mode {
        RepairMode::Rebuild(members) if each(members).any(|m| table.slots[m].trusted > row) => {
            (Task::CatchUp, 0)
        }
        RepairMode::Rebuild(_) => (Task::Rebuild, row),
        RepairMode::Resync => (Task::Sync, row),
        RepairMode::Check | RepairMode::Repair(_) => (Task::Scrub, row),
    };
    let (done, total) = (done * ROW_BYTES, (done + left) * ROW_BYTES);
    Some(Progress { task, done, total, time_left: None, problem: None })
}

struct Run {
    mode: RepairMode,
    /// The barrier under which the run began. A change of membership ends the run.
    barrier: u64,
    row: u64,
    /// What the run has found since its progress was last saved.
    stats: RepairStats,
    unsaved: u64,
    saved_at: Instant,
    progress: Progress,
    /// The time at which the present rate was set, the rate, and the bytes that were done by then.
    paced: (Instant, u64, u64),
}

#[derive(Default)]
pub(super) struct Resync(Option<Run>);

impl Resync {
    /// The rows of the next step, which are none at the end of the run.
    fn plan(&mut self, state: &State, most: u64) -> Option<Range<u64>> {
        if self.0.as_ref().is_none_or(|run| run.barrier != state.barrier) {
            self.0 =
                due(&state.table).zip(progress(&state.table)).map(|((mode, row), progress)| {
                    let (barrier, now, stats) =
                        (state.barrier, Instant::now(), RepairStats::default());
                    let paced = (now, state.rate, progress.done);
                    Run { mode, barrier, row, stats, unsaved: 0, saved_at: now, progress, paced }
                });
        }
        let run = self.0.as_mut().filter(|_| state.stopped.is_none() && state.rejoining == 0)?;
        if run.paced.1 != state.rate {
            run.paced = (Instant::now(), state.rate, run.progress.done);
        }
        let end = state.table.geometry.rows[0];
        let rows = next_rows(&state.table, run.mode, run.row).unwrap_or(end..end);
        Some(rows.start..rows.end.min(rows.start + (state.rate / STEPS / ROW_BYTES).clamp(1, most)))
    }

    /// Does one step of the work that is due. Returns the pause before the next step, if there is
    /// one.
    pub(super) async fn step(&mut self, stripes: &mut StripeBatch) -> Option<Duration> {
        let (shared, start) = (stripes.shared.clone(), Instant::now());
        let rows = self.plan(&shared.state(), stripes.capacity() as u64)?;
        let (run, geometry) = (self.0.as_mut()?, &shared.geometry);
        let members =
            if let RepairMode::Rebuild(members) = run.mode { members } else { geometry.all() };
        let mut stats = run.stats.clone();
        for group in geometry.groups().filter(|&group| geometry.group(group) & members != 0) {
            if stripes.repair_range(group, rows.clone(), run.mode, &mut stats).await.is_err() {
                return Some(RETRY_INTERVAL);
            }
        }
        run.stats = stats;
        let (len, is_rebuild) =
            ((rows.end - rows.start) * ROW_BYTES, matches!(run.mode, RepairMode::Rebuild(_)));
        if is_rebuild && std::mem::take(&mut run.stats.unreadable) > 0 {
            // To go on would put wrong data on the member.
            let at = geometry.data_start + rows.start * ROW_BYTES;
            let problem = format!(
                "the other members cannot be read within {len} bytes of their byte {at}; \
                 repair that, or write the data again"
            );
            if run.progress.problem.replace(problem.clone()).is_none() {
                tracing::error!("array {:?}: the rebuild waits, as {problem}", shared.name);
            }
            run.progress.time_left = None;
            shared.state().progress = Some((run.barrier, run.progress.clone()));
            return Some(RETRY);
        }

        (run.row, run.unsaved) = (rows.end, run.unsaved + len);
        let (progress, (since, rate, before)) = (&mut run.progress, run.paced);
        (progress.done, progress.problem) = (progress.done + len, None);
        progress.total = progress.total.max(progress.done);
        let pause =
            Duration::from_secs_f64(len as f64 / rate as f64).saturating_sub(start.elapsed());
        let share = (progress.total - progress.done) as f64 / (progress.done - before) as f64;
        progress.time_left =
            Duration::try_from_secs_f64((since.elapsed() + pause).as_secs_f64() * share).ok();
        {
            let mut state = shared.state();
            state.progress = Some((run.barrier, progress.clone()));
            state.rebuilt += if is_rebuild { len } else { 0 };
        }
        if rows.is_empty()
            || run.unsaved > progress.total / SAVES
            || run.saved_at.elapsed() > SAVE_AFTER
        {
            self.save(stripes).await;
        }
        Some(pause)
    }

    /// Commits the progress, and ends the run if it has reached the last row.
    pub(super) async fn save(&mut self, stripes: &mut StripeBatch) {
        let (Some(run), shared) = (&mut self.0, stripes.shared.clone()) else { return };
        if let RepairMode::Rebuild(members) = run.mode {
            stripes.follow();
            stripes.alive &= members;
            if stripes.flush().await.is_err() {
                return;
            }
        }
        (run.unsaved, run.saved_at) = (0, Instant::now());
        let is_through = run.row == shared.geometry.rows[0];
        {
            let mut state = shared.state();
            if state.barrier != run.barrier {
                return;
            }
            record(&mut state.table, run, is_through);
            if is_through {
                tracing::info!("array {:?}: the {} has ended", shared.name, run.progress.task);
                shared.change(&mut state);
            } else {
                shared.publish(&mut state);
            }
        }
        // The commit fails only if the array has stopped, which the status reports.
        let _ = shared.commit().await;
    }
}

fn record(table: &mut Table, run: &mut Run, is_through: bool) {
    match run.mode {
        RepairMode::Rebuild(members) => {
            table.guessed.merge(&std::mem::take(&mut run.stats.disputed));
            for member in each(members) {
                let slot = &mut table.slots[member];
                (slot.cursor, slot.trusted) = (run.row, slot.trusted.max(run.row));
                if is_through {
                    (slot.condition, slot.cursor) = (Condition::InSync, 0);
                }
            }
        }
        RepairMode::Resync => table.synced = run.row,
        RepairMode::Check | RepairMode::Repair(_) => {
            let (scrub, stats) = (&mut table.scrub, std::mem::take(&mut run.stats));
            scrub.cursor = run.row;
            scrub.mismatched += stats.mismatched;
            scrub.corrected += stats.corrected;
            scrub.unreadable += stats.unreadable;
            scrub.disputed.merge(&stats.disputed);
            if is_through {
                scrub.mode = ScrubMode::Ended;
                if scrub.mismatched == scrub.corrected {
                    table.guessed = Ranges::default();
                    table.slots.iter_mut().for_each(|slot| slot.is_unchecked_copy = false);
                }
            }
        }
    }
}
