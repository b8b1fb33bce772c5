//! Writing and retiring the log record of a transaction on mapped members.

#![expect(unsafe_code, reason = "it streams to mappings")]

use std::ptr;

use super::MappedPath;
use crate::channel::work::Piece;
use crate::format::record::{Entry, Kind, Record};
use crate::geometry::{Mask, ROW, bit, bytes, each};
use crate::kernels::{Fence, Kernels, LINE, fence};
use crate::pmem::window::Window;
use crate::shared::CachedView;

impl MappedPath {
    /// The members that log the transaction, less those that have left.
    fn peers(&self, cached: &CachedView) -> Mask {
        self.loggers.iter().fold(0, |any, &members_there| any | members_there)
            & self.reached
            & cached.view.writable
    }

    pub(super) fn write_headers(&mut self, kind: Kind, cached: &CachedView) {
        let (peers, transaction) = (self.peers(cached), self.guard.transaction());
        let record = Record { kind, transaction, peers, payload_checksum: 0 };
        let offset = cached.shared.geometry.header(self.guard.lane(), 0);
        for member in each(peers) {
            let own = self.batch.iter().zip(&self.loggers).filter(|(_, m)| *m & bit(member) != 0);
            let entries = own.map(|(Piece { place, span }, _)| {
                let subject = if kind == Kind::Intent { place.group } else { place.member };
                Entry::new(place.offset, bytes(span.len), subject)
            });
            let len = record.encode(entries, &mut self.spare.0);
            let (from, to) = (self.spare.0.as_ptr(), cached.view.media(member).at(offset, len));
            // SAFETY: both have `len` bytes, which is whole lines, and a header starts a page.
            unsafe { (Kernels::best().spread)(from, &[to], len, from) };
        }
        fence(Fence::Header);
    }

    pub(super) fn retire(&mut self, cached: &CachedView) {
        let offset = cached.shared.geometry.header(self.guard.lane(), 0);
        for member in each(self.peers(cached)) {
            let zeros = Window { data: None, at: 0, len: LINE };
            zeros.stream(cached.view.media(member), offset, ptr::null(), &mut self.spare);
        }
        fence(Fence::Retirement);
    }

    pub(super) fn headers_are_sound(&self, cached: &CachedView) -> bool {
        let offset = cached.shared.geometry.header(self.guard.lane(), 0);
        each(self.peers(cached)).all(|member| cached.view.media(member).is_sound(offset, ROW))
    }
}
