//! What a new array may overwrite.

use crate::ContextExt;
use lvol::Contents;
use pmem_raid::Error;

use super::{RaidSpec, problem};
use crate::Context;
use engine::topology::Problem;

impl RaidSpec {
    /// Whether the members may be wiped. `--force` does not reach a pool, nor a member that cannot
    /// be examined for one.
    pub(super) fn may_wipe(&self, cx: &Context) -> Result<bool, Problem> {
        if cx.options.erase || !cx.options.force {
            return Ok(cx.options.erase);
        }
        let mut are_examined = true;
        for (key, name) in self.devices().filter(|(_, name)| self.wants(name.as_str())) {
            let bdev = cx.bdev(name).ok().filter(|bdev| bdev.is_reachable());
            match bdev.map(|bdev| lvol::probe(&*bdev)) {
                Some(Ok(Contents::Pool(_))) => {
                    let cause =
                        format!("{:?} holds a pool, which is left untouched", name.as_str());
                    let remedy = "check its path, or use a blank bdev";
                    return Err(Problem::new(cause, remedy).under(key));
                }
                probed => are_examined &= matches!(probed, Some(Ok(_))),
            }
        }
        Ok(are_examined)
    }

    /// Refuses members that are running, and hold data that a start would not overwrite.
    pub(super) fn check_contents(&self, cx: &Context) -> Result<(), Problem> {
        if cx.options.is_known || cx.options.erase || cx.options.force {
            return self.may_wipe(cx).map(drop);
        }
        for (_, name) in self.devices() {
            if cx.bdev(name).is_ok_and(|bdev| !bdev.is_remote())
                && let Err(error @ Error::NotBlank { .. }) = self.member(cx, name).check_blank()
            {
                return Err(problem(error).under("members"));
            }
        }
        Ok(())
    }
}
