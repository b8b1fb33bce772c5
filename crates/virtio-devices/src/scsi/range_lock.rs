//! Gives a command a range of a LUN to itself, whichever queues and cores use the LUN.
//!
//! Ordinary commands take no lock. Instead, the claimant has every queue put a fence around the
//! range, and goes ahead once each has finished what it had started there. Claims take turns.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use super::mailbox::{Completion, Completions, Mailbox, Message, Subscribers};

/// One LUN's claims.
#[derive(Debug, Default)]
pub(super) struct RangeLock {
    waiters: Mutex<Waiters>,
}

#[derive(Debug, Default)]
struct Waiters {
    queues: Subscribers,
    /// The claims in order. The first is fenced, or about to be.
    queue: VecDeque<Waiter>,
    issued: u64,
}

#[derive(Debug)]
struct Waiter {
    number: u64,
    bytes: Range<u64>,
    /// Sent to the queues when this claim is first.
    completion: Option<Completion>,
}

/// A request for a range, which waits its turn. Dropping it lets the next one go.
#[derive(Debug)]
pub(super) struct Claim {
    range_lock: Arc<RangeLock>,
    number: u64,
    completions: Completions,
}

impl RangeLock {
    /// Adds a queue that has started nothing on the LUN, and returns the fence that it starts with.
    pub(super) fn join(&self, mailbox: &Arc<Mailbox>) -> Option<Range<u64>> {
        let mut waiters = self.waiters.lock();
        waiters.queues.join(mailbox);
        waiters.queue.front().map(|waiter| waiter.bytes.clone())
    }

    pub(super) fn claim(self: &Arc<Self>, bytes: Range<u64>) -> Claim {
        let (completion, completions) = Completions::new();
        let mut waiters = self.waiters.lock();
        waiters.issued += 1;
        let number = waiters.issued;
        waiters.queue.push_back(Waiter { number, bytes, completion: Some(completion) });
        self.broadcast_fence(&mut waiters);
        Claim { range_lock: self.clone(), number, completions }
    }

    /// Tells the queues whose turn it is, unless they know.
    fn broadcast_fence(self: &Arc<Self>, waiters: &mut Waiters) {
        match waiters
            .queue
            .front_mut()
            .map(|waiter| (waiter.bytes.clone(), waiter.completion.take()))
        {
            Some((bytes, Some(completion))) => {
                waiters.queues.broadcast(Message::Fence(Arc::downgrade(self), bytes, completion));
            }
            Some((_, None)) => {}
            None => waiters.queues.broadcast(Message::Unfence(Arc::downgrade(self))),
        }
    }
}

impl Claim {
    /// Whether the range is the claimant's. If not, `waker` is woken when it is.
    pub(super) fn is_granted(&mut self, waker: &Waker) -> bool {
        self.completions.poll_done(waker)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut waiters = self.range_lock.waiters.lock();
        waiters.queue.retain(|waiter| waiter.number != self.number);
        self.range_lock.broadcast_fence(&mut waiters);
    }
}
