//! Topologies for unit tests.

use std::path::Path;

use engine::topology::{Id, Name, Topology};

use crate::registry;

/// Reads `toml` as if it were a file in `/vm`.
pub(crate) fn topology(toml: &str) -> Topology {
    Topology::read(&registry(), &toml::from_str(toml).unwrap(), Some(Path::new("/vm"))).unwrap()
}

/// Reads `section.name`.
pub(crate) fn id(text: &str) -> Id {
    let (section, name) = text.split_once('.').unwrap();
    registry().section(section).unwrap().id(&Name::new(name).unwrap())
}
