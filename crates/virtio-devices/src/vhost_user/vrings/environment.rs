//! What a front end has shared for all of a device's rings.

use std::io;

use guest_mem::{DirtyLog, GuestAddr};
use vhost::vhost_user::message::{
    VhostUserVirtioFeatures, VhostUserVringAddr, VhostUserVringAddrFlags,
};
use virtq::{Areas, InflightRegion, Position, QueueConfig};

use crate::vhost_user::memory::{Log, Memory};

/// The features, memory and logs that all of a device's rings depend on.
#[derive(Default)]
pub(in crate::vhost_user) struct Environment {
    pub(in crate::vhost_user) features: u64,
    pub(in crate::vhost_user) memory: Memory,
    pub(in crate::vhost_user) dirty_log: Option<Log<DirtyLog>>,
    pub(in crate::vhost_user) inflight: Option<Log<InflightRegion>>,
}

impl Environment {
    pub(in crate::vhost_user) fn inflight(&self) -> Option<&InflightRegion> {
        self.inflight.as_ref().map(|inflight| &inflight.log)
    }

    pub(super) fn has(&self, feature: VhostUserVirtioFeatures) -> bool {
        self.features & feature.bits() != 0
    }

    /// Whether the front end has asked for a ring's writes to be logged, and not yet said where.
    pub(super) fn awaits_log(&self, ring: VhostUserVringAddr) -> bool {
        ring.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits() != 0
            && self.has(VhostUserVirtioFeatures::LOG_ALL)
            && self.dirty_log.is_none()
    }

    /// The dirty log, while writes are to be marked in it.
    pub(super) fn dirty_log(&self) -> Option<&DirtyLog> {
        let log = self.dirty_log.as_ref().filter(|_| self.has(VhostUserVirtioFeatures::LOG_ALL));
        log.map(|dirty| &dirty.log)
    }

    /// A ring, without its in-flight log.
    pub(super) fn config(
        &self,
        size: u16,
        addresses: VhostUserVringAddr,
        position: Option<Position>,
    ) -> io::Result<QueueConfig> {
        let [descriptors, driver, device] = areas(addresses, &self.memory)?;
        let config = QueueConfig::new(size, Areas::new(descriptors, driver, device), self.features);
        let config = position.into_iter().fold(config, QueueConfig::position);
        Ok(self.dirty_log().cloned().into_iter().fold(config, QueueConfig::dirty_log))
    }
}

pub(super) fn areas(addresses: VhostUserVringAddr, memory: &Memory) -> io::Result<[GuestAddr; 3]> {
    let locate = |address: u64| {
        let outside =
            || io::Error::other(format!("ring address {address:#x} is not in shared memory"));
        memory.guest_address(address).ok_or_else(outside)
    };
    Ok([locate(addresses.descriptor)?, locate(addresses.available)?, locate(addresses.used)?])
}
