//! Devices' clients, described to another process as records of bytes and descriptors.
//!
//! The layout is specified in `docs/formats.md`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kind of the record that names the device which the following records are about.
const DEVICE: u32 = 0x8000_0000;

/// One record of a [`Handover`]. Each front end gives the kinds of its records their meaning.
#[derive(Debug)]
pub struct HandoverRecord {
    /// What the record describes. The runtime keeps `0x8000_0000` for itself.
    pub kind: u32,
    /// The record's bytes.
    pub payload: Vec<u8>,
    /// The record's descriptors.
    pub fds: Vec<OwnedFd>,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    descriptors: u32,
    size: u32,
}

/// Clients' connections, with the memory and the rings that they have shared. Any later version of
/// this crate can [import](crate::Cores::import) it.
#[derive(Debug, Default)]
pub struct Handover {
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl Handover {
    /// Puts together what [`into_parts`](Self::into_parts) gave in another process.
    pub fn from_parts(bytes: Vec<u8>, fds: Vec<OwnedFd>) -> Self {
        Self { bytes, fds }
    }

    /// The handover's bytes and descriptors, to send over a Unix socket.
    pub fn into_parts(self) -> (Vec<u8>, Vec<OwnedFd>) {
        (self.bytes, self.fds)
    }

    pub(super) fn add_device(&mut self, name: &str, mut device: Self) {
        self.add(DEVICE, name.as_bytes());
        self.bytes.append(&mut device.bytes);
        self.fds.append(&mut device.fds);
    }

    pub(super) fn into_devices(self) -> Option<Vec<(String, Self)>> {
        let mut devices: Vec<(String, Self)> = Vec::new();
        for HandoverRecord { kind, payload, fds } in self.into_records()? {
            match kind {
                DEVICE => devices.push((String::from_utf8(payload).ok()?, Self::default())),
                _ => devices.last_mut()?.1.push(kind, &payload, fds),
            }
        }
        Some(devices)
    }

    /// Appends a record that has no descriptors.
    pub fn add(&mut self, kind: impl Into<u32>, payload: &[u8]) {
        self.push(kind.into(), payload, Vec::new());
    }

    /// Appends a record with duplicates of `fds`.
    pub fn add_with(
        &mut self,
        kind: impl Into<u32>,
        payload: &[u8],
        fds: impl IntoIterator<Item = impl AsFd>,
    ) -> io::Result<()> {
        let fds = fds.into_iter().map(|fd| fd.as_fd().try_clone_to_owned());
        self.push(kind.into(), payload, fds.collect::<io::Result<_>>()?);
        Ok(())
    }

    fn push(&mut self, kind: u32, payload: &[u8], mut fds: Vec<OwnedFd>) {
        let [descriptors, size] =
            [fds.len(), payload.len()].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        self.bytes.extend(Header { kind, descriptors, size }.as_bytes());
        self.bytes.extend(payload);
        self.fds.append(&mut fds);
    }

    /// The records in the order in which they were added, unless they are malformed.
    pub fn into_records(self) -> Option<Vec<HandoverRecord>> {
        let (mut rest, mut all_fds, mut records) = (&self.bytes[..], self.fds.into_iter(), vec![]);
        while !rest.is_empty() {
            let (Header { kind, descriptors, size }, after) =
                Header::read_from_prefix(rest).ok()?;
            let payload;
            (payload, rest) = after.split_at_checked(size as usize)?;
            let fds = (0..descriptors).map(|_| all_fds.next()).collect::<Option<_>>()?;
            records.push(HandoverRecord { kind, payload: payload.into(), fds });
        }
        Some(records)
    }
}
