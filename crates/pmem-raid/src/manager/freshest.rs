//! Choosing the freshest of the members' superblocks, and classifying each member by it.
//!
//! No write is acknowledged under a table until every member in service in it has that table. So
//! a table that one of those members lacks was never relied on.
//!
//! Replicas start only with a member from every possible quorum, so each run numbers its commits
//! above all that ever reached a quorum, and the table that follows the latest of those is the one
//! to believe.

use crate::format::superblock::Label;
use crate::format::table::{Condition, Table};
use crate::geometry::Mask;

/// How a device with a label of the same array compares with the freshest table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    InService,
    /// The member left, and lacks only what has changed since.
    Behind,
    /// The device shows an earlier state than it had reached, so anything may be missing from it.
    OldCopy,
    /// The member was in service without the others.
    Diverged,
    Replaced,
}

fn serves(table: &Table, id: u64) -> bool {
    table.slot_of(id).is_some_and(|slot| table.slots[slot].condition.is_in_service())
}

/// Whether `peer`, which `label` lists as in service, has gone on without that label's member.
fn is_superseded(label: &Label, peer: &Label) -> bool {
    serves(&label.table, peer.id())
        && label.table.slots.get(peer.slot).is_some_and(|s| peer.table.commit >= s.seen)
        && !serves(&peer.table, label.id())
}

/// The index of the freshest label, or the indexes of two that are equally fresh and disagree.
pub(super) fn freshest(labels: &[&Label]) -> Result<usize, (usize, usize)> {
    let ranks = labels.iter().map(|label| (label.table.confirmed, label.table.commit));
    if let Some(((1.., _), best)) = ranks.zip(0..).max() {
        return Ok(best);
    }
    let rank = |index: usize| {
        let is_credible = !labels.iter().any(|peer| is_superseded(labels[index], peer));
        (is_credible, labels[index].table.commit)
    };
    let best = (0..labels.len()).max_by_key(|&index| rank(index)).unwrap_or(0);
    let team =
        |index: usize| labels[index].table.slots.iter().map(|slot| (slot.id, slot.condition));
    match (0..labels.len()).find(|&other| rank(other) == rank(best) && team(other).ne(team(best))) {
        Some(rival) => Err((rival, best)),
        None => Ok(best),
    }
}

/// How many replicas besides those `present` it takes to be sure of the latest table. Replicas that
/// the table lists as out of service count too: they may never have learnt that they are out.
pub(super) fn shortfall(table: &Table, present: Mask) -> usize {
    let absent = table.geometry.all() & !present;
    table.quorum.map_or(0, |quorum| (absent.count_ones() as usize + 1).saturating_sub(quorum))
}

pub(super) fn classify(table: &Table, label: &Label) -> Freshness {
    if label.table.confirmed > table.commit {
        return Freshness::Diverged;
    }
    let Some(slot) = table.slots.get(label.slot).filter(|slot| slot.id == label.id()) else {
        return Freshness::Replaced;
    };
    if label.is_old || label.table.commit < slot.seen || label.table.geometry != table.geometry {
        return Freshness::OldCopy;
    }
    if slot.condition.is_in_service() {
        return Freshness::InService;
    }
    if label.table.quorum.is_some() {
        return Freshness::Behind;
    }
    // A later commit on this member was merely cut short if it lists a member that stayed with us.
    let stayed = table.slots.iter().any(|other| {
        let outlasted = other.condition.is_in_service() || other.left > slot.left;
        other.id != slot.id && outlasted && serves(&label.table, other.id)
    });
    if label.table.commit > slot.left && !stayed { Freshness::Diverged } else { Freshness::Behind }
}

/// Takes the member in `slot` out of service, as one that has to be rebuilt whole.
pub(super) fn distrust(table: &mut Table, slot: usize) {
    if table.slots[slot].condition != Condition::Failed {
        table.take_out(slot, Condition::Missing);
    }
    table.slots[slot].trusted = 0;
}
