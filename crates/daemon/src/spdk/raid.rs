//! `bdev_raid_*`. An array always has superblocks here, so it is made only of blank bdevs.

use control_api::status::{ArrayStatus, BdevKindStatus, BdevStatus};
use engine::Session;
use engine::topology::{Id, Name};
use resources::bdev::raid::fail_member;
use resources::section;
use rpc::Error;
use serde_json::{Value as Json, json};

use super::args::invalid;
use super::names::no_such;
use super::{Args, Call, Draft, MethodKind, Reply, Spdk, bdevs, stores};

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "bdev_raid_create",
        "name raid_level strip_size_kb base_bdevs",
        MethodKind::Edit(create),
    )
    .ignoring("uuid superblock"),
    Call::new("bdev_raid_delete", "name clear_sb", MethodKind::Act(delete, None)),
    Call::new("bdev_raid_get_bdevs", "category", MethodKind::Query(get_bdevs)),
    Call::new("bdev_raid_add_base_bdev", "raid_bdev base_bdev", MethodKind::Edit(add_member)),
    Call::new("bdev_raid_remove_base_bdev", "name", MethodKind::Act(remove_member, None)),
];

/// SPDK's name for a level and our name, where they differ.
const LEVELS: [(&str, &str); 2] = [("concat", "linear"), ("raid5f", "raid5")];

pub(super) fn their_level(ours: &str) -> &str {
    LEVELS.iter().find(|level| level.1 == ours).map_or(ours, |level| level.0)
}

fn our_level(theirs: &str) -> String {
    let has_digit_first = theirs.starts_with(|c: char| c.is_ascii_digit());
    let word = format!("{}{}", if has_digit_first { "raid" } else { "" }, theirs.to_lowercase());
    LEVELS.iter().find(|level| level.0 == word).map_or(word, |level| level.1.to_owned())
}

fn create(draft: &mut Draft, args: &Args) -> Reply {
    let member = |name| Ok(Json::from(draft.bdev(name)?.name.as_str()));
    let members: Result<Json, Error> = args.texts("base_bdevs")?.into_iter().map(member).collect();
    let spec = json!({
        "kind": "raid",
        "level": our_level(args.text("raid_level")?),
        "members": members?,
        "stripe": args.amount("strip_size_kb", 1024)?,
    });
    bdevs::create(draft, &args.name("name")?, spec).map(|_| true.into())
}

fn delete(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let clears = args.flag("clear_sb")?;
    if clears {
        let name = args.text("name")?;
        spdk.lock(session, |draft| Ok(draft.with_direct_bases(draft.bdev_of_kind(name, "raid")?)))?;
    }
    let members = spdk.edit(session, |draft| {
        let id = draft.bdev_of_kind(args.text("name")?, "raid")?;
        // A bdev that is only listed may hold anything.
        let slots = slots(array(draft, &id).as_deref()).into_iter().flatten();
        let members: Vec<_> = slots.map(|(member, _)| member).collect();
        draft.remove([id]).map(|()| members)
    })?;
    for member in members.iter().filter(|_| clears) {
        stores::wipe(session, member)?;
    }
    Ok(true.into())
}

/// The report of an array that runs.
fn array(draft: &Draft, id: &Id) -> Option<Box<ArrayStatus>> {
    match draft.status::<BdevStatus>(id)?.kind {
        BdevKindStatus::Raid(status) => status.raid,
        _ => None,
    }
}

/// For each slot, the member that serves it, and whether that member is still being rebuilt.
fn slots(array: Option<&ArrayStatus>) -> Vec<Option<(Id, bool)>> {
    let Some(array) = array else { return Vec::new() };
    let holder = |slot| {
        let mut in_slot = array.members.iter().filter(|member| member.slot == Some(slot));
        let member = in_slot.find(|it| ["active", "rebuilding"].contains(&it.state.as_str()))?;
        Some((section::BDEV.id(&Name::new(&member.name).ok()?), member.state == "rebuilding"))
    };
    (0..array.slots).map(holder).collect()
}

