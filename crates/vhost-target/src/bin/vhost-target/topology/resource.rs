//! What all kinds of resource have in common.

use std::ops::Range;
use std::path::Path;

use super::bdev::BdevSpec;
use super::blk::BlkSpec;
use super::spec::{Folder, Spec, Table};
use super::{Id, Name, Problems, Section};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Resource {
    Bdev(BdevSpec),
    Blk(BlkSpec),
}

/// One resource's need of a bdev.
pub(crate) struct Use {
    /// The key that names the bdev.
    pub(crate) key: &'static str,
    pub(crate) bdev: Id,
    pub(crate) bytes: Range<u64>,
    pub(crate) writes: bool,
}

impl Use {
    /// Reading and writing all of `bdev`.
    pub(crate) fn whole(key: &'static str, bdev: &Name) -> Self {
        Self { key, bdev: Section::Bdev.id(bdev), bytes: 0..u64::MAX, writes: true }
    }
}

/// One resource's need of a path on the host.
pub(crate) struct Claim<'a> {
    /// The key that holds the path.
    pub(crate) key: &'static str,
    pub(crate) path: &'a Path,
    /// Whether others that also share may have it too.
    pub(crate) shared: bool,
}

impl Resource {
    pub(crate) fn read(id: &Id, table: &Table, folder: Folder) -> Result<Self, Problems> {
        let resource = match id.section {
            Section::Bdev => BdevSpec::read(table, folder).map(Self::Bdev),
            Section::Blk => BlkSpec::read(table, &[], folder).and_then(|spec| {
                spec.check()?;
                Ok(Self::Blk(spec))
            }),
        };
        resource.map_err(|problems| problems.of(id))
    }

    pub(crate) fn write(&self) -> Table {
        match self {
            Self::Bdev(spec) => spec.write(),
            Self::Blk(spec) => spec.write(),
        }
    }

    pub(crate) fn uses(&self) -> Vec<Use> {
        match self {
            Self::Bdev(spec) => spec.backend().uses(),
            Self::Blk(spec) => {
                vec![Use { writes: !spec.read_only, ..Use::whole("bdev", &spec.bdev) }]
            }
        }
    }

    pub(crate) fn claim(&self) -> Option<Claim<'_>> {
        match self {
            Self::Bdev(spec) => spec.backend().claim(),
            Self::Blk(spec) => Some(Claim { key: "socket", path: &spec.socket, shared: false }),
        }
    }

    /// Whether the running resource can become `next` without being stopped.
    pub(super) fn can_become(&self, next: &Self, name: &Name) -> bool {
        matches!((self, next), (Self::Blk(now), Self::Blk(next)) if now.can_become(next, name))
    }
}
