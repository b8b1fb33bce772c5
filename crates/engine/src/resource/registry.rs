//! The sections and kinds that an engine knows, and the rules that go with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use control_api::status::Details;
use control_api::text::{closest, list, quoted, suggest};

use super::{Context, ResourceSpec, StartOptions};
use crate::Engine;
use crate::jobs::JobKind;
use crate::topology::spec::{Folder, Key, Table};
use crate::topology::value::word;
use crate::topology::{Id, Problem, Problems, Resource, Section, Topology};

/// A rule over all resources, such as that no two have one address. It is checked at every change,
/// so it must be quick, and it must not touch the host.
pub type Rule = fn(&Topology) -> Vec<Problem>;

/// A rule on what may stand on what. It gets the stacks that change, each resource after its bases.
pub type StackRule = fn(&[(&Id, &Resource)]) -> Vec<Problem>;

/// A check of the host before a change. It gets the whole desired topology, and the resources that
/// the request names, with a way to ask for their options.
pub type HostCheck =
    fn(&Topology, &BTreeSet<Id>, &dyn Fn(&Id) -> StartOptions, &Engine) -> Problems;

/// All that an engine knows of kinds.
#[derive(Clone, Default)]
pub struct Registry {
    entries: Vec<SectionKinds>,
    derivations: Vec<fn(&mut Topology)>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) stack_rules: Vec<StackRule>,
    pub(crate) host_checks: Vec<HostCheck>,
    pub(crate) jobs: Vec<JobKind>,
}

impl Registry {
    /// Adds a section. It replaces one of the same rank.
    pub fn with_section(mut self, entry: SectionKinds) -> Self {
        self.entries.retain(|other| other.section != entry.section);
        self.entries.push(entry);
        self.entries.sort_by_key(|entry| entry.section);
        self
    }

    /// Adds a kind to a section that is registered and has a `kind` key. It replaces one of the
    /// same name.
    pub fn with_kind(mut self, section: Section, kind: Kind) -> Self {
        for entry in self.entries.iter_mut().filter(|entry| entry.section == section) {
            entry.kinds.retain(|other| other.name != kind.name);
            entry.kinds.push(kind);
        }
        self
    }

    /// Adds a step that fills in [`ResourceSpec::derived_config`] whenever a topology is read or changed.
    pub fn with_derivation(mut self, derive: fn(&mut Topology)) -> Self {
        self.derivations.push(derive);
        self
    }

    /// Adds a [`Rule`].
    pub fn with_rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Adds a [`StackRule`].
    pub fn with_stack_rule(mut self, rule: StackRule) -> Self {
        self.stack_rules.push(rule);
        self
    }

    /// Adds a kind of job.
    pub fn with_job(mut self, kind: JobKind) -> Self {
        self.jobs.push(kind);
        self
    }

    /// Adds a [`HostCheck`].
    pub fn with_host_check(mut self, check: HostCheck) -> Self {
        self.host_checks.push(check);
        self
    }

    /// The sections with their kinds, in the order of reports.
    pub fn entries(&self) -> &[SectionKinds] {
        &self.entries
    }

    /// The sections, in the order of reports.
    pub fn sections(&self) -> impl Iterator<Item = Section> {
        self.entries.iter().map(|entry| entry.section)
    }

    /// The kinds of one section.
    pub fn entry(&self, section: Section) -> Result<&SectionKinds, Problem> {
        let found = self.entries.iter().find(|entry| entry.section == section);
        found.ok_or_else(|| self.no_such_section(section.key()))
    }

    /// The section whose key is `word`, in any letter case.
    pub fn section(&self, word: &str) -> Result<Section, Problem> {
        let found = self.sections().find(|section| section.key().eq_ignore_ascii_case(word));
        found.ok_or_else(|| self.no_such_section(word))
    }

    fn no_such_section(&self, word: &str) -> Problem {
        let keys: Vec<_> = self.sections().map(Section::key).collect();
        Problem::new(format_args!("{} is no kind of resource", quoted(word)), suggest(word, &keys))
    }

    /// The kind that `word` names, in any letter case.
    pub fn kind(&self, word: &str) -> Option<(Section, Kind)> {
        self.entries.iter().find_map(|entry| {
            let kind = entry.choices().find(|kind| kind.name.eq_ignore_ascii_case(word))?;
            Some((entry.section, *kind))
        })
    }

    pub(crate) fn derive(&self, topology: &mut Topology) {
        self.derivations.iter().for_each(|derive| derive(topology));
    }
}

/// A section and the kinds of resource in it.
#[derive(Clone)]
pub struct SectionKinds {
    /// The section.
    pub section: Section,
    /// One [`Kind::only`], or those that a `kind` key chooses from. No name is in two sections.
    pub kinds: Vec<Kind>,
    /// Adds to a kind's own part of `status` what all kinds of the section have.
    pub complete_status: fn(&Resource, &Context, Details) -> Details,
}

impl SectionKinds {
    /// A section that adds nothing to reports.
    pub fn new(section: Section, kinds: impl Into<Vec<Kind>>) -> Self {
        Self { section, kinds: kinds.into(), complete_status: |_, _, own| own }
    }

    /// The kinds that have names.
    pub fn choices(&self) -> impl Iterator<Item = &Kind> + Clone {
        self.kinds.iter().filter(|kind| !kind.name.is_empty())
    }

    /// The kind that `table` describes.
    pub fn kind_of(&self, table: &Table) -> Result<&Kind, Problem> {
        let names: Vec<_> = self.choices().map(|kind| kind.name).collect();
        if names.is_empty() {
            return Ok(&self.kinds[0]);
        }
        if let Some(json) = table.get("kind") {
            if json.is_null() {
                let cause = format!("a {} needs a kind", self.section.key());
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

type Reader = fn(&Table, &[&str], Folder) -> Result<Arc<dyn ResourceSpec>, Problems>;

/// One spec type.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    /// The value of the `kind` key, or empty where there is no such key.
    pub name: &'static str,
    /// One line of help.
    pub about: &'static str,
    /// The keys of the kind's spec.
    pub keys: fn() -> &'static [Key],
    read: Reader,
}

impl Kind {
    /// The kind `name`, whose spec is `D`.
    pub const fn of<D: ResourceSpec>(name: &'static str, about: &'static str) -> Self {
        let read: Reader = |table, also, folder| Ok(Arc::new(D::read(table, also, folder)?));
        Self { name, about, keys: D::keys, read }
    }

    /// The only kind of a section, which then has no `kind` key.
    pub const fn only<D: ResourceSpec>() -> Self {
        Self::of::<D>("", "")
    }

    pub(crate) fn read(
        &self,
        table: &Table,
        folder: Folder,
    ) -> Result<Arc<dyn ResourceSpec>, Problems> {
        (self.read)(table, if self.name.is_empty() { &[] } else { &["kind"] }, folder)
    }
}
