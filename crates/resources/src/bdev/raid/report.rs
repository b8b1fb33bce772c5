//! An array in `status` and `raid status`.

use control_api::status::{ArrayStatus, ScrubStatus, TaskProgress};
use control_api::status::{MemberStatus, Mismatch};
use pmem_raid::{Array, Health, Level, MemberState};

fn mismatch(mismatch: &pmem_raid::Mismatch, members: &[pmem_raid::MemberStatus]) -> Mismatch {
    let pmem_raid::Mismatch { bytes, member_bytes, slots, .. } = mismatch;
    let has_part =
        |it: &&pmem_raid::MemberStatus| it.slot.is_some_and(|slot| slots.contains(&slot));
    Mismatch {
        offset: bytes.start,
        length: bytes.end - bytes.start,
        members: members.iter().filter(has_part).map(|it| it.name.clone()).collect(),
        member_offset: member_bytes.start,
        member_length: member_bytes.end - member_bytes.start,
    }
}

pub(super) fn status(array: &Array) -> ArrayStatus {
    let status = array.status();
    let mismatches = status.mismatches.iter().map(|it| mismatch(it, &status.members));
    let mismatches = mismatches.collect();
    let members = status.members.into_iter().map(|member| MemberStatus {
        name: member.name,
        state: member.state.to_string(),
        note: member.note,
        slot: member.slot,
        node: member.node,
        read_errors: member.read_errors,
        repaired: member.repaired,
        backlog_bytes: member.backlog,
    });
    ArrayStatus {
        job: None,
        id: format!("{:032x}", array.id()),
        level: status.level.to_string(),
        size: bdev::Bdev::info(array).size(),
        stripe: status.stripe,
        health: status.health.to_string(),
        error: status.problem,
        waits_for: status.waits_for.map(|error| error.to_string()),
        flush_error: status
            .flush_failure
            .filter(|_| !status.is_loss_inherited)
            .map(|error| error.to_string()),
        mismatches,
        slots: status.slots,
        active: status.active,
        write_quorum: status.write_quorum,
        direct: status.direct,
        members: members.collect(),
        progress: status.progress.map(|progress| TaskProgress {
            task: progress.task.to_string(),
            done_bytes: progress.done,
            total_bytes: progress.total,
            seconds_left: progress.time_left.map(|time| time.as_secs().saturating_add(1)),
            error: progress.problem,
        }),
        scrub: status.scrub.map(|scrub| ScrubStatus {
            running: scrub.running,
            scanned_bytes: scrub.scanned,
            mismatched: scrub.mismatched,
            corrected: scrub.corrected,
            unreadable: scrub.unreadable,
        }),
        rebuilt_bytes: status.rebuilt,
        local_accesses: status.local_accesses,
        remote_accesses: status.remote_accesses,
    }
}

pub(super) fn warnings(array: &ArrayStatus) -> Vec<String> {
    let ArrayStatus { active, slots, health, .. } = array;
    let stopped = array
        .error
        .iter()
        .map(|why| format!("it has stopped, as {why}; correct that, then `set raid NAME --force`"));
    let mut lines: Vec<_> = stopped.collect();
    lines.extend(array.waits_for.iter().filter(|_| array.flush_error.is_none()).map(|why| {
        format!("requests wait, as {why}; it goes on by itself once its members work again")
    }));
    lines.extend(array.flush_error.iter().map(|why| {
            format!("every flush fails, as a member has lost writes ({why}); check the guest's data, then `set raid NAME --force`")
        }));
    if active < slots {
        lines.push(format!("{health}, with {active} of {slots} members active; see `raid status`"));
    }
    if *health == Health::BelowQuorum.to_string() {
        let remedy = "bring a replica back, or lower write_quorum";
        lines.push(format!("writes have no quorum, so they wait; {remedy}"));
    }
    let is_out = |member: &&MemberStatus| {
        use MemberState::{Failed, Foreign, Lagging, Missing, Unreachable};
        let states = [Failed, Missing, Foreign, Lagging, Unreachable];
        active < slots && states.iter().any(|state| state.to_string() == member.state)
    };
    lines.extend(array.members.iter().filter(is_out).map(
        |MemberStatus { name, state, note, .. }| {
            format!("{name:?} is {state}: {}", note.as_deref().unwrap_or("no more is known"))
        },
    ));
    let waits = array.progress.iter().filter_map(|progress| progress.error.as_ref());
    lines.extend(waits.map(|why| format!("the rebuild waits, as {why}")));
    if let Some(scrub) =
        array.scrub.as_ref().filter(|s| s.mismatched > s.corrected || s.unreadable > 0)
    {
        lines.push(format!(
            "its scrub left {} rows that disagree and {} that cannot be read; check the data",
            scrub.mismatched.saturating_sub(scrub.corrected),
            scrub.unreadable
        ));
    }
    if let Some(first) = array.mismatches.first() {
        let has_parity =
            [Level::Raid5, Level::Raid6].iter().any(|it| it.to_string() == array.level);
        let flags = if has_parity { "--trust-data or --distrust MEMBER" } else { "--trust MEMBER" };
        lines.push(format!(
            "its members disagree in {} ranges, the first at byte {}; `raid status` lists them. \
                 Find out which copy is right, then run `raid scrub` with {flags}",
            array.mismatches.len(),
            first.offset
        ));
    }
    lines
}
