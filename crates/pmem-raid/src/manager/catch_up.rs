//! Catch-up: copies to one replica the rows in its backlog.
//!
//! In *precopy*, the replica is given what it has missed, at its own pace, and no write waits for
//! it. Then it *rejoins*: it gets new writes like the rest, and the remaining rows are copied under
//! their locks. A replica that is too slow for that is set aside, and returns to precopy.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

use super::hot_add::{put_in_service, quiesce};
use crate::clock::{Timer, now};
use crate::format::table::Condition;
use crate::geometry::{LOG_START, ROW_BYTES, bit};
use crate::member::Device;
use crate::shared::{Backlog, MemberRole, RowId, Shared};
use crate::stripe::{RepairMode, RepairStats, StripeBatch};

/// How long precopy pauses when the backlog is empty.
const IDLE_PAUSE: Duration = Duration::from_millis(20);

/// The most rows that are locked for a rejoining replica at a time.
const LOCKED_ROWS: usize = 32;

/// A throttled copy takes at least this many steps a second.
const STEPS: u64 = 20;

pub(super) struct CatchUp {
    stripes: StripeBatch,
    shared: Arc<Shared>,
    device: Arc<Device>,
    slot: usize,
    timer: Timer,
    /// The rows that the current step has taken from the backlog and has yet to copy.
    step: Vec<u64>,
    /// The rows that were taken from the backlog for later steps.
    taken: VecDeque<Range<u64>>,
    /// The row at which the pass over the backlog goes on.
    cursor: u64,
    /// How many passes over the backlog have ended.
    passes: u64,
}

impl CatchUp {
    pub(super) fn new(mut stripes: StripeBatch, device: &Arc<Device>, slot: usize) -> Self {
        stripes.channels.precopy_target = Some((slot, device.clone()));
        let (shared, timer, device) =
            (stripes.shared.clone(), stripes.channels.new_timer(), device.clone());
        let (step, taken) = Default::default();
        Self { stripes, shared, device, slot, timer, step, taken, cursor: 0, passes: 0 }
    }

    /// Brings the replica back. Precopy lasts until `backoff`, unless the quorum needs the replica.
    /// Returns false after an error, and true if the replica is back or was only too slow.
    pub(super) async fn run(mut self, backoff: Instant) -> bool {
        if self.precopy_backlog(backoff).await.is_none() {
            return false;
        }
        self.shared.state().rejoining |= bit(self.slot);
        let has_rejoined = self.rejoin().await.is_some();
        let mut state = self.shared.state();
        if !has_rejoined && state.role_of(&self.device) == Some(MemberRole::Serving(self.slot)) {
            self.shared.set_aside(&mut state, &self.device, "it could not finish catching up");
        }
        state.rejoining &= !bit(self.slot);
        state.manager.wake_by_ref();
        !self.device.is_doubtful.load(SeqCst) && state.stall().is_none()
    }

    fn backlog(&self) -> &Backlog {
        let replicas = self.shared.replicas.as_ref().expect("only replicas catch up");
        &replicas.backlogs[self.slot]
    }

    /// `Some` if the replica still has this role, and its backlog lists all that it lacks.
    fn check(&self, role: MemberRole) -> Option<()> {
        let state = self.shared.state();
        let is_running = state.stopped.is_none() && !state.is_cut_off;
        let is_known = !self.device.has_abandoned_io() && !self.device.is_doubtful.load(SeqCst);
        (is_running && is_known && state.role_of(&self.device) == Some(role)).then_some(())
    }

    /// Fills `step` with rows in ascending order. It stays empty only if the backlog is empty.
    fn take(&mut self, most: usize) {
        let paced = (self.shared.state().rate / STEPS / ROW_BYTES).clamp(1, most as u64);
        let mut from_start = self.cursor == 0;
        while (self.step.len() as u64) < paced {
            match self.taken.front_mut().map(Iterator::next) {
                Some(Some(row)) => self.step.push(row),
                Some(None) => _ = self.taken.pop_front(),
                None => match self.backlog().take(self.cursor) {
                    Some(rows) => {
                        self.cursor = rows.end;
                        self.taken.push_back(rows);
                    }
                    None => {
                        (self.cursor, self.passes) = (0, self.passes + 1);
                        if std::mem::replace(&mut from_start, true) || !self.step.is_empty() {
                            break;
                        }
                    }
                },
            }
        }
        self.step.sort_unstable();
        self.step.dedup();
    }

