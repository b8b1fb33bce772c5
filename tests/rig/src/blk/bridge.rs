//! Lets libblkio reach a back end without `CONFIGURE_MEM_SLOTS`, by turning each
//! `ADD_MEM_REG` into a `SET_MEM_TABLE` of all the regions so far.
//!
//! Only set-up messages pass through here. Rings, buffers and eventfds are shared
//! directly, so timings are unaffected. The numbers are from QEMU's
//! `docs/interop/vhost-user.rst`.

use std::io::{IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tempfile::TempDir;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

const GET_FEATURES: u32 = 1;
const SET_MEM_TABLE: u32 = 5;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_PROTOCOL_FEATURES: u32 = 16;
const GET_MAX_MEM_SLOTS: u32 = 36;
const ADD_MEM_REG: u32 = 37;

const VERSION_1: u32 = 1;
const REPLY: u32 = 1 << 2;
const NEED_REPLY: u32 = 1 << 3;

const CONFIGURE_MEM_SLOTS: u64 = 1 << 15;
const MAX_REGIONS: usize = 8;
/// The padding that precedes the region in `ADD_MEM_REG`.
const REGION_PADDING: usize = 8;

/// A socket that accepts one connection and relays it. The relay outlives this
/// handle, and ends when the front end hangs up.
pub(super) struct Bridge(TempDir);

impl Bridge {
    pub(super) fn to(back_end: &Path) -> Result<Self> {
        let back = UnixStream::connect(back_end)?;
        let bridge = Self(crate::scratch_dir()?);
        let listener = UnixListener::bind(bridge.socket())?;
        // On an error both sockets close, and libblkio reports that.
        std::thread::spawn(move || relay(&listener.accept()?.0, &back));
        Ok(bridge)
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.0.path().join("bridge.sock")
    }
}

fn relay(front: &UnixStream, back: &UnixStream) -> Result<()> {
    let (mut regions, mut region_fds) = (Vec::new(), Vec::new());
    loop {
        let (mut message, fds) = Message::receive(front)?;
        let Message { request, flags, .. } = message;
        match request {
            GET_MAX_MEM_SLOTS => {
                let body = (MAX_REGIONS as u64).to_ne_bytes().into();
                Message { request, flags: VERSION_1 | REPLY, body }.send(front, &[])?;
                continue;
            }
            ADD_MEM_REG => {
                regions.extend_from_slice(&message.body[REGION_PADDING..]);
                region_fds.extend(fds);
                let count_and_padding = [region_fds.len().try_into()?, 0].map(u32::to_ne_bytes);
                let body = [count_and_padding.as_flattened(), &regions].concat();
                Message { request: SET_MEM_TABLE, flags, body }.send(back, &region_fds)?;
            }
            SET_PROTOCOL_FEATURES => {
                message.edit_features(|features| features & !CONFIGURE_MEM_SLOTS)?;
                message.send(back, &fds)?;
            }
            _ => message.send(back, &fds)?,
        }
        // libblkio sets NEED_REPLY on everything that follows these two.
        if flags & NEED_REPLY != 0 || matches!(request, GET_FEATURES | GET_PROTOCOL_FEATURES) {
            let mut reply = Message { request, ..Message::receive(back)?.0 };
            if request == GET_PROTOCOL_FEATURES {
                reply.edit_features(|features| features | CONFIGURE_MEM_SLOTS)?;
            }
            reply.send(front, &[])?;
        }
    }
}

struct Message {
    request: u32,
    flags: u32,
    body: Vec<u8>,
}

impl Message {
    fn receive(mut socket: &UnixStream) -> Result<(Self, Vec<OwnedFd>)> {
        let mut header = [[0; 4]; 3];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_REGIONS))];
        let mut controls = RecvAncillaryBuffer::new(&mut space);
        let mut slices = [IoSliceMut::new(header.as_flattened_mut())];
        let received = recvmsg(socket, &mut slices, &mut controls, RecvFlags::CMSG_CLOEXEC)?;
        let mut fds = Vec::new();
        for control in controls.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = control {
                fds.extend(rights);
            }
        }
        let got = received.bytes;
        socket.read_exact(&mut header.as_flattened_mut()[got..])?;

        let [request, flags, size] = header.map(u32::from_ne_bytes);
        let mut body = vec![0; size as usize];
        socket.read_exact(&mut body)?;
        Ok((Self { request, flags, body }, fds))
    }

    fn send(&self, socket: &UnixStream, fds: &[OwnedFd]) -> Result<()> {
        let header = [self.request, self.flags, self.body.len().try_into()?].map(u32::to_ne_bytes);
        let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        socket.send_with_fds(&[header.as_flattened(), &self.body], &fds)?;
        Ok(())
    }

    fn edit_features(&mut self, edit: impl Fn(u64) -> u64) -> Result<()> {
        let features = u64::from_ne_bytes(self.body.as_slice().try_into()?);
        self.body = edit(features).to_ne_bytes().into();
        Ok(())
    }
}
