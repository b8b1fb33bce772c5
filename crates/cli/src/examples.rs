//! Topologies for unit tests.

use std::path::Path;

use engine::topology::Topology;

/// Reads `toml` as if it were a file in `/vm`.
pub(crate) fn topology(toml: &str) -> Topology {
    Topology::read(&daemon::registry(), &toml::from_str(toml).unwrap(), Some(Path::new("/vm")))
        .unwrap()
}
