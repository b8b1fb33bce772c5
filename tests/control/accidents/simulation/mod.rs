//! Commands and accidents in a seeded order, under I/O that is held against a model.
//!
//! `VHOST_TARGET_SIMULATION_SEED` picks another order. The seed does not fix the daemon's timing.

mod disk;
mod events;
mod host;

use anyhow::{Context, Result};

use self::events::Event;
use self::host::Host;

const STEPS: u32 = 10_000;

/// A guard that the simulation can take out from outside, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Guard {
    /// The records of leases are removed before each start.
    Age,
    /// The daemon forgets which resources it has had.
    Identity,
    /// The exports fail what they would hold.
    Holding,
}

/// `None` if this machine lacks something.
fn simulate(seed: u64, without: Option<Guard>, events: &[Event]) -> Option<Result<()>> {
    rig::require(rig::program("nbdkit").and(rig::SmallFilesystem::new(4096)))?;
    let mut host = Host::new(seed, without).unwrap();
    let mut due = Vec::new();
    let mut outcome = Ok(());
    while host.steps < STEPS && outcome.is_ok() {
        // Each event has its turn before any has another.
        if due.is_empty() {
            due = events.to_vec();
            host.rng.shuffle(&mut due);
        }
        let event = due.pop()?;
        outcome = host.work().and_then(|()| event(&mut host)).and_then(|()| host.recover());
    }
    let recent = host.history[host.history.len().saturating_sub(20)..].join("\n");
    let log = host.daemon.log();
    let log = &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..];
    Some(
        outcome
            .with_context(|| format!("{log}\nseed {seed}, step {}, after:\n{recent}", host.steps)),
    )
}

#[test]
fn every_read_gives_the_models_bytes_and_service_resumes_unaided() {
    let seed =
        std::env::var("VHOST_TARGET_SIMULATION_SEED").map_or(1, |seed| seed.parse().unwrap());
    simulate(seed, None, events::ALL).transpose().unwrap();
}

#[test]
fn taking_out_a_guard_makes_it_fail() {
    let cases: [(Guard, Event, &str); 3] = [
        (Guard::Age, events::restore_copy, "wrong data"),
        (Guard::Identity, events::hide_file, "wrong data"),
        (Guard::Holding, events::fill_filesystem, "No space left"),
    ];
    for (guard, event, complaint) in cases {
        let Some(outcome) = simulate(1, Some(guard), &[event]) else { return };
        let error = outcome.expect_err("the guard was not missed");
        assert!(error.root_cause().to_string().contains(complaint), "{guard:?}: {error:?}");
    }
}
