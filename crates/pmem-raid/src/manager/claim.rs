//! Assembling an array only from members that are current, and that no other host is using.

use std::sync::Arc;

use super::assemble::{Assembled, existing};
use super::examine;
use super::freshest::distrust;
use super::history::History;
use super::leasing::{self, Leasing, join_all};
use super::scan::Found;
use super::takeover::TAKEOVER_JUMP;
use crate::format::table::{Condition, Scrub, ScrubMode, Slot};
use crate::geometry::each;
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole};
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error, Member};

/// Which evidence that members are out of date `adopt` disregards.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leniency {
    None,
    /// Disregard this host's history.
    History,
    /// Also disregard what the members have recorded of each other.
    Peers,
}

struct Claim<'a> {
    channels: &'a mut MemberChannels,
    options: &'a ArrayOptions,
    members: &'a [Member],
    id: u128,
    found: Found,
    history: History,
}

/// Assembles the array with this id, and takes the leases of its members.
pub(super) async fn claim(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    id: u128,
    found: &Found,
    members: &[Member],
) -> Result<Assembled, Error> {
    let history = History::load(options.state_dir.as_deref(), id);
    let mut claim = Claim { channels, options, members, id, found: found.clone(), history };
    let mut assembled = claim.attempt(Leniency::None).await;
    for leniency in [Leniency::History, Leniency::Peers].into_iter().filter(|_| options.adopt) {
        if let Err(Error::Outdated { .. } | Error::TooFew { .. } | Error::MayLackWrites { .. }) =
            assembled
        {
            assembled = claim.attempt(leniency).await.map(|adopted| claim.outrank(adopted));
        }
    }
    if assembled.is_err() {
        let devices = found.iter().filter_map(|(listed, _)| listed.device.as_deref());
        join_all(devices.map(|it| leasing::release(it, claim.channels.new_timer()))).await;
    }
    assembled
}

