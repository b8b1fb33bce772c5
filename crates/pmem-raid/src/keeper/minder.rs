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
use super::elect::{Verdict, distrust, judge};
use super::{examine, join, leasing, recover, sweep_rows};
use crate::Error;
use crate::clock::{Timer, now};
use crate::desk::Desk;
use crate::desk::ports::{Ports, Stake};
use crate::format::superblock::Label;
use crate::format::table::Condition;
use crate::geometry::bit;
use crate::member::Device;
use crate::shared::{Shared, Standing, State, Viewer};

/// How often one that is out of reach is looked at, which sends nothing.
const GLANCE: Duration = Duration::from_millis(100);

/// How long one that has left is kept out: twice as long each time, until it has behaved a while.
const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(8);
const GOOD_CONDUCT: Duration = Duration::from_secs(30);

const ROUND: Duration = Duration::from_secs(1);

/// Never ends.
pub(super) async fn mind_all(shared: Arc<Shared>, ports: Ports) {
    if shared.replicas.is_none() {
        return pending().await;
    }
    let mut tasks: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
    tasks.push(Box::pin(watch(shared.clone(), ports.sibling())));
    poll_fn(|cx| {
        for listed in &shared.state().roster {
            if let (Standing::Serving(_) | Standing::Away(_), Some(device)) =
                (listed.standing, &listed.device)
                && !device.is_minded.swap(true, SeqCst)
            {
                let (shared, device, timer) = (shared.clone(), device.clone(), ports.new_timer());
                tasks
                    .push(Box::pin(Minder { shared, device, ports: ports.sibling(), timer }.run()));
            }
        }
        tasks.retain_mut(|task| task.as_mut().poll(cx).is_pending());
        Poll::Pending
    })
    .await
}

/// While no one writes: notices a replica that has gone, and flushes the rest, so that one which
/// goes later has only the newest writes to catch up on.
async fn watch(shared: Arc<Shared>, ports: Ports) {
    let mut timer = ports.new_timer();
    loop {
        timer.sleep(ROUND).await;
        let view = shared.state().view.clone();
        for device in view.devices.iter().flatten().filter(|device| !device.is_in_touch()) {
            shared.lose(device, "its connection was lost");
        }
        let is_idle = shared.replicas.as_ref().is_some_and(|it| it.writers.load(Relaxed) == 0);
        let mut is_due = false;
        shared.locks.each_unflushed(|_| is_due = is_idle && view.has_quorum && !view.is_stopped);
        drop(view);
        if is_due && let Ok(mut desk) = Desk::new(&Viewer::new(&shared, None), ports.sibling(), 1) {
            // The next round tries again, and a loss of writes is kept for the next flush.
            let _ = desk.flush_replicas(Stake::Nothing).await;
        }
    }
}

struct Minder {
    shared: Arc<Shared>,
    device: Arc<Device>,
    ports: Ports,
    timer: Timer,
}

impl Minder {
    /// Ends when the device is no longer expected back.
    async fn run(mut self) {
        let (mut probation, mut last) = (Duration::ZERO, now());
        loop {
            let (shared, device) = (self.shared.clone(), self.device.clone());
            let standing = shared.until(|state| match state.standing_of(&device) {
                Some(Standing::Serving(_) | Standing::Away(_)) if state.stopped.is_some() => None,
                Some(Standing::Serving(_)) if !state.is_cut_off => None,
                Some(Standing::Away(_)) if state.is_cut_off => None,
                other => Some(other),
            });
            match standing.await {
                Some(Standing::Serving(_)) => self.recall().await,
                Some(Standing::Away(_)) if !device.bdev.is_reachable() => {
                    device.is_doubtful.store(true, SeqCst);
                    device.bdev.forget_unflushed(0..device.size());
                    self.rest(GLANCE).await;
                }
                Some(Standing::Away(_)) if device.has_strays() => {
                    or(device.await_quiet(), self.rest(ROUND)).await;
                }
                Some(Standing::Away(_)) => {
                    let is_repeated = now() < last + GOOD_CONDUCT;
                    probation = (2 * u32::from(is_repeated) * probation).clamp(SHORTEST, LONGEST);
                    if !self.bring_back(probation).await && device.bdev.is_reachable() {
                        self.rest(probation).await;
                    }
                    last = now();
                }
                _ => return,
            }
        }
    }

    /// Sleeps, unless its standing changes.
    async fn rest(&mut self, length: Duration) {
        let before = self.shared.state().standing_of(&self.device);
        let change = |state: &mut State| (state.standing_of(&self.device) != before).then_some(());
        or(self.timer.sleep(length), self.shared.until(change)).await;
    }

    /// Has the array go on if its last current member is back, with the data that it had.
    async fn recall(&mut self) {
        let label = match examine::label(&mut self.ports.sibling(), &self.device).await {
            Err(Error::Member { cause: IoError::Fenced, .. }) => {
                return self.shared.fence(&self.device);
            }
            Err(Error::Member { .. }) => return self.rest(GLANCE).await,
            answer => answer.ok().and_then(Result::ok),
        };
        let (shared, mut state) = (&self.shared, self.shared.state());
        let label = label.filter(|label| label.table.array == state.table.array);
        match label.map(|label| (judge(&state.table, &label), label.copy)) {
            Some((Verdict::InService, copy)) => {
                tracing::info!("array {:?}: {:?} is back", shared.name, self.device.name);
                self.device.next_copy.store(copy ^ 1, Relaxed);
                state.is_cut_off = false;
                shared.change(&mut state);
            }
            Some((Verdict::Diverged, _)) => self.give_way(&mut state),
            _ => {
                shared.stop(&mut state, format!("{:?} is back without its data", self.device.name))
            }
        }
    }

