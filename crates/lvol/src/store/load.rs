//! Reads all of a pool's metadata, and writes nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bdev::Info;

use super::log::Records;
use super::reader::{Reader, Walk, is_outage};
use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{
    BITMAP_PAGE, Copies, Geometry, LEAF, MAX_TREE_PAGES, MAX_VOLUMES, PAGE, Page, Piece, Pointer,
    Record, Root, SLOTS, Superblock,
};
use crate::map::{Leaf, Mappings, PieceLeaf};
use crate::space::Space;
use crate::{Error, probe};

const ALL_LEAVES: Range<u32> = 0..Geometry::MAX_VOLUME_CLUSTERS / LEAF;

/// A volume, as far as it could be read.
pub(crate) struct Found {
    /// The volume's page in the directory.
    pub(super) index: u32,
    pub(crate) record: Record,
    pub(crate) mappings: Mappings,
    /// The tree of the leaves. Pieces may be of any cluster, so if any are lost, all leaves count as
    /// lost too.
    pub(crate) map: Walk,
    pub(super) piece_tree: Tree,
}

pub(crate) struct Loaded {
    pub(crate) superblocks: Copies,
    pub(super) directory: Tree,
    pub(crate) volumes: Vec<Found>,
    pub(crate) bitmap: Walk,
    pub(super) bitmap_pages: BTreeMap<u32, Box<Page>>,
    /// The pool's space, with the references of the leaves that could be read.
    pub(crate) space: Space,
    pub(crate) log: Records,
    pub(crate) repairs: Vec<(u64, Box<Page>)>,
}

impl Found {
    pub(crate) fn damage(&self, geometry: Geometry) -> Option<String> {
        let first = self.map.lost.iter().map(|leaves| leaves.start).min()?;
        let offset = geometry.bytes(u64::from(first) * u64::from(LEAF));
        Some(match self.record.uuid.is_nil() {
            true => "both copies of its record are bad".to_owned(),
            false => format!("both copies of its map are bad from byte {offset}"),
        })
    }
}

impl Loaded {
    /// Whether the stored bitmap has the cluster as in use.
    pub(crate) fn is_marked(&self, cluster: u32) -> bool {
        let (page, bit) = (self.bitmap_pages.get(&(cluster / BITMAP_PAGE)), cluster % BITMAP_PAGE);
        page.is_some_and(|page| page[bit as usize / 8] >> (bit % 8) & 1 == 1)
    }
}

/// Reads both superblocks, of which one may be unreadable.
pub(crate) fn read_superblocks(disk: &mut Disk, base: Info) -> Result<Option<Copies>, Error> {
    let (mut slots, mut error) = ([[0; PAGE]; 2], None);
    let places = SLOTS.into_iter().filter(|at| at + PAGE as u64 <= base.size());
    disk.run(places.map(|at| Transfer::Read { at, len: PAGE }), |slot, data| {
        let new = data.and_then(|data| Ok(data.read_into(0, &mut slots[slot])?)).err();
        error = new.filter(is_outage).or(error).or(new);
    });
    match (Superblock::choose(&slots), error) {
        (_, Some(cause)) if is_outage(&cause) => Err(Error::Io { action: "read", cause }),
        (Ok(None) | Err(_), Some(cause)) => Err(Error::Io { action: "read", cause }),
        (chosen, _) => chosen,
    }
}

pub(crate) fn load(disk: &mut Disk, base: Info) -> Result<Loaded, Error> {
    let Some(superblocks) = read_superblocks(disk, base)? else {
        return Err(probe::foreign(disk, base)?.map_or(Error::Blank, Error::Occupied));
    };
    let Copies { newest, geometry, .. } = superblocks;
    let clusters = newest.clusters.get();
    if base.size() < geometry.bytes(clusters) {
        return Err(Error::BaseShrunk { needed: geometry.bytes(clusters), actual: base.size() });
    } else if base.block_size() > geometry.block {
        return Err(Error::BlockSize(geometry.block.bytes()));
    }

    let mut reader = Reader::new(disk, geometry, clusters);
    let roots = [(newest.directory, MAX_VOLUMES), (newest.bitmap, clusters.div_ceil(BITMAP_PAGE))];
    let mut walks = reader.walk(&roots);
    let (mut bitmap, directory) = (walks.remove(1), walks.remove(0));
    let was_read = |reader: &Reader<'_>| {
        reader.outage.map_or(Ok(()), |cause| Err(Error::Io { action: "read", cause }))
    };
    was_read(&reader)?;
    if !directory.lost.is_empty() {
        return Err(Error::PoolDamaged("directory of volumes"));
    }

    let (indexes, pointers): (Vec<_>, Vec<_>) = bitmap.tree.pages().unzip();
    let mut bitmap_pages = BTreeMap::new();
    reader.fetch(&pointers, |number, page| match page {
        Some(page) => _ = bitmap_pages.insert(indexes[number], Box::new(*page)),
        None => bitmap.lost.push(indexes[number]..indexes[number] + 1),
    });

    let mut volumes = read_volumes(&mut reader, &directory.tree, &superblocks);
    let mut space = Space::new(geometry, clusters);
    let trees = volumes.iter().flat_map(|it| [&it.map.tree, &it.piece_tree]);
    let trees = trees.chain([&directory.tree, &bitmap.tree]);
    let first = geometry.locate(newest.log().start).0.max(geometry.first_cluster());
    space.declare_log(first..geometry.clusters_for(newest.log().end));
    for pointer in trees.flat_map(Tree::pointers) {
        space.declare_metadata(geometry.locate(pointer.offset.get()).0);
    }
    read_leaves(&mut reader, &mut volumes, &mut space, geometry);
    read_pieces(&mut reader, &mut volumes, &mut space, geometry);
    was_read(&reader)?;
    let (directory, repairs) = (directory.tree, reader.repairs);
    let log = Records::read(disk, &newest)?;
    Ok(Loaded { superblocks, directory, volumes, bitmap, bitmap_pages, space, log, repairs })
}

