//! One thread's requests to a volume.
//!
//! A read or write within one cluster that the table knows goes to the base as it is. Any other
//! request becomes a split request, which sends its parts there as requests of its own.

mod bounce;
mod completion;
mod merge;
mod split;

use std::io;
use std::sync::Arc;
use std::task::Waker;

use bdev::{Channel, Op, Opening, Request};
use slab::Slab;

use crate::Volume;
use crate::epoch::{EpochSlot, Pin};
use crate::format::Geometry;
use crate::map::{Outcome, Table};
use split::SplitRequests;

/// A request that is in flight on the base, by its tag there.
enum InFlight {
    /// The user's request, passed on whole, with the tag and offset to restore.
    Whole { tag: u64, offset: u64, epoch_slot: EpochSlot },
    /// The user's own flush, and the mark of the changes that it covers. It reaches no cluster.
    Flush { tag: u64, mark: u64 },
    /// A part of a split request.
    Part { split: usize, claim: Option<Claimed>, epoch_slot: EpochSlot },
}

/// The place that a first write has claimed.
#[derive(Clone, Copy)]
enum Claimed {
    /// The write has the claim to itself. Its data has a checksum if it was bounced.
    Own { place: u64, checksum: Option<u32> },
    /// The write shares the claim with its neighbours.
    Shared { place: u64 },
}

/// What the channel holds of its volume, and gives back when it is dropped.
struct ChannelGuard {
    in_flight: Slab<InFlight>,
    pin: Pin,
    table: Arc<Table>,
    geometry: Geometry,
    volume: Volume,
}

pub(crate) struct VolumeChannel {
    /// Declared first: its I/O has ended before the guard lets anyone reuse those places.
    base: Box<dyn Channel>,
    guard: ChannelGuard,
    splits: SplitRequests,
    /// Requests on their way to the base, or back from it.
    transit: Vec<Request>,
    waker: Waker,
}

impl VolumeChannel {
    pub(crate) fn open(volume: &Volume, opening: &Opening<'_>) -> io::Result<Self> {
        // Room for each of the user's requests, and for as many parts.
        let depth = 2 * opening.depth();
        let base =
            volume.pool.base().open(&Opening::new(opening.local(), opening.waker(), depth))?;
        let shared = volume.shared();
        let mut map = volume.state.usable().map_err(io::Error::other)?;
        let guard = ChannelGuard {
            in_flight: Slab::with_capacity(depth),
            pin: Pin::new(&shared.epochs, map.record.id, opening.waker()),
            table: map.attach(),
            geometry: shared.geometry,
            volume: volume.clone(),
        };
        drop(map);
        let (splits, transit) = (SplitRequests::new(opening.depth()), Vec::with_capacity(depth));
        Ok(Self { base, guard, splits, transit, waker: opening.waker().clone() })
    }

    #[inline]
    fn pass(&mut self, mut request: Request, at: u64, sent: InFlight) {
        request.set_tag(self.guard.in_flight.insert(sent) as u64);
        request.set_offset(at);
        self.base.submit(request);
    }

    #[inline]
    fn complete(&mut self, done: &mut Vec<Request>) {
        let guard = &mut self.guard;
        for mut request in self.transit.drain(..) {
            #[expect(clippy::cast_possible_truncation, reason = "the tag is a key of the slab")]
            match guard.in_flight.remove(request.tag() as usize) {
                InFlight::Whole { tag, offset, epoch_slot } => {
                    request.set_tag(tag);
                    request.set_offset(offset);
                    guard.pin.release(epoch_slot);
                    self.splits.conclude(request, &guard.volume, done);
                }
                InFlight::Flush { tag, mark } => {
                    request.set_tag(tag);
                    self.splits.conclude_flush(request, mark, &guard.volume, done);
                }
                InFlight::Part { split, claim, epoch_slot } => {
                    guard.pin.release(epoch_slot);
                    self.splits.part_ended(split, claim, request, &guard.volume);
                }
            }
        }
        self.splits.end_parts(&guard.volume, done);
    }
}

impl Channel for VolumeChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let guard = &mut self.guard;
        match request.op() {
            op @ (Op::Read | Op::Write) => {
                let (index, start) = guard.geometry.locate(request.offset());
                guard.pin.enter();
                if request.size() <= u64::from(guard.geometry.cluster_size() - start)
                    && let Some(cluster) = guard.table.get(index).cluster(op == Op::Read)
                {
                    let (at, epoch_slot) = (guard.geometry.bytes(cluster), guard.pin.hold());
                    let (tag, offset) = (request.tag(), request.offset());
                    let sent = InFlight::Whole { tag, offset, epoch_slot };
                    return self.pass(request, at + u64::from(start), sent);
                }
            }
            Op::Flush if !guard.volume.state.is_dirty() => {
                let (tag, mark) = (request.tag(), guard.volume.state.activity.begin_flush());
                let offset = request.offset();
                return self.pass(request, offset, InFlight::Flush { tag, mark });
            }
            _ => {}
        }
        self.splits.add(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if self.splits.is_due(self.guard.pin.participant()) {
            self.splits.advance(&mut self.guard, &mut self.transit, done);
            self.transit.drain(..).for_each(|part| self.base.submit(part));
        }
        self.base.poll(&mut self.transit);
        if !self.transit.is_empty() {
            self.complete(done);
        }
        self.guard.pin.settle();
        if self.splits.can_advance() {
            self.waker.wake_by_ref();
        }
    }

    fn hurry(&mut self) {
        self.splits.hurry();
        self.base.hurry();
    }
}

impl Drop for ChannelGuard {
    fn drop(&mut self) {
        let mut map = self.volume.state.lock();
        for sent in self.in_flight.drain() {
            if let InFlight::Part { claim: Some(claim), .. } = sent {
                let (Claimed::Own { place, .. } | Claimed::Shared { place }) = claim;
                map.end_claim(place, Outcome::Failed);
            }
        }
        map.detach(self.pin.participant());
    }
}
