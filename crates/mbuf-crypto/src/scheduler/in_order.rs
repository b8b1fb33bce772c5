//! The scheduler that returns jobs in the order of their submission.

use std::fmt;

use super::pool::Pool;
use super::{Job, TICKETS, Ticket};
use crate::Error;

/// A scheduler that returns jobs in the order in which they came, each with its token.
///
/// Jobs that end early wait in a fixed ring. When that is full, `submit` works on the earliest
/// job even though lanes are idle. In all else it is like [`OutOfOrder`](crate::OutOfOrder).
///
/// ```
/// use mbuf_crypto::{AesKey, CbcEncrypt, InOrder};
///
/// let key = AesKey::new(&[7; 32])?;
/// let mut packets = [vec![0; 9008], vec![0; 48], vec![0; 560]];
/// let (mut scheduler, mut sent) = (InOrder::new(), Vec::new());
/// for packet in &mut packets {
///     sent.extend(scheduler.submit(CbcEncrypt::new(&key, [1; 16], &mut packet[..])?, ()));
/// }
/// sent.extend(std::iter::from_fn(|| scheduler.flush()));
/// let lengths = sent.into_iter().map(|(job, ())| job.into_output().len());
/// assert!(lengths.eq([9008, 48, 560]));
/// # Ok::<(), mbuf_crypto::Error>(())
/// ```
pub struct InOrder<J: Job, T = ()> {
    pool: Pool<J, T>,
    depth: usize,
    earliest: Ticket,
    next: Ticket,
    ended: [bool; TICKETS],
}

impl<J: Job, T> InOrder<J, T> {
    /// An empty scheduler, with a ring of 256 jobs.
    #[inline]
    pub fn new() -> Self {
        Self { pool: Pool::new(), depth: TICKETS, earliest: 0, next: 0, ended: [false; _] }
    }

    /// An empty scheduler, with a ring of `depth` jobs. A smaller ring bounds a job's wait, and
    /// idles more lanes.
    ///
    /// # Errors
    /// Fails unless `depth` is from 1 to 256.
    #[inline]
    pub fn with_depth(depth: usize) -> Result<Self, Error> {
        let valid = (1..=TICKETS).contains(&depth);
        if valid { Ok(Self { depth, ..Self::new() }) } else { Err(Error::Depth(depth)) }
    }

    /// Takes a job, and returns the earliest one if it has ended or the ring is full.
    #[inline(always)]
    #[must_use = "this job has ended, and is not returned again"]
    pub fn submit(&mut self, job: J, token: T) -> Option<(J, T)> {
        self.pool.insert(self.next, job, token);
        self.next = self.next.wrapping_add(1);
        if self.pool.len() == self.depth { self.flush() } else { self.completed() }
    }

    /// Returns the earliest job if it has ended already, and does no work.
    #[inline(always)]
    pub fn completed(&mut self) -> Option<(J, T)> {
        while let Some(ticket) = self.pool.finished() {
            self.ended[usize::from(ticket)] = true;
        }
        let earliest = self.earliest;
        if !std::mem::take(&mut self.ended[usize::from(earliest)]) {
            return None;
        }
        self.earliest = earliest.wrapping_add(1);
        // SAFETY: it was marked when it was reported.
        unsafe { self.pool.remove(earliest) }
    }

    /// Works until it can return the earliest job. `None` means that there is no job.
    #[inline(always)]
    pub fn flush(&mut self) -> Option<(J, T)> {
        while !self.ended[usize::from(self.earliest)] {
            self.ended[usize::from(self.pool.finish_one()?)] = true;
        }
        self.completed()
    }

    /// How many jobs have yet to be returned.
    pub fn len(&self) -> usize {
        self.pool.len()
    }

    /// Whether every job has been returned.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<J: Job, T> Default for InOrder<J, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<J: Job, T> fmt::Debug for InOrder<J, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("InOrder");
        fields.field("len", &self.len()).field("depth", &self.depth).finish_non_exhaustive()
    }
}
