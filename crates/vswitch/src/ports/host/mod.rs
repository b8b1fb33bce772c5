//! Ports to the host and to the wire: TAP devices, and interfaces that exist already.

mod bpf;
mod handover;
mod link;
mod packet;
mod rx_buffers;
pub(crate) mod sys;
mod tap;
mod writer;
mod xdp;
mod xsk;

use std::any::Any;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

use executor::Local;

pub use self::handover::NetdevState;
use self::link::Link;
use crate::tunnel::Underlay;
use crate::{MAX_QUEUES, Port, RxPoller, Source};

/// Why an interface cannot be a port.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum OpenError {
    #[error(
        "{0:?} cannot name an interface; give 1 to 15 bytes with no space, slash, colon or percent sign"
    )]
    Name(String),
    #[error("a TAP device has 1 to {MAX_QUEUES} queues, not {0}")]
    Queues(u16),
    #[error("there is no interface {0:?}; `ip link` lists them")]
    Missing(String),
    #[error("{0:?} is not an Ethernet interface; choose another")]
    NotEthernet(String),
    #[error("{0:?} is open in another program; close it there, or choose another name")]
    Busy(String),
    #[error("{action} needs {privilege}; {remedy}")]
    #[non_exhaustive]
    Privilege { action: String, privilege: &'static str, remedy: String },
    #[error("{name:?} {cause}")]
    #[non_exhaustive]
    Unsuitable { name: String, cause: String },
    #[error("{action} failed: {cause}")]
    Io { action: String, cause: io::Error },
}

impl OpenError {
    /// Whether a later attempt may succeed with nothing changed in the port's settings.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::Busy(_) | Self::Io { .. })
    }

    /// Names the privilege if `cause` is a refusal.
    fn of(action: String, privilege: &'static str, cause: io::Error) -> Self {
        if cause.kind() != io::ErrorKind::PermissionDenied {
            return Self::Io { action, cause };
        }
        let remedy = "run as root, or grant it, as with systemd's AmbientCapabilities=".to_owned();
        Self::Privilege { action, privilege, remedy }
    }
}

/// How frames get to and from an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Driver {
    /// A TAP device, whose other end is the port.
    Tap,
    /// An `AF_PACKET` socket. The host's own stack sees the frames too.
    Packet,
    /// `AF_XDP` sockets. The host's own stack sees no frames.
    Xdp,
    /// No interface, but the socket that some tunnels share.
    Tunnels,
}

/// One of an interface's queues.
struct Queue {
    /// Signalled when frames come.
    fd: Arc<OwnedFd>,
    /// The memory that an `AF_XDP` socket shares with the kernel.
    memfd: Option<Arc<File>>,
    source: Box<dyn Fn() -> Box<dyn Source> + Send + Sync>,
    _sink: Box<dyn Any + Send + Sync>,
}

/// A host interface that receives a port's frames. The frames that it sends wait for its
/// [`poller`](Self::poller)s. Once it and they are dropped, the interface is as it was found.
pub struct Interface {
    link: Option<Link>,
    driver: Driver,
    why_not_xdp: Option<String>,
    queues: Vec<Queue>,
    /// Descriptors that keep the interface promiscuous and its XDP program attached.
    attachments: Vec<OwnedFd>,
    xdp: Option<xdp::Settings>,
    can_be_adopted: bool,
}

impl Interface {
    fn new(link: Option<Link>, driver: Driver, queues: Vec<Queue>) -> Self {
        let (why_not_xdp, attachments, xdp) = Default::default();
        Self { link, driver, why_not_xdp, queues, attachments, xdp, can_be_adopted: true }
    }

    /// Whether Linux would take `name` for an interface's, as it is.
    #[doc(hidden)]
    pub fn check_name(name: &str) -> Result<(), OpenError> {
        sys::Name::new(name).map(drop)
    }

