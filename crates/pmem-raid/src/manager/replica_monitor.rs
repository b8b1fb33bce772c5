//! A task for each replica, which brings it back whenever it is away, and one that watches them all.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::time::Duration;

use bdev::IoError;
use futures_lite::future::or;

use super::catch_up::CatchUp;
use super::freshest::{Freshness, classify, distrust};
use super::{examine, hot_add, leasing, recover, resync_rows};
use crate::Error;
use crate::clock::{Timer, now};
use crate::format::superblock::Label;
use crate::format::table::Condition;
use crate::geometry::bit;
use crate::member::Device;
use crate::shared::{CachedView, MemberRole, Shared, State};
use crate::stripe::StripeBatch;
use crate::stripe::member_io::{MemberChannels, WaitKind};

/// How often an unreachable replica is checked. The check sends no request.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The first backoff of a replica that has left. It doubles with each return, until the replica has
/// stayed for [`BACKOFF_RESET`].
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const BACKOFF_RESET: Duration = Duration::from_secs(30);

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs a monitor for each replica. This never returns.
pub(super) async fn monitor_all(shared: Arc<Shared>, channels: MemberChannels) {
    if shared.replicas.is_none() {
        return pending().await;
    }
    let mut tasks: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
    tasks.push(Box::pin(watch(shared.clone(), channels.sibling())));
    poll_fn(|cx| {
        for listed in &shared.state().member_list {
            if let (MemberRole::Serving(_) | MemberRole::Away(_), Some(device)) =
                (listed.role, &listed.device)
                && !device.is_monitored.swap(true, SeqCst)
            {
                let (shared, device, timer) =
                    (shared.clone(), device.clone(), channels.new_timer());
                tasks.push(Box::pin(
                    ReplicaMonitor { shared, device, channels: channels.sibling(), timer }.run(),
                ));
            }
        }
        tasks.retain_mut(|task| task.as_mut().poll(cx).is_pending());
        Poll::Pending
    })
    .await
}

/// While no one writes, notices a replica that has gone and flushes the rest. A replica that goes
/// later then has only the newest writes to catch up on.
async fn watch(shared: Arc<Shared>, channels: MemberChannels) {
    let mut timer = channels.new_timer();
    loop {
        timer.sleep(CHECK_INTERVAL).await;
        let view = shared.state().view.clone();
        for device in view.devices.iter().flatten().filter(|device| !device.is_connected()) {
            shared.lose(device, "its connection was lost");
        }
        let is_idle = shared.replicas.as_ref().is_some_and(|it| it.writers.load(Relaxed) == 0);
        let mut is_due = false;
        shared.locks.each_unflushed(|_| is_due = is_idle && view.has_quorum && !view.is_stopped);
        drop(view);
        if is_due
            && let Ok(mut stripes) =
                StripeBatch::new(&CachedView::new(&shared, None), channels.sibling(), 1)
        {
            // The next round tries again, and a loss of writes is kept for the next flush.
            let _ = stripes.flush_replicas(WaitKind::Background).await;
        }
    }
}

struct ReplicaMonitor {
    shared: Arc<Shared>,
    device: Arc<Device>,
    channels: MemberChannels,
    timer: Timer,
}

impl ReplicaMonitor {
    /// Monitors the replica until it is no longer expected back.
    async fn run(mut self) {
        let (mut backoff, mut last) = (Duration::ZERO, now());
        loop {
            let (shared, device) = (self.shared.clone(), self.device.clone());
            let role = shared.until(|state| match state.role_of(&device) {
                Some(MemberRole::Serving(_) | MemberRole::Away(_)) if state.stopped.is_some() => {
                    None
                }
                Some(MemberRole::Serving(_)) if !state.is_cut_off => None,
                Some(MemberRole::Away(_)) if state.is_cut_off => None,
                other => Some(other),
            });
            match role.await {
                Some(MemberRole::Serving(_)) => self.reattach().await,
                Some(MemberRole::Away(_)) if !device.bdev.is_reachable() => {
                    device.is_doubtful.store(true, SeqCst);
                    device.bdev.forget_unflushed(0..device.size());
                    self.rest(POLL_INTERVAL).await;
                }
                Some(MemberRole::Away(_)) if device.has_abandoned_io() => {
                    or(device.await_drained(), self.rest(CHECK_INTERVAL)).await;
                }
                Some(MemberRole::Away(_)) => {
                    let is_repeated = now() < last + BACKOFF_RESET;
                    backoff =
                        (2 * u32::from(is_repeated) * backoff).clamp(MIN_BACKOFF, MAX_BACKOFF);
                    if !self.bring_back(backoff).await && device.bdev.is_reachable() {
                        self.rest(backoff).await;
                    }
                    last = now();
                }
                _ => return,
            }
        }
    }

