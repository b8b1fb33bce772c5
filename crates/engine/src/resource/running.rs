//! A resource while it runs.

use std::any::Any;
use std::sync::Arc;

use bdev::{Bdev, WriteClaim};
use control_api::stats::Counters;

#[cfg(doc)]
use super::Context;
use super::HandoverState;
use crate::socket::Socket;
use crate::topology::Problem;
use crate::topology::host::Identity;

/// A running resource, with what the daemon holds for it.
pub struct Instance {
    /// What [`ResourceSpec::start`](super::ResourceSpec::start) returned.
    pub running: Box<dyn Running>,
    /// A device's listening socket. A change can pass it to the device that replaces this one.
    pub socket: Option<Arc<Socket>>,
    /// The file that the resource has locked, which may since have moved from its path.
    pub file: Option<Identity>,
}

impl Instance {
    /// The `st_dev` of the filesystem that has the resource's file or socket.
    pub(crate) fn filesystem(&self) -> Option<u64> {
        match self.file.clone().or_else(|| Some(self.socket.as_ref()?.identity()))? {
            Identity::Inode(filesystem, _) => Some(filesystem),
            _ => None,
        }
    }

    /// The running resource, if it is of this type.
    pub fn downcast<T: Running>(&self) -> Option<&T> {
        (&*self.running as &dyn Any).downcast_ref()
    }
}

/// A resource that has started. [`Context::own`] and [`Context::base`] give it its type back.
/// Only `stop`, `shut_down`, `hand_over` and `undo` may block.
pub trait Running: Any + Send + Sync {
    /// The block device that users of the resource get, if it is one.
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        None
    }

    /// Whether stopping the resource would disconnect a VM.
    fn is_connected(&self) -> bool {
        false
    }

    /// Whether stopping the resource would lose data.
    fn holds_only_copy(&self) -> bool {
        false
    }

    /// Whether the resource only holds the place of something broken. Naming it with `--force` restarts it.
    fn is_placeholder(&self) -> bool {
        false
    }

    /// The conditions that an operator should attend to, for `status`.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Its entry in `stats`.
    fn stats(&self) -> Option<Counters> {
        None
    }

    /// Keeps the resource's queues to these cores, or with none lets them use any.
    fn set_cpus(&self, _: &[usize]) {}

    /// Whether an upgrade can start the resource in the new daemon while this instance runs, if its
    /// spec [allows that](super::ResourceSpec::can_overlap).
    fn can_overlap(&self) -> bool {
        true
    }

    /// Gives what the next daemon cannot open for itself, which arrives as [`Context::handover`]. An
    /// error refuses the upgrade. This may be called often, and changes nothing.
    fn save(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState::default())
    }

    /// Whether the resource is still changing what it has saved, although its guests are paused.
    fn is_busy(&self) -> bool {
        false
    }

    /// Gives a successor that has overlapped what may have changed until the guests were paused. The
    /// upgrade may yet fail, so the resource must be able to go on afterwards.
    fn save_final(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState::default())
    }

    /// Takes a [`Self::save_final`] that is not empty. Storage under a stack that is closed may get
    /// several, in either daemon. An inherited lock stays for as long as the claim that is returned,
    /// or any made meanwhile.
    fn restore_final(&self, _state: HandoverState) -> Result<Option<WriteClaim>, Problem> {
        Ok(None)
    }

    /// Says that the upgrade which started this instance can no longer fail, so that it may store
    /// what the former daemon cannot read. It must not block.
    fn end_upgrade(&self) {}

    /// Stops a resource that does not overlap, and gives what it needs to start again: in the other
    /// daemon, or in this one if the upgrade fails. A copy of the state may be used after the other
    /// daemon has died with it in use. As with [`Self::stop`], it has stopped even if this fails.
    fn hand_over(self: Box<Self>) -> Result<HandoverState, Problem> {
        let state = self.save();
        self.stop().and(state)
    }

    /// Drains, flushes and closes the resource. Its users have stopped before.
    fn stop(self: Box<Self>) -> Result<(), Problem> {
        Ok(())
    }

    /// Stops because the daemon does, which is no consent to drop any data.
    fn shut_down(self: Box<Self>) -> Result<(), Problem> {
        self.stop()
    }

    /// Stops, and takes back what starting did to the host, since the change has failed.
    fn undo(self: Box<Self>) -> Result<(), Problem> {
        self.stop()
    }
}

/// A bdev that needs no more care than to be dropped.
impl Running for Arc<dyn Bdev> {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.clone())
    }
}
