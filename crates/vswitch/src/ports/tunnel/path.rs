//! The path to one peer: its socket, its MTU, and what has gone wrong on it.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrAny, sockopt};

use super::underlay::widen_send_buffer;
use super::wire::{Udp, ip_header_len};
use super::{Binding, Underlay, sys};
use crate::Reason;
use crate::frame::BURST;

/// The most bytes of datagrams that the kernel takes as one message, with room for any headers.
const MESSAGE_BYTES: usize = 65_400;

/// How long an error is reported after it last happened.
const REPORT_SECONDS: u32 = 60;

/// When something last went wrong, by the switch's clock.
#[derive(Default)]
pub(super) struct LastError(AtomicU32);

impl LastError {
    pub(super) fn note(&self, second: u32) {
        self.0.store(second.saturating_add(REPORT_SECONDS), Relaxed);
    }

    pub(super) fn is_recent(&self, second: u32) -> bool {
        second < self.0.load(Relaxed)
    }
}

/// The path to a peer, which lasts through changes to its tunnel.
pub(super) struct Path {
    local: IpAddr,
    pub(super) peer: SocketAddr,
    name: SocketAddrAny,
    socket: Arc<OwnedFd>,
    /// The headers that the kernel adds.
    outer: usize,
    may_segment: AtomicBool,
    /// The route's MTU as last measured, or 0 while there is no route.
    mtu: AtomicU32,
    /// Whether anything was to be sent since the MTU was measured.
    is_used: AtomicBool,
    /// Why the last measurement failed, or 0.
    no_route: AtomicI32,
    /// Why sending last failed.
    errno: AtomicI32,
    pub(super) failed: LastError,
    pub(super) too_big: LastError,
    pub(super) frames_in: AtomicU64,
    pub(super) frames_out: AtomicU64,
}

impl Path {
    pub(super) fn open(underlay: &Underlay, peer: IpAddr) -> io::Result<Self> {
        let (binding, local) = (underlay.binding(), underlay.binding().address());
        let socket = match binding {
            // What waits for a dead peer's ARP reply then takes no other peer's room.
            Binding::Vxlan(_) => {
                let socket = Binding::Vxlan((local.ip(), 0).into()).open()?;
                widen_send_buffer(&socket);
                sockopt::set_socket_recv_buffer_size(&socket, 0)?;
                socket.into()
            }
            // The peer expects ESP from the port to which it sends it.
            Binding::EspInUdp(_) | Binding::Esp(_) => underlay.socket().clone(),
        };
        Ok(Self::on(socket, underlay, peer))
    }

    /// The path that sends by `socket`, which is set up already.
    pub(super) fn on(socket: Arc<OwnedFd>, underlay: &Underlay, peer: IpAddr) -> Self {
        let (binding, local) = (underlay.binding(), underlay.binding().address());
        let can_segment = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        let peer = SocketAddr::new(peer, local.port());
        let path = Self {
            local: local.ip(),
            peer,
            name: peer.into(),
            socket,
            outer: ip_header_len(peer.ip()) + if binding.is_udp() { size_of::<Udp>() } else { 0 },
            may_segment: (binding.is_udp() && can_segment).into(),
            mtu: 0.into(),
            is_used: false.into(),
            no_route: 0.into(),
            errno: 0.into(),
            failed: LastError::default(),
            too_big: LastError::default(),
            frames_in: 0.into(),
            frames_out: 0.into(),
        };
        path.measure();
        path
    }

    pub(super) fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    /// A socket that knows the route, and sends nothing.
    fn probe(&self) -> io::Result<OwnedFd> {
        let socket = Binding::Vxlan((self.local, 0).into()).open()?;
        net::connect(&socket, &self.name)?;
        Ok(socket)
    }

    /// Whether the tunnel listens on all of the host's addresses, and the peer is one of them.
    pub(super) fn is_loop(&self) -> bool {
        let source = || SocketAddr::try_from(net::getsockname(self.probe().ok()?).ok()?).ok();
        let ip = self.peer.ip();
        self.local.is_unspecified()
            && (ip.is_loopback() || source().is_some_and(|own| own.ip() == ip))
    }

    /// Asks the kernel for the route's MTU, which follows what routers report.
    pub(super) fn measure(&self) {
        let ask = || -> io::Result<u32> {
            let socket = self.probe()?;
            Ok(if self.local.is_ipv4() {
                sockopt::ip_mtu(&socket)
            } else {
                sockopt::ipv6_mtu(&socket)
            }?)
        };
        let answer = ask().map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
        self.mtu.store(answer.unwrap_or(0).min(u16::MAX.into()), Relaxed);
        self.no_route.store(answer.err().unwrap_or(0), Relaxed);
    }

    pub(super) fn measure_if_used(&self) {
        if self.is_used.swap(false, Relaxed) {
            self.measure();
        }
    }

    #[inline]
    pub(super) fn mtu(&self) -> Option<u32> {
        Some(self.mtu.load(Relaxed)).filter(|&mtu| mtu != 0)
    }

    /// The longest datagram that fits, if that is known.
    #[inline]
    pub(super) fn room(&self) -> Option<usize> {
        self.mtu().map(|mtu| (mtu as usize).saturating_sub(self.outer))
    }

