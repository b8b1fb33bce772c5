//! What the daemon should serve, as plain data.
//!
//! A topology comes from a [file](mod@file), from flags or over RPC, and passes through these in turn:
//!
//! | Step | Finds | Touches |
//! |---|---|---|
//! | [`Topology::read`] | unknown keys, bad values | nothing |
//! | [`rules::check`] | missing bases, cycles, unsafe sharing | nothing |
//! | [`plan::plan`] | what must change, in order | nothing |
//! | [`host::survey`] | missing files, sizes that do not fit, paths used twice | reads metadata |

pub(crate) mod access;
#[cfg(test)]
pub(crate) mod examples;
pub(crate) mod file;
mod graph;
pub(crate) mod host;
mod name;
pub(crate) mod plan;
mod problem;
mod resource;
pub(crate) mod rules;
pub(crate) mod schema;
pub(crate) mod settings;
pub(crate) mod size;
pub(crate) mod spec;
pub(crate) mod value;

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::Value as Json;

pub(crate) use self::name::{Id, Name};
pub(crate) use self::problem::{Problem, Problems};
pub(crate) use self::resource::Resource;
use self::settings::Settings;
use self::spec::{Folder, Spec, Table, as_table};
pub(crate) use crate::resources::Section;
use crate::text::{closest, quoted};

/// The version of the format that this build reads and writes.
pub(crate) const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Topology {
    pub(crate) settings: Settings,
    pub(crate) resources: BTreeMap<Id, Resource>,
}

impl Topology {
    /// Reads each resource on its own. How they fit together is for [`rules::check`].
    pub(crate) fn read(json: &Json, folder: Folder) -> Result<Self, Problems> {
        let mut top = Cow::Borrowed(as_table(json)?);
        if top.contains_key(schema::POINTER) {
            top.to_mut().shift_remove(schema::POINTER);
        }
        let top = &*top;
        check_version(top)?;
        let also: Vec<_> = ["version"].into_iter().chain(Section::keys()).collect();
        let mut problems = Problems::default();
        let settings = problems.note(Settings::read(top, &also, folder)).unwrap_or_default();
        let mut resources = BTreeMap::new();
        for &section in Section::ALL {
            let Some(json) = top.get(section.key()).filter(|json| !json.is_null()) else {
                continue;
            };
            let entries = json.as_object().ok_or_else(|| unnamed(section));
            for (name, json) in problems.note(entries).into_iter().flatten() {
                resources.extend(problems.note(read_entry(section, name, json, folder)));
            }
        }
        let mut topology = Self { settings, resources };
        crate::resources::sriov::imply(&mut topology);
        problems.or(topology)
    }

    /// The topology in the shape that [`Self::read`] takes.
    pub(crate) fn write(&self) -> Json {
        let mut top = Table::from_iter([("version".to_owned(), VERSION.into())]);
        top.extend(self.settings.write());
        let mut json = Json::Object(top);
        for (id, resource) in &self.resources {
            json[id.section.key()][id.name.as_str()] = resource.write().into();
        }
        json
    }

    /// A copy with the same settings and only the resources that `keep` picks.
    pub(crate) fn filtered(&self, keep: impl Fn(&Id) -> bool) -> Self {
        let mut copy = self.clone();
        copy.resources.retain(|id, _| keep(id));
        copy
    }

    /// The resource, or a problem that suggests a name that does exist.
    pub(crate) fn find(&self, id: &Id) -> Result<&Resource, Problem> {
        self.resources.get(id).ok_or_else(|| {
            let peers = self.resources.keys().filter(|other| other.section == id.section);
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
    let resource = Resource::read(&id, table, folder)?;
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::examples::{any_topology, seeded, topology};
    use super::*;

    #[test]
    fn spelling_out_a_default_changes_nothing() {
        assert_eq!(
            topology("version = 1\nbdev.a = { kind = 'RAM', size = '1 MiB', block_size = 512 }"),
            topology("bdev.a = { kind = 'ram', size = 1048576 }"),
        );
    }

    #[test]
    fn every_key_of_the_first_format_is_read_and_written_unchanged() {
        let golden: Json = serde_json::from_str(include_str!("every-key-v1.json")).unwrap();
        let written = Topology::read(&golden, None).unwrap().write();
        assert!(written == golden, "{written}");
    }

    #[test]
    fn every_mistake_is_found_in_one_pass() {
        let json = serde_json::json!({
            "pol": "busy",
            "bdev": {
                "a": { "kind": "rma" },
                "b": { "kind": "ram", "size": "x", "block_size": 1 },
            },
        });
        let problems = Topology::read(&json, None).unwrap_err();
        let places: Vec<_> = problems.into_iter().map(|problem| problem.place.join(".")).collect();
        assert_eq!(places, ["pol", "bdev.a.kind", "bdev.b.size", "bdev.b.block_size"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_written_reads_back_the_same(topology in any_topology()) {
            prop_assert_eq!(Topology::read(&topology.write(), None), Ok(topology));
        }
    }
}
