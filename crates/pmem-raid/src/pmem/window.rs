//! Copies between a request's data and a mapping, a row at a time.

#![expect(unsafe_code, reason = "it calls the kernels on mappings and on guests' buffers")]

use guest_mem::Scatter;

use super::media::Media;
use crate::geometry::ROW;
use crate::kernels::Kernels;

/// Up to one row of a request's data, or zeros if it has none.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    pub(crate) data: Option<&'a Scatter>,
    pub(crate) at: usize,
    pub(crate) len: usize,
}

#[derive(Clone)]
#[repr(align(4096))]
pub(crate) struct Page(pub(crate) [u8; ROW]);

pub(crate) static ZEROS: Page = Page([0; ROW]);

impl Window<'_> {
    /// The window's address if it lies in one buffer, as nearly all do, and null otherwise.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        let Some(data) = self.data else { return ZEROS.0.as_ptr().cast_mut() };
        let mut skip = self.at;
        for buffer in data.as_iovecs() {
            match skip.checked_sub(buffer.iov_len) {
                Some(rest) => skip = rest,
                None if self.len > buffer.iov_len - skip => break,
                None => return buffer.iov_base.cast::<u8>().wrapping_add(skip),
            }
        }
        std::ptr::null_mut()
    }

    /// Copies the window into private memory, where the guest cannot change it.
    pub(crate) fn read_into(&self, bytes: &mut [u8]) {
        if self.data.is_none_or(|data| data.read_into(self.at, bytes).is_err()) {
            bytes.fill(0);
        }
    }

    /// The address of the window's bytes in one piece: in place, or gathered in `spare`.
    #[inline]
    pub(crate) fn source(&self, spare: &mut Page) -> *const u8 {
        let address = self.address();
        if address.is_null() {
            self.read_into(&mut spare.0[..self.len]);
            return spare.0.as_ptr();
        }
        address
    }

    /// Fills the window from `media`, and prefetches as much at `ahead`.
    #[inline]
    pub(crate) fn fill(&self, media: &Media, offset: u64, ahead: *const u8, spare: &mut Page) {
        let Some(data) = self.data else { return };
        let (from, address) = (media.at(offset, self.len), self.address());
        let to = if address.is_null() { spare.0[..self.len].as_mut_ptr() } else { address };
        // SAFETY: both ranges are mapped and `len` long, which is whole sectors.
        unsafe { (Kernels::best().copy)(from, to, self.len, ahead) };
        if address.is_null() {
            // The write cannot fail, since the window lies within the request's data.
            let _ = data.write(self.at, &spare.0[..self.len]);
        }
    }

    /// Streams the window to `media`, at a whole sector. The data is durable after the next fence.
    #[inline]
    pub(crate) fn stream(&self, media: &Media, offset: u64, ahead: *const u8, spare: &mut Page) {
        let (from, to) = (self.source(spare), media.at(offset, self.len));
        // SAFETY: both ranges are mapped and `len` long, and a sector is aligned to a line.
        unsafe { (Kernels::best().spread)(from, &[to], self.len, ahead) };
    }
}
