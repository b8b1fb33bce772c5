//! The places for metadata pages, in clusters taken from the pool.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use bdev::IoError;

use super::Transfer;
use crate::format::{Geometry, Page, Pointer};
use crate::shared::Shared;

pub(super) struct Pages {
    geometry: Geometry,
    /// How many trees have each page that is in use. Only leaves have more than one.
    holders: HashMap<u64, u32>,
    free: BTreeSet<u64>,
    /// While a volume is damaged, the clusters that may hold pages of its map.
    suspect: BTreeSet<u32>,
    /// The places in suspect clusters that no known tree has. A read error may pass, so only a full
    /// pool reuses them.
    spared: BTreeSet<u64>,
    /// The pages that the commit under way is to write.
    staged: Vec<(u64, Box<Page>)>,
    /// The pages that the commit under way has dropped.
    retired: Vec<u64>,
    /// The references that the commit under way has added.
    held: Vec<u64>,
    /// The length of `retired` before the commit under way.
    retired_before: usize,
}

impl Pages {
    pub(super) fn new(
        geometry: Geometry,
        in_use: impl Iterator<Item = Pointer>,
        has_damage: bool,
    ) -> Self {
        let mut holders = HashMap::new();
        in_use.for_each(|pointer| *holders.entry(pointer.offset.get()).or_default() += 1);
        let clusters: BTreeSet<_> = holders.keys().map(|&at| geometry.locate(at).0).collect();
        let all = clusters.iter().flat_map(|&cluster| geometry.pages_of(cluster));
        let mut free = all.filter(|offset| !holders.contains_key(offset)).collect();
        let (suspect, spared) =
            if has_damage { (clusters, mem::take(&mut free)) } else { Default::default() };
        Self {
            geometry,
            holders,
            free,
            suspect,
            spared,
            staged: Vec::new(),
            retired: Vec::new(),
            held: Vec::new(),
            retired_before: 0,
        }
    }

    pub(super) fn begin(&mut self) {
        self.retired_before = self.retired.len();
    }

    /// Finds a place for a page, which a tree is then to [`hold`](Self::hold).
    pub(super) fn stage(&mut self, page: &Page, shared: &Shared) -> Result<Pointer, IoError> {
        if self.free.is_empty() && (self.spared.is_empty() || shared.space().can_add_metadata()) {
            let cluster = shared.space().allocate_metadata();
            self.free.extend(cluster.into_iter().flat_map(|it| self.geometry.pages_of(it)));
        }
        let offset = self.free.pop_first().or_else(|| self.spared.pop_last());
        let offset = offset.ok_or(IoError::NoSpace)?;
        self.staged.push((offset, Box::new(*page)));
        Ok(Pointer::new(offset, page))
    }

    pub(super) fn hold(&mut self, pointer: Pointer) {
        self.held.push(pointer.offset.get());
        *self.holders.entry(pointer.offset.get()).or_default() += 1;
    }

    pub(super) fn retire(&mut self, pointer: Pointer) {
        self.retired.push(pointer.offset.get());
    }

    /// Both copies of each staged page.
    pub(super) fn writes(&self) -> impl Iterator<Item = Transfer<'_>> {
        self.staged.iter().flat_map(|(at, page)| {
            [*at, self.geometry.mirror(*at)].map(|at| Transfer::Write { at, page })
        })
    }

    /// Takes back a commit that no superblock refers to, and returns the places that it had.
    pub(super) fn undo(&mut self, shared: &Shared) -> BTreeSet<u64> {
        self.retired.truncate(self.retired_before);
        mem::take(&mut self.held).into_iter().for_each(|offset| _ = self.let_go(offset));
        let staged = BTreeSet::from_iter(mem::take(&mut self.staged).into_iter().map(|it| it.0));
        staged.iter().for_each(|&offset| self.vacate(offset, shared));
        staged
    }

    /// Counts one holder less, and returns whether that was the last.
    fn let_go(&mut self, offset: u64) -> bool {
        let Some(count) = self.holders.get_mut(&offset) else { return false };
        *count -= 1;
        *count == 0 && self.holders.remove(&offset).is_some()
    }

    /// Frees the pages that only the previous commit had.
    pub(super) fn committed(&mut self, shared: &Shared, has_damage: bool) {
        (self.staged, self.held) = Default::default();
        if !has_damage {
            self.suspect.clear();
            mem::take(&mut self.spared).into_iter().rev().for_each(|at| self.vacate(at, shared));
        }
        for offset in mem::take(&mut self.retired) {
            if self.let_go(offset) {
                self.vacate(offset, shared);
            }
        }
    }

    fn vacate(&mut self, offset: u64, shared: &Shared) {
        let cluster = self.geometry.locate(offset).0;
        if self.suspect.contains(&cluster) {
            self.spared.insert(offset);
            return;
        }
        self.free.insert(offset);
        if self.geometry.pages_of(cluster).all(|page| self.free.contains(&page)) {
            self.geometry.pages_of(cluster).for_each(|page| _ = self.free.remove(&page));
            shared.space().free_metadata(cluster);
        }
    }
}