    /// Counts the step as done, and keeps to the rate unless writes are waiting for the replica.
    async fn pace(&mut self, start: Instant) {
        let len = self.step.drain(..).len() as u64 * ROW_BYTES;
        let pause = {
            let mut state = self.shared.state();
            state.rebuilt += len;
            if state.has_quorum() { len as f64 / state.rate as f64 } else { 0.0 }
        };
        self.timer.sleep(Duration::from_secs_f64(pause).saturating_sub(now() - start)).await;
        yield_now().await;
    }

    async fn precopy_backlog(&mut self, backoff: Instant) -> Option<()> {
        let away = MemberRole::Away(Some(self.slot));
        while self.passes == 0 || now() < backoff && self.shared.state().has_quorum() {
            let start = now();
            self.take(self.stripes.capacity());
            // A write adds its rows only after it has abandoned its request.
            self.check(away)?;
            if !self.step.is_empty() {
                self.stripes.precopy(self.slot, &self.step).await.then_some(())?;
                self.pace(start).await;
            } else if self.shared.state().has_quorum() {
                self.timer.sleep(IDLE_PAUSE.min(backoff.saturating_duration_since(start))).await;
            }
        }
        self.flush().await?;
        self.check(away)
    }

    async fn flush(&mut self) -> Option<()> {
        self.stripes.follow();
        self.stripes.alive = bit(self.slot);
        self.stripes.flush().await.ok()
    }

    async fn rejoin(&mut self) -> Option<()> {
        let (shared, slot) = (self.shared.clone(), self.slot);
        let (away, serving) = (MemberRole::Away(Some(slot)), MemberRole::Serving(slot));
        // The rows in the replica's log must be in the superblocks before the log is cleared, and
        // no write from the replica's last time in service may still be in flight.
        shared.commit().await.ok()?;
        quiesce(&shared).await.ok()?;
        self.check(away)?;
        self.stripes.follow();
        self.stripes.channels.zero(slot, LOG_START, shared.geometry.payload(0) - LOG_START);
        self.stripes.complete("clearing its log").await.ok()?;
        self.check(away)?;
        put_in_service(&shared, &self.device, away, (slot, None)).then_some(())?;
        self.stripes.channels.precopy_target = None;
        shared.commit().await.ok()?;
        // After this, every write that skipped the replica is in its backlog, and no later write
        // skips it.
        quiesce(&shared).await.ok()?;
        loop {
            let start = now();
            self.take(LOCKED_ROWS.min(self.stripes.capacity()));
            self.check(serving)?;
            if self.step.is_empty() {
                break;
            }
            self.copy_locked().await?;
            self.check(serving)?;
            self.pace(start).await;
        }
        self.stripes.follow();
        self.stripes.alive &= bit(slot);
        self.stripes.flush().await.ok()?;

        let mut state = shared.state();
        let is_sound = !self.device.is_doubtful.load(SeqCst);
        (is_sound && state.role_of(&self.device) == Some(serving)).then_some(())?;
        let entry = &mut state.table.slots[slot];
        (entry.condition, entry.trusted) = (Condition::InSync, shared.geometry.rows[slot]);
        shared.change(&mut state);
        tracing::info!("array {:?}: {:?} has caught up", shared.name, self.device.name);
        Some(())
    }

    /// Copies the step's rows that are unlocked, or else waits for the first. The rest are left for
    /// a later step.
    async fn copy_locked(&mut self) -> Option<()> {
        let (mode, mut stats) = (RepairMode::Rebuild(bit(self.slot)), RepairStats::default());
        let Self { stripes, step, taken, .. } = self;
        let first = step[0];
        stripes.guard.release();
        let is_any_free =
            step.iter().filter(|&&row| stripes.guard.try_lock(RowId { group: 0, row })).count() > 0;
        step.retain(|&row| {
            let stays =
                stripes.guard.rows().iter().any(|id| id.row == row) || !is_any_free && row == first;
            taken.extend((!stays).then_some(row..row + 1));
            stays
        });
        let result = match is_any_free {
            true => stripes.repair_rows(mode, &mut stats).await,
            false => stripes.repair_range(0, first..first + 1, mode, &mut stats).await,
        };
        stripes.guard.release();
        (result.is_ok() && stats.unreadable == 0).then_some(())
    }
}

impl Drop for CatchUp {
    fn drop(&mut self) {
        let step = self.step.iter().map(|&row| row..row + 1);
        step.chain(self.taken.iter().cloned()).for_each(|rows| self.backlog().add(rows));
    }
}
