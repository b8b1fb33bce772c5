//! Taking back the members that a transient error has put out of an array without a quorum.
//! Replicas have their [monitors](super::replica_monitor) for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::freshest::{Freshness, classify};
use super::{examine, hot_add, leasing};
use crate::Error;
use crate::format::superblock::Label;
use crate::format::table::Condition;
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole, RETRY_INTERVAL, State};
use crate::stripe::StripeBatch;

/// The pause between attempts doubles up to this limit, since each one holds writes up for a
/// commit.
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// How long a member's slot is kept from spares, and how long after an outage the backoff is reset.
const GRACE: Duration = Duration::from_secs(30);

/// A time in which members have been away, or have come back only briefly.
struct Outage {
    start: Instant,
    last_attempt: Instant,
    pause: Duration,
}

#[derive(Default)]
pub(super) struct ReAdd(Option<Outage>);

impl ReAdd {
    /// Tries to take back the members that are away. If any is, returns the pause before the next
    /// step.
    pub(super) async fn step(&mut self, stripes: &mut StripeBatch) -> Option<Duration> {
        let (shared, now) = (stripes.shared.clone(), Instant::now());
        let is_contested = shared.state().is_contested;
        let away: Vec<_> = (shared.state().member_list.iter())
            .filter(|listed| matches!(listed.role, MemberRole::Away(_)))
            .filter_map(|listed| listed.device.clone())
            .collect();
        if away.is_empty() || shared.replicas.is_some() || shared.state().stopped.is_some() {
            // `is_contested` stays set if it was set after this step read the member list.
            shared.state().is_contested &= !is_contested;
            return None;
        }
        self.0.take_if(|outage| now > outage.last_attempt + GRACE);
        let outage =
            self.0.get_or_insert(Outage { start: now, last_attempt: now, pause: RETRY_INTERVAL });
        if is_contested || now >= outage.last_attempt + outage.pause {
            for device in &away {
                let found = examine_device(stripes, device).await;
                let state = &mut *shared.state();
                match found {
                    Err(error @ Error::Lease { cause: lease::Error::InUse { .. }, .. }) => {
                        shared.stop(state, error.to_string());
                    }
                    Ok(Some(label)) if label.table.commit > state.table.commit && is_contested => {
                        let name = &device.name;
                        shared.stop(state, format!("{name:?} shows a start on another host"));
                    }
                    found => settle(state, device, found, now > outage.start + GRACE),
                }
            }
            let is_unexamined =
                |it: &ListedMember| it.device.as_ref().is_some_and(|it| it.is_fenced.load(SeqCst));
            let state = &mut *shared.state();
            state.is_contested &= state.member_list.iter().any(is_unexamined);
            (outage.last_attempt, outage.pause) =
                (Instant::now(), MAX_BACKOFF.min(2 * outage.pause));
        }
        Some((outage.last_attempt + outage.pause).saturating_duration_since(now))
    }
}

/// The device's label if that is of this array, or `None` if the device is blank.
async fn examine_device(
    stripes: &StripeBatch,
    device: &Arc<Device>,
) -> Result<Option<Label>, Error> {
    // What the member has lost is in the regions that were marked when it left.
    device.bdev.forget_unflushed(0..device.size());
    device.bdev.clear_flush_failure();
    if device.is_fenced.load(SeqCst) {
        leasing::release(device, stripes.channels.new_timer()).await;
    }
    let (mut channels, array) = (stripes.channels.sibling(), stripes.shared.state().table.array);
    match examine::label(&mut channels, device).await? {
        Ok(label) if label.table.array == array => {
            if stripes.shared.state().is_contested && device.lease.get().is_none() {
                leasing::check_unused(device, &label.table).await?;
            }
            Ok(Some(label))
        }
        _ => examine::blank(&mut channels, device, examine::QUICK_SCAN_BYTES).await.map(|_| None),
    }
}

/// Gives a device that is still away the role that follows from what was `found` on it.
fn settle(
    state: &mut State,
    device: &Arc<Device>,
    found: Result<Option<Label>, Error>,
    is_overdue: bool,
) {
    let Some(MemberRole::Away(slot)) = state.role_of(device) else { return };
    let (role, note) = match found {
        Ok(Some(label)) if classify(&state.table, &label) == Freshness::Replaced => {
            (MemberRole::Replaced, String::new())
        }
        Ok(Some(Label { slot: own, .. }))
            if slot.is_none() && state.table.slots[own].condition == Condition::Failed =>
        {
            (MemberRole::Failed(Some(own)), "it failed before this start".into())
        }
        Ok(Some(label)) => match hot_add::role_from_label(state, device, &label, false) {
            Ok(role) => (role, "it has missed writes".into()),
            Err(error) => (MemberRole::Failed(None), error.to_string()),
        },
        Ok(None) => (MemberRole::Spare { is_checked: false }, "it is blank".into()),
        Err(Error::NotBlank { holds, .. }) => (MemberRole::Foreign, holds),
        Err(error) => (MemberRole::Away(slot.filter(|_| !is_overdue)), error.to_string()),
    };
    if let Some(listed) = state.member_list.iter_mut().find(|listed| listed.is(device)) {
        (listed.role, listed.note) = (role, note);
    }
}
