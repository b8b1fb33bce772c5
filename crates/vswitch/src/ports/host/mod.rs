//! Ports to the host and to the wire: TAP devices, and interfaces that exist already.

mod bpf;
mod inbox;
mod link;
mod packet;
pub(crate) mod sys;
mod tap;
mod writer;
mod xdp;
mod xsk;

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

use executor::Local;

use self::link::Link;
use crate::tunnel::Underlay;
use crate::{MAX_QUEUES, Port, Pump, Source};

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
    /// It is a TAP device, and we are its wire.
    Tap,
    /// An `AF_PACKET` socket. The host's own stack sees the frames too.
    Packet,
    /// `AF_XDP` sockets. The host's own stack sees no frames.
    Xdp,
    /// It is no interface, but the socket of some tunnels.
    Tunnels,
}

/// One of an interface's queues.
struct Queue {
    /// Signalled when frames come.
    fd: Arc<OwnedFd>,
    source: Box<dyn Fn() -> Box<dyn Source> + Send + Sync>,
    _sink: Box<dyn Any + Send + Sync>,
}

/// A host interface that receives a port's frames. Those that it sends wait for its
/// [`pump`](Self::pump)s. Once it and they are dropped, the interface is as it was found.
pub struct Interface {
    link: Option<Link>,
    driver: Driver,
    why_not_xdp: Option<String>,
    queues: Vec<Queue>,
    /// What has effect for as long as it is open.
    _held: Vec<OwnedFd>,
}

impl Interface {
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
        let link = Some(link);
        Ok(Self { link, driver: Driver::Tap, why_not_xdp: None, queues, _held: Vec::new() })
    }

    /// Goes on with the [`tap_queues`](Self::tap_queues) of another process.
    #[doc(hidden)]
    pub fn adopt_tap(port: &Port, name: &str, fds: Vec<OwnedFd>) -> Result<Self, OpenError> {
        let queues = (0..MAX_QUEUES).zip(fds).map(|(n, fd)| tap::queue(port, n, fd)).collect();
        let link = Some(Link::find(name).or_else(|_| Link::elsewhere(name))?);
        Ok(Self { link, driver: Driver::Tap, why_not_xdp: None, queues, _held: Vec::new() })
    }

    /// The descriptors of its queues, if it is a TAP device.
    #[doc(hidden)]
    pub fn tap_queues(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().filter(|_| self.driver == Driver::Tap).map(|queue| queue.fd.as_fd())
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
        let (driver, why_not_xdp, queues, _held) = match xdp.transpose() {
            Ok(Some((queues, program))) => (Driver::Xdp, None, queues, vec![promiscuous, program]),
            other => {
                let why = other.err().map(|error| error.to_string());
                (Driver::Packet, why, vec![packet::open(port, &link)?], vec![promiscuous])
            }
        };
        Ok(Self { link: Some(link), driver, why_not_xdp, queues, _held })
    }

    /// What polls `underlay`. Its frames go to their tunnels' ports, whichever port the
    /// [`pump`](Self::pump) is given, so that one should have no limits.
    pub fn tunnels(underlay: &Underlay) -> Self {
        let (fd, underlay) = (underlay.socket().clone(), underlay.clone());
        let queues =
            vec![Queue { fd, source: Box::new(move || underlay.source()), _sink: Box::new(()) }];
        Self { link: None, driver: Driver::Tunnels, why_not_xdp: None, queues, _held: Vec::new() }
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

    /// How many queues it has.
    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// What polls the `nth` queue, for the poller that `waker` wakes. Run one at a time for each.
    pub fn pump(
        &self,
        nth: usize,
        port: &Port,
        local: &Local,
        waker: &Waker,
    ) -> io::Result<Pump<Box<dyn Source>>> {
        let (number, queue) =
            u16::try_from(nth).ok().zip(self.queues.get(nth)).ok_or(io::ErrorKind::NotFound)?;
        let signal: Box<dyn AsFd> = Box::new(queue.fd.clone());
        Pump::new((queue.source)(), port.ingress(number), Some(signal), local, waker)
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Interface");
        out.field("link", &self.link).field("driver", &self.driver).finish_non_exhaustive()
    }
}
