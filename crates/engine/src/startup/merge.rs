//! What has changed in a file since it was last applied, and how that alters the saved state.
//! Nothing here touches the host.

use std::collections::BTreeSet;

use super::record::{Record, Unapplied};
use crate::topology::spec::{Spec, Table};
use crate::topology::{Id, Resource, Topology};

/// `saved`, with each key in which `new` differs from `old` as it is in `new`.
pub(super) fn merge_keys(old: &Table, new: &Table, saved: &Table) -> Table {
    let mut merged = saved.clone();
    merged.retain(|key, _| new.contains_key(key) || !old.contains_key(key));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    merged.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
    merged
}

/// How to treat the resources that a file lacks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Absent {
    /// The file has mistakes, so it may be meant to have them.
    Unknown,
    Keep,
    Prune,
}

impl Record {
    /// The record with which applying `file` makes each of its resources as the file has it.
    pub(super) fn of_saved(key: &str, file: &Topology, saved: &Topology) -> Self {
        let mut record = Self::of(key, &saved.filtered(|id| file.resources.contains_key(id)));
        let settings = file.settings.write();
        record.settings.retain(|key, _| settings.contains_key(key));
        record
    }

    /// The keys that an unapplied resource is to have, or `None` if it is to be pruned.
    pub(super) fn wanted(&self, id: &Id, entry: &Unapplied) -> Option<Table> {
        let new = entry.file.as_ref()?;
        Some(match self.resources.get(id).zip(entry.saved.as_ref()) {
            // One kind's keys mean nothing to another.
            Some((old, saved)) if old.get("kind") == new.get("kind") => merge_keys(old, new, saved),
            _ => new.clone(),
        })
    }

    /// The top-level keys that `file` calls for. Without `prune`, one that it has dropped stays.
    pub(super) fn wanted_settings(&self, file: &Table, saved: &Topology, absent: Absent) -> Table {
        let (mut old, saved) = (self.settings.clone(), saved.settings.write());
        match absent {
            Absent::Prune if !self.has_pruned => {
                let dropped = saved.iter().filter(|(key, _)| !file.contains_key(*key));
                old.extend(dropped.map(|(key, value)| (key.clone(), value.clone())));
            }
            Absent::Prune => {}
            Absent::Keep | Absent::Unknown => old.retain(|key, _| file.contains_key(key)),
        }
        merge_keys(&old, file, &saved)
    }

    /// Lists as unapplied all that has changed in `file`, unless `saved` has that already.
    pub(super) fn compare(&mut self, file: &Topology, saved: &Topology, absent: Absent) {
        self.drop_overruled(saved);
        let earlier = std::mem::take(&mut self.unapplied);
        let is_changed = |(id, new): &(&Id, &Resource)| self.resources.get(*id) != Some(new.keys());
        let mut changed: BTreeSet<_> =
            file.resources.iter().filter(is_changed).map(|(id, _)| id.clone()).collect();
        // A base that was deleted comes back for a change that needs it.
        changed.extend(
            file.with_bases(&changed)
                .into_iter()
                .filter(|id| file.resources.contains_key(id) && !saved.resources.contains_key(id)),
        );
        if absent == Absent::Prune {
            // After a crash, what commands have added since the last pruning stays.
            let is_due = |id: &&Id| {
                !self.has_pruned || self.resources.contains_key(id) || earlier.contains_key(id)
            };
            let others = saved.resources.keys().filter(|id| !file.resources.contains_key(id));
            changed.extend(others.filter(is_due).cloned());
            self.has_pruned = true;
        }
        if absent != Absent::Unknown {
            self.resources.retain(|id, _| file.resources.contains_key(id));
        }
        for id in changed {
            let [file, saved] = [file, saved].map(|it| it.resources.get(&id).map(Resource::write));
            let entry = Unapplied { file, saved };
            let is_done = self.wanted(&id, &entry) == entry.saved;
            self.unapplied.insert(id.clone(), entry);
            if is_done {
                self.mark_applied(&id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::examples::{id, topology};

    const A: &str = "bdev.a = { kind = 'file', path = 'a' }\n";
    const B: &str = "bdev.b = { kind = 'ram', size = '1M' }\n";

    /// Each resource that a start would change, with its new keys.
    fn edits(
        record: &mut Record,
        file: &str,
        saved: &str,
        absent: Absent,
    ) -> Vec<(Id, Option<Table>)> {
        record.compare(&topology(file), &topology(saved), absent);
        record.unapplied.iter().map(|(id, it)| (id.clone(), record.wanted(id, it))).collect()
    }

    fn applied(file: &str) -> Record {
        Record::of("file", &topology(file))
    }

    fn all_of(file: &str) -> Vec<(Id, Option<Table>)> {
        topology(file).resources.into_iter().map(|(id, it)| (id, Some(it.write()))).collect()
    }

    fn a_with(keys: &str) -> String {
        A.replace(" }", &format!(", {keys} }}"))
    }

    #[test]
    fn an_unchanged_file_undoes_neither_a_set_nor_a_delete() {
        let file = format!("{A}{B}");
        assert_eq!(edits(&mut applied(&file), &file, &a_with("direct = true"), Absent::Keep), []);
    }

    #[test]
    fn only_the_keys_that_have_changed_in_the_file_replace_the_saved_ones() {
        let (old, new) = (a_with("size = '1M'"), a_with("read_only = true"));
        let saved = a_with("size = '1M', direct = true");
        let wanted = all_of(&a_with("direct = true, read_only = true"));
        assert_eq!(edits(&mut applied(&old), &new, &saved, Absent::Keep), wanted);
    }

    #[test]
    fn a_change_that_was_not_applied_is_tried_again_unless_a_command_has_overruled_it() {
        let (mut record, new) = (applied(A), a_with("size = '2M'"));
        for _ in 0..2 {
            assert_eq!(edits(&mut record, &new, A, Absent::Keep), all_of(&new));
        }
        assert_eq!(edits(&mut record, &new, &a_with("size = '3M'"), Absent::Keep), []);
    }

    #[test]
    fn a_deleted_base_comes_back_for_a_new_user() {
        let file = format!("{B}blk.b = {{ bdev = 'b', socket = 's' }}");
        assert_eq!(edits(&mut applied(B), &file, "", Absent::Keep), all_of(&file));
    }

    #[test]
    fn a_second_pruning_spares_what_commands_have_added() {
        let saved = format!("{A}{B}");
        assert_eq!(edits(&mut applied(A), A, &saved, Absent::Prune), [(id("bdev.b"), None)]);
        let mut record = Record { has_pruned: true, ..applied(A) };
        assert_eq!(edits(&mut record, "", &saved, Absent::Prune), [(id("bdev.a"), None)]);
    }

    #[test]
    fn a_file_with_mistakes_forgets_nothing() {
        let mut record = applied(A);
        assert_eq!(edits(&mut record, "", "", Absent::Unknown), []);
        assert_eq!(edits(&mut record, A, "", Absent::Keep), []);
    }
}
