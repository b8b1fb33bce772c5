//! From what a user asks for to the topology that would satisfy it. Nothing here touches the host.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::{demo, known};
use crate::topology::settings::Settings;
use crate::topology::spec::{Spec, Table};
use crate::topology::{Id, Problem, Resource, Topology, Users};
use crate::{ChangeError, Declared, Pins, Registry, StartOptions};
use control_api::text::list;

/// What a user asks of the engine.
#[derive(Clone, Debug)]
pub enum Request {
    /// Declares the resources of a topology, as `apply` does.
    Apply {
        /// The resources, and the top-level keys to change.
        topology: Topology,
        /// Whether to delete all that the topology does not have.
        prune: bool,
    },
    /// [`Request::Apply`] for some resources, which deletes others in the same change.
    Amend {
        /// The resources to create, change or start.
        resources: BTreeMap<Id, Resource>,
        /// The resources to delete.
        deleted: BTreeSet<Id>,
    },
    /// Declares one new resource.
    Create {
        /// The new resource.
        id: Id,
        /// The new resource's keys.
        keys: Table,
    },
    /// Changes some keys. A null takes a key back to its default.
    Set {
        /// The resource to change.
        id: Id,
        /// The kind that the user takes it for.
        kind: Option<&'static str>,
        /// The keys to change.
        keys: Table,
    },
    /// [`Request::Set`] for the top-level keys.
    Tune {
        /// The keys to change.
        keys: Table,
    },
    /// Deletes one resource that nothing uses.
    Delete {
        /// The resource to delete.
        id: Id,
        /// As in [`Request::Set`].
        kind: Option<&'static str>,
    },
    /// Serves a topology that is not saved, and that gives way to a user's.
    Demo {
        /// The demo's resources.
        topology: Topology,
    },
}

#[derive(Debug, Default)]
pub(super) struct Goal {
    pub(super) declared: Declared,
    pub(super) users: Users,
    /// The resources that the request names. These must run afterwards, even if they had failed before.
    pub(super) named: BTreeSet<Id>,
    /// All that the request has, also where that has been taken out of `named`.
    mentioned: BTreeSet<Id>,
    /// Bases that something named could do without, and should have from its start.
    pub(super) wanted: BTreeSet<Id>,
    pub(super) names_cores: bool,
    /// Whether the named bdevs may create their files.
    creates_files: bool,
    /// Whether the request is about one resource, as `create`, `set` and `delete` are.
    pub(super) is_single: bool,
    /// The resource that `delete` names.
    deleted: Option<Id>,
    /// See [`StartOptions::force`].
    pub(super) force: bool,
    pub(super) erased: BTreeSet<Id>,
    pub(super) adopted: BTreeSet<Id>,
    /// See [`StartOptions::has_saved_file`].
    pub(super) saved_files: BTreeSet<Id>,
    /// See [`StartOptions::has_dropped_base`].
    with_dropped_base: BTreeSet<Id>,
    /// The resources that have had a file, or name one that another has had. A blank one must not stand in.
    has_had_file: BTreeSet<Id>,
    /// See [`StartOptions::is_known`].
    known: BTreeSet<Id>,
}

impl Request {
    /// The goal has the whole desired topology, until it is [narrowed](Goal::narrow).
    pub(super) fn goal(self, registry: &Registry, current: &Declared) -> Result<Goal, ChangeError> {
        let is_single =
            !matches!(self, Self::Apply { .. } | Self::Amend { .. } | Self::Demo { .. });
        let mut goal = Goal { declared: current.clone(), is_single, ..Goal::default() };
        match self {
            Self::Apply { topology, prune } => goal.apply(topology, prune),
            Self::Amend { resources, deleted } => {
                goal.declared.topology.resources.retain(|id, _| !deleted.contains(id));
                goal.apply(Topology { resources, ..Topology::default() }, false);
            }
            Self::Create { id, keys } => goal.create(registry, id, &keys)?,
            Self::Set { id, kind, keys } => {
                goal.check_kind(&id, kind)?;
                goal.set(registry, id, keys)?;
            }
            Self::Tune { keys } => goal.tune(keys)?,
            Self::Delete { id, kind } => {
                goal.check_kind(&id, kind)?;
                goal.delete(&id)?;
            }
            Self::Demo { topology } => {
                goal.apply(topology, false);
                goal.declared.demo.clone_from(&goal.named);
            }
        }
        let desired = &mut goal.declared.topology;
        for id in &goal.named {
            let both = desired.resources.get_mut(id).zip(current.topology.resources.get(id));
            both.into_iter().for_each(|(next, before)| next.follow(before));
        }
        registry.derive(desired);
        goal.saved_files = known::with_saved_path(&current.topology, desired, &goal.named);
        goal.mentioned.clone_from(&goal.named);
        goal.has_had_file.clone_from(&goal.saved_files);
        // A new path counts as a mistyped one, unless `create` or `set` has given it with a size.
        let has_file = |id: &&Id| {
            let before = current.topology.resources.get(id).filter(|_| id.section.stores_data());
            !is_single && before.is_some_and(|it| it.path().is_some())
        };
        goal.has_had_file.extend(goal.named.iter().filter(has_file).cloned());
        Ok(goal)
    }
}

