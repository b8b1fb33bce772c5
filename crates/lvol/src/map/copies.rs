//! The claims that the commit thread writes, by copying what the volume has there now.
//!
//! | A copy is made | When |
//! |---|---|
//! | Of one subcluster | A write covers only part of it, and then goes there in place |
//! | Of the rest of a cluster | A thick volume writes, and the pool has no room for pieces |
//! | Of what is shared | The volume is inflated |
//! | Of packed subclusters | Their cluster has half of its subclusters in a home, so that it can be read in one go |

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use bdev::IoError;

use super::claims::Claim;
use super::{Condition, Map, Outcome, Route};
use crate::format::{Kind, Mask, Part};

/// How long copies wait for the writes in flight to what they replace, while they hold up others.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
/// How long compaction then pauses.
const COMPACTION_PAUSE: Duration = Duration::from_secs(1);
/// Compaction starts no further cluster in a round once it has this many claims.
const COMPACTION_CLAIMS: usize = 32;
/// The most clusters that compaction looks at in a round.
const COMPACTION_LOOKS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Write,
    Inflate,
    Compaction,
}

#[derive(Clone, Copy)]
pub(super) struct Copy {
    /// The place of the volume's data, or 0 for zeros.
    from: u64,
    purpose: Purpose,
    is_started: bool,
}

/// One claim's work for the commit thread.
pub(crate) struct CopyOrder {
    pub(crate) index: u32,
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) len: u32,
    /// Whether the checksum of the data is of use.
    pub(crate) wants_checksum: bool,
}

#[derive(Default)]
pub(super) struct Copies {
    /// The epoch whose writes may still change what is to be copied, and when that ended.
    drain: Option<(u64, Instant)>,
    /// The clusters whose copy for a write has failed, until a write has heard of that.
    pub(super) failures: Vec<(u32, IoError)>,
    inflate_failure: Option<IoError>,
    /// The clusters to compact.
    scattered: BTreeSet<u32>,
    /// The cluster from which on all are to be looked at for compaction.
    scan: Option<u32>,
    /// When compaction last gave up waiting for writes, until it goes on.
    paused: Option<Instant>,
}

impl Copies {
    fn waits_since(&self) -> Option<Instant> {
        self.drain.map(|(_, since)| since).or(self.paused)
    }
}

impl Claim {
    fn is_copy_for(&self, purpose: Purpose) -> bool {
        self.copy.is_some_and(|copy| copy.purpose == purpose)
    }
}

impl Map {
    fn order_copy(&mut self, from: u64, purpose: Purpose, is_owned: bool) {
        if let Some(claim) = self.claims.last_mut() {
            claim.copy = Some(Copy { from, purpose, is_started: false });
        }
        if is_owned {
            self.copies.drain = Some((self.shared.epochs.advance(), Instant::now()));
        }
        self.ask_for_copies();
    }

    fn ask_for_copies(&self) {
        self.shared.copying.lock().insert(self.record.id);
        self.shared.commit_thread.notify();
    }

    /// Has a subcluster that the volume does not own copied, for a write to a part of it.
    pub(super) fn copy_for_write(&mut self, index: u32, sub: u32, from: u64) -> Route {
        if let Some(error) = self.take_copy_failure(index) {
            return Route::Fail(error);
        }
        match self.claim(index, sub..sub + 1, 1).map(drop) {
            Ok(()) => self.order_copy(from, Purpose::Write, false),
            Err(refusal) => return refusal,
        }
        Route::Wait
    }

    fn take_copy_failure(&mut self, index: u32) -> Option<IoError> {
        let found = self.copies.failures.iter().position(|(failed, _)| *failed == index)?;
        Some(self.copies.failures.swap_remove(found).1)
    }

    /// Has the rest of a thick volume's home written, so that the cluster needs no piece.
    #[cold]
    pub(super) fn complete_home(&mut self, index: u32, purpose: Purpose) -> Route {
        if self.has_claims(index..index + 1) {
            return Route::Wait;
        } else if let Some(error) = self.take_copy_failure(index) {
            return Route::Fail(error);
        }
        let shared = self.shared.clone();
        let rest =
            self.spare_for(index, &mut shared.space()).map_or(Mask::EMPTY, |spare| spare.mask);
        if rest.is_empty() {
            return Route::Full;
        }
        let take = |map: &mut Self, subs: Range<u32>| {
            map.claim_with(index, subs.start, |map, space| map.take_spare(index, subs, space))
                .map(drop)
        };
        self.copy_runs(index, rest, purpose, take).err().map_or(Route::Wait, |refusal| {
            self.cancel_claims(|claim| claim.index == index);
            refusal
        })
    }

