//! The top-level tables of a topology.

use control_api::{Section, SectionInfo};

/// `[bdev.NAME]`.
pub const BDEV: Section = Section::new(&SectionInfo {
    key: "bdev",
    about: "A block device of any kind",
    rank: 10,
    is_device: false,
    stores_data: true,
});

/// `[pool.NAME]`.
pub const POOL: Section = Section::new(&SectionInfo {
    key: "pool",
    about: "A pool of volumes",
    rank: 20,
    is_device: false,
    stores_data: true,
});

/// `[limit.NAME]`.
pub const LIMIT: Section = Section::new(&SectionInfo {
    key: "limit",
    about: "Rates that a group of disks shares",
    rank: 30,
    is_device: false,
    stores_data: false,
});

/// `[blk.NAME]`.
pub const BLK: Section = Section::new(&SectionInfo {
    key: "blk",
    about: "A virtio-blk device",
    rank: 40,
    is_device: true,
    stores_data: false,
});

/// `[scsi.NAME]`.
pub const SCSI: Section = Section::new(&SectionInfo {
    key: "scsi",
    about: "A virtio-scsi controller",
    rank: 50,
    is_device: true,
    stores_data: false,
});

/// `[export.NAME]`.
pub const EXPORT: Section = Section::new(&SectionInfo {
    key: "export",
    about: "An NBD server of a bdev, or of a pool's snapshots",
    rank: 60,
    is_device: true,
    stores_data: false,
});

/// `[sriov.NAME]`.
pub const SRIOV: Section = Section::new(&SectionInfo {
    key: "sriov",
    about: "The virtual functions of a network card, named by its interface",
    rank: 70,
    is_device: false,
    stores_data: false,
});

/// `[switch.NAME]`.
pub const SWITCH: Section = Section::new(&SectionInfo {
    key: "switch",
    about: "An Ethernet switch",
    rank: 80,
    is_device: false,
    stores_data: false,
});

/// `[port.NAME]`.
pub const PORT: Section = Section::new(&SectionInfo {
    key: "port",
    about: "A switch's port of any kind",
    rank: 90,
    is_device: true,
    stores_data: false,
});
