//! The parameters and results of the `lvol_*` methods, which are also the commands' arguments.

use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::topology::Problem;
use crate::topology::size::Size;
use crate::topology::value::Value;

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scope {
    /// Only this pool's
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Target {
    /// A volume or snapshot, or a bdev that stands for one
    pub(crate) volume: String,
    /// Its pool, where several have that name
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Snapshots {
    pub(crate) snapshots: Vec<Snapshot>,
    pub(crate) pool: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Snapshot {
    pub(crate) volume: String,
    pub(crate) name: String,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cloning {
    /// The snapshot
    pub(crate) snapshot: String,
    /// The name of the new volume, and of its bdev
    pub(crate) name: String,
    /// Reserve all of its space in the pool
    #[arg(long)]
    #[serde(default)]
    pub(crate) thick: bool,
    /// The snapshot's pool, where several have that name
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reversion {
    /// The volume, which loses what it holds now
    pub(crate) volume: String,
    /// A snapshot of it, or of a relative
    pub(crate) snapshot: String,
    /// Their pool, where several have those names
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Renaming {
    /// A volume or snapshot, or a bdev that stands for one
    pub(crate) volume: String,
    /// Its new name
    pub(crate) name: String,
    /// Its pool, where several have that name
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Resizing {
    /// A volume, or a bdev that stands for one
    pub(crate) volume: String,
    /// Its new size, such as 40G
    #[arg(value_parser = parse_size)]
    pub(crate) size: Json,
    /// Its pool, where several have that name
    #[arg(long)]
    pub(crate) pool: Option<String>,
}

fn parse_size(text: &str) -> Result<Json, String> {
    Size::parse(text).map(|size| size.write()).map_err(|problem| problem.message)
}

/// One entry of `lvol_list`. Sizes are in bytes.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Listed {
    pub(crate) pool: String,
    pub(crate) name: String,
    pub(crate) uuid: String,
    /// `thin`, `thick` or `snapshot`.
    pub(crate) kind: String,
    pub(crate) size: u64,
    pub(crate) allocated: u64,
    pub(crate) exclusive: u64,
    pub(crate) parent: Option<String>,
    pub(crate) source: Option<String>,
    /// Seconds since 1970.
    pub(crate) created: u64,
    pub(crate) bdev: Option<String>,
    pub(crate) in_use: bool,
    pub(crate) held: bool,
    pub(crate) damage: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Checking {
    pub(crate) bdev: String,
}

/// The result of `fsck`.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Checked {
    pub(crate) uuid: String,
    pub(crate) size: u64,
    pub(crate) used: u64,
    pub(crate) volumes: usize,
    pub(crate) problems: Vec<String>,
}

impl Checked {
    pub(crate) fn of(base: &dyn bdev::Bdev) -> Result<Self, Problem> {
        let remedy = "name the file, device or bdev that is the pool's own base";
        let found = lvol::check(base).map_err(|error| match error {
            lvol::Error::Occupied(what) => Problem::new(format_args!("it holds {what}"), remedy),
            lvol::Error::Blank => Problem::new("it is blank, and holds no pool", remedy),
            error => error.into(),
        })?;
        let lvol::Findings { uuid, size, used, volumes, problems, .. } = found;
        Ok(Self { uuid: uuid.to_string(), size, used, volumes, problems })
    }
}
