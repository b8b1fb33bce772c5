//! Ways to run jobs, over the lanes that each kind of job has.
//!
//! Work happens only within calls to a scheduler, and a scheduler's type carries its
//! jobs' borrows. So one that is dropped or leaked never touches a buffer again.

mod in_order;
mod out_of_order;
mod pool;

pub use self::in_order::InOrder;
pub use self::out_of_order::OutOfOrder;

/// Work on one buffer that can share a kernel with other work of its type.
///
/// A job borrows its keys and buffers, and leaves its results in them. Jobs of one type mix
/// freely, whatever their lengths, keys, sizes of key and hash functions. Lanes keep the
/// kernels of the first job that they get. No other crate can implement this trait.
pub trait Job: Engine + Send + Sized {
    /// Does the job by itself.
    #[inline]
    fn run(self) {
        // SAFETY: the job is ours alone.
        unsafe { self.run_alone() }
    }
}

/// Does all of `jobs`, and allocates nothing.
#[inline]
pub fn batch<J: Job>(jobs: impl IntoIterator<Item = J>) {
    /// What setting up, draining and wiping lanes costs, in [`Engine::cost`]'s units.
    const LANES_COST: usize = 640;

    let mut jobs = jobs.into_iter();
    let mut first = [const { None }; 8];
    // Lanes can save at most the time of all the jobs but the longest.
    let (mut total, mut longest) = (0, 0);
    for count in 0..first.len() {
        let Some(job) = jobs.next() else {
            return first[..count].iter_mut().filter_map(Option::take).for_each(J::run);
        };
        (total, longest) = (job.cost().saturating_add(total), job.cost().max(longest));
        first[count] = Some(job);
        if total - longest > LANES_COST {
            break;
        }
    }
    batch_in_lanes(&first, jobs);
}

/// This is kept out of `batch`, so that a few short jobs do not pay for the lanes' stack frame.
#[inline(never)]
fn batch_in_lanes<J: Job>(first: &[Option<J>], rest: impl Iterator<Item = J>) {
    let (mut lanes, mut ignored) = (J::Lanes::default(), Finished::default());
    // SAFETY: each job is dropped without giving its buffers back, and `J`'s borrows outlast this
    // call.
    unsafe {
        for job in first.iter().flatten() {
            job.start(&mut lanes, 0, &mut ignored);
        }
        for job in rest {
            job.start(&mut lanes, 0, &mut ignored);
        }
        while J::advance(&mut lanes, &mut ignored) {}
    }
}

/// Names a job while it is in a lane.
pub(crate) type Ticket = u8;

/// How many tickets there are.
const TICKETS: usize = Ticket::MAX as usize + 1;

/// What a type of job does for the schedulers. Other crates cannot name it.
pub trait Engine {
    /// Lanes take up no time until they get a job.
    #[doc(hidden)]
    type Lanes: Default;

    /// About how many bytes the job passes through a serial kernel.
    #[doc(hidden)]
    fn cost(&self) -> usize;

    /// # Safety
    /// Nothing else is using the job.
    #[doc(hidden)]
    unsafe fn run_alone(&self);

    /// Puts the job in a lane, and runs the lanes if they are then full.
    ///
    /// # Safety
    /// Until its ticket is among the `finished`, the job is not used in any other way.
    /// Whenever `lanes` is used, the borrows of all the jobs that it ever had are alive.
    #[doc(hidden)]
    unsafe fn start(&self, lanes: &mut Self::Lanes, ticket: Ticket, finished: &mut Finished);

    /// Makes some progress with the lanes as they are. Returns false if they were empty.
    ///
    /// # Safety
    /// As for `start`.
    #[doc(hidden)]
    unsafe fn advance(lanes: &mut Self::Lanes, finished: &mut Finished) -> bool;

    /// Tells the job that its results are in its buffers.
    #[doc(hidden)]
    #[inline(always)]
    fn mark_ended(&mut self) {}
}

/// A queue of the tickets whose jobs have ended. Lanes hold too few jobs to overfill it.
pub struct Finished {
    tickets: [Ticket; TICKETS],
    head: usize,
    tail: usize,
}

impl Default for Finished {
    #[inline]
    fn default() -> Self {
        Self { tickets: [0; _], head: 0, tail: 0 }
    }
}

impl Finished {
    #[inline]
    pub(crate) fn push(&mut self, ticket: Ticket) {
        let tail = self.tail;
        self.tickets[tail % TICKETS] = ticket;
        self.tail = tail.wrapping_add(1);
    }

    #[inline]
    fn pop(&mut self) -> Option<Ticket> {
        let head = self.head;
        (head != self.tail).then(|| {
            self.head = head.wrapping_add(1);
            self.tickets[head % TICKETS]
        })
    }
}
