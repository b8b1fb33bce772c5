//! Assembly: turns a list of devices into a table and a role for each device. It writes to the
//! devices only when it creates an array.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::claim;
use super::freshest::{Freshness, classify, distrust, freshest, shortfall};
use super::scan::{Found, scan};
use super::{create, examine, formatting, hot_add};
use crate::array::status::state_of;
use crate::format::superblock::Label;
use crate::format::table::{Condition, Table};
use crate::geometry::{bit, each, is_stripe};
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole};
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error, Member};

const MISSED: &str = "it has missed writes";

pub(super) struct Assembled {
    pub(super) table: Table,
    pub(super) member_list: Vec<ListedMember>,
    pub(super) is_new: bool,
    /// Whether too few replicas are there to start a new run, and the last run goes on.
    pub(super) continues_run: bool,
    /// The table as the members have it, unless they are older ones that were adopted.
    pub(super) stored: Option<Table>,
}

pub(super) async fn assemble(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    members: &[Member],
) -> Result<Assembled, Error> {
    if let Some(stripe) = options.stripe.filter(|&stripe| !is_stripe(stripe)) {
        return Err(Error::Stripe(stripe));
    }
    let found = scan(channels, options, members).await?;
    for (index, (listed, _)) in found.iter().enumerate() {
        if found[..index].iter().any(|(other, _)| is_same(other, listed)) {
            return Err(Error::Repeated { member: listed.name.clone() });
        }
    }
    // The members of a creation that was cut short have never held data.
    let labels = found.iter().filter_map(|(listed, label)| Some((&listed.name, label.as_ref()?)));
    let arrays: Vec<_> = labels
        .filter(|(_, label)| label.table.commit > 0)
        .map(|(name, label)| (name, label.table.array))
        .collect();
    if let Some((wanted, (member, held))) = options.id.zip(arrays.first()) {
        if arrays.iter().any(|(_, id)| *id == wanted) {
            return claim(channels, options, wanted, &found, members).await;
        }
        if !options.adopt {
            return Err(Error::Another { member: member.to_string(), held: *held, wanted });
        }
    }
    let votes = |id: &u128| arrays.iter().filter(|(_, other)| other == id).count();
    let Some(id) = arrays.iter().map(|(_, id)| *id).max_by_key(votes) else {
        if options.existing {
            return Err(Error::Vanished);
        }
        return create::create(channels, options, found, members.len()).await;
    };
    let leaders = arrays.iter().filter(|(_, other)| votes(other) == votes(&id));
    if let Some(((one, _), (other, _))) = leaders
        .clone()
        .find(|(_, other)| *other != id)
        .zip(leaders.clone().find(|(_, own)| *own == id))
        && options.existing
    {
        return Err(Error::Mixed { one: one.to_string(), other: other.to_string() });
    }
    match claim(channels, options, id, &found, members).await {
        Err(Error::Differs { .. } | Error::TooFew { .. } | Error::NotBlank { .. })
            if options.force
                && !options.existing
                && found.iter().all(|(listed, _)| listed.role == MemberRole::Foreign) =>
        {
            create::create(channels, options, found, members.len()).await
        }
        assembled => assembled,
    }
}

fn is_same(a: &ListedMember, b: &ListedMember) -> bool {
    let devices = a.device.as_ref().zip(b.device.as_ref());
    a.name == b.name || devices.is_some_and(|(a, b)| Arc::ptr_eq(&a.bdev, &b.bdev))
}

