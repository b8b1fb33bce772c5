//! Taking a device into a running array: back into its own slot, or into a free one.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::time::Duration;

use bdev::IoError;
use futures_lite::future::or;

use super::elect::{Verdict, distrust, judge};
use super::examine::{self, THOROUGH};
use super::{formatting, leasing, recover};
use crate::desk::Desk;
use crate::format::superblock::Label;
use crate::format::table::{Condition, Table, random_id};
use crate::geometry::{LOG_START, bit, each};
use crate::member::Device;
use crate::shared::{Listed, Shared, Standing, State};
use crate::{Error, Level, Member};

/// How long a replica that has been failed may take to finish what it was doing.
const LAST_WORDS: Duration = Duration::from_secs(2);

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
        match has_ended() {
            true => Poll::Ready(Ok(())),
            false => shared.state().orphan_stall.map_or(Poll::Pending, |error| Err(error).into()),
        }
    })
    .await
}

/// Lists a device, and gives it a slot if there is one for it.
pub(super) async fn add(desk: &mut Desk, member: &Member, force: bool) -> Result<(), Error> {
    let (shared, name) = (desk.shared.clone(), member.name().to_owned());
    check_redundant(shared.geometry.level, "rebuild a member from")?;
    shared.state().stall().map_or(Ok(()), Err)?;
    let unfit = |why| Error::Unfit { member: name.clone(), why };
    let device = member.device().map_err(unfit)?;
    check_writable(&device)?;
    let same = |listed: &&Listed| {
        listed.device.as_ref().is_some_and(|own| Arc::ptr_eq(&own.bdev, &device.bdev))
    };
    let former = shared.state().roster.iter().find(same).cloned();
    match former {
        // It comes back by itself.
        Some(Listed { standing: Standing::Away(_), .. }) => return Ok(()),
        Some(Listed { standing: Standing::Serving(_), .. }) | None => {}
        Some(Listed { device: former, .. }) => {
            if let Some(former) = &former
                && !has_come_to_rest(desk, former).await
            {
                return Err(unfit("it has yet to answer earlier requests; try again".into()));
            }
            if let Some(former) = former {
                leasing::release(&former, desk.ports.new_timer()).await;
            }
        }
    }
    if !device.bdev.is_reachable() {
        return Err(unfit("its server is out of reach; try again when it is back".into()));
    }
    fits(&shared.state().table, &device, 0).map_err(unfit)?;
    let serves = |listed: &Listed| {
        let is_it = listed.device.as_ref().is_some_and(|own| Arc::ptr_eq(&own.bdev, &device.bdev));
        matches!(listed.standing, Standing::Serving(_)) && (is_it || listed.name == name)
    };
    if shared.state().roster.iter().any(serves) {
        return Err(Error::InService { member: name });
    }

    // What it has lost is in the regions that were marked when it left.
    device.bdev.clear_flush_failure();
    let mut ports = desk.ports.sibling();
    let array = shared.state().table.array;
    let found = examine::label(&mut ports, &device).await?.ok();
    let label = found.clone().filter(|label| label.table.array == array);
    let standing = match &label {
        Some(label) => own_standing(&mut shared.state(), &device, label, force)?,
        None if force => Standing::Spare { vetted: true },
        None => {
            examine::blank(&mut ports, &device, THOROUGH).await?;
            Standing::Spare { vetted: true }
        }
    };
    if matches!(standing, Standing::Spare { .. }) {
        // A member of this very array may have the lease that this host left on it.
        formatting::check_free(&mut ports, &device, found.as_ref(), label.is_some()).await?;
        if shared.state().table.in_service() == shared.geometry.all() && (force || label.is_some())
        {
            // It has to wait, and must be blank to be a spare after a restart too.
            examine::contents(&mut ports, &device, THOROUGH, true).await?;
        }
        ports.zero(0, 0, shared.geometry.data_start);
        ports.finish().await.map_err(examine::failed("wipe", &device))?;
    }
    {
        let roster = &mut shared.state().roster;
        let listed = Listed { name, device: Some(device.clone()), standing, note: String::new() };
        match roster.iter_mut().find(|other| other.name == listed.name) {
            Some(old) => *old = listed,
            None => roster.push(listed),
        }
    }
    admit(desk).await?;
    let state = shared.state();
    match state.roster.iter().find(|listed| listed.is(&device)) {
        Some(Listed { standing: Standing::Failed(_), name, note, .. }) => {
            Err(Error::Unfit { member: name.clone(), why: note.clone() })
        }
        _ => Ok(()),
    }
}

