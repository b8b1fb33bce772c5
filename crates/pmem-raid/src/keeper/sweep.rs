//! Work that goes over the rows in the background, throttled and resumable: a rebuild, a new
//! array's first sync, or a scrub.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::desk::{Desk, Mending, Tally};
use crate::format::ranges::Ranges;
use crate::format::table::{Condition, ScrubMode, Table};
use crate::geometry::{ROW_BYTES, bit, each};
use crate::shared::{RETRY_INTERVAL, State};
use crate::{Progress, Task};

/// Progress is committed after this long, and this many times in all.
const SAVE_AFTER: Duration = Duration::from_secs(2);
const SAVES: u64 = 16;

/// A throttled sweep takes at least this many steps a second.
const STEPS: u64 = 20;

/// How long a rebuild waits before it tries an unreadable row again.
const RETRY: Duration = Duration::from_secs(5);

/// The work that a table calls for, and the row that it goes on from.
fn due(table: &Table) -> Option<(Mending, u64)> {
    let rebuilding = table.those(|condition| condition == Condition::Rebuilding);
    if let Some(first) = each(rebuilding).next().map(|member| table.slots[member]) {
        let alike = |&m: &usize| {
            (table.slots[m].cursor, table.slots[m].trusted) == (first.cursor, first.trusted)
        };
        return Some((
            Mending::Rebuild(each(rebuilding).filter(alike).map(bit).sum()),
            first.cursor,
        ));
    }
    // What these change is not marked for a member that is away.
    match table.scrub.mode {
        _ if table.in_sync() != table.geometry.all() => None,
        _ if table.synced < table.geometry.rows[0] => Some((Mending::Resync, table.synced)),
        ScrubMode::Check => Some((Mending::Check, table.scrub.cursor)),
        ScrubMode::Repair => Some((Mending::Repair(table.scrub.ruling), table.scrub.cursor)),
        ScrubMode::Off | ScrubMode::Ended => None,
    }
}

/// The next run of rows to do.
fn next_rows(table: &Table, how: Mending, row: u64) -> Option<Range<u64>> {
    match how {
        Mending::Rebuild(members) => table.owed(each(members).next()?, row),
        _ => Some(row..table.geometry.rows[0]).filter(|rows| !rows.is_empty()),
    }
}

/// The progress of the work that is due, as far as the table shows it.
pub(crate) fn progress(table: &Table) -> Option<Progress> {
    let (how, row) = due(table)?;
    let runs = std::iter::successors(next_rows(table, how, row), |r| next_rows(table, how, r.end));
    let left = runs.map(|rows| rows.end - rows.start).sum::<u64>();
    let (task, done) = match how {
        Mending::Rebuild(members) if each(members).any(|m| table.slots[m].trusted > row) => {
            (Task::CatchUp, 0)
        }
        Mending::Rebuild(_) => (Task::Rebuild, row),
        Mending::Resync => (Task::Sync, row),
        Mending::Check | Mending::Repair(_) => (Task::Scrub, row),
    };
    let (done, total) = (done * ROW_BYTES, (done + left) * ROW_BYTES);
    Some(Progress { task, done, total, time_left: None, problem: None })
}

struct Run {
    how: Mending,
    /// The run is void once the membership has changed.
    gate: u64,
    row: u64,
    /// Since the last save.
    tally: Tally,
    unsaved: u64,
    saved_at: Instant,
    progress: Progress,
    /// When the present rate was set, what it is, and how much was done then.
    paced: (Instant, u64, u64),
}

#[derive(Default)]
pub(super) struct Sweeper(Option<Run>);

impl Sweeper {
    /// The rows of the next step, which are none at the end of the run.
    fn plan(&mut self, state: &State, most: u64) -> Option<Range<u64>> {
        if self.0.as_ref().is_none_or(|run| run.gate != state.gate) {
            self.0 = due(&state.table).zip(progress(&state.table)).map(|((how, row), progress)| {
                let (gate, now, tally) = (state.gate, Instant::now(), Tally::default());
                let paced = (now, state.rate, progress.done);
                Run { how, gate, row, tally, unsaved: 0, saved_at: now, progress, paced }
            });
        }
        let run = self.0.as_mut().filter(|_| state.stopped.is_none() && state.rejoining == 0)?;
        if run.paced.1 != state.rate {
            run.paced = (Instant::now(), state.rate, run.progress.done);
        }
        let end = state.table.geometry.rows[0];
        let rows = next_rows(&state.table, run.how, run.row).unwrap_or(end..end);
        Some(rows.start..rows.end.min(rows.start + (state.rate / STEPS / ROW_BYTES).clamp(1, most)))
    }

    /// Returns how long to rest before the next step, if there is one.
    pub(super) async fn step(&mut self, desk: &mut Desk) -> Option<Duration> {
        let (shared, start) = (desk.shared.clone(), Instant::now());
        let rows = self.plan(&shared.state(), desk.capacity() as u64)?;
        let (run, geometry) = (self.0.as_mut()?, &shared.geometry);
        let members =
            if let Mending::Rebuild(members) = run.how { members } else { geometry.all() };
        let mut tally = run.tally.clone();
        for group in geometry.groups().filter(|&group| geometry.group(group) & members != 0) {
            if desk.mend_range(group, rows.clone(), run.how, &mut tally).await.is_err() {
                return Some(RETRY_INTERVAL);
            }
        }
        run.tally = tally;
        let (len, is_rebuild) =
            ((rows.end - rows.start) * ROW_BYTES, matches!(run.how, Mending::Rebuild(_)));
        if is_rebuild && std::mem::take(&mut run.tally.unreadable) > 0 {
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
            shared.state().progress = Some((run.gate, run.progress.clone()));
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
            state.progress = Some((run.gate, progress.clone()));
            state.rebuilt += if is_rebuild { len } else { 0 };
        }
        if rows.is_empty()
            || run.unsaved > progress.total / SAVES
            || run.saved_at.elapsed() > SAVE_AFTER
        {
            self.save(desk).await;
        }
        Some(pause)
    }

    /// Commits the progress, and ends the run if it is through.
    pub(super) async fn save(&mut self, desk: &mut Desk) {
        let (Some(run), shared) = (&mut self.0, desk.shared.clone()) else { return };
        if let Mending::Rebuild(members) = run.how {
            desk.follow();
            desk.alive &= members;
            if desk.flush().await.is_err() {
                return;
            }
        }
        (run.unsaved, run.saved_at) = (0, Instant::now());
        let is_through = run.row == shared.geometry.rows[0];
        {
            let mut state = shared.state();
            if state.gate != run.gate {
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
        // Its error says that the array has stopped.
        let _ = shared.commit().await;
    }
}

fn record(table: &mut Table, run: &mut Run, is_through: bool) {
    match run.how {
        Mending::Rebuild(members) => {
            table.guessed.merge(&std::mem::take(&mut run.tally.disputed));
            for member in each(members) {
                let slot = &mut table.slots[member];
                (slot.cursor, slot.trusted) = (run.row, slot.trusted.max(run.row));
                if is_through {
                    (slot.condition, slot.cursor) = (Condition::InSync, 0);
                }
            }
        }
        Mending::Resync => table.synced = run.row,
        Mending::Check | Mending::Repair(_) => {
            let (scrub, tally) = (&mut table.scrub, std::mem::take(&mut run.tally));
            scrub.cursor = run.row;
            scrub.mismatched += tally.mismatched;
            scrub.corrected += tally.corrected;
            scrub.unreadable += tally.unreadable;
            scrub.disputed.merge(&tally.disputed);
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
