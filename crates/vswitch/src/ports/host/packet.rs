//! An existing interface, by a packet socket (`packet(7)`). It works on any, and keeps offloads.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::link::Link;
use super::rx_buffers::RxBuffers;
use super::sys::{self, BATCH};
use super::writer::Writer;
use super::{OpenError, Queue};
use crate::{Ingress, Port, Quota, Reason, Source};

/// Room for some dozens of TSO frames, or a few thousand small ones.
const BUFFER_BYTES: usize = 2 << 20;

fn failure(link: &Link, cause: impl Into<io::Error>) -> OpenError {
    OpenError::of(format!("opening the interface {:?}", link.text), "CAP_NET_RAW", cause.into())
}

/// A packet socket, which receives nothing until it is bound.
pub(super) fn socket(link: &Link) -> Result<OwnedFd, OpenError> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None).map_err(|e| failure(link, e))
}

/// Has the interface take frames for any address, while the descriptor is open.
pub(super) fn promiscuous(link: &Link) -> Result<OwnedFd, OpenError> {
    let socket = socket(link)?;
    sys::make_promiscuous(&socket, link.index).map_err(|cause| failure(link, cause))?;
    Ok(socket)
}

pub(super) fn open(port: &Port, link: &Link) -> Result<Queue, OpenError> {
    let fd = socket(link)?;
    // Going over the system's limit takes CAP_NET_ADMIN, and smaller buffers still work.
    let _ = sockopt::set_socket_recv_buffer_size_force(&fd, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&fd, BUFFER_BYTES));
    let _ = sockopt::set_socket_send_buffer_size_force(&fd, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&fd, BUFFER_BYTES));
    [libc::PACKET_VNET_HDR, libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING]
        .into_iter()
        .try_for_each(|option| sys::enable_packet_option(&fd, option))
        .and_then(|()| sys::bind_packet(&fd, link.index))
        .map_err(|cause| failure(link, cause))?;
    Ok(queue(port, fd))
}

pub(super) fn queue(port: &Port, fd: OwnedFd) -> Queue {
    let fd = Arc::new(fd);
    let reader = fd.clone();
    Queue {
        source: Box::new(move || {
            Box::new(Reader { fd: reader.clone(), buffers: RxBuffers::new() })
        }),
        _sink: Box::new(port.attach(0, Writer(fd.clone()))),
        fd,
        memfd: None,
    }
}

struct Reader {
    fd: Arc<OwnedFd>,
    buffers: RxBuffers,
}

impl Source for Reader {
    fn pull(&mut self, ingress: &mut Ingress, quota: Quota, now: Instant) -> bool {
        let wanted = quota.frames().min(BATCH);
        match sys::receive_frames(&self.fd, self.buffers.slots().take(wanted)) {
            Ok(received) => {
                self.buffers.forward(&received, ingress, now);
                if received.len() == wanted
                    && let Ok(drops @ 1..) = sys::packet_drops(&self.fd)
                {
                    ingress.count_drops(Reason::Overrun, drops.into());
                }
                !received.is_empty()
            }
            // The kernel has dropped a frame whose offload no header can express.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                ingress.count_drops(Reason::BadOffload, 1);
                true
            }
            // The kernel reports this error once, and frames may wait behind it.
            Err(error) => error.kind() == io::ErrorKind::NetworkDown,
        }
    }

    fn needs_syscall(&self) -> bool {
        true
    }
}
