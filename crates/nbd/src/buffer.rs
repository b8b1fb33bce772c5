//! Bytes on their way to or from a socket, so that one system call moves many messages.

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::stream::Stream;

/// A queue of fixed capacity, whose bytes are always in one piece.
pub(crate) struct Buffer {
    space: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { space: vec![0; capacity].into(), start: 0, end: 0 }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.space[self.start..self.end]
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.space[self.start..self.end]
    }

    /// The message at the front, if all of it is there.
    #[inline]
    pub(crate) fn peek<T: FromBytes>(&self) -> Option<T> {
        T::read_from_prefix(self.bytes()).ok().map(|(message, _)| message)
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// How much can be appended.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.space.len() - self.end
    }

    /// Appends `len` bytes, for which there is room, for the caller to fill.
    #[inline]
    pub(crate) fn extend(&mut self, len: usize) -> &mut [u8] {
        self.end += len;
        &mut self.space[self.end - len..self.end]
    }

    /// Appends a message for which there is room.
    #[inline]
    pub(crate) fn push<T: Immutable + IntoBytes + ?Sized>(&mut self, message: &T) {
        self.extend(size_of_val(message)).copy_from_slice(message.as_bytes());
    }

    /// Reads once. Returns whether that has filled it, so that more may be waiting.
    #[inline]
    pub(crate) fn fill(&mut self, stream: &mut Stream) -> io::Result<bool> {
        self.fill_with(|space| stream.read(space))
    }

    /// Appends what one call of `read` gives. Returns whether that has filled the buffer.
    #[inline]
    pub(crate) fn fill_with(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        if self.start > 0 {
            self.space.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.room() > 0 {
            self.end += read(&mut self.space[self.end..])?;
        }
        Ok(self.room() == 0)
    }

    /// Writes once. Returns whether all has gone.
    #[inline]
    pub(crate) fn drain(&mut self, stream: &mut Stream) -> io::Result<bool> {
        if self.end > 0 {
            self.consume(stream.write(self.bytes())?);
        }
        Ok(stream.flush()? && self.end == 0)
    }
}
