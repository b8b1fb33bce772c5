//! Gives a command a range of a LUN to itself, whichever queues and cores use the LUN.
//!
//! Ordinary commands take no lock. Instead, the claimant has every queue put a fence around the
//! range, and goes ahead once each has finished what it had started there. Claims take turns.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::lock;
use super::orders::{Audience, Inbox, Order, Receipt, Receipts};

/// One LUN's claims.
#[derive(Debug, Default)]
pub(super) struct Exclusion {
    line: Mutex<Line>,
}

#[derive(Debug, Default)]
struct Line {
    queues: Audience,
    /// The first is fenced, or about to be.
    turns: VecDeque<Turn>,
    issued: u64,
}

#[derive(Debug)]
struct Turn {
    number: u64,
    bytes: Range<u64>,
    /// Handed to the queues when its turn comes.
    receipt: Option<Receipt>,
}

/// A place in the line. Dropping it lets the next one go.
#[derive(Debug)]
pub(super) struct Claim {
    exclusion: Arc<Exclusion>,
    number: u64,
    receipts: Receipts,
}

impl Exclusion {
    /// Adds a queue that has started nothing on the LUN, and returns the fence that it starts with.
    pub(super) fn join(&self, inbox: &Arc<Inbox>) -> Option<Range<u64>> {
        let mut line = lock(&self.line);
        line.queues.join(inbox);
        line.turns.front().map(|turn| turn.bytes.clone())
    }

    pub(super) fn claim(self: &Arc<Self>, bytes: Range<u64>) -> Claim {
        let (receipt, receipts) = Receipts::new();
        let mut line = lock(&self.line);
        line.issued += 1;
        let number = line.issued;
        line.turns.push_back(Turn { number, bytes, receipt: Some(receipt) });
        self.announce(&mut line);
        Claim { exclusion: self.clone(), number, receipts }
    }

    /// Tells the queues whose turn it is, unless they know.
    fn announce(self: &Arc<Self>, line: &mut Line) {
        match line.turns.front_mut().map(|turn| (turn.bytes.clone(), turn.receipt.take())) {
            Some((bytes, Some(receipt))) => {
                line.queues.tell(Order::Fence(Arc::downgrade(self), bytes, receipt));
            }
            Some((_, None)) => {}
            None => line.queues.tell(Order::Unfence(Arc::downgrade(self))),
        }
    }
}

impl Claim {
    /// If it is not, `waker` is woken when it is.
    pub(super) fn is_granted(&mut self, waker: &Waker) -> bool {
        self.receipts.are_in(waker)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut line = lock(&self.exclusion.line);
        line.turns.retain(|turn| turn.number != self.number);
        self.exclusion.announce(&mut line);
    }
}
