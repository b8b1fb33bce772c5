//! Random writes and discards from two channels while members fail, return and are replaced, and a record of
//! what each sector may hold after a crash at any moment of that.

use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use bdev::{Bdev, Channel, Op, Request};
use conformance::User;
use fastrand::Rng;

use super::crashes::Medium;
use super::stepped::{SteppedArray, pass};
use crate::geometry::{Mask, bit, each};
use crate::manager::narrow::PERIOD;
use crate::shared::MemberRole;
use crate::{Error, Health, MemberState};

const SECTOR: usize = 512;
const DEPTH: usize = 6;
const REQUESTS: usize = 60;
const NEVER: usize = usize::MAX;

/// So slow that a rebuild takes a row at a time, and only when the rate is changed.
pub(super) const CRAWL: u64 = 4096;

struct Write {
    range: Range<usize>,
    bytes: Vec<u8>,
    /// The moments from which it may show, and must.
    begun: usize,
    durable: usize,
    is_acknowledged: bool,
    /// A discard is a write of zeros that need never show.
    is_discard: bool,
}

#[derive(Default)]
pub(super) struct History {
    writes: Vec<Write>,
    /// From each of these moments on: by slot, the device that is sure to be believed in sync.
    dependable: Vec<(usize, Vec<Option<usize>>)>,
    rebuilding: Vec<usize>,
}

impl History {
    /// By slot, the devices that are in sync whenever in `moment` the power fails.
    pub(super) fn dependable(&self, moment: usize) -> Vec<Option<usize>> {
        let first = self.dependable.partition_point(|(from, _)| *from < moment).saturating_sub(1);
        let end = self.dependable.partition_point(|(from, _)| *from <= moment + 1) + 1;
        let around = &self.dependable[first..end.min(self.dependable.len())];
        let lasts =
            |&slot: &usize| around.iter().all(|(_, other)| other[slot] == around[0].1[slot]);
        (0..around[0].1.len()).map(|slot| around[0].1[slot].filter(|_| lasts(&slot))).collect()
    }

    pub(super) fn was_rebuilding(&self, moment: usize) -> bool {
        self.rebuilding.binary_search(&moment).is_ok()
    }

    /// Whether each `atom` of bytes is from the last durable write or from one that may follow it.
    pub(super) fn check(&self, moment: usize, bytes: &[u8], atom: usize) -> Result<(), String> {
        self.check_from(0, moment, bytes, atom)
    }

    pub(super) fn check_from(
        &self,
        first: usize,
        moment: usize,
        bytes: &[u8],
        atom: usize,
    ) -> Result<(), String> {
        let begun = &self.writes[..self.writes.partition_point(|write| write.begun <= moment + 1)];
        let mut versions: Vec<&[u8]> = Vec::new();
        for (start, sector) in (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR)).skip(first / SECTOR)
        {
            versions.clear();
            let mut writes = begun.iter().rev().filter(|write| write.range.contains(&start));
            let was_durable = writes.any(|write| {
                versions.push(&write.bytes[start - write.range.start..][..SECTOR]);
                write.durable <= moment
            });
            versions.extend((!was_durable).then_some(&[0; SECTOR][..]));
            let is_known = |at| versions.iter().any(|v| v[at..at + atom] == sector[at..at + atom]);
            if !versions.contains(&sector) && !(0..SECTOR).step_by(atom).all(is_known) {
                return Err(format!(
                    "the sector at {start} is none of its {} versions",
                    versions.len()
                ));
            }
        }
        Ok(())
    }
}

pub(super) struct Workload<'a, M> {
    stepped: &'a mut SteppedArray,
    medium: &'a M,
    rng: &'a mut Rng,
    history: History,
    channels: [Box<dyn Channel>; 2],
    /// By channel: each request's tag, and the writes that it covers.
    in_flight: [Vec<(u64, Vec<usize>)>; 2],
    devices: usize,
    broken: Mask,
    addition: Option<Receiver<Result<(), Error>>>,
}

