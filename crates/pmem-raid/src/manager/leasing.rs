//! The leases on the members, which keep out a second writer and detect an older copy.
//!
//! A member has a lease for as long as it serves or is expected back. Taking or releasing a lease
//! can wait for seconds, so each is done on a thread of its own.

use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;
use std::{fs, io, thread};

use bdev::IoError;
use futures_lite::future::or;

use super::freshest::distrust;
use super::history;
use crate::clock::Timer;
use crate::format::table::Table;
use crate::member::Device;
use crate::shared::{DISCONNECTED, MemberRole, RETRY_INTERVAL, Shared, State};
use crate::stripe::member_io::MemberChannels;
use crate::{ArrayOptions, Error};

/// How long a lease's release is waited for. After that, the lease expires by itself.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// How often the leases are looked at while no request would notice that one is lost.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Starts `work` on a new thread. If the future is dropped, so is the result.
pub(super) async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (waker, (reply, answer)) = (poll_fn(|cx| cx.waker().clone().into()).await, mpsc::channel());
    thread::Builder::new().name("raid-lease".into()).spawn(move || {
        drop(reply.send(work()));
        waker.wake();
    })?;
    Ok(poll_fn(|_| answer.try_recv().map_or(Poll::Pending, Poll::Ready)).await)
}

