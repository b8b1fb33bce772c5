//! An existing interface, by `AF_XDP`: a socket for each of its queues, and no system call a frame.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use guest_mem::{Span, Spans};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, sockopt};
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::xsk::{CHUNK, DEPTH, Socket};
use super::{OpenError, Queue, bpf};
use crate::frame::ETHERNET_BYTES;
use crate::offload::unfinished_checksum;
use crate::vlan::TAG_BYTES;
use crate::{Frame, Ingress, MAX_QUEUES, Packet, Port, Quota, Reason, Sink, Source};

/// The kernel keeps this much of each buffer for itself.
const HEADROOM: usize = 256;
const MAX_MTU: usize = CHUNK as usize - HEADROOM - ETHERNET_BYTES - 2 * TAG_BYTES;

/// Room for the IP and TCP headers of any frame whose checksum is looked for.
const HEADERS: usize = 128;

fn unsuitable(link: &Link, cause: String) -> OpenError {
    OpenError::Unsuitable { name: link.text.clone(), cause }
}

/// Refuses an interface on which XDP would work, but lose VLAN tags.
pub(super) fn check(link: &Link) -> Result<(), OpenError> {
    if !link.strips_tags() {
        return Ok(());
    }
    let cause =
        "takes VLAN tags out before XDP sees them; turn that off with `ethtool -K NAME rxvlan off`";
    Err(unsuitable(link, cause.into()))
}

/// What the queues need to know of their interface, as it was when it was opened.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Settings {
    mtu: usize,
    /// A veth's peer leaves checksums undone, and XDP does not say so.
    is_veth: bool,
}

/// An interface that is open by `AF_XDP`.
pub(super) struct Opened {
    pub(super) queues: Vec<Queue>,
    /// The BPF link, which keeps frames coming to the queues.
    pub(super) program: OwnedFd,
    pub(super) settings: Settings,
    pub(super) can_be_adopted: bool,
}

pub(super) fn open(port: &Port, link: &Link, may_emulate: bool) -> Result<Opened, OpenError> {
    let (mtu, queues) = (link.mtu() as usize, link.queues());
    if mtu > MAX_MTU {
        return Err(unsuitable(
            link,
            format!("has an MTU of {mtu}; for AF_XDP, set at most {MAX_MTU}"),
        ));
    }
    if queues > MAX_QUEUES.into() {
        let cause =
            format!("has {queues} queues; for AF_XDP, set at most {MAX_QUEUES} with `ethtool -L`");
        return Err(unsuitable(link, cause));
    }
    let sockets: io::Result<Vec<_>> =
        (0..queues).map(|nth| Socket::bind(link.index, nth)).collect();
    let sockets = sockets.map_err(|cause| {
        let action = format!("opening AF_XDP sockets on {:?}", link.text);
        match Errno::from_io_error(&cause) {
            Some(Errno::NOBUFS) => OpenError::of(action, "CAP_IPC_LOCK", Errno::PERM.into()),
            _ => OpenError::of(action, "CAP_NET_RAW", cause),
        }
    })?;
    let fds: Vec<_> = sockets.iter().map(|socket| &*socket.fd).collect();
    let program = bpf::redirect(link.index, &fds, may_emulate).map_err(|cause| {
        let action = format!("attaching an XDP program to {:?}", link.text);
        OpenError::of(action, "CAP_BPF and CAP_NET_ADMIN", cause)
    })?;

    let settings = Settings { mtu, is_veth: link.is_veth() };
    let can_be_adopted = sockets.first().is_some_and(Socket::can_be_adopted);
    let queues = (0..).zip(sockets).map(|(number, socket)| queue(port, number, socket, settings));
    Ok(Opened { queues: queues.collect(), program, settings, can_be_adopted })
}

pub(super) fn queue(port: &Port, number: u16, socket: Socket, settings: Settings) -> Queue {
    Queue {
        fd: socket.fd.clone(),
        memfd: Some(socket.memfd.clone()),
        _sink: Box::new(port.attach(number, Writer::new(socket.clone(), settings.mtu))),
        source: Box::new(move || Box::new(Reader::new(socket.clone(), settings.is_veth))),
    }
}

#[expect(clippy::cast_possible_truncation, reason = "an offset too large finds no bytes")]
fn buffer(buffers: &Spans, offset: u64, len: usize) -> Span<'_> {
    buffers.as_slice().first().copied().unwrap_or_default().skip(offset as usize).take(len)
}

