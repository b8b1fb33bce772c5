//! A write to mapped rows with parity, under a log of their partial parity.

#![expect(unsafe_code, reason = "it calls the kernels on mappings and on guests' buffers")]

use super::{MappedPath, ahead};
use crate::channel::work::Work;
use crate::format::record::Kind;
use crate::geometry::{MAX_MEMBERS, ROW, ROW_BYTES, bit, each};
use crate::kernels::{Fence, Kernels, Parity, fence, field, prefetch};
use crate::shared::CachedView;

impl MappedPath {
    pub(super) fn write_parity(&mut self, work: &mut Work, cached: &CachedView) {
        let kernels = Kernels::best();
        self.plan_parity(work, cached);
        for job in &self.jobs {
            // Prefetch, so that the page table walks overlap. See `Media::approach`.
            [job.old, job.data, job.parity[0], job.parity[1]].into_iter().for_each(prefetch);
        }
        for (index, job) in self.jobs.iter().enumerate() {
            // SAFETY: `plan_parity` took every address from a mapping, for the job's length.
            unsafe { (kernels.log_partial)(job, self.jobs.get(index + 1).unwrap_or(job)) };
        }
        fence(Fence::Payload);
        if self.batch.is_empty() || self.has_met_bad_page(cached) {
            return;
        }
        self.write_headers(Kind::Partial, cached);
        if !self.headers_are_sound(cached) {
            return self.retire(cached);
        }
        self.guard.is_live = true;
        for (index, (piece, job)) in self.batch.iter().zip(&self.jobs).enumerate() {
            let from = work.in_flight.window(piece.span).source(&mut self.spare);
            // SAFETY: as above, and the window has that length too.
            unsafe {
                (kernels.apply)(from, job, ahead(&work.in_flight, self.batch.get(index + 1)))
            };
            cached.count(self.loggers[index] | bit(piece.place.member));
        }
        fence(Fence::Data);
        self.fail_members(cached);
    }

    /// Keeps the pieces whose data and parity are all in sync, and finds their addresses.
    #[inline]
    fn plan_parity(&mut self, work: &mut Work, cached: &CachedView) {
        let (geometry, view) = (&cached.shared.geometry, &*cached.view);
        let (payload, kept) = (geometry.payload(self.guard.lane()), self.kept.as_mut_ptr());
        let mut logged = [0; MAX_MEMBERS];
        self.jobs.clear();
        self.batch.retain(|piece| {
            let (row, member, len) = (piece.id().row, piece.place.member, piece.len());
            let roles = geometry.roles(row);
            if (roles.parity_mask() | bit(member)) & !view.readable != 0 || row >= view.synced {
                work.stripe_writes.push(piece.span);
                return false;
            }
            let at = |member| view.media(member).at(geometry.data_start + piece.place.offset, len);
            let (unit, has_q) = (roles.unit(member), roles.parities == 2);
            let is_pair = roles.units() == 2 && view.readable == geometry.all();
            let old = if is_pair { unit ^ 1 } else { unit };
            let holders = [roles.parity(0), roles.parity(roles.parities - 1)];
            let first_kept = self.jobs.len() * roles.parities;
            self.jobs.push(Parity {
                len,
                has_q,
                data: at(member),
                weight: field::power(unit),
                old: at(roles.data(old)),
                old_weight: field::power(old),
                parity: holders.map(at),
                log: holders.map(|m| view.media(m).at(payload + logged[m] * ROW_BYTES, len)),
                kept: [0, 1].map(|nth| kept.wrapping_add((first_kept + nth) * ROW)),
            });
            each(roles.parity_mask()).for_each(|holder| logged[holder] += 1);
            self.loggers.push(roles.parity_mask());
            true
        });
    }
}
