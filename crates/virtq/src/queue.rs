//! What both layouts share: the chains, and the order in which they are returned.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{Ordering, fence};

use guest_mem::{DirtyLog, Lease};

use crate::chain::State;
use crate::ring::{AnyRing, Ring, with_ring};
use crate::{Chain, ChainId, Position, QueueConfig, RingError};

#[derive(Debug)]
struct Chains {
    /// The chains, which are made as they are needed, up to `depth`, so that a queue starts quickly.
    all: Vec<Chain>,
    depth: u16,
    free: Vec<ChainId>,
    /// With `IN_ORDER`, the popped chains that are not yet in `finished`, oldest first.
    order: Option<VecDeque<ChainId>>,
    /// The chains that the next `publish` returns.
    finished: Vec<ChainId>,
}

/// A running queue.
#[derive(Debug)]
pub struct Queue {
    ring: AnyRing,
    chains: Chains,
    memory: Lease,
    dirty: Option<DirtyLog>,
    size: u16,
    closed: bool,
    unsignalled: bool,
}

impl Queue {
    pub(crate) fn new(config: &QueueConfig, memory: &Lease, depth: u16) -> Result<Self, RingError> {
        let ring = AnyRing::new(config, memory)?;
        let chains = Chains {
            all: Vec::new(),
            depth,
            free: Vec::with_capacity(depth.into()),
            order: config.is_in_order().then(|| VecDeque::with_capacity(depth.into())),
            finished: Vec::with_capacity(depth.into()),
        };
        let (memory, dirty) = (memory.clone(), config.dirty.clone());
        let (size, closed) = (config.size, false);
        let mut queue = Self { ring, chains, memory, dirty, size, closed, unsignalled: false };
        queue.disable_notifications();
        Ok(queue)
    }

    /// The descriptors in the ring.
    pub fn size(&self) -> u16 {
        self.size
    }

    /// The most chains that can be popped and not yet published.
    pub fn depth(&self) -> usize {
        self.chains.depth.into()
    }

    /// Appends up to `max` new chains to `popped`.
    ///
    /// After an error, the chains before the bad one are in `popped` and are to be completed as
    /// usual. The bad one stays in the ring.
    #[inline]
    pub fn pop(&mut self, max: usize, popped: &mut Vec<ChainId>) -> Result<(), RingError> {
        let Self { chains, memory, closed, .. } = self;
        with_ring!(&mut self.ring, ring => {
            let max = if *closed { max.min(ring.replays()) } else { max };
            chains.pop(ring, max, memory, popped)
        })
    }

    /// The buffers of a popped chain.
    ///
    /// # Panics
    ///
    /// If `id` is not from this queue.
    #[inline]
    pub fn chain(&self, id: ChainId) -> &Chain {
        &self.chains.all[usize::from(id.0)]
    }

    /// Ends a chain, of whose writable buffers the first `written` bytes were written. Those go
    /// into the dirty log. Does nothing to a chain that is not in flight.
    #[inline(always)]
    pub fn complete(&mut self, id: ChainId, written: u32) {
        self.end(id, written, false);
    }

    /// Like [`complete`](Self::complete), where one of the bytes written is the chain's last, as the
    /// status of virtio-blk is.
    #[inline(always)]
    pub fn complete_with_status(&mut self, id: ChainId, written: u32) {
        self.end(id, written, true);
    }

    #[inline(always)]
    fn end(&mut self, id: ChainId, written: u32, has_trailer: bool) {
        let Chains { all, order, finished, .. } = &mut self.chains;
        let Some(chain) = all.get_mut(usize::from(id.0)).filter(|c| c.state == State::InFlight)
        else {
            return;
        };
        (chain.state, chain.written) = (State::Complete, written);
        // A lone request's driver is watching those lines.
        if finished.len() == 1 {
            with_ring!(&self.ring, ring => ring.prefetch_turnaround());
        }
        if let Some(dirty) = &self.dirty {
            let (list, end) = (chain.writable(), chain.writable().len());
            dirty.mark_part(list, 0..written.saturating_sub(has_trailer.into()) as usize);
            dirty.mark_part(list, end.saturating_sub(has_trailer.into())..end);
        }
        let Some(order) = order else { return finished.push(id) };
        while let Some(id) =
            order.pop_front_if(|id| all[usize::from(id.0)].state == State::Complete)
        {
            finished.push(id);
        }
    }

    /// Puts all of a chain's writable buffers in the dirty log, when more than
    /// [`complete`](Self::complete) is told may have been written, as by a read that failed.
    pub fn mark_written(&self, id: ChainId) {
        if let Some(dirty) = &self.dirty {
            dirty.mark_part(self.chain(id).writable(), 0..usize::MAX);
        }
    }

    /// Returns the completed chains to the driver: all, or with `IN_ORDER` those whose turn it is.
    #[inline]
    pub fn publish(&mut self) {
        let Chains { all, free, finished, .. } = &mut self.chains;
        if finished.is_empty() {
            return;
        }
        with_ring!(&mut self.ring, ring => ring.publish(all, finished, self.dirty.as_ref()));
        self.unsignalled = true;
        for id in finished.drain(..) {
            all[usize::from(id.0)].state = State::Free;
            free.push(id);
        }
    }

