//! What the daemon should serve, as plain data.
//!
//! A topology comes from a [file](mod@file), from flags or over RPC, and passes through these in turn:
//!
//! | Step | Finds | Touches |
//! |---|---|---|
//! | [`Topology::read`] | unknown keys, bad values | nothing |
//! | [`rules::check`] | missing bases, cycles, unsafe sharing | nothing |
//! | [`plan::plan`] | what must change, in order | nothing |
//! | [`host::check`] | missing files, sizes that do not fit, paths used twice | reads metadata |

pub mod access;
#[cfg(test)]
pub(crate) mod examples;
pub mod file;
mod graph;
pub mod host;
pub mod plan;
mod resource;
pub mod rules;
pub mod schema;
pub mod settings;
pub mod size;
pub mod spec;
pub mod value;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

pub(crate) use self::graph::Users;
pub use self::resource::Resource;
use self::settings::Settings;
use self::spec::{Folder, Spec, Table, as_table};
use crate::Registry;
use control_api::text::{closest, quoted};
pub use control_api::{Id, Name, Problem, Problems, Section};

/// The version of the format that this build reads and writes.
pub const VERSION: u64 = 1;

/// The settings and the resources that are to be served.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// The top-level keys.
    pub settings: Settings,
    /// Each resource's spec.
    pub resources: BTreeMap<Id, Resource>,
}

impl Topology {
    /// Reads each resource on its own. How they fit together is for [`rules::check`].
    pub fn read(registry: &Registry, json: &Json, folder: Folder) -> Result<Self, Problems> {
        let mut top = Cow::Borrowed(as_table(json)?);
        if top.contains_key(schema::POINTER) {
            top.to_mut().shift_remove(schema::POINTER);
        }
        let top = &*top;
        check_version(top)?;
        let also: Vec<_> =
            ["version"].into_iter().chain(registry.sections().map(Section::key)).collect();
        let mut problems = Problems::default();
        let settings = problems.note(Settings::read(top, &also, folder)).unwrap_or_default();
        let mut resources = BTreeMap::new();
        for section in registry.sections() {
            let Some(json) = top.get(section.key()).filter(|json| !json.is_null()) else {
                continue;
            };
            let entries = json.as_object().ok_or_else(|| unnamed(section));
            for (name, json) in problems.note(entries).into_iter().flatten() {
                resources.extend(problems.note(read_entry(registry, section, name, json, folder)));
            }
        }
        let mut topology = Self { settings, resources };
        registry.derive(&mut topology);
        problems.or(topology)
    }

    /// The topology in the shape that [`Self::read`] takes.
    pub fn write(&self) -> Json {
        let mut top = Table::from_iter([("version".to_owned(), VERSION.into())]);
        top.extend(self.settings.write());
        let mut json = Json::Object(top);
        for (id, resource) in &self.resources {
            json[id.section.key()][id.name.as_str()] = resource.write().into();
        }
        json
    }

    /// A copy with the same settings and only the resources that `keep` picks.
    pub fn filtered(&self, keep: impl Fn(&Id) -> bool) -> Self {
        let kept = self.resources.iter().filter(|(id, _)| keep(id));
        let resources = kept.map(|(id, resource)| (id.clone(), resource.clone())).collect();
        Self { settings: self.settings.clone(), resources }
    }

    /// A copy with the same settings and only `ids`. It does not look at the other resources.
    pub fn part(&self, ids: &BTreeSet<Id>) -> Self {
        let found = ids.iter().filter_map(|id| Some((id.clone(), self.resources.get(id)?.clone())));
        Self { settings: self.settings.clone(), resources: found.collect() }
    }

    /// The resources of one section.
    pub fn section(&self, section: Section) -> impl Iterator<Item = (&Id, &Resource)> {
        let from_first = self.resources.range(section.lower_bound()..);
        from_first.take_while(move |(id, _)| id.section == section)
    }

    /// The resource, or a problem that suggests a name that does exist.
    pub fn find(&self, id: &Id) -> Result<&Resource, Problem> {
        self.resources.get(id).ok_or_else(|| {
            let peers = self.section(id.section).map(|(peer, _)| peer);
            let remedy = match closest(id.name.as_str(), peers.map(|peer| peer.name.as_str())) {
                Some(name) => format!("did you mean {name:?}?"),
                None => format!("correct the name, or define {id} first"),
            };
            let (section, name) = (id.section.key(), quoted(id.name.as_str()));
            Problem::new(format_args!("there is no {section} named {name}"), remedy)
        })
    }
}

fn check_version(top: &Table) -> Result<(), Problem> {
    let Some(json) = top.get("version").filter(|json| !json.is_null()) else { return Ok(()) };
    let number = json.as_f64().or_else(|| json.as_str()?.trim().parse().ok());
    let problem = match number {
        Some(version) if version == VERSION as f64 => return Ok(()),
        Some(version) if version > VERSION as f64 => Problem::new(
            format_args!("version {version} is newer than this program, which reads {VERSION}"),
            "use a newer vhost-target",
        ),
        _ => value::wrong_type(json, &format!("the number {VERSION}")),
    };
    Err(problem.under("version"))
}

fn unnamed(section: Section) -> Problem {
    let key = section.key();
    let remedy = format!("write it as a table, [{key}.NAME]");
    Problem::new(format_args!("each {key} needs a name and keys of its own"), remedy).under(key)
}

fn read_entry(
    registry: &Registry,
    section: Section,
    name: &str,
    json: &Json,
    folder: Folder,
) -> Result<(Id, Resource), Problems> {
    let table = json.as_object().ok_or_else(|| unnamed(section))?;
    if let Some(rest) = rest_of_dotted_name(table) {
        let header = format!("[{}.{}]", section.key(), quoted(&format!("{name}.{rest}")));
        let problem =
            Problem::new("a name with a dot needs quotes", format_args!("write {header}"));
        let problem = rest.rsplit('.').fold(problem, Problem::under);
        return Err(problem.under(name).under(section.key()).into());
    }
    let name = Name::new(name).map_err(|problem| problem.under(name).under(section.key()))?;
    let id = section.id(&name);
    let resource = Resource::read(registry, &id, table, folder)?;
    Ok((id, resource))
}

/// `[bdev.vm1.root]` is to TOML a table `root` inside a bdev `vm1`. No key of a resource holds
/// another resource, so one that does is the rest of a name.
fn rest_of_dotted_name(table: &Table) -> Option<String> {
    table.iter().find_map(|(key, json)| {
        let inner = json.as_object()?;
        if ["kind", "bdev", "socket"].iter().any(|key| inner.contains_key(*key)) {
            return Some(key.clone());
        }
        Some(format!("{key}.{}", rest_of_dotted_name(inner)?))
    })
}