/// Whether nothing that the array once sent to `device` can land on it any more.
async fn has_come_to_rest(desk: &Desk, device: &Device) -> bool {
    let rest = poll_fn(|cx| {
        device.quiet.add(cx.waker());
        let is_busy = device.has_strays() || device.is_minded.load(SeqCst);
        if is_busy { Poll::Pending } else { Poll::Ready(true) }
    });
    let patience = async {
        desk.ports.new_timer().sleep(LAST_WORDS).await;
        false
    };
    or(rest, patience).await
}

/// The standing of a device that is added with a label of this array.
pub(super) fn own_standing(
    state: &mut State,
    device: &Device,
    label: &Label,
    force: bool,
) -> Result<Standing, Error> {
    let holder = |slot| state.roster.iter().find(|l| l.standing == Standing::Serving(slot));
    let name = |listed: Option<&Listed>| listed.map(|l| l.name.clone()).unwrap_or_default();
    let verdict = judge(&state.table, label);
    let twin = holder(label.slot).filter(|_| verdict != Verdict::Replaced);
    match verdict {
        _ if twin.is_some() && !force => {
            Err(Error::Twins { one: name(twin), other: device.name.clone() })
        }
        Verdict::Diverged if !force => {
            let one = name(each(state.table.in_sync()).find_map(holder));
            Err(Error::Diverged { one, other: device.name.clone() })
        }
        Verdict::Behind | Verdict::OldCopy if twin.is_none() => {
            if verdict == Verdict::OldCopy {
                distrust(&mut state.table, label.slot);
            }
            device.next_copy.store(label.copy ^ 1, Relaxed);
            Ok(Standing::Returning(label.slot))
        }
        _ => Ok(Standing::Spare { vetted: true }),
    }
}

/// A device that is to have a slot: first those that return, then spares.
fn next(state: &State) -> Option<(Arc<Device>, Standing, usize)> {
    let kept = state.roster.iter().filter(|listed| matches!(listed.standing, Standing::Away(_)));
    let kept =
        kept.filter_map(|listed| listed.standing.slot()).fold(0, |all, slot| all | bit(slot));
    let free = state.table.geometry.all() & !state.table.in_service() & !kept;
    let returns = |listed: &&Listed| matches!(listed.standing, Standing::Returning(_));
    let is_spare =
        |listed: &&Listed| free != 0 && matches!(listed.standing, Standing::Spare { .. });
    let listed = state.roster.iter().find(returns).or(state.roster.iter().find(is_spare))?;
    Some((listed.device.clone()?, listed.standing, listed.standing.slot().or(each(free).next())?))
}

/// Replicas that return catch up in the background before they are written.
fn leave_to_minders(state: &mut State) {
    let mut was_failed = false;
    for listed in &mut state.roster {
        if let (Standing::Returning(slot), Some(device)) = (listed.standing, &listed.device) {
            listed.standing = Standing::Away(Some(slot));
            device.is_doubtful.store(true, SeqCst);
            was_failed |= state.table.slots[slot].condition == Condition::Failed;
            state.table.dismiss(slot, Condition::Missing);
            state.keeper.wake_by_ref();
        }
    }
    if was_failed {
        state.ask();
    }
}

