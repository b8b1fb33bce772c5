//! An array's errors, with the daemon's own commands as their remedies.

use crate::ContextExt;
use pmem_raid::Error;

use super::RaidSpec;
use crate::Context;
use engine::topology::Problem;

pub(super) fn problem(error: Error) -> Problem {
    match error {
        Error::NotBlank { member, holds, .. } => Problem::new(
            format_args!("{member:?} is not blank: {holds}"),
            "check its path, or use a blank bdev",
        ),
        Error::Diverged { one, other, .. } => Problem::new(
            format_args!(
                "{one:?} and {other:?} have diverged: each was in service without the other, and \
                 may hold writes that the other lacks"
            ),
            "copy both, then start the array with only one of them, by naming the other in `exclude`",
        ),
        Error::Outdated { members, .. } => Problem::new(
            format_args!("its members are older than this host last saw the array: {members}"),
            "bring back those that were in service last, or give --adopt with the array's name to \
             serve these as they are",
        ),
        Error::Another { member, held, wanted, .. } => Problem::new(
            format_args!(
                "no member holds this array, {wanted:032x}, and {member:?} holds another, {held:032x}"
            ),
            "check the members' paths, or give --adopt with the array's name to serve that one",
        ),
        Error::Vanished => Problem::new(
            "no member holds the array, which is known to exist, so it is not made afresh",
            "bring its members back",
        ),
        other => Problem::from_error(other),
    }
}

impl RaidSpec {
    /// Why the array cannot start. The daemon tries again if that may pass by itself.
    pub(super) fn refusal(&self, cx: &Context, error: Error) -> Problem {
        let mut bases = self.bases().filter(|(_, name)| self.wants(name.as_str()));
        let may_pass = match &error {
            Error::Io(_) | Error::Lease { .. } | Error::CutOff => true,
            Error::Vanished
            | Error::Another { .. }
            | Error::Outdated { .. }
            | Error::TooFew { .. }
            | Error::MayLackWrites { .. } => {
                bases.any(|(_, name)| cx.bdev(name).is_ok_and(|bdev| bdev.is_remote()))
            }
            _ => false,
        };
        Problem { may_pass, ..problem(error).under("members") }
    }
}
