//! Front ends, described to another process by the messages that would set them up again.
//!
//! The layout is specified in `docs/formats.md`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connection::Frame;

/// Requests of our own, for what no front end says.
pub(super) mod request {
    /// The name of the device that the following records are about.
    pub(in crate::vhost_user) const DEVICE: u32 = 0x8000_0000;
    /// The socket, and what has come of its next message. It is a device's first record.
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

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    request: u32,
    descriptors: u32,
    size: u32,
}

/// VMMs' connections, with the memory and the rings that they have shared. Any later version of
/// this crate can [import](crate::Cores::import) it.
#[derive(Debug, Default)]
pub struct Handover {
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl Handover {
    /// From what [`into_parts`](Self::into_parts) gave in another process.
    pub fn from_parts(bytes: Vec<u8>, fds: Vec<OwnedFd>) -> Self {
        Self { bytes, fds }
    }

    /// Its bytes and its descriptors, to send over a Unix socket.
    pub fn into_parts(self) -> (Vec<u8>, Vec<OwnedFd>) {
        (self.bytes, self.fds)
    }

    pub(crate) fn add_device(&mut self, name: &str, mut device: Self) {
        self.add(request::DEVICE, name.as_bytes());
        self.bytes.append(&mut device.bytes);
        self.fds.append(&mut device.fds);
    }

    pub(crate) fn into_devices(self) -> Option<Vec<(String, Self)>> {
        let mut devices: Vec<(String, Self)> = Vec::new();
        for Frame { request, payload, fds, .. } in self.into_frames()? {
            match request {
                request::DEVICE => {
                    devices.push((String::from_utf8(payload).ok()?, Self::default()))
                }
                _ => devices.last_mut()?.1.push(request, &payload, fds),
            }
        }
        Some(devices)
    }

    pub(super) fn add(&mut self, request: impl Into<u32>, payload: &[u8]) {
        self.push(request.into(), payload, Vec::new());
    }

    pub(super) fn add_with(
        &mut self,
        request: impl Into<u32>,
        payload: &[u8],
        fds: impl IntoIterator<Item = impl AsFd>,
    ) -> io::Result<()> {
        let fds = fds.into_iter().map(|fd| fd.as_fd().try_clone_to_owned());
        self.push(request.into(), payload, fds.collect::<io::Result<_>>()?);
        Ok(())
    }

    fn push(&mut self, request: u32, payload: &[u8], mut fds: Vec<OwnedFd>) {
        let [descriptors, size] =
            [fds.len(), payload.len()].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        self.bytes.extend(Header { request, descriptors, size }.as_bytes());
        self.bytes.extend(payload);
        self.fds.append(&mut fds);
    }

    pub(super) fn into_frames(self) -> Option<Vec<Frame>> {
        let (mut rest, mut all_fds, mut frames) = (&self.bytes[..], self.fds.into_iter(), vec![]);
        while !rest.is_empty() {
            let (Header { request, descriptors, size }, after) =
                Header::read_from_prefix(rest).ok()?;
            let payload;
            (payload, rest) = after.split_at_checked(size as usize)?;
            let fds = (0..descriptors).map(|_| all_fds.next()).collect::<Option<_>>()?;
            frames.push(Frame { request, needs_reply: false, payload: payload.into(), fds });
        }
        Some(frames)
    }
}
