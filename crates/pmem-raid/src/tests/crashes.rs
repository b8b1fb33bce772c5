//! Power loss at thousands of moments, with members lost as well, on both kinds of member.

use std::time::Instant;

use bdev::{Bdev, Op};
use fastrand::Rng;
use guest_mem::Scatter;

use super::power::{Lines, TAKEN_OUT};
use super::sectors::{PRETEND, Sectors};
use super::stepped::SteppedArray;
use super::workload::{CRAWL, History, Workload};
use super::{CHOSEN_KERNELS, INTENT_LIMITS, TAKEN_OUT_FLUSH, TIME};
use crate::geometry::{Geometry, Mask, ROW_BYTES, bit};
use crate::kernels::Fence;
use crate::shared::IntentLimits;
use crate::stripe::Flush;
use crate::{Array, ArrayOptions, Error, Health, Kernels, Level, Member};

/// The logs, and six rows of data.
pub(super) const MEMBER_SIZE: usize = 22 * 4096;
const POINTS: usize = 10_100;
const POINTS_A_WORKLOAD: usize = 100;

/// Devices that lose power together.
pub(super) trait Medium: Sized {
    /// Whether an acknowledged write may be lost until a flush.
    const NEEDS_FLUSH: bool;
    /// The bytes that are never torn.
    const ATOM: usize;

    fn blank(count: usize, size: usize, seed: u64) -> Self;
    fn member(&self, device: usize) -> Member;
    /// Starts keeping what [`cut`](Self::cut) needs.
    fn record(&mut self);
    /// The number of the present moment.
    fn moment(&self) -> usize;
    /// What a power failure at a moment leaves. The moments of successive calls do not fall.
    fn cut(&mut self, moment: usize, rng: &mut Rng) -> Self;
    /// Has a device fail every request, if this medium can.
    fn set_broken(&self, _device: usize, _broken: bool) -> bool {
        false
    }
    /// If the devices are replicas: has one of them act up, or with no `rng` all behave.
    fn upset(&self, _rng: Option<&mut Rng>) {}
}

#[derive(Debug, Default)]
struct Coverage {
    points: usize,
    with_loss: usize,
    in_rebuild: usize,
    in_recovery: usize,
}

struct Trial {
    options: ArrayOptions,
    geometry: Geometry,
    history: History,
    devices: usize,
    atom: usize,
    data: Scatter,
    rng: Rng,
}

/// One workload, whose shape `seed` chooses, and a crash at each of some of its moments.
fn trial<M: Medium>(level: Level, seed: u64, coverage: &mut Coverage) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    CHOSEN_KERNELS.set(Kernels::available().nth(rng.usize(..4)));
    let members = match level {
        Level::Raid1 => rng.usize(2..=3),
        Level::Raid5 => rng.usize(3..=4),
        Level::Raid6 => rng.usize(4..=5),
        _ => 4,
    };
    let is_atomic = !level.is_redundant() || rng.u8(..6) == 0;
    let options = Array::options(level).stripe(ROW_BYTES << rng.u8(..2)).atomic_sectors(is_atomic);
    // These let six rows fill a lane's header, and merge into wide extents or not.
    let limits = IntentLimits { count: 4, narrow: ROW_BYTES, wide: ROW_BYTES << rng.u8(..3) };
    INTENT_LIMITS.set((rng.u8(..4) > 0).then_some(limits));
    TIME.set(Some(Instant::now()));
    let mut medium = M::blank(members + 1, MEMBER_SIZE, seed);
    medium.record();
    let chosen = (0..members).map(|device| medium.member(device)).collect();
    let mut stepped = SteppedArray::open(&options.clone().rebuild_rate(CRAWL), chosen).unwrap();
    let first = medium.moment();
    let mut trial = Trial {
        history: Workload::run(&mut stepped, &medium, members + 1, &mut rng),
        options: options.existing(true).rebuild_rate(u64::MAX),
        geometry: stepped.array.shared.geometry.clone(),
        devices: members + 1,
        atom: if is_atomic { 512 } else { M::ATOM },
        data: Scatter::allocate(stepped.array.info().size() as usize).unwrap(),
        rng,
    };
    let last = medium.moment();
    drop(stepped);
    TIME.set(None);
    let mut moments: Vec<_> =
        (0..POINTS_A_WORKLOAD).map(|_| trial.rng.usize(first..=last)).collect();
    moments.sort_unstable();
    for moment in moments {
        let left = medium.cut(moment, &mut trial.rng);
        let outcome = trial.restart(left, moment, coverage);
        outcome.map_err(|problem| format!("{level}, seed {seed}, moment {moment}: {problem}"))?;
    }
    Ok(())
}

impl Trial {
    /// Adds to `lost` some devices that the array can do without at `moment`.
    fn lose(&mut self, moment: usize, mut lost: Mask) -> Mask {
        let dependable = self.history.dependable(moment);
        for _ in 0..self.rng.usize(..4) {
            let more = lost | bit(self.rng.usize(..self.devices));
            let stays = |&slot: &usize| dependable[slot].is_some_and(|d| more & bit(d) == 0);
            if self.geometry.survives_on((0..dependable.len()).filter(stays).map(bit).sum()) {
                lost = more;
            }
        }
        lost
    }

