//! `lvol` and `fsck`.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Args, Subcommand};
use serde_json::json;

use super::args::Format;
use super::remote::Remote;
use super::tables::{or_dash, table};
use super::{Failure, print, print_outcome};
use control_api::text::{list, printable};
use engine::topology::size::Size;
use resources::pool::params::{
    Checked, Checking, Cloning, Listed, Renaming, Resizing, Reversion, Scope, Snapshot, Snapshots,
    Target,
};

#[derive(Debug, Subcommand)]
pub(super) enum Lvol {
    /// Show the volumes and snapshots of every pool
    List {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        format: Format,
    },
    /// Take snapshots of one or more volumes of a pool, at one instant
    Snapshot {
        /// A volume and the name for its snapshot, and any further such pairs
        #[arg(required = true, num_args = 2.., value_names = ["VOLUME", "NAME"])]
        pairs: Vec<String>,
        /// Their pool, where several have those names
        #[arg(long)]
        pool: Option<String>,
    },
    /// Make a volume, and a bdev for it, that starts as a snapshot
    Clone(Cloning),
    /// Give a volume the data of a snapshot, while no VM is attached
    Revert(Reversion),
    /// Give a volume its own copy of all that it shares
    Inflate(Target),
    /// Rename a volume or snapshot. Its bdev follows it, and keeps its own name
    Rename(Renaming),
    /// Grow a volume, and tell its guest
    Resize(Resizing),
    /// Destroy a volume or snapshot, and remove its bdev
    Delete(Target),
}

impl Lvol {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        let (method, params) = match self {
            Self::List { scope, format } => {
                let volumes: Vec<Listed> = remote.call("lvol_list", scope, None)?;
                return print(&if format.json {
                    format!("{:#}\n", json!(volumes))
                } else {
                    listing(volumes)
                });
            }
            Self::Snapshot { pairs, pool } => {
                let (pairs, []) = pairs.as_chunks() else {
                    let cause =
                        "the last volume has no name for its snapshot; give them in pairs\n";
                    clap::Error::raw(ErrorKind::WrongNumberOfValues, cause).exit();
                };
                let pair = |[volume, name]: [String; 2]| Snapshot { volume, name };
                let snapshots = pairs.iter().cloned().map(pair).collect();
                ("lvol_snapshot", json!(Snapshots { snapshots, pool }))
            }
            Self::Clone(params) => ("lvol_clone", json!(params)),
            Self::Revert(params) => ("lvol_revert", json!(params)),
            Self::Inflate(params) => ("lvol_inflate", json!(params)),
            Self::Rename(params) => ("lvol_rename", json!(params)),
            Self::Resize(params) => ("lvol_resize", json!(params)),
            Self::Delete(params) => ("lvol_delete", json!(params)),
        };
        print_outcome(remote.change(method, params)?, false)
    }
}

fn listing(volumes: Vec<Listed>) -> String {
    if volumes.is_empty() {
        return "no volumes\n".to_owned();
    }
    let rows = volumes.into_iter().map(|it| {
        let marks = [(it.in_use, "in use"), (it.held, "held"), (it.damage.is_some(), "damaged")];
        let state = list(marks.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)));
        let [size, allocated, own] =
            [it.size, it.allocated, it.exclusive].map(|it| Size(it).rounded());
        let state = or_dash(Some(state).filter(|state| !state.is_empty()));
        [
            it.pool,
            it.name,
            it.kind,
            size,
            allocated,
            own,
            or_dash(it.parent),
            or_dash(it.bdev),
            state,
        ]
    });
    table(["POOL", "VOLUME", "KIND", "SIZE", "ALLOCATED", "OWN", "PARENT", "BDEV", "STATE"], rows)
}

#[derive(Debug, Args)]
pub(super) struct Fsck {
    /// The file or block device that holds the pool
    #[arg(required_unless_present = "bdev")]
    path: Option<PathBuf>,
    /// Have the daemon check a bdev of its own instead, such as an array, that nothing runs on
    #[arg(long, value_name = "NAME", conflicts_with = "path")]
    bdev: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Fsck {
    pub(super) fn run(
        self,
        remote: impl FnOnce() -> Result<Remote, Failure>,
    ) -> Result<(), Failure> {
        let (name, found): (_, Checked) = match (self.path, self.bdev.unwrap_or_default()) {
            (Some(path), _) => {
                let (name, file) =
                    (printable(path.display()), bdev::File::options().read_only(true));
                let found =
                    Checked::of(&file.open(&path)?).map_err(|it| format!("{name}: {it}"))?;
                (name, found)
            }
            (None, bdev) => (printable(&bdev), remote()?.call("fsck", Checking { bdev }, None)?),
        };
        if self.format.json {
            print(&format!("{:#}\n", json!(found)))?;
        } else if found.problems.is_empty() {
            let [used, size] = [found.used, found.size].map(|bytes| Size(bytes).rounded());
            let (count, plural) = (found.volumes, if found.volumes == 1 { "" } else { "s" });
            print(&format!("{name}: clean, {count} volume{plural}, {used} of {size} used\n"))?;
        }
        let lines: Vec<_> =
            found.problems.iter().map(|problem| format!("{name}: {problem}")).collect();
        if lines.is_empty() { Ok(()) } else { Err(lines.join("\n").into()) }
    }
}