    /// Orders copies of these subclusters, each run of them to the place that `claim` takes.
    fn copy_runs(
        &mut self,
        index: u32,
        mask: Mask,
        purpose: Purpose,
        claim: impl Fn(&mut Self, Range<u32>) -> Result<(), Route>,
    ) -> Result<(), Route> {
        for mut subs in mask.runs() {
            while !subs.is_empty() {
                let (run, is_owned) = self.lookup_owned(index, subs.clone());
                claim(self, subs.start..subs.start + run.len)?;
                subs.start = self.claims.last().map_or(subs.end, |claim| claim.subs.end);
                self.order_copy(run.place, purpose, is_owned);
            }
        }
        Ok(())
    }

    fn claimed(&self, index: u32) -> Mask {
        let claims = self.claims.iter().filter(|claim| claim.index == index);
        claims.fold(Mask::EMPTY, |all, claim| all | Mask::of(claim.subs.clone()))
    }

    /// Starts giving the volume its own copy of what it shares of a cluster, and returns how many
    /// subclusters that is.
    pub(crate) fn start_inflate(&mut self, index: u32) -> Result<u32, Route> {
        if self.shared.health.is_suspended() || !self.shared.health.is_marked_open() {
            return Err(Route::Blocked);
        }
        let shared = self.references(index..index + 1).map(|(piece, owned)| piece.mask - owned);
        let mask = shared.fold(Mask::EMPTY, |all, mask| all | mask) - self.claimed(index);
        let claim = |map: &mut Self, subs| map.claim(index, subs, mask.count()).map(drop);
        match self.copy_runs(index, mask, Purpose::Inflate, claim) {
            Err(Route::Full) if self.record.kind == Kind::Thick => {
                Err(self.complete_home(index, Purpose::Inflate))
            }
            outcome => outcome.map(|()| mask.count()),
        }
    }

    /// How the copies for an inflate have ended, or `None` while some are under way.
    pub(crate) fn inflate_outcome(&mut self) -> Option<Result<(), IoError>> {
        let has_ended = !self.claims.iter().any(|claim| claim.is_copy_for(Purpose::Inflate));
        has_ended.then(|| self.copies.inflate_failure.take().map_or(Ok(()), Err))
    }

    /// The home that has at least half of a cluster, and the subclusters that can move there.
    #[inline]
    fn compaction_of(&self, index: u32) -> Option<Part> {
        let half = self.shared.geometry.subclusters() / 2;
        let (home, _) =
            self.pieces.of(index).find(|(it, _)| it.shift == 0 && it.mask.count() >= half)?;
        let mut others =
            self.pieces.of(index).filter(|(it, is_shared)| !is_shared && *it != home).peekable();
        others.peek()?;
        let space = self.shared.space();
        let owned = others.map(|(it, _)| it.mask & space.sole(it.cluster).shifted(-it.shift));
        let mask = owned.fold(Mask::EMPTY, |all, mask| all | mask) & space.vacant(home.cluster);
        (!mask.is_empty()).then_some(Part { cluster: home.cluster, mask })
    }

    #[inline]
    pub(super) fn consider_compaction(&mut self, index: u32) {
        if self.record.kind == Kind::Thin
            && self.compaction_of(index).is_some()
            && self.copies.scattered.insert(index)
        {
            self.ask_for_copies();
        }
    }

    /// Has every cluster looked at for compaction, since a relative has been deleted.
    pub(crate) fn scan_for_compaction(&mut self) {
        if self.record.kind == Kind::Thin && self.pieces.subclusters() > 0 {
            self.copies.scan = Some(0);
            self.ask_for_copies();
        }
    }

    fn start_compaction(&mut self) {
        let before = self.claims.len();
        for _ in 0..COMPACTION_LOOKS {
            let index = self.copies.scattered.pop_first().or_else(|| {
                let index = self.pieces.next(self.copies.scan.take()?)?;
                self.copies.scan = Some(index + 1);
                Some(index)
            });
            let Some(index) = index else { return };
            let Some(Part { cluster, mask }) = self.compaction_of(index) else { continue };
            let claim = |map: &mut Self, subs: Range<u32>| {
                map.reserve_pieces(1).then_some(()).ok_or(Route::Full)?;
                let claim = map.claim_with(index, subs.start, |_, space| {
                    let (true, end) = space.vacant(cluster).run(subs.clone()) else { return None };
                    space.share_part(Part { cluster, mask: Mask::of(subs.start..end) });
                    Some((cluster, subs.start..end))
                });
                claim.map(drop)
            };
            // What cannot be compacted now is merely slower to read.
            let _ = self.copy_runs(index, mask - self.claimed(index), Purpose::Compaction, claim);
            if self.claims.len() >= before + COMPACTION_CLAIMS {
                return;
            }
        }
    }

