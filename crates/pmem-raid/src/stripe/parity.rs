//! Computing and checking one row's redundancy, and reconstructing what is missing from it.

use super::{StripeBatch, StripeBuffer};
use crate::geometry::{MAX_MEMBERS, Mask, ROW, Roles, bit, each};
use crate::kernels::{Kernels, field};

/// One row of a parity array, with two spare blocks.
pub(super) struct ParityRow<'a> {
    pub(super) roles: Roles,
    members: [&'a mut [u8]; MAX_MEMBERS],
    spare: [&'a mut [u8]; 2],
}

impl<'a> ParityRow<'a> {
    fn new(memory: &'a mut StripeBuffer, index: usize, roles: Roles) -> Self {
        let (width, columns) = (memory.width, memory.buffer.chunks_exact_mut(memory.rows * ROW));
        let mut blocks = columns.map(|column| &mut column[index * ROW..][..ROW]);
        let mut next = |wanted| if wanted { blocks.next() } else { None }.unwrap_or_default();
        let members = std::array::from_fn(|member| next(member < width));
        Self { roles, members, spare: [next(true), next(true)] }
    }

    /// Sets the spare blocks to the parity of the data.
    fn compute(&mut self) {
        let mut units: [&[u8]; MAX_MEMBERS] = [&[]; MAX_MEMBERS];
        let units = &mut units[..self.roles.units()];
        for (unit, block) in units.iter_mut().enumerate() {
            *block = self.members[self.roles.data(unit)];
        }
        match (&mut self.spare, self.roles.parities) {
            ([p, _], 1) => Kernels::best().xor(units, p),
            ([p, q], _) => Kernels::best().pq(units, p, q),
        }
    }

    /// Sets the spare blocks to the difference between the computed and the stored parity.
    fn compute_syndromes(&mut self) {
        self.compute();
        for nth in 0..self.roles.parities {
            Kernels::best().add_multiple(self.spare[nth], self.members[self.roles.parity(nth)], 1);
        }
    }

    pub(super) fn renew_parity(&mut self, members: Mask) {
        if members & self.roles.parity_mask() != 0 {
            self.compute();
        }
        for nth in (0..self.roles.parities).filter(|&n| members & bit(self.roles.parity(n)) != 0) {
            self.members[self.roles.parity(nth)].copy_from_slice(self.spare[nth]);
        }
    }

    /// Reconstructs the blocks of `missing`, of which there are no more than parities.
    pub(super) fn solve(&mut self, missing: Mask) {
        let (roles, kernels) = (self.roles, Kernels::best());
        let data = missing & !roles.parity_mask();
        each(data).for_each(|member| self.members[member].fill(0));
        let weight = |member| field::power(roles.unit(member));
        let mut unknown = each(data);
        if let Some(x) = unknown.next() {
            self.compute_syndromes();
            let [p, q] = &self.spare;
            if let Some(y) = unknown.next() {
                // From p = x + y and q = weight(x) x + weight(y) y.
                let scale = field::inverse(weight(x) ^ weight(y));
                for (own, other) in [(x, y), (y, x)] {
                    kernels.add_multiple(
                        self.members[own],
                        p,
                        field::multiply(weight(other), scale),
                    );
                    kernels.add_multiple(self.members[own], q, scale);
                }
            } else if missing & bit(roles.parity(0)) == 0 {
                self.members[x].copy_from_slice(p);
            } else {
                kernels.add_multiple(self.members[x], q, field::inverse(weight(x)));
            }
        }
        self.renew_parity(missing);
    }

    /// The members whose parity is not that of the data.
    pub(super) fn wrong_parities(&mut self) -> Mask {
        self.compute_syndromes();
        let differs = (0..self.roles.parities).filter(|&nth| *self.spare[nth] != [0; ROW]);
        differs.map(|nth| bit(self.roles.parity(nth))).sum()
    }

    /// In RAID 6, the one member whose damage would explain the syndromes, if there is one.
    pub(super) fn locate_damage(&mut self) -> Option<Mask> {
        match self.wrong_parities() {
            _ if self.roles.parities < 2 => None,
            wrong if wrong.count_ones() == 1 => Some(wrong),
            _ => self.culprit().map(|unit| bit(self.roles.data(unit))),
        }
    }

    /// The one data unit whose damage would explain both syndromes, if there is one.
    fn culprit(&self) -> Option<usize> {
        let [p, q] = &self.spare;
        let (&a, &b) = p.iter().zip(q.iter()).find(|&(&a, &b)| a != 0 && b != 0)?;
        let weight = field::multiply(b, field::inverse(a));
        let explains = p.iter().zip(q.iter()).all(|(&a, &b)| field::multiply(a, weight) == b);
        Some(field::logarithm(weight)).filter(|&unit| explains && unit < self.roles.units())
    }
}

impl StripeBatch {
    pub(super) fn parity_row(&mut self, index: usize) -> ParityRow<'_> {
        let roles = self.geometry().roles(self.rows[index].id.row);
        ParityRow::new(&mut self.memory, index, roles)
    }

    /// Reconstructs the content that a row needs, and returns whether enough was read for that.
    pub(super) fn solve(&mut self, index: usize) -> bool {
        let (need, read) = (self.rows[index].need, self.rows[index].read);
        if !self.memory.is_parity {
            if let Some(member) = each(read).next() {
                self.adopt_copy(member, index);
            }
            return need == 0 || read != 0;
        }
        let missing = self.geometry().all() & !read;
        let solvable = missing.count_ones() as usize <= self.geometry().parities();
        if need & missing != 0 && solvable {
            self.parity_row(index).solve(missing);
        }
        need & missing == 0 || solvable
    }

    pub(super) fn adopt_copy(&mut self, member: usize, index: usize) {
        let (from, to) = (self.memory.copy(member, index), self.memory.at(0, index));
        if from != to {
            self.memory.buffer.copy_within(from, to.start);
        }
    }

    /// XORs the touched data into the row's parity, which removes it if the parity included it.
    pub(super) fn toggle_in_parity(&mut self, index: usize) {
        let touched = self.rows[index].touched;
        let mut row = self.parity_row(index);
        for member in each(touched) {
            let data = std::mem::take(&mut row.members[member]);
            for nth in 0..row.roles.parities {
                let weight = field::power(nth * row.roles.unit(member));
                Kernels::best().add_multiple(row.members[row.roles.parity(nth)], data, weight);
            }
        }
    }

    pub(super) fn renew_parity(&mut self, index: usize) {
        self.parity_row(index).renew_parity(Mask::MAX);
    }
}