impl Claim<'_> {
    /// A lease may show a member to be old, and another host may have written until it was taken,
    /// so the array is assembled again after each round of leases.
    async fn attempt(&mut self, leniency: Leniency) -> Result<Assembled, Error> {
        let is_strict = leniency == Leniency::None;
        for label in self.found.iter_mut().filter_map(|(_, label)| label.as_mut()) {
            label.is_old = is_strict && self.history.has_seen_later(label);
        }
        loop {
            if leniency == Leniency::Peers {
                let labels = self.found.iter_mut().filter_map(|(_, label)| label.as_mut());
                labels.flat_map(|label| &mut label.table.slots).for_each(|slot| slot.seen = 0);
            }
            let floor = self.history.commit().filter(|_| is_strict);
            let assembled =
                existing(self.channels, self.options, (self.id, floor), &self.found, self.members)
                    .await?;
            let Some(leasing) = Leasing::of(self.options) else { return Ok(assembled) };
            // An old copy gets its lease only once the superblocks say that it is to be rebuilt.
            let wanted: Vec<_> = (assembled.member_list.iter().enumerate())
                .filter(|(index, _)| self.found[*index].1.as_ref().is_some_and(|it| !it.is_old))
                .filter_map(|(index, listed)| {
                    Some((index, listed.device.clone()?, slot_due(listed)?))
                })
                .collect();
            if wanted.is_empty() {
                return Ok(assembled);
            }
            let take = |(_, device, slot): &(usize, Arc<Device>, usize)| {
                let id = assembled.table.slots[*slot].id;
                let options = leasing.options(&assembled.table, device, id).adopt(!is_strict);
                self.take(device.clone(), options)
            };
            let results = join_all(wanted.iter().map(take)).await;
            for ((index, device, _), result) in wanted.iter().zip(results) {
                self.note(*index, device, result).await?;
            }
        }
    }

    async fn take(&self, device: Arc<Device>, options: lease::Options) -> Result<(), lease::Error> {
        match leasing::acquire(&device, options.clone(), self.channels.new_timer()).await {
            Err(lease::Error::NotClosed { .. }) if self.options.adopt => {
                leasing::acquire(&device, options.adopt(true), self.channels.new_timer()).await
            }
            taken => taken,
        }
    }

    /// Brings what was found on a device up to date, after an attempt at its lease.
    async fn note(
        &mut self,
        index: usize,
        device: &Arc<Device>,
        taken: Result<(), lease::Error>,
    ) -> Result<(), Error> {
        let (listed, label) = &mut self.found[index];
        let cause = match taken {
            Ok(()) if device.bdev.is_exclusive() => return Ok(()),
            Ok(()) => match examine::label(&mut self.channels.sibling(), device).await {
                Err(Error::Member { cause, .. }) => cause,
                again => {
                    *label = again?.ok();
                    return Ok(());
                }
            },
            Err(lease::Error::Older) => {
                label.iter_mut().for_each(|label| label.is_old = true);
                return Ok(());
            }
            Err(lease::Error::Io(cause)) => cause,
            Err(cause) => return Err(Error::Lease { member: device.name.clone(), cause }),
        };
        (*label, listed.note) = (None, format!("its lease cannot be taken: {cause}"));
        match device.is_remote || cause.is_transient() {
            true => listed.role = MemberRole::Away(None),
            false => (listed.role, listed.device) = (MemberRole::Missing, None),
        }
        Ok(())
    }

    /// Gives the adopted members the highest commit, so that those which they replace count as old.
    fn outrank(&self, mut assembled: Assembled) -> Assembled {
        tracing::warn!("array {:?} adopts members that are out of date", self.options.name);
        let Assembled { table, member_list, .. } = &mut assembled;
        // The adopted superblocks do not know what the other members have been given since. An
        // absent member may hold the only copy of later writes, so it waits for `raid add`.
        for slot in each(table.geometry.all() & !table.in_service()) {
            if !member_list.iter().any(|listed| listed.role == MemberRole::Returning(slot)) {
                table.take_out(slot, Condition::Failed);
            }
            distrust(table, slot);
        }
        table.commit = table.commit.max(self.history.commit().unwrap_or(0)) + TAKEOVER_JUMP;
        table.confirmed = table.quorum.map_or(0, |_| table.commit);
        if table.geometry.level.is_redundant() {
            // The members may have been copied at different times, so compare them. Only the
            // operator can say which is right.
            table.scrub = Scrub { mode: ScrubMode::Check, ..Scrub::default() };
        }
        Assembled { stored: None, ..assembled }
    }
}

/// The slot of a member that is to serve, and has no lease yet.
fn slot_due(listed: &ListedMember) -> Option<usize> {
    let is_due = matches!(listed.role, MemberRole::Serving(_) | MemberRole::Returning(_));
    let has_none = listed.device.as_ref()?.lease.get().is_none();
    listed.role.slot().filter(|_| is_due && has_none)
}

/// Takes the leases of a new array. Another host may have been creating one on the same members.
pub(super) async fn claim_new(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    Assembled { table, member_list, .. }: &Assembled,
) -> Result<(), Error> {
    let Some(leasing) = Leasing::of(options) else { return Ok(()) };
    let devices = member_list.iter().filter_map(|listed| listed.device.as_ref()).zip(&table.slots);
    let take = async |(device, slot): (&Arc<Device>, &Slot)| {
        let (member, options) = (device.name.clone(), leasing.options(table, device, slot.id));
        let taken = leasing::acquire(device, options.adopt(true), channels.new_timer()).await;
        taken.map_err(|cause| Error::Lease { member: member.clone(), cause })?;
        match examine::label(&mut channels.sibling(), device).await? {
            Ok(label) if label.table.array == table.array => Ok(()),
            _ => Err(Error::Unfit { member, why: "another host is writing to it".into() }),
        }
    };
    join_all(devices.map(take)).await.into_iter().collect()
}
