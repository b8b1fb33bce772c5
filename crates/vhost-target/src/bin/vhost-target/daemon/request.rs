//! From what a user asks for to the topology that would satisfy it. Nothing here touches the host.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::{demo, known};
use crate::resources::Intent;
use crate::text::list;
use crate::topology::settings::Settings;
use crate::topology::spec::{Spec, Table};
use crate::topology::{Id, Problem, Problems, Resource, Topology, rules};

/// What the daemon has been told to serve.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Declared {
    pub(crate) topology: Topology,
    /// The resources that the daemon made up by itself.
    pub(crate) demo: BTreeSet<Id>,
}

impl Declared {
    /// The part that outlives the process.
    pub(crate) fn saved(&self) -> Topology {
        self.topology.filtered(|id| !self.demo.contains(id))
    }
}

#[derive(Debug)]
pub(crate) enum Request {
    Apply {
        topology: Topology,
        prune: bool,
    },
    Create {
        id: Id,
        keys: Table,
    },
    /// Changes some keys. A null takes a key back to its default.
    Set {
        id: Id,
        /// The kind that the user takes it for.
        kind: Option<&'static str>,
        keys: Table,
    },
    /// [`Request::Set`] for the top-level keys.
    Tune {
        keys: Table,
    },
    Delete {
        id: Id,
        /// As in [`Request::Set`].
        kind: Option<&'static str>,
    },
    Demo {
        topology: Topology,
    },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    /// A spec is wrong in itself.
    #[error(transparent)]
    Invalid(Problems),
    /// It does not fit the rest of the topology, or the host.
    #[error(transparent)]
    Refused(#[from] Problems),
}

impl From<Problem> for ChangeError {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem.into())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Goal {
    pub(crate) declared: Declared,
    /// What the request speaks of. These must run afterwards, even if they had failed before.
    pub(crate) named: BTreeSet<Id>,
    /// Bases that something named could do without, and should have from its start.
    pub(super) wanted: BTreeSet<Id>,
    pub(crate) names_cores: bool,
    /// Whether the named bdevs may create their files.
    creates_files: bool,
    /// Whether the request is about one resource, as `create`, `set` and `delete` are.
    pub(super) is_single: bool,
    /// The resource that `delete` names.
    deleted: Option<Id>,
    /// See [`Intent::force`].
    pub(super) force: bool,
    pub(super) erased: BTreeSet<Id>,
    pub(super) adopted: BTreeSet<Id>,
    /// See [`Intent::has_saved_file`].
    pub(super) saved_files: BTreeSet<Id>,
    /// See [`Intent::has_dropped_base`].
    with_dropped_base: BTreeSet<Id>,
    /// What has had a file, or names one that another has had. A blank one must not stand in.
    has_had_file: BTreeSet<Id>,
    /// See [`Intent::is_known`].
    known: BTreeSet<Id>,
}

impl Request {
    pub(crate) fn goal(self, current: &Declared) -> Result<Goal, ChangeError> {
        let is_single = !matches!(self, Self::Apply { .. } | Self::Demo { .. });
        let mut goal = Goal { declared: current.clone(), is_single, ..Goal::default() };
        match self {
            Self::Apply { topology, prune } => goal.apply(topology, prune),
            Self::Create { id, keys } => goal.create(id, &keys)?,
            Self::Set { id, kind, keys } => {
                goal.check_kind(&id, kind)?;
                goal.set(id, keys)?;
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
        for (id, next) in &mut goal.declared.topology.resources {
            current.topology.resources.get(id).inspect(|before| next.follow(before));
        }
        crate::resources::sriov::imply(&mut goal.declared.topology);
        rules::check(&goal.declared.topology)?;
        let desired = &goal.declared.topology;
        goal.known = known::resources(&current.topology, desired);
        goal.with_dropped_base = known::with_dropped_base(&current.topology, desired);
        if !is_single {
            goal.known.extend(known::renamed_volumes(&current.topology, desired, &goal.named));
        }
        goal.has_had_file = known::files(&current.topology, desired, is_single);
        Ok(goal)
    }
}

impl Goal {
    /// Whether the bdev may create its file. One that is only being restored never does.
    pub(crate) fn may_create(&self, id: &Id) -> bool {
        let is_new = self.creates_files && !self.has_had_file.contains(id);
        self.named.contains(id) && (is_new || self.erased.contains(id))
    }

    /// Stops naming the resources of the stacks that are as in `current`.
    pub(super) fn leave_unchanged(&mut self, current: &Topology) {
        let desired = &self.declared.topology;
        let differs = |id: &&Id| current.resources.get(id) != desired.resources.get(id);
        let mut changed = &self.erased | &self.adopted;
        changed.extend(self.named.iter().filter(differs).cloned());
        self.named = &self.named & &desired.with_bases(&desired.with_users(&changed));
    }

    /// Whether `create`, `set` or `delete` has named this very resource.
    pub(super) fn is_about(&self, id: &Id) -> bool {
        self.is_single && (self.named.contains(id) || self.deleted.as_ref() == Some(id))
    }

    fn is_on_erased(&self, id: &Id) -> bool {
        let bases = || self.declared.topology.with_bases(&[id.clone()].into());
        !self.erased.is_empty() && bases().iter().any(|it| it != id && self.erased.contains(it))
    }

    pub(super) fn intent(&self, id: &Id) -> Intent {
        let intent = Intent {
            may_create: self.may_create(id),
            is_known: self.known.contains(id),
            force: self.force && self.named.contains(id),
            erase: self.erased.contains(id),
            is_on_erased: self.is_on_erased(id),
            adopt: self.adopted.contains(id),
            has_saved_file: self.saved_files.contains(id),
            has_dropped_base: self.with_dropped_base.contains(id),
            ..Intent::default()
        };
        intent.on_bases(&self.declared.topology, id)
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

    fn create(&mut self, id: Id, keys: &Table) -> Result<(), ChangeError> {
        if self.declared.topology.resources.contains_key(&id) && !self.declared.demo.contains(&id) {
            let remedy = "change it with `set`, or choose another name";
            return Err(Problem::new("it already exists", remedy).of(&id).into());
        }
        self.creates_files = true;
        self.put(id, keys)
    }

    fn set(&mut self, id: Id, keys: Table) -> Result<(), ChangeError> {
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
        self.put(id, &overlay(before, keys))
    }

    fn put(&mut self, id: Id, keys: &Table) -> Result<(), ChangeError> {
        let resource = Resource::read(&id, keys, None).map_err(ChangeError::Invalid)?;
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
        if let Some(users) = topology.users().get(id) {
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
        request.goal(&current).map_err(|problems| problems.to_string())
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
