//! Requests to change the topology, and what comes of them.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::text::list;
use crate::{Problem, Problems};

/// Keys and values, whichever syntax they came in.
pub type Table = serde_json::Map<String, Json>;

/// The `kind` under which `set` takes the top-level keys.
pub const DAEMON: &str = "daemon";

/// The parameters of `apply`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ApplyParams {
    pub topology: Json,
    /// The absolute path of the file that `topology` came from. A later `run` with that file applies
    /// only what has changed in it since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default)]
    pub prune: bool,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub force: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erase: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopt: Vec<String>,
}

/// The parameters of `create`, `set` and `delete`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct EditParams {
    pub kind: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub spec: Table,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub force: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erase: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopt: Vec<String>,
}

/// What a change does to one resource.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    /// Changed while it runs.
    Update,
    /// Stopped and made again, because it changes or stands on something that is replaced.
    Replace,
    Delete,
}

impl Action {
    pub fn stops(self) -> bool {
        matches!(self, Self::Replace | Self::Delete)
    }

    pub fn starts(self) -> bool {
        matches!(self, Self::Create | Self::Replace)
    }
}

/// What a change did, or in a dry run would do.
#[derive(Debug, Deserialize, Serialize)]
pub struct Outcome {
    pub changes: Vec<Change>,
    pub warnings: Vec<Problem>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Change {
    action: Action,
    /// Such as `blk.vm1`, or `daemon` for the top-level keys.
    resource: String,
    keys: Vec<String>,
}

impl Change {
    pub fn new(action: Action, resource: impl Display, keys: &[String]) -> Self {
        Self { action, resource: resource.to_string(), keys: keys.to_vec() }
    }
}

impl Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", format!("{:?}", self.action).to_lowercase(), self.resource)?;
        if self.keys.is_empty() { Ok(()) } else { write!(f, " ({})", list(&self.keys)) }
    }
}

/// Why a change was not made.
#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    /// A spec is wrong in itself.
    #[error(transparent)]
    Invalid(Problems),
    /// It does not fit the rest of the topology, or the host.
    #[error(transparent)]
    Refused(#[from] Problems),
}

impl From<Problem> for ChangeError {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem.into())
    }
}
