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
pub(crate) const OUT_OF_TOUCH: IoError = IoError::Os(libc::ENOTCONN);

/// What ends a transaction that has to wait for a quorum, and be made again.
pub(crate) const AGAIN: IoError = IoError::Os(libc::EAGAIN);

/// Whether an error says nothing about the disk, only about the way to it.
pub(crate) fn is_outage(error: IoError) -> bool {
    matches!(error, OUT_OF_TOUCH | IoError::Os(libc::ETIMEDOUT))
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
    /// A request to `device` has failed. A remote replica is expected back, and no other member is.
    #[cold]
    pub(crate) fn fail_request(&self, device: &Arc<Device>, what: &str, error: IoError) {
        let why = format!("{what} failed: {error}");
        if self.replicas.is_none() || !device.is_remote {
            return self.fail(device, &why);
        }
        if !self.lose(device, &why, is_outage(error)) {
            self.fail(device, &why);
        }
    }

    /// Sets aside a replica that may have lost its cache. If it is the last current one and only
    /// out of reach, the array waits for it. Returns whether it did either.
    pub(crate) fn lose(&self, device: &Arc<Device>, why: &str, is_outage: bool) -> bool {
        let mut state = self.state();
        if self.set_aside(&mut state, device, why) {
            device.is_doubtful.store(true, SeqCst);
            return true;
        }
        if is_outage && !std::mem::replace(&mut state.is_cut_off, true) {
            tracing::error!("array {:?} waits for {:?}: {why}", self.name, device.name);
            // They may have been given what it has not.
            for other in state.view.clone().devices.iter().flatten() {
                if self.set_aside(&mut state, other, "the last current member is out of reach") {
                    other.is_doubtful.store(true, SeqCst);
                }
            }
            self.change(&mut state);
        }
        is_outage
    }

    /// Takes a replica out of service until it has caught up, unless it is the last current one.
    pub(crate) fn set_aside(&self, state: &mut State, device: &Arc<Device>, why: &str) -> bool {
        let Some(index) = state.roster.iter().position(|listed| listed.is(device)) else {
            return true;
        };
        match state.roster[index].standing {
            Standing::Serving(member) if state.table.in_sync() == bit(member) => return false,
            Standing::Serving(member) => {
                tracing::warn!("array {:?}: {:?} is set aside: {why}", self.name, device.name);
                let is_tracked = (state.table.in_sync() | state.rejoining) & state.vouched;
                device.is_doubtful.fetch_or(is_tracked & bit(member) == 0, SeqCst);
                state.roster[index].standing = Standing::Away(Some(member));
                self.vacate(state, member, Condition::Missing);
            }
            Standing::Away(_) => {}
            _ => return self.dismiss(state, device, why),
        }
        state.roster[index].note = why.into();
        true
    }
}
