//! What a host interface passes to the process that takes over, so that nothing is closed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::link::Link;
use super::xsk::Socket;
use super::{Driver, Interface, OpenError, packet, tap, xdp};
use crate::handover::pass;
use crate::{MAX_QUEUES, Port, Saved};

/// An interface that was opened by [`Interface::netdev`]. Descriptors are given by index.
#[derive(Debug, Deserialize, Serialize)]
pub struct NetdevState {
    name: String,
    ifindex: u32,
    /// Present with `AF_XDP`, and absent with a packet socket.
    xdp: Option<xdp::Settings>,
    why_not_xdp: Option<String>,
    queues: Vec<SavedQueue>,
    attachments: Vec<usize>,
}

#[derive(Debug, Deserialize, Serialize)]
struct SavedQueue {
    socket: usize,
    memfd: Option<usize>,
}

impl Interface {
    /// Whether another process can take over the interface while it is open here.
    pub fn can_be_adopted(&self) -> bool {
        self.can_be_adopted
    }

    /// The descriptors of the queues, if the interface is a TAP device.
    #[doc(hidden)]
    pub fn tap_queues(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().filter(|_| self.driver == Driver::Tap).map(|queue| queue.fd.as_fd())
    }

    /// Goes on with the [`tap_queues`](Self::tap_queues) of another process.
    #[doc(hidden)]
    pub fn adopt_tap(port: &Port, name: &str, fds: Vec<OwnedFd>) -> Result<Self, OpenError> {
        let queues = (0..MAX_QUEUES).zip(fds).map(|(n, fd)| tap::queue(port, n, fd)).collect();
        // The device may have been moved to another network namespace.
        let link = Link::find(name).or_else(|_| Link::with_index(name, 0))?;
        Ok(Self::new(Some(link), Driver::Tap, queues))
    }

    /// What another process needs for [`adopt_netdev`](Self::adopt_netdev).
    pub fn save_netdev(&self) -> io::Result<Saved<NetdevState>> {
        let link = self.link.as_ref().filter(|_| self.driver != Driver::Tap);
        let link = link.ok_or(io::ErrorKind::InvalidInput)?;
        let (mut fds, mut queues) = (Vec::new(), Vec::new());
        for queue in &self.queues {
            let socket = pass(&mut fds, &queue.fd)?;
            let memfd = queue.memfd.as_ref().map(|memfd| pass(&mut fds, memfd)).transpose()?;
            queues.push(SavedQueue { socket, memfd });
        }
        let attachments = self.attachments.iter().map(|fd| pass(&mut fds, fd));
        let state = NetdevState {
            name: link.text.clone(),
            ifindex: link.index,
            xdp: self.xdp,
            why_not_xdp: self.why_not_xdp.clone(),
            queues,
            attachments: attachments.collect::<io::Result<_>>()?,
        };
        Ok(Saved { state, fds })
    }

    /// Goes on with the sockets of another process. Nothing about the interface is changed, and
    /// this needs no privilege.
    pub fn adopt_netdev(port: &Port, saved: &Saved<NetdevState>) -> Result<Self, OpenError> {
        let state = &saved.state;
        let link = Link::with_index(&state.name, state.ifindex)?;
        let queue = |(number, queue): (u16, &SavedQueue)| {
            let fd = saved.fd(queue.socket)?;
            let Some(settings) = state.xdp else { return Ok(packet::queue(port, fd)) };
            let memfd = saved.fd(queue.memfd.ok_or(io::ErrorKind::InvalidData)?)?;
            Ok(xdp::queue(port, number, Socket::adopt(fd, memfd.into())?, settings))
        };
        let adopt = || {
            let queues =
                (0..MAX_QUEUES).zip(&state.queues).map(queue).collect::<io::Result<_>>()?;
            let attachments = state.attachments.iter().map(|&index| saved.fd(index));
            let driver = if state.xdp.is_some() { Driver::Xdp } else { Driver::Packet };
            Ok(Self {
                why_not_xdp: state.why_not_xdp.clone(),
                attachments: attachments.collect::<io::Result<_>>()?,
                xdp: state.xdp,
                ..Self::new(Some(link), driver, queues)
            })
        };
        let action = format!("taking over the interface {:?}", state.name);
        adopt().map_err(|cause| OpenError::Io { action, cause })
    }
}
