//! What a configuration file uses and never makes, because SPDK finds it by examining bdevs.
//!
//! SPDK leaves volume stores, volumes and arrays with superblocks out of its configurations. Here
//! their names are in the saved state, and a pool can also be recognised on a file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};

use engine::topology::{Id, Name};
use resources::section;
use rustix::fs::OFlags;
use serde_json::{Value as Json, json};

use super::{Draft, qos, volumes};

/// The parameters that name a bdev which has to exist, unless the call is the one that makes it.
const BDEV_KEYS: &str =
    "base_bdev base_bdev_name base_bdevs bdev_name dev_name lvol_name name snapshot_name";

const POOL_MAGIC: &[u8; 8] = b"VHT-POOL";

/// The first bytes of a file bdev, or of a split of one.
fn magic(draft: &Draft, id: &Id) -> Option<[u8; 8]> {
    let (mut resource, mut offset) = (draft.topology.resources.get(id)?, 0_u64);
    if resource.kind() == Some("split") {
        let used = resource.uses().pop()?;
        (resource, offset) = (draft.topology.resources.get(&used.base)?, used.bytes.start);
    }
    let path = resource.claim()?.path;
    fs::metadata(path).ok().filter(|it| it.is_file() || it.file_type().is_block_device())?;
    let file = File::options()
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(path)
        .ok()?;
    let mut magic = [0; 8];
    file.read_exact_at(&mut magic, offset).ok().map(|()| magic)
}

/// Whether a store is sure to start with no volumes: it is on RAM, or is yet to be made on files.
pub(super) fn starts_empty(draft: &Draft, store: &Id) -> bool {
    let stack = draft.topology.with_bases(&[store.clone()].into());
    let is_unwritten = |id: &Id| match magic(draft, id) {
        Some(magic) => magic == [0; 8],
        None => draft.topology.resources.get(id).is_some_and(|it| !it.uses().is_empty()),
    };
    let is_new = !draft.saved.resources.contains_key(store) && stack.iter().all(is_unwritten);
    is_new || draft.topology.is_volatile(store)
}

/// A note for the user, if a bdev holds a volume store or an array that has not been opened.
pub(super) fn unopened(draft: &Draft, id: &Id) -> Option<String> {
    const COPY: &str = "which is not opened and is left untouched; copy its data out under SPDK, \
                        then use `vhost-target image import`";
    let (what, remedy) = match &magic(draft, id)? {
        b"SPDKBLOB" => ("an SPDK volume store", COPY),
        b"SPDKRAID" => ("a member of an SPDK array", COPY),
        _ if draft.topology.users().contains_key(id) => return None,
        POOL_MAGIC => ("a volume store", "which bdev_lvol_create_lvstore opens and names"),
        b"VHTRAID\0" => ("a member of an array", "which bdev_raid_create opens and names"),
        _ => return None,
    };
    Some(format!("{id} holds {what}, {remedy}"))
}

/// The name that a call gives to what it makes. A volume's name is without its store.
fn made_by(call: &Json) -> Option<&str> {
    let key = match call["method"].as_str()? {
        "bdev_lvol_create" => "lvol_name",
        "bdev_lvol_snapshot" => "snapshot_name",
        "bdev_lvol_clone" => "clone_name",
        "bdev_lvol_create_lvstore" => "lvs_name",
        method if method.ends_with("_create") => "name",
        _ => return None,
    };
    call["params"][key].as_str()
}

fn bdevs_named_by(call: &Json) -> impl Iterator<Item = &str> {
    let values = BDEV_KEYS.split(' ').map(|key| &call["params"][key]);
    let flat = values.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |all| all));
    flat.filter_map(Json::as_str)
}

/// Adds to the draft what these calls lack and none of them makes. Returns whether there was any.
pub(super) fn supply(draft: &mut Draft, stuck: &[&Json]) -> bool {
    let made: BTreeSet<_> = stuck.iter().filter_map(|call| made_by(call)).collect();
    let mut bdevs: BTreeSet<_> = stuck.iter().flat_map(|call| bdevs_named_by(call)).collect();
    bdevs.retain(|name| !made.contains(name) && draft.bdev(name).is_err());
    let aliased = bdevs.iter().filter_map(|name| Some(name.split_once('/')?.0));
    let mut stores: BTreeSet<_> = stuck
        .iter()
        .filter_map(|call| call["params"]["lvs_name"].as_str())
        .chain(aliased)
        .collect();
    stores.retain(|&name| !made.contains(name) && draft.store(Some(name), None).is_err());

    let before = draft.topology.resources.len();
    let saved = Draft { topology: draft.saved.clone(), ..Draft::blank(draft.spdk, None) };
    let mut unknown = Vec::new();
    for name in stores {
        match saved.store(Some(name), None) {
            Ok(Some(store)) => restore(draft, store),
            _ => unknown.extend(Name::new(name)),
        }
    }
    if let [name] = &unknown[..] {
        open_only_pool(draft, name);
    }
    for name in bdevs {
        match (name.split_once('/'), saved.bdev(name)) {
            (Some((_, volume)), _) if made.contains(volume) => {}
            (_, Ok(bdev)) => restore(draft, bdev),
            (Some((store, volume)), _) => open_volume(draft, store, volume),
            _ => {}
        }
    }
    draft.topology.resources.len() > before
}

/// Takes `id` from the saved state, with what it stands on.
fn restore(draft: &mut Draft, id: Id) {
    let stack = draft.saved.with_bases(&[id].into());
    for id in stack.iter().cloned().chain(stack.iter().filter_map(qos::group_of)) {
        if let Some(resource) = draft.saved.resources.get(&id) {
            draft.topology.resources.entry(id).or_insert_with(|| resource.clone());
        }
    }
    draft.volumes.take();
}

/// A pool does not store its name, so with several a guest might get another's volume.
fn open_only_pool(draft: &mut Draft, name: &Name) {
    let (users, saved_users) = (draft.topology.users(), draft.saved.users());
    let is_free = |id: &&Id| !users.contains_key(id) && !saved_users.contains_key(id);
    let free = draft.each(section::BDEV).map(|(id, _)| id).filter(is_free);
    let bases: Vec<_> = free.filter(|id| magic(draft, id).as_ref() == Some(POOL_MAGIC)).collect();
    if let [base] = bases[..] {
        let spec = json!({ "base": base.name.as_str() });
        // A failure shows in the calls that go on lacking it.
        let _ = draft.create(&section::POOL.id(name), spec);
    }
}

/// Declares a volume with no size, so that the start fails if the pool lacks it.
fn open_volume(draft: &mut Draft, store: &str, volume: &str) {
    if let (Ok(Some(store)), Ok(volume)) = (draft.store(Some(store), None), Name::new(volume))
        && !draft.topology.is_volatile(&store)
    {
        let _ = volumes::declare(draft, &store, &volume, None, None);
    }
}
