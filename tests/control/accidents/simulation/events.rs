//! What operators do, and what goes wrong. Each event begins and ends with every disk in service.

use std::fs;

use anyhow::{Result, ensure};

use super::disk::{Service, blank};
use super::host::{Host, SERVERS};

pub(super) type Event = fn(&mut Host) -> Result<()>;

pub(super) const ALL: &[Event] = &[
    snapshot_or_revert,
    snapshot_or_revert,
    remake_volume,
    rename_volume,
    scrub,
    fail_and_add_member,
    apply_mistake,
    interrupt,
    fill_filesystem,
    lose_servers,
    hide_file,
    swap_files,
    restore_copy,
    spoil_member,
    lose_the_current_mirror,
];

/// Files that are all the storage of some disks.
const BASES: [(&[&str], &[&str]); 4] = [
    (&["store"], &["first", "second"]),
    (&["m0", "m1"], &["mirror"]),
    (&["p0", "p1", "p2"], &["secret"]),
    (&["raw"], &["raw"]),
];

/// Members that their arrays can do without, each with its array.
const MEMBERS: [(&str, &str); 5] =
    [("m0", "mirror"), ("m1", "mirror"), ("p0", "parity"), ("p2", "parity"), ("local", "replicas")];

/// Runs a command that needs a volume to have no client.
fn while_detached(host: &mut Host, name: &str, line: &str) -> Result<()> {
    host.disk(name).leave();
    host.command(&format!("delete export {name} --force"))?;
    host.command(line)?;
    host.command("apply topology.toml")
}

fn snapshot_or_revert(host: &mut Host) -> Result<()> {
    let name = host.pick(&["first", "second", "secret", "replicated"]);
    let Some(model) = host.snapshots.remove(name) else {
        let model = host.disk(name).model.clone();
        host.snapshots.insert(name, model);
        return host.command(&format!("lvol snapshot {name} {name}-snapshot"));
    };
    if host.rng.bool() {
        while_detached(host, name, &format!("lvol revert {name} {name}-snapshot"))?;
        host.disk(name).model = model;
    }
    host.command(&format!("lvol delete {name}-snapshot"))
}

/// The new volume gets clusters that others have had.
fn remake_volume(host: &mut Host) -> Result<()> {
    let name = host.pick(&["second", "secret"]);
    if host.snapshots.remove(name).is_some() {
        host.command(&format!("lvol delete {name}-snapshot"))?;
    }
    host.disk(name).model = blank();
    while_detached(host, name, &format!("lvol delete {name}"))
}

fn rename_volume(host: &mut Host) -> Result<()> {
    host.command("lvol rename first renamed")?;
    interrupt(host)?;
    host.command("lvol rename renamed first")
}

fn scrub(host: &mut Host) -> Result<()> {
    let array = host.pick(&["mirror", "parity", "replicas"]);
    host.command(&format!("raid scrub {array} --detach"))?;
    host.work()?;
    // It may have ended by itself.
    host.daemon.try_cli(["raid", "scrub", array, "--stop"]).map(drop)
}

fn fail_and_add_member(host: &mut Host) -> Result<()> {
    let (member, array) = host.pick(&MEMBERS);
    host.command(&format!("raid fail {array} {member}"))?;
    host.work()?;
    host.command(&format!("raid add {array} {member} --detach"))
}

fn apply_mistake(host: &mut Host) -> Result<()> {
    let (right, wrong) = host.pick(&[
        ("key_file = 'key'", "key_file = 'wrong-key'"),
        ("key_file = 'key'", "key_file = 'key', sector_size = 4096"),
        ("/store'", "/stroe'"),
        ("/raw'", "/war'"),
        ("base = 'parity'", "base = 'parity', format = 'luks2'"),
        ("pool = 'vault'", "pool = 'thin'"),
        ("level = 'raid5'", "level = 'raid0'"),
    ]);
    host.note(format!("apply --force, with {wrong}"));
    fs::write(host.daemon.path("mistake.toml"), host.topology.replace(right, wrong))?;
    let applied = host.daemon.try_cli(["apply", "mistake.toml", "--force"])?;
    ensure!(!applied.status.success(), "the mistake was applied");
    host.hang_up();
    Ok(())
}

/// Clients leave, or the daemon is upgraded or restarted.
fn interrupt(host: &mut Host) -> Result<()> {
    match host.rng.u8(..4) {
        0 => host.note("the clients leave"),
        // A pool's replicas must be in reach for it to be opened again.
        1 if host.servers.contains_key("x") || host.servers.contains_key("y") => {
            return upgrade(host);
        }
        _ => host.stop().and_then(|()| host.start())?,
    }
    host.hang_up();
    Ok(())
}