pub(super) fn describe(draft: &Draft, id: &Id) -> Json {
    let (spec, report) = (draft.spec(id), array(draft, id));
    let (level, slots) = (spec["level"].as_str().unwrap_or_default(), slots(report.as_deref()));
    let member = |slot: &Option<(Id, bool)>| {
        let id = slot.as_ref().map(|(id, _)| id);
        let uuid = id.map_or("00000000-0000-0000-0000-000000000000".into(), |id| draft.uuid(id));
        json!({ "name": id.map(|id| draft.spdk_name(id)), "uuid": uuid, "is_configured": id.is_some() })
    };
    let (is_online, present) =
        (report.as_ref().is_some_and(|it| it.error.is_none()), slots.iter().flatten());
    let stripe = report.as_ref().map(|it| it.stripe).filter(|_| level != "raid1");
    let mut described = json!({
        "name": id.name.as_str(),
        "uuid": draft.uuid(id),
        "strip_size_kb": stripe.unwrap_or(0) / 1024,
        "state": if is_online { "online" } else { "offline" },
        "raid_level": their_level(level),
        "superblock": true,
        "num_base_bdevs": slots.len(),
        "num_base_bdevs_discovered": present.clone().count(),
        "num_base_bdevs_operational": present.clone().count(),
        "base_bdevs_list": Vec::from_iter(slots.iter().map(member)),
    });
    if let Some((target, _)) = present.clone().find(|(_, is_rebuilding)| *is_rebuilding) {
        let task = report.as_ref().and_then(|it| it.progress.as_ref());
        let (done, total) = task.map_or((0, 0), |task| (task.done_bytes, task.total_bytes));
        let blocks = done / u64::from(draft.block_size(id).bytes());
        let progress = json!({ "blocks": blocks, "percent": done / total.div_ceil(100).max(1) });
        described["process"] =
            json!({ "type": "rebuild", "target": draft.spdk_name(target), "progress": progress });
    }
    described
}

fn arrays<'a>(draft: &'a Draft) -> impl Iterator<Item = &'a Id> {
    draft.each(section::BDEV).filter(|(_, it)| it.kind() == Some("raid")).map(|(id, _)| id)
}

fn get_bdevs(draft: &Draft, args: &Args) -> Reply {
    let category = args.text("category")?;
    if !["all", "online", "configuring", "offline"].contains(&category) {
        return Err(invalid("category", "is unknown", "give all, online, configuring or offline"));
    }
    let all = arrays(draft).map(|id| describe(draft, id));
    Ok(all.filter(|array| category == "all" || array["state"] == category).collect())
}

fn listed(spec: &Json, key: &str) -> Vec<Json> {
    spec[key].as_array().cloned().unwrap_or_default()
}

/// Adds a member, which takes the place in `members` of one that was removed.
fn add_member(draft: &mut Draft, args: &Args) -> Reply {
    let id = draft.bdev_of_kind(args.text("raid_bdev")?, "raid")?;
    let (spec, new) = (draft.spec(&id), json!(draft.bdev(args.text("base_bdev")?)?.name.as_str()));
    let [mut members, mut added, mut exclude, mut removed] =
        ["members", "added", "exclude", "removed"].map(|key| listed(&spec, key));
    let is_out = |name: &Json| exclude.contains(name) || removed.contains(name);
    let (is_back, is_member) = (is_out(&new), members.contains(&new));
    let freed = match members.iter_mut().find(|it| if is_back { **it == new } else { is_out(it) }) {
        Some(vacant) => std::mem::replace(vacant, new),
        None if is_back => new,
        None if is_member => {
            return Err(invalid("base_bdev", "is a member", "to bring it back, use `raid add`"));
        }
        None => {
            added.push(new.clone());
            new
        }
    };
    [&mut exclude, &mut removed].into_iter().for_each(|names| names.retain(|it| *it != freed));
    let keys =
        json!({ "members": members, "added": added, "exclude": exclude, "removed": removed });
    draft.set(&id, keys)?;
    Ok(true.into())
}

/// The array that has the bdev `name` as a member.
fn array_of(draft: &Draft, name: &str) -> Result<Id, Error> {
    let member = draft.bdev(name)?;
    let has_it = |id: &&Id| draft.topology.resources[id].uses().iter().any(|it| it.base == member);
    let found = arrays(draft).find(has_it).cloned();
    found.ok_or_else(|| no_such("member of an array", name, "see bdev_raid_get_bdevs"))
}

fn remove_member(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let name = args.text("name")?;
    spdk.lock(session, |draft| Ok(vec![array_of(draft, name)?]))?;
    spdk.edit(session, |draft| {
        let (member, id) = (draft.bdev(name)?, array_of(draft, name)?);
        let serves = slots(array(draft, &id).as_deref()).iter().flatten().any(|it| it.0 == member);
        if let Some(engine) = draft.engine.filter(|_| serves) {
            fail_member(engine, &id, member.name.as_str())?;
        }
        // `members` has to keep its length.
        let (spec, name) = (draft.spec(&id), json!(member.name.as_str()));
        let mut keys = Json::from_iter(["spares", "added", "exclude"].map(|key| {
            (key, Vec::from_iter(listed(&spec, key).into_iter().filter(|it| *it != name)))
        }));
        if listed(&spec, "members").contains(&name) {
            keys["removed"] = listed(&spec, "removed").into_iter().chain([name]).collect();
        }
        draft.set(&id, keys).map(|()| true.into())
    })
}
