//! Random requests, many in flight on several channels, beside their models.

use std::collections::BTreeMap;
use std::ops::Range;

use bdev::{IoError, Op, Request};
use conformance::User;
use fastrand::Rng;
use lvol::Volume;

use super::START;
use super::model::{Model, Stamp};

/// What may be found under each name.
pub(super) type Models = BTreeMap<String, Model>;

struct InFlight {
    volume: String,
    sectors: Range<usize>,
    stamp: Stamp,
}

#[derive(Default)]
pub(super) struct Workload {
    pub(super) models: Models,
    /// The errors that requests may end with, each with how many have.
    pub(super) errors: Vec<(IoError, usize)>,
    /// Whether writes fail where they would wait for space.
    pub(super) is_failfast: bool,
    is_aligned: bool,
    users: BTreeMap<String, [User; 2]>,
    flights: BTreeMap<Stamp, InFlight>,
    /// Requests that have completed, but that the models still have as in flight.
    completed: Vec<Request>,
    last_stamp: Stamp,
}

/// The stamp of each sector. One that is not all of a piece has a stamp that no write has.
pub(super) fn stamps_of(bytes: &[u8]) -> Vec<Stamp> {
    let stamp = |sector: &[u8]| match sector[4..] == sector[..508] {
        true => Stamp::from_le_bytes(sector[..4].try_into().unwrap()),
        false => Stamp::MAX,
    };
    bytes.chunks(512).map(stamp).collect()
}

impl Workload {
    pub(super) fn attach(&mut self, name: &str, volume: &Volume) {
        self.users.insert(name.to_owned(), [(); 2].map(|()| User::new(volume, false)));
    }

    pub(super) fn detach(&mut self, name: &str) {
        self.users.remove(name);
    }

    pub(super) fn is_busy(&self, name: Option<&str>) -> bool {
        self.flights.values().any(|flight| name.is_none_or(|name| flight.volume == name))
    }

    /// Starts a request, unless it would overlap one in flight.
    pub(super) fn issue(&mut self, rng: &mut Rng) {
        let Some((name, model)) = rng.choice(&mut self.models) else { return };
        // Only whole subclusters reach the log, so most turns have nothing else.
        self.is_aligned ^= rng.u8(..if self.is_aligned { 200 } else { 100 }) == 0;
        let shapes: &[(usize, usize)] = match self.is_aligned {
            true => &[(8, 8), (8, 8), (8, 8), (16, 8), (32, 32)],
            false => &[(1, 1), (1, 1), (3, 1), (8, 1), (8, 8), (32, 32), (32, 32), (70, 1)],
        };
        let (len, unit) = *rng.choice(shapes).unwrap();
        let start = rng.usize(..=(model.len - len) / unit) * unit;
        let size = 512 * len as u64;
        let op = match rng.u8(..20) {
            _ if model.is_snapshot => Op::Read,
            0..3 if !model.is_flushing() => Op::Flush,
            3..6 => Op::Discard { len: size },
            6..8 => Op::WriteZeroes { len: size, unmap: rng.bool() },
            8..11 => Op::Read,
            _ => Op::Write,
        };
        let sectors = if op == Op::Flush { 0..0 } else { start..start + len };
        let overlaps =
            |it: &InFlight| it.sectors.start < sectors.end && sectors.start < it.sectors.end;
        if self.flights.len() >= 16
            || self.flights.values().any(|it| it.volume == *name && overlaps(it))
        {
            return;
        }

        self.last_stamp += 1;
        let stamp = if op == Op::Write { self.last_stamp } else { 0 };
        match op {
            Op::Flush => model.flush_began(),
            Op::Read => {}
            _ => model.change_began(sectors.clone(), stamp),
        }
        let data = self.last_stamp.to_le_bytes().repeat(128 * sectors.len());
        let mut request = User::request(op, START + 512 * start as u64, &data);
        request.set_tag(self.last_stamp.into());
        request.set_fua(rng.u8(..12) == 0);
        request.set_failfast(self.is_failfast);
        self.users.get_mut(name).unwrap()[rng.usize(..2)].submit(request);
        self.flights.insert(self.last_stamp, InFlight { volume: name.clone(), sectors, stamp });
    }

    pub(super) fn poll(&mut self) {
        self.completed.extend(self.users.values_mut().flatten().flat_map(User::poll));
    }

    /// Tells the models what has completed, and returns whether anything had.
    pub(super) fn acknowledge(&mut self) -> bool {
        let any = !self.completed.is_empty();
        for request in self.completed.drain(..) {
            let flight = self.flights.remove(&request.tag().try_into().unwrap()).unwrap();
            let model = self.models.get_mut(&flight.volume).unwrap();
            if let Err(error) = request.result() {
                let expected = self.errors.iter_mut().find(|(expected, _)| *expected == error);
                expected.unwrap_or_else(|| panic!("{:?}: {error}", request.op())).1 += 1;
                if request.op() == Op::Flush {
                    model.flush_failed();
                    (error == IoError::WritesLost).then(|| model.writes_lost());
                }
                continue;
            }
            match request.op() {
                Op::Flush => model.flush_ended(),
                Op::Read => {
                    let mut bytes = vec![0; request.data().len()];
                    request.data().read_into(0, &mut bytes).unwrap();
                    // Where writes are lost, a read may show that before a flush says so.
                    let may_lose = self.errors.iter().any(|it| it.0 == IoError::WritesLost);
                    let allows =
                        if may_lose { Model::allows_after_loss } else { Model::allows_now };
                    allows(model, flight.sectors.start, &stamps_of(&bytes)).unwrap();
                }
                Op::Discard { .. } => {}
                _ => model.change_ended(flight.sectors, flight.stamp, request.is_fua()),
            }
        }
        any
    }
}
