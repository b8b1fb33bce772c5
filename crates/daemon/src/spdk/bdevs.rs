//! Making and deleting the bdevs that keep no metadata.

use std::fs;
use std::os::unix::fs::FileTypeExt;

use engine::topology::{Id, Name, Problem};
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::{MIB, invalid};
use super::describe::bytes;
use super::names::no_such;
use super::{Args, Call, Draft, MethodKind, Reply, examine, refusal};

const MAX_SPLITS: u64 = 4096;

pub(super) const CALLS: &[Call] = &[
    Call::new("bdev_malloc_create", "name num_blocks block_size", MethodKind::Edit(create_malloc))
        .ignoring("uuid physical_block_size optimal_io_boundary numa_id md_interleave"),
    Call::new(
        "bdev_malloc_delete",
        "name",
        MethodKind::Edit(|draft, args| delete(draft, args, "ram")),
    ),
    Call::new("bdev_null_create", "name num_blocks block_size", MethodKind::Edit(create_null))
        .ignoring(
            "uuid physical_block_size optimal_write_size preferred_write_alignment \
         preferred_write_granularity preferred_unmap_alignment preferred_unmap_granularity",
        ),
    Call::new("bdev_null_resize", "name new_size", MethodKind::Edit(resize_null)),
    Call::new(
        "bdev_null_delete",
        "name",
        MethodKind::Edit(|draft, args| delete(draft, args, "null")),
    ),
    Call::new(
        "bdev_aio_create",
        "name filename block_size readonly",
        MethodKind::Edit(create_file),
    )
    .ignoring("uuid fallocate nowait"),
    Call::new("bdev_aio_rescan", "name", MethodKind::Edit(rescan)),
    Call::new(
        "bdev_aio_delete",
        "name",
        MethodKind::Edit(|draft, args| delete(draft, args, "file")),
    ),
    Call::new("bdev_uring_create", "name filename block_size", MethodKind::Edit(create_file))
        .ignoring("uuid"),
    Call::new("bdev_uring_rescan", "name", MethodKind::Edit(rescan)),
    Call::new(
        "bdev_uring_delete",
        "name",
        MethodKind::Edit(|draft, args| delete(draft, args, "file")),
    ),
    Call::new("bdev_xnvme_create", "name filename", MethodKind::Edit(create_file))
        .ignoring("io_mechanism conserve_cpu"),
    Call::new(
        "bdev_xnvme_delete",
        "name",
        MethodKind::Edit(|draft, args| delete(draft, args, "file")),
    ),
    Call::new("bdev_passthru_create", "name base_bdev_name", MethodKind::Edit(create_passthru))
        .ignoring("uuid"),
    Call::new(
        "bdev_passthru_delete",
        "name",
        MethodKind::Edit(|it, args| delete(it, args, "split")),
    ),
    Call::new(
        "bdev_split_create",
        "base_bdev split_count split_size_mb",
        MethodKind::Edit(create_splits),
    ),
    Call::new("bdev_split_delete", "base_bdev", MethodKind::Edit(delete_splits)),
];

pub(super) fn create(draft: &mut Draft, name: &Name, spec: Json) -> Reply {
    draft.create(&section::BDEV.id(name), spec)?;
    Ok(name.as_str().into())
}

pub(super) fn delete(draft: &mut Draft, args: &Args, kind: &str) -> Reply {
    draft.remove([draft.bdev_of_kind(args.text("name")?, kind)?])?;
    Ok(true.into())
}

fn in_blocks(args: &Args, kind: &str) -> Reply {
    let block_size = args.required_amount("block_size", 1)?;
    let size = args.required_amount("num_blocks", block_size)?;
    Ok(json!({ "kind": kind, "size": size, "block_size": block_size }))
}

fn create_malloc(draft: &mut Draft, args: &Args) -> Reply {
    let name = match args.get("name") {
        Some(_) => args.name("name")?,
        None => free_name(draft, |number| format!("Malloc{number}"))?,
    };
    create(draft, &name, in_blocks(args, "ram")?)
}

/// The first of `spell(0)`, `spell(1)` and so on that no bdev has.
pub(super) fn free_name(draft: &Draft, spell: impl Fn(u32) -> String) -> Result<Name, Error> {
    let mut number = 0;
    loop {
        let name = Name::new(&spell(number))?;
        if !draft.has(&section::BDEV.id(&name)) {
            return Ok(name);
        }
        number += 1;
    }
}

fn create_null(draft: &mut Draft, args: &Args) -> Reply {
    create(draft, &args.name("name")?, in_blocks(args, "null")?)
}

