//! A frame on its way in, and on its way out.

use guest_mem::Span;

use crate::vlan::{ID_MASK, TAG_BYTES, is_tag};
use crate::{MacAddr, Offload};

/// Two addresses, which are followed by a tag or by the EtherType.
pub(crate) const ADDRESS_BYTES: usize = 12;
pub(crate) const ETHERNET_BYTES: usize = ADDRESS_BYTES + 2;

/// The largest IP packet, under two tags.
pub(crate) const MAX_FRAME: usize = ETHERNET_BYTES + 2 * TAG_BYTES + u16::MAX as usize;

/// Bytes that are still in the sender's memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Body<'a> {
    pub(crate) first: Span<'a>,
    pub(crate) rest: &'a [Span<'a>],
    pub(crate) len: usize,
}

impl<'a> Body<'a> {
    #[inline(always)]
    pub(crate) fn of(span: Span<'a>) -> Self {
        Self { first: span, rest: &[], len: span.len() }
    }

    /// `len` is the total length of the spans.
    #[inline(always)]
    pub(crate) fn new(spans: &'a [Span<'a>], len: usize) -> Self {
        spans.split_first().map_or_else(Self::default, |(&first, rest)| Self { first, rest, len })
    }

    #[inline(always)]
    pub(crate) fn spans(self) -> impl Iterator<Item = Span<'a>> {
        std::iter::once(self.first).chain(self.rest.iter().copied())
    }

    /// The bytes after the first `count`.
    #[inline(always)]
    pub(crate) fn skip(mut self, mut count: usize) -> Self {
        self.len = self.len.saturating_sub(count);
        while count >= self.first.len()
            && let Some((&next, rest)) = self.rest.split_first()
        {
            count -= self.first.len();
            (self.first, self.rest) = (next, rest);
        }
        Self { first: self.first.skip(count), ..self }
    }

    /// Copies out as much as there is room for, and returns how much that was.
    #[inline(always)]
    pub(crate) fn read(self, bytes: &mut [u8]) -> usize {
        if self.first.len() >= bytes.len() {
            return self.first.read(bytes);
        }
        let mut done = self.first.read(bytes);
        for span in self.rest {
            if done == bytes.len() {
                break;
            }
            done += span.read(&mut bytes[done..]);
        }
        done
    }
}

/// A frame that a port has sent, still in its memory and not yet looked at.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(crate) body: Body<'a>,
    pub(crate) offload: Offload,
}

impl<'a> Frame<'a> {
    /// The frame that these spans make up.
    pub fn new(spans: &'a [Span<'a>]) -> Self {
        let len = spans.iter().map(|span| span.len()).sum();
        Self { body: Body::new(spans, len), offload: Offload::default() }
    }

    /// The frame with work left to do on it.
    #[must_use]
    pub fn with_offload(self, offload: Offload) -> Self {
        Self { offload, ..self }
    }
}

impl<'a> From<Span<'a>> for Frame<'a> {
    #[inline]
    fn from(span: Span<'a>) -> Self {
        Self { body: Body::of(span), offload: Offload::default() }
    }
}

impl<'a> From<&'a mut [u8]> for Frame<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Span::from(bytes).into()
    }
}

/// A frame as one receiver is to get it: headers that the switch holds, and then the rest.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub(crate) offload: Offload,
    pub(crate) head: &'a [u8],
    pub(crate) body: Body<'a>,
}

impl<'a> Packet<'a> {
    /// The length in bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.head.len() + self.body.len
    }

    /// The work that is left to the receiver, which is never more than its sink takes.
    #[inline(always)]
    pub fn offload(&self) -> Offload {
        self.offload
    }

    /// The first bytes, with at least the Ethernet header.
    #[inline(always)]
    pub fn head(&self) -> &'a [u8] {
        self.head
    }

    /// The bytes after the [`head`](Self::head).
    #[inline(always)]
    pub fn body(&self) -> impl Iterator<Item = Span<'a>> + use<'a> {
        self.body.spans()
    }

    /// Copies out as much as there is room for, and returns how much that was.
    pub fn read(&self, bytes: &mut [u8]) -> usize {
        let (head, body) = bytes.split_at_mut(self.head.len().min(bytes.len()));
        head.copy_from_slice(&self.head[..head.len()]);
        head.len() + self.body.read(body)
    }
}

/// The switch's own copy of a frame's first cache line, which reaches to the TCP ports.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub(crate) struct Head(pub(crate) [u8; Self::BYTES]);

impl Head {
    pub(crate) const BYTES: usize = 64;

    #[inline(always)]
    fn mac_at(&self, at: usize) -> MacAddr {
        let word = self.0[at..].first_chunk().copied().unwrap_or_default();
        MacAddr(u64::from_le_bytes(word) & MacAddr::MASK)
    }

    #[inline(always)]
    pub(crate) fn destination(&self) -> MacAddr {
        self.mac_at(0)
    }

    #[inline(always)]
    pub(crate) fn source(&self) -> MacAddr {
        self.mac_at(ADDRESS_BYTES / 2)
    }

    #[inline(always)]
    pub(crate) fn ether_type(&self) -> u16 {
        u16::from_be_bytes([self.0[ADDRESS_BYTES], self.0[ADDRESS_BYTES + 1]])
    }

    /// Takes the outer tag out, and returns it.
    #[inline]
    pub(crate) fn pop_tag(&mut self) -> u16 {
        let tag = u16::from_be_bytes([self.0[ETHERNET_BYTES], self.0[ETHERNET_BYTES + 1]]);
        self.0.copy_within(ADDRESS_BYTES + TAG_BYTES.., ADDRESS_BYTES);
        tag
    }

    /// Whether a tag comes first that the switch has not taken out.
    #[inline(always)]
    pub(crate) fn has_tag(&self) -> bool {
        is_tag(self.ether_type())
    }
}

/// A frame inside the switch, apart from its [`Head`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct StagedFrame<'a> {
    /// The bytes after the head.
    pub(crate) body: Body<'a>,
    pub(crate) offload: Offload,
    pub(crate) head_len: u8,
    /// The frame's VLAN and priority.
    pub(crate) tag: u16,
    /// The least MTU that the frame needs.
    pub(crate) mtu: u16,
}

impl<'a> StagedFrame<'a> {
    #[inline(always)]
    pub(crate) fn vlan(&self) -> u16 {
        self.tag & ID_MASK
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        usize::from(self.head_len) + self.body.len
    }

    #[inline(always)]
    pub(crate) fn packet(&self, head: &'a Head) -> Packet<'a> {
        let head = &head.0[..usize::from(self.head_len).min(Head::BYTES)];
        Packet { offload: self.offload, head, body: self.body }
    }
}

/// The most frames forwarded at once.
pub(crate) const BURST: usize = u64::BITS as usize;

/// Some of a burst's frames, which iterate in the order in which they were sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrameSet(pub(crate) u64);

impl FrameSet {
    /// The set of the first `count` frames, at most [`BURST`].
    #[inline(always)]
    pub(crate) fn first(count: usize) -> Self {
        Self(if count < BURST { (1 << count) - 1 } else { u64::MAX })
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, nth: usize) {
        self.0 &= !(1 << nth);
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, nth: usize) {
        self.0 |= 1 << nth;
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(crate) fn len(self) -> u64 {
        self.0.count_ones().into()
    }

    #[inline]
    pub(crate) fn matching(self, mut test: impl FnMut(usize) -> bool) -> Self {
        Self(self.fold(0, |set, nth| set | u64::from(test(nth)) << nth))
    }
}

impl Iterator for FrameSet {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let nth = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(nth)
    }
}
