//! Declaring a change, and saving the result. Changes that run side by side take turns only here.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use durable_file::Staged;
use parking_lot::Mutex;
use serde_json::Value as Json;

use super::{SAVED, StateError};
use crate::locks::Owner;
use crate::topology::{Id, Resource, Topology};
use crate::{Declared, Engine};

const USUAL_ENTRY_BYTES: usize = 160;

/// The difference that one change makes to what is declared.
#[derive(Debug)]
pub(crate) struct Delta {
    pub(crate) before: Arc<Declared>,
    pub(crate) after: Arc<Declared>,
    /// The resources that differ between the two.
    pub(crate) ids: BTreeSet<Id>,
}

impl Delta {
    pub(crate) fn between(before: Arc<Declared>, after: Arc<Declared>) -> Self {
        let mut ids = &before.demo ^ &after.demo;
        let mut old = before.topology.resources.iter().peekable();
        for (id, next) in &after.topology.resources {
            while let Some((gone, _)) = old.next_if(|(other, _)| *other != id && *other < id) {
                ids.insert(gone.clone());
            }
            if old.next_if(|(other, _)| *other == id).is_none_or(|(_, now)| now != next) {
                ids.insert(id.clone());
            }
        }
        ids.extend(old.map(|(id, _)| id.clone()));
        Self { before, after, ids }
    }

    /// The difference that takes this one back.
    pub(crate) fn reversed(&self) -> Self {
        Self { before: self.after.clone(), after: self.before.clone(), ids: self.ids.clone() }
    }

    pub(crate) fn changes_settings(&self) -> bool {
        self.before.topology.settings != self.after.topology.settings
    }

    /// Makes the same difference to `declared`, which other changes have altered meanwhile.
    pub(crate) fn apply_to(&self, declared: &mut Declared) {
        let Topology { settings, resources } = &mut declared.topology;
        if self.changes_settings() {
            settings.clone_from(&self.after.topology.settings);
        }
        for id in &self.ids {
            resources.remove(id);
            resources
                .extend(self.after.topology.resources.get(id).map(|it| (id.clone(), it.clone())));
            declared.demo.remove(id);
            declared.demo.extend(self.after.demo.get(id).cloned());
        }
    }

    fn applied_to(&self, now: &Arc<Declared>) -> Arc<Declared> {
        if Arc::ptr_eq(now, &self.before) {
            return self.after.clone();
        }
        let mut next = Declared::clone(now);
        self.apply_to(&mut next);
        Arc::new(next)
    }

    fn changes_saved(&self) -> bool {
        fn saved<'a>(declared: &'a Declared, id: &Id) -> Option<&'a Resource> {
            declared.topology.resources.get(id).filter(|_| !declared.demo.contains(id))
        }
        self.changes_settings()
            || self.ids.iter().any(|id| saved(&self.before, id) != saved(&self.after, id))
    }
}

/// The file that holds the declared topology, less the demo.
pub(crate) struct SavedTopology {
    path: PathBuf,
    /// The next version, and the session that wrote it. Each change that writes discards it.
    staged: Mutex<Option<(Owner, Staged)>>,
}

impl SavedTopology {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join(SAVED), staged: Mutex::default() }
    }

    /// Does all of saving that can run out of space, before the change disturbs anything.
    pub(crate) fn stage(
        &self,
        engine: &Engine,
        owner: Owner,
        delta: &Delta,
    ) -> Result<(), StateError> {
        if delta.changes_saved() {
            let mut staged = self.staged.lock();
            *staged = None;
            *staged = Some((owner, self.write(&delta.applied_to(&engine.declared()))?));
        }
        Ok(())
    }

    pub(crate) fn discard(&self, owner: Owner) {
        let mut staged = self.staged.lock();
        drop(staged.take_if(|(writer, _)| *writer == owner));
    }

    /// Saves the change, and then declares it.
    pub(crate) fn commit(
        &self,
        engine: &Engine,
        owner: Owner,
        delta: &Delta,
    ) -> Result<(), StateError> {
        let mut staged = self.staged.lock();
        let (now, users) = engine.graph();
        let next = delta.applied_to(&now);
        let users = Arc::new(users.edited(&now.topology, &next.topology, &delta.ids));
        if delta.changes_saved() {
            let own = staged.take().filter(|(writer, _)| *writer == owner);
            own.map_or_else(|| self.write(&next), |(_, staged)| Ok(staged))?.commit()?;
        }
        let mut inventory = engine.inventory();
        (inventory.declared, inventory.users) = (next, users);
        Ok(())
    }

    fn write(&self, declared: &Declared) -> Result<Staged, StateError> {
        Ok(Staged::write(&self.path, &text(declared))?)
    }
}

/// What pretty-printing [`Topology::write`] would give, from each resource's cached text.
fn text(Declared { topology, demo }: &Declared) -> Vec<u8> {
    let head = Topology { settings: topology.settings.clone(), ..Topology::default() }.write();
    let mut text = JsonText::new(&head);
    text.bytes.reserve(topology.resources.len() * USUAL_ENTRY_BYTES);
    for (id, resource) in topology.resources.iter().filter(|(id, _)| !demo.contains(id)) {
        text.add(id.section.key(), id.name.as_str(), resource.text());
    }
    text.finish()
}

/// A JSON object of tables, whose entries are text already.
pub(crate) struct JsonText {
    bytes: Vec<u8>,
    table: Option<&'static str>,
}

impl JsonText {
    /// Begins with the members of `head`, an object that is not empty.
    pub(super) fn new(head: &Json) -> Self {
        Self { bytes: format!("{head:#}").trim_end_matches("\n}").into(), table: None }
    }

    /// The text of an entry's value.
    pub(crate) fn entry(value: &Json) -> String {
        format!("{value:#}").replace('\n', "\n    ")
    }

    /// The entries of one table must follow each other.
    pub(super) fn add(&mut self, table: &'static str, name: &str, value: &str) {
        match self.table.replace(table) {
            Some(last) if last == table => self.bytes.extend(b",\n    "),
            Some(_) => self.bytes.extend(format!("\n  }},\n  \"{table}\": {{\n    ").bytes()),
            None => self.bytes.extend(format!(",\n  \"{table}\": {{\n    ").bytes()),
        }
        // Writing to a vector cannot fail.
        let _ = serde_json::to_writer(&mut self.bytes, name);
        self.bytes.extend(b": ");
        self.bytes.extend(value.as_bytes());
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.bytes.extend(if self.table.is_some() { "\n  }\n}\n" } else { "\n}\n" }.as_bytes());
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::examples::{any_topology, seeded};

    fn declared(topology: Topology) -> Arc<Declared> {
        Arc::new(Declared { topology, ..Declared::default() })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_text_is_what_serde_would_write(topology in any_topology()) {
            let expected = format!("{:#}\n", topology.write());
            prop_assert_eq!(String::from_utf8(text(&declared(topology))).unwrap(), expected);
        }

        #[test]
        fn a_delta_turns_one_topology_into_the_other(a in any_topology(), b in any_topology()) {
            let (before, after) = (declared(a), declared(b));
            let mut edited = Declared::clone(&before);
            Delta::between(before, after.clone()).apply_to(&mut edited);
            prop_assert_eq!(&edited, &*after);
        }
    }
}
