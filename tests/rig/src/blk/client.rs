//! A started libblkio device with one shared buffer per request slot.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use blkio::{Blkio, Blkioq, Completion, MemoryRegion};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::bridge::Bridge;
use crate::WAIT_TIMEOUT;

const PAGE: usize = 4096;
const RING_SIZE: i32 = 256;
const REAP_BATCH: usize = 32;
const SPINS_PER_CLOCK_READ: u32 = 4096;

/// How the client learns of completions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notify {
    /// The client spins on the used rings, with interrupts suppressed.
    Poll,
    /// The client sleeps on the call eventfds and never falls back to polling, so a lost interrupt is
    /// an error.
    Eventfd,
}

/// How the client tells the back end about its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    /// With `ADD_MEM_REG`, as libblkio does by itself.
    Slots,
    /// With `SET_MEM_TABLE`, for a back end without slots, such as SPDK.
    Table,
}

/// The shape of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The number of virtqueues.
    pub queues: usize,
    /// The number of requests in flight on each.
    pub depth: usize,
    /// How completions are noticed.
    pub notify: Notify,
    /// How memory is shared.
    pub memory: Memory,
    /// Use no more than this many bytes at the start of the disk.
    pub span: usize,
    /// Whether the client only reads, which a read-only disk requires.
    pub read_only: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            queues: 1,
            depth: 32,
            notify: Notify::Poll,
            memory: Memory::Slots,
            span: usize::MAX,
            read_only: false,
        }
    }
}

/// A finished request: its slot, and 0 or a negative errno.
pub(super) type Done = (usize, i32);

pub(super) struct Client {
    queues: Vec<Blkioq>,
    /// Dropped after `queues`, whose rings live in its memory.
    blkio: Blkio,
    buffers: MemoryRegion,
    slot_len: usize,
    notify: Notify,
    /// The most requests in flight over all queues. A slot's number is its request's tag.
    pub(super) slots: usize,
    pub(super) span: usize,
    pub(super) block_size: usize,
}

impl Client {
    pub(super) fn connect(socket: &Path, options: Options, slot_len: usize) -> Result<Self> {
        // libblkio's handshake has no timeout of its own.
        let (reply, outcome) = mpsc::channel();
        let path = socket.to_owned();
        std::thread::spawn(move || reply.send(Self::handshake(&path, options, slot_len)).is_ok());
        let outcome = outcome.recv_timeout(WAIT_TIMEOUT).context("the handshake did not finish");
        outcome.flatten().with_context(|| format!("connecting to {}", socket.display()))
    }

    fn handshake(socket: &Path, options: Options, slot_len: usize) -> Result<Self> {
        let bridge = (options.memory == Memory::Table).then(|| Bridge::to(socket)).transpose()?;
        let socket = bridge.as_ref().map_or_else(|| socket.to_owned(), Bridge::socket);
        let mut blkio = Blkio::new("virtio-blk-vhost-user")?;
        blkio.set_str("path", socket.to_str().context("the path is not UTF-8")?)?;
        blkio.set_bool("read-only", options.read_only)?;
        blkio.connect()?;

        let span = options.span.min(blkio.get_u64("capacity")?.try_into()?);
        let block_size = usize::try_from(blkio.get_i32("request-alignment")?)?;
        ensure!(
            span > 0 && span.is_multiple_of(block_size),
            "{span} bytes are not a whole number of {block_size}-byte blocks"
        );

        blkio.set_i32("queue-size", RING_SIZE)?;
        blkio.set_i32("num-queues", options.queues.try_into()?)?;
        let mut queues = blkio.start()?.queues;
        for queue in &mut queues {
            queue.set_completion_fd_enabled(options.notify == Notify::Eventfd);
        }

        let (slots, slot_len) = (options.depth * options.queues, slot_len.next_multiple_of(PAGE));
        let buffers = blkio.alloc_mem_region(slots * slot_len)?;
        blkio.map_mem_region(&buffers)?;
        let notify = options.notify;
        Ok(Self { queues, blkio, buffers, slot_len, notify, slots, span, block_size })
    }

    /// The most data segments that a request can have.
    pub(super) fn max_segments(&self) -> Result<usize> {
        // A chain also needs descriptors for its header and its status.
        Ok(self.blkio.get_i32("max-segments")?.clamp(1, RING_SIZE - 2).try_into()?)
    }

    /// The most bytes that a segment can have.
    pub(super) fn max_segment_len(&self) -> Result<usize> {
        let len = self.blkio.get_i32("max-segment-len")?.try_into()?;
        Ok(if len == 0 { usize::MAX } else { len })
    }

    /// The most bytes that a write-zeroes request can cover; 0 if there is no such request.
    pub(super) fn max_write_zeroes(&self) -> Result<usize> {
        Ok(self.blkio.get_u64("max-write-zeroes-len")?.try_into()?)
    }

    /// The queue that carries `slot`'s requests.
    pub(super) fn queue(&mut self, slot: usize) -> &mut Blkioq {
        let count = self.queues.len();
        // One queue is the benchmarked case, and is spared the division.
        &mut self.queues[if count == 1 { 0 } else { slot % count }]
    }

    /// The slot's buffer. Its bytes are ours only while the slot is not in flight.
    pub(super) fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(slot < self.slots);
        let start = std::ptr::with_exposed_provenance_mut(self.buffers.addr + slot * self.slot_len);
        // SAFETY: the range is inside `buffers`, which `blkio` keeps mapped while we live.
        unsafe { std::slice::from_raw_parts_mut(start, self.slot_len) }
    }

    /// Kicks where needed, and appends the completions that there are to `done`.
    #[inline]
    pub(super) fn collect(&mut self, done: &mut Vec<Done>) -> Result<()> {
        let mut batch = [const { MaybeUninit::<Completion>::uninit() }; REAP_BATCH];
        for queue in &mut self.queues {
            let count = queue.do_io(&mut batch, 0, None, None)?;
            // SAFETY: `do_io` initialised the first `count` entries.
            let filled = batch[..count].iter().map(|entry| unsafe { entry.assume_init_ref() });
            done.extend(filled.map(|completion| (completion.user_data, completion.ret)));
        }
        Ok(())
    }

    /// Kicks where needed, then replaces `done` with at least one completion.
    pub(super) fn reap(&mut self, done: &mut Vec<Done>) -> Result<()> {
        let (mut spins, mut since) = (0u32, None);
        done.clear();
        loop {
            self.collect(done)?;
            if !done.is_empty() {
                return Ok(());
            }
            spins = spins.wrapping_add(1);
            if self.notify == Notify::Eventfd {
                self.wait_for_interrupt()?;
            } else if spins.is_multiple_of(SPINS_PER_CLOCK_READ) {
                let waited = since.get_or_insert_with(Instant::now).elapsed();
                ensure!(waited < WAIT_TIMEOUT, "no completion for {WAIT_TIMEOUT:?}");
            }
        }
    }

    fn wait_for_interrupt(&self) -> Result<()> {
        let raw_fds = self.queues.iter().filter_map(Blkioq::get_completion_fd);
        // SAFETY: the queues keep these descriptors open.
        let fds = raw_fds.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let ready = loop {
            match poll(&mut fds, Some(&WAIT_TIMEOUT.try_into()?)) {
                Err(Errno::INTR) => {}
                other => break other?,
            }
        };
        ensure!(ready > 0, "no interrupt for {WAIT_TIMEOUT:?}");
        for fd in fds.iter().filter(|fd| !fd.revents().is_empty()) {
            rustix::io::read(fd, &mut [0; 8])?;
        }
        Ok(())
    }
}
