//! Reads, and writes without redundancy, which take no lock and no log.

use super::{BATCH, MappedPath, ahead};
use crate::channel::work::{Piece, Work};
use crate::geometry::{ROW_BYTES, bit};
use crate::kernels::{Fence, fence};
use crate::shared::CachedView;

impl MappedPath {
    #[inline]
    pub(in crate::channel) fn read(&mut self, work: &mut Work, cached: &CachedView) {
        let (geometry, view) = (&cached.shared.geometry, &*cached.view);
        for _ in 0..BATCH {
            let Some(piece) = work.reads.carve(geometry, ROW_BYTES) else { break };
            match geometry.source(&piece.place, view.readable, cached.near) {
                Some(member) => self.plain.push((piece, member)),
                None => work.stripe_reads.push(piece.span),
            }
        }
        let offset = |piece: &Piece| geometry.data_start + piece.place.offset;
        self.approach_plain(cached);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let (next, its_member) = &self.plain[(index + 2).min(self.plain.len() - 1)];
            let (ahead, media) = (view.media(*its_member).at(offset(next), 0), view.media(*member));
            work.in_flight.window(piece.span).fill(media, offset(piece), ahead, &mut self.spare);
        }
        self.finish_plain(work, cached);
    }

    /// Writes a batch to an array without redundancy.
    #[inline]
    pub(in crate::channel) fn write_plain(&mut self, work: &mut Work, cached: &CachedView) {
        let geometry = &cached.shared.geometry;
        for _ in 0..BATCH {
            let Some(piece) = work.writes.carve(geometry, ROW_BYTES) else { break };
            self.plain.push((piece, piece.place.member));
        }
        self.approach_plain(cached);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let ahead = ahead(&work.in_flight, self.plain.get(index + 1).map(|(next, _)| next));
            let (media, offset) =
                (cached.view.media(*member), geometry.data_start + piece.place.offset);
            work.in_flight.window(piece.span).stream(media, offset, ahead, &mut self.spare);
        }
        fence(Fence::Data);
        self.finish_plain(work, cached);
    }

    #[inline]
    fn approach_plain(&self, cached: &CachedView) {
        for (piece, member) in &self.plain {
            cached
                .view
                .media(*member)
                .approach(cached.shared.geometry.data_start + piece.place.offset);
        }
    }

    #[inline]
    fn finish_plain(&mut self, work: &mut Work, cached: &CachedView) {
        let start = cached.shared.geometry.data_start;
        for (piece, member) in self.plain.drain(..) {
            if cached.view.media(member).is_sound(start + piece.place.offset, piece.len()) {
                cached.count(bit(member));
                work.in_flight.finish(piece.span, Ok(()));
            } else {
                work.forwarded.push(piece.span);
            }
        }
    }
}
