//! Taking a device into a running array: back into its own slot, or into a free one.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::time::Duration;

use bdev::IoError;
use futures_lite::future::or;

use super::examine::{self, FULL_SCAN_BYTES};
use super::freshest::{Freshness, classify, distrust};
use super::{formatting, leasing, recover};
use crate::format::superblock::Label;
use crate::format::table::{Condition, Table, random_id};
use crate::geometry::{LOG_START, bit, each};
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole, Shared, State};
use crate::stripe::StripeBatch;
use crate::{Error, Level, Member};

/// How long a failed replica may take to finish its requests, when it is added again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn check_writable(device: &Device) -> Result<(), Error> {
    if device.bdev.info().read_only() {
        return Err(Error::Unfit { member: device.name.clone(), why: "it is read-only".into() });
    }
    Ok(())
}

pub(crate) fn check_redundant(level: Level, action: &'static str) -> Result<(), Error> {
    if level.is_redundant() { Ok(()) } else { Err(Error::NotRedundant { level, action }) }
}

/// Why `device` cannot hold `slot`, if it cannot.
pub(super) fn fits(table: &Table, device: &Device, slot: usize) -> Result<(), String> {
    let (size, needed) = (device.size(), table.geometry.member_size(slot));
    let (block, most) = (device.bdev.info().block_size().bytes(), table.block_size.bytes());
    if size < needed {
        Err(format!("it has {size} bytes, and needs {needed}"))
    } else if block > most {
        Err(format!("its blocks have {block} bytes, and the array's have {most}"))
    } else {
        Ok(())
    }
}

/// Waits until every transaction that is under way has ended, unless a transient error holds one.
pub(super) async fn quiesce(shared: &Shared) -> Result<(), IoError> {
    let has_ended = shared.locks.under_way();
    poll_fn(|cx| {
        shared.waiters.add(cx.waker());
        if has_ended() {
            return Poll::Ready(Ok(()));
        }
        shared.hurry_retirement();
        shared.state().orphan_stall.map_or(Poll::Pending, |error| Err(error).into())
    })
    .await
}

/// Lists a device, and gives it a slot if there is one for it.
pub(super) async fn add(
    stripes: &mut StripeBatch,
    member: &Member,
    force: bool,
) -> Result<(), Error> {
    let (shared, name) = (stripes.shared.clone(), member.name().to_owned());
    check_redundant(shared.geometry.level, "rebuild a member from")?;
    shared.state().stall().map_or(Ok(()), Err)?;
    let unfit = |why| Error::Unfit { member: name.clone(), why };
    let device = member.device().map_err(unfit)?;
    check_writable(&device)?;
    let same = |listed: &&ListedMember| {
        listed.device.as_ref().is_some_and(|own| Arc::ptr_eq(&own.bdev, &device.bdev))
    };
    let former = shared.state().member_list.iter().find(same).cloned();
    match former {
        // A member that is away comes back by itself.
        Some(ListedMember { role: MemberRole::Away(_), .. }) => return Ok(()),
        Some(ListedMember { role: MemberRole::Serving(_), .. }) | None => {}
        Some(ListedMember { device: former, .. }) => {
            if let Some(former) = &former
                && !has_drained(stripes, former).await
            {
                return Err(unfit("it has yet to answer earlier requests; try again".into()));
            }
            if let Some(former) = former {
                leasing::release(&former, stripes.channels.new_timer()).await;
            }
        }
    }
    if !device.bdev.is_reachable() {
        return Err(unfit("its server is out of reach; try again when it is back".into()));
    }
    fits(&shared.state().table, &device, 0).map_err(unfit)?;
    let serves = |listed: &ListedMember| {
        let is_it = listed.device.as_ref().is_some_and(|own| Arc::ptr_eq(&own.bdev, &device.bdev));
        matches!(listed.role, MemberRole::Serving(_)) && (is_it || listed.name == name)
    };
    if shared.state().member_list.iter().any(serves) {
        return Err(Error::InService { member: name });
    }

    // What the member has lost is in the regions that were marked when it left.
    device.bdev.clear_flush_failure();
    let mut channels = stripes.channels.sibling();
    let array = shared.state().table.array;
    let found = examine::label(&mut channels, &device).await?.ok();
    let label = found.clone().filter(|label| label.table.array == array);
    let role = match &label {
        Some(label) => role_from_label(&mut shared.state(), &device, label, force)?,
        None if force => MemberRole::Spare { is_checked: true },
        None => {
            examine::blank(&mut channels, &device, FULL_SCAN_BYTES).await?;
            MemberRole::Spare { is_checked: true }
        }
    };
    if matches!(role, MemberRole::Spare { .. }) {
        // A member of this very array may have the lease that this host left on it.
        formatting::check_free(&mut channels, &device, found.as_ref(), label.is_some()).await?;
        if shared.state().table.in_service() == shared.geometry.all() && (force || label.is_some())
        {
            // No slot is free, so the device must be blank to be a spare after a restart too.
            examine::contents(&mut channels, &device, FULL_SCAN_BYTES, true).await?;
        }
        channels.zero(0, 0, shared.geometry.data_start);
        channels.finish().await.map_err(examine::failed("wipe", &device))?;
    }
    {
        let member_list = &mut shared.state().member_list;
        let listed = ListedMember { name, device: Some(device.clone()), role, note: String::new() };
        match member_list.iter_mut().find(|other| other.name == listed.name) {
            Some(old) => *old = listed,
            None => member_list.push(listed),
        }
    }
    admit(stripes).await?;
    let state = shared.state();
    match state.member_list.iter().find(|listed| listed.is(&device)) {
        Some(ListedMember { role: MemberRole::Failed(_), name, note, .. }) => {
            Err(Error::Unfit { member: name.clone(), why: note.clone() })
        }
        _ => Ok(()),
    }
}

