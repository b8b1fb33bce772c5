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
pub(crate) mod ram;
mod rbd;
pub mod remote;
mod split;

use bdev::OpenError;
use control_api::status::{BdevKindStatus, BdevStatus, Details};

use super::{Context, Kind, SectionKinds};
use control_api::text::list;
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
    SectionKinds { complete_status, ..SectionKinds::new(crate::section::BDEV, kinds) }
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
    let may_pass = matches!(
        error,
        OpenError::InUse { .. }
            | OpenError::NotMigratable { .. }
            | OpenError::Missing { .. }
            | OpenError::NotStorage { .. }
            | OpenError::Io { .. }
            | OpenError::Memory { .. }
    );
    key.into_iter().fold(Problem { may_pass, ..Problem::from_error(error) }, Problem::under)
}

/// Adds what every bdev has. A kind may give a `source` of its own.
fn complete_status(resource: &Resource, cx: &Context, own: Details) -> Details {
    let own = match own {
        Details::Bdev(own) => own,
        Details::Custom(custom) => {
            BdevStatus { kind: BdevKindStatus::Custom(custom), ..BdevStatus::default() }
        }
        other => return other,
    };
    let info = cx.own_bdev().map(|bdev| bdev.info());
    let file = resource.claim().map(|claim| claim.path.display().to_string());
    let bases = list(resource.uses().iter().map(|used| used.base.name.as_str()));
    Details::Bdev(BdevStatus {
        size: info.map(|info| info.size()),
        block_size: info.map(|info| info.block_size().bytes()),
        read_only: info.map_or(resource.is_read_only(), |info| info.read_only()),
        source: own.source.or(file).or(Some(bases).filter(|bases| !bases.is_empty())),
        kind: own.kind,
    })
}
