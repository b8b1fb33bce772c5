//! The daemon's RPC methods, each with the types of its parameters and its result.
//!
//! Parameters refuse members that they do not have, so a client leaves out a new one that is not
//! set. Results allow any.

pub mod image;
pub mod job;
pub mod lvol;
pub mod raid;
pub mod switch;

use std::marker::PhantomData;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{ApplyParams, EditParams, Outcome, Stats, Status};

/// An RPC method that takes a `P` and gives an `R`.
#[derive(Debug)]
pub struct Method<P, R> {
    /// The method's name on the wire.
    pub name: &'static str,
    types: PhantomData<fn(P) -> R>,
}

impl<P, R> Method<P, R> {
    /// The method with this name.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    /// This method with its result left as JSON, for printing all that the daemon said.
    pub const fn verbatim(self) -> Method<P, Json> {
        Method::new(self.name)
    }
}

/// The parameters of a method that has none.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct NoParams {}

/// Reports the cores and the resources.
pub const STATUS: Method<NoParams, Status> = Method::new("status");
/// Reports the counters.
pub const STATS: Method<NoParams, Stats> = Method::new("stats");
/// Gives the metrics, in Prometheus's text format.
pub const METRICS: Method<NoParams, String> = Method::new("metrics");
/// Gives the topology, as [`APPLY`] takes it.
pub const CONFIG: Method<NoParams, Json> = Method::new("config");
/// Brings the daemon in line with a topology, entirely or not at all.
pub const APPLY: Method<ApplyParams, Outcome> = Method::new("apply");
/// Adds a resource.
pub const CREATE: Method<EditParams, Outcome> = Method::new("create");
/// Changes some keys of a resource.
pub const SET: Method<EditParams, Outcome> = Method::new("set");
/// Removes a resource.
pub const DELETE: Method<EditParams, Outcome> = Method::new("delete");
/// Has a new daemon take over.
pub const UPGRADE: Method<UpgradeParams, UpgradeResult> = Method::new("upgrade");

/// The parameters of [`UPGRADE`].
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct UpgradeParams {
    /// The new daemon's program. By default, what is now at the path that the daemon was run from.
    pub binary: Option<PathBuf>,
    /// How long requests in flight may take before the upgrade is given up.
    pub drain_timeout_ms: Option<u64>,
}

/// The result of [`UPGRADE`].
#[derive(Debug, Deserialize, Serialize)]
pub struct UpgradeResult {
    /// The new daemon's version.
    pub version: String,
    /// The new daemon's process id.
    pub pid: u32,
    /// The time from the first queue's stop until all were told to start.
    pub pause_us: u64,
}
