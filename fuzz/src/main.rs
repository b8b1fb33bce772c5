//! The fuzz targets, in one program: `cargo xtask fuzz`. `FUZZ_TARGET` names the one to run.
//!
//! Built without `cfg(fuzzing)`, it runs that target once on each file that it is given.

#![cfg_attr(fuzzing, no_main)]

mod frames;
mod front_end;
mod input;
mod metadata;
mod rings;
mod rpc;
mod scsi;
mod vhost_user;

use std::{env, fs};

use input::Input;

struct Target {
    name: &'static str,
    run: fn(Input<'_>),
    seeds: fn() -> Vec<Vec<u8>>,
}

static TARGETS: [Target; 6] = [
    Target { name: "vhost-user", run: vhost_user::run, seeds: vhost_user::seeds },
    Target { name: "rings", run: rings::run, seeds: rings::seeds },
    Target { name: "scsi", run: scsi::run, seeds: scsi::seeds },
    Target { name: "frames", run: frames::run, seeds: frames::seeds },
    Target { name: "metadata", run: metadata::run, seeds: metadata::seeds },
    Target { name: "rpc", run: rpc::run, seeds: rpc::seeds },
];

/// The target to run. Its seeds go into the folder `FUZZ_SEEDS`, if that is set.
fn chosen() -> &'static Target {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let target = TARGETS.iter().find(|target| target.name == name);
    let target = target.expect("FUZZ_TARGET must name a target; see `cargo xtask fuzz --help`");
    if let Ok(folder) = env::var("FUZZ_SEEDS") {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            fs::write(format!("{folder}/seed-{number}"), seed).unwrap();
        }
    }
    target
}

#[cfg(fuzzing)]
static CHOSEN: std::sync::LazyLock<&Target> = std::sync::LazyLock::new(chosen);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: { std::sync::LazyLock::force(&CHOSEN); }, |bytes: &[u8]| {
    (CHOSEN.run)(Input(bytes));
});

#[cfg(not(fuzzing))]
fn main() {
    let target = chosen();
    env::args_os().skip(1).for_each(|path| (target.run)(Input(&fs::read(path).unwrap())));
}

#[test]
fn every_seed_keeps_its_targets_invariants() {
    for target in &TARGETS {
        (target.seeds)().iter().for_each(|seed| (target.run)(Input(seed)));
    }
}