    /// Sleeps, unless the replica's role changes.
    async fn rest(&mut self, length: Duration) {
        let before = self.shared.state().role_of(&self.device);
        let change = |state: &mut State| (state.role_of(&self.device) != before).then_some(());
        or(self.timer.sleep(length), self.shared.until(change)).await;
    }

    /// Resumes the array if its last current member is back, with the data that it had.
    async fn reattach(&mut self) {
        let label = match examine::label(&mut self.channels.sibling(), &self.device).await {
            Err(Error::Member { cause: IoError::Fenced, .. }) => {
                return self.shared.fence(&self.device);
            }
            Err(Error::Member { .. }) => return self.rest(POLL_INTERVAL).await,
            answer => answer.ok().and_then(Result::ok),
        };
        let (shared, mut state) = (&self.shared, self.shared.state());
        let label = label.filter(|label| label.table.array == state.table.array);
        match label.map(|label| (classify(&state.table, &label), label.copy)) {
            Some((Freshness::InService, copy)) => {
                tracing::info!("array {:?}: {:?} is back", shared.name, self.device.name);
                self.device.next_copy.store(copy ^ 1, Relaxed);
                state.is_cut_off = false;
                shared.change(&mut state);
            }
            Some((Freshness::Diverged, _)) => self.stop_as_superseded(&mut state),
            _ => {
                shared.stop(&mut state, format!("{:?} is back without its data", self.device.name))
            }
        }
    }

    fn stop_as_superseded(&self, state: &mut State) {
        let cause = format!("{:?} shows that the array was started elsewhere", self.device.name);
        self.shared.stop(state, cause);
    }

    /// Examines the replica and has it catch up. Returns false after an error, and true if the
    /// replica is back or was only too slow.
    async fn bring_back(&mut self, backoff: Duration) -> bool {
        let (cached, rows) = (CachedView::new(&self.shared, None), resync_rows(&self.shared));
        let Ok(mut stripes) = StripeBatch::new(&cached, self.channels.sibling(), rows) else {
            return false;
        };
        drop(cached);
        let Some(slot) = self.examine_replica(&mut stripes).await else { return false };
        CatchUp::new(stripes, &self.device, slot).run(now() + backoff).await
    }

    /// Finds out what the device holds. If that is a replica, returns its slot, with all that it
    /// may lack in the backlog.
    async fn examine_replica(&mut self, stripes: &mut StripeBatch) -> Option<usize> {
        let (shared, device) = (self.shared.clone(), self.device.clone());
        device.is_doubtful.fetch_or(device.has_reconnected(), SeqCst);
        if device.is_doubtful.load(SeqCst) {
            device.bdev.clear_flush_failure();
        }
        if device.is_fenced.load(SeqCst) {
            leasing::release(&device, self.channels.new_timer()).await;
        }
        let array = shared.state().table.array;
        let label = match examine::label(&mut self.channels.sibling(), &device).await {
            Ok(Ok(label)) if label.table.array == array => label,
            Ok(_) => return self.place_unlabelled().await.and(None),
            Err(error) => return self.set_role(MemberRole::Away, error.to_string()).and(None),
        };
        let slot = self.place(&label)?;
        leasing::admit(&shared, &self.channels, &device, (slot, None)).await.ok()?.then_some(())?;
        if device.is_doubtful.swap(false, SeqCst) {
            if shared.state().served_this_run & bit(slot) == 0 {
                // The replica's own log may be the only record of the writes that it was in the
                // middle of.
                stripes.channels.set(slot, Some(&device));
                stripes.alive = bit(slot);
                let records = recover::read_logs(stripes, 0..shared.geometry.lanes).await;
                device.is_doubtful.fetch_or(records.is_err(), SeqCst);
                recover::mark_changed(&shared, &records.ok()?.unwrap_or_default());
                shared.state().table.changed.merge(&label.table.changed);
            }
            let (table, backlog) =
                (shared.state().table.clone(), &shared.replicas.as_ref()?.backlogs[slot]);
            let rows_to_rebuild = std::iter::successors(table.rows_to_rebuild(slot, 0), |run| {
                table.rows_to_rebuild(slot, run.end)
            });
            rows_to_rebuild.for_each(|rows| backlog.add(rows));
        }
        Some(slot)
    }

