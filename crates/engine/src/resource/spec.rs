//! What the daemon needs to know of a resource, before it runs and while it does.

use std::any::Any;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bdev::Info;
use control_api::status::Details;
use serde_json::Value as Json;

use super::{Context, Running, SocketKeys, StartOptions};
use crate::Pins;
use crate::topology::settings::Cpus;
use crate::topology::spec::Spec;
use crate::topology::{Id, Problem, Resource};

/// What a spec knows beyond its keys. A [`Problem`] from here is placed under the resource.
pub trait ResourceSpec: Spec + Any + Send + Sync {
    /// Finds keys that contradict each other.
    fn check(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// Fills in the keys that this spec leaves open from the spec before it, for a choice that must
    /// last once it is made. The result is declared and saved in its place.
    fn inherit_defaults(&self, _before: &Resource) -> Option<Arc<dyn ResourceSpec>> {
        None
    }

    /// The configuration that follows from the resource's users. It is never saved, and a change
    /// in it is an update.
    fn derived_config(&self) -> Json {
        Json::Null
    }

    /// The resources that this one stands on.
    fn uses(&self) -> Vec<Use> {
        Vec::new()
    }

    /// A device's vhost-user socket, which the engine binds: see [`Context::socket`].
    fn socket(&self) -> Option<SocketKeys<'_>> {
        None
    }

    /// The path that the resource has for itself: a file that it locks, or its socket.
    fn claim(&self) -> Option<Claim<'_>> {
        self.socket().map(|socket| Claim { key: "socket", path: socket.path, shared: false })
    }

    /// Whether the resource refuses writes even if its bases take them.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Whether the resource is blank each time that it starts.
    fn is_volatile(&self) -> bool {
        false
    }

    /// Whether the resource's storage is on a server.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether the resource can start while its storage is away, and reach that later by itself.
    fn can_start_unreachable(&self) -> bool {
        false
    }

    /// Whether starting the resource reads, writes or locks its bases. If so, whatever a change takes off
    /// those bases is stopped first, where otherwise the new is made beside the old.
    fn keeps_state_on_bases(&self) -> bool {
        false
    }

    /// Whether the resource recognises its own data on its bases, and refuses any other.
    fn verifies_bases(&self) -> bool {
        false
    }

    /// Whether the resource rebuilds a base that is blank or out of date from its other bases.
    fn rebuilds_bases(&self) -> bool {
        false
    }

    /// Whether each of the resource's bytes is one of its base's, so that what its users find out
    /// about their data holds for that base too.
    fn is_filter(&self) -> bool {
        false
    }

    /// Whether the resource finds its storage by its own name, so that renaming it changes that.
    fn is_found_by_name(&self) -> bool {
        false
    }

    /// Whether the pin of some saved resource is of the file that this spec names.
    fn names_pinned_file(&self, _: &Pins) -> bool {
        false
    }

    /// Whether an upgrade can start the resource in the new daemon while it still runs in the old, which
    /// then never stops it. That takes keeping nothing that guests' requests change, beyond its
    /// [`Running::save_final`]. Any other is stopped and started again while guests wait.
    fn can_overlap(&self) -> bool {
        self.socket().is_some()
    }

    /// The cores that a device's queues are kept to: see [`Running::set_cpus`].
    fn cores(&self) -> Option<&Cpus> {
        None
    }

    /// Foresees what starting or updating the resource would do, and changes nothing. A bdev gives its shape,
    /// unless only starting would reveal it.
    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        Ok(None)
    }

    /// Finds what is unwise about the spec on this host, though it would start. This changes nothing.
    fn warnings(&self) -> Vec<Problem> {
        Vec::new()
    }

    /// Refuses a start that is sure to fail, also in a dry run. The context has the resource
    /// if it runs, and the running bases that the change does not stop. This changes nothing.
    fn check_start(&self, _: &Context) -> Result<(), Problem> {
        Ok(())
    }

    /// Opens the resource. This may block, and other resources start meanwhile.
    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem>;

    /// The keys that [`Self::update`] can change.
    fn live_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether the running resource can become `next`, which is of the same kind but differs in more
    /// than live keys, without being stopped.
    fn can_update_in_place(&self, _next: &Resource, _: &Context) -> bool {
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

    /// Grows the running resource with its size or its bases, from the bottom of a stack up. That
    /// cannot be undone, so it comes last in a change.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.refresh_own_bdev()
    }

    /// Fails if deleting the resource takes `--force`. This changes nothing.
    fn check_removal(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// Takes back what a stopped resource leaves on the host, now that it has been deleted.
    fn remove(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// The resource's own members of `status`. It may not be running, and this must not block.
    /// A kind that `control-api` does not know gives a [`Custom`](control_api::Custom).
    fn status(&self, _: &Context) -> Details {
        Details::default()
    }
}

/// The facts that a [preflight](ResourceSpec::preflight) goes by.
pub struct PreflightInput {
    /// The shapes of the resource's bases, in the order of its uses, where they are known.
    pub bases: Vec<Option<Info>>,
    /// What the request lets the resource do.
    pub options: StartOptions,
    /// The resource's own shape, if it is a bdev that is to be updated while it runs.
    pub running: Option<Info>,
}

/// One resource's need of another.
#[derive(Clone, Debug)]
pub struct Use {
    /// The key that names the base.
    pub key: &'static str,
    /// The resource that is needed.
    pub base: Id,
    /// The part of the base that is used.
    pub bytes: Range<u64>,
    /// Whether the user may write those bytes.
    pub writes: bool,
    /// Whether the user can run while this base has failed. It is updated when the base is back.
    pub optional: bool,
}

impl Use {
    /// Reading and writing all the bytes of `base`.
    pub fn whole(key: &'static str, base: Id) -> Self {
        Self { bytes: 0..u64::MAX, writes: true, ..Self::shared(key, base) }
    }

    /// Whether the two need some of the same bytes, if they are of one base.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end
    }

    /// The use of something that any number of resources may stand on.
    pub fn shared(key: &'static str, base: Id) -> Self {
        Self { key, base, bytes: 0..0, writes: false, optional: false }
    }
}

/// One resource's need of a path on the host.
pub struct Claim<'a> {
    /// The key that holds the path.
    pub key: &'static str,
    /// The path itself.
    pub path: &'a Path,
    /// Whether others that also share may have it too.
    pub shared: bool,
}
