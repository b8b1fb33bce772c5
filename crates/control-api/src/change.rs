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
    /// The topology, as a JSON file spells it.
    pub topology: Json,
    /// The absolute path of the file that `topology` came from. A later `run` with that file applies
    /// only what has changed in it since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// Whether also to delete what the topology does not have.
    #[serde(default)]
    pub prune: bool,
    /// Whether only to report what would change.
    #[serde(default)]
    pub dry_run: bool,
    /// Whether to go ahead even if a VM is disconnected.
    #[serde(default)]
    pub force: bool,
    /// The resources whose stored data may be destroyed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erase: Vec<String>,
    /// The resources that may serve other storage than they had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopt: Vec<String>,
}

/// The parameters of `create`, `set` and `delete`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct EditParams {
    /// The resource's section or kind, or [`DAEMON`].
    pub kind: String,
    /// The resource's name.
    #[serde(default)]
    pub name: String,
    /// The keys to give the resource.
    #[serde(default)]
    pub spec: Table,
    /// Whether only to report what would change.
    #[serde(default)]
    pub dry_run: bool,
    /// Whether to go ahead even if a VM is disconnected.
    #[serde(default)]
    pub force: bool,
    /// The resources whose stored data may be destroyed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erase: Vec<String>,
    /// The resources that may serve other storage than they had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopt: Vec<String>,
}

/// The ways in which a change can affect a resource.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// The resource is made.
    Create,
    /// The resource is changed while it runs.
    Update,
    /// The resource is stopped and made again, because it changes or its base is replaced.
    Replace,
    /// The resource is removed.
    Delete,
}

impl Action {
    /// Whether the running resource is stopped.
    pub fn stops(self) -> bool {
        matches!(self, Self::Replace | Self::Delete)
    }

    /// Whether a resource is started.
    pub fn starts(self) -> bool {
        matches!(self, Self::Create | Self::Replace)
    }
}

/// What a change did, or in a dry run would do.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    /// The changes, in the order in which they are made.
    pub changes: Vec<Change>,
    /// Problems that did not stop the change.
    pub warnings: Vec<Problem>,
    /// The job that does the work, if the change has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<crate::job::JobId>,
}

/// What a change does to one resource or volume.
#[derive(Debug, Deserialize, Serialize)]
pub struct Change {
    action: Action,
    /// The resource, such as `blk.vm1`, or `daemon` for the top-level keys.
    resource: String,
    keys: Vec<String>,
}

impl Change {
    /// Doing `action` to `resource`, because `keys` differ.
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
    /// The change does not fit the rest of the topology, or the host.
    #[error(transparent)]
    Refused(#[from] Problems),
}

impl From<Problem> for ChangeError {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem.into())
    }
}
