//! Whether the replicas that are there can start, perhaps on another host than before.

use super::assemble::{Assembled, describe};
use super::freshest::{distrust, shortfall};
use super::last_primary::LastPrimary;
use crate::format::superblock::Label;
use crate::format::table::{Condition, RUN, Table};
use crate::geometry::{Mask, each};
use crate::shared::{ListedMember, MemberRole};
use crate::{ArrayOptions, Error, Member, Quorum};

/// A start that gives up absent replicas skips this many commits, to outrank whatever they have
/// done.
pub(crate) const TAKEOVER_JUMP: u64 = RUN << 16;

impl Assembled {
    /// Refuses a start in which an acknowledged write may be missing, unless that was asked for.
    pub(super) fn check_replicas(
        &mut self,
        options: &ArrayOptions,
        members: &[Member],
        (chosen, present): (&Table, Mask),
    ) -> Result<(), Error> {
        let (more, Self { table, member_list, .. }) = (shortfall(chosen, present), self);
        if more == 0
            || LastPrimary::load(options.last_primary.as_ref()).proves_current(chosen, present)
        {
            return Ok(());
        }
        let absent = table.geometry.all() & !present;
        let excluded = members.iter().chain(&options.spares).filter(|it| it.is_excluded).count();
        let is_out =
            |it: &&ListedMember| matches!(it.role, MemberRole::Missing | MemberRole::Away(_));
        if excluded < (absent.count_ones() as usize).max(member_list.iter().filter(is_out).count())
        {
            let (quorum, members) = (chosen.quorum.unwrap_or(0), describe(member_list, table));
            return Err(Error::MayLackWrites { quorum, more, members });
        }
        tracing::warn!("array {:?} starts without replicas that may be ahead of it", options.name);
        for slot in each(absent) {
            table.take_out(slot, Condition::Failed);
            distrust(table, slot);
        }
        table.commit += TAKEOVER_JUMP;
        table.confirmed = table.commit;
        Ok(())
    }

    /// Applies the quorum in the options, and merges the commits and bitmaps of all replicas.
    pub(super) fn adopt_replicas(
        &mut self,
        options: &ArrayOptions,
        labels: &[&Label],
    ) -> Result<(), Error> {
        let table = &mut self.table;
        let Some(quorum) = options.quorum.or(table.quorum.map(Quorum::new)) else {
            return Ok(());
        };
        quorum.check(options.level, table.slots.len(), options.atomic_sectors)?;
        table.quorum = Some(quorum.members);
        for label in labels {
            table.commit = table.commit.max(label.table.commit);
            table.changed.merge(&label.table.changed);
        }
        Ok(())
    }
}
