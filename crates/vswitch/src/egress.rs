//! Egress, the second half of a burst: one port gets its frames.

use std::any::Any;

use crate::frame::{ADDRESS_BYTES, BURST, FrameSet, Head, StagedFrame};
use crate::offload::finish::Finisher;
use crate::stats::FrameCount;
use crate::table::PortEntry;
use crate::vlan::{C_TAG, TAG_BYTES, TAG_SHIFT};
use crate::{Offloads, Packet, Reason, flow};

/// One of a port's receive queues. The sender's thread calls it, and it must never wait.
pub trait Sink: Send + 'static {
    /// The work that the receiver takes on. The switch does the rest.
    fn offloads(&self) -> Offloads {
        Offloads::default()
    }

    /// A burst of about this many frames follows.
    fn begin(&mut self, frames: usize) {
        let _ = frames;
    }

    /// Takes a frame, or says why not.
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason>;

    /// Takes the first few `packets`, if the sink has a quicker way than one by one, and returns
    /// how many. The rest come to [`put`](Self::put), also any that this only looked at.
    #[doc(hidden)]
    fn put_run<'a>(&mut self, packets: impl Iterator<Item = Packet<'a>>) -> usize
    where
        Self: Sized,
    {
        let _ = packets;
        0
    }

    /// The burst is over: the receiver is to see its frames now.
    fn end(&mut self) {}
}

/// A burst that has been checked.
pub(crate) struct Burst<'a> {
    pub(crate) heads: &'a [Head; BURST],
    pub(crate) frames: &'a [StagedFrame<'a>],
    pub(crate) finisher: &'a mut Finisher,
}

/// A [`Sink`] with the loop over a burst around it, so that there is one indirect call for a burst.
pub(crate) trait BurstSink: Send + Any {
    fn deliver(&mut self, port: &PortEntry, burst: &mut Burst<'_>, which: FrameSet) -> FrameCount;
}

impl<S: Sink> BurstSink for S {
    #[expect(clippy::cast_possible_truncation, reason = "a burst is 64 frames")]
    fn deliver(
        &mut self,
        port: &PortEntry,
        burst: &mut Burst<'_>,
        mut which: FrameSet,
    ) -> FrameCount {
        let (offloads, mtu, is_recorded) =
            (self.offloads(), port.config.mtu, !port.captures.is_empty());
        let (frames, heads, untagged) = (burst.frames, burst.heads, port.vlans.untagged());
        // No frame is in the last of these VLANs, so none goes unrecorded.
        let untagged = untagged.filter(|_| !is_recorded).unwrap_or(u16::MAX);
        let is_plain = move |frame: &StagedFrame<'_>, head: &Head| {
            frame.vlan() == untagged
                && frame.mtu <= mtu
                && !head.has_tag()
                && (frame.offload.is_none() || offloads.covers(frame.offload))
        };
        self.begin(which.len() as usize);
        let run = self.put_run(which.map_while(move |nth| {
            let (frame, head) = (frames.get(nth)?, &heads[nth]);
            is_plain(frame, head).then(|| frame.packet(head))
        }));
        let mut bytes = 0;
        for _ in 0..run {
            bytes += which.next().map_or(0, |nth| frames[nth].size());
        }
        let mut sent = FrameCount { frames: run as u64, bytes: bytes as u64 };
        for nth in which {
            let (frame, head) = (&frames[nth], &heads[nth]);
            let result = if is_plain(frame, head) {
                let packet = frame.packet(head);
                self.put(&packet).map(|()| sent.add_frame(packet.size()))
            } else {
                adapt(port, frame, head, offloads, burst.finisher, &mut |packet| {
                    self.put(packet)?;
                    sent.add_frame(packet.size());
                    port.captures.iter().for_each(|writer| writer.record(packet));
                    Ok(())
                })
            };
            if let Err(reason) = result {
                port.queues.events.dropped(reason, 1);
            }
        }
        self.end();
        sent
    }
}

/// Gives `put` a frame in the form that `port` takes.
#[inline(never)]
fn adapt(
    port: &PortEntry,
    frame: &StagedFrame<'_>,
    head: &Head,
    offloads: Offloads,
    finisher: &mut Finisher,
    put: &mut dyn FnMut(&Packet<'_>) -> Result<(), Reason>,
) -> Result<(), Reason> {
    if frame.mtu > port.config.mtu {
        return Err(Reason::TooBig);
    }
    let mut packet = frame.packet(head);
    let mut tagged = [0; Head::BYTES + TAG_BYTES];
    if port.vlans.is_untagged(frame.vlan()) {
        // Whatever is behind the port would take the sender's own tag for ours.
        if port.vlans.is_aware() && head.has_tag() {
            return Err(Reason::Vlan);
        }
    } else if port.vlans.is_tagged(frame.vlan()) {
        let (addresses, rest) = tagged.split_at_mut(ADDRESS_BYTES);
        addresses.copy_from_slice(&head.0[..ADDRESS_BYTES]);
        rest[..TAG_BYTES].copy_from_slice([C_TAG, frame.tag].map(u16::to_be_bytes).as_flattened());
        rest[TAG_BYTES..].copy_from_slice(&head.0[ADDRESS_BYTES..]);
        packet.head = &tagged[..packet.head.len() + TAG_BYTES];
        packet.offload = packet.offload.shifted(TAG_SHIFT);
    } else {
        return Err(Reason::Vlan);
    }
    if packet.offload.is_none() || offloads.covers(packet.offload) {
        put(&packet)
    } else {
        finisher.finish(&packet, offloads, put)
    }
}

/// Spreads frames over a port's queues, and takes each of those once.
#[inline]
pub(crate) fn send(port: &PortEntry, burst: &mut Burst<'_>, which: FrameSet) {
    let attached = if port.config.up { port.queues.attached() } else { 0 };
    if attached.is_power_of_two() {
        send_to_queue(port, attached.trailing_zeros() as usize, burst, which);
    } else if attached == 0 {
        port.queues.events.dropped(Reason::Down, which.len());
    } else {
        let mut by_queue = [FrameSet::default(); u64::BITS as usize];
        for nth in which {
            let head = burst.frames[nth].packet(&burst.heads[nth]).head;
            by_queue[flow::queue_for(head, attached)].insert(nth);
        }
        for queue in FrameSet(attached).filter(|&queue| !by_queue[queue].is_empty()) {
            send_to_queue(port, queue, burst, by_queue[queue]);
        }
    }
}

#[inline]
fn send_to_queue(port: &PortEntry, queue: usize, burst: &mut Burst<'_>, which: FrameSet) {
    let egress = &port.queues.egresses[queue];
    match &mut *egress.sink.lock() {
        Some((_, sink)) => egress.sent.add_locked(sink.deliver(port, burst, which)),
        None => port.queues.events.dropped(Reason::Down, which.len()),
    }
}
