//! Reads pages and trees that may be damaged, or made up.

use std::collections::HashSet;
use std::ops::Range;

use bdev::IoError;
use zerocopy::transmute;

use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{FANOUT, Geometry, PAGE, Page, Pointer, Root};

const MAX_HEIGHT: u32 = 3;

/// A tree, as far as it could be read.
#[derive(Default)]
pub(crate) struct Walk {
    pub(super) tree: Tree,
    /// The ranges of pages that the unreadable nodes may have held.
    pub(crate) lost: Vec<Range<u32>>,
}

pub(super) struct Reader<'a> {
    disk: &'a mut Disk,
    geometry: Geometry,
    clusters: u32,
    /// The nodes seen so far. Each belongs to one place in one tree, which bounds the work.
    nodes: HashSet<u64>,
    /// The offset of each bad copy of a page, with the contents of the good copy.
    pub(super) repairs: Vec<(u64, Box<Page>)>,
    /// An error of the base as a whole, after which nothing that was read may be used.
    pub(super) outage: Option<IoError>,
}

/// Whether the error is the base's as a whole, and no sign of damage.
pub(super) fn is_outage(error: &IoError) -> bool {
    error.is_transient() || *error == IoError::Fenced
}

impl<'a> Reader<'a> {
    pub(super) fn new(disk: &'a mut Disk, geometry: Geometry, clusters: u32) -> Self {
        Self { disk, geometry, clusters, nodes: HashSet::new(), repairs: Vec::new(), outage: None }
    }

    /// Reads both copies of each page, and shows `found` its number and a sound one, if any.
    pub(super) fn fetch(&mut self, all: &[Pointer], mut found: impl FnMut(usize, Option<&Page>)) {
        const BATCH: usize = 256;
        let geometry = self.geometry;
        let places = |it: &Pointer| [it.offset.get(), geometry.mirror(it.offset.get())];
        for (pointers, first) in all.chunks(BATCH).zip((0..).step_by(BATCH)) {
            let mut pages = vec![[0; PAGE]; pointers.len()];
            let mut is_sound = vec![[false; 2]; pointers.len()];
            let reads = pointers.iter().flat_map(places).map(|at| Transfer::Read { at, len: PAGE });
            let reads = reads.take(if self.outage.is_some() { 0 } else { usize::MAX });
            self.disk.run(reads, |number, data| {
                self.outage = self.outage.or(data.err().filter(is_outage));
                let (index, mut page) = (number / 2, [0; PAGE]);
                if data.is_ok_and(|data| data.read_into(0, &mut page).is_ok())
                    && pointers[index].matches(&page)
                {
                    (pages[index], is_sound[index][number % 2]) = (page, true);
                }
            });
            for (index, (page, is_sound)) in pages.iter().zip(is_sound).enumerate() {
                if is_sound[0] != is_sound[1] {
                    let bad = places(&pointers[index])[usize::from(is_sound[0])];
                    self.repairs.push((bad, Box::new(*page)));
                }
                found(first + index, is_sound.contains(&true).then_some(page));
            }
        }
    }

    /// Reads the nodes of trees, each given with the number of pages that it may have. It goes a
    /// level at a time through all of them, so that many small trees cost few round trips.
    pub(super) fn walk(&mut self, roots: &[(Root, u32)]) -> Vec<Walk> {
        let mut walks: Vec<_> = roots.iter().map(|_| Walk::default()).collect();
        let mut found = Vec::new();
        for (tree, (root, limit)) in roots.iter().enumerate() {
            match root.height.get() {
                height @ ..=MAX_HEIGHT => found.push((tree, height, 0, root.pointer)),
                _ => walks[tree].lost.push(0..*limit),
            }
        }
        let span =
            |level: u32, index: u32| index * FANOUT.pow(level)..(index + 1) * FANOUT.pow(level);
        while !found.is_empty() {
            let mut nodes = Vec::new();
            for (tree, level, index, pointer) in found.drain(..).filter(|it| !it.3.is_null()) {
                let offset = pointer.offset.get();
                if self.geometry.is_page(offset, self.clusters)
                    && span(level, index).start < roots[tree].1
                    && (level == 0 || self.nodes.insert(offset))
                {
                    walks[tree].tree.insert(level as usize, index, pointer);
                    nodes.extend((level > 0).then_some((tree, level, index, pointer)));
                } else {
                    walks[tree].lost.push(span(level, index));
                }
            }
            let pointers: Vec<_> = nodes.iter().map(|node| node.3).collect();
            self.fetch(&pointers, |number, page| {
                let (tree, level, index, _) = nodes[number];
                let Some(page) = page else { return walks[tree].lost.push(span(level, index)) };
                let node: [Pointer; FANOUT as usize] = transmute!(*page);
                let children = (index * FANOUT..).zip(node).filter(|(_, it)| !it.is_null());
                found.extend(children.map(|(index, pointer)| (tree, level - 1, index, pointer)));
            });
        }
        walks
    }
}
