//! The checks that every device makes of a request.

use crate::{Channel, Info, IoError, Op, Opening, Request, Shape};

/// Wraps a channel so that it gets only flushes, and aligned, non-empty operations that lie within
/// the device and that the device allows. The others are completed for it.
///
/// `shape` is an [`Info`], or a [`Shape`] for a device that can grow.
pub fn checked(
    shape: impl Into<Shape>,
    opening: &Opening<'_>,
    inner: impl Channel + 'static,
) -> Box<dyn Channel> {
    let (shape, settled) = (shape.into(), Vec::with_capacity(opening.depth()));
    Box::new(Checked { info: shape.info(), shape, settled, inner })
}

struct Checked<C> {
    /// A copy of `shape`, renewed when a request reaches past it.
    info: Info,
    shape: Shape,
    settled: Vec<Request>,
    inner: C,
}

impl<C: Channel> Channel for Checked<C> {
    #[inline]
    fn submit(&mut self, mut request: Request) {
        let mut verdict = self.info.allows(&request);
        if verdict == Err(IoError::OutOfRange) {
            self.info = self.shape.info();
            verdict = self.info.allows(&request);
        }
        request.set_result(verdict);
        if verdict.is_ok() && (request.size() > 0 || request.op() == Op::Flush) {
            self.inner.submit(request);
        } else {
            self.settled.push(request);
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if !self.settled.is_empty() {
            done.append(&mut self.settled);
        }
        self.inner.poll(done);
    }

    fn hurry(&mut self) {
        self.inner.hurry();
    }
}