/// Runs all `tasks` concurrently, and returns their results in order.
pub(super) async fn join_all<F: Future>(tasks: impl Iterator<Item = F>) -> Vec<F::Output> {
    let mut tasks: Vec<_> = tasks.map(|task| (Box::pin(task), None)).collect();
    poll_fn(|cx| {
        for (task, result) in tasks.iter_mut().filter(|(_, result)| result.is_none()) {
            if let Poll::Ready(output) = task.as_mut().poll(cx) {
                *result = Some(output);
            }
        }
        if tasks.iter().all(|(_, result)| result.is_some()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
    tasks.into_iter().filter_map(|(_, result)| result).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct Leasing {
    folder: PathBuf,
    name: String,
    is_known: bool,
    resumes: bool,
}

fn record(folder: &Path, array: u128, id: u64) -> PathBuf {
    folder.join(format!("raid-{array:032x}-{id:016x}.lease"))
}

impl Leasing {
    /// An array without a state directory takes no leases.
    pub(super) fn of(options: &ArrayOptions) -> Option<Self> {
        let (folder, name) = (options.state_dir.clone()?, options.name.clone());
        Some(Self { folder, name, is_known: options.id.is_some(), resumes: options.resumes })
    }

    /// A member that joins or returns later was in no handover, and needs its record.
    pub(super) fn after_start(self) -> Self {
        Self { resumes: false, ..self }
    }

    /// How to take the lease of the member with this id.
    pub(super) fn options(&self, table: &Table, device: &Device, id: u64) -> lease::Options {
        let subject = (table.array >> u64::BITS << u64::BITS | u128::from(id)).to_be_bytes();
        (lease::Options::new(table.geometry.lease(), subject))
            .record(record(&self.folder, table.array, id))
            .label(format!("array {:?}: {:?}", self.name, device.name))
            .known(self.is_known)
            .resume(self.resumes)
    }

    /// Removes the lease record of a member that has lost its slot. A record that stays does no
    /// harm.
    pub(super) fn forget_member(&self, array: u128, id: u64) {
        let _ = fs::remove_file(record(&self.folder, array, id));
    }

    /// Removes all that this host has stored of an array.
    pub(crate) fn forget(&self, table: &Table) {
        table.slots.iter().for_each(|slot| self.forget_member(table.array, slot.id));
        let _ = fs::remove_file(history::path(&self.folder, table.array));
    }
}

/// Gives `device` its lease, unless it goes out of reach first.
pub(super) async fn acquire(
    device: &Device,
    options: lease::Options,
    mut timer: Timer,
) -> Result<(), lease::Error> {
    let base = device.bdev.clone();
    let taken = async { on_thread(move || options.acquire(base)).await.map_err(IoError::from)? };
    let lost = async {
        while device.bdev.is_reachable() {
            timer.sleep(RETRY_INTERVAL).await;
        }
        Err(DISCONNECTED.into())
    };
    or(taken, lost).await.map(|lease| device.lease.set(lease))
}

/// Fails if a daemon elsewhere is using `device` as a member of the array in `table`.
pub(super) async fn check_unused(device: &Device, table: &Table) -> Result<(), Error> {
    if device.bdev.is_exclusive() || device.size() < table.geometry.data_start {
        return Ok(());
    }
    let (base, options) =
        (device.bdev.clone(), lease::Options::new(table.geometry.lease(), [0; 16]));
    match on_thread(move || options.check_unused(&base)).await? {
        Ok(()) | Err(lease::Error::NotClosed { .. }) => Ok(()),
        Err(cause) => Err(Error::Lease { member: device.name.clone(), cause }),
    }
}

/// Gives up the lease of `device` if it has one, and lets it be read again if it was fenced.
pub(super) async fn release(device: &Device, mut timer: Timer) {
    let (lease, base) = (device.lease.take(), device.bdev.clone());
    let was_fenced = device.is_fenced.swap(false, SeqCst);
    if lease.is_some() || was_fenced {
        let work = move || {
            drop(lease);
            was_fenced.then(|| lease::clear_fence(&base));
        };
        or(async { drop(on_thread(work).await) }, timer.sleep(RELEASE_TIME)).await;
    }
}

/// Releases the leases of the devices whose role passes `test`.
pub(super) async fn release_where(
    shared: &Shared,
    channels: &MemberChannels,
    test: fn(MemberRole) -> bool,
) {
    let devices: Vec<_> = (shared.state().member_list.iter())
        .filter_map(|listed| listed.device.clone().filter(|_| test(listed.role)))
        .collect();
    join_all(devices.iter().map(|device| release(device, channels.new_timer()))).await;
}

/// Takes the lease of a device that is about to join `slot`, as a new member if it has an `id`. An
/// older copy is first recorded as one to rebuild whole. If this returns false, the device's
/// role has changed, or the array has stopped.
pub(super) async fn admit(
    shared: &Shared,
    channels: &MemberChannels,
    device: &Arc<Device>,
    (slot, id): (usize, Option<u64>),
) -> Result<bool, Error> {
    let options = {
        let state = shared.state();
        let Some(leasing) = &state.leasing else { return Ok(true) };
        leasing.options(&state.table, device, id.unwrap_or(state.table.slots[slot].id))
    };
    let mut taken = Ok(());
    if id.is_some() || device.lease.get().is_none() {
        release(device, channels.new_timer()).await;
        taken = acquire(device, options.clone().adopt(id.is_some()), channels.new_timer()).await;
    }
    if matches!(taken, Err(lease::Error::Older)) {
        distrust(&mut shared.state().table, slot);
        device.is_doubtful.store(true, SeqCst);
        shared.commit().await?;
        taken = acquire(device, options.adopt(true), channels.new_timer()).await;
    }
    let Err(error) = taken else {
        // The writes that the member may have lost are in the regions that were marked when it
        // left.
        device.lease.get().iter().for_each(|lease| lease.clear_lost_writes());
        return Ok(true);
    };
    let (state, why) = (&mut *shared.state(), format!("{:?} {error}", device.name));
    // While replicas have their quorum here, another host that holds one of them has too few.
    let is_superseded = state.table.quorum.is_some() && state.has_quorum();
    match error {
        lease::Error::InUse { .. } if id.is_none() && !is_superseded => shared.stop(state, why),
        lease::Error::Io(error) if !error.is_transient() => {
            _ = shared.take_out(state, device, &why)
        }
        lease::Error::Io(_) | lease::Error::InUse { .. } | lease::Error::AlreadyOpen => {
            shared.suspend(state, device, &why);
        }
        _ => _ = shared.take_out(state, device, &why),
    }
    Ok(false)
}

/// Takes out a member whose lease is lost while no request uses it. This never returns.
pub(super) async fn watch(shared: &Shared, mut timer: Timer) {
    let is_shared = |(_, device): (_, &Arc<Device>)| !device.bdev.is_exclusive();
    loop {
        let can_be_lost = |state: &mut State| state.view.serving().any(is_shared).then_some(());
        shared.until(can_be_lost).await;
        timer.sleep(CHECK_INTERVAL).await;
        let view = shared.state().view.clone();
        for (_, device) in view.serving() {
            if device.lease.get().is_some_and(|lease| lease.failure() == Some(IoError::Fenced)) {
                shared.fence(device);
            }
        }
    }
}
