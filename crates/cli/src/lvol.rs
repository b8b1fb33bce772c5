//! `lvol` and `fsck`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Args, Subcommand};
use control_api::methods::lvol as api;
use control_api::methods::lvol::{
    CloneParams, FsckParams, InflateParams, ListParams, NewSnapshot, RenameParams, ResizeParams,
    RevertParams, SnapshotParams, VolumeInfo, VolumeParams,
};
use control_api::text::printable;
use engine::topology::size::Size;
use engine::topology::value::Value;
use serde_json::json;

use super::args::Format;
use super::flags::parse;
use super::job::{self, Detach};
use super::remote::Remote;
use super::tables::{marks, or_dash, table};
use super::{Failure, print, print_outcome};

#[derive(Debug, Subcommand)]
pub(super) enum Lvol {
    /// Show the volumes and snapshots of every pool
    List {
        /// List only this pool
        #[arg(long)]
        pool: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Take snapshots of one or more volumes of a pool, at one instant
    Snapshot {
        /// A volume and the name for its snapshot, and any further such pairs
        #[arg(required = true, num_args = 2.., value_names = ["VOLUME", "NAME"])]
        pairs: Vec<String>,
        /// The volumes' pool, where several have those names
        #[arg(long)]
        pool: Option<String>,
    },
    /// Make a volume, and a bdev for it, that starts as a snapshot
    Clone {
        /// The snapshot
        snapshot: String,
        /// The name of the new volume, and of its bdev
        name: String,
        /// Reserve all of the new volume's space in the pool
        #[arg(long)]
        thick: bool,
        /// The snapshot's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
    },
    /// Give a volume the data of a snapshot, while no VM is attached
    Revert {
        /// The volume, which loses what it holds now
        volume: String,
        /// A snapshot of the volume, or of a relative
        snapshot: String,
        /// The volume's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
    },
    /// Give a volume its own copy of all that it shares
    Inflate {
        /// A volume or snapshot, or a bdev that stands for one
        volume: String,
        /// The volume's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
        /// The most to copy each second, such as 50M
        #[arg(long, value_name = "SIZE", value_parser = rate)]
        rate: Option<NonZeroU64>,
        #[command(flatten)]
        detach: Detach,
    },
    /// Rename a volume or snapshot. Its bdev follows it, and keeps its own name
    Rename {
        /// A volume or snapshot, or a bdev that stands for one
        volume: String,
        /// The new name
        name: String,
        /// The volume's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
    },
    /// Grow a volume, and tell its guest
    Resize {
        /// A volume, or a bdev that stands for one
        volume: String,
        /// The new size, such as 40G
        #[arg(value_parser = parse::<Size>)]
        size: Size,
        /// The volume's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
    },
    /// Destroy a volume or snapshot, and remove its bdev
    Delete {
        /// A volume or snapshot, or a bdev that stands for one
        volume: String,
        /// The volume's pool, where several have that name
        #[arg(long)]
        pool: Option<String>,
    },
}

impl Lvol {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        let outcome = match self {
            Self::List { pool, format } => {
                let volumes = remote.call(api::LIST, ListParams { pool })?;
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
                let pair = |[volume, name]: [String; 2]| NewSnapshot { volume, name };
                let snapshots = pairs.iter().cloned().map(pair).collect();
                remote.call(api::SNAPSHOT, SnapshotParams { snapshots, pool })
            }
            Self::Clone { snapshot, name, thick, pool } => {
                remote.call(api::CLONE, CloneParams { snapshot, name, thick, pool })
            }
            Self::Revert { volume, snapshot, pool } => {
                remote.call(api::REVERT, RevertParams { volume, snapshot, pool })
            }
            Self::Inflate { volume, pool, rate, detach: Detach { detach } } => {
                let outcome = remote
                    .call(api::INFLATE, InflateParams { volume, pool, rate, detach: true })?;
                match outcome.job {
                    Some(id) if detach => return job::announce_start(remote, id),
                    Some(id) => job::follow(remote, id)?,
                    None => {}
                }
                Ok(outcome)
            }
            Self::Rename { volume, name, pool } => {
                remote.call(api::RENAME, RenameParams { volume, name, pool })
            }
            Self::Resize { volume, size, pool } => {
                remote.call(api::RESIZE, ResizeParams { volume, size: size.write(), pool })
            }
            Self::Delete { volume, pool } => {
                remote.call(api::DELETE, VolumeParams { volume, pool })
            }
        };
        print_outcome(outcome?, false)
    }
}

fn rate(text: &str) -> Result<NonZeroU64, String> {
    NonZeroU64::new(parse::<Size>(text)?.0).ok_or_else(|| "give a rate above 0".to_owned())
}

fn listing(volumes: Vec<VolumeInfo>) -> String {
    if volumes.is_empty() {
        return "no volumes\n".to_owned();
    }
    let rows = volumes.into_iter().map(|it| {
        let state =
            marks(&[(it.in_use, "in use"), (it.held, "held"), (it.damage.is_some(), "damaged")]);
        let [size, allocated, own] =
            [it.size, it.allocated, it.exclusive].map(|it| Size(it).rounded());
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
        let (name, found) = match (self.path, self.bdev.unwrap_or_default()) {
            (Some(path), _) => {
                let (name, file) =
                    (printable(path.display()), bdev::File::options().read_only(true));
                let found = resources::pool::methods::check(&file.open(&path)?)
                    .map_err(|it| format!("{name}: {it}"))?;
                (name, found)
            }
            (None, bdev) => (printable(&bdev), remote()?.call(api::FSCK, FsckParams { bdev })?),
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
