//! A topology that is being edited, beside the daemon or with none running.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info};
use control_api::ReportOf;
use control_api::status::Details;
use control_api::text::list;
use engine::topology::spec::{Folder, as_table};
use engine::topology::{Id, Problem, Resource, Section, Topology};
use engine::{ChangeError, ChangeOptions, Engine, PreflightInput, Request, Session, StartOptions};
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::crypto::Written;
use super::names::Lvol;
use super::{Spdk, qos, refusal};

#[derive(Clone)]
pub(super) struct Draft<'a> {
    pub(super) spdk: &'a Spdk,
    pub(super) engine: Option<&'a Engine>,
    pub(super) topology: Topology,
    /// What the daemon had declared when the draft was made.
    pub origin: Arc<engine::Declared>,
    /// For a file, the saved state that it is applied over.
    pub(super) saved: Topology,
    /// The UUIDs that a file has given its bdevs, in lower case. They last only while it is read.
    pub(super) uuids: BTreeMap<String, Id>,
    /// Where relative paths start.
    pub(super) folder: Folder<'a>,
    /// The resources that were written, even if unchanged.
    pub(super) named: BTreeSet<Id>,
    /// The resources that were removed, from the top down.
    pub(super) removed: Vec<Id>,
    pub(super) volumes: OnceCell<Vec<Lvol>>,
    pub(super) written: Written,
}

impl<'a> Draft<'a> {
    pub(super) fn blank(spdk: &'a Spdk, folder: Folder<'a>) -> Self {
        let (topology, origin, saved, uuids, named, removed, volumes, written) = Default::default();
        Self {
            spdk,
            engine: None,
            topology,
            origin,
            saved,
            uuids,
            folder,
            named,
            removed,
            volumes,
            written,
        }
    }

    /// A draft of what the daemon has, less the demo, which no script expects.
    pub(super) fn of(spdk: &'a Spdk, engine: &'a Engine) -> Self {
        let origin = engine.declared();
        Self { engine: Some(engine), topology: origin.saved(), origin, ..Self::blank(spdk, None) }
    }

    pub(super) fn each(&self, section: Section) -> impl Iterator<Item = (&Id, &Resource)> {
        self.topology.resources.iter().filter(move |(id, _)| id.section == section)
    }

    /// `id`, and the resources that it stands on directly.
    pub(super) fn with_direct_bases(&self, id: Id) -> Vec<Id> {
        let uses = self.topology.resources.get(&id).map(|it| it.uses()).unwrap_or_default();
        uses.into_iter().map(|used| used.base).chain([id]).collect()
    }

    pub(super) fn has(&self, id: &Id) -> bool {
        self.topology.resources.contains_key(id)
    }

    /// The keys of `id` that differ from their defaults.
    pub(super) fn spec(&self, id: &Id) -> Json {
        json!(self.topology.resources.get(id).map(Resource::write))
    }

    /// The details that `status` has of `id`, if a daemon runs and they are a `T`.
    pub(super) fn status<T: ReportOf<Details> + Clone>(&self, id: &Id) -> Option<T> {
        T::of(&self.details(id)).cloned()
    }

    pub(super) fn details(&self, id: &Id) -> Details {
        let both = self.engine.zip(self.topology.resources.get(id));
        both.map(|(engine, resource)| engine.details(id, resource)).unwrap_or_default()
    }

    pub(super) fn running(&self, id: &Id) -> Option<Arc<dyn Bdev>> {
        self.engine?.instance(id)?.running.bdev()
    }

    /// The shapes of `id` and all under it, where they run or can be foreseen.
    fn shapes(&self, id: &Id) -> BTreeMap<Id, Info> {
        let stack = self.topology.with_bases(&[id.clone()].into());
        let mut shapes = BTreeMap::new();
        for (id, resource) in self.topology.filtered(|id| stack.contains(id)).bottom_up() {
            let bases = resource.uses().iter().map(|it| shapes.get(&it.base).copied()).collect();
            let options =
                StartOptions { may_create: true, has_saved_file: true, ..StartOptions::default() };
            let foresee =
                || resource.preflight(&PreflightInput { bases, options, running: None }).ok()?;
            let shape = self.running(id).map(|bdev| bdev.info()).or_else(foresee);
            shapes.extend(shape.map(|shape| (id.clone(), shape)));
        }
        shapes
    }

