//! Deciding who is right in a row whose members disagree.
//!
//! Each function that decides leaves the right content on the sheet, and returns the members that
//! do not hold it.

use super::Desk;
use crate::format::table::Ruling;
use crate::geometry::{Mask, bit, each};

impl Desk {
    /// The mirrors among those read whose copy is that of `member`.
    fn agreeing(&self, line: usize, member: usize) -> Mask {
        let sheet = &self.sheet;
        let copy = |member: usize| &sheet.buffer[sheet.copy(member, line)];
        each(self.lines[line].read)
            .filter(|&m| m == member || copy(m) == copy(member))
            .map(bit)
            .sum()
    }

    /// The copy that most of `voters` have, and how many those are.
    fn most_common(&self, line: usize, voters: Mask) -> Option<(usize, u32)> {
        let votes = |member| (member, (self.agreeing(line, member) & voters).count_ones());
        each(voters).map(votes).reduce(|best, next| if next.1 > best.1 { next } else { best })
    }

    fn choose_copy(&mut self, line: usize, member: usize) -> Mask {
        let wrong = self.lines[line].read & !self.agreeing(line, member);
        self.adopt_copy(member, line);
        wrong
    }

    /// Decides for the copy that more than half of `voters` have.
    fn choose_majority(&mut self, line: usize, voters: Mask) -> Option<Mask> {
        let (member, votes) = self.most_common(line, voters)?;
        (2 * votes > voters.count_ones()).then(|| self.choose_copy(line, member))
    }

    /// Works out `suspects` from the other members of a parity array, if those agree.
    fn recompute(&mut self, line: usize, suspects: Mask) -> Option<Mask> {
        let missing = suspects | self.geometry().all() & !self.lines[line].read;
        let mut row = self.row(line);
        (missing.count_ones() as usize <= row.roles.parities).then(|| row.solve(missing))?;
        (row.wrong_parities() == 0).then_some(suspects)
    }

    fn follow_data(&mut self, line: usize) -> Mask {
        let mut row = self.row(line);
        let wrong = row.wrong_parities();
        row.renew_parity(wrong);
        wrong
    }

    /// Whether the members that were read for a solved line agree, as far as that can be told.
    pub(super) fn is_consistent(&mut self, line: usize) -> bool {
        let read = self.lines[line].read;
        match each(read).next() {
            _ if read.count_ones() as usize <= self.geometry().needed() => true,
            Some(first) if !self.sheet.is_parity => self.agreeing(line, first) == read,
            _ => self.row(line).wrong_parities() == 0,
        }
    }

    /// Decides a row in which a write was cut short, where the old data is as good as the new.
    /// Mirrors that are `preferred` cannot have lost a write that the others have.
    pub(super) fn resync(&mut self, line: usize, preferred: Mask) -> Mask {
        let read = self.lines[line].read;
        if self.sheet.is_parity {
            return self.follow_data(line);
        }
        let best =
            self.most_common(line, read & preferred).or_else(|| self.most_common(line, read));
        best.map_or(0, |(member, _)| self.choose_copy(line, member))
    }

    /// Decides a row by proof, or else as the operator has said. Mirrors that the operator distrusts
    /// have no vote, and one that the operator trusts is never overwritten.
    pub(super) fn repair(&mut self, line: usize, ruling: Ruling, voters: Mask) -> Option<Mask> {
        let (trusted, distrusted) = match ruling {
            Ruling::Right(members) => (members, 0),
            Ruling::Wrong(members) => (0, members),
            Ruling::None | Ruling::Data => (0, 0),
        };
        let wrong = self.prove(line, voters & !distrusted).or_else(|| self.rule(line, ruling));
        wrong.filter(|wrong| wrong & trusted == 0)
    }

    /// Decides a row only if its redundancy proves who is wrong: by a majority of the mirrors that
    /// are `voters`, or by both syndromes of a RAID 6 whose members could all be read.
    fn prove(&mut self, line: usize, voters: Mask) -> Option<Mask> {
        let read = self.lines[line].read;
        if !self.sheet.is_parity {
            let voters = Some(read & voters).filter(|voters| voters.count_ones() > 1)?;
            return self.choose_majority(line, voters);
        }
        let is_complete = read == self.geometry().all();
        let damaged = self.row(line).locate_damage().filter(|_| is_complete)?;
        self.recompute(line, damaged)
    }

    /// Decides a row as the operator has said, if that settles it.
    pub(super) fn rule(&mut self, line: usize, ruling: Ruling) -> Option<Mask> {
        let read = self.lines[line].read;
        match (ruling, self.sheet.is_parity) {
            (Ruling::Right(members), false) => self.choose_majority(line, read & members),
            (Ruling::Wrong(members), false) => self.choose_majority(line, read & !members),
            (Ruling::Wrong(members), true) => self.recompute(line, members),
            (Ruling::Data, true) => Some(self.follow_data(line)),
            _ => None,
        }
    }
}
