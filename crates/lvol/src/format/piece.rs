//! Pieces, which map some subclusters of a cluster, and the pages that list them.

use zerocopy::little_endian::{I32, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Geometry, Mask, Page, page_of};

/// The most pieces in a page.
pub(crate) const PIECES: usize = 93;

/// Subclusters of one of a volume's clusters, which lie in the same order in one of the pool's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    /// The volume's cluster.
    pub(crate) index: u32,
    /// The pool's cluster.
    pub(crate) cluster: u32,
    /// What is added to a subcluster's number in the volume's cluster to get that in the pool's.
    pub(crate) shift: i32,
    /// The subclusters, by their numbers in the volume's cluster.
    pub(crate) mask: Mask,
}

/// Some subclusters of one of the pool's clusters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub(crate) cluster: u32,
    pub(crate) mask: Mask,
}

impl From<&Piece> for Part {
    #[inline]
    fn from(piece: &Piece) -> Self {
        Self { cluster: piece.cluster, mask: piece.in_pool() }
    }
}

/// Pieces are sorted by this, and no two of a volume have the same.
pub(crate) type PieceKey = (u32, u32, i32);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct StoredPiece {
    index: U32,
    cluster: U32,
    shift: I32,
    mask: [[u8; 16]; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct StoredPage {
    count: U32,
    pieces: [StoredPiece; PIECES],
}

impl Piece {
    /// The piece that a cluster which is mapped whole amounts to.
    pub(crate) fn whole(index: u32, cluster: u32, geometry: Geometry) -> Self {
        Self { index, cluster, shift: 0, mask: geometry.all() }
    }

    #[inline]
    pub(crate) fn key(&self) -> PieceKey {
        (self.index, self.cluster, self.shift)
    }

    /// The subclusters, by their numbers in the pool's cluster.
    #[inline]
    pub(crate) fn in_pool(&self) -> Mask {
        self.mask.shifted(self.shift)
    }

    pub(crate) fn encode_page(pieces: &[Self]) -> Page {
        let mut page = StoredPage::new_zeroed();
        for (stored, piece) in page.pieces.iter_mut().zip(pieces) {
            let (index, cluster) = (piece.index.into(), piece.cluster.into());
            *stored = StoredPiece {
                index,
                cluster,
                shift: piece.shift.into(),
                mask: piece.mask.to_bytes(),
            };
            page.count += 1;
        }
        page_of(page.as_bytes())
    }

    /// The pieces of a page, unless there are none, or they are out of order or of range.
    pub(crate) fn decode_page(page: &Page, geometry: Geometry) -> Option<Vec<Self>> {
        let (page, _) = StoredPage::ref_from_prefix(page).ok()?;
        let pieces =
            Vec::from_iter(page.pieces.get(..page.count.get() as usize)?.iter().map(|it| {
                let (index, cluster) = (it.index.get(), it.cluster.get());
                Self { index, cluster, shift: it.shift.get(), mask: Mask::from_bytes(it.mask) }
            }));
        let fits = |piece: &Self| {
            let count = piece.mask.count();
            count > 0
                && (piece.mask - geometry.all()).is_empty()
                && (piece.in_pool() & geometry.all()).count() == count
        };
        let is_sorted = pieces.is_sorted_by(|a, b| a.key() < b.key());
        (!pieces.is_empty() && is_sorted && pieces.iter().all(fits)).then_some(pieces)
    }
}
