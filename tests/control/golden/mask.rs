//! Hides what differs between hosts and between runs.

use std::collections::BTreeSet;

use rig::Daemon;
use serde_json::Value;

/// The JSON members whose values vary. A member that is null stays so.
const VARYING: &str = "pid version cpu cores cpumask io_uring busy_seconds sleeps url \
    uuid id lvol_store_uuid aliases created ticks total_ns p50_ns p99_ns p999_ns histogram \
    read_latency_ticks write_latency_ticks";

/// The members that are null on some hosts only.
const OF_THE_HOST: [&str; 2] = ["io_uring_error", "node"];

pub(super) fn json(daemon: &Daemon, mut value: Value) -> String {
    hide_members(&mut value);
    text(daemon, &format!("{value:#}\n"))
}

fn hide_members(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(hide_members),
        Value::Object(members) => {
            for (key, member) in members {
                if OF_THE_HOST.contains(&key.as_str()) {
                    *member = "(any)".into();
                } else if VARYING.split(' ').any(|varying| varying == key) {
                    hide(member);
                } else {
                    hide_members(member);
                }
            }
        }
        _ => {}
    }
}

/// Leaves only the type of a value.
fn hide(value: &mut Value) {
    match value {
        Value::Null => {}
        Value::Bool(_) => *value = "(boolean)".into(),
        Value::Number(_) => *value = "(number)".into(),
        Value::String(_) => *value = "(string)".into(),
        Value::Object(_) => hide_members(value),
        Value::Array(items) => {
            items.iter_mut().for_each(hide);
            items.dedup();
        }
    }
}

/// Hides the directory, the first line's version and pid, the rows about cores, and TCP ports.
pub(super) fn text(daemon: &Daemon, text: &str) -> String {
    let text = text.replace(daemon.dir().to_str().unwrap(), "DIR");
    let mut is_about_cores = false;
    let lines = text.lines().map(|line| {
        let was_about_cores = is_about_cores;
        is_about_cores = line.starts_with("CORE ") || (is_about_cores && !line.is_empty());
        match line.split_once("http://127.0.0.1:") {
            Some((before, _)) => format!("{before}(URL)\n"),
            None if line.starts_with("CORE ") => {
                Vec::from_iter(line.split_whitespace()).join(" ") + "\n"
            }
            None if was_about_cores && is_about_cores => "(a core)\n".to_owned(),
            None if line.starts_with("vhost-target ") => "(version and pid)\n".to_owned(),
            None if line.starts_with("cores = ") => "cores = (CPUs)\n".to_owned(),
            None => format!("{line}\n"),
        }
    });
    lines.collect()
}

/// A page of metrics without its values, the CPUs' numbers and the histograms' buckets, whose
/// bounds are listed once.
pub(super) fn metrics(page: &str) -> String {
    let (mut lines, mut bounds, mut seen) = (String::new(), String::new(), BTreeSet::new());
    for line in page.lines() {
        let series = if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 };
        let varying = ["{cpu=", "{version="].into_iter().find(|label| series.contains(label));
        match (series.split_once(",le="), varying) {
            (Some((_, bound)), _) if seen.insert(bound) => bounds += &bound.replace('}', " "),
            (Some(_), _) => {}
            (None, Some(label)) => {
                lines += &format!("{}{label}(any)}}\n", series.split_once(label).unwrap().0);
            }
            (None, None) => lines += &format!("{series}\n"),
        }
    }
    format!("{lines}buckets: {}\n", bounds.trim_end())
}