    fn place(&self, label: &Label) -> Option<usize> {
        let (device, mut state) = (&self.device, self.shared.state());
        let is_rival = |it: &crate::shared::ListedMember| {
            let holds = [MemberRole::Serving(label.slot), MemberRole::Away(Some(label.slot))];
            !it.is(device) && holds.contains(&it.role)
        };
        let (freshness, fit) =
            (classify(&state.table, label), || hot_add::fits(&state.table, device, label.slot));
        let was_expected = state.role_of(device) == Some(MemberRole::Away(Some(label.slot)));
        let refusal = match freshness {
            Freshness::Diverged if label.table.quorum.is_some() => {
                self.stop_as_superseded(&mut state);
                return None;
            }
            Freshness::Replaced => Some((MemberRole::Replaced, String::new())),
            Freshness::Diverged => Some((MemberRole::Failed(None), "it has diverged".into())),
            _ if freshness == Freshness::InService || state.member_list.iter().any(is_rival) => {
                Some((MemberRole::Failed(None), "it is a copy of another member".into()))
            }
            _ if !was_expected && state.table.slots[label.slot].condition == Condition::Failed => {
                Some((MemberRole::Failed(Some(label.slot)), "it failed before this start".into()))
            }
            _ => fit().err().map(|why| (MemberRole::Failed(Some(label.slot)), why)),
        };
        if let Some((role, note)) = refusal {
            drop(state);
            return self.set_role(|_| role, note).and(None);
        }
        if freshness == Freshness::OldCopy {
            distrust(&mut state.table, label.slot);
        }
        device.is_doubtful.fetch_or(freshness == Freshness::OldCopy || !was_expected, SeqCst);
        device.next_copy.store(label.copy ^ 1, Relaxed);
        // The next commit must outnumber both of the replica's superblocks, since the higher one
        // counts.
        state.table.commit = state.table.commit.max(label.table.commit);
        drop(state);
        self.set_role(|_| MemberRole::Away(Some(label.slot)), "it is catching up".into())?;
        Some(label.slot)
    }

    /// Gives a role to a device with no label of this array. A server may come back with a new
    /// disk, or with someone else's.
    async fn place_unlabelled(&mut self) -> Option<()> {
        match examine::blank(&mut self.channels.sibling(), &self.device, examine::QUICK_SCAN_BYTES)
            .await
        {
            Ok(_) => {
                self.set_role(|_| MemberRole::Spare { is_checked: false }, "it is blank".into())
            }
            Err(Error::NotBlank { holds, .. }) => self.set_role(|_| MemberRole::Foreign, holds),
            Err(error) => self.set_role(MemberRole::Away, error.to_string()),
        }
    }

    /// Gives the device the role that follows from its slot, unless it is no longer away.
    fn set_role(&self, role: impl FnOnce(Option<usize>) -> MemberRole, note: String) -> Option<()> {
        let state = &mut *self.shared.state();
        let listed = state.member_list.iter_mut().find(|listed| listed.is(&self.device))?;
        let MemberRole::Away(slot) = listed.role else { return None };
        (listed.role, listed.note) = (role(slot), note);
        if !matches!(listed.role, MemberRole::Away(_)) {
            state.departures += 1;
            state.manager.wake_by_ref();
        }
        Some(())
    }
}

impl Drop for ReplicaMonitor {
    fn drop(&mut self) {
        self.device.is_monitored.store(false, SeqCst);
        self.device.drained.wake();
        self.shared.state().manager.wake_by_ref();
    }
}