fn upgrade(host: &mut Host) -> Result<()> {
    host.command("upgrade --drain-timeout 60s")?;
    host.hang_up();
    Ok(())
}

fn work_through_trouble(host: &mut Host) -> Result<()> {
    host.work()?;
    if host.rng.bool() {
        interrupt(host)?;
    }
    host.work()
}

pub(super) fn fill_filesystem(host: &mut Host) -> Result<()> {
    host.note("the filesystem fills up");
    host.trouble(&["raw", "first", "second"], Service::Held);
    host.small.fill()?;
    work_through_trouble(host)?;
    host.small.free()
}

fn lose_servers(host: &mut Host) -> Result<()> {
    let lost = host.pick(&[&SERVERS[..1], &SERVERS[..2], &SERVERS[2..], &SERVERS]);
    host.note(format!("the servers {lost:?} are killed"));
    for name in lost {
        host.servers.remove(name);
        host.trouble(&[if *name == "z" { "remote" } else { "replicated" }], Service::Held);
    }
    work_through_trouble(host)?;
    lost.iter().try_for_each(|name| host.start_server(name))
}

/// Serves from files that have been replaced or removed, which `disks` must refuse, and then puts
/// the real ones back.
fn mislead(
    host: &mut Host,
    disks: &[&'static str],
    wrong: Vec<(&str, Option<Vec<u8>>)>,
) -> Result<()> {
    host.stop()?;
    let mut real = Vec::new();
    for (name, bytes) in wrong {
        let (path, aside) = (host.path(name), host.path(name).with_extension("aside"));
        fs::rename(&path, &aside)?;
        bytes.map_or(Ok(()), |bytes| write_sparse(&path, &bytes))?;
        real.push((aside, path));
    }
    host.trouble(disks, Service::Refused);
    host.start()?;
    host.read_all()?;
    host.work()?;
    host.stop()?;
    real.iter().try_for_each(|(aside, path)| fs::rename(aside, path))?;
    host.start()
}

fn write_sparse(path: &std::path::Path, bytes: &[u8]) -> std::io::Result<()> {
    use std::os::unix::fs::FileExt;
    let file = fs::File::create(path)?;
    file.set_len(bytes.len() as u64)?;
    let mut pages =
        (0..).step_by(4096).zip(bytes.chunks(4096)).filter(|(_, page)| **page != [0; 4096]);
    pages.try_for_each(|(offset, page)| file.write_all_at(page, offset))
}

pub(super) fn hide_file(host: &mut Host) -> Result<()> {
    let (files, disks) = host.pick(&BASES);
    host.note(format!("{files:?} are absent"));
    disks.iter().try_for_each(|disk| host.advance(disk))?;
    mislead(host, disks, files.iter().map(|&name| (name, None)).collect())
}

fn swap_files(host: &mut Host) -> Result<()> {
    host.note("store and m0 trade contents");
    let [store, m0] = ["store", "m0"].map(|name| fs::read(host.path(name)).ok());
    mislead(host, &["first", "second", "mirror"], vec![("store", m0), ("m0", store), ("m1", None)])
}

pub(super) fn restore_copy(host: &mut Host) -> Result<()> {
    let (files, disks) = host.pick(&BASES[..3]);
    host.note(format!("{files:?} are copied, and later restored"));
    let copies = files.iter().map(|&name| (name, fs::read(host.path(name)).ok())).collect();
    disks.iter().try_for_each(|disk| host.advance(disk))?;
    mislead(host, disks, copies)
}

/// One member is absent for a while, or is put back from a copy.
fn spoil_member(host: &mut Host) -> Result<()> {
    let (member, _) = host.pick(&MEMBERS);
    if host.rng.bool() {
        host.note(format!("{member} is absent"));
        return mislead(host, &[], vec![(member, None)]);
    }
    host.note(format!("{member} is copied, and later restored"));
    let copy = fs::read(host.path(member))?;
    ["mirror", "secret", "replicated"].iter().try_for_each(|disk| host.advance(disk))?;
    host.stop()?;
    fs::write(host.path(member), copy)?;
    host.start()?;
    host.read_all()
}

fn lose_the_current_mirror(host: &mut Host) -> Result<()> {
    host.command("raid fail mirror m1")?;
    host.advance("mirror")?;
    host.note("m0 is absent");
    mislead(host, &["mirror"], vec![("m0", None)])?;
    host.command("raid add mirror m1 --detach")
}
