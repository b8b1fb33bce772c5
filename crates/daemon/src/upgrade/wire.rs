//! Sends JSON, bytes and descriptors between two daemons, framed as `docs/formats.md` specifies.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"VHTU";

/// Linux passes no more descriptors at once.
const BATCH: usize = 253;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    json: u32,
    bytes: u32,
    descriptors: u32,
}

pub(super) struct Message<T> {
    pub(super) body: T,
    pub(super) bytes: Vec<u8>,
    pub(super) fds: Vec<OwnedFd>,
}

/// Any number of threads may send, and one may receive.
pub(super) struct Wire {
    socket: UnixStream,
    sending: Mutex<()>,
}

impl Wire {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, sending: Mutex::new(()) }
    }

    /// Ends every call that waits, and fails all later ones.
    pub(super) fn shut_down(&self) {
        // The peer may have hung up already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Limits each step of sending or receiving.
    pub(super) fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }

    pub(super) fn say(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(message, &[], &[])
    }

    pub(super) fn send(
        &self,
        message: &impl Serialize,
        bytes: &[u8],
        fds: &[BorrowedFd],
    ) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        let count = |len| u32::try_from(len).map_err(io::Error::other);
        let header = Header {
            magic: MAGIC,
            json: count(json.len())?,
            bytes: count(bytes.len())?,
            descriptors: count(fds.len())?,
        };
        let _sending = self.sending.lock();
        (&self.socket).write_all(&[header.as_bytes(), &json, bytes].concat())?;
        fds.chunks(BATCH).try_for_each(|batch| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(batch));
            let send =
                || sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
            Ok(rustix::io::retry_on_intr(send).map(drop)?)
        })
    }

    pub(super) fn receive<T: DeserializeOwned>(&self) -> io::Result<Message<T>> {
        let mut header = Header::new_zeroed();
        (&self.socket).read_exact(header.as_mut_bytes())?;
        if header.magic != MAGIC {
            return Err(io::Error::other("the program does not speak the upgrade protocol"));
        }
        let (json, bytes, mut fds) = (self.read(header.json)?, self.read(header.bytes)?, vec![]);
        for left in (1..=header.descriptors as usize).rev().step_by(BATCH) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
            let slices = &mut [IoSliceMut::new(&mut byte)];
            let receive = || recvmsg(&self.socket, slices, &mut control, RecvFlags::CMSG_CLOEXEC);
            rustix::io::retry_on_intr(receive)?;
            let wanted = fds.len() + left.min(BATCH);
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(batch) = message {
                    fds.extend(batch);
                }
            }
            if fds.len() != wanted {
                return Err(io::Error::other(
                    "descriptors were lost; raise the limit on open files",
                ));
            }
        }
        Ok(Message { body: serde_json::from_slice(&json)?, bytes, fds })
    }

    fn read(&self, len: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match (&self.socket).take(len.into()).read_to_end(&mut bytes)? == len as usize {
            true => Ok(bytes),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn more_descriptors_than_one_message_holds_arrive_whole() {
        let (a, b) = UnixStream::pair().unwrap();
        let (a, b) = (Wire::new(a), Wire::new(b));
        for count in [0, 1, BATCH, BATCH + 1] {
            a.send(&count, b"bytes", &vec![a.socket.as_fd(); count]).unwrap();
            let Message { body, bytes, fds } = b.receive::<usize>().unwrap();
            assert_eq!((body, &bytes[..], fds.len()), (count, &b"bytes"[..], count));
        }
    }
}
