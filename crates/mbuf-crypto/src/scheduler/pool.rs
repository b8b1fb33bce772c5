//! The jobs that a scheduler holds, by ticket.

use super::{Finished, Job, TICKETS, Ticket};

pub(super) struct Pool<J: Job, T> {
    jobs: [Option<(J, T)>; TICKETS],
    len: usize,
    /// The only job so far. It stays out of the lanes, which would only slow it.
    lone: Option<Ticket>,
    lanes: J::Lanes,
    finished: Finished,
}

// SAFETY: the lanes point only to what jobs have borrowed, and jobs are `Send`.
unsafe impl<J: Job, T: Send> Send for Pool<J, T> {}

impl<J: Job, T> Pool<J, T> {
    #[inline]
    pub(super) fn new() -> Self {
        let (lanes, finished) = Default::default();
        Self { jobs: [const { None }; _], len: 0, lone: None, lanes, finished }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Takes a job under a `ticket` that is not in use.
    #[inline(always)]
    pub(super) fn insert(&mut self, ticket: Ticket, job: J, token: T) {
        self.len += 1;
        if self.len == 1 {
            self.lone = Some(ticket);
        } else if self.lone.is_some() {
            self.start_lone();
        }
        let (job, _) = self.jobs[usize::from(ticket)].insert((job, token));
        if self.len > 1 {
            // SAFETY: a job stays here until it has finished, and `J` keeps the borrows alive.
            unsafe { job.start(&mut self.lanes, ticket, &mut self.finished) };
        }
    }

    #[cold]
    fn start_lone(&mut self) {
        if let Some(ticket) = self.lone.take()
            && let Some((job, _)) = &self.jobs[usize::from(ticket)]
        {
            // SAFETY: as in `insert`.
            unsafe { job.start(&mut self.lanes, ticket, &mut self.finished) };
        }
    }

    /// The ticket of a job that has ended. Each is reported once.
    #[inline]
    pub(super) fn finished(&mut self) -> Option<Ticket> {
        self.finished.pop()
    }

    /// Works until a job has ended and returns its ticket, unless all have been reported.
    #[inline(always)]
    pub(super) fn finish_one(&mut self) -> Option<Ticket> {
        if let Some(ticket) = self.lone.take() {
            let (job, _) = self.jobs[usize::from(ticket)].as_ref()?;
            // SAFETY: it never entered the lanes.
            unsafe { job.run_alone() };
            return Some(ticket);
        }
        if self.len == 0 { None } else { self.finish_one_in_lanes() }
    }

    fn finish_one_in_lanes(&mut self) -> Option<Ticket> {
        loop {
            if let Some(ticket) = self.finished.pop() {
                return Some(ticket);
            }
            // SAFETY: as in `insert`.
            if !unsafe { J::advance(&mut self.lanes, &mut self.finished) } {
                return None;
            }
        }
    }

    /// # Safety
    /// `ticket` has been reported as finished since it was last inserted.
    #[inline(always)]
    pub(super) unsafe fn remove(&mut self, ticket: Ticket) -> Option<(J, T)> {
        self.len -= 1;
        let (mut job, token) = self.jobs[usize::from(ticket)].take()?;
        job.mark_ended();
        Some((job, token))
    }
}
