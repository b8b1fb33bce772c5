//! Why an array cannot be opened or changed.

use std::io;

use bdev::IoError;

use crate::{Level, MemberState};

/// Why an array cannot be opened or changed. Nothing was lost.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("{level} takes {} to 32 members, not {count}", least_of(*level, *least))]
    #[non_exhaustive]
    MemberCount { level: Level, least: usize, count: usize },
    #[error("a stripe of {0} bytes is not supported; use a power of two from 4KiB to 2MiB")]
    Stripe(u64),
    #[error("{member:?} is listed twice; give each member once")]
    Repeated { member: String },
    #[error("{member:?} cannot be a member: {why}")]
    #[non_exhaustive]
    Unfit { member: String, why: String },
    #[error("{member:?} is not blank: {holds}; use another device, or force to destroy that")]
    #[non_exhaustive]
    NotBlank { member: String, holds: String },
    #[error(
        "a new array needs all its members, and {member:?} is missing: {why}; \
         if the array exists, check the members' paths"
    )]
    #[non_exhaustive]
    Incomplete { member: String, why: String },
    #[error(
        "no member holds the array, which is known to exist, so it is not made afresh; \
         bring its members back, or delete the array and create it again"
    )]
    Vanished,
    #[error(
        "{one:?} and {other:?} hold different arrays, and either could be meant; check the paths"
    )]
    #[non_exhaustive]
    Mixed { one: String, other: String },
    #[error(
        "no member holds this array, {wanted:032x}, and {member:?} holds another, {held:032x}; \
         check the members' paths, or delete the array and create it again to use that one"
    )]
    #[non_exhaustive]
    Another { member: String, held: u128, wanted: u128 },
    #[error("the members hold an array with {actual}, not {wanted}; an array cannot be reshaped")]
    #[non_exhaustive]
    Differs { actual: String, wanted: String },
    #[error(
        "too few members are up to date for {level} to have all its data: {members}; \
         bring back one that was in service last"
    )]
    #[non_exhaustive]
    TooFew { level: Level, members: String },
    #[error(
        "{one:?} and {other:?} have diverged: each was in service without the other, and may hold \
         writes that the other lacks; start the array without the one to give up, then add that \
         one by force"
    )]
    #[non_exhaustive]
    Diverged { one: String, other: String },
    #[error(
        "with a write quorum of {quorum}, the replicas that are absent may hold acknowledged \
         writes that the rest lack: {members}; bring back {more} more, or exclude all that are \
         absent or blank to give up such writes"
    )]
    #[non_exhaustive]
    MayLackWrites { quorum: usize, more: usize, members: String },
    #[error(
        "member {slot} is in service, and no bdev that is still listed holds it: {members}; keep \
         its bdev listed, and name it in `exclude` too if the array is to start without it"
    )]
    #[non_exhaustive]
    Delisted { slot: usize, members: String },
    #[error("the array cannot have that write quorum: {0}")]
    Quorum(String),
    #[error("without {member:?} writes would have no quorum; lower it, or wait for another member")]
    #[non_exhaustive]
    InQuorum { member: String },
    #[error("the array cannot reach its last current member; try again when that member is back")]
    CutOff,
    #[error("{one:?} and {other:?} are copies of the same member; leave one out")]
    #[non_exhaustive]
    Twins { one: String, other: String },
    #[error(
        "{member:?} was written by a later release, with features unknown to this one; upgrade"
    )]
    #[non_exhaustive]
    TooNew { member: String },
    #[error("the array has no member {member:?}; it has {members}")]
    #[non_exhaustive]
    NoSuchMember { member: String, members: String },
    #[error("{member:?} is in service already")]
    #[non_exhaustive]
    InService { member: String },
    #[error("{member:?} is {state}, not in service")]
    #[non_exhaustive]
    NotInService { member: String, state: MemberState },
    #[error("a degraded array cannot be scrubbed; let it rebuild first")]
    Degraded,
    #[error("without {member:?} the array would lose data; add a member and let it rebuild first")]
    #[non_exhaustive]
    Indispensable { member: String },
    #[error("{level} has no redundancy to {action}")]
    #[non_exhaustive]
    NotRedundant { level: Level, action: &'static str },
    #[error("the array cannot be mapped: {0}")]
    Unmappable(String),
    #[error("the array has stopped, as {0}; correct that, then open it again")]
    Stopped(String),
    #[error("cannot {action} {member:?}: {cause}; check that device")]
    #[non_exhaustive]
    Member { action: &'static str, member: String, cause: IoError },
    #[error("the array waits for members that it cannot do without, as {0}; try again later")]
    Io(#[from] IoError),
    #[error("a scrub cannot use that choice of members: {0}")]
    Trust(String),
    #[error(
        "the members that are there are older than this host last saw the array: {members}; bring \
         back one that was in service last, or adopt these to give up the later writes"
    )]
    #[non_exhaustive]
    Outdated { members: String },
    #[error("{member:?} {cause}")]
    #[non_exhaustive]
    Lease { member: String, cause: lease::Error },
    #[error("the host refused the array a thread or memory: {0}")]
    Host(#[from] io::Error),
}

fn least_of(level: Level, least: usize) -> String {
    if level == Level::Raid10 { format!("an even number of {least}") } else { least.to_string() }
}
