//! One operation on a device, owned by whoever is working on it.

use guest_mem::Scatter;

use crate::IoError;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Fills the request's data.
    Read,
    /// Stores the request's data.
    Write,
    /// Makes durable every change that had completed, on any channel, when this was submitted.
    Flush,
    /// Lets the device free a range, which then reads as zeros or as before. Only a
    /// [`Crypt`](crate::Crypt) that was asked to pass discards on leaves noise instead.
    Discard {
        /// The length in bytes.
        len: u64,
    },
    /// Makes a range read as zeros.
    WriteZeroes {
        /// The length in bytes.
        len: u64,
        /// Whether the device may free the range.
        unmap: bool,
    },
}

#[derive(Debug)]
struct Fields {
    op: Op,
    offset: u64,
    fua: bool,
    failfast: bool,
    result: Result<(), IoError>,
    tag: u64,
    data: Scatter,
}

/// An operation with its buffers and its result. It is the size of a pointer, and meant for reuse.
#[derive(Debug)]
pub struct Request(Box<Fields>);

impl Request {
    /// A flush, with no data.
    pub fn new() -> Self {
        let data = Scatter::with_capacity(4);
        Self(Box::new(Fields {
            op: Op::Flush,
            offset: 0,
            fua: false,
            failfast: false,
            result: Ok(()),
            tag: 0,
            data,
        }))
    }

    /// Makes this a new operation at a byte offset, keeping only its data and its tag.
    #[inline]
    pub fn prepare(&mut self, op: Op, offset: u64) {
        let fields = &mut *self.0;
        (fields.op, fields.offset, fields.fua, fields.result) = (op, offset, false, Ok(()));
        fields.failfast = false;
    }

    /// The operation.
    #[inline]
    pub fn op(&self) -> Op {
        self.0.op
    }

    /// Where the operation starts, in bytes.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.0.offset
    }

    /// Moves the operation. A layer that does so moves it back before returning the request.
    #[inline]
    pub fn set_offset(&mut self, offset: u64) {
        self.0.offset = offset;
    }

    /// The bytes of the device that the operation covers.
    #[inline]
    pub fn size(&self) -> u64 {
        match self.0.op {
            Op::Read | Op::Write => self.0.data.len() as u64,
            Op::Discard { len } | Op::WriteZeroes { len, .. } => len,
            Op::Flush => 0,
        }
    }

    /// Whether the change must be on stable storage before it completes (force unit access).
    #[inline]
    pub fn is_fua(&self) -> bool {
        self.0.fua
    }

    /// See [`is_fua`](Self::is_fua).
    #[inline]
    pub fn set_fua(&mut self, fua: bool) {
        self.0.fua = fua;
    }

    /// Whether the request fails with a [transient](IoError::is_transient) error where it would
    /// otherwise wait with no time limit, as for space in a pool. A layer copies this to its own
    /// requests.
    #[inline]
    pub fn is_failfast(&self) -> bool {
        self.0.failfast
    }

    /// See [`is_failfast`](Self::is_failfast).
    #[inline]
    pub fn set_failfast(&mut self, failfast: bool) {
        self.0.failfast = failfast;
    }

    /// The buffers of a read or a write.
    #[inline]
    pub fn data(&self) -> &Scatter {
        &self.0.data
    }

    /// See [`data`](Self::data).
    #[inline]
    pub fn data_mut(&mut self) -> &mut Scatter {
        &mut self.0.data
    }

    /// A number that is the submitter's own. It comes back as it was.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// See [`tag`](Self::tag).
    #[inline]
    pub fn set_tag(&mut self, tag: u64) {
        self.0.tag = tag;
    }

    /// The outcome, once a channel has returned the request.
    #[inline]
    pub fn result(&self) -> Result<(), IoError> {
        self.0.result
    }

    /// Records the outcome. A request that was just prepared has succeeded.
    #[inline]
    pub fn set_result(&mut self, result: Result<(), IoError>) {
        self.0.result = result;
    }
}

impl Default for Request {
    fn default() -> Self {
        Self::new()
    }
}