    /// The copies that the commit thread can make now.
    pub(crate) fn take_copies(&mut self, may_compact: bool) -> Vec<CopyOrder> {
        self.copies.paused.take_if(|since| since.elapsed() > COMPACTION_PAUSE);
        if may_compact && self.condition == Condition::Sound && self.copies.waits_since().is_none()
        {
            self.start_compaction();
        }
        if let Some((epoch, since)) = self.copies.drain.take()
            && !self.shared.epochs.has_passed(epoch, |id| id == self.record.id)
        {
            match since.elapsed() < DRAIN_TIMEOUT {
                true => self.copies.drain = Some((epoch, since)),
                false => {
                    let moves = self.claims.iter().filter(|it| it.is_copy_for(Purpose::Compaction));
                    self.copies.scattered.extend(moves.map(|claim| claim.index));
                    self.copies.paused = Some(Instant::now());
                    self.cancel_copies();
                }
            }
            return Vec::new();
        }
        let wants_checksum = self.is_loggable();
        let orders = self.claims.iter_mut().filter_map(|claim| {
            let copy = claim.copy.as_mut().filter(|copy| !copy.is_started)?;
            copy.is_started = true;
            let (index, len) = (claim.index, claim.subs.end - claim.subs.start);
            let wants_checksum = wants_checksum && copy.purpose != Purpose::Write;
            Some(CopyOrder { index, from: copy.from, to: claim.place, len, wants_checksum })
        });
        orders.collect()
    }

    /// Whether the commit thread has more to look at, and since when it has waited for writes to end.
    pub(crate) fn copies_left(&mut self, may_compact: bool) -> (bool, Option<Instant>) {
        if !may_compact {
            (self.copies.scattered, self.copies.scan) = Default::default();
        }
        let has_more = self.copies.scan.is_some()
            || !self.copies.scattered.is_empty()
            || self.claims.iter().any(|claim| claim.copy.is_some());
        if !has_more {
            self.shared.copying.lock().remove(&self.record.id);
        }
        let waits_since = self.copies.waits_since().filter(|_| has_more);
        (has_more && waits_since.is_none() && self.condition == Condition::Sound, waits_since)
    }

    /// Ends the claim of a copy.
    pub(crate) fn end_copy(&mut self, order: &CopyOrder, result: Result<Option<u32>, IoError>) {
        let claim = self.claims.iter().find(|claim| claim.place == order.to);
        let Some(Copy { purpose, .. }) = claim.and_then(|claim| claim.copy) else { return };
        match (result, purpose) {
            (Err(error), Purpose::Write) => {
                self.take_copy_failure(order.index);
                self.copies.failures.push((order.index, error));
            }
            (Err(error), Purpose::Inflate) => self.copies.inflate_failure = Some(error),
            _ => {}
        }
        self.end_claim(order.to, Outcome::of(result));
    }

    /// Drops all copies, since what they copy is about to be shared, replaced or rolled back.
    pub(crate) fn cancel_copies(&mut self) {
        self.cancel_claims(|claim| claim.copy.is_some());
        self.copies.drain = None;
        self.notify();
    }

    /// The commit thread may be writing to a place, so that is freed only by a checkpoint. A thick
    /// volume is then to give up its homes.
    fn cancel_claims(&mut self, is_chosen: impl Fn(&Claim) -> bool) {
        let chosen = self.claims.iter().filter(|claim| is_chosen(claim));
        let chosen = chosen.map(|it| (it.place, it.copy.is_some_and(|copy| copy.is_started)));
        for (place, is_started) in Vec::from_iter(chosen) {
            self.end_claim(place, if is_started { Outcome::Failed } else { Outcome::Abandoned });
        }
    }
}

impl Outcome {
    /// The outcome of a claim whose write has ended in this way.
    #[inline]
    pub(crate) fn of(result: Result<Option<u32>, IoError>) -> Self {
        match result {
            Ok(checksum) => Self::Written(checksum),
            Err(IoError::NoSpace) => Self::Abandoned,
            Err(_) => Self::Failed,
        }
    }
}