    /// Opens the TAP device `name`, and makes it if there is none. It is set up, with `mtu` if there
    /// is one, as far as this process may.
    pub fn tap(port: &Port, name: &str, queues: u16, mtu: Option<u16>) -> Result<Self, OpenError> {
        let queues = tap::open(port, name, queues)?;
        let link = Link::find(name)?;
        link.prepare(mtu);
        Ok(Self::new(Some(link), Driver::Tap, queues))
    }

    /// Whether [`netdev`](Self::netdev) would find `name` and have the right to open it.
    #[doc(hidden)]
    pub fn check_netdev(name: &str) -> Result<(), OpenError> {
        packet::socket(&Link::find(name)?).map(drop)
    }

    /// Takes all frames of the interface `name`, by `driver`, or else by the best that works.
    pub fn netdev(port: &Port, name: &str, driver: Option<Driver>) -> Result<Self, OpenError> {
        let link = Link::find(name)?;
        let promiscuous = packet::promiscuous(&link)?;
        let xdp = match driver {
            None => Some(xdp::check(&link).and_then(|()| xdp::open(port, &link, false))),
            Some(Driver::Xdp) => Some(Ok(xdp::open(port, &link, true)?)),
            Some(Driver::Packet | Driver::Tap | Driver::Tunnels) => None,
        };
        Ok(match xdp.transpose() {
            Ok(Some(xdp::Opened { queues, program, settings, can_be_adopted })) => Self {
                attachments: vec![promiscuous, program],
                xdp: Some(settings),
                can_be_adopted,
                ..Self::new(Some(link), Driver::Xdp, queues)
            },
            other => {
                let queues = vec![packet::open(port, &link)?];
                Self {
                    why_not_xdp: other.err().map(|error| error.to_string()),
                    attachments: vec![promiscuous],
                    ..Self::new(Some(link), Driver::Packet, queues)
                }
            }
        })
    }

    /// Makes `underlay` pollable as an interface. Its frames go to their tunnels' ports, whichever
    /// port the [`poller`](Self::poller) is given, so that one should have no limits.
    pub fn tunnels(underlay: &Underlay) -> Self {
        let (fd, underlay) = (underlay.socket().clone(), underlay.clone());
        let source = Box::new(move || underlay.source());
        Self::new(
            None,
            Driver::Tunnels,
            vec![Queue { fd, memfd: None, source, _sink: Box::new(()) }],
        )
    }

    /// The driver in use.
    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Why `AF_XDP` was tried and is not in use.
    pub fn why_not_xdp(&self) -> Option<&str> {
        self.why_not_xdp.as_deref()
    }

    /// Why the interface carries no frames, if it does not.
    pub fn why_down(&self) -> Option<String> {
        let link = self.link.as_ref()?;
        match link.why_down() {
            // A TAP device goes on working in whichever namespace it is moved to.
            Some(_) if link.is_gone() && !self.is_gone() => None,
            why => why,
        }
    }

    /// Whether the interface has been deleted. One of the same name must be opened anew.
    pub fn is_gone(&self) -> bool {
        match (self.driver, self.queues.first()) {
            (Driver::Tap, Some(queue)) => !tap::is_attached(&*queue.fd),
            _ => self.link.as_ref().is_some_and(Link::is_gone),
        }
    }

    /// How many queues the interface has.
    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// The poller of the `nth` queue, which `waker` wakes. Run one at a time for each.
    pub fn poller(
        &self,
        nth: usize,
        port: &Port,
        local: &Local,
        waker: &Waker,
    ) -> io::Result<RxPoller<Box<dyn Source>>> {
        let (number, queue) =
            u16::try_from(nth).ok().zip(self.queues.get(nth)).ok_or(io::ErrorKind::NotFound)?;
        let signal: Box<dyn AsFd> = Box::new(queue.fd.clone());
        RxPoller::new((queue.source)(), port.ingress(number), Some(signal), local, waker)
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Interface");
        out.field("link", &self.link).field("driver", &self.driver).finish_non_exhaustive()
    }
}