/// Fills every slot that there is a device for.
pub(super) async fn admit(desk: &mut Desk) -> Result<(), Error> {
    let shared = desk.shared.clone();
    if shared.replicas.is_some() {
        leave_to_minders(&mut shared.state());
    }
    while let Some((device, standing, slot)) = shared.until(|state| Some(next(state))).await {
        let mut refusal = fits(&shared.state().table, &device, slot).err();
        if refusal.is_none() && standing == (Standing::Spare { vetted: false }) {
            let blank = examine::blank(&mut desk.ports.sibling(), &device, THOROUGH).await;
            refusal = blank.err().map(|error| error.to_string());
        }
        match refusal {
            Some(why) => _ = shared.dismiss(&mut shared.state(), &device, &why),
            None => join(desk, &device, standing, slot).await?,
        }
    }
    Ok(())
}

async fn join(
    desk: &mut Desk,
    device: &Arc<Device>,
    standing: Standing,
    slot: usize,
) -> Result<(), Error> {
    let (shared, returns) = (desk.shared.clone(), standing == Standing::Returning(slot));
    // No live record may name the slot as a peer once its log is cleared.
    shared.commit().await?;
    quiesce(&shared).await?;
    let id = if returns { None } else { Some(random_id()?) };
    // A channel that is open already would bypass the lease.
    desk.ports.set(slot, None);
    if !leasing::admit(&shared, &desk.ports, device, (slot, id)).await? {
        return shared.commit().await;
    }
    desk.ports.set(slot, Some(device));
    desk.alive = bit(slot);
    if returns {
        // It may be the only one to know what it was in the middle of.
        let records = recover::read_logs(desk, 0..shared.geometry.lanes).await?;
        recover::mark_changed(&shared, &records.unwrap_or_default());
        shared.commit().await?;
    }
    let start = if returns { LOG_START } else { 0 };
    desk.ports.zero(slot, start, shared.geometry.payload(0) - start);
    desk.complete("clearing its log").await?;
    if !enlist(&shared, device, standing, (slot, id)) {
        return Ok(());
    }
    let work = if returns { "catches up" } else { "is rebuilt" };
    tracing::info!("array {:?}: {:?} {work} as member {slot}", shared.name, device.name);
    // Writes that left it out have then marked what it lacks, and its rebuild must not begin before.
    let joined = async { shared.commit().await.and(quiesce(&shared).await.map_err(Error::Io)) };
    joined.await.inspect_err(|error| {
        shared.suspend(&mut shared.state(), device, &error.to_string());
    })
}

/// Has a device written as `slot`, under a new id if one is given, unless its standing has changed
/// or the slot is taken.
pub(super) fn enlist(
    shared: &Shared,
    device: &Arc<Device>,
    standing: Standing,
    (slot, id): (usize, Option<u64>),
) -> bool {
    let mut state = shared.state();
    if state.standing_of(device) != Some(standing) || state.table.in_service() & bit(slot) != 0 {
        return false;
    }
    for listed in &mut state.roster {
        if listed.is(device) {
            (listed.standing, listed.note) = (Standing::Serving(slot), String::new());
        } else if listed.standing.slot() == Some(slot) {
            listed.standing = Standing::Replaced;
        }
    }
    let next = state.table.commit + 1;
    let entry = &mut state.table.slots[slot];
    (entry.condition, entry.cursor) = (Condition::Rebuilding, 0);
    // A replica that leaves again before it has that commit is no old copy.
    if !matches!(standing, Standing::Away(_)) {
        entry.seen = next;
    }
    if let Some(id) = id {
        let former = std::mem::replace(&mut entry.id, id);
        entry.trusted = 0;
        state.leasing.iter().for_each(|leasing| leasing.forget_member(state.table.array, former));
    }
    let entry = &mut state.table.slots[slot];
    entry.is_unchecked_copy |= shared.replicas.is_some() && entry.trusted == 0;
    state.vouched |= bit(slot);
    shared.change(&mut state);
    true
}
