//! A write to mapped mirrors.

#![expect(unsafe_code, reason = "it calls the kernels on mappings and on guests' buffers")]

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::{MappedPath, ahead};
use crate::channel::work::{Piece, Work};
use crate::format::record::Kind;
use crate::geometry::{MAX_MEMBERS, each};
use crate::kernels::{Fence, Kernels, fence};
use crate::shared::CachedView;

impl MappedPath {
    pub(super) fn write_mirrors(&mut self, work: &mut Work, cached: &CachedView) {
        let (geometry, view) = (&cached.shared.geometry, &*cached.view);
        let mirrors = |piece: &Piece| geometry.group(piece.place.group) & view.writable;
        self.loggers.extend(self.batch.iter().map(mirrors));
        for piece in &self.batch {
            let offset = geometry.data_start + piece.place.offset;
            each(mirrors(piece)).for_each(|member| view.media(member).approach(offset));
        }
        if self.has_met_bad_page(cached) {
            return;
        }
        self.guard.lane_state().logged_under.store(0, Relaxed);
        self.write_headers(Kind::Intent, cached);
        if !self.headers_are_sound(cached) {
            return;
        }
        self.guard.is_live = true;
        let mut targets = [ptr::null_mut(); MAX_MEMBERS];
        for (index, piece) in self.batch.iter().enumerate() {
            let (offset, mut count) = (geometry.data_start + piece.place.offset, 0);
            for member in each(self.loggers[index]) {
                targets[count] = view.media(member).at(offset, piece.len());
                count += 1;
            }
            let from = work.in_flight.window(piece.span).source(&mut self.spare);
            let ahead = ahead(&work.in_flight, self.batch.get(index + 1));
            // SAFETY: all ranges are mapped and of the piece's length, and start at a sector.
            unsafe { (Kernels::best().spread)(from, &targets[..count], piece.len(), ahead) };
            cached.count(self.loggers[index]);
        }
        fence(Fence::Data);
        self.fail_members(cached);
    }
}
