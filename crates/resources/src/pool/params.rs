//! The parameters and results of the `lvol_*` methods, which are also the commands' arguments.

use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use engine::topology::Problem;
use engine::topology::size::Size;
use engine::topology::value::Value;

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// Only this pool's
    #[arg(long)]
    pub pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    /// A volume or snapshot, or a bdev that stands for one
    pub volume: String,
    /// Its pool, where several have that name
    #[arg(long)]
    pub pool: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshots {
    pub snapshots: Vec<Snapshot>,
    pub pool: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    pub volume: String,
    pub name: String,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Cloning {
    /// The snapshot
    pub snapshot: String,
    /// The name of the new volume, and of its bdev
    pub name: String,
    /// Reserve all of its space in the pool
    #[arg(long)]
    #[serde(default)]
    pub thick: bool,
    /// The snapshot's pool, where several have that name
    #[arg(long)]
    pub pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Reversion {
    /// The volume, which loses what it holds now
    pub volume: String,
    /// A snapshot of it, or of a relative
    pub snapshot: String,
    /// Their pool, where several have those names
    #[arg(long)]
    pub pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Renaming {
    /// A volume or snapshot, or a bdev that stands for one
    pub volume: String,
    /// Its new name
    pub name: String,
    /// Its pool, where several have that name
    #[arg(long)]
    pub pool: Option<String>,
}

#[derive(Args, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Resizing {
    /// A volume, or a bdev that stands for one
    pub volume: String,
    /// Its new size, such as 40G
    #[arg(value_parser = parse_size)]
    pub size: Json,
    /// Its pool, where several have that name
    #[arg(long)]
    pub pool: Option<String>,
}

fn parse_size(text: &str) -> Result<Json, String> {
    Size::parse(text).map(|size| size.write()).map_err(|problem| problem.message)
}

/// One entry of `lvol_list`. Sizes are in bytes.
#[derive(Debug, Deserialize, Serialize)]
pub struct Listed {
    pub pool: String,
    pub name: String,
    pub uuid: String,
    /// `thin`, `thick` or `snapshot`.
    pub kind: String,
    pub size: u64,
    pub allocated: u64,
    pub exclusive: u64,
    pub parent: Option<String>,
    pub source: Option<String>,
    /// Seconds since 1970.
    pub created: u64,
    pub bdev: Option<String>,
    pub in_use: bool,
    pub held: bool,
    pub damage: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Checking {
    pub bdev: String,
}

/// The result of `fsck`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Checked {
    pub uuid: String,
    pub size: u64,
    pub used: u64,
    pub volumes: usize,
    pub problems: Vec<String>,
}

impl Checked {
    pub fn of(base: &dyn bdev::Bdev) -> Result<Self, Problem> {
        let remedy = "name the file, device or bdev that is the pool's own base";
        let found = lvol::check(base).map_err(|error| match error {
            lvol::Error::Occupied(what) => Problem::new(format_args!("it holds {what}"), remedy),
            lvol::Error::Blank => Problem::new("it is blank, and holds no pool", remedy),
            error => super::pool_problem(error),
        })?;
        let lvol::Findings { uuid, size, used, volumes, problems, .. } = found;
        Ok(Self { uuid: uuid.to_string(), size, used, volumes, problems })
    }
}
