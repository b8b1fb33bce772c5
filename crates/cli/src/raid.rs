//! `raid status`, `fail`, `add` and `scrub`.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Subcommand;
use serde::Deserialize;
use serde_json::Value as Json;

use super::args::Format;
use super::remote::Remote;
use super::tables::{or_dash, paragraphs, table};
use super::{Failure, print};
use control_api::text::printable;
use engine::topology::size::Size;
use resources::bdev::raid::report::{ArrayReport, MismatchReport, ProgressReport, ScrubReport};
use resources::bdev::raid::{AddParams, FailParams, ScrubParams, StatusParams};

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show arrays, their members, and the progress of rebuilds and scrubs
    Status {
        /// The array [default: all]
        array: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Take a member out of service, until it is added again
    Fail {
        /// The array
        array: String,
        /// The member's bdev
        member: String,
        #[command(flatten)]
        format: Format,
    },
    /// Take a former member back, or a blank bdev as a replacement or a spare
    Add {
        /// The array
        array: String,
        /// The bdev to add
        member: String,
        /// Destroy what the bdev holds, if it is not blank
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Start reading and comparing everything, and repairing what is proven wrong
    Scrub {
        /// The array
        array: String,
        /// Count the rows that disagree, and leave them so
        #[arg(long, group = "mode")]
        check: bool,
        /// End the scrub that is running
        #[arg(long, group = "mode")]
        stop: bool,
        /// Where nothing proves which mirror is wrong, copy this one over the others
        #[arg(long, group = "mode", value_name = "MEMBER", value_delimiter = ',')]
        trust: Vec<String>,
        /// Where nothing proves which member is wrong, work this one out from the others
        #[arg(long, group = "mode", value_name = "MEMBER", value_delimiter = ',')]
        distrust: Vec<String>,
        /// Where nothing proves which member is wrong, make the parity again from the data
        #[arg(long, group = "mode")]
        trust_data: bool,
        #[command(flatten)]
        format: Format,
    },
}

pub(super) fn run(remote: &Remote, command: Command) -> Result<(), Failure> {
    let (arrays, format) = match command {
        Command::Status { array, format } => (
            remote.call("raid_status", StatusParams { array }, Some(super::remote::QUERY_TIMEOUT)),
            format,
        ),
        Command::Fail { array, member, format } => {
            (remote.call("raid_fail", FailParams { array, member }, None), format)
        }
        Command::Add { array, member, force, format } => {
            (remote.call("raid_add", AddParams { array, member, force }, None), format)
        }
        Command::Scrub { array, check, stop, trust, distrust, trust_data, format } => {
            let params = ScrubParams { array, check, stop, trust, distrust, trust_data };
            (remote.call("raid_scrub", params, None), format)
        }
    };
    let arrays: BTreeMap<String, Json> = arrays?;
    if format.json {
        return print(&format!("{:#}\n", serde_json::json!(arrays)));
    }
    if arrays.is_empty() {
        return print("no arrays\n");
    }
    print(&paragraphs(arrays.iter().map(|(name, array)| match ArrayReport::deserialize(array) {
        Ok(array) => describe(name, &array),
        Err(_) => printable(format!("{name}: failed: {}", or_dash(array["error"].as_str()))) + "\n",
    })))
}

fn describe(name: &str, array: &ArrayReport) -> String {
    let ArrayReport { level, health, active, slots, local_accesses, remote_accesses, .. } = array;
    let (size, stripe) = (Size(array.size), Size(array.stripe));
    let path = if array.direct { "on mappings" } else { "through bdevs" };
    let mut lines = vec![format!(
        "{name}: {health}, {active} of {slots} members active; {level}, {size}, stripe {stripe}, {path}"
    )];
    lines.extend(array.error.iter().map(|why| format!("stopped, as {why}")));
    lines.extend(array.waits_for.iter().map(|why| format!("waiting, as {why}")));
    lines.extend(array.flush_error.iter().map(|why| format!("flushes fail: {why}")));
    lines.extend(array.write_quorum.map(|quorum| format!("write quorum: {quorum}")));
    let behind = array.members.iter().filter(|member| member.backlog_bytes > 0);
    lines
        .extend(behind.map(|it| format!("{} lacks {}", it.name, Size(it.backlog_bytes).rounded())));
    lines.extend(array.progress.iter().map(progress));
    lines.extend(array.scrub.iter().map(|ScrubReport { running, mismatched, corrected, unreadable, .. }| {
        let when = if *running { "scrub so far" } else { "last scrub" };
        format!("{when}: {mismatched} rows mismatched, {corrected} corrected, {unreadable} unreadable")
    }));
    lines.extend(array.mismatches.iter().map(|it| {
        let MismatchReport { offset, length, member_offset, member_length, .. } = it;
        let members = it.members.join(", ");
        format!("mismatch: {length} bytes at {offset}; on {members}, {member_length} bytes at {member_offset}")
    }));
    if local_accesses + remote_accesses > 0 {
        lines.push(format!("NUMA: {local_accesses} local and {remote_accesses} remote accesses"));
    }
    let members = array.members.iter().map(|member| {
        [
            member.name.clone(),
            or_dash(member.slot),
            member.state.clone(),
            or_dash(member.node),
            member.read_errors.to_string(),
            member.repaired.to_string(),
            or_dash(member.note.as_ref()),
        ]
    });
    let lines: String = lines.iter().map(|line| printable(line) + "\n").collect();
    lines + &table(["MEMBER", "SLOT", "STATE", "NODE", "READ_ERRORS", "REPAIRED", "NOTE"], members)
}

fn progress(
    ProgressReport { task, done_bytes, total_bytes, seconds_left, error }: &ProgressReport,
) -> String {
    let percent = 100.0 * *done_bytes as f64 / (*total_bytes).max(1) as f64;
    let outlook = match (error, seconds_left.map(Duration::from_secs)) {
        (Some(why), _) => format!("waiting, as {why}"),
        (None, Some(time)) => format!("{} left", humantime::format_duration(time)),
        (None, None) => "starting".to_owned(),
    };
    format!("{task}: {percent:.1}% of {}, {outlook}", Size(*total_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_has_a_share_and_a_time_left() {
        let (task, seconds_left) = ("rebuild".into(), Some(125));
        let report = ProgressReport {
            task,
            done_bytes: 1 << 27,
            total_bytes: 1 << 30,
            seconds_left,
            error: None,
        };
        assert_eq!(progress(&report), "rebuild: 12.5% of 1GiB, 2m 5s left");
    }
}
