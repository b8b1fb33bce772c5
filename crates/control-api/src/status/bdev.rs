//! Bdevs in `status`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;

use super::{ArrayStatus, Details};
use crate::measure::{Measure, Reading};
use crate::{Custom, Table, measured};

measured! {
    /// A block device of any kind.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct BdevStatus {
        /// The bdev's capacity.
        pub size: Option<u64> => gauge("bdev_size_bytes"),
        /// The bdev's block size.
        pub block_size: Option<u32>,
        /// Whether the bdev refuses writes.
        pub read_only: bool,
        /// The bdev's file or server, or the names of its bases.
        pub source: Option<String>,
        /// The members that the bdev's kind adds.
        #[serde(flatten)]
        pub kind: BdevKindStatus => nested(),
    }
}

/// The members that a kind of bdev adds to [`BdevStatus`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum BdevKindStatus {
    /// The members of `kind = "crypt"`.
    Crypt(CryptStatus),
    /// The members of `kind = "file"`.
    File(FileStatus),
    /// The members of `kind = "lvol"`.
    Lvol(LvolStatus),
    /// The members of `kind = "nbd"`.
    Nbd(NbdStatus),
    /// The members of `kind = "pmem"`.
    Pmem(PmemStatus),
    /// The members of `kind = "raid"`.
    Raid(RaidStatus),
    /// The members of `kind = "rbd"`.
    Rbd(RbdStatus),
    /// The members of any other kind. The table of bdevs shows one named `health`.
    Custom(Custom),
}

impl Default for BdevKindStatus {
    fn default() -> Self {
        Self::Custom(Custom::default())
    }
}

/// The section fills in what all bdevs have.
impl From<BdevKindStatus> for Details {
    fn from(kind: BdevKindStatus) -> Self {
        BdevStatus { kind, ..BdevStatus::default() }.into()
    }
}

impl<'de> Deserialize<'de> for BdevKindStatus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut members = Table::deserialize(deserializer)?;
        let read = match members.shift_remove("kind").as_ref().and_then(Json::as_str) {
            Some("crypt") => Deserialize::deserialize(members).map(Self::Crypt),
            Some("file") => Deserialize::deserialize(members).map(Self::File),
            Some("lvol") => Deserialize::deserialize(members).map(Self::Lvol),
            Some("nbd") => Deserialize::deserialize(members).map(Self::Nbd),
            Some("pmem") => Deserialize::deserialize(members).map(Self::Pmem),
            Some("raid") => Deserialize::deserialize(members).map(Self::Raid),
            Some("rbd") => Deserialize::deserialize(members).map(Self::Rbd),
            _ => Ok(Self::Custom(members.into())),
        };
        read.map_err(D::Error::custom)
    }
}

impl Measure for BdevKindStatus {
    fn measure(&self, readings: &mut Vec<Reading>) {
        match self {
            Self::Lvol(lvol) => lvol.measure(readings),
            Self::Nbd(nbd) => nbd.measure(readings),
            Self::Pmem(pmem) => pmem.measure(readings),
            Self::Raid(raid) => raid.raid.iter().for_each(|array| array.measure(readings)),
            Self::Custom(custom) => custom.measure(readings),
            Self::Crypt(_) | Self::File(_) | Self::Rbd(_) => {}
        }
    }
}

/// An encrypted bdev.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct CryptStatus {
    /// `plain`, `luks1` or `luks2`.
    pub format: String,
    /// The UUID in the LUKS header.
    pub uuid: Option<String>,
    /// The cipher, as cryptsetup spells it.
    pub cipher: Option<String>,
    /// The bytes that are encrypted as one unit.
    pub sector_size: Option<u32>,
    /// Whether discards reach the base.
    pub discard: bool,
}

/// A raw file or block device.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileStatus {
    /// Whether the file's lock moves between hosts with the guest.
    pub migratable: bool,
    /// The file's lock: `held`, `released` or `awaited`.
    pub lock: Option<String>,
}

measured! {
    /// A volume or snapshot in a pool.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct LvolStatus {
        /// The pool's name.
        pub pool: String,
        /// The volume's name in the pool.
        pub volume: String,
        /// The volume's UUID.
        pub uuid: Option<String>,
        /// Space that the volume has taken from its pool.
        pub allocated: Option<u64> => gauge("bdev_allocated_bytes"),
        /// Whether all of the volume's space is reserved.
        pub thick: Option<bool>,
    }
}

measured! {
    /// An export of an NBD server.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct NbdStatus {
        /// `connected`, `disconnected` or `fenced`.
        pub health: String,
        /// Whether the bdev is connected to its NBD server.
        pub reachable: bool => gauge("bdev_reachable"),
        /// The connections that the bdev has made since it started.
        pub connections: Option<u64>,
        /// The bytes written that the server has not flushed.
        pub unflushed: Option<u64>,
    }
}

measured! {
    /// Persistent memory.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct PmemStatus {
        /// How writes are made durable.
        pub persistence: Option<String>,
        /// The memory's NUMA node.
        pub node: Option<u32>,
        /// Pages of the bdev's persistent memory that have faulted.
        pub bad_pages: Option<usize> => gauge("bdev_bad_pages"),
    }
}

/// A RAID array. Both members are null unless the array runs.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RaidStatus {
    /// A copy of [`ArrayStatus::health`].
    pub health: Option<String>,
    /// The array, as `raid status` reports it.
    pub raid: Option<Box<ArrayStatus>>,
}

/// An image in a Ceph cluster.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RbdStatus {
    /// A word for what is wrong with the image, if anything is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<String>,
}
