//! Setting replicas aside.
//!
//! Every member that is in sync has every acknowledged write, as in any mirror. So a write goes on
//! without a replica only once the superblocks of a quorum say that it is out, and those alone tell
//! another host which of the survivors are current.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bdev::IoError;

use super::{Backlog, MemberRole, Shared, State};
use crate::format::table::Condition;
use crate::geometry::{Geometry, Mask, bit, each};
use crate::member::Device;

/// The error that a request to a remote member gets while it is not
/// [connected](Device::is_connected).
pub(crate) const DISCONNECTED: IoError = IoError::Unavailable;

/// The error that ends a transaction that has to wait for a quorum, and is then repeated.
pub(crate) const AGAIN: IoError = IoError::Os(libc::EAGAIN);

/// Whether an error says nothing about the disk, only about the way to it.
pub(crate) fn is_outage(error: IoError) -> bool {
    matches!(error, DISCONNECTED | IoError::TimedOut | IoError::Os(libc::ETIMEDOUT))
}

#[derive(Debug)]
pub(crate) struct Replicas {
    /// The backlog of each replica, by slot.
    pub(crate) backlogs: Box<[Backlog]>,
    /// How many channels have writes or flushes. With none, a slow member holds up no one.
    pub(crate) writers: AtomicUsize,
}

impl Replicas {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let backlogs = geometry.rows.iter().map(|&rows| Backlog::new(rows)).collect();
        Self { backlogs, writers: 0.into() }
    }

    /// Notes that a row has been written without `members`.
    pub(crate) fn miss(&self, row: u64, members: Mask) {
        each(members).for_each(|member| self.backlogs[member].add(row..row + 1));
    }
}

impl Shared {
    /// Sets aside a replica that is out of reach. If it is the last current one, the array waits
    /// for it.
    pub(crate) fn lose(&self, device: &Arc<Device>, why: &str) {
        let state = &mut *self.state();
        if !self.suspend(state, device, why) && !std::mem::replace(&mut state.is_cut_off, true) {
            tracing::error!("array {:?} waits for {:?}: {why}", self.name, device.name);
            // The other replicas may have writes that this one lacks.
            for other in state.view.clone().devices.iter().flatten() {
                self.suspend(state, other, "the last current member is out of reach");
            }
            self.change(state);
        }
    }

    /// Takes a member out of service until it is back, unless the array cannot do without it.
    pub(crate) fn set_aside(&self, state: &mut State, device: &Arc<Device>, why: &str) -> bool {
        let Some(index) = state.member_list.iter().position(|listed| listed.is(device)) else {
            return true;
        };
        match state.member_list[index].role {
            MemberRole::Serving(member) if !state.can_spare(bit(member)) => return false,
            MemberRole::Serving(member) => {
                tracing::warn!("array {:?}: {:?} is set aside: {why}", self.name, device.name);
                let is_tracked = (state.table.in_sync() | state.rejoining) & state.served_this_run;
                device.is_doubtful.fetch_or(is_tracked & bit(member) == 0, SeqCst);
                state.member_list[index].role = MemberRole::Away(Some(member));
                self.vacate(state, member, Condition::Missing);
            }
            MemberRole::Away(_) => {}
            joining @ (MemberRole::Returning(_) | MemberRole::Spare { .. }) => {
                state.member_list[index].role = MemberRole::Away(joining.slot());
                state.departures += 1;
                state.manager.wake_by_ref();
            }
            _ => return self.take_out(state, device, why),
        }
        state.member_list[index].note = why.into();
        true
    }
}
