//! TAP devices (Linux's `Documentation/networking/tuntap.rst`).

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;

use super::rx_buffers::RxBuffers;
use super::sys::{self, BATCH, Ioctl, Name, Received};
use super::writer::Writer;
use super::{OpenError, Queue};
use crate::{Ingress, MAX_QUEUES, Offload, Port, Quota, Source};

const CLONE_DEVICE: &str = "/dev/net/tun";
const OFFLOADS: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;

pub(super) fn open(port: &Port, name: &str, queues: u16) -> Result<Vec<Queue>, OpenError> {
    if !(1..=MAX_QUEUES).contains(&queues) {
        return Err(OpenError::Queues(queues));
    }
    (0..queues).map(|number| Ok(queue(port, number, open_queue(name, queues)?))).collect()
}

pub(super) fn queue(port: &Port, number: u16, fd: OwnedFd) -> Queue {
    let fd = Arc::new(fd);
    let reader = fd.clone();
    Queue {
        source: Box::new(move || {
            Box::new(Reader { fd: reader.clone(), buffers: RxBuffers::new() })
        }),
        _sink: Box::new(port.attach(number, Writer(fd.clone()))),
        fd,
        memfd: None,
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the flags and the header's length are small")]
fn open_queue(text: &str, queues: u16) -> Result<OwnedFd, OpenError> {
    let name = Name::new(text)?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = options.open(CLONE_DEVICE).map_err(|cause| {
        let action = format!("opening {CLONE_DEVICE}");
        if cause.kind() != io::ErrorKind::PermissionDenied {
            return OpenError::Io { action, cause };
        }
        let remedy = "give it its usual mode with `chmod 0666`".into();
        OpenError::Privilege { action, privilege: "permission to read and write it", remedy }
    })?;
    let attach = |is_multiqueue: bool| {
        let mode = if is_multiqueue { libc::IFF_MULTI_QUEUE } else { 0 };
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | mode;
        sys::ioctl(&tap, Ioctl::SetTap, name, flags as u16)
    };
    // A device that exists is opened the way it was made.
    let attached = attach(queues > 1).or_else(|error| match error.kind() {
        io::ErrorKind::InvalidInput if queues == 1 => attach(true),
        _ => Err(error),
    });
    let action = format!("opening the TAP device {text:?}");
    let unsuitable = |cause: &str| OpenError::Unsuitable { name: text.into(), cause: cause.into() };
    let ready = attached.and_then(|_| sys::set_up_tap(&tap, Offload::BYTES as i32, OFFLOADS));
    ready.map(|()| tap.into()).map_err(|cause| match cause.kind() {
        io::ErrorKind::PermissionDenied => OpenError::Privilege {
            action,
            privilege: "CAP_NET_ADMIN",
            remedy: "grant it, or make the device beforehand with \
                     `ip tuntap add NAME mode tap multi_queue user USER`"
                .into(),
        },
        io::ErrorKind::InvalidInput => unsuitable(
            "exists and is no TAP device, or was made without multi_queue; choose another name",
        ),
        io::ErrorKind::ResourceBusy => OpenError::Busy(text.into()),
        _ => OpenError::Io { action, cause },
    })
}

/// Whether the descriptor's TAP device still exists.
pub(super) fn is_attached(tap: impl AsFd) -> bool {
    Name::new("any").is_ok_and(|name| sys::ioctl(tap, Ioctl::GetTap, name, 0_u16).is_ok())
}

struct Reader {
    fd: Arc<OwnedFd>,
    buffers: RxBuffers,
}

impl Source for Reader {
    fn pull(&mut self, ingress: &mut Ingress, mut quota: Quota, now: Instant) -> bool {
        let read = |slot: &mut [u8]| {
            let len = (quota.frames() > 0).then(|| rustix::io::read(&self.fd, slot))?.ok()?;
            quota.take(len);
            Some(Received { len, tag: None })
        };
        let received: ArrayVec<_, BATCH> = self.buffers.slots().map_while(read).collect();
        self.buffers.forward(&received, ingress, now);
        !received.is_empty()
    }

    fn needs_syscall(&self) -> bool {
        true
    }
}
