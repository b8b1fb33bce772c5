//! Where a cipher reads and writes.

use std::marker::PhantomData;

use crate::Error;
use crate::secret::opaque_debug;

/// A cipher's input and output. A `&mut [u8]` converts into one that works in place.
pub struct InOut<'a> {
    pub(crate) span: Span,
    /// The length of the whole output buffer, or zero if it is not a slice.
    room: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&[u8]` and a `&mut [u8]`, or for memory promised to be as good.
unsafe impl Send for InOut<'_> {}
// SAFETY: nothing is reached through a shared reference.
unsafe impl Sync for InOut<'_> {}

opaque_debug!(InOut<'_>);

impl<'a> InOut<'a> {
    /// The first `len` bytes of `buffer`, in place.
    ///
    /// # Errors
    /// Fails if `buffer` is shorter than `len`.
    #[inline]
    pub fn prefix(buffer: &'a mut [u8], len: usize) -> Result<Self, Error> {
        Error::check_room(buffer.len(), len)?;
        let mut all = Self::from(buffer);
        all.span.len = len;
        Ok(all)
    }

    /// Reads `input`, and writes to the start of `output`.
    ///
    /// # Errors
    /// Fails if `output` is shorter than `input`.
    #[inline]
    pub fn between(input: &'a [u8], output: &'a mut [u8]) -> Result<Self, Error> {
        let mut data = Self::prefix(output, input.len())?;
        data.span.input = input.as_ptr();
        Ok(data)
    }

    /// Reads `len` bytes at `input`, and writes as many at `output`, of any alignment.
    ///
    /// This is for memory that is shared with an untrusted party, such as a guest.
    /// [`XtsKey`](crate::XtsKey), [`CbcEncrypt`](crate::CbcEncrypt) and
    /// [`AesKey::decrypt_cbc`](crate::AesKey::decrypt_cbc) form no reference to either side,
    /// load each byte of input once, store only finished output, and never read that back.
    /// So whatever the other party does, what is stored is the right result for some input.
    ///
    /// # Safety
    /// For `'a`, on whichever thread it is used, `input` must be valid for reads and `output`
    /// for writes of `len` bytes. Meanwhile no Rust reference, but to atomics, may cover the
    /// output, nor a mutable one the input. Sides that overlap in part give noise.
    ///
    /// For any operation but those three, the sides must be equal or not overlap, the output must
    /// be readable too, and nothing else may write to the input or touch the output.
    #[inline]
    pub unsafe fn from_raw(input: *const u8, output: *mut u8, len: usize) -> Self {
        Self { span: Span { input, output, len }, room: 0, borrow: PhantomData }
    }

    /// Checks that the operation is in place, and that its buffer has `len` more bytes after the
    /// data.
    #[inline]
    pub(crate) fn check_trailer(&self, len: usize) -> Result<(), Error> {
        let room = if self.span.input == self.span.output { self.room } else { 0 };
        let needed = self.span.len.saturating_add(len);
        Error::check_room(room.max(self.span.len), needed).and(Error::check_limit(needed))
    }

    /// The whole output buffer as it was given, or nothing if that was a raw pointer.
    #[inline]
    pub(crate) fn into_output(self) -> &'a mut [u8] {
        if self.room == 0 {
            return &mut [];
        }
        // SAFETY: these are the parts of a slice that was borrowed for `'a`.
        unsafe { std::slice::from_raw_parts_mut(self.span.output, self.room) }
    }
}

impl<'a> From<&'a mut [u8]> for InOut<'a> {
    #[inline]
    fn from(buffer: &'a mut [u8]) -> Self {
        let (output, len) = (buffer.as_mut_ptr(), buffer.len());
        Self { span: Span { input: output, output, len }, room: len, borrow: PhantomData }
    }
}

/// An [`InOut`] without its lifetime. It is *live* while that borrow lasts.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) input: *const u8,
    pub(crate) output: *mut u8,
    pub(crate) len: usize,
}

impl Span {
    /// All but the first `count` bytes, which it must have.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        let (input, output) = (self.input.wrapping_add(count), self.output.wrapping_add(count));
        Self { input, output, len: self.len - count }
    }

    /// Splits off the first `limit` bytes, or all that are left.
    #[inline(always)]
    pub(crate) fn take(&mut self, limit: usize) -> Self {
        let first = Self { len: self.len.min(limit), ..*self };
        *self = self.skip(first.len);
        first
    }

    /// Copies the input to the start of `buffer`.
    ///
    /// # Safety
    /// The span is live.
    #[inline]
    pub(crate) unsafe fn read(self, buffer: &mut [u8]) {
        // SAFETY: the caller's promise, and the slicing.
        unsafe { self.input.copy_to_nonoverlapping(buffer[..self.len].as_mut_ptr(), self.len) };
        // The compiler must use the copy from now on, and not go back to the original.
        std::hint::black_box(buffer);
    }

    /// Copies the start of `buffer` to the output.
    ///
    /// # Safety
    /// The span is live.
    #[inline]
    pub(crate) unsafe fn write(self, buffer: &[u8]) {
        // SAFETY: the caller's promise, and the slicing.
        unsafe { self.output.copy_from_nonoverlapping(buffer[..self.len].as_ptr(), self.len) };
    }
}
