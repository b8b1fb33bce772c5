//! Prometheus metrics, and the samples that `top` shares with them.
//!
//! Both work from what `status` and `stats` report, so a new kind of resource needs no code here
//! to have its health and its counters shown.

pub mod disk;
pub(crate) mod endpoint;
mod http;
mod page;

use std::time::Instant;

use serde_json::Value as Json;

pub use self::page::text;
use control_api::{Stats, Status};

/// The daemon at one moment.
pub struct Sample {
    pub status: Status,
    pub stats: Stats,
    pub taken: Instant,
}

/// One resource in a report.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub section: &'a str,
    pub name: &'a str,
    pub members: &'a Json,
}

impl Sample {
    pub fn new(status: Status, stats: Stats) -> Self {
        Self { status, stats, taken: Instant::now() }
    }

    /// Every resource, with its status.
    pub fn states(&self) -> impl Iterator<Item = Entry<'_>> {
        entries(&self.status.sections)
    }

    /// The resources that count anything, with their counters.
    pub fn counters(&self) -> impl Iterator<Item = Entry<'_>> {
        entries(&self.stats.sections)
    }
}

pub fn entries(sections: &Json) -> impl Iterator<Item = Entry<'_>> {
    members(sections).flat_map(|(section, resources)| {
        members(resources).map(move |(name, members)| Entry { section, name, members })
    })
}

/// Those of an object. Anything else has none.
pub fn members(json: &Json) -> impl Iterator<Item = (&str, &Json)> {
    json.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

/// Those of an array. Anything else has none.
pub fn items(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}
