//! Ingress, the first half of a burst: copy the headers, check them, and group the frames by
//! destination.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use crate::egress::{self, Burst};
use crate::fdb::HashSlot;
use crate::frame::{BURST, FrameSet, Head, StagedFrame};
use crate::ingress_filter::{IngressFilter, Route};
use crate::offload::finish::Finisher;
use crate::port::Queues;
use crate::stats::FrameCount;
use crate::table::{PortEntry, PortId, Table};
use crate::{Frame, Port, Quota, Reason, Switch};

/// One transmit queue's way into a switch. After its port is dropped, it takes no frames.
#[derive(Debug)]
pub struct Ingress {
    switch: Switch,
    table: Arc<Table>,
    id: Option<PortId>,
    queues: Arc<Queues>,
    queue: usize,
    heads: Box<[Head; BURST]>,
    groups: Groups,
    finisher: Finisher,
}

/// A burst's frames, by the port that they go to.
#[derive(Debug, Default)]
struct Groups {
    by_port: Vec<FrameSet>,
    /// The ports whose sets are not empty.
    ports: Vec<PortId>,
}

impl Groups {
    #[inline(always)]
    fn add(&mut self, port: PortId, frames: FrameSet) {
        // A port that is newer than our table may have taught the switch an address already.
        let Some(set) = self.by_port.get_mut(usize::from(port)) else {
            return self.add_unknown(port, frames);
        };
        if set.is_empty() && !frames.is_empty() {
            self.ports.push(port);
        }
        set.0 |= frames.0;
    }

    #[cold]
    fn add_unknown(&mut self, port: PortId, frames: FrameSet) {
        self.make_room(usize::from(port) + 1);
        self.add(port, frames);
    }

    fn make_room(&mut self, ports: usize) {
        self.by_port.resize(ports.max(self.by_port.len()), FrameSet::default());
        self.ports.reserve(ports);
    }
}

impl Ingress {
    pub(crate) fn new(port: &Port, queue: u16) -> Self {
        let mut ingress = Self {
            switch: port.switch.clone(),
            table: port.switch.table(),
            id: Some(port.id),
            queues: port.queues.clone(),
            queue: queue.into(),
            heads: Box::new([Head([0; Head::BYTES]); BURST]),
            groups: Groups::default(),
            finisher: Finisher::new(),
        };
        ingress.take_table();
        ingress
    }

    #[cold]
    fn take_table(&mut self) {
        self.table = self.switch.table();
        let is_ours = |port: &PortEntry| Arc::ptr_eq(&port.queues, &self.queues);
        self.id = self.id.filter(|&id| self.table.port(id).is_some_and(is_ours));
        self.groups.make_room(self.table.ports.len());
    }

    #[inline(always)]
    fn refresh(&mut self) {
        if self.switch.generation() > self.table.generation {
            self.take_table();
        }
    }

    /// The quota for the port's next burst, or else how long to wait for one.
    #[inline]
    pub fn quota(&mut self, now: Instant) -> Result<Quota, Duration> {
        self.refresh();
        self.id.and_then(|id| self.table.port(id)).ok_or(Duration::MAX)?.limits.quota(now)
    }

    /// Counts frames that the port lost before it could hand them over.
    pub fn count_drops(&self, reason: Reason, frames: u64) {
        self.queues.events.dropped(reason, frames);
    }

