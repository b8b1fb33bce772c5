//! Deciding which members are right in a row whose members disagree.
//!
//! Each function that decides leaves the right content in the stripe buffer, and returns the
//! members that do not hold it.

use super::StripeBatch;
use crate::format::table::TrustRule;
use crate::geometry::{Mask, bit, each};

impl StripeBatch {
    /// The mirrors among those read whose copy is that of `member`.
    fn agreeing(&self, index: usize, member: usize) -> Mask {
        let memory = &self.memory;
        let copy = |member: usize| &memory.buffer[memory.copy(member, index)];
        each(self.rows[index].read)
            .filter(|&m| m == member || copy(m) == copy(member))
            .map(bit)
            .sum()
    }

    /// The copy that most of `voters` have, and how many those are.
    fn most_common(&self, index: usize, voters: Mask) -> Option<(usize, u32)> {
        let votes = |member| (member, (self.agreeing(index, member) & voters).count_ones());
        each(voters).map(votes).reduce(|best, next| if next.1 > best.1 { next } else { best })
    }

    fn choose_copy(&mut self, index: usize, member: usize) -> Mask {
        let wrong = self.rows[index].read & !self.agreeing(index, member);
        self.adopt_copy(member, index);
        wrong
    }

    /// Decides for the copy that more than half of `voters` have.
    fn choose_majority(&mut self, index: usize, voters: Mask) -> Option<Mask> {
        let (member, votes) = self.most_common(index, voters)?;
        (2 * votes > voters.count_ones()).then(|| self.choose_copy(index, member))
    }

    /// Reconstructs `suspects` from the other members of a parity array, if those agree.
    fn recompute(&mut self, index: usize, suspects: Mask) -> Option<Mask> {
        let missing = suspects | self.geometry().all() & !self.rows[index].read;
        let mut row = self.parity_row(index);
        (missing.count_ones() as usize <= row.roles.parities).then(|| row.solve(missing))?;
        (row.wrong_parities() == 0).then_some(suspects)
    }

    fn follow_data(&mut self, index: usize) -> Mask {
        let mut row = self.parity_row(index);
        let wrong = row.wrong_parities();
        row.renew_parity(wrong);
        wrong
    }

    /// Whether the members that were read for a solved row agree, as far as that can be told.
    pub(super) fn is_consistent(&mut self, index: usize) -> bool {
        let read = self.rows[index].read;
        match each(read).next() {
            _ if read.count_ones() as usize <= self.geometry().needed() => true,
            Some(first) if !self.memory.is_parity => self.agreeing(index, first) == read,
            _ => self.parity_row(index).wrong_parities() == 0,
        }
    }

    /// Decides a row in which a write was cut short, where the old data is as good as the new.
    /// Mirrors that are `preferred` cannot have lost a write that the others have.
    pub(super) fn resync(&mut self, index: usize, preferred: Mask) -> Mask {
        let read = self.rows[index].read;
        if self.memory.is_parity {
            return self.follow_data(index);
        }
        let best =
            self.most_common(index, read & preferred).or_else(|| self.most_common(index, read));
        best.map_or(0, |(member, _)| self.choose_copy(index, member))
    }

    /// Decides a row by proof, or else as the operator has said. Mirrors that the operator distrusts
    /// have no vote, and one that the operator trusts is never overwritten.
    pub(super) fn repair(
        &mut self,
        index: usize,
        trust_rule: TrustRule,
        voters: Mask,
    ) -> Option<Mask> {
        let (trusted, distrusted) = match trust_rule {
            TrustRule::Right(members) => (members, 0),
            TrustRule::Wrong(members) => (0, members),
            TrustRule::None | TrustRule::Data => (0, 0),
        };
        let wrong =
            self.prove(index, voters & !distrusted).or_else(|| self.apply_trust(index, trust_rule));
        wrong.filter(|wrong| wrong & trusted == 0)
    }

    /// Decides a row only if its redundancy proves which member is wrong: by a majority of the
    /// mirrors that are `voters`, or by both syndromes of a RAID 6 whose members could all be read.
    fn prove(&mut self, index: usize, voters: Mask) -> Option<Mask> {
        let read = self.rows[index].read;
        if !self.memory.is_parity {
            let voters = Some(read & voters).filter(|voters| voters.count_ones() > 1)?;
            return self.choose_majority(index, voters);
        }
        let is_complete = read == self.geometry().all();
        let damaged = self.parity_row(index).locate_damage().filter(|_| is_complete)?;
        self.recompute(index, damaged)
    }

    /// Decides a row as the operator has said, if that settles it.
    pub(super) fn apply_trust(&mut self, index: usize, trust_rule: TrustRule) -> Option<Mask> {
        let read = self.rows[index].read;
        match (trust_rule, self.memory.is_parity) {
            (TrustRule::Right(members), false) => self.choose_majority(index, read & members),
            (TrustRule::Wrong(members), false) => self.choose_majority(index, read & !members),
            (TrustRule::Wrong(members), true) => self.recompute(index, members),
            (TrustRule::Data, true) => Some(self.follow_data(index)),
            _ => None,
        }
    }
}
