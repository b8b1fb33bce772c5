//! Transactions that were acknowledged while their records are still in the logs.
//!
//! Such a transaction is durable in its log, and has written in place without a flush. It keeps
//! its lane and its rows' locks here, so live records never overlap. The flushes of later
//! transactions, on any channel, retire it: the first makes its rows durable, and the second its
//! struck header. Whoever waits for a row or a lane has those flushes made at once.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::{CachedView, Orphan, RowId, Shared, StripeGuard};
use crate::geometry::Mask;

/// Changes when a member joins, leaves or fails a request. Writes that were not flushed by then
/// may be lost or missed, so their transaction is replayed from its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Epoch {
    barrier: u64,
    failures: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The members have answered the writes in place.
    Written,
    /// The writes in place are durable, so the header may be struck.
    Flushed,
}

#[derive(Debug)]
struct Transaction {
    held: Orphan,
    peers: Mask,
    epoch: Epoch,
    stage: Stage,
}

#[derive(Debug, Default)]
struct Queue {
    transactions: Vec<Transaction>,
    /// Empty lists of rows, for the guards that leave theirs here.
    spare: Vec<Vec<RowId>>,
}

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Unretired {
    queue: Mutex<Queue>,
    /// Whether the queue has any transaction. Mappings leave none, and must not pay for the lock.
    any: AtomicBool,
    /// Whether the manager is to make a round of flushes.
    is_urgent: AtomicBool,
    failures: AtomicU64,
    /// The lanes' turns when a member last lost its cache.
    turns_at_loss: Mutex<Vec<u64>>,
    /// Whether a transaction of those turns may still be under way. It changes under their lock.
    awaits_replay: AtomicBool,
}

impl Unretired {
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub(crate) fn take_urgency(&self) -> bool {
        self.is_urgent.swap(false, SeqCst)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = change(&mut queue);
        self.any.store(!queue.transactions.is_empty(), SeqCst);
        result
    }
}

impl CachedView {
    pub(crate) fn epoch(&self) -> Epoch {
        Epoch { barrier: self.view.barrier, failures: self.shared.unretired.failures.load(SeqCst) }
    }
}

impl Shared {
    /// Takes over the lane and the rows of a transaction that began in `epoch`.
    pub(crate) fn retire_later(&self, guard: &mut StripeGuard, peers: Mask, epoch: Epoch) {
        self.unretired.change(|queue| {
            let held = guard.hand_over(queue.spare.pop().unwrap_or_default());
            queue.transactions.push(Transaction { held, peers, epoch, stage: Stage::Written });
        });
        self.waiters.wake();
    }

    /// Has the manager take the unretired transactions one stage further. The caller is one of the
    /// [waiters](Self::waiters), and asks again when it is woken.
    #[inline]
    pub(crate) fn hurry_retirement(&self) {
        if self.unretired.any() && !self.unretired.is_urgent.swap(true, SeqCst) {
            self.state().manager.wake_by_ref();
        }
    }

    /// Ends the epoch, since a member has failed a request.
    pub(super) fn note_failure(&self) {
        self.unretired.failures.fetch_add(1, SeqCst);
        self.hurry_retirement();
    }

    /// Ends the epoch, since a member may have lost what the transactions under way wrote in place.
    pub(crate) fn note_lost_cache(&self) {
        self.note_failure();
        if self.replays_writes() {
            let mut turns = self.unretired.turns_at_loss.lock();
            *turns = self.locks.turns();
            self.unretired.awaits_replay.store(true, SeqCst);
        }
    }

    /// Whether a member may lack acknowledged writes until they are replayed. Reads must then lock
    /// their rows.
    #[inline]
    pub(crate) fn awaits_replay(&self) -> bool {
        self.unretired.awaits_replay.load(SeqCst) && self.still_awaits_replay()
    }

    #[cold]
    fn still_awaits_replay(&self) -> bool {
        self.hurry_retirement();
        let turns = self.unretired.turns_at_loss.lock();
        let awaits = !self.locks.have_ended(&turns);
        self.unretired.awaits_replay.store(awaits, SeqCst);
        awaits
    }
}

/// The unretired transactions that one round of flushes takes further. Those that are still here
/// when the round fails or is dropped go to the manager.
pub(crate) struct Round {
    shared: Arc<Shared>,
    transactions: Vec<Transaction>,
}

impl Round {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), transactions: Vec::new() }
    }

    /// Takes the transactions that are at `stage`, for a round that writes to `alive`.
    pub(crate) fn take(&mut self, stage: Stage, epoch: Epoch, alive: Mask) {
        if self.shared.unretired.any() {
            self.shared.unretired.change(|queue| {
                self.transactions.extend(queue.transactions.extract_if(.., |it| it.stage == stage));
            });
            self.orphan_outdated(epoch, alive);
        }
    }

    /// The lane, the peers and the stage of each transaction.
    pub(crate) fn logs(&self) -> impl Iterator<Item = (usize, Mask, Stage)> {
        self.transactions.iter().map(|it| (it.held.lane, it.peers, it.stage))
    }

    /// Ends a round whose flushes all of `alive` have completed.
    pub(crate) fn finish(&mut self, epoch: Epoch, alive: Mask) {
        self.orphan_outdated(epoch, alive);
        if self.transactions.is_empty() {
            return;
        }
        self.shared.unretired.change(|queue| {
            for mut it in self.transactions.drain(..) {
                match mem::replace(&mut it.stage, Stage::Flushed) {
                    Stage::Written => queue.transactions.push(it),
                    Stage::Flushed => {
                        self.shared.locks.unlock(&mut it.held.rows, Some(it.held.lane));
                        queue.spare.push(it.held.rows);
                    }
                }
            }
        });
        self.shared.waiters.wake();
    }

    pub(crate) fn abandon(&mut self) {
        self.transactions.drain(..).for_each(|it| self.shared.add_orphan(it.held));
    }

    fn orphan_outdated(&mut self, epoch: Epoch, alive: Mask) {
        let is_outdated = |it: &mut Transaction| it.epoch != epoch || it.peers & !alive != 0;
        let outdated = self.transactions.extract_if(.., is_outdated);
        outdated.for_each(|it| self.shared.add_orphan(it.held));
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        self.abandon();
    }
}
