//! Starts large reads no faster than their replies leave.
//!
//! A client that copies a disk asks for megabytes at once. If storage answers faster than the socket
//! takes the data, reading it all ahead would only push it out of the processor's cache before it
//! is sent. Slow storage leaves no replies waiting, and so still gets all the requests.

use zerocopy::FromBytes;

use super::connection::BUFFER;
use super::replies::LARGE_READ;
use super::slots::DEPTH;
use crate::wire::{Header, Order, command};

#[derive(Default)]
pub(super) struct Pacing {
    /// The bytes of the large reads that have started in this turn.
    started: usize,
    is_holding: bool,
}

impl Pacing {
    #[inline]
    pub(super) fn begin_turn(&mut self) {
        *self = Self::default();
    }

    /// Whether the next request is held back. The socket must still be read, since a client may
    /// send other requests before it takes any reply.
    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.is_holding
    }

    /// Whether `order`, which is first in `input`, starts now.
    #[inline]
    pub(super) fn admits(&mut self, order: Order, input: &[u8], has_unsent_replies: bool) -> bool {
        if order.yields() >= LARGE_READ {
            self.is_holding =
                (has_unsent_replies || self.started >= BUFFER) && is_only_reads(input);
            self.started += order.yields();
        }
        !self.is_holding
    }
}

/// Whether `input` has nothing but reads, and few enough of them to leave room for more requests.
fn is_only_reads(input: &[u8]) -> bool {
    let mut headers = input.chunks_exact(size_of::<Header>()).flat_map(Header::read_from_bytes);
    input.len() <= DEPTH * size_of::<Header>()
        && headers.all(|header| Order::from(header).command == command::READ)
}
