//! A connection's requests and their memory, of which there is a fixed amount.

use std::io;

use bdev::Request;
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};

use crate::wire::{MAX_PAYLOAD, Order};

pub(super) const DEPTH: usize = 128;
const PAGE: usize = 64 << 10;

/// What a request's reply needs. The request's tag is its index.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) cookie: u64,
    pub(super) order: Order,
    /// Why it was refused without the bdev being asked.
    pub(super) refusal: Option<u32>,
    /// The disk's count of writes when it was submitted.
    pub(super) written: u64,
    pages: Vec<GuestAddr>,
}

/// Both free lists are stacks, so a light client touches little of the memory.
pub(super) struct Slots {
    slots: Vec<Slot>,
    free: Vec<Request>,
    pages: Vec<GuestAddr>,
    memory: Lease,
}

impl Slots {
    pub(super) fn new() -> io::Result<Self> {
        let region = Region::new(GuestAddr(0), Mapping::anonymous(MAX_PAYLOAD as usize)?);
        let pages = (0..MAX_PAYLOAD as usize / PAGE).rev().map(|n| GuestAddr((n * PAGE) as u64));
        Ok(Self {
            slots: Vec::new(),
            free: Vec::new(),
            pages: pages.collect(),
            memory: MemoryMap::new().with(region).map_err(io::Error::other)?.lease(),
        })
    }

    /// Whether a request with `len` bytes of data can be taken.
    #[inline]
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.slots.len() - self.free.len() < DEPTH && len <= self.pages.len() * PAGE
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    /// A request for which there is room. Its data is what this client had there before.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> io::Result<Request> {
        let mut request = self.free.pop().unwrap_or_else(|| {
            let mut request = Request::new();
            request.set_tag(self.slots.len() as u64);
            self.slots.push(Slot::default());
            request
        });
        let (slot, data) = (&mut self.slots[index(&request)], request.data_mut());
        data.reset(&self.memory);
        for page in self.pages.drain(self.pages.len() - len.div_ceil(PAGE)..).rev() {
            slot.pages.push(page);
            data.push(page, PAGE.min(len - data.len())).map_err(io::Error::other)?;
        }
        Ok(request)
    }

    #[inline]
    pub(super) fn of(&mut self, request: &Request) -> &mut Slot {
        &mut self.slots[index(request)]
    }

    #[inline]
    pub(super) fn give_back(&mut self, request: Request) {
        self.pages.extend(self.slots[index(&request)].pages.drain(..).rev());
        self.free.push(request);
    }
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "it was a usize")]
fn index(request: &Request) -> usize {
    request.tag() as usize
}
