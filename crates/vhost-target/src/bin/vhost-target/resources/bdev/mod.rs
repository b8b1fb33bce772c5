//! `[bdev.NAME]`: block devices. A kind is one module here and one line in [`SECTION`].

pub(crate) mod blocking;
pub(crate) mod crypt;
mod failed_flush;
pub(crate) mod file;
pub(crate) mod lvol;
pub(crate) mod migratable;
mod nbd;
mod null;
mod pmem;
pub(crate) mod raid;
mod ram;
mod rbd;
pub(crate) mod remote;
mod split;

use bdev::OpenError;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::{Context, Family, Kind};
use crate::cli::tables::{Rows, or_dash, table};
use crate::daemon::report::Health;
use crate::text::list;
use crate::topology::size::Size;
use crate::topology::{Problem, Resource};

pub(super) const SECTION: Family = Family {
    key: "bdev",
    about: "A block device of any kind",
    kinds: &[
        Kind::of::<crypt::CryptSpec>("crypt", "Another bdev, encrypted as by dm-crypt or LUKS"),
        Kind::of::<file::FileSpec>("file", "A raw file or block device"),
        Kind::of::<lvol::LvolSpec>("lvol", "A volume or snapshot in a pool"),
        Kind::of::<nbd::NbdSpec>("nbd", "An export of an NBD server"),
        Kind::of::<null::NullSpec>("null", "A disk that drops what is written and reads as zeros"),
        Kind::of::<pmem::PmemSpec>("pmem", "Persistent memory: device DAX or a file, mapped"),
        Kind::of::<raid::RaidSpec>("raid", "A RAID array of other bdevs"),
        Kind::of::<ram::RamSpec>("ram", "A disk in memory, which is empty after a restart"),
        Kind::of::<rbd::RbdSpec>("rbd", "An image in a Ceph cluster"),
        Kind::of::<split::SplitSpec>("split", "A range of another bdev"),
    ],
    status,
    status_table,
    ..Family::PLAIN
};

/// The keys that give a bdev its shape.
const SHAPE_KEYS: &[&str] = &["size", "block_size"];

/// Whether `next` only spells out, or leaves out, the shape that the running bdev has.
pub(crate) fn is_respelled(now: &Resource, next: &Resource, cx: &Context) -> bool {
    let mut survey = cx.survey(&next.uses());
    let Some(running) = survey.running.take().filter(|_| now.differs_only_in(next, SHAPE_KEYS))
    else {
        return false;
    };
    next.survey(&survey).ok().flatten().is_some_and(|foreseen| {
        (foreseen.size(), foreseen.block_size()) == (running.size(), running.block_size())
    })
}

/// Places a back end's error under the key that is to blame, if one is.
impl From<OpenError> for Problem {
    fn from(error: OpenError) -> Self {
        let key = match error {
            OpenError::Memory { .. } | OpenError::SizeDiffers { .. } => Some("size"),
            OpenError::NoDirectIo { .. } | OpenError::DirectBlockSize { .. } => Some("direct"),
            OpenError::MigratableDevice { .. } => Some("migratable"),
            OpenError::Missing { .. }
            | OpenError::NotStorage { .. }
            | OpenError::InUse { .. }
            | OpenError::NotMigratable { .. }
            | OpenError::Io { .. } => Some("path"),
            _ => None,
        };
        let may_pass = matches!(error, OpenError::InUse { .. } | OpenError::NotMigratable { .. });
        key.into_iter().fold(Self { may_pass, ..Self::from_error(error) }, Self::under)
    }
}

#[derive(Deserialize, Serialize)]
struct BdevStatus {
    size: Option<u64>,
    block_size: Option<u32>,
    read_only: bool,
    /// The path of its file, or the names of its bases.
    source: Option<String>,
    /// What pmem and raid add.
    #[serde(skip_serializing)]
    persistence: Option<String>,
    #[serde(skip_serializing)]
    health: Option<String>,
}

fn status(resource: &Resource, cx: &Context) -> Json {
    let info = cx.own_bdev().map(|bdev| bdev.info());
    let file = resource.claim().map(|claim| claim.path.display().to_string());
    let bases = list(resource.uses().iter().map(|used| used.base.name.as_str()));
    json!(BdevStatus {
        size: info.map(|info| info.size()),
        block_size: info.map(|info| info.block_size().bytes()),
        read_only: info.map_or(resource.is_read_only(), |info| info.read_only()),
        source: file.or(Some(bases).filter(|bases| !bases.is_empty())),
        persistence: None,
        health: None,
    })
}

fn status_table(rows: &Rows) -> String {
    let bdevs = rows.with_health().map(|(name, health, bdev): (_, Health, BdevStatus)| {
        let detail = bdev.health.or(bdev.persistence).unwrap_or_default();
        [
            name,
            or_dash(health.kind.as_ref()),
            or_dash(bdev.size.map(Size)),
            or_dash(bdev.block_size),
            health.describe(
                "running",
                &[(bdev.read_only, "read-only"), (!detail.is_empty(), &detail)],
            ),
            or_dash(bdev.source),
        ]
    });
    table(["BDEV", "KIND", "SIZE", "BLOCK", "STATE", "SOURCE"], bdevs)
}
