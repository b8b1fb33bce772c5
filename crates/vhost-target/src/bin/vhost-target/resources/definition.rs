//! What the daemon needs to know of a resource, before it runs and while it does.

use std::any::Any;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bdev::{Bdev, Info, WriteClaim};
use serde_json::Value as Json;

use super::device::SocketKeys;
use super::{Context, Intent, Legacy, Section};
use crate::topology::settings::Cpus;
use crate::topology::spec::Spec;
use crate::topology::{Id, Name, Problem, Resource};

/// What a spec knows beyond its keys. A [`Problem`] from here is placed under the resource.
pub(crate) trait Definition: Spec + Any + Send + Sync {
    /// Finds keys that contradict each other.
    fn check(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// This spec with what it leaves open filled in from the one that it follows, for a choice
    /// that must last once it is made. The result is what is declared and saved.
    fn carry_over(&self, _before: &Resource) -> Option<Arc<dyn Definition>> {
        None
    }

    /// What it has been told by the resources that stand on it. This is never written, and a change
    /// in it is an update.
    fn implied(&self) -> Json {
        Json::Null
    }

    /// The resources that it stands on.
    fn uses(&self) -> Vec<Use> {
        Vec::new()
    }

    /// A device's vhost-user socket, which is bound for it: see [`Context::endpoint`].
    fn socket(&self) -> Option<SocketKeys<'_>> {
        None
    }

    /// The path that it has for itself: a file that it locks, or its socket.
    fn claim(&self) -> Option<Claim<'_>> {
        self.socket().map(|socket| Claim { key: "socket", path: socket.path, shared: false })
    }

    /// Whether it refuses writes even if its bases take them.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Whether it is blank each time that it starts.
    fn is_volatile(&self) -> bool {
        false
    }

    /// Whether its storage is on a server.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether it can start while its storage is away, and reach that later by itself.
    fn can_start_unreachable(&self) -> bool {
        false
    }

    /// Whether starting it reads, writes or locks its bases. If so, whatever a change takes off
    /// those bases is stopped first, where otherwise the new is made beside the old.
    fn keeps_state_on_bases(&self) -> bool {
        false
    }

    /// Whether an upgrade can start it in the new daemon while it still runs in the old, which
    /// then never stops it. That takes keeping nothing that guests' requests change, beyond its
    /// [`Running::postscript`]. Any other is stopped and started again while guests wait.
    fn can_overlap(&self) -> bool {
        self.socket().is_some()
    }

    /// The cores that a device's queues are kept to: see [`Running::set_cpus`].
    fn cores(&self) -> Option<&Cpus> {
        None
    }

    /// Foresees what starting or updating it would do, and changes nothing. A bdev gives its shape,
    /// unless only starting would reveal it.
    fn survey(&self, _: &Survey) -> Result<Option<Info>, Problem> {
        Ok(None)
    }

    /// What is unwise about it on this host, though it would start. This changes nothing.
    fn cautions(&self) -> Vec<Problem> {
        Vec::new()
    }

    /// Refuses a start that is sure to fail, also in a dry run. Its context has the resource
    /// if it runs, and the running bases that the change does not stop. This changes nothing.
    fn check_start(&self, _: &Context) -> Result<(), Problem> {
        Ok(())
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem>;

    /// The keys that [`Self::update`] can change.
    fn live_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether the running resource can become `next`, which is of the same kind but differs in more
    /// than live keys, without being stopped.
    fn can_become(&self, _next: &Resource, _: &Context) -> bool {
        false
    }

    /// Whether the host is no longer as this spec left it. A request that names it then updates it.
    fn has_drifted(&self) -> bool {
        false
    }

    /// Refuses an update to this spec that the resource, as it runs now, cannot make. Nothing has
    /// been done yet, and this changes nothing.
    fn check_update(&self, _: &Context) -> Result<(), Problem> {
        Ok(())
    }

    /// Has the running resource let go of the bases that this spec does not use, before anything
    /// else takes or stops them. As with [`Running::stop`], it has done so even if it fails.
    fn release(&self, _: &Context) -> Result<(), Problem> {
        Ok(())
    }

    /// Brings the running resource in line with this spec and with its bases as they now are. It
    /// is also called when there is nothing to do, and with the old spec to undo a change.
    fn update(&self, _: &Context) -> Result<(), Problem> {
        Ok(())
    }

    /// The same for what cannot be undone, and so comes last: growing with its size or its bases.
    /// It is called from the bottom of a stack up.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.refresh_own_bdev()
    }

    /// Why deleting it takes `--force`, if it does. This changes nothing.
    fn check_removal(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// Takes back what it leaves on the host when it merely stops, now that it has been deleted.
    fn remove(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// Its own members of `status`, as an object. It may not be running, and this must not block.
    fn status(&self, _: &Context) -> Json {
        Json::Null
    }
}

/// A resource that has started. [`Context::own`] and [`Context::base`] give it its type back.
/// Only `stop`, `shut_down` and `undo` may block.
pub(crate) trait Running: Any + Send + Sync {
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
    fn is_stand_in(&self) -> bool {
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

    /// What the next daemon cannot open for itself. It arrives as [`Context::legacy`].
    fn bequeath(&self) -> Result<Legacy, Problem> {
        Ok(Legacy::default())
    }

    /// Whether it is still changing what it bequeaths, although the guests are paused.
    fn is_busy(&self) -> bool {
        false
    }

    /// For a successor that has overlapped, what may have changed until the guests were paused.
    fn postscript(&self) -> Json {
        Json::Null
    }

    /// Takes a [`Self::postscript`] that is not null. If it has inherited a lock, that stays for
    /// as long as the claim returned, or any made meanwhile.
    fn catch_up(&self, _postscript: &Json) -> Option<WriteClaim> {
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

/// What a [survey](Definition::survey) goes by.
pub(crate) struct Survey {
    /// The shapes of its bases, in the order of its uses, where they are known.
    pub(crate) bases: Vec<Option<Info>>,
    pub(crate) intent: Intent,
    /// Its own shape, if it is a bdev that is to be updated while it runs.
    pub(crate) running: Option<Info>,
}

/// One resource's need of another.
pub(crate) struct Use {
    /// The key that names the base.
    pub(crate) key: &'static str,
    pub(crate) base: Id,
    /// The part of a bdev that it uses.
    pub(crate) bytes: Range<u64>,
    pub(crate) writes: bool,
    /// Whether it can run while this base has failed. It is updated when the base is back.
    pub(crate) optional: bool,
}

impl Use {
    /// Reading and writing all of `bdev`.
    pub(crate) fn whole(key: &'static str, bdev: &Name) -> Self {
        Self { bytes: 0..u64::MAX, writes: true, ..Self::shared(key, Section::Bdev.id(bdev)) }
    }

    /// Of something that any number of resources may stand on.
    pub(crate) fn shared(key: &'static str, base: Id) -> Self {
        Self { key, base, bytes: 0..0, writes: false, optional: false }
    }
}

/// One resource's need of a path on the host.
pub(crate) struct Claim<'a> {
    /// The key that holds the path.
    pub(crate) key: &'static str,
    pub(crate) path: &'a Path,
    /// Whether others that also share may have it too.
    pub(crate) shared: bool,
}
