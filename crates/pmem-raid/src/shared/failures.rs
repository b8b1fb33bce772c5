//! What becomes of members that fail requests.
//!
//! | The error | The array can do without them | It cannot |
//! |---|---|---|
//! | Is transient | They are out until they work again | They stay, and the request gets the error |
//! | Has lost unflushed writes | They are out | They stay, and every flush fails |
//! | Says that the lease is lost | They are out, and are examined | The array stops |
//! | Is any other | They are out until they are added | The array stops |

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bdev::{IoError, Op};

use super::{MemberRole, Shared, State, is_outage};
use crate::geometry::{Mask, bit, each};
use crate::member::Device;
use crate::stripe::member_io::Outcome;

/// How long the manager waits before it repeats what a transient error has stopped.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The failures in one round of requests. Transient ones are judged together, so that a cause
/// which all members share takes none of them out.
pub(crate) struct Failures<'a> {
    shared: &'a Shared,
    what: &'a str,
    transient: Vec<(Arc<Device>, IoError)>,
    lost_writes: Option<IoError>,
}

impl<'a> Failures<'a> {
    /// Starts a round. `what` names its requests in the log.
    pub(crate) fn new(shared: &'a Shared, what: &'a str) -> Self {
        Self { shared, what, transient: Vec::new(), lost_writes: None }
    }

    #[cold]
    pub(crate) fn add(&mut self, &Outcome { device, op, .. }: &Outcome<'_>, error: IoError) {
        let (shared, why) = (self.shared, format!("{} failed: {error}", self.what));
        match error {
            IoError::WritesLost => shared.note_lost_cache(),
            _ => shared.note_failure(),
        }
        let is_replica = shared.replicas.is_some() && device.is_remote;
        if is_replica && is_outage(error) {
            shared.lose(device, &why);
            return;
        }
        if error == IoError::Fenced {
            return shared.fence(device);
        }
        // What a lost cache has held of writes through the log is replayed from there.
        let is_harmless = error == IoError::WritesLost && shared.replays_writes();
        let error = if is_harmless { IoError::Unavailable } else { error };
        let state = &mut *shared.state();
        if error == IoError::WritesLost {
            // A loss is reported once, so another channel's flush may have succeeded since.
            shared.locks.each_written(|entry| _ = state.table.changed.mark(entry.rows()));
        }
        // A device that has failed a flush may fail durable writes too, until that is cleared.
        let follows_flush = state.flush_failure.is_some() && !matches!(op, Op::Flush | Op::Read);
        if error.is_transient() || follows_flush && !state.can_spare(state.slot_mask(device)) {
            self.transient.push((device.clone(), error));
            return;
        }
        let is_out = match is_replica || error == IoError::WritesLost {
            true => shared.suspend(state, device, &why),
            false => shared.take_out(state, device, &why),
        };
        if is_out {
            return;
        }
        if op == Op::Flush || error == IoError::WritesLost {
            shared.lose_writes(state, error);
            self.lost_writes = Some(error);
        } else {
            shared.stop(state, format!("it cannot do without {:?}, and {why}", device.name));
        }
    }

    /// Returns an error if a member that has failed stays in service. The round must then be made
    /// again, or be given up in a way that leaves the members consistent.
    #[inline]
    pub(crate) fn resolve(self) -> Result<(), IoError> {
        let resolved = if self.transient.is_empty() { Ok(()) } else { self.resolve_transient() };
        self.lost_writes.map_or(resolved, Err)
    }

    #[cold]
    fn resolve_transient(&self) -> Result<(), IoError> {
        let state = &mut *self.shared.state();
        let failed = self.transient.iter().fold(0, |all, (it, _)| all | state.slot_mask(it));
        let staying = if state.can_spare(failed) { 0 } else { state.table.in_sync() };
        let mut result = Ok(());
        for (device, error) in &self.transient {
            let why = format!("{} failed: {error}", self.what);
            if staying & state.slot_mask(device) != 0 || !self.shared.suspend(state, device, &why) {
                result = Err(*error);
            }
        }
        result
    }
}

impl State {
    /// The slot that `device` serves, as a set that may be empty.
    fn slot_mask(&self, device: &Arc<Device>) -> Mask {
        match self.role_of(device) {
            Some(MemberRole::Serving(slot)) => bit(slot),
            _ => 0,
        }
    }

    pub(super) fn can_spare(&self, members: Mask) -> bool {
        self.table.geometry.survives_on(self.table.in_sync() & !members)
    }
}

impl Shared {
    /// Takes out a member that may have lost its cache, until it works again. Returns false, and
    /// leaves it in service, if the array cannot do without it.
    pub(crate) fn suspend(&self, state: &mut State, device: &Arc<Device>, why: &str) -> bool {
        let is_out = self.set_aside(state, device, why);
        device.is_doubtful.fetch_or(is_out, SeqCst);
        is_out
    }

    /// Takes out a member that another host has taken over, or whose disk was exchanged.
    pub(crate) fn fence(&self, device: &Arc<Device>) {
        let (state, why) = (&mut *self.state(), IoError::Fenced.to_string());
        device.is_fenced.store(true, SeqCst);
        if !self.suspend(state, device, &why) {
            self.stop(state, format!("it cannot do without {:?}, and {why}", device.name));
        } else if self.replicas.is_none() {
            state.is_contested = true;
        }
    }

    /// Fails every flush from now on, since a member that cannot be spared has lost writes.
    pub(crate) fn lose_writes(&self, state: &mut State, error: IoError) {
        if state.flush_failure.is_some() {
            return;
        }
        tracing::error!("array {:?} has lost writes that were not flushed: {error}", self.name);
        state.flush_failure = Some(error);
        state.is_loss_inherited = error == IoError::WritesLost && state.written == 0;
        // Members that are being rebuilt may have those writes, and so would differ from it.
        let view = state.view.clone();
        for device in each(view.writable & !view.readable).filter_map(|m| view.devices[m].as_ref())
        {
            self.suspend(state, device, "the member that it was copying has lost writes");
        }
        self.publish(state);
    }

    /// The error of a flush that is about to complete, if writes have been lost.
    #[cold]
    pub(crate) fn report_loss(&self) -> Option<IoError> {
        let state = &mut *self.state();
        let failure = state.flush_failure;
        if std::mem::take(&mut state.is_loss_inherited) {
            state.flush_failure = None;
            self.publish(state);
        }
        failure
    }

    /// Sets or clears one of the state's stalls, and tells the waiters.
    pub(crate) fn set_stall(
        &self,
        which: impl FnOnce(&mut State) -> &mut Option<IoError>,
        stall: Option<IoError>,
    ) {
        let state = &mut *self.state();
        let before = state.stall();
        if std::mem::replace(which(state), stall) == stall {
            return;
        }
        match (before, state.stall()) {
            (None, Some(error)) => tracing::warn!("array {:?} waits, as {error}", self.name),
            (Some(_), None) => tracing::info!("array {:?} goes on", self.name),
            _ => {}
        }
        self.publish(state);
    }
}
