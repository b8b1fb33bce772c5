//! What all of an array's channels and its manager share.
//!
//! The data path reads a [`View`], and takes rows and a lane through a [`StripeGuard`]. It takes the
//! [`State`]'s lock only when something has changed, and no one holds that across I/O.

mod backlog;
mod failures;
mod intents;
mod replicas;
mod state;
mod stripe_lock;
mod unretired;
mod view;
mod waiters;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Poll, Waker};
use std::time::Instant;

use bdev::{Info, IoError};
use parking_lot::{Mutex, MutexGuard};

pub(crate) use backlog::Backlog;
pub(crate) use failures::{Failures, RETRY_INTERVAL};
pub(crate) use intents::{IntentLimits, Intents};
pub(crate) use replicas::{AGAIN, DISCONNECTED, Replicas, is_outage};
pub(crate) use state::{Addition, ListedMember, MemberRole, State};
pub(crate) use stripe_lock::{Locks, Orphan, RowId, StripeGuard};
pub(crate) use unretired::{Epoch, Round, Stage, Unretired};
pub(crate) use view::{CachedView, ChannelHandle, View};
pub(crate) use waiters::Waiters;

use crate::Error;
use crate::clock::now;
use crate::format::table::Condition;
use crate::geometry::{Geometry, bit};
use crate::member::Device;

/// The error that a request gets when the array does not have, or cannot keep, its data.
pub(crate) const LOST: IoError = IoError::Os(libc::EIO);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) geometry: Geometry,
    pub(crate) info: Info,
    pub(crate) atomic_sectors: bool,
    /// Whether an array with redundancy zeroes and frees all that is discarded. Otherwise it ignores
    /// every discard. This never changes, since a pool tries out once whether a discard leaves zeros.
    pub(crate) passes_discards: bool,
    /// Until when the upgrade that opened the array may still fail.
    pub(crate) upgrade_deadline: Mutex<Option<Instant>>,
    /// The version of the state's current view, which the data path reads without the lock.
    version: AtomicU64,
    state: Mutex<State>,
    pub(crate) locks: Locks,
    pub(crate) unretired: Unretired,
    pub(crate) waiters: Waiters,
    /// The state of the replicas, if the array has a write quorum.
    pub(crate) replicas: Option<Replicas>,
    /// Held by a session while it writes a part of a block, which it has to read first.
    pub(crate) part_of_block: Mutex<()>,
}

