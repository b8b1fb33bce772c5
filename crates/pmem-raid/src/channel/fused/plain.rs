//! Reads, and writes without redundancy, which take no lock and no log.

use super::{BATCH, Fused, ahead};
use crate::channel::work::{Piece, Work};
use crate::geometry::{ROW_BYTES, bit};
use crate::kernels::{Fence, fence};
use crate::shared::Viewer;

impl Fused {
    #[inline]
    pub(in crate::channel) fn read(&mut self, work: &mut Work, viewer: &Viewer) {
        let (geometry, view) = (&viewer.shared.geometry, &*viewer.view);
        for _ in 0..BATCH {
            let Some(piece) = work.reads.carve(geometry, ROW_BYTES) else { break };
            match geometry.source(&piece.place, view.readable, viewer.near) {
                Some(member) => self.plain.push((piece, member)),
                None => work.hard_reads.push(piece.span),
            }
        }
        let offset = |piece: &Piece| geometry.data_start + piece.place.offset;
        self.approach_plain(viewer);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let (next, its_member) = &self.plain[(index + 2).min(self.plain.len() - 1)];
            let (ahead, media) = (view.media(*its_member).at(offset(next), 0), view.media(*member));
            work.flights.window(piece.span).fill(media, offset(piece), ahead, &mut self.spare);
        }
        self.finish_plain(work, viewer);
    }

    /// For an array without redundancy.
    #[inline]
    pub(in crate::channel) fn write_plain(&mut self, work: &mut Work, viewer: &Viewer) {
        let geometry = &viewer.shared.geometry;
        for _ in 0..BATCH {
            let Some(piece) = work.writes.carve(geometry, ROW_BYTES) else { break };
            self.plain.push((piece, piece.place.member));
        }
        self.approach_plain(viewer);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let ahead = ahead(&work.flights, self.plain.get(index + 1).map(|(next, _)| next));
            let (media, offset) =
                (viewer.view.media(*member), geometry.data_start + piece.place.offset);
            work.flights.window(piece.span).stream(media, offset, ahead, &mut self.spare);
        }
        fence(Fence::Data);
        self.finish_plain(work, viewer);
    }

    #[inline]
    fn approach_plain(&self, viewer: &Viewer) {
        for (piece, member) in &self.plain {
            viewer
                .view
                .media(*member)
                .approach(viewer.shared.geometry.data_start + piece.place.offset);
        }
    }

    #[inline]
    fn finish_plain(&mut self, work: &mut Work, viewer: &Viewer) {
        let start = viewer.shared.geometry.data_start;
        for (piece, member) in self.plain.drain(..) {
            if viewer.view.media(member).is_sound(start + piece.place.offset, piece.len()) {
                viewer.count(bit(member));
                work.flights.finish(piece.span, Ok(()));
            } else {
                work.forwarded.push(piece.span);
            }
        }
    }
}
