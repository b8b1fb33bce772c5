//! The copy of a map that channels read without a lock.

use std::array;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

const WIDTH: usize = 1024;
const WRITABLE: u32 = 1 << 31;

/// What is known of one of a volume's clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hint(u32);

impl Hint {
    pub(crate) const HOLE: Self = Self(0);
    /// The cluster has pieces or is unverified, so only the map knows where each subcluster is.
    pub(crate) const ASK: Self = Self(!WRITABLE);

    /// A hint that lets only reads go straight to `cluster`, which is 0 for a hole.
    pub(crate) fn read_only(cluster: u32) -> Self {
        Self(cluster)
    }

    pub(crate) fn writable(cluster: u32) -> Self {
        Self(cluster | WRITABLE)
    }

    /// The pool's cluster, if a request may go straight there.
    #[inline]
    pub(crate) fn cluster(self, is_read: bool) -> Option<u32> {
        let is_usable = self.0 >= WRITABLE || is_read && self != Self::HOLE && self != Self::ASK;
        is_usable.then_some(self.0 & !WRITABLE)
    }
}

type Level<T> = [OnceLock<Box<T>>; WIDTH];
type Hints = [AtomicU32; WIDTH];

/// A radix tree of three levels, which are made as needed and kept until the last channel closes.
/// It is changed only under its map's lock.
pub(crate) struct Table(Level<Level<Hints>>);

impl Table {
    pub(crate) fn new() -> Self {
        Self(array::from_fn(|_| OnceLock::new()))
    }

    #[inline]
    pub(crate) fn get(&self, index: u32) -> Hint {
        let [top, middle, low] = digits(index);
        let hints = self.0[top].get().and_then(|level| level[middle].get());
        hints.map_or(Hint::HOLE, |hints| Hint(hints[low].load(Ordering::Acquire)))
    }

    #[inline]
    pub(crate) fn set(&self, index: u32, hint: Hint) {
        let [top, middle, low] = digits(index);
        let level = self.0[top].get_or_init(|| Box::new(array::from_fn(|_| OnceLock::new())));
        let hints = level[middle].get_or_init(|| Box::new(array::from_fn(|_| AtomicU32::new(0))));
        hints[low].store(hint.0, Ordering::Release);
    }

    /// Clears every hint's permission to write, so that writes ask the map again.
    pub(crate) fn protect(&self) {
        let levels = self.0.iter().filter_map(OnceLock::get);
        for hints in levels.flat_map(|level| level.iter().filter_map(OnceLock::get)) {
            for hint in hints.iter() {
                hint.store(hint.load(Ordering::Relaxed) & !WRITABLE, Ordering::Release);
            }
        }
    }
}

#[inline]
fn digits(index: u32) -> [usize; 3] {
    let index = index as usize;
    [index / WIDTH / WIDTH % WIDTH, index / WIDTH % WIDTH, index % WIDTH]
}
