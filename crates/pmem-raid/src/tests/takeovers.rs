//! The host of some replicas is lost at thousands of moments, while they lag, go away and return.
//! Any of them may be left for the next host, and for the one after that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bdev::{Bdev, Op};
use conformance::User;
use fastrand::Rng;
use guest_mem::Scatter;

use super::TIME;
use super::crashes::{MEMBER_SIZE, Medium};
use super::sectors::Sectors;
use super::server::{Behaviour, Server};
use super::stepped::{SteppedArray, pass, turn_until};
use super::workload::{History, Workload};
use crate::geometry::{Mask, bit};
use crate::{Array, ArrayOptions, Error, Health, Level, Member, Quorum};

const POINTS_A_WORKLOAD: usize = 25;

/// With `HOST_ONLY`, the servers keep all that they have answered. Otherwise they lose power too.
struct Replicas<const HOST_ONLY: bool> {
    disks: Sectors,
    servers: Vec<Arc<Server>>,
}

impl<const HOST_ONLY: bool> Replicas<HOST_ONLY> {
    fn on(disks: Sectors, count: usize) -> Self {
        Self { servers: (0..count).map(|n| Server::new(disks.bdev(n), HOST_ONLY)).collect(), disks }
    }
}

impl<const HOST_ONLY: bool> Medium for Replicas<HOST_ONLY> {
    const NEEDS_FLUSH: bool = !HOST_ONLY;
    const ATOM: usize = 512;

    fn blank(count: usize, size: usize, seed: u64) -> Self {
        Self::on(Sectors::blank(count, size, seed), count)
    }

    fn member(&self, device: usize) -> Member {
        self.servers[device].member(device)
    }

    fn record(&mut self) {
        self.disks.record();
        for (n, server) in self.servers.iter_mut().enumerate() {
            *server = Server::new(self.disks.bdev(n), HOST_ONLY);
        }
    }

    fn moment(&self) -> usize {
        self.disks.moment()
    }

    fn cut(&mut self, moment: usize, rng: &mut Rng) -> Self {
        Self::on(self.disks.cut(moment, rng), self.servers.len())
    }

    fn upset(&self, rng: Option<&mut Rng>) {
        let Some(rng) = rng else {
            return self.servers.iter().for_each(|it| it.set(Behaviour::Well));
        };
        let moods =
            [Behaviour::Well, Behaviour::Well, Behaviour::Well, Behaviour::Silent, Behaviour::Gone];
        self.servers[rng.usize(..self.servers.len())].set(moods[rng.usize(..moods.len())]);
    }
}

#[derive(Debug, Default)]
struct Coverage {
    points: usize,
    /// Starts without some replica, those that wrote, and refusals.
    partial: usize,
    written: usize,
    refused: usize,
    in_catch_up: usize,
}

struct Trial {
    history: History,
    count: usize,
    quorum: usize,
    /// Whether absent replicas are excluded, which turns the check at a start off.
    is_reckless: bool,
    rng: Rng,
}

fn options(quorum: usize, max_lag: Duration) -> ArrayOptions {
    let quorum = Quorum::new(quorum).max_lag(max_lag).timeout(Duration::MAX);
    Array::options(Level::Raid1).stripe(4096).quorum(quorum).rebuild_rate(u64::MAX)
}

fn trial<M: Medium>(seed: u64, is_reckless: bool, coverage: &mut Coverage) -> Result<(), String> {
    TIME.set(Some(Instant::now()));
    let mut rng = Rng::with_seed(seed);
    let (count, quorum) = [(3, 2), (3, 2), (3, 2), (2, 1), (4, 2), (5, 3), (4, 3)][rng.usize(..7)];
    let max_lag = Duration::from_millis([0, 3, 10, 100][rng.usize(..4)]);
    let mut medium = M::blank(count, MEMBER_SIZE, seed);
    medium.record();
    let members = (0..count).map(|device| medium.member(device)).collect();
    let mut stepped = SteppedArray::open(&options(quorum, max_lag), members).unwrap();
    let first = medium.moment();
    let history = Workload::run(&mut stepped, &medium, count, &mut rng);
    let mut trial = Trial { history, count, quorum, is_reckless, rng };
    let last = medium.moment();
    medium.upset(None);
    let name = |problem| format!("{quorum} of {count}, seed {seed}: {problem}");
    converge(&mut stepped).map_err(name)?;
    drop(stepped);

    let mut moments: Vec<_> =
        (0..POINTS_A_WORKLOAD).map(|_| trial.rng.usize(first..=last)).collect();
    moments.sort_unstable();
    for moment in moments {
        let left = medium.cut(moment, &mut trial.rng);
        trial
            .take_over(left, moment, coverage)
            .map_err(|it| name(format!("moment {moment}: {it}")))?;
        coverage.points += 1;
        coverage.in_catch_up += usize::from(trial.history.was_rebuilding(moment));
    }
    Ok(())
}

/// With no help, all replicas become current and agree.
fn converge(stepped: &mut SteppedArray) -> Result<(), String> {
    let (array, manager) = (&stepped.array, stepped.array.shared.state().manager.clone());
    let health = turn_until(&mut stepped.executor, || {
        pass(Duration::from_millis(20), &manager);
        let state = array.shared.state();
        (state.is_whole() && state.has_quorum() || state.stopped.is_some()).then_some(())?;
        drop(state);
        Some(array.status())
    });
    match stepped.mismatches() {
        0 if health.health == Health::Healthy => Ok(()),
        rows => Err(format!("{rows} rows disagree in {health:?}")),
    }
}

