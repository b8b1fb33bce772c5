//! `raid status`, `fail`, `add` and `scrub`.

use std::time::Duration;

use clap::Subcommand;
use control_api::methods::raid as api;
use control_api::methods::raid::{
    AddParams, ArrayEntry, Arrays, FailParams, ScrubParams, StatusParams,
};
use control_api::status::{ArrayStatus, Mismatch, ScrubStatus, TaskProgress};
use control_api::text::printable;
use engine::topology::size::Size;

use super::args::Format;
use super::job::{self, Detach};
use super::remote::Remote;
use super::tables::{or_dash, paragraphs, table};
use super::{Failure, print};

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
        detach: Detach,
        #[command(flatten)]
        format: Format,
    },
    /// Read and compare everything, and repair what is proven wrong
    Scrub {
        /// The array
        array: String,
        /// Count the rows that disagree, and leave them so
        #[arg(long, group = "mode")]
        check: bool,
        /// End the scrub that is running
        #[arg(long, group = "mode")]
        stop: bool,
        /// Where nothing proves which mirror is wrong, copy this mirror over the others
        #[arg(long, group = "mode", value_name = "MEMBER", value_delimiter = ',')]
        trust: Vec<String>,
        /// Where nothing proves which member is wrong, work this member out from the others
        #[arg(long, group = "mode", value_name = "MEMBER", value_delimiter = ',')]
        distrust: Vec<String>,
        /// Where nothing proves which member is wrong, make the parity again from the data
        #[arg(long, group = "mode")]
        trust_data: bool,
        #[command(flatten)]
        detach: Detach,
        #[command(flatten)]
        format: Format,
    },
}

pub(super) fn run(remote: &Remote, command: Command) -> Result<(), Failure> {
    let (arrays, format) = match command {
        Command::Status { array, format } => {
            (remote.query(api::STATUS, StatusParams { array })?, format)
        }
        Command::Fail { array, member, format } => {
            (remote.call(api::FAIL, FailParams { array, member })?, format)
        }
        Command::Add { array, member, force, detach, format } => {
            let arrays = remote.call(api::ADD, AddParams { array, member, force })?;
            (after_job(remote, arrays, detach)?, format)
        }
        Command::Scrub { array, check, stop, trust, distrust, trust_data, detach, format } => {
            let params = ScrubParams { array, check, stop, trust, distrust, trust_data };
            (after_job(remote, remote.call(api::SCRUB, params)?, detach)?, format)
        }
    };
    if format.json {
        return print(&format!("{:#}\n", serde_json::json!(arrays)));
    }
    if arrays.is_empty() {
        return print("no arrays\n");
    }
    print(&paragraphs(arrays.iter().map(|(name, entry)| match entry {
        ArrayEntry::Running(array) => describe(name, array),
        ArrayEntry::Failed { error, .. } => printable(format!("{name}: failed: {error}")) + "\n",
    })))
}

/// Waits for the job that a call has started, unless told not to. Returns the array as it is then.
fn after_job(remote: &Remote, arrays: Arrays, flag: Detach) -> Result<Arrays, Failure> {
    let Some((name, ArrayEntry::Running(array))) = arrays.first_key_value() else {
        return Ok(arrays);
    };
    let Some(id) = array.job.filter(|_| !flag.detach) else { return Ok(arrays) };
    job::follow(remote, id)?;
    Ok(remote.query(api::STATUS, StatusParams { array: Some(name.clone()) })?)
}

fn describe(name: &str, array: &ArrayStatus) -> String {
    let ArrayStatus { level, health, active, slots, local_accesses, remote_accesses, .. } = array;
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
    lines.extend(array.job.map(|id| format!("job {id} has started")));
    lines.extend(array.scrub.iter().map(|ScrubStatus { running, mismatched, corrected, unreadable, .. }| {
        let when = if *running { "scrub so far" } else { "last scrub" };
        format!("{when}: {mismatched} rows mismatched, {corrected} corrected, {unreadable} unreadable")
    }));
    lines.extend(array.mismatches.iter().map(|it| {
        let Mismatch { offset, length, member_offset, member_length, .. } = it;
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
    TaskProgress { task, done_bytes, total_bytes, seconds_left, error }: &TaskProgress,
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
        let report = TaskProgress {
            task,
            done_bytes: 1 << 27,
            total_bytes: 1 << 30,
            seconds_left,
            error: None,
        };
        assert_eq!(progress(&report), "rebuild: 12.5% of 1GiB, 2m 5s left");
    }
}