/// Waits until no request that the array once sent to `device` can still land. Returns false after
/// [`DRAIN_TIMEOUT`].
async fn has_drained(stripes: &StripeBatch, device: &Device) -> bool {
    let rest = poll_fn(|cx| {
        device.drained.add(cx.waker());
        let is_busy = device.has_abandoned_io() || device.is_monitored.load(SeqCst);
        if is_busy { Poll::Pending } else { Poll::Ready(true) }
    });
    let timeout = async {
        stripes.channels.new_timer().sleep(DRAIN_TIMEOUT).await;
        false
    };
    or(rest, timeout).await
}

/// The role of a device that is added with a label of this array.
pub(super) fn role_from_label(
    state: &mut State,
    device: &Device,
    label: &Label,
    force: bool,
) -> Result<MemberRole, Error> {
    let holder = |slot| state.member_list.iter().find(|l| l.role == MemberRole::Serving(slot));
    let name = |listed: Option<&ListedMember>| listed.map(|l| l.name.clone()).unwrap_or_default();
    let freshness = classify(&state.table, label);
    let twin = holder(label.slot).filter(|_| freshness != Freshness::Replaced);
    match freshness {
        _ if twin.is_some() && !force => {
            Err(Error::Twins { one: name(twin), other: device.name.clone() })
        }
        Freshness::Diverged if !force => {
            let one = name(each(state.table.in_sync()).find_map(holder));
            Err(Error::Diverged { one, other: device.name.clone() })
        }
        Freshness::Behind | Freshness::OldCopy if twin.is_none() => {
            if freshness == Freshness::OldCopy {
                distrust(&mut state.table, label.slot);
            }
            device.next_copy.store(label.copy ^ 1, Relaxed);
            Ok(MemberRole::Returning(label.slot))
        }
        _ => Ok(MemberRole::Spare { is_checked: true }),
    }
}

/// The next device that is to get a slot: returning members first, then spares.
fn next(state: &State) -> Option<(Arc<Device>, MemberRole, usize)> {
    let kept = state.member_list.iter().filter(|listed| matches!(listed.role, MemberRole::Away(_)));
    let kept = kept.filter_map(|listed| listed.role.slot()).fold(0, |all, slot| all | bit(slot));
    let free = state.table.geometry.all() & !state.table.in_service() & !kept;
    let returns = |listed: &&ListedMember| matches!(listed.role, MemberRole::Returning(_));
    let is_spare =
        |listed: &&ListedMember| free != 0 && matches!(listed.role, MemberRole::Spare { .. });
    let listed =
        state.member_list.iter().find(returns).or(state.member_list.iter().find(is_spare))?;
    Some((listed.device.clone()?, listed.role, listed.role.slot().or(each(free).next())?))
}

/// Leaves returning replicas to their monitors, which have them catch up before they get writes.
fn leave_to_monitors(state: &mut State) {
    let mut was_failed = false;
    for listed in &mut state.member_list {
        if let (MemberRole::Returning(slot), Some(device)) = (listed.role, &listed.device) {
            listed.role = MemberRole::Away(Some(slot));
            device.is_doubtful.store(true, SeqCst);
            was_failed |= state.table.slots[slot].condition == Condition::Failed;
            state.table.take_out(slot, Condition::Missing);
            state.manager.wake_by_ref();
        }
    }
    if was_failed {
        state.request_commit();
    }
}