struct Reader {
    socket: Socket,
    buffers: Spans,
    is_veth: bool,
    overruns: u64,
}

impl Reader {
    fn new(socket: Socket, is_veth: bool) -> Self {
        let overruns = overruns(&socket).unwrap_or(0);
        Self { buffers: socket.buffers(), socket, is_veth, overruns }
    }
}

fn overruns(socket: &Socket) -> Option<u64> {
    let stats = sockopt::xdp_statistics(&socket.fd).ok()?;
    Some(stats.rx_dropped + stats.rx_ring_full.unwrap_or(0))
}

impl Source for Reader {
    #[expect(clippy::cast_possible_truncation, reason = "the length is the lower half")]
    fn pull(&mut self, ingress: &mut Ingress, mut quota: Quota, now: Instant) -> bool {
        let Socket { received, fill, fd, .. } = &self.socket;
        let (pending, mut taken) = (received.pending(), 0);
        if pending == 0 {
            return false;
        }
        let frames = (0..pending).map_while(|nth| {
            let [offset, len] = received.front(nth).each_ref().map(|word| word.load(Relaxed));
            let span = buffer(&self.buffers, offset, len as u32 as usize);
            quota.take(span.len()).then_some(())?;
            fill.back(nth).store(offset - offset % u64::from(CHUNK), Relaxed);
            taken += 1;
            let mut head = [0; HEADERS];
            let len = if self.is_veth { span.read(&mut head) } else { 0 };
            let offload = unfinished_checksum(&head[..len], span.len());
            Some(Frame::from(span).with_offload(offload.unwrap_or_default()))
        });
        ingress.forward(frames, now);
        received.consume(taken);
        fill.produce(taken);
        if fill.needs_wakeup() {
            let _ = rustix::net::recv(fd, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        }
        if pending > DEPTH / 2
            && let Some(total) = overruns(&self.socket)
        {
            ingress.count_drops(Reason::Overrun, total.saturating_sub(self.overruns));
            self.overruns = total;
        }
        true
    }

    fn park(&mut self) -> bool {
        self.socket.received.pending() == 0
    }
}

struct Writer {
    socket: Socket,
    buffers: Spans,
    /// Descriptors that are written and not yet produced.
    staged: u32,
    longest: usize,
    /// Whether the last call found the interface down. The ring then takes no more.
    is_down: bool,
}

impl Writer {
    fn new(socket: Socket, mtu: usize) -> Self {
        let longest = mtu + ETHERNET_BYTES + TAG_BYTES;
        Self { buffers: socket.buffers(), socket, staged: 0, longest, is_down: false }
    }

    /// Sends what is staged, and takes back the buffers that have been sent.
    fn flush(&mut self) {
        let Socket { transmit, completed, fd, .. } = &self.socket;
        transmit.produce(std::mem::take(&mut self.staged));
        // Where the kernel copies, it sends a few dozen frames a call.
        let mut pending = u32::MAX;
        while (1..pending).contains(&transmit.pending()) && transmit.needs_wakeup() {
            pending = transmit.pending();
            let result = rustix::net::send(fd, &[], SendFlags::DONTWAIT);
            self.is_down = matches!(result, Err(Errno::NETDOWN | Errno::NXIO));
        }
        self.is_down &= transmit.pending() > 0;
        let count = completed.pending();
        self.socket.free.extend((0..count).map(|nth| completed.front(nth).load(Relaxed)));
        completed.consume(count);
    }
}

impl Sink for Writer {
    fn begin(&mut self, _: usize) {
        if self.is_down {
            self.flush();
        }
    }

    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        if self.is_down {
            return Err(Reason::Down);
        }
        if packet.size() > self.longest {
            return Err(Reason::TooBig);
        }
        if self.socket.free.len() == 0 {
            self.flush();
        }
        let offset = self.socket.free.pop().ok_or(Reason::Full)?;
        let mut to = buffer(&self.buffers, offset, packet.size());
        to = to.skip(to.write(packet.head()));
        packet.body().for_each(|from| to = to.skip(to.copy_from(from)));
        let [address, len] = self.socket.transmit.back(self.staged);
        address.store(offset, Relaxed);
        len.store(packet.size() as u64, Relaxed);
        self.staged += 1;
        Ok(())
    }

    fn end(&mut self) {
        self.flush();
    }
}
