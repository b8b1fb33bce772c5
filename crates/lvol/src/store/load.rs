//! Reads all of a pool's metadata, and writes nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bdev::Info;

use super::reader::{Reader, Walk, is_outage};
use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{
    BITMAP_PAGE, Copies, Geometry, LEAF, MAX_VOLUMES, PAGE, Page, Pointer, Record, Root, SLOTS,
    Superblock,
};
use crate::map::{Leaf, Leaves};
use crate::space::Space;
use crate::{Error, probe};

/// A volume, as far as it could be read.
pub(crate) struct Found {
    /// The volume's page in the directory.
    pub(super) index: u32,
    pub(crate) record: Record,
    pub(crate) leaves: Leaves,
    pub(crate) map: Walk,
}

pub(crate) struct Loaded {
    pub(crate) superblocks: Copies,
    pub(super) directory: Tree,
    pub(crate) volumes: Vec<Found>,
    pub(crate) bitmap: Walk,
    pub(super) bitmap_pages: BTreeMap<u32, Box<Page>>,
    /// The pool's space, with the references of the leaves that could be read.
    pub(crate) space: Space,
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
    let trees = volumes.iter().map(|it| &it.map.tree).chain([&directory.tree, &bitmap.tree]);
    for pointer in trees.flat_map(Tree::pointers) {
        space.declare_metadata(geometry.locate(pointer.offset.get()).0);
    }
    read_leaves(&mut reader, &mut volumes, &mut space, geometry);
    was_read(&reader)?;
    let (directory, repairs) = (directory.tree, reader.repairs);
    Ok(Loaded { superblocks, directory, volumes, bitmap, bitmap_pages, space, repairs })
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
    let root_of = |(record, root): &(Record, Root)| (*root, leaves_of(record));
    let roots: Vec<_> =
        records.iter().map(|it| it.as_ref().map(root_of).unwrap_or_default()).collect();
    let volumes =
        records.into_iter().zip(reader.walk(&roots)).zip(indexes.into_iter().zip(pointers));
    let volumes = volumes.map(|((record, mut map), (index, pointer))| {
        let record = record.map(|(record, _)| record).unwrap_or_else(|| {
            map.lost.push(0..Geometry::MAX_VOLUME_CLUSTERS / LEAF);
            let mut record = Record::lost(index, pointer.family.get(), pool.geometry);
            while !names.insert(record.name.clone()) {
                record.name.push('_');
            }
            record
        });
        Found { index, record, leaves: Leaves::new(), map }
    });
    volumes.collect()
}

/// Reads each leaf once, however many volumes have it.
fn read_leaves(
    reader: &mut Reader<'_>,
    volumes: &mut [Found],
    space: &mut Space,
    geometry: Geometry,
) {
    let all = volumes.iter().flat_map(|volume| volume.map.tree.pages().map(|(_, it)| it));
    let mut pointers: Vec<Pointer> = all.collect::<HashSet<_>>().into_iter().collect();
    pointers.sort_unstable_by_key(|pointer| pointer.offset.get());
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
    for Found { record, leaves: own, map, .. } in volumes {
        let clusters = geometry.clusters_for(record.size);
        for (number, pointer) in map.tree.pages() {
            let mut past_end = clusters.max(number * LEAF)..(number + 1) * LEAF;
            let fits = |leaf: &&Arc<Leaf>| {
                past_end.all(|index| leaf.get(index) == 0)
                    && *places.entry(pointer.offset).or_insert(number) == number
            };
            match leaves.get(&pointer).filter(fits) {
                Some(leaf) => _ = own.insert(number, leaf.clone()),
                None => map.lost.push(number..number + 1),
            }
        }
    }
}