impl<'a, M: Medium> Workload<'a, M> {
    pub(super) fn run(
        stepped: &'a mut SteppedArray,
        medium: &'a M,
        devices: usize,
        rng: &'a mut Rng,
    ) -> History {
        let (channels, in_flight) =
            ([stepped.channel(DEPTH), stepped.channel(DEPTH)], Default::default());
        let (history, is_calm) = (History::default(), rng.u8(..3) == 0);
        let mut this = Self {
            stepped,
            medium,
            rng,
            history,
            channels,
            in_flight,
            devices,
            broken: 0,
            addition: None,
        };
        this.note();
        let (mut submitted, mut steps) = (0, 0);
        while submitted < REQUESTS || this.in_flight.iter().any(|in_flight| !in_flight.is_empty()) {
            let channel = this.rng.usize(..2);
            if this.stepped.array.shared.replicas.is_some() {
                this.weather(is_calm, submitted < REQUESTS);
            } else if this.rng.u8(..100) == 0 {
                let manager = this.stepped.array.shared.state().manager.clone();
                pass(PERIOD, &manager);
            }
            match this.rng.u8(..100) {
                0..25 if submitted < REQUESTS => {
                    submitted += usize::from(this.submit(channel, submitted))
                }
                25..30 if !is_calm => this.meddle(channel),
                30..40 => this.stepped.array.set_rebuild_rate(CRAWL + this.rng.u64(..4096)),
                40..65 => _ = this.stepped.executor.turn(),
                _ => this.poll(channel),
            }
            this.note();
            steps += 1;
            assert!(steps < 100_000, "the workload is stuck");
        }
        this.history
    }

    fn submit(&mut self, channel: usize, tag: usize) -> bool {
        let sectors = self.stepped.array.info().size() as usize / SECTOR;
        let (unit, most) = [(8, 1), (8, 1), (1, 12), (8, 5)][self.rng.usize(..4)];
        // Zeros come in longer runs, so that they cover whole stripes.
        let is_zeros = self.rng.u8(..5) == 0;
        let most = if is_zeros && self.rng.u8(..4) > 0 { sectors / unit } else { most };
        let len = self.rng.usize(1..=most) * unit;
        let start = self.rng.usize(..=(sectors - len) / unit) * unit;
        let (range, writes) = (start * SECTOR..(start + len) * SECTOR, &mut self.history.writes);
        let mut pending =
            self.in_flight.iter().flatten().flat_map(|(_, covered)| covered).map(|&n| &writes[n]);
        let overlaps =
            |write: &Write| write.range.start < range.end && range.start < write.range.end;
        if self.in_flight[channel].len() == DEPTH || pending.any(overlaps) {
            return false;
        }
        let (mut request, covered) = if self.rng.u8(..6) == 0 {
            let needs = |&n: &usize| writes[n].is_acknowledged && writes[n].durable == NEVER;
            (Request::new(), (0..writes.len()).filter(needs).collect())
        } else {
            let mut bytes = vec![0; range.len()];
            let (len, unmap) = (range.len() as u64, self.rng.bool());
            let is_discard = is_zeros && self.rng.bool();
            let op = match (is_zeros, is_discard) {
                (true, true) => Op::Discard { len },
                (true, false) => Op::WriteZeroes { len, unmap },
                (false, _) => {
                    self.rng.fill(&mut bytes);
                    Op::Write
                }
            };
            let mut request = User::request(op, range.start as u64, &bytes);
            request.set_fua(self.rng.u8(..4) == 0);
            let begun = self.medium.moment();
            writes.push(Write {
                range,
                bytes,
                begun,
                durable: NEVER,
                is_acknowledged: false,
                is_discard,
            });
            (request, vec![writes.len() - 1])
        };
        request.set_tag(tag as u64);
        self.in_flight[channel].push((tag as u64, covered));
        self.channels[channel].submit(request);
        true
    }

