//! The daemon's engine in a program of your own: every standard kind of resource, and one kind of
//! bdev that is yours. It keeps its state and its socket in the folder that it is given.
//!
//! ```sh
//! cargo run --example whole_engine --features engine -- /tmp/engine
//! ```

mod pattern;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use vhost_target::engine::status::BlkStatus;
use vhost_target::engine::{self, Engine, Kind, Topology, section};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TOPOLOGY: &str = r#"
    [bdev.test-card]
    kind = "pattern"
    size = "1M"

    [blk.vda]
    bdev = "test-card"
    socket = "vda.sock"
    read_only = true
"#;

/// Starts all that was applied in earlier runs.
fn open(folder: &Path) -> Result<Arc<Engine>> {
    let kind = Kind::of::<pattern::PatternSpec>("pattern", "A disk that holds its own offsets");
    let registry = engine::registry().with_kind(section::BDEV, kind);
    Ok(Engine::open(&folder.join("state"), registry)?)
}

/// Applies `text`, in which paths start at `folder`, and returns what that has changed.
fn apply(engine: &Engine, text: &str, folder: &Path) -> Result<Vec<String>> {
    let outcome = engine.apply(Topology::from_text(engine.registry(), text, folder)?)?;
    Ok(outcome.changes.iter().map(ToString::to_string).collect())
}

fn describe_disks(engine: &Engine) -> Vec<String> {
    let status = engine.status();
    let disks = status.each::<BlkStatus>().map(|(name, health, blk)| {
        format!("{name} is {}, and serves {}", health.state.word(), blk.bdev)
    });
    disks.collect()
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).ok_or("usage: whole_engine FOLDER")?;
    let folder = std::path::absolute(folder)?;
    let engine = open(&folder)?;
    for line in [apply(&engine, TOPOLOGY, &folder)?, describe_disks(&engine)].concat() {
        println!("{line}");
    }
    println!("Give a VMM {}, and press Enter here to stop.", folder.join("vda.sock").display());
    std::io::stdin().read_line(&mut String::new())?;
    Ok(engine.stop()?)
}

#[test]
fn a_kind_of_ones_own_is_served_and_comes_back_after_a_restart() {
    let folder = rig::scratch_dir().unwrap();
    let expected: Vec<u8> = (0..1 << 20).step_by(8).flat_map(u64::to_le_bytes).collect();
    for changes in [&["create bdev.test-card", "create blk.vda"][..], &[]] {
        let engine = open(folder.path()).unwrap();
        assert_eq!(apply(&engine, TOPOLOGY, folder.path()).unwrap(), changes);
        assert_eq!(describe_disks(&engine), ["vda is running, and serves test-card"]);
        assert!(rig::blk::read_whole(&folder.path().join("vda.sock")).unwrap() == expected);
        engine.stop().unwrap();
    }
}

#[test]
fn a_misspelt_key_of_ones_own_kind_is_refused_with_its_line() {
    let folder = rig::scratch_dir().unwrap();
    let engine = open(folder.path()).unwrap();
    let error = apply(&engine, &TOPOLOGY.replace("size", "sise"), folder.path()).unwrap_err();
    let error = error.to_string();
    assert!(error.contains("topology:4: ") && error.contains("did you mean \"size\""), "{error}");
    engine.stop().unwrap();
}
