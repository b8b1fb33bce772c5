//! Front ends, described to another process by the messages that would set them up again.
//!
//! The layout is specified in `docs/formats.md`.

pub(super) use queue_runtime::Handover;
use queue_runtime::HandoverRecord;

use super::connection::Frame;

/// Requests of our own, for what no front end says.
pub(super) mod request {
    /// No request of the protocol has this number or a higher one.
    pub(in crate::vhost_user) const FIRST: u32 = 0x8000_0000;
    /// The socket, and the part of its next message that has arrived. It is a device's first record.
    pub(in crate::vhost_user) const CONNECTION: u32 = 0x8000_0001;
    /// A ring whose in-flight log no longer counts.
    pub(in crate::vhost_user) const STALE_LOG: u32 = 0x8000_0002;
    /// What the driver has configured, and which disks it has.
    pub(in crate::vhost_user) const DRIVER: u32 = 0x8000_0003;
    /// The front end has read the configuration space since it last changed.
    pub(in crate::vhost_user) const CONFIG_IS_READ: u32 = 0x8000_0004;
    /// The guest has arrived, and has not left.
    pub(in crate::vhost_user) const RESIDENT: u32 = 0x8000_0005;
    /// The dirty log may have marks that the front end will not read.
    pub(in crate::vhost_user) const ABANDONED_LOG: u32 = 0x8000_0006;
}

/// The messages that describe one device's front end, unless they are malformed.
pub(super) fn frames(handover: Handover) -> Option<Vec<Frame>> {
    let frame = |HandoverRecord { kind, payload, fds }| Frame {
        request: kind,
        needs_reply: false,
        payload,
        fds,
    };
    Some(handover.into_records()?.into_iter().map(frame).collect())
}
