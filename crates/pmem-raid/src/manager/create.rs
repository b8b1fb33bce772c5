//! Making a new array on blank members.
//!
//! Zeros are their own parity and their own mirror, so members that are known to be all zeros need
//! no first sync. Other members get it in the background, and are protected meanwhile: a write to a
//! row that the sync has not reached computes the parity afresh.

use std::sync::Arc;

use bdev::Op;

use super::assemble::Assembled;
use super::examine::{self, Contents, FULL_SCAN_BYTES, failed};
use super::scan::Found;
use super::{claim, formatting, hot_add, superblock_writer};
use crate::format::ranges::Ranges;
use crate::format::regions::Regions;
use crate::format::superblock::SIZE;
use crate::format::table::{Condition, Scrub, Slot, Table, random_id};
use crate::geometry::{Geometry, LOG_START};
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole};
use crate::stripe::buffer::Buffer;
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error};

const DEFAULT_STRIPE: u64 = 64 << 10;

pub(super) async fn create(
    channels: &mut MemberChannels,
    options: &ArrayOptions,
    found: Found,
    members: usize,
) -> Result<Assembled, Error> {
    options.level.check_members(members)?;
    options.quorum.map_or(Ok(()), |it| it.check(options.level, members, options.atomic_sectors))?;
    let device = |(listed, _): &(ListedMember, _)| {
        let missing =
            || Error::Incomplete { member: listed.name.clone(), why: listed.note.clone() };
        listed.device.clone().filter(|_| listed.role != MemberRole::Away(None)).ok_or_else(missing)
    };
    let devices = found.iter().map(device).collect::<Result<Vec<_>, _>>()?;
    let mut table = plan(options, &devices[..members])?;
    for spare in &devices[members..] {
        let unfit = |why| Error::Unfit { member: spare.name.clone(), why };
        hot_add::check_redundant(options.level, "use a spare")?;
        hot_add::fits(&table, spare, 0).map_err(unfit)?;
    }

    for (device, (_, label)) in devices.iter().zip(&found) {
        formatting::check_free(channels, device, label.as_ref(), options.adopt).await?;
    }
    let mut all_zeros = true;
    for (index, (device, (_, label))) in devices.iter().zip(&found).enumerate() {
        if label.as_ref().is_some_and(|label| label.table.commit == 0) {
            channels.set(0, Some(device));
            channels.zero(0, 0, LOG_START);
            channels.finish().await.map_err(failed("wipe", device))?;
        }
        if !options.force {
            let contents = examine::blank(channels, device, FULL_SCAN_BYTES).await?;
            all_zeros &= contents == Contents::Zeros || index >= members;
        }
    }
    for device in devices.iter().filter(|_| options.force) {
        all_zeros &= wipe(channels, device).await? == Contents::Zeros;
    }
    if !all_zeros && options.level.is_redundant() {
        table.synced = 0;
    }
    for device in devices[..members].iter().filter(|_| !all_zeros) {
        channels.set(0, Some(device));
        channels.zero(0, 0, table.geometry.payload(0));
        channels.finish().await.map_err(failed("wipe", device))?;
    }
    label(channels, &mut table, &devices).await?;

    let set_role = |(index, (listed, _)): (usize, (ListedMember, _))| {
        let role = if index < members {
            MemberRole::Serving(index)
        } else {
            MemberRole::Spare { is_checked: true }
        };
        ListedMember { role, ..listed }
    };
    let member_list = found.into_iter().enumerate().map(set_role).collect();
    let assembled = Assembled {
        stored: Some(table.clone()),
        table,
        member_list,
        is_new: true,
        continues_run: false,
    };
    claim::claim_new(channels, options, &assembled).await?;
    Ok(assembled)
}

fn plan(options: &ArrayOptions, devices: &[Arc<Device>]) -> Result<Table, Error> {
    let sizes: Vec<_> = devices.iter().map(|device| device.size()).collect();
    let stripe = options.stripe.unwrap_or(DEFAULT_STRIPE);
    let Some(geometry) = Geometry::plan(options.level, stripe, &sizes) else {
        let smallest = devices.iter().min_by_key(|device| device.size());
        let why = "it has no room for the logs and one stripe; use a larger device".into();
        return Err(Error::Unfit { member: smallest.map_or("", |d| &d.name).into(), why });
    };
    let slot = |&rows| {
        let (id, condition, is_unchecked_copy) = (random_id()?, Condition::InSync, false);
        Ok(Slot { id, condition, trusted: rows, cursor: 0, seen: 0, left: 0, is_unchecked_copy })
    };
    Ok(Table {
        array: u128::from(random_id()?) << 64 | u128::from(random_id()?),
        commit: 0,
        quorum: options.quorum.map(|quorum| quorum.members),
        confirmed: 0,
        has_extended_log: false,
        block_size: devices.iter().map(|d| d.bdev.info().block_size()).max().unwrap_or_default(),
        slots: geometry.rows.iter().map(slot).collect::<Result<_, Error>>()?,
        synced: geometry.rows[0],
        scrub: Scrub::default(),
        guessed: Ranges::default(),
        changed: Regions::new(geometry.rows[0]),
        geometry,
    })
}

/// Zeroes a device. A discard empties most devices at once, and what it leaves is zeroed as far as
/// the scan reaches.
async fn wipe(channels: &mut MemberChannels, device: &Arc<Device>) -> Result<Contents, Error> {
    channels.set(0, Some(device));
    let request = channels.request(Op::Discard { len: device.size() }, 0, 0);
    channels.submit(0, request);
    // The discard only saves time, so its failure does no harm.
    let _ = channels.finish().await;
    examine::contents(channels, device, FULL_SCAN_BYTES, true).await
}

/// Writes the first superblocks. Commit 0 claims every member before commit 1 makes the array exist
/// on any. `all` includes the spares.
async fn label(
    channels: &mut MemberChannels,
    table: &mut Table,
    all: &[Arc<Device>],
) -> Result<(), Error> {
    let devices = &all[..table.slots.len()];
    let mut buffer = Buffer::new(devices.len() * SIZE)?;
    devices.iter().enumerate().for_each(|(member, device)| channels.set(member, Some(device)));
    channels.flush(table.geometry.all());
    for commit in [Some(0), Some(1), None] {
        let mut result = Ok(());
        channels
            .drain(|outcome| {
                if let Err(cause) = outcome.result {
                    result = Err(failed("write the superblock of", outcome.device)(cause));
                }
            })
            .await;
        result?;
        if commit == Some(1) {
            check_distinct(&mut channels.sibling(), table, all).await?;
        }
        if let Some(commit) = commit {
            (table.commit, table.confirmed) = (commit, table.quorum.map_or(0, |_| commit));
            superblock_writer::submit(channels, &mut buffer, table);
        }
    }
    Ok(())
}

/// Two addresses may lead to one remote disk, which then shows the claim of only one of them.
async fn check_distinct(
    channels: &mut MemberChannels,
    table: &Table,
    devices: &[Arc<Device>],
) -> Result<(), Error> {
    for (index, device) in devices.iter().enumerate().filter(|(_, device)| device.is_remote) {
        let label = examine::label(channels, device).await?.ok();
        let label = label.filter(|label| label.table.array == table.array && label.slot != index);
        if let Some(other) = label.and_then(|label| devices.get(label.slot)) {
            let why = format!("it is the same disk as {:?}; give each its own", other.name);
            return Err(Error::Unfit { member: device.name.clone(), why });
        }
    }
    Ok(())
}
