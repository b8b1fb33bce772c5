//! How other threads have a request queue do something, and learn that it has.
//!
//! A queue looks at one flag in each turn, so ordinary commands pay nothing for any of this.

use std::mem;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_lite::StreamExt;

use super::exclusion::Exclusion;
use super::wire::Response;
use super::{LunAddress, lock};

/// The commands that a task management function is about.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    pub(super) luns: RangeInclusive<LunAddress>,
    pub(super) tag: Option<u64>,
    /// What they end with, or `None` if they are only looked for.
    pub(super) abort: Option<Response>,
}

#[derive(Clone, Debug)]
pub(super) enum Order {
    /// Find these commands, those still in the ring included, and see them ended.
    Sweep(Selection, Receipt),
    /// Start no command on these bytes of a LUN, and finish those that have started.
    /// It replaces the LUN's last fence.
    Fence(Weak<Exclusion>, Range<u64>, Receipt),
    Unfence(Weak<Exclusion>),
    /// Finish the commands of a LUN that is gone, and let go of it.
    Retire(LunAddress, Receipt),
}

impl Order {
    /// Whether it is a sweep whose function has not been answered yet.
    pub(super) fn is_awaited(&self) -> bool {
        matches!(self, Self::Sweep(_, receipt) if !receipt.0.is_closed())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Finding {
    /// The queue stopped before it had looked through its ring.
    CutShort,
    Found,
}

/// Dropped when an order has been carried out, or its queue is gone.
#[derive(Clone, Debug)]
pub(super) struct Receipt(UnboundedSender<Finding>);

impl Receipt {
    pub(super) fn note(&self, finding: Finding) {
        // Whoever gave the order may have stopped caring.
        let _ = self.0.unbounded_send(finding);
    }
}

/// Waits for all clones of a [`Receipt`].
#[derive(Debug)]
pub(super) struct Receipts {
    findings: UnboundedReceiver<Finding>,
    pub(super) found: bool,
    pub(super) cut_short: bool,
}

impl Receipts {
    pub(super) fn new() -> (Receipt, Self) {
        let (sender, findings) = unbounded();
        (Receipt(sender), Self { findings, found: false, cut_short: false })
    }

    /// If they are not, `waker` is woken when they are.
    pub(super) fn are_in(&mut self, waker: &Waker) -> bool {
        loop {
            match self.findings.poll_next(&mut Context::from_waker(waker)) {
                Poll::Ready(Some(Finding::Found)) => self.found = true,
                Poll::Ready(Some(Finding::CutShort)) => self.cut_short = true,
                poll => return poll.is_ready(),
            }
        }
    }

    pub(super) fn wait(self) {
        futures_lite::future::block_on(self.findings.count());
    }
}

/// One request queue's orders.
#[derive(Debug)]
pub(super) struct Inbox {
    has_orders: AtomicBool,
    orders: Mutex<Vec<Order>>,
    waker: Waker,
}

impl Inbox {
    pub(super) fn new(waker: &Waker) -> Arc<Self> {
        let (has_orders, orders) = Default::default();
        Arc::new(Self { has_orders, orders, waker: waker.clone() })
    }

    #[inline]
    pub(super) fn has_orders(&self) -> bool {
        self.has_orders.load(Relaxed)
    }

    pub(super) fn take(&self) -> Vec<Order> {
        let mut orders = lock(&self.orders);
        self.has_orders.store(false, Relaxed);
        mem::take(&mut orders)
    }

    pub(super) fn post(&self, order: Order) {
        let mut orders = lock(&self.orders);
        orders.push(order);
        self.has_orders.store(true, Relaxed);
        drop(orders);
        self.waker.wake_by_ref();
    }
}

/// Queues that take orders for as long as they run.
#[derive(Debug, Default)]
pub(super) struct Audience(Vec<Weak<Inbox>>);

impl Audience {
    pub(super) fn join(&mut self, inbox: &Arc<Inbox>) {
        self.0.retain(|member| member.strong_count() > 0);
        self.0.push(Arc::downgrade(inbox));
    }

    pub(super) fn tell(&self, order: Order) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.post(order.clone()));
    }
}