    pub(super) fn size(&self, id: &Id) -> Option<u64> {
        self.shapes(id).get(id).map(Info::size)
    }

    /// A layer has the largest block size of those under it.
    pub(super) fn block_size(&self, id: &Id) -> BlockSize {
        self.shapes(id).values().map(Info::block_size).max().unwrap_or_default()
    }

    pub(super) fn create(&mut self, id: &Id, spec: Json) -> Result<(), Error> {
        if self.has(id) {
            let remedy = "choose another name; what was made before a restart is still there";
            return Err(refusal(Errno::EXIST, Problem::new("the resource exists", remedy).of(id)));
        }
        self.put(id, &spec)
    }

    /// Changes some keys. With none, the resource is looked at again.
    pub(super) fn set(&mut self, id: &Id, keys: Json) -> Result<(), Error> {
        let mut spec = self.topology.find(id)?.write();
        spec.extend(as_table(&keys)?.clone());
        self.put(id, &spec.into())
    }

    fn put(&mut self, id: &Id, spec: &Json) -> Result<(), Error> {
        let read = Resource::read(&self.spdk.registry, id, as_table(spec)?, self.folder);
        self.topology.resources.insert(id.clone(), read.map_err(ChangeError::Invalid)?);
        self.named.insert(id.clone());
        Ok(())
    }

    /// Takes away `ids` and the layers on them, as SPDK does, but never a VM's disk or a member of
    /// an array. No stored data is touched.
    pub(super) fn remove(&mut self, ids: impl IntoIterator<Item = Id>) -> Result<(), Error> {
        let ids: BTreeSet<_> = ids.into_iter().collect();
        let stack = self.topology.with_users(&ids);
        let must_stay =
            |id: &&Id| id.section.is_device() || self.topology.resources[id].kind() == Some("raid");
        let users: Vec<_> = stack.difference(&ids).filter(must_stay).collect();
        if !users.is_empty() {
            let cause = format!("it is in use by {}", list(users));
            return Err(refusal(Errno::BUSY, Problem::new(cause, "detach or delete that first")));
        }
        let order = self.topology.bottom_up().into_iter().rev().map(|(id, _)| id.clone());
        let mut going: Vec<_> = order.filter(|id| stack.contains(id)).collect();
        going.extend(stack.iter().filter_map(qos::group_of));
        going.into_iter().for_each(|id| self.forget(id));
        Ok(())
    }

    /// Takes away something that nothing will use.
    pub(super) fn forget(&mut self, id: Id) {
        if self.topology.resources.remove(&id).is_some() {
            self.removed.push(id);
        }
    }

    /// Applies the draft. Only what was named is applied, so that a failure elsewhere stops no call.
    pub(super) fn commit(self, session: &mut Session) -> Result<(), Error> {
        let edited = || self.named.iter().chain(&self.removed);
        session.lock(edited().cloned())?;
        let (then, now) = (&self.origin.topology.resources, session.declared());
        if let Some(id) = edited().find(|id| then.get(id) != now.topology.resources.get(id)) {
            let problem =
                Problem::new("another command has just changed the resource", "try again");
            return Err(refusal(Errno::BUSY, problem.of(id)));
        }
        let mut topology = self.topology.part(&self.named);
        topology.settings = Default::default();
        let has_writes = !topology.resources.is_empty();
        let apply = has_writes.then_some(Request::Apply { topology, prune: false });
        let deletions = self.removed.into_iter().map(|id| Request::Delete { id, kind: None });
        for request in apply.into_iter().chain(deletions) {
            session.change(request, ChangeOptions::default())?;
        }
        Ok(())
    }
}
