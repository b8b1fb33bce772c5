//! The methods that SPDK's client calls around the others.

use serde_json::{Value as Json, json};

use super::{Args, Call, Draft, MethodKind, Reply, Spdk, save, unsupported};

/// The release of SPDK whose methods these are.
const RELEASE: (u32, u32) = (26, 9);
const START: &str = "framework_start_init";

const NOTHING: super::Edit = |_, _| Ok(Json::Null);

pub(super) const CALLS: &[Call] = &[
    Call::new("spdk_get_version", "", MethodKind::Query(version)),
    Call::new("rpc_get_methods", "current include_aliases", MethodKind::Query(methods)),
    Call::new("framework_get_subsystems", "", MethodKind::Query(save::subsystems)),
    Call::new("framework_get_config", "name with_batches", MethodKind::Query(save::config)),
    // A configuration's bdevs begin with the first of these, and end with the second.
    Call::new("bdev_set_options", "", MethodKind::Act(Spdk::begin_loading, Some(NOTHING)))
        .ignoring("*"),
    Call::new("bdev_wait_for_examine", "", MethodKind::Act(Spdk::end_loading, Some(NOTHING))),
    Call::new(START, "", MethodKind::Act(Spdk::end_loading, Some(NOTHING))),
    Call::new("framework_wait_init", "", MethodKind::Query(|_, _| Ok(true.into()))),
];

fn version(_: &Draft, _: &Args) -> Reply {
    let ((major, minor), own) = (RELEASE, env!("CARGO_PKG_VERSION"));
    Ok(json!({
        "version": format!("vhost-target {own}, with the methods of SPDK v{major}.{minor:02}"),
        "fields": { "major": major, "minor": minor, "patch": 0, "suffix": "-vhost-target" },
    }))
}

/// `load_config` stops at a method that is not listed, without saying which. So methods that are
/// refused are listed too, and get to say what to use instead.
fn methods(_: &Draft, args: &Args) -> Reply {
    let is_current = args.flag("current")?;
    let all = Call::all().map(|call| call.name).chain(unsupported::names()).chain([save::APPLY]);
    Ok(all.filter(|&name| !is_current || name != START).collect())
}