fn read_volumes(reader: &mut Reader<'_>, directory: &Tree, pool: &Copies) -> Vec<Found> {
    let (indexes, pointers): (Vec<_>, Vec<_>) = directory.pages().unzip();
    let (mut records, mut names, mut ids) = (Vec::new(), HashSet::new(), HashSet::new());
    reader.fetch(&pointers, |_, page| {
        let record = page.and_then(|page| Record::decode(page, pool.geometry));
        records.push(record.filter(|(record, _)| {
            record.id < pool.newest.next_id.get()
                && ids.insert(record.id)
                && names.insert(record.name.clone())
        }));
    });

    let leaves_of = |record: &Record| pool.geometry.clusters_for(record.size).div_ceil(LEAF);
    let roots_of = |(record, [leaves, pieces]): &(Record, [Root; 2])| {
        [(*leaves, leaves_of(record)), (*pieces, MAX_TREE_PAGES)]
    };
    let roots: Vec<_> =
        records.iter().flat_map(|it| it.as_ref().map(roots_of).unwrap_or_default()).collect();
    let mut walks = reader.walk(&roots).into_iter();
    let volumes = records.into_iter().zip(indexes.into_iter().zip(pointers));
    let volumes = volumes.map(|(record, (index, pointer))| {
        let [mut map, pieces] = [(); 2].map(|()| walks.next().unwrap_or_default());
        map.lost.extend((!pieces.lost.is_empty()).then_some(ALL_LEAVES));
        let record = record.map(|(record, _)| record).unwrap_or_else(|| {
            map.lost.push(ALL_LEAVES);
            let mut record = Record::lost(index, pointer.family.get(), pool.geometry);
            while !names.insert(record.name.clone()) {
                record.name.push('_');
            }
            record
        });
        Found { index, record, mappings: Mappings::default(), map, piece_tree: pieces.tree }
    });
    volumes.collect()
}

/// The pages of these trees, in the order in which they lie.
fn distinct_pages<'a>(trees: impl Iterator<Item = &'a Tree>) -> Vec<Pointer> {
    let all = trees.flat_map(|tree| tree.pages().map(|(_, pointer)| pointer));
    let mut pointers = Vec::from_iter(HashSet::<_>::from_iter(all));
    pointers.sort_unstable_by_key(|pointer| pointer.offset.get());
    pointers
}

/// Reads each leaf once, however many volumes have it.
fn read_leaves(
    reader: &mut Reader<'_>,
    volumes: &mut [Found],
    space: &mut Space,
    geometry: Geometry,
) {
    let pointers = distinct_pages(volumes.iter().map(|volume| &volume.map.tree));
    let mut leaves = HashMap::new();
    reader.fetch(&pointers, |number, page| {
        let leaf = page.map(|page| Leaf::decode(page, pointers[number]));
        if let Some(leaf) = leaf.filter(|leaf| leaf.clusters().all(|it| space.can_hold_data(it))) {
            leaf.clusters().for_each(|cluster| space.share(cluster));
            leaves.insert(pointers[number], Arc::new(leaf));
        }
    });

    // A leaf has one place in every map, or a few pages could stand for gigabytes of table.
    let mut places = HashMap::new();
    for Found { record, mappings, map, .. } in volumes {
        let clusters = geometry.clusters_for(record.size);
        for (number, pointer) in map.tree.pages() {
            let mut past_end = clusters.max(number * LEAF)..(number + 1) * LEAF;
            let fits = |leaf: &&Arc<Leaf>| {
                past_end.all(|index| leaf.get(index) == 0)
                    && *places.entry(pointer.offset).or_insert(number) == number
            };
            match leaves.get(&pointer).filter(fits) {
                Some(leaf) => _ = mappings.leaves.insert(number, leaf.clone()),
                None => map.lost.push(number..number + 1),
            }
        }
    }
}

/// Reads each page of pieces once, however many volumes have it.
fn read_pieces(
    reader: &mut Reader<'_>,
    volumes: &mut [Found],
    space: &mut Space,
    geometry: Geometry,
) {
    let pointers = distinct_pages(volumes.iter().map(|volume| &volume.piece_tree));
    let mut leaves = HashMap::new();
    reader.fetch(&pointers, |number, page| {
        let pieces = page.and_then(|page| Piece::decode_page(page, geometry));
        if let Some(pieces) =
            pieces.filter(|all| all.iter().all(|it| space.can_hold_data(it.cluster)))
        {
            pieces.iter().for_each(|piece| space.share_piece(piece));
            let subclusters: u64 = pieces.iter().map(|piece| u64::from(piece.mask.count())).sum();
            let leaf = Arc::new(PieceLeaf::new(pieces, pointers[number]));
            leaves.insert(pointers[number], (leaf, subclusters));
        }
    });

    for Found { record, mappings, map, piece_tree, .. } in volumes {
        let (clusters, mut is_sound) = (geometry.clusters_for(record.size), true);
        for (_, pointer) in piece_tree.pages() {
            is_sound &= leaves.get(&pointer).is_some_and(|(leaf, subclusters)| {
                leaf.pieces().last().is_some_and(|last| last.index < clusters)
                    && mappings.pieces.push(leaf, *subclusters)
            });
        }
        map.lost.extend((!is_sound).then_some(ALL_LEAVES));
    }
}
