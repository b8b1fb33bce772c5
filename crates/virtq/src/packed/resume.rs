//! Finds where a [`Stream`](crate::Stream) got to on a packed ring, which has no used index.
//!
//! A front end whose back end died can only repeat an old position. But a stream marks every place
//! that it passes, and offering a descriptor never changes its used flag. So that flag changes at
//! just one *edge* in the ring, whatever the driver is doing meanwhile. A release that was cut
//! short adds two more, and another device, which leaves places unmarked, any number.

use guest_mem::DirtyLog;

use super::stream::set_used;
use super::{Cursor, Packed};
use crate::descriptor::{Descriptor, Flags};

#[expect(clippy::cast_possible_truncation, reason = "a ring's size fits")]
impl Packed {
    /// Corrects the front end's position, if the ring shows it to be wrong.
    pub(crate) fn find_position(&mut self, dirty: Option<&DirtyLog>) {
        let size = self.ring.len() as u16;
        let awaiting = |index: u16| {
            Cursor::awaiting(
                index,
                Descriptor::load(&self.ring[usize::from(index)]).packed_flags(),
                size,
            )
        };
        let is_edge = |at: &Cursor| awaiting(at.previous().index() as u16) != at.previous();
        let edges: Vec<_> = (0..size).map(awaiting).filter(is_edge).collect();
        let found = match edges[..] {
            _ if edges.contains(&self.next_used) => None,
            [edge] => Some(edge),
            [_, _, _] => edges.iter().find_map(|&edge| self.finish_release(edge, dirty)),
            _ => None,
        };
        if let Some(at) = found {
            (self.next_avail, self.next_used) = (at, at);
        }
    }

    /// If a release from `start` was cut short, finishes it and returns where it ends. What its
    /// first chains held is not known, so all of them are returned empty.
    fn finish_release(&self, start: Cursor, dirty: Option<&DirtyLog>) -> Option<Cursor> {
        let size = self.ring.len() as u16;
        let load = |at: Cursor| Descriptor::load(&self.ring[at.index()]);
        let run = |from: u16, test: fn(Cursor, Flags) -> bool| {
            let passes = |at: Cursor| test(at, load(at).packed_flags());
            (from..size).find(|&nth| !passes(start.advanced(nth))).unwrap_or(size)
        };
        let unmarked = run(0, Cursor::sees_available);
        let slots = run(unmarked, Cursor::sees_used);
        if unmarked == 0 || slots == unmarked {
            return None;
        }
        let mut id = 0;
        for at in (0..slots).rev().map(|nth| start.advanced(nth)) {
            // A chain's ID is in its last descriptor.
            if !load(at).packed_flags().has_next() {
                id = load(at).packed_id();
            }
            set_used(&self.ring, at, id, 0);
        }
        dirty.into_iter().for_each(|dirty| self.mark(dirty, start, slots));
        Some(start.advanced(slots))
    }
}
