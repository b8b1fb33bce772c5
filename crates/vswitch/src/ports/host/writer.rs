//! Frames to a TAP device or a packet socket, which the kernel copies from the sender's memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::sys;
use crate::{Offloads, Packet, Reason, Sink};

/// A descriptor that never blocks, and takes an offload header before each frame.
pub(super) struct Writer(pub(super) Arc<OwnedFd>);

impl Sink for Writer {
    fn offloads(&self) -> Offloads {
        Offloads::ALL
    }

    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        let slices = [&packet.offload().to_bytes()[..], packet.head()];
        sys::write_frame(&self.0, slices, packet.body()).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM) => Reason::Full,
                Some(libc::EIO | libc::ENETDOWN | libc::ENXIO | libc::EBADFD) => Reason::Down,
                Some(libc::EMSGSIZE) => Reason::TooBig,
                Some(libc::EINVAL) => Reason::BadOffload,
                _ => Reason::Broken,
            }
        })
    }
}