/// Assembles the array with this id. `floor` is the commit that it is known to have reached.
pub(super) async fn existing(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    (id, floor): (u128, Option<u64>),
    found: &Found,
    members: &[Member],
) -> Result<Assembled, Error> {
    let own = |label: &'_ Option<Label>| label.as_ref().is_some_and(|l| l.table.array == id);
    let voters = found.iter().filter(|(_, label)| own(label));
    let (names, labels): (Vec<_>, Vec<_>) =
        voters.filter_map(|(listed, label)| Some((&listed.name, label.as_ref()?))).unzip();
    for (index, label) in labels.iter().enumerate() {
        if let Some(twin) = labels[..index].iter().position(|other| other.id() == label.id()) {
            return Err(Error::Twins { one: names[twin].clone(), other: names[index].clone() });
        }
    }
    let diverged =
        |one: &str, other: &str| Error::Diverged { one: one.into(), other: other.into() };
    if labels.is_empty() {
        return Err(Error::Vanished);
    }
    // An old copy is a candidate only if all are old, and then only so that the error can name
    // them.
    let are_all_old = labels.iter().all(|label| label.is_old);
    let (indices, current): (Vec<_>, Vec<_>) = labels
        .iter()
        .copied()
        .enumerate()
        .filter(|(_, label)| are_all_old || !label.is_old)
        .unzip();
    let best = freshest(&current)
        .map(|best| indices[best])
        .map_err(|(one, other)| diverged(names[indices[one]], names[indices[other]]))?;
    let mut table = labels[best].table.clone();
    check_shape(&table, options, members.len())?;

    let mut member_list = Vec::new();
    for (mut listed, label) in found.iter().cloned() {
        match (listed.device.clone(), label.filter(|label| label.table.array == id)) {
            (None, _) => {}
            (Some(device), None) if listed.role == MemberRole::Away(None) => {
                device.is_doubtful.store(true, Relaxed);
            }
            (Some(device), Some(label)) => {
                let freshness = classify(&labels[best].table, &label);
                if freshness == Freshness::Diverged {
                    return Err(diverged(names[best], &listed.name));
                }
                device.next_copy.store(label.copy ^ 1, Relaxed);
                (listed.role, listed.note) = place(&mut table, &device, label.slot, freshness);
            }
            (Some(device), None) => {
                (listed.role, listed.note) = unlabelled_role(channels, options, &device).await?;
            }
        }
        member_list.push(listed);
    }
    if options.has_delisted && !options.adopt {
        let is_absent = |slot: &usize| member_list.iter().all(|it| it.role.slot() != Some(*slot));
        let excluded = members.iter().chain(&options.spares).filter(|it| it.is_excluded).count();
        if let Some(slot) = each(table.in_service()).filter(is_absent).nth(excluded) {
            return Err(Error::Delisted { slot, members: describe(&member_list, &table) });
        }
    }
    for member in each(table.in_service()) {
        if !member_list.iter().any(|listed| listed.role == MemberRole::Serving(member)) {
            table.take_out(member, Condition::Missing);
        }
    }
    let chosen = &labels[best].table;
    if floor.is_some_and(|floor| chosen.commit < floor) {
        for listed in member_list.iter_mut().filter(|it| matches!(it.role, MemberRole::Serving(_)))
        {
            (listed.role, listed.note) = (MemberRole::Returning(0), MISSED.into());
        }
        return Err(Error::Outdated { members: describe(&member_list, &table) });
    }
    if !table.geometry.survives_on(table.in_sync()) {
        let members = describe(&member_list, &table);
        return Err(match labels.iter().any(|label| label.is_old) {
            true => Error::Outdated { members },
            false => Error::TooFew { level: options.level, members },
        });
    }
    let counts = |label: &&&Label| match classify(chosen, label) {
        Freshness::InService | Freshness::Behind => true,
        // This host's history shows that the original of this copy was not ahead of the others.
        Freshness::OldCopy => floor.is_some(),
        Freshness::Diverged | Freshness::Replaced => false,
    };
    let present = labels.iter().filter(counts).map(|label| bit(label.slot)).sum();
    let mut assembled = Assembled {
        table,
        member_list,
        is_new: false,
        continues_run: false,
        stored: Some(chosen.clone()),
    };
    assembled.continues_run = options.resumes && floor.is_some() && shortfall(chosen, present) > 0;
    if !assembled.continues_run {
        assembled.check_replicas(options, members, (chosen, present))?;
    }
    assembled.adopt_replicas(options, &labels)?;
    Ok(assembled)
}

/// Lists the state of each device, for an error message.
pub(super) fn describe(member_list: &[ListedMember], table: &Table) -> String {
    let describe = |listed: &ListedMember| {
        let (state, note) = (state_of(listed, table), &listed.note);
        let note = if note.is_empty() { String::new() } else { format!(" ({note})") };
        format!("{:?} is {state}{note}", listed.name)
    };
    member_list.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Checks the level, member count and stripe against the options. Members may be left out, which is
/// how one side of a divergence is chosen.
fn check_shape(table: &Table, options: &ArrayOptions, members: usize) -> Result<(), Error> {
    let geometry = &table.geometry;
    let (actual, wanted) = if geometry.level != options.level {
        (format!("level {}", geometry.level), options.level.to_string())
    } else if members > geometry.members() {
        (format!("{} members", geometry.members()), members.to_string())
    } else if let Some(stripe) = options.stripe.filter(|&stripe| stripe != geometry.stripe) {
        (format!("a stripe of {} bytes", geometry.stripe), stripe.to_string())
    } else {
        return Ok(());
    };
    Err(Error::Differs { actual, wanted })
}

/// The role of a device with a label of this array.
fn place(
    table: &mut Table,
    device: &Device,
    slot: usize,
    freshness: Freshness,
) -> (MemberRole, String) {
    if freshness == Freshness::Replaced {
        return (MemberRole::Replaced, String::new());
    }
    if let Err(why) = hot_add::fits(table, device, slot) {
        return (MemberRole::Failed(Some(slot)), why);
    }
    let mut note = MISSED;
    if freshness == Freshness::OldCopy {
        distrust(table, slot);
        note = "it is an old copy of the member";
    }
    match table.slots[slot].condition {
        Condition::InSync | Condition::Rebuilding => (MemberRole::Serving(slot), String::new()),
        Condition::Missing => (MemberRole::Returning(slot), note.into()),
        Condition::Failed => (MemberRole::Failed(Some(slot)), "it failed before this start".into()),
    }
}

/// The role of a device with no label of this array. A device that holds something else is never
/// written: an array that is known to exist starts without it, and any other is refused.
async fn unlabelled_role(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    device: &Arc<Device>,
) -> Result<(MemberRole, String), Error> {
    match examine::blank(channels, device, examine::QUICK_SCAN_BYTES).await {
        Ok(_) => Ok((MemberRole::Spare { is_checked: false }, "it is blank".into())),
        Err(Error::NotBlank { holds, .. }) if options.existing => Ok((MemberRole::Foreign, holds)),
        Err(Error::NotBlank { .. }) if options.force => {
            let label = examine::label(channels, device).await?.ok();
            formatting::check_free(channels, device, label.as_ref(), options.adopt).await?;
            Ok((MemberRole::Spare { is_checked: true }, String::new()))
        }
        Err(Error::Member { cause, .. }) => Ok((MemberRole::Failed(None), cause.to_string())),
        Err(error) => Err(error),
    }
}
