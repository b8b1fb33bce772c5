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
    /// What [`ResourceSpec::start`](super::ResourceSpec::start) returned.
    pub running: Box<dyn Running>,
    /// A device's listening socket. A change can pass it to the device that replaces this one.
    pub socket: Option<Arc<Socket>>,
    /// The file that the resource has locked, which may since have moved from its path.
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
    fn stats(&self) -> Option<Json> {
        None
    }

    /// Keeps the resource's queues to these cores, or with none lets them use any.
    fn set_cpus(&self, _: &[usize]) {}

    /// Exports what the next daemon cannot open for itself, which arrives as [`Context::handover`].
    fn save(&self) -> Result<HandoverState, Problem> {
        Ok(HandoverState::default())
    }

    /// Whether the resource is still changing what it has saved, although the guests are paused.
    fn is_busy(&self) -> bool {
        false
    }

    /// Exports what may have changed since [`Self::save`], once the guests are paused.
    fn save_final(&self) -> Json {
        Json::Null
    }

    /// Takes a [`Self::save_final`] that is not null. If it has inherited a lock, that stays for
    /// as long as the claim returned, or any made meanwhile.
    fn restore_final(&self, _postscript: &Json) -> Option<WriteClaim> {
        None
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
