//! What a daemon serves when it has been told nothing.

use std::path::Path;

use engine::topology::{Problems, Topology};
use serde_json::json;

pub const SIZE: &str = "256MiB";

pub const DISK: &str = "demo";
pub const PORTS: [&str; 2] = ["demo-net0", "demo-net1"];

/// A RAM disk and a switch with two ports. Their sockets are beside the control socket, and named
/// after that if it is not the default, so that two daemons can share a folder.
pub fn topology(control: &Path) -> Result<Topology, Problems> {
    let socket = |name| match control.file_stem().map(|stem| stem.to_string_lossy()) {
        Some(stem) if stem != "control" => format!("./{stem}-{name}.sock"),
        _ => format!("{name}.sock"),
    };
    let port =
        |name| (name, json!({ "kind": "vhost-user", "switch": "demo", "socket": socket(name) }));
    let json = json!({
        "bdev": { "demo": { "kind": "ram", "size": SIZE } },
        "blk": { DISK: { "bdev": "demo", "socket": socket(DISK) } },
        "switch": { "demo": {} },
        "port": serde_json::Value::from_iter(PORTS.map(port)),
    });
    Topology::read(&crate::registry(), &json, control.parent())
}
