//! Messages and their descriptors on a stream socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use executor::{Local, Watch};
use futures_lite::future::{or, pending};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE, VhostUserHeaderFlag};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::Error;
use super::handover::{Handover, request};
use crate::report::Report;

const VERSION: u32 = 1;

/// A front end that leaves a message unfinished for this long is reported.
const STALL: Duration = Duration::from_secs(1);

/// "Message Specification: Header". Like all of the protocol, it is in the host's byte order.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    request: u32,
    flags: u32,
    size: u32,
}

impl Header {
    /// The header of a request that has no payload and wants no reply.
    pub(super) fn request(request: u32) -> Self {
        Self { request, flags: VERSION, size: 0 }
    }
}

/// A whole message, not yet decoded.
#[derive(Debug)]
pub(super) struct Frame {
    pub(super) request: u32,
    pub(super) needs_reply: bool,
    pub(super) payload: Vec<u8>,
    pub(super) fds: Vec<OwnedFd>,
}

#[derive(Debug, Default)]
pub(super) struct Reply {
    pub(super) payload: Vec<u8>,
    pub(super) fd: Option<OwnedFd>,
}

impl Reply {
    pub(super) fn bytes(payload: &[u8]) -> Self {
        Self { payload: payload.into(), fd: None }
    }

    pub(super) fn number(value: u64) -> Self {
        Self::bytes(value.as_bytes())
    }
}

pub(super) struct Connection {
    socket: Watch<UnixStream>,
    local: Local,
    /// The bytes of the next message that have arrived.
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl Connection {
    pub(super) fn new(local: &Local, socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: Watch::socket(local, socket)?,
            local: local.clone(),
            bytes: Vec::new(),
            fds: Vec::new(),
        })
    }

    /// Goes on where [`export`](Self::export) left off.
    pub(super) fn import(local: &Local, mut record: Frame) -> io::Result<Self> {
        let overruns = |bytes| match Header::read_from_prefix(bytes) {
            Ok((header, payload)) => payload.len() > header.size as usize,
            Err(_) => false,
        };
        let is_sound = record.request == request::CONNECTION && !overruns(&record.payload);
        let socket = record.fds.pop().filter(|_| is_sound).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { bytes: record.payload, fds: record.fds, ..Self::new(local, socket.into())? })
    }

    pub(super) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        let fds = self.fds.iter().map(AsFd::as_fd).chain([self.socket.as_fd()]);
        handover.add_with(request::CONNECTION, &self.bytes, fds)
    }

    /// The next message, or `None` once the peer has left. Cancelling this loses nothing.
    pub(super) async fn receive(&mut self, report: &Report) -> Result<Option<Frame>, Error> {
        loop {
            // Never more than this message, so that the next one's descriptors stay with it.
            let missing = match Header::read_from_prefix(&self.bytes) {
                Err(_) => size_of::<Header>() - self.bytes.len(),
                Ok((header, payload)) => match payload_size(header)? - payload.len() {
                    0 => {
                        let payload = payload.to_vec();
                        self.bytes.clear();
                        let needs_reply =
                            header.flags & VhostUserHeaderFlag::NEED_REPLY.bits() != 0;
                        let fds = mem::take(&mut self.fds);
                        return Ok(Some(Frame {
                            request: header.request,
                            needs_reply,
                            payload,
                            fds,
                        }));
                    }
                    missing => missing,
                },
            };
            let what = (!self.bytes.is_empty()).then_some("in the middle of a message");
            let stall = report_stall(self.local.clone(), report, what);
            if or(self.read(missing), stall).await? == 0 {
                return if self.bytes.is_empty() { Ok(None) } else { Err(Error::Incomplete) };
            }
        }
    }

    pub(super) async fn send(
        &self,
        request: u32,
        reply: Reply,
        report: &Report,
    ) -> Result<(), Error> {
        let size = u32::try_from(reply.payload.len()).unwrap_or(u32::MAX);
        let header = Header { request, flags: VERSION | VhostUserHeaderFlag::REPLY.bits(), size };
        let bytes = [header.as_bytes(), &reply.payload].concat();
        let mut sent = 0;
        while sent < bytes.len() {
            let fds: Vec<_> = reply.fd.iter().filter(|_| sent == 0).map(AsFd::as_fd).collect();
            let attempt = |socket: &UnixStream| {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if !fds.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(&fds));
                }
                Ok(sendmsg(
                    socket,
                    &[IoSlice::new(&bytes[sent..])],
                    &mut control,
                    SendFlags::NOSIGNAL,
                )?)
            };
            let stall = report_stall(self.local.clone(), report, Some("with its replies unread"));
            sent += or(self.socket.retry(attempt), stall).await.map_err(Error::Socket)?;
        }
        Ok(())
    }

    /// Appends up to `len` bytes, and returns how many came.
    async fn read(&mut self, len: usize) -> Result<usize, Error> {
        let attempt = |socket: &UnixStream| {
            let mut buffer = vec![0; len];
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let slices = &mut [IoSliceMut::new(&mut buffer)];
            let received = recvmsg(socket, slices, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    self.fds.extend(fds);
                }
            }
            self.bytes.extend(&buffer[..received.bytes]);
            Ok(received)
        };
        match self.socket.retry(attempt).await {
            Ok(received) if received.flags.contains(ReturnFlags::CTRUNC) => {
                Err(Error::DescriptorsLost)
            }
            Ok(_) if self.fds.len() > MAX_ATTACHED_FD_ENTRIES => Err(Error::DescriptorsLost),
            Ok(received) => Ok(received.bytes),
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(0),
            Err(error) => Err(Error::Socket(error)),
        }
    }
}

/// Reports a front end that stalls, and never ends. With `how` as `None`, it reports nothing.
async fn report_stall<T>(local: Local, report: &Report, how: Option<&str>) -> T {
    if let Some(how) = how {
        local.sleep(STALL).await;
        report.error(format_args!("the VMM has stalled {how}"));
    }
    pending().await
}

fn payload_size(header: Header) -> Result<usize, Error> {
    let size = header.size as usize;
    if header.flags & VhostUserHeaderFlag::VERSION.bits() != VERSION {
        Err(Error::Version(header.flags))
    } else if size > MAX_MSG_SIZE {
        Err(Error::Oversized(header.size))
    } else {
        Ok(size)
    }
}
