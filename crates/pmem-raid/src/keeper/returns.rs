//! Taking back the members that a transient error has put out of an array without a quorum.
//! Replicas have their [minders](super::minder) for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::elect::{Verdict, judge};
use super::{examine, join, leasing};
use crate::Error;
use crate::desk::Desk;
use crate::format::superblock::Label;
use crate::format::table::Condition;
use crate::member::Device;
use crate::shared::{Listed, RETRY_INTERVAL, Standing, State};

/// The pause between attempts doubles up to this, since each one holds writes up for a commit.
const LONGEST: Duration = Duration::from_secs(2);

/// How long a member's slot is kept from spares, and how long the pause stays long.
const GRACE: Duration = Duration::from_secs(30);

/// A time in which members have been away, or have come back only briefly.
struct Outage {
    start: Instant,
    last_attempt: Instant,
    pause: Duration,
}

#[derive(Default)]
pub(super) struct Returns(Option<Outage>);

impl Returns {
    /// Returns how long to rest before the next step, if a member is away.
    pub(super) async fn step(&mut self, desk: &mut Desk) -> Option<Duration> {
        let (shared, now) = (desk.shared.clone(), Instant::now());
        let is_contested = shared.state().is_contested;
        let away: Vec<_> = (shared.state().roster.iter())
            .filter(|listed| matches!(listed.standing, Standing::Away(_)))
            .filter_map(|listed| listed.device.clone())
            .collect();
        if away.is_empty() || shared.replicas.is_some() || shared.state().stopped.is_some() {
            // A contest that has begun since the look at the roster is left for the next step.
            shared.state().is_contested &= !is_contested;
            return None;
        }
        self.0.take_if(|outage| now > outage.last_attempt + GRACE);
        let outage =
            self.0.get_or_insert(Outage { start: now, last_attempt: now, pause: RETRY_INTERVAL });
        if is_contested || now >= outage.last_attempt + outage.pause {
            for device in &away {
                let found = examine_device(desk, device).await;
                let state = &mut *shared.state();
                match found {
                    Err(error @ Error::Lease { cause: lease::Error::InUse { .. }, .. }) => {
                        shared.stop(state, error.to_string());
                    }
                    Ok(Some(label)) if label.table.commit > state.table.commit && is_contested => {
                        let name = &device.name;
                        shared.stop(state, format!("{name:?} shows that it was started elsewhere"));
                    }
                    found => settle(state, device, found, now > outage.start + GRACE),
                }
            }
            let is_unexamined =
                |it: &Listed| it.device.as_ref().is_some_and(|it| it.is_fenced.load(SeqCst));
            let state = &mut *shared.state();
            state.is_contested &= state.roster.iter().any(is_unexamined);
            (outage.last_attempt, outage.pause) = (Instant::now(), LONGEST.min(2 * outage.pause));
        }
        Some((outage.last_attempt + outage.pause).saturating_duration_since(now))
    }
}

/// The device's label if that is of this array, or `None` if the device is blank.
async fn examine_device(desk: &Desk, device: &Arc<Device>) -> Result<Option<Label>, Error> {
    // What it has lost is in the regions that were marked when it left.
    device.bdev.forget_unflushed(0..device.size());
    device.bdev.clear_flush_failure();
    if device.is_fenced.load(SeqCst) {
        leasing::release(device, desk.ports.new_timer()).await;
    }
    let (mut ports, array) = (desk.ports.sibling(), desk.shared.state().table.array);
    match examine::label(&mut ports, device).await? {
        Ok(label) if label.table.array == array => {
            if desk.shared.state().is_contested && device.lease.get().is_none() {
                leasing::check_unused(device, &label.table).await?;
            }
            Ok(Some(label))
        }
        _ => examine::blank(&mut ports, device, examine::GLANCE).await.map(|_| None),
    }
}

/// Gives a device that is still away the standing that follows from what was `found` on it.
fn settle(
    state: &mut State,
    device: &Arc<Device>,
    found: Result<Option<Label>, Error>,
    is_overdue: bool,
) {
    let Some(Standing::Away(slot)) = state.standing_of(device) else { return };
    let (standing, note) = match found {
        Ok(Some(label)) if judge(&state.table, &label) == Verdict::Replaced => {
            (Standing::Replaced, String::new())
        }
        Ok(Some(Label { slot: own, .. }))
            if slot.is_none() && state.table.slots[own].condition == Condition::Failed =>
        {
            (Standing::Failed(Some(own)), "it failed before this start".into())
        }
        Ok(Some(label)) => match join::own_standing(state, device, &label, false) {
            Ok(standing) => (standing, "it has missed writes".into()),
            Err(error) => (Standing::Failed(None), error.to_string()),
        },
        Ok(None) => (Standing::Spare { vetted: false }, "it is blank".into()),
        Err(Error::NotBlank { holds, .. }) => (Standing::Foreign, holds),
        Err(error) => (Standing::Away(slot.filter(|_| !is_overdue)), error.to_string()),
    };
    if let Some(listed) = state.roster.iter_mut().find(|listed| listed.is(device)) {
        (listed.standing, listed.note) = (standing, note);
    }
}
