//! One `AF_XDP` socket: its buffers and its four rings (Linux's `Documentation/networking/af_xdp.rst`).

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use guest_mem::{Atomic, GuestAddr, Mapping, MemoryMap, Region, Shared, Spans};
use rustix::io::Errno;
use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags, XdpRingOffset, XdpUmemReg};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::handover::memfd;

/// The bytes of a buffer.
pub(super) const CHUNK: u32 = 4096;

/// The places in each ring, and the buffers for each direction: receiving has the first half.
pub(super) const DEPTH: u32 = 512;

const BUFFER_BYTES: usize = 2 * (DEPTH * CHUNK) as usize;

/// The words of the [`FreeList`], which follows the buffers in the socket's memfd.
const FREE_WORDS: usize = 1 + DEPTH as usize;
const FREE_BYTES: usize = FREE_WORDS * size_of::<u64>();

/// The kernel frees a queue some time after its last socket was closed.
const BIND_TRIES: usize = 100;
const BIND_PAUSE: Duration = Duration::from_millis(10);

/// `struct xdp_desc`: an offset into the buffers, and then a length and options.
pub(super) type Descriptor = [AtomicU64; 2];

/// A ring, all of whose state is shared with the kernel, so a clone goes on where the original
/// stopped.
pub(super) struct Ring<T> {
    producer: Shared<AtomicU32>,
    consumer: Shared<AtomicU32>,
    flags: Shared<AtomicU32>,
    items: Shared<T>,
}

impl<T: Atomic> Ring<T> {
    fn map(socket: &OwnedFd, page: u64, at: XdpRingOffset) -> io::Result<Arc<Self>> {
        let size = |offset: u64| usize::try_from(offset).map_err(io::Error::other);
        let len = size(at.desc)? + DEPTH as usize * size_of::<T>();
        let mapping = Arc::new(Mapping::shared(File::from(socket.try_clone()?), page, len)?);
        let word = |offset| Shared::new(&mapping, size(offset)?, 1).map_err(io::Error::other);
        Ok(Arc::new(Self {
            producer: word(at.producer)?,
            consumer: word(at.consumer)?,
            flags: word(at.flags.ok_or(io::ErrorKind::Unsupported)?)?,
            items: Shared::new(&mapping, size(at.desc)?, DEPTH as usize)
                .map_err(io::Error::other)?,
        }))
    }

    /// How many items are produced and not consumed.
    pub(super) fn pending(&self) -> u32 {
        self.producer[0].load(Acquire).wrapping_sub(self.consumer[0].load(Acquire))
    }

    /// The `nth` pending item.
    pub(super) fn front(&self, nth: u32) -> &T {
        &self.items[(self.consumer[0].load(Relaxed).wrapping_add(nth) % DEPTH) as usize]
    }

    /// The `nth` place after the pending items.
    pub(super) fn back(&self, nth: u32) -> &T {
        &self.items[(self.producer[0].load(Relaxed).wrapping_add(nth) % DEPTH) as usize]
    }

    pub(super) fn consume(&self, count: u32) {
        self.consumer[0].store(self.consumer[0].load(Relaxed).wrapping_add(count), Release);
    }

    pub(super) fn produce(&self, count: u32) {
        self.producer[0].store(self.producer[0].load(Relaxed).wrapping_add(count), Release);
    }

    /// Whether the kernel waits for a system call before it looks at this ring.
    pub(super) fn needs_wakeup(&self) -> bool {
        self.flags[0].load(Relaxed) & xdp::XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }
}

/// A stack of the transmit buffers that the kernel does not have: a count, and then their offsets.
/// It is in shared memory, so that a process which takes over the socket finds it as it was left.
#[derive(Clone)]
pub(super) struct FreeList(Shared<AtomicU64>);

impl FreeList {
    #[expect(clippy::cast_possible_truncation, reason = "it is at most DEPTH")]
    pub(super) fn len(&self) -> usize {
        self.0[0].load(Relaxed) as usize
    }

    pub(super) fn pop(&self) -> Option<u64> {
        let len = self.len();
        self.0[0].store(len.checked_sub(1)? as u64, Relaxed);
        Some(self.0.get(len)?.load(Relaxed))
    }

    pub(super) fn extend(&self, offsets: impl Iterator<Item = u64>) {
        let mut len = self.len();
        for (place, offset) in self.0.iter().skip(1 + len).zip(offsets) {
            place.store(offset, Relaxed);
            len += 1;
        }
        self.0[0].store(len as u64, Relaxed);
    }
}

