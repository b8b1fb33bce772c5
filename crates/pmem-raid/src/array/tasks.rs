//! The background work that an array has left, task by task.

use std::fmt;
use std::future::pending;
use std::sync::Arc;

use super::status::state_of;
use super::{Array, find};
use crate::format::table::Condition;
use crate::geometry::{Mask, ROW_BYTES, bit};
use crate::manager::resync;
use crate::shared::{ListedMember, MemberRole, Shared, State};
use crate::{Error, MemberState, Task};

/// A task that is under way, or that waits for its turn.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PendingTask {
    /// The kind of work. Every task on one member counts as a [`Task::Rebuild`] here.
    pub task: Task,
    /// The member that a rebuild writes.
    pub member: Option<String>,
    /// The bytes of a member that are left to do.
    pub left: u64,
    /// The bytes of the whole task, as far as the array knows them.
    pub total: u64,
    /// Why the task makes no progress, if it makes none.
    pub waits_for: Option<String>,
}

/// What [`ArrayOptions::on_task`](crate::ArrayOptions::on_task) was given.
#[derive(Clone)]
pub(crate) struct TaskCallback(pub(super) Arc<dyn Fn() + Send + Sync>);

impl fmt::Debug for TaskCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TaskCallback")
    }
}

/// The members that are being brought up to date, each with its slot.
fn rebuilding(state: &State) -> impl Iterator<Item = (&ListedMember, usize)> {
    use MemberState::{Lagging, Rebuilding, Stale};
    let is_behind =
        |it: &&ListedMember| matches!(state_of(it, &state.table), Rebuilding | Stale | Lagging);
    state.member_list.iter().filter(is_behind).filter_map(|it| Some((it, it.role.slot()?)))
}

/// Calls `callback` whenever the array has a new task. This never returns.
pub(crate) async fn report_new_tasks(shared: &Shared, callback: Option<TaskCallback>) {
    let Some(callback) = callback else { return pending().await };
    let mut known = [0; 3];
    loop {
        let has_new = |state: &mut State| {
            let (table, members) = (&state.table, rebuilding(state).map(|(_, slot)| bit(slot)));
            let tasks = [
                members.fold(0, |all, member| all | member),
                Mask::from(table.synced < table.geometry.rows[0]),
                Mask::from(table.scrub.is_running()),
            ];
            let before = std::mem::replace(&mut known, tasks);
            tasks.iter().zip(before).any(|(now, before)| now & !before != 0).then_some(())
        };
        shared.until(has_new).await;
        (callback.0)();
    }
}

impl Array {
    /// The rebuild of each member that is behind, the initial sync and the scrub, as far as the
    /// array has those to do. This waits for no I/O.
    pub fn tasks(&self) -> Vec<PendingTask> {
        let state = self.shared.state();
        let (table, rows) = (&state.table, self.shared.geometry.rows[0]);
        let running = state.progress.as_ref().filter(|(barrier, _)| *barrier == state.barrier);
        let running = running.map(|(_, progress)| progress);
        let trouble =
            (state.stopped.as_ref().map(|why| format!("the array has stopped, as {why}")))
                .or_else(|| state.stall().map(|error| format!("the array waits, as {error}")));
        let mut tasks = Vec::new();
        for (listed, slot) in rebuilding(&state) {
            let is_catching_up =
                matches!(listed.role, MemberRole::Away(_)) || state.rejoining & bit(slot) != 0;
            let running = running.filter(|_| resync::rebuild_targets(table) & bit(slot) != 0);
            let (left, total) = match (self.shared.replicas.as_ref(), running) {
                (Some(replicas), _) if is_catching_up => (replicas.backlogs[slot].size(), 0),
                (_, Some(progress)) => (progress.total - progress.done, progress.total),
                _ => (resync::bytes_to_rebuild(table, slot), 0),
            };
            tasks.push(PendingTask {
                task: Task::Rebuild,
                member: Some(listed.name.clone()),
                left,
                total: total.max(left),
                waits_for: trouble.clone().or_else(|| running?.problem.clone()),
            });
        }
        let mut earlier = match table.slots_where(|it| it != Condition::InSync) {
            0 => trouble,
            _ => trouble.or(Some("not all of the array's members are active".to_owned())),
        };
        for (task, row) in [(Task::Sync, table.synced), (Task::Scrub, table.scrub.cursor)] {
            if if task == Task::Sync { row < rows } else { table.scrub.is_running() } {
                let done =
                    running.filter(|it| it.task == task).map_or(row * ROW_BYTES, |it| it.done);
                let (total, waits_for) = (rows * ROW_BYTES, earlier.clone());
                let left = total.saturating_sub(done);
                tasks.push(PendingTask { task, member: None, left, total, waits_for });
                earlier.get_or_insert_with(|| "the array's initial sync comes first".to_owned());
            }
        }
        tasks
    }

    /// The bytes of data on each member of a redundant array, which a scrub has to cover.
    pub fn member_data_size(&self) -> u64 {
        self.shared.geometry.rows[0] * ROW_BYTES
    }

    /// Whether every change so far is on the members, or never will be since the array has stopped.
    pub fn is_committed(&self) -> bool {
        let state = self.shared.state();
        state.written >= state.barrier.min(state.requested) || state.stopped.is_some()
    }

    /// Ends the rebuild of a member by [failing](Self::fail) it, and does not wait until that is
    /// [committed](Self::is_committed). Returns false, and changes nothing, if the member is in sync.
    pub fn cancel_rebuild(&self, member: &str) -> Result<bool, Error> {
        let mut state = self.shared.state();
        let listed = find(&state, member)?.clone();
        if state_of(&listed, &state.table) == MemberState::Active {
            return Ok(false);
        }
        let is_expected = listed.role.slot().is_some() && !listed.role.has_left();
        if let Some(device) = listed.device.filter(|_| is_expected) {
            self.shared.take_out(&mut state, &device, "its rebuild was cancelled");
            self.shared.change(&mut state);
        }
        Ok(true)
    }
}