impl Goal {
    /// Changes no spec, and names those resources of `file` that are still declared.
    pub(super) fn refreshing(file: &Topology, current: &Declared) -> Self {
        let is_declared = |id: &&Id| current.topology.resources.contains_key(id);
        let named: BTreeSet<_> = file.resources.keys().filter(is_declared).cloned().collect();
        Self { declared: current.clone(), mentioned: named.clone(), named, ..Self::default() }
    }

    /// Keeps to the `part` of the desired topology that the change concerns, which is `current` now.
    pub(super) fn narrow(&mut self, part: Declared, current: &Topology) {
        let desired = &part.topology;
        self.users = Users::index(desired);
        self.known = known::resources(current, desired);
        self.with_dropped_base = known::with_dropped_base(current, desired);
        if !self.is_single {
            self.known.extend(known::renamed_volumes(current, desired, &self.mentioned));
        }
        self.declared = part;
    }

    /// Whoever adopts a pool or an array means the files under it too.
    pub(super) fn adopt_files(&mut self) {
        let topology = &self.declared.topology;
        let has_path = |id: &Id| topology.resources.get(id).is_some_and(|it| it.path().is_some());
        self.adopted.extend(topology.with_bases(&self.adopted).into_iter().filter(has_path));
    }

    /// Notes the new resources whose files a saved one has had under another path.
    pub(super) fn find_pinned_files(&mut self, pins: &Pins) {
        let resources = &self.declared.topology.resources;
        let is_pinned = |id: &&Id| resources.get(id).is_some_and(|it| it.names_pinned_file(pins));
        self.saved_files.extend(self.named.difference(&self.known).filter(is_pinned).cloned());
    }

    /// Whether the bdev may create its file. One that is only being restored never does.
    fn may_create(&self, id: &Id) -> bool {
        let is_new = self.creates_files && !self.has_had_file.contains(id);
        self.named.contains(id) && (is_new || self.erased.contains(id))
    }

    /// Whether `create`, `set` or `delete` has named this very resource.
    pub(super) fn is_about(&self, id: &Id) -> bool {
        self.is_single && (self.named.contains(id) || self.deleted.as_ref() == Some(id))
    }

    fn is_on_erased(&self, id: &Id) -> bool {
        let bases = || self.declared.topology.with_bases(&[id.clone()].into());
        !self.erased.is_empty() && bases().iter().any(|it| it != id && self.erased.contains(it))
    }

    pub(super) fn options(&self, id: &Id) -> StartOptions {
        let options = StartOptions {
            may_create: self.may_create(id),
            is_known: self.known.contains(id),
            force: self.force && self.named.contains(id),
            erase: self.erased.contains(id),
            is_on_erased: self.is_on_erased(id),
            adopt: self.adopted.contains(id),
            has_saved_file: self.saved_files.contains(id),
            has_dropped_base: self.with_dropped_base.contains(id),
            ..StartOptions::default()
        };
        options.in_place(&self.declared.topology, &self.users, id)
    }

    fn check_kind(&self, id: &Id, expected: Option<&str>) -> Result<(), Problem> {
        match (self.declared.topology.resources.get(id).and_then(Resource::kind), expected) {
            (Some(actual), Some(expected)) if actual != expected => {
                let cause = format!("its kind is {actual}, not {expected}");
                let remedy = format!("check the name, or call it {actual} or {}", id.section.key());
                Err(Problem::new(cause, remedy).of(id))
            }
            _ => Ok(()),
        }
    }

    fn apply(&mut self, file: Topology, prune: bool) {
        let keeps_demo = demo::is_only_echoed(&self.declared, &file);
        let Topology { settings, resources } = file;
        if prune {
            self.declared.topology = Topology::default();
            self.declared.demo.retain(|_| keeps_demo);
        }
        self.named = resources.keys().cloned().collect();
        self.names_cores = settings.cores.is_some();
        self.creates_files = true;
        let topology = &mut self.declared.topology;
        topology.settings = settings.or(&topology.settings);
        topology.resources.extend(resources);
        if !keeps_demo {
            demo::give_way(&mut self.declared, &self.named);
        }
    }

    fn create(&mut self, registry: &Registry, id: Id, keys: &Table) -> Result<(), ChangeError> {
        if self.declared.topology.resources.contains_key(&id) && !self.declared.demo.contains(&id) {
            let remedy = "change it with `set`, or choose another name";
            return Err(Problem::new("it already exists", remedy).of(&id).into());
        }
        self.creates_files = true;
        self.put(registry, id, keys)
    }