    fn poll(&mut self, channel: usize) {
        let mut done = Vec::new();
        self.channels[channel].poll(&mut done);
        for request in done {
            assert_eq!(request.result(), Ok(()), "{:?}", self.stepped.array.status());
            let in_flight = &mut self.in_flight[channel];
            let index = in_flight.iter().position(|(tag, _)| *tag == request.tag()).unwrap();
            for covered in in_flight.remove(index).1 {
                let write = &mut self.history.writes[covered];
                write.is_acknowledged = true;
                let is_durable = !M::NEEDS_FLUSH || request.is_fua() || request.op() == Op::Flush;
                if is_durable && !write.is_discard {
                    write.durable = write.durable.min(self.medium.moment());
                }
            }
        }
    }

    /// Lets time pass, and has replicas fall silent, go away and come back.
    fn weather(&mut self, is_calm: bool, goes_on: bool) {
        let most = if self.rng.u8(..40) == 0 { 2_000_000 } else { 2000 };
        let manager = self.stepped.array.shared.state().manager.clone();
        pass(Duration::from_micros(self.rng.u64(..most)), &manager);
        if !is_calm && self.rng.u8(..40) == 0 {
            self.medium.upset(goes_on.then_some(self.rng));
        }
    }

    /// Drops a channel, or has a member fail, return or be replaced.
    fn meddle(&mut self, channel: usize) {
        let (array, status) = (&self.stepped.array, self.stepped.array.status());
        if let Some(answer) = self.addition.take() {
            match answer.try_recv() {
                Ok(result) => result.unwrap(),
                Err(_) => self.addition = Some(answer),
            }
            return;
        }
        let device = self.rng.usize(..self.devices);
        let listed = status.members.iter().find(|member| member.name == device.to_string());
        match listed.map(|member| (member.state, member.slot)) {
            _ if self.rng.u8(..6) == 0 => {
                self.channels[channel] = self.stepped.channel(DEPTH);
                self.in_flight[channel].clear();
            }
            _ if status.write_quorum.is_some() => {}
            Some((MemberState::Active | MemberState::Rebuilding, Some(slot))) => {
                let sound = status.members.iter().filter(|member| {
                    member.state == MemberState::Active
                        && self.broken & bit(member.name.parse().unwrap()) == 0
                });
                let sound: Mask = sound.filter_map(|member| member.slot).map(bit).sum();
                if !array.shared.geometry.survives_on(sound & !bit(slot)) {
                } else if self.rng.bool() && self.medium.set_broken(device, true) {
                    self.broken |= bit(device);
                } else {
                    array.start_failing(&device.to_string()).unwrap();
                }
            }
            _ if status.health == Health::Degraded => {
                self.medium.set_broken(device, false);
                self.broken &= !bit(device);
                self.addition = Some(array.start_adding(self.medium.member(device), false));
            }
            _ => {}
        }
    }

    fn note(&mut self) {
        let (moment, state) = (self.medium.moment(), self.stepped.array.shared.state());
        let device = |slot| {
            let listed = state.member_list.iter().find(|l| l.role == MemberRole::Serving(slot))?;
            listed.name.parse().ok().filter(|&device| self.broken & bit(device) == 0)
        };
        let mut now = vec![None; state.table.slots.len()];
        each(state.table.in_sync()).for_each(|slot| now[slot] = device(slot));
        let from = self.history.dependable.last().map_or(0, |(from, _)| *from);
        if let Some((_, before)) =
            self.history.dependable.last().filter(|_| !state.view.is_committed)
        {
            now.iter_mut()
                .zip(before)
                .for_each(|(now, before)| *now = now.filter(|_| *now == *before));
        }
        if state.table.in_service() != state.table.in_sync() {
            self.history.rebuilding.extend(from..moment);
        }
        self.history.dependable.push((moment, now));
    }
}
