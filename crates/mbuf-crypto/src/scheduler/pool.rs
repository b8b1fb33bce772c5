//! The jobs that a scheduler holds, by ticket.

use super::{Finished, Job, TICKETS, Ticket};

pub(super) struct Pool<J: Job, T> {
    jobs: [Option<(J, T)>; TICKETS],
    /// How many are in use.
    tickets: usize,
    /// The only job, until it gets company. It has no ticket and no lane, which would only slow it.
    lone: Option<(J, T)>,
    lanes: J::Lanes,
    finished: Finished,
}

// SAFETY: the lanes point only to what jobs have borrowed, and jobs are `Send`.
unsafe impl<J: Job, T: Send> Send for Pool<J, T> {}

impl<J: Job, T> Pool<J, T> {
    #[inline]
    pub(super) fn new() -> Self {
        let (lanes, finished) = Default::default();
        Self { jobs: [const { None }; _], tickets: 0, lone: None, lanes, finished }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.tickets + usize::from(self.lone.is_some())
    }

    #[inline]
    pub(super) fn tickets(&self) -> usize {
        self.tickets
    }

    /// Takes a job. `unused` gives a ticket that is not in use, while so many are.
    #[inline(always)]
    pub(super) fn insert(&mut self, job: J, token: T, unused: impl Fn(usize) -> Ticket) {
        if self.tickets == 0 {
            if self.lone.is_none() {
                self.lone = Some((job, token));
                return;
            }
            self.start_lone(unused(0));
        }
        self.start(unused(self.tickets), job, token);
    }

    #[inline(always)]
    fn start(&mut self, ticket: Ticket, job: J, token: T) {
        self.tickets += 1;
        let (job, _) = self.jobs[usize::from(ticket)].insert((job, token));
        // SAFETY: a job stays here until it has finished, and `J` keeps the borrows alive.
        unsafe { job.start(&mut self.lanes, ticket, &mut self.finished) };
    }

    #[cold]
    fn start_lone(&mut self, ticket: Ticket) {
        if let Some((job, token)) = self.lone.take() {
            self.start(ticket, job, token);
        }
    }

    /// Does and returns the job that has had no company, if there is one.
    #[inline(always)]
    pub(super) fn finish_lone(&mut self) -> Option<(J, T)> {
        let (mut job, token) = self.lone.take()?;
        // SAFETY: it never entered the lanes.
        unsafe { job.run_alone() };
        job.mark_ended();
        Some((job, token))
    }

    /// The ticket of a job that has ended. Each is reported once.
    #[inline]
    pub(super) fn finished(&mut self) -> Option<Ticket> {
        self.finished.pop()
    }

    /// The same, but works until there is one, unless all have been reported.
    #[inline(always)]
    pub(super) fn finish_one(&mut self) -> Option<Ticket> {
        if self.tickets == 0 { None } else { self.finish_one_in_lanes() }
    }

    fn finish_one_in_lanes(&mut self) -> Option<Ticket> {
        loop {
            if let Some(ticket) = self.finished.pop() {
                return Some(ticket);
            }
            // SAFETY: as in `start`.
            if !unsafe { J::advance(&mut self.lanes, &mut self.finished) } {
                return None;
            }
        }
    }

    /// # Safety
    /// `ticket` has been reported as finished since it was last inserted.
    #[inline(always)]
    pub(super) unsafe fn remove(&mut self, ticket: Ticket) -> Option<(J, T)> {
        self.tickets -= 1;
        let (mut job, token) = self.jobs[usize::from(ticket)].take()?;
        job.mark_ended();
        Some((job, token))
    }
}
