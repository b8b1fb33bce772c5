//! How other threads have a request queue do something, and learn that it has.
//!
//! A queue looks at one flag in each turn, so ordinary commands pay nothing for any of this.

use std::mem;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_lite::StreamExt;
use parking_lot::Mutex;

use super::LunAddress;
use super::range_lock::RangeLock;
use super::wire::Response;

/// The commands that a task management function is about.
#[derive(Clone, Debug)]
pub(super) struct TaskFilter {
    pub(super) luns: RangeInclusive<LunAddress>,
    pub(super) tag: Option<u64>,
    /// The response that the commands end with, or `None` if they are only looked for.
    pub(super) abort: Option<Response>,
}

#[derive(Clone, Debug)]
pub(super) enum Message {
    /// Find these commands, those still in the ring included, and see them ended.
    Tmf(TaskFilter, Completion),
    /// Start no command on these bytes of a LUN, and finish those that have started.
    /// It replaces the LUN's last fence.
    Fence(Weak<RangeLock>, Range<u64>, Completion),
    Unfence(Weak<RangeLock>),
    /// Finish the commands of a LUN that is gone, and let go of it.
    RemoveLun(LunAddress, Completion),
}

impl Message {
    /// Whether this is a task management function that has not been answered yet.
    pub(super) fn is_awaited(&self) -> bool {
        matches!(self, Self::Tmf(_, completion) if !completion.0.is_closed())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TmfOutcome {
    /// The queue stopped before it had looked through its ring.
    Interrupted,
    Found,
}

/// A token that is dropped when a queue has carried a message out, or its queue is gone.
#[derive(Clone, Debug)]
pub(super) struct Completion(UnboundedSender<TmfOutcome>);

impl Completion {
    pub(super) fn note(&self, outcome: TmfOutcome) {
        // Whoever sent the message may have stopped caring.
        let _ = self.0.unbounded_send(outcome);
    }
}

/// Waits for all clones of a [`Completion`].
#[derive(Debug)]
pub(super) struct Completions {
    outcomes: UnboundedReceiver<TmfOutcome>,
    pub(super) found: bool,
    pub(super) interrupted: bool,
}

impl Completions {
    pub(super) fn new() -> (Completion, Self) {
        let (sender, outcomes) = unbounded();
        (Completion(sender), Self { outcomes, found: false, interrupted: false })
    }

    /// Whether every queue is done. If not, `waker` is woken when they are.
    pub(super) fn poll_done(&mut self, waker: &Waker) -> bool {
        loop {
            match self.outcomes.poll_next(&mut Context::from_waker(waker)) {
                Poll::Ready(Some(TmfOutcome::Found)) => self.found = true,
                Poll::Ready(Some(TmfOutcome::Interrupted)) => self.interrupted = true,
                poll => return poll.is_ready(),
            }
        }
    }

    pub(super) async fn wait(self) {
        self.outcomes.count().await;
    }
}

/// One request queue's messages.
#[derive(Debug)]
pub(super) struct Mailbox {
    has_messages: AtomicBool,
    messages: Mutex<Vec<Message>>,
    waker: Waker,
}

impl Mailbox {
    pub(super) fn new(waker: &Waker) -> Arc<Self> {
        let (has_messages, messages) = Default::default();
        Arc::new(Self { has_messages, messages, waker: waker.clone() })
    }

    #[inline]
    pub(super) fn has_messages(&self) -> bool {
        self.has_messages.load(Relaxed)
    }

    pub(super) fn take(&self) -> Vec<Message> {
        let mut messages = self.messages.lock();
        self.has_messages.store(false, Relaxed);
        mem::take(&mut messages)
    }

    pub(super) fn post(&self, message: Message) {
        let mut messages = self.messages.lock();
        messages.push(message);
        self.has_messages.store(true, Relaxed);
        drop(messages);
        self.waker.wake_by_ref();
    }
}

/// The queues that get a broadcast, for as long as they run.
#[derive(Debug, Default)]
pub(super) struct Subscribers(Vec<Weak<Mailbox>>);

impl Subscribers {
    pub(super) fn join(&mut self, mailbox: &Arc<Mailbox>) {
        self.0.retain(|member| member.strong_count() > 0);
        self.0.push(Arc::downgrade(mailbox));
    }

    pub(super) fn broadcast(&self, message: Message) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|mailbox| mailbox.post(message.clone()));
    }
}