impl Shared {
    pub(crate) fn new(name: &str, atomic_sectors: bool, state: State) -> Result<Arc<Self>, Error> {
        let geometry = state.table.geometry.clone();
        let info = Info::new(geometry.capacity(), state.table.block_size);
        Ok(Arc::new(Self {
            name: name.into(),
            info: info.map_err(std::io::Error::other)?,
            atomic_sectors,
            passes_discards: geometry.level.is_redundant()
                && state.table.quorum.is_none()
                && !state.view.is_direct
                && state.view.serving().all(|(_, device)| device.bdev.unmaps_zeroes()),
            upgrade_deadline: Mutex::new(None),
            version: state.view.version.into(),
            replicas: state.table.quorum.map(|_| Replicas::new(&geometry)),
            state: Mutex::new(state),
            locks: Locks::new(&geometry)?,
            geometry,
            unretired: Unretired::default(),
            waiters: Waiters::default(),
            part_of_block: Mutex::new(()),
        }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether writes go through rows' locks and a log.
    pub(crate) fn guards_writes(&self) -> bool {
        self.geometry.level.is_redundant() || self.atomic_sectors
    }

    /// Whether an interrupted write is finished from the log, and not from a mirror.
    pub(crate) fn replays_writes(&self) -> bool {
        self.geometry.parities() > 0 || self.atomic_sectors
    }

    /// Builds a new view from the state, which every channel uses from now on.
    pub(crate) fn publish(&self, state: &mut State) {
        state.view = Arc::new(state.new_view());
        self.version.store(state.view.version, SeqCst);
        self.waiters.wake();
        state.manager.wake_by_ref();
    }

    /// Publishes a change that must be committed before any write goes on.
    pub(crate) fn change(&self, state: &mut State) {
        state.requested = state.requested.max(state.barrier);
        state.barrier = state.request_commit();
        self.publish(state);
        // An idle channel has to let go of a device that has left.
        state.handles.iter().for_each(|handle| handle.waker.wake_by_ref());
    }

    /// Whether the log may be extended. The daemon that takes over after a failed upgrade may not
    /// know that feature.
    pub(crate) fn may_extend_log(&self) -> bool {
        let mut deadline = self.upgrade_deadline.lock();
        deadline.take_if(|deadline| now() >= *deadline);
        deadline.is_none()
    }

    /// Whether whole rows can be zeroed with no data. Mirrors need no extended log for that.
    pub(crate) fn zeroes_rows(&self) -> bool {
        self.passes_discards && (!self.replays_writes() || self.may_extend_log())
    }

    /// Sets or clears [`Table::has_extended_log`](crate::format::table::Table), for the next commit.
    pub(crate) fn set_extended_log(&self, is_extended: bool) {
        let mut state = self.state();
        if std::mem::replace(&mut state.table.has_extended_log, is_extended) != is_extended {
            self.change(&mut state);
        }
    }

    /// Takes a device that failed out of service, or stops the array if it cannot do without.
    #[cold]
    pub(crate) fn fail(&self, device: &Arc<Device>, why: &str) {
        let mut state = self.state();
        if state.stopped.is_none() && !self.take_out(&mut state, device, why) {
            self.stop(&mut state, format!("it cannot do without {:?}, and {why}", device.name));
        }
    }

    /// Fails every request from now on, and leaves the members as they are for the next start.
    pub(crate) fn stop(&self, state: &mut State, cause: String) {
        if state.stopped.is_none() {
            tracing::error!("array {:?} has stopped, as {cause}", self.name);
            state.stopped = Some(cause);
            self.change(state);
        }
    }

    /// Takes a device out of service, unless the array cannot do without it.
    pub(crate) fn take_out(&self, state: &mut State, device: &Arc<Device>, why: &str) -> bool {
        let Some(index) = state.member_list.iter().position(|listed| listed.is(device)) else {
            return true;
        };
        let before = state.member_list[index].role;
        let serves = match before {
            MemberRole::Failed(_) => return true,
            MemberRole::Serving(member) => Some(member),
            _ => None,
        };
        if serves.is_some_and(|member| !state.can_spare(bit(member))) {
            return false;
        }
        tracing::warn!("array {:?}: member {:?} is out of service: {why}", self.name, device.name);
        let listed = &mut state.member_list[index];
        (listed.role, listed.note) = (MemberRole::Failed(listed.role.slot()), why.into());
        match serves {
            Some(member) => self.vacate(state, member, Condition::Failed),
            None => {
                if let MemberRole::Away(Some(member)) = before {
                    state.table.take_out(member, Condition::Failed);
                }
                state.departures += 1;
                state.manager.wake_by_ref();
            }
        }
        true
    }

    fn vacate(&self, state: &mut State, member: usize, condition: Condition) {
        state.table.take_out(member, condition);
        // The member may lose what it has not flushed.
        self.locks.each_unflushed(|entry| _ = state.table.changed.mark(entry.rows()));
        self.change(state);
    }

    /// Waits until the state as it is now is on every member in service.
    pub(crate) async fn commit(&self) -> Result<(), Error> {
        let ticket = self.state().request_commit();
        poll_fn(|cx| {
            self.waiters.add(cx.waker());
            let state = self.state();
            match &state.stopped {
                Some(cause) => Poll::Ready(Err(Error::Stopped(cause.clone()))),
                None if state.written >= ticket => Poll::Ready(Ok(())),
                None if state.is_cut_off => Poll::Ready(Err(Error::CutOff)),
                None => state.commit_stall.map_or(Poll::Pending, |it| Err(Error::Io(it)).into()),
            }
        })
        .await
    }

    /// Waits until `look` finds something. Only the manager may call this, as only it is woken.
    pub(crate) async fn until<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| look(&mut self.state()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Tells the manager to close the array and end.
    pub(crate) fn close(&self) {
        let mut state = self.state();
        state.closing = true;
        state.manager.wake_by_ref();
    }

    /// Registers a channel.
    pub(crate) fn register(&self, waker: &Waker, node: Option<u32>) -> Arc<ChannelHandle> {
        let handle = Arc::new(ChannelHandle::new(waker, node));
        self.state().handles.push(handle.clone());
        handle
    }

    pub(crate) fn unregister(&self, handle: &Arc<ChannelHandle>) {
        let mut state = self.state();
        state.handles.retain(|other| !Arc::ptr_eq(other, handle));
        let (past, counts) = (state.past_accesses, handle.accesses());
        state.past_accesses = [past[0] + counts[0], past[1] + counts[1]];
    }
}