#[derive(Clone)]
pub(super) struct Socket {
    pub(super) fd: Arc<OwnedFd>,
    /// The memfd of the buffers and the free list.
    pub(super) memfd: Arc<File>,
    pub(super) received: Arc<Ring<Descriptor>>,
    pub(super) fill: Arc<Ring<AtomicU64>>,
    pub(super) transmit: Arc<Ring<Descriptor>>,
    pub(super) completed: Arc<Ring<AtomicU64>>,
    pub(super) free: FreeList,
    memory: MemoryMap,
}

impl Socket {
    pub(super) fn bind(interface: u32, queue: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = socket_with(AddressFamily::XDP, SocketType::RAW, flags, None)?;
        let memfd = memfd("xdp-buffers", BUFFER_BYTES + FREE_BYTES)?;
        let memory = map_buffers(&memfd)?;
        let start = buffers(&memory).as_slice().first().map(|span| span.as_iovec().iov_base.addr());
        let area = XdpUmemReg {
            addr: start.unwrap_or_default() as u64,
            len: BUFFER_BYTES as u64,
            chunk_size: CHUNK,
            headroom: 0,
            flags: xdp::XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(&fd, area)?;
        sockopt::set_xdp_rx_ring_size(&fd, DEPTH)?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, DEPTH)?;
        sockopt::set_xdp_tx_ring_size(&fd, DEPTH)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, DEPTH)?;
        let socket = Self::map(fd, memfd, memory)?;
        socket.free.extend((DEPTH..2 * DEPTH).map(|nth| (nth * CHUNK).into()));
        (0..DEPTH).for_each(|nth| socket.fill.back(nth).store((nth * CHUNK).into(), Relaxed));
        socket.fill.produce(DEPTH);

        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP, interface, queue);
        for _ in 0..BIND_TRIES {
            match rustix::net::bind(&socket.fd, &address) {
                Err(Errno::BUSY) => std::thread::sleep(BIND_PAUSE),
                result => return Ok(result.map(|()| socket)?),
            }
        }
        Err(Errno::BUSY.into())
    }

    /// Maps the rings and buffers of a socket that another process has bound.
    pub(super) fn adopt(fd: OwnedFd, memfd: File) -> io::Result<Self> {
        let memory = map_buffers(&memfd)?;
        Self::map(fd, memfd, memory)
    }

    /// Whether another process could adopt the socket. Linux maps a bound socket's rings from 6.4 on.
    pub(super) fn can_be_adopted(&self) -> bool {
        let map = |at| Ring::<AtomicU64>::map(&self.fd, xdp::XDP_UMEM_PGOFF_FILL_RING, at);
        sockopt::xdp_mmap_offsets(&self.fd).is_ok_and(|at| map(at.fr).is_ok())
    }

    fn map(fd: OwnedFd, memfd: File, memory: MemoryMap) -> io::Result<Self> {
        let at = sockopt::xdp_mmap_offsets(&fd)?;
        let free = Arc::new(Mapping::shared(memfd.try_clone()?, BUFFER_BYTES as u64, FREE_BYTES)?);
        Ok(Self {
            received: Ring::map(&fd, xdp::XDP_PGOFF_RX_RING, at.rx)?,
            fill: Ring::map(&fd, xdp::XDP_UMEM_PGOFF_FILL_RING, at.fr)?,
            transmit: Ring::map(&fd, xdp::XDP_PGOFF_TX_RING, at.tx)?,
            completed: Ring::map(&fd, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, at.cr)?,
            free: FreeList(Shared::new(&free, 0, FREE_WORDS).map_err(io::Error::other)?),
            fd: Arc::new(fd),
            memfd: Arc::new(memfd),
            memory,
        })
    }

    /// All the buffers, as one span.
    pub(super) fn buffers(&self) -> Spans {
        buffers(&self.memory)
    }
}

fn map_buffers(memfd: &File) -> io::Result<MemoryMap> {
    let region = Region::new(GuestAddr(0), Mapping::shared(memfd.try_clone()?, 0, BUFFER_BYTES)?);
    MemoryMap::new().with(region).map_err(io::Error::other)
}

fn buffers(memory: &MemoryMap) -> Spans {
    let mut spans = Spans::new(memory, 1);
    spans.push_whole(GuestAddr(0), BUFFER_BYTES);
    spans
}