impl Trial {
    /// Each host that has a quorum writes its number to the first sector. `marks` is what that may
    /// hold, with `None` for what the workload left.
    fn take_over<M: Medium>(
        &mut self,
        mut medium: M,
        moment: usize,
        coverage: &mut Coverage,
    ) -> Result<(), String> {
        let (all, mut marks) = (Mask::MAX >> (32 - self.count), vec![None]);
        for host in 1..=self.rng.u8(1..=3) {
            let present =
                all & !bit(self.rng.usize(..self.count)) & !bit(self.rng.usize(..2 * self.count));
            medium.record();
            let mut stepped = match self.open(&medium, present) {
                Ok(stepped) => stepped,
                Err(Error::MayLackWrites { .. } | Error::TooFew { .. } | Error::Vanished) => {
                    coverage.refused += 1;
                    continue;
                }
                Err(error) => return Err(format!("with {present:#b}: {error}")),
            };
            coverage.partial += 1;
            self.check(&mut stepped, moment, &marks)
                .map_err(|it| format!("with {present:#b}: {it}"))?;
            let mut acknowledged = usize::MAX;
            if present.count_ones() as usize >= self.quorum && !self.is_reckless {
                let mut request = User::request(Op::Write, 0, &[host; 512]);
                request.set_fua(true);
                let (mut channel, mut done) = (stepped.channel(1), Vec::new());
                channel.submit(request);
                let manager = stepped.array.shared.state().manager.clone();
                let result = turn_until(&mut stepped.executor, || {
                    pass(Duration::from_millis(1), &manager);
                    channel.poll(&mut done);
                    done.pop().map(|request| request.result())
                });
                result.map_err(|error| format!("with {present:#b}: {error}"))?;
                acknowledged = medium.moment();
                coverage.written += 1;
                marks.push(Some(host));
            }
            let last = medium.moment();
            let end = if self.rng.bool() { last } else { self.rng.usize(..=last) };
            drop(stepped);
            if end >= acknowledged {
                marks = vec![Some(host)];
            }
            medium = medium.cut(end, &mut self.rng);
        }
        if self.is_reckless {
            return Ok(());
        }
        let mut stepped = self.open(&medium, all).map_err(|error| format!("with all: {error}"))?;
        converge(&mut stepped)?;
        self.check(&mut stepped, moment, &marks).map_err(|it| format!("with all: {it}"))
    }

    fn open(&mut self, medium: &impl Medium, present: Mask) -> Result<SteppedArray, Error> {
        let member = |n: usize| match present & bit(n) != 0 {
            true => medium.member(n),
            false if self.is_reckless => Member::excluded(&n.to_string()),
            false => Member::missing(&n.to_string(), "it is lost"),
        };
        let mut members: Vec<_> = (0..self.count).map(member).collect();
        self.rng.shuffle(&mut members);
        SteppedArray::open(&options(self.quorum, Duration::from_millis(10)).existing(true), members)
    }

    fn check(
        &self,
        stepped: &mut SteppedArray,
        moment: usize,
        marks: &[Option<u8>],
    ) -> Result<(), String> {
        let data = Scatter::allocate(stepped.array.info().size() as usize).unwrap();
        stepped.run(Op::Read, 0, &data).map_err(|error| error.to_string())?;
        let mut bytes = vec![0; data.len()];
        data.read_into(0, &mut bytes).unwrap();
        let is_marked = marks.iter().flatten().any(|&host| bytes[..512] == [host; 512]);
        if !is_marked && !marks.contains(&None) {
            return Err(format!("the first sector is none of {marks:?}"));
        }
        self.history.check_from(if is_marked { 512 } else { 0 }, moment, &bytes, 512)
    }
}

fn simulate<M: Medium>(seeds: std::ops::Range<u64>, is_reckless: bool) -> Result<Coverage, String> {
    let mut coverage = Coverage::default();
    seeds.into_iter().try_for_each(|seed| trial::<M>(seed, is_reckless, &mut coverage))?;
    Ok(coverage)
}

fn nothing_is_lost<M: Medium>(seeds: std::ops::Range<u64>) {
    let coverage = simulate::<M>(seeds, false).unwrap();
    let Coverage { points, partial, written, refused, in_catch_up } = coverage;
    let is_enough = partial > points / 2 && written > points / 3 && refused > points / 4;
    assert!(is_enough && in_catch_up > points / 20, "{coverage:?}");
}

#[test]
fn survivors_have_every_acknowledged_write_or_refuse_to_start() {
    nothing_is_lost::<Replicas<true>>(0..40);
}

#[test]
fn survivors_that_lost_power_too_have_every_durable_write_or_refuse_to_start() {
    nothing_is_lost::<Replicas<false>>(10_000..10_040);
}

#[test]
fn survivors_that_start_without_the_check_lack_writes() {
    let problem = simulate::<Replicas<true>>(0..80, true).unwrap_err();
    assert!(problem.contains(" is none of "), "{problem}");
}
