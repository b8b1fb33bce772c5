//! A resource while it runs.

use std::any::Any;
use std::sync::Arc;

use bdev::{Bdev, WriteClaim};
use serde_json::Value as Json;

#[cfg(doc)]
use super::Context;
use super::HandoverState;
use crate::socket::Socket;
use crate::topology::Problem;
use crate::topology::host::Identity;

/// A running resource, with what the daemon holds for it.
pub struct Instance {
    /// What its start returned.
    pub running: Box<dyn Running>,
    /// Shared with a change in progress, which can pass it to a successor.
    pub socket: Option<Arc<Socket>>,
    /// The file that it has locked, which may since have moved from its path.
    pub file: Option<Identity>,
}

impl Instance {
    /// The running resource, if it is of this type.
    pub fn downcast<T: Running>(&self) -> Option<&T> {
        (&*self.running as &dyn Any).downcast_ref()
    }
}

/// A resource that has started. [`Context::own`] and [`Context::base`] give it its type back.
/// Only `stop`, `shut_down` and `undo` may block.
pub trait Running: Any + Send + Sync {
    /// The block device that users of the resource get, if it is one.
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        None
    }

    /// Whether stopping it would disconnect a VM.
    fn is_connected(&self) -> bool {
        false
    }

    /// Whether stopping it would lose data.
    fn holds_only_copy(&self) -> bool {
        false
    }

    /// Whether it only holds the place of something broken. Naming it with `--force` restarts it.
    fn is_placeholder(&self) -> bool {
        false
    }

    /// What its operator should attend to. `status` prints these.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Its entry in `stats`.
    fn stats(&self) -> Option<Json> {
        None
    }

    /// Keeps its queues to these cores, or with none lets them use any.
    fn set_cpus(&self, _: &[usize]) {}

    /// What the next daemon cannot open for itself. It arrives as [`Context::handover`].
    fn save(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState::default())
    }

    /// Whether it is still changing what it bequeaths, although the guests are paused.
    fn is_busy(&self) -> bool {
        false
    }

    /// For a successor that has overlapped, what may have changed until the guests were paused.
    fn save_final(&self) -> Json {
        Json::Null
    }

    /// Takes a [`Self::save_final`] that is not null. If it has inherited a lock, that stays for
    /// as long as the claim returned, or any made meanwhile.
    fn restore_final(&self, _postscript: &Json) -> Option<WriteClaim> {
        None
    }

    /// Drains, flushes and lets go. What stood on it has stopped before.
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
