//! `bdev_rbd_*`. Ceph's options may include a key, so they go to a private `ceph.conf` beside the
//! keys, which the spec names as `extra_config`. A registered cluster is a file there too.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use engine::Session;
use engine::topology::value::Value;
use engine::topology::{Name, Problem};
use resources::section;
use rpc::Error;
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use super::args::invalid;
use super::crypto::{replace, unwritable};
use super::names::no_such;
use super::{Args, Call, Draft, MethodKind, Reply, Spdk, bdevs, refusal};

const CLUSTER: &str = ".cluster";
const CLUSTER_OPTIONS: &str = ".cluster-conf";
const EXTRA: &str = "extra_config";
const BDEV_OPTIONS: &str = ".conf";

pub(super) const CALLS: &[Call] = &[
    Call::new(
        "bdev_rbd_create",
        "name pool_name rbd_name block_size user_id config cluster_name read_only",
        MethodKind::Edit(create),
    )
    .ignoring("uuid"),
    Call::new("bdev_rbd_delete", "name", MethodKind::Act(delete, None)),
    Call::new(
        "bdev_rbd_register_cluster",
        "name user_id config_param config_file key_file",
        MethodKind::Edit(register),
    )
    .ignoring("core_mask"),
    Call::new("bdev_rbd_unregister_cluster", "name", MethodKind::Edit(unregister)),
    Call::new("bdev_rbd_get_clusters_info", "name", MethodKind::Query(get_clusters)),
];

fn path_of(draft: &Draft, name: &Name, suffix: &str) -> PathBuf {
    draft.spdk.keys.join(name.abbreviated(128) + suffix)
}

/// The options under `key`, as a section of a `ceph.conf`.
fn options(args: &Args, key: &str) -> Result<Option<String>, Error> {
    let wrong = || invalid(key, "is no table of Ceph's options", "give each as one line of text");
    let Some(json) = args.get(key) else { return Ok(None) };
    let (table, mut text) = (json.as_object().ok_or_else(wrong)?, "[global]\n".to_owned());
    for (name, value) in table {
        let is_word = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_- ".contains(c));
        let value = value.as_str().filter(|value| is_word && !value.contains(char::is_control));
        let value = value.ok_or_else(wrong)?.replace('\\', "\\\\").replace('"', "\\\"");
        let _ = writeln!(text, "{name} = \"{value}\"");
    }
    Ok((!table.is_empty()).then_some(text))
}

fn cluster(path: &Path) -> Option<Json> {
    serde_json::from_slice(&fs::read(path).ok()?).ok().filter(Json::is_object)
}

fn registered(draft: &Draft, name: &Name) -> Reply {
    let missing = || no_such("cluster", name.as_str(), "call bdev_rbd_register_cluster first");
    cluster(&path_of(draft, name, CLUSTER)).ok_or_else(missing)
}

fn create(draft: &mut Draft, args: &Args) -> Reply {
    let name = match args.get("name") {
        Some(_) => args.name("name")?,
        None => bdevs::free_name(draft, |number| format!("Ceph{number}"))?,
    };
    let mut spec = json!({
        "kind": "rbd",
        "pool": args.text("pool_name")?,
        "image": args.text("rbd_name")?,
        "user": args.optional_text("user_id")?,
        "block_size": args.amount("block_size", 1)?,
        "read_only": args.flag("read_only")?,
    });
    let (path, mut options) = (path_of(draft, &name, BDEV_OPTIONS), options(args, "config")?);
    if args.get("cluster_name").is_some() {
        let cluster = registered(draft, &args.name("cluster_name")?)?;
        for (ours, theirs) in [
            ("user", "user_id"),
            ("config", "config_file"),
            (EXTRA, EXTRA),
            ("keyring", "key_file"),
        ] {
            spec[ours] = cluster[theirs].clone();
        }
        // As in SPDK, a registered cluster's own options prevail.
        options = None;
    } else if options.is_some() {
        spec[EXTRA] = path.to_str().into();
    }
    let reply = bdevs::create(draft, &name, spec)?;
    options.map_or(Ok(()), |text| replace(draft, &path, text.as_bytes())).map(|()| reply)
}

fn delete(spdk: &Spdk, session: &mut Session, args: &Args) -> Reply {
    let unused = spdk.edit(session, |draft| {
        let id = draft.bdev_of_kind(args.text("name")?, "rbd")?;
        let path = path_of(draft, &id.name, BDEV_OPTIONS);
        draft.remove([id])?;
        Ok(Some(path).filter(|path| check_unused(draft, path).is_ok()))
    })?;
    // The file exists only if the bdev was given options.
    let _ = unused.map(fs::remove_file);
    Ok(true.into())
}

fn check_unused(draft: &Draft, options: &Path) -> Result<(), Error> {
    let mut bdevs = draft.each(section::BDEV).map(|(id, _)| id);
    let names_it =
        |spec: Json| ["config", EXTRA].iter().any(|&it| spec[it].as_str() == options.to_str());
    match bdevs.find(|id| names_it(draft.spec(id))) {
        Some(user) => {
            let problem =
                Problem::new(format_args!("{user} uses the cluster"), "delete that first");
            Err(refusal(Errno::BUSY, problem))
        }
        None => Ok(()),
    }
}

fn register(draft: &mut Draft, args: &Args) -> Reply {
    let name = args.name("name")?;
    let given = |key| -> Result<_, Error> {
        let path = args.get(key).map(|path| PathBuf::read(path, draft.folder));
        Ok(path.transpose().map_err(|problem| problem.under(key))?)
    };
    let (config, keyring) = (given("config_file")?, given("key_file")?);
    let options_file = path_of(draft, &name, CLUSTER_OPTIONS);
    check_unused(draft, &options_file)?;
    let options = options(args, "config_param")?;
    options.iter().try_for_each(|text| replace(draft, &options_file, text.as_bytes()))?;
    let cluster = json!({
        "cluster_name": name.as_str(),
        "user_id": args.optional_text("user_id")?,
        "config_file": config.as_deref().and_then(Path::to_str),
        EXTRA: options.and(options_file.to_str()),
        "key_file": keyring.as_deref().and_then(Path::to_str),
    });
    let path = path_of(draft, &name, CLUSTER);
    replace(draft, &path, cluster.to_string().as_bytes())?;
    Ok(name.as_str().into())
}

fn unregister(draft: &mut Draft, args: &Args) -> Reply {
    let name = args.name("name")?;
    let [path, options] = [CLUSTER, CLUSTER_OPTIONS].map(|suffix| path_of(draft, &name, suffix));
    registered(draft, &name).and_then(|_| check_unused(draft, &options))?;
    fs::remove_file(&path).map_err(|error| unwritable(&path, &error))?;
    // The file exists only if the bdev was given options.
    let _ = fs::remove_file(options);
    Ok(true.into())
}

fn get_clusters(draft: &Draft, args: &Args) -> Reply {
    let shown = |mut cluster: Json| {
        cluster.as_object_mut().and_then(|members| members.remove(EXTRA));
        cluster
    };
    if args.get("name").is_some() {
        return registered(draft, &args.name("name")?).map(shown);
    }
    let paths = draft.spdk.keys.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let mut paths = Vec::from_iter(paths.filter(|it| it.to_string_lossy().ends_with(CLUSTER)));
    paths.sort();
    Ok(paths.iter().filter_map(|path| cluster(path)).map(shown).collect())
}