    /// Takes frames to wherever they go. They count against the port's [`quota`](Self::quota).
    #[inline]
    pub fn forward<'a>(&mut self, frames: impl IntoIterator<Item = Frame<'a>>, now: Instant) {
        let mut frames = frames.into_iter();
        while self.forward_some(&mut frames, now) == BURST {}
    }

    /// Forwards at most one burst, and returns how many frames that was.
    #[inline(always)]
    pub(crate) fn forward_some<'a>(
        &mut self,
        mut frames: impl Iterator<Item = Frame<'a>>,
        now: Instant,
    ) -> usize {
        let (mut staged, mut bytes) = (ArrayVec::<StagedFrame<'a>, BURST>::new(), 0);
        for head in &mut *self.heads {
            let Some(Frame { body, offload }) = frames.next() else { break };
            bytes += body.len as u64;
            #[expect(clippy::cast_possible_truncation, reason = "a head is 64 bytes")]
            let head_len = body.read(&mut head.0) as u8;
            staged.push(StagedFrame {
                body: body.skip(Head::BYTES),
                offload,
                head_len,
                tag: 0,
                mtu: 0,
            });
        }
        if let frames @ 1.. = staged.len() as u64 {
            self.forward_burst(&mut staged, FrameCount { frames, bytes }, now);
        }
        staged.len()
    }

    #[inline(never)]
    fn forward_burst(&mut self, frames: &mut [StagedFrame<'_>], count: FrameCount, now: Instant) {
        self.refresh();
        let Self { table, heads, groups, finisher, queues, .. } = self;
        queues.ingresses[self.queue].0.add(count);
        let Some(port) = self.id.and_then(|id| table.port(id)) else {
            return queues.events.dropped(Reason::Down, count.frames);
        };
        port.limits.charge(count, now);
        for writer in &port.captures {
            frames
                .iter()
                .zip(&**heads)
                .for_each(|(frame, head)| writer.record(&frame.packet(head)));
        }
        if !port.config.up || port.config.is_mirror() {
            let reason = if port.config.up { Reason::Mirror } else { Reason::Down };
            return queues.events.dropped(reason, count.frames);
        }

        let filter = IngressFilter::new(table, port, now, self.switch.second(now));
        let mut slots = [[HashSlot::default(); 2]; BURST];
        let mut admitted = admit(&filter, frames, heads, &mut slots, queues);
        let flooded = match table.is_hub {
            true => admitted,
            false => route(&filter, frames, heads, &slots, &mut admitted, groups, queues),
        };
        if !flooded.is_empty() {
            flood(table, port, frames, flooded, groups);
        }
        port.mirrors.iter().for_each(|&mirror| groups.add(mirror, admitted));
        dispatch(table, port, &mut Burst { heads, frames, finisher }, groups);
    }
}

/// Returns the frames that are admitted, and prefetches their addresses' entries.
#[inline(never)]
fn admit(
    filter: &IngressFilter<'_>,
    frames: &mut [StagedFrame<'_>],
    heads: &mut [Head; BURST],
    slots: &mut [[HashSlot; 2]; BURST],
    from: &Queues,
) -> FrameSet {
    let mut admitted = FrameSet::first(frames.len());
    for (nth, frame) in frames.iter_mut().enumerate().take(BURST) {
        match filter.admit(&mut heads[nth], frame) {
            Ok(()) => slots[nth] = filter.prefetch(&heads[nth], frame.vlan()),
            Err(reason) => {
                admitted.remove(nth);
                from.events.dropped(reason, 1);
            }
        }
    }
    admitted
}

/// Groups the `admitted` frames, takes out those with a bad source, and returns those to flood.
#[inline(never)]
fn route(
    filter: &IngressFilter<'_>,
    frames: &[StagedFrame<'_>],
    heads: &[Head; BURST],
    slots: &[[HashSlot; 2]; BURST],
    admitted: &mut FrameSet,
    groups: &mut Groups,
    from: &Queues,
) -> FrameSet {
    let mut flooded = FrameSet::default();
    // Frames to one port come in runs, which are gathered in registers.
    let (mut port, mut run) = (0, FrameSet::default());
    for nth in *admitted {
        let (head, vlan, [source, destination]) = (&heads[nth], frames[nth].vlan(), slots[nth]);
        let learned =
            filter.learn(head.source(), vlan, source).inspect_err(|_| admitted.remove(nth));
        match learned.and_then(|()| filter.route(head.destination(), vlan, destination)) {
            Ok(Route::To(to)) => {
                if to != port {
                    groups.add(mem::replace(&mut port, to), mem::take(&mut run));
                }
                run.insert(nth);
            }
            Ok(Route::Flood) => flooded.insert(nth),
            Err(reason) => from.events.dropped(reason, 1),
        }
    }
    groups.add(port, run);
    flooded
}

fn flood(
    table: &Table,
    from: &PortEntry,
    frames: &[StagedFrame<'_>],
    which: FrameSet,
    groups: &mut Groups,
) {
    let mut undelivered = which;
    for port in table.entries() {
        let listens = port.config.up && port.queues.attached() != 0 && !port.config.is_mirror();
        if listens && port.id != from.id && !port.is_isolated_from(from) {
            let delivered = which.matching(|nth| port.vlans.carries(frames[nth].vlan()));
            groups.add(port.id, delivered);
            undelivered.0 &= !delivered.0;
        }
    }
    if !undelivered.is_empty() {
        from.queues.events.dropped(Reason::NoReceiver, undelivered.len());
    }
}

/// Empties the groups. Mirrors come last, so that each gets a frame once and in order.
#[inline]
fn dispatch(table: &Table, from: &PortEntry, burst: &mut Burst<'_>, groups: &mut Groups) {
    for nth in 0..groups.ports.len() {
        let id = groups.ports[nth];
        let port = table.port(id);
        if port.is_some_and(|port| port.config.is_mirror()) {
            continue;
        }
        let which = mem::take(&mut groups.by_port[usize::from(id)]);
        match port {
            Some(port) if port.is_isolated_from(from) => {
                from.queues.events.dropped(Reason::Isolated, which.len());
            }
            Some(port) => {
                egress::send(port, burst, which);
                port.mirrors.iter().for_each(|&mirror| groups.add(mirror, which));
            }
            None => from.queues.events.dropped(Reason::NoReceiver, which.len()),
        }
    }
    for id in groups.ports.drain(..) {
        let which = mem::take(&mut groups.by_port[usize::from(id)]);
        if let Some(mirror) = table.port(id).filter(|_| !which.is_empty()) {
            egress::send(mirror, burst, which);
        }
    }
}