    /// Why the peer cannot be reached, if it cannot or lately could not.
    pub(super) fn error(&self, second: u32) -> Option<io::Error> {
        let no_route = Some(self.no_route.load(Relaxed)).filter(|&errno| errno != 0);
        let failed = || self.failed.is_recent(second).then(|| self.errno.load(Relaxed));
        no_route.or_else(failed).map(io::Error::from_raw_os_error)
    }

    #[inline]
    pub(super) fn check_fit(&self, len: usize, second: u32) -> Result<(), Reason> {
        if self.room().is_none_or(|room| len <= room) {
            return Ok(());
        }
        self.is_used.store(true, Relaxed);
        self.too_big.note(second);
        Err(Reason::TooBig)
    }

    /// Sends up to [`BURST`] parts of `bytes`, in order. `lost` is told of those that do not go.
    pub(super) fn send(
        &self,
        bytes: &[u8],
        datagrams: &[Range<usize>],
        second: u32,
        lost: &impl Fn(Reason, u64),
    ) {
        self.is_used.store(true, Relaxed);
        let (runs, parts) = group(datagrams, self.may_segment.load(Relaxed));
        let parts: ArrayVec<_, BURST> =
            parts.into_iter().map(|part| IoSlice::new(&bytes[part])).collect();
        let message = |run: &Run| {
            let segment = u16::try_from(run.datagrams[0].len()).ok();
            let segment = segment.filter(|_| run.datagrams.len() > 1);
            sys::Message { parts: &parts[run.parts.clone()], segment }
        };
        let mut rest = &runs[..];
        while let Some(first) = rest.first() {
            let result = sys::send(&self.socket, &self.name, rest.iter().map(message));
            let (done, later) = rest.split_at(result.as_ref().map_or(1, |&sent| sent.max(1)));
            rest = later;
            let Err(error) = result else {
                let frames: usize = done.iter().map(|run| run.datagrams.len()).sum();
                self.frames_out.fetch_add(frames as u64, Relaxed);
                continue;
            };
            let errno = Errno::from_io_error(&error).unwrap_or(Errno::IO);
            if first.datagrams.len() == 1
                || !matches!(errno, Errno::IO | Errno::INVAL | Errno::MSGSIZE)
            {
                lost(self.drop_reason(errno, second), first.datagrams.len() as u64);
                continue;
            }
            // The route cannot segment, or else some of them do not fit it.
            self.may_segment.fetch_and(errno != Errno::IO, Relaxed);
            first.datagrams.chunks(1).for_each(|one| self.send(bytes, one, second, lost));
        }
    }

    #[cold]
    fn drop_reason(&self, errno: Errno, second: u32) -> Reason {
        match errno {
            Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM => Reason::Full,
            Errno::MSGSIZE => {
                self.too_big.note(second);
                Reason::TooBig
            }
            _ => {
                self.errno.store(errno.raw_os_error(), Relaxed);
                self.failed.note(second);
                Reason::Unreachable
            }
        }
    }
}

/// Datagrams that go as one message: all of one length, but for a shorter last one.
#[derive(Debug, PartialEq)]
struct Run<'a> {
    datagrams: &'a [Range<usize>],
    parts: Range<usize>,
}

/// The runs, and the stretches of bytes that they are made of.
fn group(
    mut datagrams: &[Range<usize>],
    may_segment: bool,
) -> (ArrayVec<Run<'_>, BURST>, ArrayVec<Range<usize>, BURST>) {
    let (mut runs, mut parts) = (ArrayVec::new(), ArrayVec::new());
    while let Some(len) = datagrams.first().map(Range::len) {
        let most = if may_segment { MESSAGE_BYTES / len.max(1) } else { 1 };
        let equal = datagrams.iter().take_while(|next| next.len() == len).count();
        let shorter = datagrams.get(equal).is_some_and(|next| next.len() < len);
        let (run, rest) = datagrams.split_at((equal + usize::from(shorter)).min(most.max(1)));
        let first = parts.len();
        for adjacent in run.chunk_by(|a, b| a.end == b.start) {
            parts.push(adjacent[0].start..adjacent[adjacent.len() - 1].end);
        }
        runs.push(Run { datagrams: run, parts: first..parts.len() });
        datagrams = rest;
    }
    (runs, parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_after_a_shorter_datagram_before_a_longer_one_and_at_the_kernels_limit() {
        let sizes = |datagrams: &[Range<usize>], may_segment| -> Vec<_> {
            group(datagrams, may_segment).0.iter().map(|run| run.datagrams.len()).collect()
        };
        let mixed = [0..10, 10..20, 50..55, 55..60, 60..80, 80..100];
        assert_eq!(sizes(&mixed, true), [3, 1, 2]);
        assert_eq!(group(&mixed, true).1[..], [0..20, 50..55, 55..60, 60..100]);
        assert_eq!(sizes(&mixed, false), [1; 6]);
        let jumbo: Vec<_> = (0..8).map(|nth| nth * 9000..(nth + 1) * 9000).collect();
        assert_eq!(sizes(&jumbo, true), [7, 1]);
    }
}
