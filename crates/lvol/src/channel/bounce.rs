//! A private copy of the data of small first writes, whose checksums go to the log.
//!
//! A guest may change a buffer while it is being written, as Linux does to a page under write-back.
//! The checksum has to be that of what is stored, or a power failure would undo a flushed write.

use bdev::Request;
use guest_mem::Scatter;

use crate::format::MAX_CHECKSUMMED;
use crate::store::checksum_of;

const SIZE: usize = 4 * MAX_CHECKSUMMED as usize;

#[derive(Default)]
pub(super) struct Bounce {
    /// Made on first use. Only the pages that are touched take memory.
    buffer: Option<Scatter>,
    view: Scatter,
    /// How many bytes are taken. That falls only when no write is in flight.
    used: usize,
    in_flight: usize,
}

impl Bounce {
    /// Gives a write a copy of its data, and returns its checksum, unless there is no room.
    #[inline]
    pub(super) fn take(&mut self, write: &mut Request) -> Option<u32> {
        if self.buffer.is_none() {
            self.buffer = Scatter::allocate(SIZE).ok();
        }
        let (buffer, range) = (self.buffer.as_ref()?, self.used..self.used + write.data().len());
        self.view.assign(buffer, range.clone()).ok()?;
        self.view.copy_from(write.data());
        // A buffer that its VMM has cut short reads as zeros, and the base is to see that it has.
        if write.data().is_faulted() {
            return None;
        }
        write.data_mut().assign(buffer, range.clone()).ok()?;
        (self.used, self.in_flight) = (range.end, self.in_flight + 1);
        Some(checksum_of(&self.view))
    }

    #[inline]
    pub(super) fn release(&mut self) {
        self.in_flight -= 1;
        if self.in_flight == 0 {
            self.used = 0;
        }
    }
}
