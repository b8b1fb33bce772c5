//! What two daemons say to each other, as specified in `docs/formats.md`. Every later version must
//! understand what this one sends.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use engine::SocketIdentity;
use engine::topology::{Id, Name};

pub(super) const PROTOCOL: u32 = 1;

const MAGIC: [u8; 4] = *b"VHTU";

/// Linux passes no more descriptors at once.
const BATCH: usize = 253;

/// From the successor.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Progress {
    Hello { version: String, protocols: Vec<u32> },
    Prepared,
    Ready,
    Serving,
    Failed(String),
}

/// Its descriptors are the state directory's lock, the control socket, the lifeline if there is
/// one, and then each resource's socket and own.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Estate {
    pub(super) protocol: u32,
    pub(super) pid: u32,
    pub(super) state_dir: std::ffi::OsString,
    pub(super) control: SocketIdentity,
    #[serde(default)]
    pub(super) socket_dir: Option<std::ffi::OsString>,
    pub(super) has_lifeline: bool,
    pub(super) topology: Json,
    pub(super) demo: Vec<Key>,
    /// Those that run.
    pub(super) resources: Vec<Entry>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Entry {
    pub(super) id: Key,
    /// Whether it starts before the pause.
    pub(super) overlaps: bool,
    pub(super) socket: Option<SocketIdentity>,
    pub(super) facts: Json,
    pub(super) descriptors: usize,
}

/// Its bytes and descriptors are a [`virtio_devices::Handover`].
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Paused {
    pub(super) postscripts: Vec<(Key, Json)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Go {}

/// A resource's section and name.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Key(String, String);

impl Key {
    pub(super) fn of(id: &Id) -> Self {
        Self(id.section.key().into(), id.name.as_str().into())
    }

    pub(super) fn id(&self) -> io::Result<Id> {
        let id = crate::registry()
            .section(&self.0)
            .and_then(|section| Ok(section.id(&Name::new(&self.1)?)));
        id.map_err(|problem| io::Error::other(problem.to_string()))
    }
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    json: u32,
    bytes: u32,
    descriptors: u32,
}

pub(super) struct Parcel<T> {
    pub(super) message: T,
    pub(super) bytes: Vec<u8>,
    pub(super) fds: Vec<OwnedFd>,
}

pub(super) struct Wire(pub(super) UnixStream);

impl Wire {
    /// For each step of sending or receiving.
    pub(super) fn set_patience(&self, patience: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(patience))?;
        self.0.set_write_timeout(Some(patience))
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
        (&self.0).write_all(&[header.as_bytes(), &json, bytes].concat())?;
        fds.chunks(BATCH).try_for_each(|batch| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(batch));
            let send =
                || sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
            Ok(rustix::io::retry_on_intr(send).map(drop)?)
        })
    }

    pub(super) fn receive<T: DeserializeOwned>(&self) -> io::Result<Parcel<T>> {
        let mut header = Header::new_zeroed();
        (&self.0).read_exact(header.as_mut_bytes())?;
        if header.magic != MAGIC {
            return Err(io::Error::other("it does not speak the upgrade protocol"));
        }
        let (json, bytes, mut fds) = (self.read(header.json)?, self.read(header.bytes)?, vec![]);
        for left in (1..=header.descriptors as usize).rev().step_by(BATCH) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
            let slices = &mut [IoSliceMut::new(&mut byte)];
            let receive = || recvmsg(&self.0, slices, &mut control, RecvFlags::CMSG_CLOEXEC);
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
        Ok(Parcel { message: serde_json::from_slice(&json)?, bytes, fds })
    }

    fn read(&self, len: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match (&self.0).take(len.into()).read_to_end(&mut bytes)? == len as usize {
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
        let (a, b) = (Wire(a), Wire(b));
        for count in [0, 1, BATCH, BATCH + 1] {
            a.send(&count, b"bytes", &vec![a.0.as_fd(); count]).unwrap();
            let Parcel { message, bytes, fds } = b.receive::<usize>().unwrap();
            assert_eq!((message, &bytes[..], fds.len()), (count, &b"bytes"[..], count));
        }
    }

    #[test]
    fn what_version_1_sends_is_understood() {
        let estate = r#"{"protocol":1,"pid":7,"state_dir":{"Unix":[47,115]},"has_lifeline":true,
            "control":{"path":{"Unix":[47,99]},"device":1,"inode":2,"group":3},"topology":{},
            "demo":[["blk","a"]],"resources":[{"id":["bdev","b"],"overlaps":true,"socket":null,
            "facts":null,"descriptors":1}]}"#;
        let estate: Estate = serde_json::from_str(estate).unwrap();
        assert_eq!(estate.state_dir, "/s");
        assert_eq!(estate.resources[0].id.id().unwrap().to_string(), "bdev.b");
        let hello = Progress::Hello { version: "1".into(), protocols: vec![PROTOCOL] };
        let said = serde_json::to_string(&(hello, Progress::Ready, Go {})).unwrap();
        assert_eq!(said, r#"[{"hello":{"version":"1","protocols":[1]}},"ready",{}]"#);
    }
}
