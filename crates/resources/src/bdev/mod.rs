//! `[bdev.NAME]`: block devices. A kind is one module here and one line in [`kinds`].

pub mod blocking;
pub mod crypt;
mod failed_flush;
pub mod file;
pub mod lvol;
pub mod migratable;
mod nbd;
mod null;
mod pmem;
pub mod raid;
mod ram;
mod rbd;
pub mod remote;
mod split;

use bdev::OpenError;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::{Context, Kind, SectionKinds};
use control_api::Health;
use control_api::tables::{Rows, or_dash, table};
use control_api::text::list;
use engine::topology::size::Size;
use engine::topology::{Problem, Resource};

pub fn kinds() -> SectionKinds {
    let kinds = [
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
    ];
    SectionKinds { status, status_table, ..SectionKinds::new(crate::section::BDEV, kinds) }
}

/// Places a back end's error under the key that is to blame, if one is.
pub fn open_problem(error: OpenError) -> Problem {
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
    key.into_iter().fold(Problem { may_pass, ..Problem::from_error(error) }, Problem::under)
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
