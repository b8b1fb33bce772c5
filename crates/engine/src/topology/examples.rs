//! Topologies for unit tests.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{Id, Name, Topology};
use crate::fake::registry;

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// Reads `toml` as if it were a file in `/vm`.
pub(crate) fn topology(toml: &str) -> Topology {
    Topology::read(&registry(), &toml::from_str(toml).unwrap(), Some(Path::new("/vm"))).unwrap()
}

/// Reads `section.name`.
pub(crate) fn id(text: &str) -> Id {
    let (section, name) = text.split_once('.').unwrap();
    registry().section(section).unwrap().id(&Name::new(name).unwrap())
}

/// Small stacks with no cycle and no missing base, alike enough that two often share resources.
pub(crate) fn any_topology() -> impl Strategy<Value = Topology> {
    const NAMES: [&str; 5] = ["m", "z z", "a.\"b\"", "é", "0"];
    let bdevs = prop::collection::vec((0..4_u8, 1..3_usize), 1..=NAMES.len());
    let blks = prop::collection::vec((0..2_usize, prop::option::of(Just("0660"))), 0..3);
    (bdevs, blks, prop::option::of(Just("busy"))).prop_map(|(bdevs, blks, poll)| {
        let mut json = json!({ "poll": poll });
        for (n, &(kind, amount)) in bdevs.iter().enumerate() {
            json["bdev"][NAMES[n]] = match kind {
                0 => json!({ "kind": "file", "path": format!("/{n}"), "direct": amount == 1 }),
                2.. if n > 0 => json!({ "kind": "split", "base": NAMES[n.saturating_sub(amount)] }),
                _ => json!({ "kind": "ram", "size": amount * 4096 }),
            };
        }
        for (n, (bdev, mode)) in blks.into_iter().enumerate() {
            let (bdev, socket) = (NAMES[bdev % bdevs.len()], format!("/{n}.sock"));
            json["blk"][NAMES[n]] = json!({ "bdev": bdev, "socket": socket, "socket_mode": mode });
        }
        Topology::read(&registry(), &json, None).unwrap()
    })
}