    /// Whether the driver wants an interrupt for what was published since the last call.
    #[inline]
    pub fn needs_interrupt(&mut self) -> bool {
        mem::take(&mut self.unsignalled) && {
            // The driver asks, fences, then looks at the ring: one of us sees the other's store.
            fence(Ordering::SeqCst);
            with_ring!(&mut self.ring, ring => ring.wants_interrupt())
        }
    }

    /// Asks the driver to notify. Returns false if [`pop`](Self::pop) has work already, for which
    /// no notification may come.
    pub fn enable_notifications(&mut self) -> bool {
        with_ring!(&mut self.ring, ring => {
            ring.set_notifications(true, self.dirty.as_ref());
            fence(Ordering::SeqCst);
            let offered = ring.replays() > 0 || (!self.closed && ring.has_available());
            !offered || self.chains.free.is_empty() && self.chains.all.len() == self.depth()
        })
    }

    /// Asks the driver not to notify.
    pub fn disable_notifications(&mut self) {
        with_ring!(&mut self.ring, ring => ring.set_notifications(false, self.dirty.as_ref()));
    }

    /// Takes nothing new from the driver. Chains from the in-flight log are still popped.
    pub fn close(&mut self) {
        self.closed = true;
    }

    /// Gives up a chain unfinished, to be [put back](Self::put_back). Returns false, and does
    /// nothing, unless the queue is closed.
    pub fn leave(&mut self, id: ChainId) -> bool {
        let chain = self.chains.all.get_mut(usize::from(id.0));
        let chain = chain.filter(|c| c.state == State::InFlight && self.closed);
        chain.map(|chain| chain.state = State::Left).is_some()
    }

    /// Makes all that a closed and [idle](Self::is_idle) queue has not returned available again, as
    /// if it had never been popped. Any device can then go on from the [position](Self::position).
    ///
    /// Returns the chains that were put back. With `IN_ORDER` those include the ones that had
    /// completed behind one that was left.
    pub fn put_back(&mut self) -> Vec<ChainId> {
        if !self.closed || !self.is_idle() {
            return Vec::new();
        }
        let Chains { all, free, order, .. } = &mut self.chains;
        let is_left = |id: &ChainId| all[usize::from(id.0)].state == State::Left;
        let ids: Vec<_> = match order {
            Some(order) => order.drain(..).collect(),
            None => (0..).map(ChainId).take(all.len()).filter(is_left).collect(),
        };
        with_ring!(&mut self.ring, ring => ring.put_back(all, &ids, self.dirty.as_ref()));
        ids.iter().for_each(|id| all[usize::from(id.0)].state = State::Free);
        free.extend(&ids);
        ids
    }

    /// Whether every popped chain is published, or is left or waits for one that is.
    pub fn is_idle(&self) -> bool {
        let Chains { all, free, finished, .. } = &self.chains;
        free.len() == all.len()
            || self.has_left()
                && finished.is_empty()
                && all.iter().all(|c| c.state != State::InFlight)
    }

    /// Whether the queue [is idle](Self::is_idle), and has nothing left to pop again or to put back.
    pub fn is_drained(&self) -> bool {
        self.is_idle() && with_ring!(&self.ring, ring => ring.replays()) == 0 && !self.has_left()
    }

    fn has_left(&self) -> bool {
        self.closed && self.chains.all.iter().any(|chain| chain.state == State::Left)
    }

    /// Where a drained queue goes on.
    pub fn position(&self) -> Position {
        with_ring!(&self.ring, ring => ring.position())
    }
}

impl Chains {
    #[cold]
    fn grow(&mut self, more: usize, memory: &Lease) {
        for id in (0..self.depth).skip(self.all.len()).take(more) {
            self.all.push(Chain::new(memory));
            self.free.push(ChainId(id));
        }
    }

    #[inline(never)]
    fn pop(
        &mut self,
        ring: &mut impl Ring,
        max: usize,
        memory: &Lease,
        popped: &mut Vec<ChainId>,
    ) -> Result<(), RingError> {
        if self.free.len() < max && self.all.len() < usize::from(self.depth) {
            self.grow(max - self.free.len(), memory);
        }
        // What is read after such a fault is zeros, not the driver's doing.
        let lost = |error| if memory.is_faulted() { RingError::MemoryLost } else { error };
        let count = ring.begin_burst(max.min(self.free.len())).map_err(lost)?;
        if memory.is_faulted() {
            return Err(RingError::MemoryLost);
        }
        ring.prefetch_tables(count, memory);
        for _ in 0..count {
            let Some(&id) = self.free.last() else { break };
            let chain = &mut self.all[usize::from(id.0)];
            if !ring.pop(chain, memory).map_err(lost)? {
                break;
            }
            chain.state = State::InFlight;
            self.free.pop();
            if let Some(order) = &mut self.order {
                order.push_back(id);
            }
            popped.push(id);
        }
        Ok(())
    }
}
