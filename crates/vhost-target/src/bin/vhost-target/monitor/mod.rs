//! Watching a daemon: [`top`] for people, and [`metrics`] for Prometheus.
//!
//! Both work from what `status` and `stats` report, so a new kind of resource needs no code here
//! to have its health and its counters shown.

mod disk;
pub(crate) mod metrics;
pub(crate) mod top;

use std::time::Instant;

use serde_json::Value as Json;

use crate::cli::remote::{Remote, RemoteError};
use crate::daemon::report::{Stats, Status};
use crate::resources::Section;

/// The daemon at one moment.
pub(crate) struct Sample {
    status: Status,
    stats: Stats,
    taken: Instant,
}

/// One resource in a report.
#[derive(Clone, Copy)]
struct Entry<'a> {
    section: &'static str,
    name: &'a str,
    members: &'a Json,
}

impl Sample {
    pub(crate) fn new(status: Status, stats: Stats) -> Self {
        Self { status, stats, taken: Instant::now() }
    }

    pub(crate) fn fetch(remote: &Remote) -> Result<Self, RemoteError> {
        Ok(Self::new(remote.query("status")?, remote.query("stats")?))
    }

    /// Every resource, with its status.
    fn states(&self) -> impl Iterator<Item = Entry<'_>> {
        entries(&self.status.sections)
    }

    /// The resources that count anything, with their counters.
    fn counters(&self) -> impl Iterator<Item = Entry<'_>> {
        entries(&self.stats.sections)
    }
}

fn entries(sections: &Json) -> impl Iterator<Item = Entry<'_>> {
    Section::ALL.iter().map(|section| section.key()).flat_map(|section| {
        members(&sections[section]).map(move |(name, members)| Entry { section, name, members })
    })
}

/// Those of an object. Anything else has none.
fn members(json: &Json) -> impl Iterator<Item = (&str, &Json)> {
    json.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

/// Those of an array. Anything else has none.
fn items(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}
