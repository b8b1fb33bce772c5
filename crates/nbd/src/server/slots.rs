//! A connection's requests and their memory, of which there is a fixed amount.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bdev::Request;
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::wire::{MAX_PAYLOAD, Order};

pub(super) const DEPTH: usize = 128;
pub(super) const PAGE: usize = 64 << 10;
pub(super) const PAGES: u16 = 512;
const _: () = assert!(PAGES as usize * PAGE == MAX_PAYLOAD as usize);

/// The data of a connection's requests. It is a memfd, so that an upgrade copies none of it.
pub(super) struct Memory {
    pub(super) file: File,
    map: MemoryMap,
}

impl Memory {
    pub(super) fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("nbd-connection", MemfdFlags::CLOEXEC)?);
        file.set_len(u64::from(MAX_PAYLOAD) + size_of::<u64>() as u64)?;
        Self::adopt(file)
    }

    pub(super) fn adopt(file: File) -> io::Result<Self> {
        let mapping = Mapping::shared(file.try_clone()?, 0, MAX_PAYLOAD as usize)?;
        let map = MemoryMap::new().with(Region::new(GuestAddr(0), mapping));
        Ok(Self { file, map: map.map_err(io::Error::other)? })
    }

    /// How often the connection has been put on a core, by any process. A description of the
    /// connection that has another count is out of date.
    pub(super) fn generation(&self) -> io::Result<u64> {
        let mut bytes = [0; size_of::<u64>()];
        self.file.read_exact_at(&mut bytes, MAX_PAYLOAD.into())?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub(super) fn begin_generation(&self) -> io::Result<()> {
        let next = self.generation()?.wrapping_add(1);
        self.file.write_all_at(&next.to_le_bytes(), MAX_PAYLOAD.into())
    }
}

/// What a request's reply needs. The request's tag is the slot's index.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) cookie: u64,
    pub(super) order: Order,
    /// The error to reply with, once there is one.
    pub(super) error: Option<u32>,
    /// The bytes of the request's data, and the pages that hold them.
    pub(super) len: usize,
    pub(super) pages: Vec<u16>,
    /// The disk's count of writes when the request was submitted.
    pub(super) written: u64,
}

/// Both free lists are stacks, so a light client touches little of the memory.
pub(super) struct Slots {
    slots: Vec<Slot>,
    free: Vec<Request>,
    free_pages: Vec<u16>,
    memory: Lease,
}

impl Slots {
    pub(super) fn new(memory: &Memory) -> Self {
        let free_pages = (0..PAGES).rev().collect();
        Self { slots: Vec::new(), free: Vec::new(), free_pages, memory: memory.map.lease() }
    }

    /// Whether a request with `len` bytes of data can be taken.
    #[inline]
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.slots.len() - self.free.len() < DEPTH && len <= self.free_pages.len() * PAGE
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    /// A request for which there is room. Its data is what this client had there before.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> io::Result<Request> {
        let request = self.next_free();
        let (slot, rest) = (&mut self.slots[index(&request)], self.free_pages.len());
        slot.len = len;
        slot.pages.extend(self.free_pages.drain(rest - len.div_ceil(PAGE)..).rev());
        self.attach_data(request)
    }

    /// A request for a slot that was [suspended](Self::suspend), with the data that it had.
    pub(super) fn resume(&mut self, slot: Slot) -> io::Result<Request> {
        let request = self.next_free();
        let mut is_used = [false; PAGES as usize];
        slot.pages.iter().for_each(|&page| is_used[usize::from(page)] = true);
        self.free_pages.retain(|&page| !is_used[usize::from(page)]);
        *self.of(&request) = slot;
        self.attach_data(request)
    }

    /// Takes a request's slot out, for the connection's next poller.
    pub(super) fn suspend(&mut self, request: &Request) -> Slot {
        std::mem::take(self.of(request))
    }

    #[inline]
    fn next_free(&mut self) -> Request {
        self.free.pop().unwrap_or_else(|| {
            let mut request = Request::new();
            request.set_tag(self.slots.len() as u64);
            self.slots.push(Slot::default());
            request
        })
    }

    #[inline]
    fn attach_data(&mut self, mut request: Request) -> io::Result<Request> {
        let (slot, data) = (&self.slots[index(&request)], request.data_mut());
        data.reset(&self.memory);
        for &page in &slot.pages {
            let address = GuestAddr(u64::from(page) * PAGE as u64);
            data.push(address, PAGE.min(slot.len - data.len())).map_err(io::Error::other)?;
        }
        Ok(request)
    }

    #[inline]
    pub(super) fn of(&mut self, request: &Request) -> &mut Slot {
        &mut self.slots[index(request)]
    }

    #[inline]
    pub(super) fn give_back(&mut self, request: Request) {
        self.free_pages.extend(self.slots[index(&request)].pages.drain(..).rev());
        self.free.push(request);
    }
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "it was a usize")]
fn index(request: &Request) -> usize {
    request.tag() as usize
}
