//! The sockets by which tunnels reach the network.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

use super::receive::{Demux, Receiver};
use super::table::TunnelTable;
use super::{TunnelError, sys};
use crate::{Port, Source};

/// Room for a few milliseconds of traffic.
const BUFFER_BYTES: usize = 4 << 20;

/// The protocol that an [`Underlay`] carries, and at which of this host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binding {
    /// Plain VXLAN.
    Vxlan(SocketAddr),
    /// ESP in UDP (RFC 3948).
    EspInUdp(SocketAddr),
    /// ESP as IP's protocol 50, which needs `CAP_NET_RAW`.
    Esp(IpAddr),
}

impl Binding {
    pub(super) fn address(self) -> SocketAddr {
        match self {
            Self::Vxlan(address) | Self::EspInUdp(address) => address,
            Self::Esp(ip) => (ip, 0).into(),
        }
    }

    pub(super) fn is_udp(self) -> bool {
        !matches!(self, Self::Esp(_))
    }

    /// A socket that never waits, and never has what it sends fragmented (RFC 7348, 4.3).
    pub(super) fn open(self) -> io::Result<OwnedFd> {
        let (address, flags) = (self.address(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = match self.is_udp() {
            true => net::socket_with(family, SocketType::DGRAM, flags, None)?,
            false => net::socket_with(family, SocketType::RAW, flags, Some(ipproto::ESP))?,
        };
        if address.is_ipv4() {
            sys::set_option(&socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        } else {
            let (name, value) = (libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO);
            sys::set_option(&socket, libc::SOL_IPV6, name, value)?;
        }
        if address.is_ipv6() && self.is_udp() {
            sockopt::set_ipv6_v6only(&socket, true)?;
            // A tunnel's packets may come with no checksum (RFC 6935).
            sys::set_option(&socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        }
        net::bind(&socket, &address)?;
        Ok(socket)
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vxlan(address) | Self::EspInUdp(address) => write!(f, "UDP {address}"),
            Self::Esp(ip) => write!(f, "ESP at {ip}"),
        }
    }
}

/// Going over the system's limit takes `CAP_NET_ADMIN`, and a smaller buffer still works.
pub(super) fn widen_send_buffer(socket: &OwnedFd) {
    let _ = sockopt::set_socket_send_buffer_size_force(socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(socket, BUFFER_BYTES));
}

/// A socket for any number of tunnels. Clones are the same socket.
#[derive(Clone)]
pub struct Underlay(Arc<Shared>);

struct Shared {
    binding: Binding,
    socket: Arc<OwnedFd>,
    /// The socket's poller holds this for one burst.
    demux: Mutex<Demux>,
}

impl Underlay {
    /// Opens the socket. With a UDP port of 0, the kernel chooses one.
    pub fn bind(binding: Binding) -> Result<Self, TunnelError> {
        Self::try_bind(binding).map_err(|cause| {
            let remedy = match Errno::from_io_error(&cause) {
                Some(Errno::ADDRINUSE) => {
                    "choose another port, or stop what has this one: the kernel's VXLAN, an IKE \
                     daemon, or a tunnel with another local address"
                }
                Some(Errno::ADDRNOTAVAIL) => "give an address that `ip address` lists",
                Some(Errno::PERM | Errno::ACCESS) if binding.is_udp() => "give a port above 1023",
                Some(Errno::PERM | Errno::ACCESS) => "grant CAP_NET_RAW, or put ESP in UDP",
                _ => "check the host's network",
            };
            TunnelError::Bind { binding, cause, remedy }
        })
    }

    fn try_bind(mut binding: Binding) -> io::Result<Self> {
        let socket = binding.open()?;
        if let Binding::Vxlan(address) | Binding::EspInUdp(address) = &mut binding {
            *address = net::getsockname(&socket)?.try_into()?;
            // Without GRO, datagrams come one by one.
            let _ = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
        }
        sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
        widen_send_buffer(&socket);
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES));
        Ok(Self::new(binding, socket, 0))
    }

    /// `overruns` is how many of the socket's drops have been reported already.
    pub(super) fn new(binding: Binding, socket: OwnedFd, overruns: u32) -> Self {
        let demux = Demux::new(overruns).into();
        Self(Arc::new(Shared { binding, socket: socket.into(), demux }))
    }

    /// The socket's protocol and address.
    pub fn binding(&self) -> Binding {
        self.0.binding
    }

    pub(crate) fn socket(&self) -> &Arc<OwnedFd> {
        &self.0.socket
    }

    pub(crate) fn source(&self) -> Box<dyn Source> {
        Box::new(Receiver::new(self.clone()))
    }

    pub(super) fn demux(&self) -> &Mutex<Demux> {
        &self.0.demux
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Delivers to `port` by `table` from now on, in place of any earlier table.
    pub(super) fn join(&self, table: &Arc<TunnelTable>, port: &Port) -> Result<(), TunnelError> {
        let ingress = port.ingress(0);
        self.demux().lock().insert(self.binding(), table, ingress)
    }

    pub(super) fn leave(&self, port: &Port) {
        self.demux().lock().remove(&port.queues);
    }
}

impl fmt::Debug for Underlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Underlay").field(&self.0.binding).finish()
    }
}