    /// The last device is a spare now and then, and always if it has been used.
    fn open(&mut self, medium: &impl Medium, lost: Mask) -> Result<SteppedArray, String> {
        let mut members: Vec<_> =
            (0..self.devices).filter(|&d| lost & bit(d) == 0).map(|d| medium.member(d)).collect();
        self.rng.shuffle(&mut members);
        let extra = members.split_off(members.len().min(self.devices - 1));
        let options = extra.into_iter().fold(self.options.clone(), ArrayOptions::spare);
        SteppedArray::open(&options, members).map_err(|error| format!("without {lost:#b}: {error}"))
    }

    fn read(&self, stepped: &mut SteppedArray) -> Result<Vec<u8>, String> {
        stepped.run(Op::Read, 0, &self.data).map_err(|error| error.to_string())?;
        let mut bytes = vec![0; self.data.len()];
        self.data.read_into(0, &mut bytes).unwrap();
        Ok(bytes)
    }

    fn restart<M: Medium>(
        &mut self,
        mut medium: M,
        moment: usize,
        coverage: &mut Coverage,
    ) -> Result<(), String> {
        let mut lost = self.lose(moment, 0);
        if self.rng.u8(..8) == 0 {
            // The power fails again, while the first failure is being recovered from.
            medium.record();
            let stepped = self.open(&medium, lost)?;
            let again = self.rng.usize(..=medium.moment());
            drop(stepped);
            (medium, lost) = (medium.cut(again, &mut self.rng), self.lose(moment, lost));
            coverage.in_recovery += 1;
        }
        let mut stepped = self.open(&medium, lost)?;
        let bytes = self.read(&mut stepped)?;
        self.history
            .check(moment, &bytes, self.atom)
            .map_err(|e| format!("without {lost:#b}: {e}"))?;
        coverage.points += 1;
        coverage.with_loss += usize::from(lost != 0);
        coverage.in_rebuild += usize::from(self.history.was_rebuilding(moment));

        // The lost come back, and must end up agreeing with what has just been read.
        for device in (0..self.devices).filter(|&device| lost & bit(device) != 0) {
            if self.rng.u8(..3) == 0 && stepped.array.status().health == Health::Degraded {
                // One that was being wiped to be a spare has neither a label nor only zeros.
                let mut add = |force| stepped.add(medium.member(device), force);
                add(false)
                    .or_else(
                        |e| if matches!(e, Error::NotBlank { .. }) { add(true) } else { Err(e) },
                    )
                    .map_err(|error| error.to_string())?;
            }
        }
        stepped.settle();
        match stepped.mismatches() {
            0 if stepped.array.status().rebuilt == 0 || self.read(&mut stepped)? == bytes => Ok(()),
            0 => Err(format!("without {lost:#b}: a rebuild changed the data")),
            rows => Err(format!("without {lost:#b}: members disagree in {rows} rows")),
        }
    }
}

fn simulate<M: Medium>(level: Level, points: usize) -> Result<Coverage, String> {
    let mut coverage = Coverage::default();
    for seed in 0..points.div_ceil(POINTS_A_WORKLOAD) as u64 {
        trial::<M>(level, seed, &mut coverage)?;
    }
    Ok(coverage)
}

macro_rules! for_each_level {
    ($($module:ident: $level:ident),*) => {$(
        mod $module {
            use super::*;

            fn nothing_durable_is_lost<M: Medium>() {
                let coverage = simulate::<M>(Level::$level, POINTS).unwrap();
                let Coverage { points, with_loss, in_rebuild, in_recovery } = coverage;
                let enough = with_loss > 3000 && in_rebuild > 500 && in_recovery > 500;
                assert!(points > 10_000 && enough, "{coverage:?}");
            }

            #[test]
            fn mapped_members_lose_nothing_durable_with_the_power() {
                nothing_durable_is_lost::<Lines>();
            }

            #[test]
            fn block_members_lose_nothing_durable_with_the_power() {
                nothing_durable_is_lost::<Sectors>();
            }
        }
    )*};
}

for_each_level!(raid1: Raid1, raid5: Raid5, raid6: Raid6, raid10: Raid10);

#[test]
fn atomic_sectors_are_never_torn_without_redundancy_either() {
    simulate::<Lines>(Level::Raid0, 500).unwrap();
    simulate::<Lines>(Level::Linear, 500).unwrap();
}

#[test]
fn taking_out_any_fence_loses_data() {
    use Fence::{Data, Header, Payload, Retirement};
    let mirrors = [Header, Data].map(|fence| (Level::Raid1, fence));
    let parity = [Payload, Header, Data, Retirement].map(|fence| (Level::Raid5, fence));
    for (level, fence) in mirrors.into_iter().chain(parity) {
        TAKEN_OUT.set(Some(fence));
        assert!(simulate::<Lines>(level, POINTS).is_err(), "{level} did without {fence:?}");
    }
}

#[test]
fn mirrors_that_only_pretend_to_make_their_intents_durable_lose_data() {
    PRETEND.set(4 * ROW_BYTES..16 * ROW_BYTES);
    assert!(simulate::<Sectors>(Level::Raid1, POINTS).is_err());
}

#[test]
fn taking_out_any_flush_loses_data() {
    let parity = [Flush::Record, Flush::Rows].map(|flush| (Level::Raid5, flush));
    for (level, flush) in parity.into_iter().chain([(Level::Raid10, Flush::Intended)]) {
        TAKEN_OUT_FLUSH.set(Some(flush));
        assert!(simulate::<Sectors>(level, POINTS).is_err(), "{level} did without {flush:?}");
    }
}
