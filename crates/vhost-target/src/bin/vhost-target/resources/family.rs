//! The kinds of resource in one top-level table.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{Context, Definition, Section};
use crate::cli::tables::Rows;
use crate::text::{closest, list, quoted, suggest};
use crate::topology::spec::{Folder, Key, Table};
use crate::topology::value::word;
use crate::topology::{Id, Name, Problem, Problems, Resource};

/// All that is particular to one [`Section`].
pub(crate) struct Family {
    pub(crate) key: &'static str,
    pub(crate) about: &'static str,
    /// Devices stop first, all at once, and start last.
    pub(crate) is_device: bool,
    /// One [`Kind::only`], or those that a `kind` key chooses from. No name is in two families.
    pub(crate) kinds: &'static [Kind],
    /// The members of `status` that all of its kinds have.
    pub(crate) status: fn(&Resource, &Context) -> Json,
    /// Its parts of `status` and of `stats`, for people.
    pub(crate) status_table: fn(&Rows) -> String,
    pub(crate) stats_table: fn(&Rows) -> String,
}

impl Family {
    /// A base of one kind, that prints nothing.
    pub(crate) const PLAIN: Self = Self {
        key: "",
        about: "",
        is_device: false,
        kinds: &[],
        status: |_, _| Json::Null,
        status_table: |_| String::new(),
        stats_table: |_| String::new(),
    };

    /// The kinds that have names.
    pub(crate) fn choices(&self) -> impl Iterator<Item = &'static Kind> + Clone + use<> {
        self.kinds.iter().filter(|kind| !kind.name.is_empty())
    }

    /// The kind that `table` describes.
    pub(crate) fn kind_of(&self, table: &Table) -> Result<&'static Kind, Problem> {
        let names: Vec<_> = self.choices().map(|kind| kind.name).collect();
        if names.is_empty() {
            return Ok(&self.kinds[0]);
        }
        if let Some(json) = table.get("kind") {
            if json.is_null() {
                let cause = format!("a {} needs a kind", self.key);
                let remedy = format!("give one of {}, in quotes", list(names));
                return Err(Problem::new(cause, remedy).under("kind"));
            }
            return Ok(&self.kinds[word(json, &names).map_err(|problem| problem.under("kind"))?]);
        }
        let slip = table.keys().find(|&key| key == "type" || closest(key, ["kind"]).is_some());
        Err(match slip {
            Some(key) => {
                let cause = format!("unknown key {}", quoted(key));
                Problem::new(cause, "did you mean \"kind\"?").under(key)
            }
            None => {
                Problem::new("\"kind\" is missing", format_args!("give one of {}", list(names)))
            }
        })
    }
}

type Reader = fn(&Table, &[&str], Folder) -> Result<Arc<dyn Definition>, Problems>;

/// One spec type.
#[derive(Debug)]
pub(crate) struct Kind {
    /// The value of the `kind` key, or empty where there is no such key.
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) keys: fn() -> &'static [Key],
    read: Reader,
}

impl Kind {
    pub(crate) const fn of<D: Definition>(name: &'static str, about: &'static str) -> Self {
        let read: Reader = |table, also, folder| Ok(Arc::new(D::read(table, also, folder)?));
        Self { name, about, keys: D::keys, read }
    }

    pub(crate) const fn only<D: Definition>() -> Self {
        Self::of::<D>("", "")
    }

    /// The kind that `word` names, in any letter case.
    pub(crate) fn named(word: &str) -> Option<(Section, &'static Self)> {
        Section::ALL.iter().find_map(|&section| {
            let mut kinds = section.family().choices();
            Some((section, kinds.find(|kind| kind.name.eq_ignore_ascii_case(word))?))
        })
    }

    pub(crate) fn read(
        &self,
        table: &Table,
        folder: Folder,
    ) -> Result<Arc<dyn Definition>, Problems> {
        (self.read)(table, if self.name.is_empty() { &[] } else { &["kind"] }, folder)
    }
}

impl Section {
    pub(crate) fn key(self) -> &'static str {
        self.family().key
    }

    pub(crate) fn keys() -> Vec<&'static str> {
        Self::ALL.iter().map(|section| section.key()).collect()
    }

    pub(crate) fn parse(word: &str) -> Result<Self, Problem> {
        let found = Self::ALL.iter().find(|section| section.key().eq_ignore_ascii_case(word));
        found.copied().ok_or_else(|| {
            let cause = format!("{} is no kind of resource", quoted(word));
            Problem::new(cause, suggest(word, &Self::keys()))
        })
    }

    pub(crate) fn id(self, name: &Name) -> Id {
        Id { section: self, name: name.clone() }
    }
}
