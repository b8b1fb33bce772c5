//! The scheduler that returns jobs as they end.

use std::fmt;

use super::pool::Pool;
use super::{Job, TICKETS, Ticket};

/// A scheduler that returns each job as soon as it has ended, with the token that it was given.
///
/// Work is done when the lanes are full, so [`flush`](Self::flush) before going idle. Dropping
/// the scheduler abandons its jobs half done. It takes some tens of KiB, and allocates nothing.
///
/// ```
/// use mbuf_crypto::{Digest, Hash, HmacKey, OutOfOrder};
///
/// let key = HmacKey::new(Hash::Sha1, b"secret");
/// let (data, mut tags) = ([0; 4000], [[0; 12]; 40]);
/// let (mut scheduler, mut done) = (OutOfOrder::new(), Vec::new());
/// for (index, tag) in tags.iter_mut().enumerate() {
///     let job = Digest::hmac(&key, &data[index * 100..], tag)?;
///     done.extend(scheduler.submit(job, index));
/// }
/// done.extend(std::iter::from_fn(|| scheduler.flush()));
/// assert_eq!(done.len(), 40);
/// # Ok::<(), mbuf_crypto::Error>(())
/// ```
///
/// A buffer cannot go away while the scheduler might still use it:
///
/// ```compile_fail,E0505
/// use mbuf_crypto::{AesKey, CbcEncrypt, OutOfOrder};
///
/// let (key, mut buffer) = (AesKey::new(&[0; 16]).unwrap(), vec![0; 64]);
/// let mut scheduler = OutOfOrder::new();
/// scheduler.submit(CbcEncrypt::new(&key, [0; 16], &mut buffer[..]).unwrap(), ());
/// drop(buffer);
/// scheduler.flush();
/// ```
pub struct OutOfOrder<J: Job, T = ()> {
    pool: Pool<J, T>,
    /// From the pool's length on, the tickets that are not in use. The pool grows only while
    /// all of its jobs are in lanes, and there are under half as many lanes as tickets.
    free: [Ticket; TICKETS],
}

impl<J: Job, T> OutOfOrder<J, T> {
    /// An empty scheduler.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "there is an index for each ticket")]
    pub fn new() -> Self {
        Self { pool: Pool::new(), free: std::array::from_fn(|index| index as Ticket) }
    }

    /// Takes a job, and returns one that has ended if there is any: seldom the same one.
    #[inline(always)]
    #[must_use = "this job has ended, and is not returned again"]
    pub fn submit(&mut self, job: J, token: T) -> Option<(J, T)> {
        self.pool.insert(self.free[self.pool.len()], job, token);
        self.completed()
    }

    /// Returns a job that has ended already, and does no work.
    #[inline(always)]
    pub fn completed(&mut self) -> Option<(J, T)> {
        let ticket = self.pool.finished()?;
        // SAFETY: it was just reported.
        unsafe { self.remove(ticket) }
    }

    /// Works, with lanes idle if need be, until it can return a job. `None` means that there is no
    /// job.
    #[inline(always)]
    pub fn flush(&mut self) -> Option<(J, T)> {
        let ticket = self.pool.finish_one()?;
        // SAFETY: it was just reported.
        unsafe { self.remove(ticket) }
    }

    /// How many jobs have yet to be returned.
    pub fn len(&self) -> usize {
        self.pool.len()
    }

    /// Whether every job has been returned.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// # Safety
    /// As for [`Pool::remove`].
    #[inline(always)]
    unsafe fn remove(&mut self, ticket: Ticket) -> Option<(J, T)> {
        self.free[self.pool.len() - 1] = ticket;
        // SAFETY: the caller's promise.
        unsafe { self.pool.remove(ticket) }
    }
}

impl<J: Job, T> Default for OutOfOrder<J, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<J: Job, T> fmt::Debug for OutOfOrder<J, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutOfOrder").field("len", &self.len()).finish_non_exhaustive()
    }
}
