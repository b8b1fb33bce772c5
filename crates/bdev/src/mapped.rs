//! Requests served by copying to and from mapped memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use guest_mem::{Copier, Mapping, OutOfRange, Scatter};

use crate::ram::Chunks;
use crate::{Channel, Op, Opening, Request};

/// The bytes that one poll copies, about 10 µs of work, so that large requests take turns with
/// the core's other devices.
const COPY_BUDGET: usize = 128 << 10;

/// The most requests whose first bytes a poll prefetches: as many of 4 KiB as it copies.
const APPROACHED: usize = COPY_BUDGET / 4096;

/// The bytes that one poll frees: one huge page, which then need not be split. No step of a
/// request crosses a multiple of it.
const RELEASE_STEP: usize = Mapping::HUGE_PAGE;

/// Works through its requests in order. They must lie within the mapping.
pub(crate) struct MappedChannel {
    memory: Arc<Mapping>,
    /// Which parts of `memory` exist, unless all that it is asked for do.
    pub(crate) chunks: Option<Chunks>,
    waiting: VecDeque<Request>,
    /// How much of the first waiting request is done.
    progress: usize,
    part: Scatter,
    waker: Waker,
}

impl MappedChannel {
    pub(crate) fn new(memory: Arc<Mapping>, opening: &Opening<'_>) -> Self {
        Self {
            memory,
            chunks: None,
            waiting: VecDeque::with_capacity(opening.depth()),
            progress: 0,
            part: Scatter::with_capacity(32),
            waker: opening.waker().clone(),
        }
    }
}

impl Channel for MappedChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if self.waiting.is_empty() {
            return;
        }
        // With nothing between them, the page-table walks overlap.
        for read in self.waiting.iter().take(APPROACHED).filter(|it| it.op() == Op::Read) {
            self.memory.prefetch(byte_range(read).start);
        }
        // Dropped, and so fenced, before the caller sees `done`.
        let mut copier = Copier::new(&self.memory);
        let mut budget = COPY_BUDGET;
        while let Some(mut request) = self.waiting.pop_front() {
            let whole = byte_range(&request);
            let start = whole.start + self.progress;
            let frees =
                matches!(request.op(), Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. });
            let limit = RELEASE_STEP - start % RELEASE_STEP;
            let limit = if frees { limit } else { limit.min(budget) };
            let len = (whole.end - start).min(limit);
            let finishes = start + len == whole.end;

            let data = part_of(request.data(), self.progress, len, &mut self.part);
            let absent = self.chunks.as_ref().filter(|chunks| !chunks.has(start));
            let outcome = match request.op() {
                Op::Read if absent.is_some() => data.map(Scatter::zero),
                Op::Read => {
                    let following = self.waiting.front().filter(|next| next.op() == Op::Read);
                    let next = if finishes {
                        following.map(|r| byte_range(r).start)
                    } else {
                        Some(start + len)
                    };
                    data.and_then(|data| copier.read(start, data, next))
                }
                Op::Write => {
                    if let Some(chunks) = absent {
                        chunks.add(start);
                        budget = 0;
                    }
                    data.and_then(|data| copier.write(start, data))
                }
                Op::Flush => Ok(()),
                _ if absent.is_some() => Ok(()),
                _ if frees => match &self.chunks {
                    Some(chunks) if len == RELEASE_STEP => chunks.remove(start),
                    _ => self.memory.release(start, len),
                },
                _ => self.memory.zero(start, len),
            };

            if finishes || outcome.is_err() {
                request.set_result(outcome.map_err(Into::into));
                done.push(request);
                self.progress = 0;
            } else {
                self.waiting.push_front(request);
                self.progress += len;
            }
            budget = budget.saturating_sub(len);
            if budget == 0 && !self.waiting.is_empty() {
                self.waker.wake_by_ref();
                break;
            }
        }
    }
}

/// `len` bytes of `data` from `skip` on, viewed through `spare` unless that is all of it.
#[inline]
fn part_of<'a>(
    data: &'a Scatter,
    skip: usize,
    len: usize,
    spare: &'a mut Scatter,
) -> Result<&'a Scatter, OutOfRange> {
    if len == data.len() {
        Ok(data)
    } else {
        spare.assign(data, skip..skip + len).map(|()| &*spare)
    }
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the request lies within a mapping")]
fn byte_range(request: &Request) -> Range<usize> {
    let start = request.offset() as usize;
    start..start + request.size() as usize
}
