//! Setting replicas aside.
//!
//! Every member that is in sync has every acknowledged write, as in any mirror. So a write goes on
//! without a replica only once the superblocks of a quorum say that it is out, and those alone tell
//! another host which of the survivors are current.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bdev::IoError;

use super::{Backlog, Shared, Standing, State};
use crate::format::table::Condition;
use crate::geometry::{Geometry, Mask, bit, each};
use crate::member::Device;

/// What a request to a remote member gets while it is not [in touch](Device::is_in_touch).
pub(crate) const OUT_OF_TOUCH: IoError = IoError::Unavailable;

/// What ends a transaction that has to wait for a quorum, and be made again.
pub(crate) const AGAIN: IoError = IoError::Os(libc::EAGAIN);

/// Whether an error says nothing about the disk, only about the way to it.
pub(crate) fn is_outage(error: IoError) -> bool {
    matches!(error, OUT_OF_TOUCH | IoError::TimedOut | IoError::Os(libc::ETIMEDOUT))
}

#[derive(Debug)]
pub(crate) struct Replicas {
    /// By slot.
    pub(crate) backlogs: Box<[Backlog]>,
    /// The channels that have writes or flushes. With none, a slow member holds up no one.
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
            // They may have been given what it has not.
            for other in state.view.clone().devices.iter().flatten() {
                self.suspend(state, other, "the last current member is out of reach");
            }
            self.change(state);
        }
    }

    /// Takes a member out of service until it is back, unless the array cannot do without it.
    pub(crate) fn set_aside(&self, state: &mut State, device: &Arc<Device>, why: &str) -> bool {
        let Some(index) = state.roster.iter().position(|listed| listed.is(device)) else {
            return true;
        };
        match state.roster[index].standing {
            Standing::Serving(member) if !state.can_spare(bit(member)) => return false,
            Standing::Serving(member) => {
                tracing::warn!("array {:?}: {:?} is set aside: {why}", self.name, device.name);
                let is_tracked = (state.table.in_sync() | state.rejoining) & state.vouched;
                device.is_doubtful.fetch_or(is_tracked & bit(member) == 0, SeqCst);
                state.roster[index].standing = Standing::Away(Some(member));
                self.vacate(state, member, Condition::Missing);
            }
            Standing::Away(_) => {}
            joining @ (Standing::Returning(_) | Standing::Spare { .. }) => {
                state.roster[index].standing = Standing::Away(joining.slot());
                state.departures += 1;
                state.keeper.wake_by_ref();
            }
            _ => return self.dismiss(state, device, why),
        }
        state.roster[index].note = why.into();
        true
    }
}