fn resize_null(draft: &mut Draft, args: &Args) -> Reply {
    let id = draft.bdev_of_kind(args.text("name")?, "null")?;
    draft.set(&id, json!({ "size": args.required_amount("new_size", MIB)? }))?;
    Ok(true.into())
}

/// SPDK tries direct I/O and falls back. A spec has to say which, and a block device always can.
fn create_file(draft: &mut Draft, args: &Args) -> Reply {
    let (name, filename) = (args.name("name")?, args.text("filename")?);
    let in_daemon = draft.engine.and_then(|_| std::path::absolute(filename).ok());
    let spec = json!({
        "kind": "file",
        "path": in_daemon.as_deref().and_then(|path| path.to_str()).unwrap_or(filename),
        "block_size": args.amount("block_size", 1)?,
        "read_only": args.flag("readonly")?,
    });
    let (reply, id) = (create(draft, &name, spec)?, section::BDEV.id(&name));
    let found = draft.spec(&id)["path"].as_str().and_then(|path| fs::metadata(path).ok());
    if found.is_some_and(|found| found.file_type().is_block_device()) {
        draft.set(&id, json!({ "direct": true }))?;
    }
    examine::unopened(draft, &id).inspect(|note| tracing::warn!("{note}"));
    Ok(reply)
}

/// A layer that changes nothing is a split of all of its base.
fn create_passthru(draft: &mut Draft, args: &Args) -> Reply {
    let base = draft.bdev(args.text("base_bdev_name")?)?;
    create(draft, &args.name("name")?, json!({ "kind": "split", "base": base.name.as_str() }))
}

fn rescan(draft: &mut Draft, args: &Args) -> Reply {
    draft.set(&draft.bdev_of_kind(args.text("name")?, "file")?, json!({}))?;
    Ok(true.into())
}

pub(super) fn split_name(base: &Id, number: u64) -> String {
    format!("{}p{number}", base.name.as_str())
}

/// A file is run at each start. If the base has grown since the last, equal parts of it would lie
/// elsewhere, and each guest would get some of its neighbour's data.
fn saved_split_size(draft: &Draft, base: &Id, count: u64) -> Option<u64> {
    let range = |number| {
        let id = section::BDEV.id(&Name::new(&split_name(base, number)).ok()?);
        let split = draft.saved.resources.get(&id).filter(|it| it.kind() == Some("split"))?;
        split.uses().pop().filter(|used| used.base == *base).map(|used| used.bytes)
    };
    let is_same_count = range(count - 1).is_some() && range(count).is_none();
    range(0).filter(|first| is_same_count && first.end < u64::MAX).map(|first| first.end)
}

fn create_splits(draft: &mut Draft, args: &Args) -> Reply {
    let (count, size) =
        (args.required_amount("split_count", 1)?, args.amount("split_size_mb", MIB)?);
    if count > MAX_SPLITS {
        return Err(invalid("split_count", "is too large", &format!("give at most {MAX_SPLITS}")));
    }
    let base = draft.bdev(args.text("base_bdev")?)?;
    let size = size.or_else(|| saved_split_size(draft, &base, count));
    // A volume is at least as large as it is declared.
    let declared = || Some(bytes(&draft.spec(&base)["size"])).filter(|&size| size > 0);
    let whole = draft.size(&base).or_else(declared);
    let block = u64::from(draft.block_size(&base).bytes());
    let Some(size) = size.or(whole.map(|whole| whole / block / count * block)) else {
        let cause = "the base's size is not known, since it does not run";
        return Err(refusal(Errno::INVAL, Problem::new(cause, "give split_size_mb").of(&base)));
    };
    // As in SPDK, there are only as many as fit.
    let fitting = whole.unwrap_or(u64::MAX).checked_div(size).filter(|&fitting| fitting > 0);
    let too_small = || invalid("base_bdev", "is too small", "ask for fewer or smaller splits");
    let part = |number| {
        let spec = json!({
            "kind": "split", "base": base.name.as_str(), "offset": number * size, "size": size,
        });
        create(draft, &Name::new(&split_name(&base, number))?, spec)
    };
    (0..count.min(fitting.ok_or_else(too_small)?)).map(part).collect()
}

fn delete_splits(draft: &mut Draft, args: &Args) -> Reply {
    let name = args.text("base_bdev")?;
    let users = draft.topology.users().remove(&draft.bdev(name)?).unwrap_or_default();
    let is_split = |id: &&Id| draft.topology.resources[id].kind() == Some("split");
    let splits: Vec<_> = users.into_iter().filter(is_split).cloned().collect();
    if splits.is_empty() {
        return Err(no_such("bdev with splits", name, "see bdev_get_bdevs"));
    }
    draft.remove(splits)?;
    Ok(true.into())
}
