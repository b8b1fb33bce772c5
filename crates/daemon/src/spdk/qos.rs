//! `bdev_set_qos_limit`. SPDK limits a bdev, and we limit disks. So a bdev's rates are kept in the
//! group `limit."qos/BDEV"`, which every disk on that bdev is put in.

use control_api::text::list;
use engine::topology::{Id, Name, Problem};
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::MIB;
use super::{Args, Call, Draft, MethodKind, Reply, describe, refusal, vhost};

pub(super) const PREFIX: &str = "qos/";

pub(super) const CALLS: &[Call] = &[Call::new(
    "bdev_set_qos_limit",
    "name rw_ios_per_sec rw_mbytes_per_sec r_mbytes_per_sec w_mbytes_per_sec",
    MethodKind::Edit(set_limit),
)];

/// For each rate: SPDK's key, our key, and SPDK's unit.
const RATES: [(&str, &str, u64); 4] = [
    ("rw_ios_per_sec", "iops", 1),
    ("rw_mbytes_per_sec", "bps", MIB),
    ("r_mbytes_per_sec", "read_bps", MIB),
    ("w_mbytes_per_sec", "write_bps", MIB),
];

pub(super) fn group_of(bdev: &Id) -> Option<Id> {
    let name = Name::new(&format!("{PREFIX}{}", bdev.name.as_str())).ok()?;
    (bdev.section == section::BDEV).then(|| section::LIMIT.id(&name))
}

/// A bdev's rates, as SPDK gives them.
pub(super) fn limits(draft: &Draft, bdev: &Id) -> Json {
    let rates = group_of(bdev).map_or(Json::Null, |group| draft.spec(&group));
    Json::from_iter(RATES.map(|(key, ours, unit)| (key, describe::bytes(&rates[ours]) / unit)))
}

/// A rate that is left out stays as it is, and 0 takes one away.
fn set_limit(draft: &mut Draft, args: &Args) -> Reply {
    let bdev = draft.bdev(args.text("name")?)?;
    let too_long = || Problem::new("the bdev's name is too long for a limit", "use a shorter one");
    let group = group_of(&bdev).ok_or_else(|| too_long().of(&bdev))?;
    let mut keys = json!({});
    for (key, ours, unit) in RATES.into_iter().filter(|(key, ..)| args.get(key).is_some()) {
        keys[ours] = args.amount(key, unit)?.into();
    }
    if draft.has(&group) { draft.set(&group, keys) } else { draft.create(&group, keys) }?;
    if draft.spec(&group) == json!({}) {
        draft.forget(group);
    }
    Ok(true.into())
}

/// Puts each disk in the group of the limited bdev that it stands on, or takes it out of one that
/// is gone.
pub(super) fn link(draft: &mut Draft) -> Result<(), Error> {
    let is_ours = |id: &Id| id.section == section::LIMIT && id.name.as_str().starts_with(PREFIX);
    if !draft.topology.resources.keys().chain(&draft.removed).any(is_ours) {
        return Ok(());
    }
    let devices = draft.each(section::BLK).chain(draft.each(section::SCSI));
    for id in Vec::from_iter(devices.map(|(id, _)| id.clone())) {
        let mut disks = match id.section {
            it if it == section::BLK => vec![draft.spec(&id)],
            _ => vhost::luns(draft, &id),
        };
        let mut has_changed = false;
        for disk in &mut disks {
            let is_changed = link_disk(draft, disk);
            has_changed |= is_changed.map_err(|it| refusal(Errno::NOTSUP, it.of(&id)))?;
        }
        if has_changed {
            let is_blk = id.section == section::BLK;
            draft.set(&id, if is_blk { disks.remove(0) } else { json!({ "luns": disks }) })?;
        }
    }
    Ok(())
}

fn link_disk(draft: &Draft, disk: &mut Json) -> Result<bool, Problem> {
    let bdev = section::BDEV.id(&Name::new(disk["bdev"].as_str().unwrap_or_default())?);
    let stack = draft.topology.with_bases(&[bdev].into());
    let mut groups: Vec<_> = stack.iter().filter_map(group_of).filter(|it| draft.has(it)).collect();
    let now = disk["limit"]["group"].as_str();
    if let Some(own) = now.filter(|name| !name.starts_with(PREFIX)) {
        groups.push(section::LIMIT.id(&Name::new(own)?));
    }
    if groups.len() > 1 {
        let cause = format!("one disk would be in the groups {}", list(groups));
        return Err(Problem::new(cause, "keep one of them, and give the disk rates of its own"));
    }
    let wanted = groups.first().map(|group| group.name.as_str());
    let has_changed = wanted != now;
    disk["limit"]["group"] = wanted.into();
    Ok(has_changed)
}
