//! Dividing a file's changes into parts that can be applied independently.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use super::record::Record;
use crate::Registry;
use crate::topology::{Id, Problems, Resource, Topology, Users};

/// A resource as it was saved, and as it is to be.
#[derive(Clone, Debug)]
pub(super) struct Edit {
    pub(super) before: Option<Resource>,
    pub(super) after: Option<Resource>,
}

/// Changes that are applied together or not at all.
#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub(super) edits: BTreeMap<Id, Edit>,
    /// Whether one of the resources has a mistake, so that the part cannot be tried.
    pub(super) is_faulty: bool,
}

impl Part {
    pub(super) fn ids(&self) -> BTreeSet<Id> {
        self.edits.keys().cloned().collect()
    }

    pub(super) fn prunes(&self) -> bool {
        self.edits.values().any(|edit| edit.after.is_none())
    }

    /// Whether a command has changed one of the resources since the part was made.
    pub(super) fn is_overruled(&self, declared: &Topology) -> bool {
        let keys = Resource::keys;
        let differs = |(id, edit): (&Id, &Edit)| {
            declared.resources.get(id).map(keys) != edit.before.as_ref().map(keys)
        };
        self.edits.iter().any(differs)
    }

    pub(super) fn apply_to(&self, topology: &mut Topology) {
        for (id, edit) in &self.edits {
            topology.resources.remove(id);
            topology.resources.extend(edit.after.clone().map(|after| (id.clone(), after)));
        }
    }

    /// Turns the record's unapplied resources into one part. A resource whose keys do not go with
    /// its saved ones is added to `faulty`, and its problems are returned.
    pub(super) fn of_record(
        registry: &Registry,
        record: &Record,
        saved: &Topology,
        faulty: &mut BTreeSet<Id>,
    ) -> (Self, Problems) {
        let (mut all, mut problems) = (Self::default(), Problems::default());
        for (id, entry) in &record.unapplied {
            let after = record.wanted(id, entry).map(|it| Resource::read(registry, id, &it, None));
            match problems.note(after.transpose()) {
                Some(after) => {
                    let before = saved.resources.get(id).cloned();
                    all.edits.insert(id.clone(), Edit { before, after });
                }
                None => _ = faulty.insert(id.clone()),
            }
        }
        // A new volume in the place of one that the file still has is no renaming of that.
        let replaced = all.edits.values().flat_map(|edit| {
            let [before, after] = [&edit.before, &edit.after].map(|it| bases(it.as_ref()));
            before.zip(after).filter(|(old, new)| old != new).map(|(old, _)| old)
        });
        let is_volume = |id: &Id| saved.resources.get(id).is_some_and(|it| it.is_found_by_name());
        let kept = replaced.filter(|id| is_volume(id) && record.resources.contains_key(id));
        all.include(saved, kept.cloned().collect::<Vec<_>>());
        (all, problems)
    }

    /// Adds resources that are to be started as they were saved.
    pub(super) fn include(&mut self, saved: &Topology, ids: impl IntoIterator<Item = Id>) {
        for (id, resource) in saved.part(&ids.into_iter().collect()).resources {
            let (before, after) = (Some(resource.clone()), Some(resource));
            self.edits.entry(id).or_insert(Edit { before, after });
        }
    }

    /// Splits the part. Resources stay together if something stands on both, if one gives up a path
    /// that the other takes, or if one is pruned from a base on which the other changes.
    pub(super) fn split(self, saved: &Topology, faulty: &BTreeSet<Id>) -> Vec<Self> {
        #[derive(Eq, Hash, PartialEq)]
        enum Tie<'a> {
            User(Id),
            Path(&'a Path),
            Base(&'a Id),
        }
        let mut desired = saved.clone();
        self.apply_to(&mut desired);
        let users = [saved, &desired].map(Users::index);
        let pruned = self.edits.values().filter(|edit| edit.after.is_none());
        let vacated: BTreeSet<_> = pruned.flat_map(|edit| bases(edit.before.as_ref())).collect();

        let members: Vec<_> = self.edits.keys().chain(faulty).collect();
        let (mut groups, mut first) = (Groups((0..members.len()).collect()), HashMap::new());
        for (index, &id) in members.iter().enumerate() {
            let above = users.iter().flat_map(|users| users.above(&[id.clone()].into()));
            let mut ties: Vec<_> = above.map(Tie::User).collect();
            let edit = self.edits.get(id).into_iter();
            for resource in edit.flat_map(|edit| edit.before.iter().chain(&edit.after)) {
                ties.extend(resource.path().map(Tie::Path));
                ties.extend(bases(Some(resource)).filter(|it| vacated.contains(it)).map(Tie::Base));
            }
            for tie in ties {
                groups.join(index, *first.entry(tie).or_insert(index));
            }
        }

        let mut parts = BTreeMap::<_, Self>::new();
        for (index, id) in members.into_iter().enumerate() {
            let part = parts.entry(groups.root(index)).or_default();
            part.is_faulty |= faulty.contains(id);
            part.edits.extend(self.edits.get(id).map(|edit| (id.clone(), edit.clone())));
        }
        parts.into_values().filter(|part| !part.edits.is_empty()).collect()
    }
}

fn bases(resource: Option<&Resource>) -> impl Iterator<Item = &Id> {
    resource.into_iter().flat_map(Resource::bases).map(|used| &used.base)
}

/// Disjoint sets of indices. Each index has another of its set, or itself if it is the root.
struct Groups(Vec<usize>);

impl Groups {
    fn root(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.0[a.max(b)] = a.min(b);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::registry;
    use crate::startup::merge::Absent;
    use crate::topology::examples::{id, topology};

    fn parts(saved: &str, file: &str, faulty: &[&str]) -> Vec<String> {
        let (saved, mut faulty) = (topology(saved), faulty.iter().map(|it| id(it)).collect());
        let mut record = Record::of("file", &saved);
        record.compare(&topology(file), &saved, Absent::Prune);
        let (all, _) = Part::of_record(&registry(), &record, &saved, &mut faulty);
        let text = |part: &Part| {
            format!(
                "{}{}",
                control_api::text::list(part.ids()),
                ["", "!"][usize::from(part.is_faulty)]
            )
        };
        all.split(&saved, &faulty).iter().map(text).collect()
    }

    fn disk(name: &str, path: &str) -> String {
        format!(
            "bdev.{name} = {{ kind = 'file', path = '{path}' }}
            blk.{name} = {{ bdev = '{name}', socket = '{name}' }}\n"
        )
    }

    #[test]
    fn each_stack_is_a_part() {
        let file = disk("a", "x") + &disk("b", "y");
        assert_eq!(parts("", &file, &[]), ["bdev.a, blk.a", "bdev.b, blk.b"]);
    }

    #[test]
    fn stacks_that_pass_a_file_between_them_are_one_part() {
        assert_eq!(parts(&disk("a", "x"), &disk("b", "x"), &[]), ["bdev.a, bdev.b, blk.a, blk.b"]);
        let [saved, file] = [["x", "y"], ["y", "x"]].map(|[a, b]| disk("a", a) + &disk("b", b));
        assert_eq!(parts(&saved, &file, &[]), ["bdev.a, bdev.b"]);
    }

    #[test]
    fn a_mistake_holds_back_the_changes_in_its_stack_and_no_others() {
        let [saved, file] = [["w", "x"], ["y", "z"]].map(|[a, b]| disk("a", a) + &disk("b", b));
        assert_eq!(parts(&saved, &file, &["blk.a"]), ["bdev.a!", "bdev.b"]);
    }
}