    fn give_way(&self, state: &mut State) {
        let cause = format!("{:?} shows that it has been started elsewhere", self.device.name);
        self.shared.stop(state, cause);
    }

    /// Returns false if it has met an error, and not only been too slow.
    async fn bring_back(&mut self, probation: Duration) -> bool {
        let (viewer, rows) = (Viewer::new(&self.shared, None), sweep_rows(&self.shared));
        let Ok(mut desk) = Desk::new(&viewer, self.ports.sibling(), rows) else { return false };
        drop(viewer);
        let Some(slot) = self.survey(&mut desk).await else { return false };
        CatchUp::new(desk, &self.device, slot).run(now() + probation).await
    }

    /// Finds out what the device holds. If that is a replica, returns its slot, with all that it
    /// may lack in the backlog.
    async fn survey(&mut self, desk: &mut Desk) -> Option<usize> {
        let (shared, device) = (self.shared.clone(), self.device.clone());
        device.is_doubtful.fetch_or(device.has_reconnected(), SeqCst);
        if device.is_doubtful.load(SeqCst) {
            device.bdev.clear_flush_failure();
        }
        if device.is_fenced.load(SeqCst) {
            leasing::release(&device, self.ports.new_timer()).await;
        }
        let array = shared.state().table.array;
        let label = match examine::label(&mut self.ports.sibling(), &device).await {
            Ok(Ok(label)) if label.table.array == array => label,
            Ok(_) => return self.place_stranger().await.and(None),
            Err(error) => return self.stand(Standing::Away, error.to_string()).and(None),
        };
        let slot = self.place(&label)?;
        leasing::admit(&shared, &self.ports, &device, (slot, None)).await.ok()?.then_some(())?;
        if device.is_doubtful.swap(false, SeqCst) {
            if shared.state().vouched & bit(slot) == 0 {
                // It may be the only one to know what it was in the middle of.
                desk.ports.set(slot, Some(&device));
                desk.alive = bit(slot);
                let records = recover::read_logs(desk, 0..shared.geometry.lanes).await;
                device.is_doubtful.fetch_or(records.is_err(), SeqCst);
                recover::mark_changed(&shared, &records.ok()?.unwrap_or_default());
                shared.state().table.changed.merge(&label.table.changed);
            }
            let (table, backlog) =
                (shared.state().table.clone(), &shared.replicas.as_ref()?.backlogs[slot]);
            let owed = std::iter::successors(table.owed(slot, 0), |run| table.owed(slot, run.end));
            owed.for_each(|rows| backlog.add(rows));
        }
        Some(slot)
    }

    fn place(&self, label: &Label) -> Option<usize> {
        let (device, mut state) = (&self.device, self.shared.state());
        let is_rival = |it: &crate::shared::Listed| {
            let holds = [Standing::Serving(label.slot), Standing::Away(Some(label.slot))];
            !it.is(device) && holds.contains(&it.standing)
        };
        let (verdict, fit) =
            (judge(&state.table, label), || join::fits(&state.table, device, label.slot));
        let was_expected = state.standing_of(device) == Some(Standing::Away(Some(label.slot)));
        let refusal = match verdict {
            Verdict::Diverged if label.table.quorum.is_some() => {
                self.give_way(&mut state);
                return None;
            }
            Verdict::Replaced => Some((Standing::Replaced, String::new())),
            Verdict::Diverged => Some((Standing::Failed(None), "it has diverged".into())),
            _ if verdict == Verdict::InService || state.roster.iter().any(is_rival) => {
                Some((Standing::Failed(None), "it is a copy of another member".into()))
            }
            _ if !was_expected && state.table.slots[label.slot].condition == Condition::Failed => {
                Some((Standing::Failed(Some(label.slot)), "it failed before this start".into()))
            }
            _ => fit().err().map(|why| (Standing::Failed(Some(label.slot)), why)),
        };
        if let Some((standing, note)) = refusal {
            drop(state);
            return self.stand(|_| standing, note).and(None);
        }
        if verdict == Verdict::OldCopy {
            distrust(&mut state.table, label.slot);
        }
        device.is_doubtful.fetch_or(verdict == Verdict::OldCopy || !was_expected, SeqCst);
        device.next_copy.store(label.copy ^ 1, Relaxed);
        // Of its two superblocks, the one with the higher number counts.
        state.table.commit = state.table.commit.max(label.table.commit);
        drop(state);
        self.stand(|_| Standing::Away(Some(label.slot)), "it is catching up".into())?;
        Some(label.slot)
    }

    /// A server may come back with a new disk, or with someone else's.
    async fn place_stranger(&mut self) -> Option<()> {
        match examine::blank(&mut self.ports.sibling(), &self.device, examine::GLANCE).await {
            Ok(_) => self.stand(|_| Standing::Spare { vetted: false }, "it is blank".into()),
            Err(Error::NotBlank { holds, .. }) => self.stand(|_| Standing::Foreign, holds),
            Err(error) => self.stand(Standing::Away, error.to_string()),
        }
    }

    /// Gives it the standing that follows from its slot, unless it is no longer away.
    fn stand(&self, standing: impl FnOnce(Option<usize>) -> Standing, note: String) -> Option<()> {
        let state = &mut *self.shared.state();
        let listed = state.roster.iter_mut().find(|listed| listed.is(&self.device))?;
        let Standing::Away(slot) = listed.standing else { return None };
        (listed.standing, listed.note) = (standing(slot), note);
        if !matches!(listed.standing, Standing::Away(_)) {
            state.departures += 1;
            state.keeper.wake_by_ref();
        }
        Some(())
    }
}

impl Drop for Minder {
    fn drop(&mut self) {
        self.device.is_minded.store(false, SeqCst);
        self.device.quiet.wake();
        self.shared.state().keeper.wake_by_ref();
    }
}
