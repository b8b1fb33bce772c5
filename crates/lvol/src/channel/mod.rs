//! One thread's requests to a volume.
//!
//! A read or write within one cluster that the table knows goes to the base as it is. Any other
//! request becomes a job, which sends its parts there as requests of its own.

mod ending;
mod jobs;

use std::io;
use std::sync::Arc;
use std::task::Waker;

use bdev::{Channel, Op, Opening, Request};
use slab::Slab;

use crate::Volume;
use crate::epoch::{Cohort, Pin};
use crate::format::Geometry;
use crate::map::Table;
use jobs::Jobs;

/// A request that the base has, by its tag there.
enum Flight {
    /// The user's own, with what is to be put back.
    Whole { tag: u64, offset: u64, cohort: Cohort },
    /// The user's own flush, and the mark of the changes that it covers. It reaches no cluster.
    Flush { tag: u64, mark: u64 },
    /// A part of a job, at `offset` in the volume. `claim` is its length, if it is one.
    Part { job: usize, offset: u64, claim: Option<u32>, cohort: Cohort },
}

/// What the channel holds of its volume, and gives back when it is dropped.
struct Seat {
    flights: Slab<Flight>,
    pin: Pin,
    table: Arc<Table>,
    geometry: Geometry,
    volume: Volume,
}

pub(crate) struct VolumeChannel {
    /// Declared first: its I/O has ended before the seat lets anyone reuse those sectors.
    base: Box<dyn Channel>,
    seat: Seat,
    jobs: Jobs,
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
        let seat = Seat {
            flights: Slab::with_capacity(depth),
            pin: Pin::new(&shared.epochs, map.record.id, opening.waker()),
            table: map.attach(),
            geometry: shared.geometry,
            volume: volume.clone(),
        };
        drop(map);
        let (jobs, transit) = (Jobs::new(opening.depth()), Vec::with_capacity(depth));
        Ok(Self { base, seat, jobs, transit, waker: opening.waker().clone() })
    }

    #[inline]
    fn pass(&mut self, mut request: Request, at: u64, flight: Flight) {
        request.set_tag(self.seat.flights.insert(flight) as u64);
        request.set_offset(at);
        self.base.submit(request);
    }

    #[inline]
    fn land(&mut self, done: &mut Vec<Request>) {
        let seat = &mut self.seat;
        for mut request in self.transit.drain(..) {
            #[expect(clippy::cast_possible_truncation, reason = "the tag is a key of the slab")]
            match seat.flights.remove(request.tag() as usize) {
                Flight::Whole { tag, offset, cohort } => {
                    request.set_tag(tag);
                    request.set_offset(offset);
                    seat.pin.release(cohort);
                    self.jobs.conclude(request, &seat.volume, done);
                }
                Flight::Flush { tag, mark } => {
                    request.set_tag(tag);
                    self.jobs.conclude_flush(request, mark, &seat.volume, done);
                }
                Flight::Part { job, offset, claim, cohort } => {
                    seat.pin.release(cohort);
                    let claim = claim.map(|len| (offset, len));
                    self.jobs.part_ended(job, claim, request, &seat.volume);
                }
            }
        }
        self.jobs.end_parts(&seat.volume, done);
    }
}

impl Channel for VolumeChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let seat = &mut self.seat;
        match request.op() {
            op @ (Op::Read | Op::Write) => {
                let (index, start) = seat.geometry.locate(request.offset());
                seat.pin.enter();
                if request.size() <= u64::from(seat.geometry.cluster_size() - start)
                    && let Some(cluster) = seat.table.get(index).cluster(op == Op::Read)
                {
                    let (at, cohort) = (seat.geometry.bytes(cluster), seat.pin.hold());
                    let (tag, offset) = (request.tag(), request.offset());
                    let flight = Flight::Whole { tag, offset, cohort };
                    return self.pass(request, at + u64::from(start), flight);
                }
            }
            Op::Flush if !seat.volume.state.is_dirty() => {
                let (tag, mark) = (request.tag(), seat.volume.state.activity.begin_flush());
                let offset = request.offset();
                return self.pass(request, offset, Flight::Flush { tag, mark });
            }
            _ => {}
        }
        self.jobs.add(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if self.jobs.is_due(self.seat.pin.presence()) {
            self.jobs.advance(&mut self.seat, &mut self.transit, done);
            self.transit.drain(..).for_each(|part| self.base.submit(part));
        }
        self.base.poll(&mut self.transit);
        if !self.transit.is_empty() {
            self.land(done);
        }
        self.seat.pin.settle();
        if self.jobs.can_advance() {
            self.waker.wake_by_ref();
        }
    }

    fn hurry(&mut self) {
        self.jobs.hurry();
        self.base.hurry();
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut map = self.volume.state.lock();
        for flight in self.flights.drain() {
            if let Flight::Part { offset, claim: Some(len), .. } = flight {
                map.end_claim(offset, len, false);
            }
        }
        map.detach(self.pin.presence());
    }
}