    fn set(&mut self, registry: &Registry, id: Id, keys: Table) -> Result<(), ChangeError> {
        let mut before = self.declared.topology.find(&id)?.write();
        let kind = |table: &Table| Some(table.get("kind")?.as_str()?.trim().to_ascii_lowercase());
        if kind(&keys).is_some_and(|next| Some(next) != kind(&before)) {
            // One kind's keys mean nothing to another.
            before.clear();
        }
        if self.declared.demo.contains(&id) {
            self.declared.demo.clear();
        }
        self.creates_files = keys.get("size").is_some_and(|size| !size.is_null());
        self.put(registry, id, &overlay(before, keys))
    }

    fn put(&mut self, registry: &Registry, id: Id, keys: &Table) -> Result<(), ChangeError> {
        let resource = Resource::read(registry, &id, keys, None).map_err(ChangeError::Invalid)?;
        self.declared.topology.resources.insert(id.clone(), resource);
        self.named.insert(id);
        demo::give_way(&mut self.declared, &self.named);
        Ok(())
    }

    fn tune(&mut self, keys: Table) -> Result<(), ChangeError> {
        self.names_cores = keys.get("cores").is_some_and(|cores| *cores != Json::Null);
        let settings = &mut self.declared.topology.settings;
        *settings = Settings::read(&overlay(settings.write(), keys), &[], None)
            .map_err(ChangeError::Invalid)?;
        Ok(())
    }

    fn delete(&mut self, id: &Id) -> Result<(), ChangeError> {
        let topology = &mut self.declared.topology;
        topology.find(id)?;
        let is_user = |it: &Resource| it.bases().iter().any(|used| used.base == *id);
        let users = topology.resources.iter().filter(|(_, it)| is_user(it));
        let users: Vec<_> = users.map(|(user, _)| user).collect();
        if !users.is_empty() {
            let cause = format!("it is in use by {}", list(users));
            return Err(Problem::new(cause, "delete what uses it first").of(id).into());
        }
        topology.resources.remove(id);
        self.declared.demo.remove(id);
        self.deleted = Some(id.clone());
        Ok(())
    }
}

fn overlay(mut table: Table, keys: Table) -> Table {
    table.extend(keys);
    table
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::topology::examples::{id, topology};

    const DISK: &str = "poll = 'busy'
        bdev.a = { kind = 'file', path = 'a', size = '1M', direct = true }";
    const OTHER: &str = "bdev.b = { kind = 'ram', size = '1M' }";

    fn goal(current: &str, request: Request) -> Result<Goal, String> {
        let current = Declared { topology: topology(current), demo: BTreeSet::new() };
        request.goal(&crate::fake::registry(), &current).map_err(|problems| problems.to_string())
    }

    fn set(keys: Json) -> Result<Goal, String> {
        goal(
            DISK,
            Request::Set {
                id: id("bdev.a"),
                kind: None,
                keys: serde_json::from_value(keys).unwrap(),
            },
        )
    }

    #[test]
    fn apply_keeps_what_it_does_not_mention_unless_it_prunes() {
        let apply =
            |prune| goal(DISK, Request::Apply { topology: topology(OTHER), prune }).unwrap();
        assert_eq!(apply(false).declared.topology, topology(&format!("{DISK}\n{OTHER}")));
        assert_eq!(apply(true).declared.topology, topology(OTHER));
    }

    #[test]
    fn set_changes_only_the_keys_given_and_null_restores_a_default() {
        let after = set(json!({ "direct": null, "read_only": true })).unwrap().declared.topology;
        assert_eq!(after, topology(&DISK.replace("direct", "read_only")));
        assert!(set(json!({ "dierct": null })).unwrap_err().contains("did you mean \"direct\""));
    }

    #[test]
    fn a_change_of_kind_starts_from_no_keys() {
        let after = set(json!({ "kind": "null", "size": "1M" })).unwrap().declared.topology;
        assert_eq!(after, topology("poll = 'busy'\nbdev.a = { kind = 'null', size = '1M' }"));
        assert_eq!(set(json!({ "kind": "FILE" })).unwrap().declared.topology, topology(DISK));
    }

    #[test]
    fn a_bdev_that_has_had_a_file_gets_a_blank_one_only_if_it_is_erased() {
        for keys in [json!({ "path": "/typo" }), json!({}), json!({ "size": "2M" })] {
            let mut goal = set(keys).unwrap();
            assert!(!goal.may_create(&id("bdev.a")));
            goal.erased.insert(id("bdev.a"));
            assert!(goal.may_create(&id("bdev.a")));
        }
        let renamed = topology(&DISK.replace("bdev.a", "bdev.b"));
        let goal = goal(DISK, Request::Apply { topology: renamed, prune: true }).unwrap();
        assert!(!goal.may_create(&id("bdev.b")));
    }

    #[test]
    fn deleting_something_in_use_names_its_user() {
        let used = format!("{DISK}\nblk.vm = {{ bdev = 'a', socket = 's' }}");
        let error = goal(&used, Request::Delete { id: id("bdev.a"), kind: None }).unwrap_err();
        assert!(error.starts_with("bdev.a: it is in use by blk.vm;"), "{error}");
    }
}
