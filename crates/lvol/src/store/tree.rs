//! A sparse array of pages under one root. Maps, the directory and the bitmap are each one.

use std::collections::{BTreeMap, BTreeSet};

use bdev::IoError;
use zerocopy::transmute;

use super::pages::Pages;
use crate::format::{FANOUT, Pointer, Root};
use crate::shared::Shared;

/// The pointers of a tree as it is stored.
#[derive(Default)]
pub(crate) struct Tree {
    /// The pointers to the pages, then those to the nodes of each level. The last level has only
    /// the root.
    levels: Vec<BTreeMap<u32, Pointer>>,
    /// What the commit under way has replaced: the level, the index and the pointer that was there.
    replaced: Vec<(usize, u32, Option<Pointer>)>,
}

impl Tree {
    pub(super) fn root(&self) -> Root {
        let top = self.levels.iter().zip(0..).last();
        let root = top.and_then(|(level, height)| Some(Root::new(*level.get(&0)?, height)));
        root.unwrap_or_default()
    }

    /// Notes a pointer that was read.
    pub(super) fn insert(&mut self, level: usize, index: u32, pointer: Pointer) {
        if self.levels.len() <= level {
            self.levels.resize_with(level + 1, BTreeMap::new);
        }
        self.levels[level].insert(index, pointer);
    }

    pub(super) fn pages(&self) -> impl Iterator<Item = (u32, Pointer)> {
        self.levels.iter().take(1).flatten().map(|(&index, &pointer)| (index, pointer))
    }

    /// The changes with which the tree has these pages from page 0 on, and no others.
    pub(super) fn differences(&self, pages: &[Pointer]) -> Vec<(u32, Option<Pointer>)> {
        let old = |index: &u32| self.levels.first().and_then(|level| level.get(index));
        let changed = (0..).zip(pages).filter(|(index, new)| old(index) != Some(*new));
        let surplus = self.pages().filter(|(index, _)| *index as usize >= pages.len());
        changed
            .map(|(index, new)| (index, Some(*new)))
            .chain(surplus.map(|it| (it.0, None)))
            .collect()
    }

    /// The pointers to the tree's pages and nodes.
    pub(super) fn pointers(&self) -> impl Iterator<Item = Pointer> {
        self.levels.iter().flat_map(BTreeMap::values).copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pointers().next().is_none()
    }

    /// Drops all but so many levels.
    pub(super) fn truncate(&mut self, levels: usize, pages: &mut Pages) {
        let surplus = self.levels.split_off(self.levels.len().min(levels));
        for (level, pointers) in (levels..).zip(surplus) {
            for (index, pointer) in pointers {
                pages.retire(pointer);
                self.replaced.push((level, index, Some(pointer)));
            }
        }
    }

    /// Makes the changes since the last call final.
    pub(super) fn keep(&mut self) {
        self.replaced = Vec::new();
    }

    /// Takes back the changes that are not final.
    pub(super) fn undo(&mut self) {
        while let Some((level, index, old)) = self.replaced.pop() {
            match old {
                Some(pointer) => self.insert(level, index, pointer),
                None => _ = self.levels.get_mut(level).map(|level| level.remove(&index)),
            }
        }
        while self.levels.pop_if(|level| level.is_empty()).is_some() {}
    }

    /// Replaces or removes pages, and stages new nodes over them.
    pub(super) fn update(
        &mut self,
        changes: Vec<(u32, Option<Pointer>)>,
        pages: &mut Pages,
        shared: &Shared,
    ) -> Result<(), IoError> {
        let mut stale: BTreeSet<_> = changes.iter().map(|(index, _)| index / FANOUT).collect();
        self.levels.resize_with(self.levels.len().max(1), BTreeMap::new);
        changes.into_iter().for_each(|(index, pointer)| self.set(0, index, pointer, pages));

        let last = self.levels[0].last_key_value().and_then(|(last, _)| last.checked_ilog(FANOUT));
        let height = last.map_or(0, |log| log as usize + 1);
        self.truncate(height + 1, pages);

        for level in 1..=height {
            if level == self.levels.len() {
                stale.extend(self.levels[level - 1].keys().map(|index| index / FANOUT));
                self.levels.push(BTreeMap::new());
            }
            for &index in &stale {
                let mut node = [Pointer::default(); FANOUT as usize];
                let children = self.levels[level - 1].range(index * FANOUT..(index + 1) * FANOUT);
                let is_empty = children.clone().next().is_none();
                children.for_each(|(child, pointer)| node[(child % FANOUT) as usize] = *pointer);
                let pointer = (!is_empty).then(|| pages.stage(&transmute!(node), shared));
                self.set(level, index, pointer.transpose()?, pages);
            }
            stale = stale.iter().map(|index| index / FANOUT).collect();
        }
        Ok(())
    }

    fn set(&mut self, level: usize, index: u32, pointer: Option<Pointer>, pages: &mut Pages) {
        let old = match pointer {
            Some(pointer) => {
                pages.hold(pointer);
                self.levels[level].insert(index, pointer)
            }
            None => self.levels[level].remove(&index),
        };
        self.replaced.push((level, index, old));
        old.into_iter().for_each(|old| pages.retire(old));
    }
}
