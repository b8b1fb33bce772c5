//! Disks, exports and their limits in `status`.

use serde::{Deserialize, Serialize};

use crate::measure::{Measure, Reading};
use crate::{Table, measured};

measured! {
    /// The socket and VMM of a vhost-user device.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct Attachment {
        /// The socket's path.
        pub socket: String,
        /// The daemon's end of the socket: `server` or `client`.
        pub mode: String,
        /// Whether a VMM is attached to the device.
        pub connected: bool => gauge("device_connected").shared(),
        /// The virtio features that the guest has accepted.
        pub features: u64,
        /// The queues that the guest has started.
        pub queues: Vec<QueueStatus>,
        /// The latest fault of a VMM.
        pub last_error: Option<String>,
    }
}

/// A virtqueue.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct QueueStatus {
    /// The queue's number in its device.
    pub index: u16,
    /// The descriptors in the queue's ring.
    pub size: u16,
    /// Whether the ring is packed, and not split.
    pub packed: bool,
    /// The core that serves the queue.
    pub cpu: Option<usize>,
    /// Why the queue has stopped.
    pub error: Option<String>,
}

measured! {
    /// A virtio-blk device.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct BlkStatus {
        /// The bdev that the device serves.
        pub bdev: String,
        /// The serial number that the guest sees.
        pub serial: String,
        /// Whether the device refuses writes.
        pub read_only: bool,
        /// The `limit` key, as the topology spells it.
        pub limit: Table,
        /// The device's socket and VMM.
        #[serde(flatten)]
        pub attachment: Attachment => nested(),
    }
}

measured! {
    /// A virtio-scsi controller.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct ScsiStatus {
        /// The controller's disks, in the order of their addresses.
        pub luns: Vec<LunStatus>,
        /// The controller's socket and VMM.
        #[serde(flatten)]
        pub attachment: Attachment => nested(),
    }
}

/// A disk of a SCSI controller.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct LunStatus {
    /// The disk's target.
    pub target: u8,
    /// The disk's number in its target.
    pub lun: u16,
    /// The bdev that the disk serves.
    pub bdev: String,
    /// Whether the guest sees the disk. It does not while the bdev has failed.
    pub present: bool,
    /// The serial number that the guest sees.
    pub serial: String,
    /// The disk's World Wide Name, in hexadecimal.
    pub wwn: String,
    /// Whether the disk refuses writes.
    pub read_only: bool,
    /// The `limit` key, as the topology spells it.
    pub limit: Table,
}

measured! {
    /// An NBD export.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct ExportStatus {
        /// The bdev or the snapshots that the export offers.
        pub source: String,
        /// The export's socket path or TCP address.
        pub address: String,
        /// Whether clients must use TLS.
        pub tls: bool,
        /// Whether the export refuses writes.
        pub read_only: bool,
        /// NBD clients that are connected to the export.
        pub connections: usize => gauge("export_connections"),
        /// The connections that are on a core.
        #[serde(default)]
        pub queues: Vec<ExportQueueStatus>,
        /// The `limit` key, as the topology spells it.
        #[serde(default)]
        pub limit: Table,
        /// The latest fault of a client.
        pub last_error: Option<String>,
    }
}

/// A connection to an NBD export.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ExportQueueStatus {
    /// The connection's number in its export.
    pub index: u16,
    /// The core that serves the connection.
    pub cpu: usize,
}

/// Rates that a group of disks shares.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct LimitStatus {
    /// The group's keys, as the topology spells them.
    pub rates: Table,
}

impl Measure for LimitStatus {
    fn measure(&self, _: &mut Vec<Reading>) {}
}