/// Fills every slot that there is a device for.
pub(super) async fn admit(stripes: &mut StripeBatch) -> Result<(), Error> {
    let shared = stripes.shared.clone();
    if shared.replicas.is_some() {
        leave_to_monitors(&mut shared.state());
    }
    while let Some((device, role, slot)) = shared.until(|state| Some(next(state))).await {
        let mut refusal = fits(&shared.state().table, &device, slot).err();
        if refusal.is_none() && role == (MemberRole::Spare { is_checked: false }) {
            let blank =
                examine::blank(&mut stripes.channels.sibling(), &device, FULL_SCAN_BYTES).await;
            refusal = blank.err().map(|error| error.to_string());
        }
        match refusal {
            Some(why) => _ = shared.take_out(&mut shared.state(), &device, &why),
            None => join(stripes, &device, role, slot).await?,
        }
    }
    Ok(())
}

async fn join(
    stripes: &mut StripeBatch,
    device: &Arc<Device>,
    role: MemberRole,
    slot: usize,
) -> Result<(), Error> {
    let (shared, returns) = (stripes.shared.clone(), role == MemberRole::Returning(slot));
    // No live record may name the slot as a peer once its log is cleared.
    shared.commit().await?;
    quiesce(&shared).await?;
    let id = if returns { None } else { Some(random_id()?) };
    // A channel that is open already would bypass the lease.
    stripes.channels.set(slot, None);
    if !leasing::admit(&shared, &stripes.channels, device, (slot, id)).await? {
        return shared.commit().await;
    }
    stripes.channels.set(slot, Some(device));
    stripes.alive = bit(slot);
    // What a mirror had not flushed was marked when it left, if that was in this run.
    let is_marked = !shared.replays_writes() && shared.state().served_this_run & bit(slot) != 0;
    if returns && !is_marked {
        // The member's own log may be the only record of the writes that it was in the middle of.
        let records = recover::read_logs(stripes, 0..shared.geometry.lanes).await?;
        recover::mark_changed(&shared, &records.unwrap_or_default());
        shared.commit().await?;
    }
    let start = if returns { LOG_START } else { 0 };
    stripes.channels.zero(slot, start, shared.geometry.payload(0) - start);
    stripes.complete("clearing its log").await?;
    if !put_in_service(&shared, device, role, (slot, id)) {
        return Ok(());
    }
    let work = if returns { "catches up" } else { "is rebuilt" };
    tracing::info!("array {:?}: {:?} {work} as member {slot}", shared.name, device.name);
    // After this, writes that skipped the member have marked their regions. The rebuild must not
    // begin before.
    let joined = async { shared.commit().await.and(quiesce(&shared).await.map_err(Error::Io)) };
    joined.await.inspect_err(|error| {
        shared.suspend(&mut shared.state(), device, &error.to_string());
    })
}

/// Puts a device in service as `slot`, under a new id if one is given, unless its role has changed
/// or the slot is taken.
pub(super) fn put_in_service(
    shared: &Shared,
    device: &Arc<Device>,
    role: MemberRole,
    (slot, id): (usize, Option<u64>),
) -> bool {
    let mut state = shared.state();
    if state.role_of(device) != Some(role) || state.table.in_service() & bit(slot) != 0 {
        return false;
    }
    for listed in &mut state.member_list {
        if listed.is(device) {
            (listed.role, listed.note) = (MemberRole::Serving(slot), String::new());
        } else if listed.role.slot() == Some(slot) {
            listed.role = MemberRole::Replaced;
        }
    }
    let next = state.table.commit + 1;
    let entry = &mut state.table.slots[slot];
    (entry.condition, entry.cursor) = (Condition::Rebuilding, 0);
    // A replica that leaves again before it has the next commit is not an old copy.
    if !matches!(role, MemberRole::Away(_)) {
        entry.seen = next;
    }
    let former = id.map(|id| {
        entry.trusted = 0;
        std::mem::replace(&mut entry.id, id)
    });
    let entry = &mut state.table.slots[slot];
    entry.is_unchecked_copy |= shared.replicas.is_some() && entry.trusted == 0;
    state.served_this_run |= bit(slot);
    shared.change(&mut state);
    let (leasing, array) = (state.leasing.clone(), state.table.array);
    // The state directory may be slow, and both the data path and the status take this lock.
    drop(state);
    if let Some((leasing, former)) = leasing.zip(former) {
        leasing.forget_member(array, former);
    }
    true
}
