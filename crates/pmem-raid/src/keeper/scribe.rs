//! Commits: the only writer of superblocks in a running array.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bdev::Op;

use super::witness::Witness;
use crate::desk::buffer::Buffer;
use crate::desk::ports::{Outcome, Ports, Stake};
use crate::format::superblock::{self, SIZE};
use crate::format::table::{RUN, Table};
use crate::geometry::each;
use crate::shared::{Shared, Viewer};

pub(super) struct Scribe {
    ports: Ports,
    buffer: Buffer,
    shared: Arc<Shared>,
    viewer: Viewer,
    witness: Witness,
    is_first: bool,
    has_flushed: bool,
}

/// Submits `table` to its members in service, over the older copy on each.
pub(super) fn submit(ports: &mut Ports, buffer: &mut Buffer, table: &Table) {
    for member in each(table.in_service()) {
        let range = member * SIZE..(member + 1) * SIZE;
        superblock::encode(table, member, &mut buffer[range.clone()]);
        let copy = ports.device(member).map_or(0, |device| device.next_copy.fetch_xor(1, Relaxed));
        ports.transfer(member, (Op::Write, (copy * SIZE) as u64), buffer, range);
    }
}

impl Scribe {
    pub(super) fn new(shared: &Arc<Shared>, ports: Ports, witness: Witness) -> io::Result<Self> {
        let buffer = Buffer::new(shared.geometry.members() * SIZE)?;
        let (ports, viewer) =
            (ports.for_replicas(shared.replicas.is_some()), Viewer::new(shared, None));
        let shared = shared.clone();
        Ok(Self { ports, buffer, shared, viewer, witness, is_first: true, has_flushed: false })
    }

    /// Never ends.
    pub(super) async fn serve(mut self) {
        let shared = self.shared.clone();
        loop {
            let due = shared.until(|state| {
                let is_due =
                    state.asked > state.written && state.stopped.is_none() && !state.is_cut_off;
                is_due.then_some((state.asked, state.written < state.gate))
            });
            let (ticket, is_gate) = due.await;
            // Who is in service goes into both copies, so that losing one cannot undo it. That
            // also sets a member of this run apart from a copy made before it.
            if is_gate && self.commit().await.is_none() {
                continue;
            }
            if let Some(table) = self.commit().await {
                let noted = self.witness.note(&table, self.viewer.view.local);
                let mut state = shared.state();
                if let Err(error) = noted {
                    shared.stop(&mut state, format!("it cannot write its witness: {error}"));
                }
                (state.written, state.changed) = (ticket, table.changed);
                shared.publish(&mut state);
            }
            self.viewer.refresh();
        }
    }

    /// Returns what it wrote, unless a member failed.
    async fn commit(&mut self) -> Option<Table> {
        let table = {
            let mut state = self.shared.state();
            let last = state.table.commit;
            state.table.commit = match (std::mem::take(&mut self.is_first), state.table.quorum) {
                (false, _) => last + 1,
                // A member that is missing may have one more than the last that we know of.
                (true, None) => last + 2,
                (true, Some(_)) => (last + 1).next_multiple_of(RUN),
            };
            if state.is_whole() {
                state.table.changed.clear();
                state.changed.clear();
            }
            self.ports.follow(&state.view);
            state.table.clone()
        };
        if !self.has_flushed {
            // What was read at the start may have come from a cache that a killed daemon left.
            self.ports.flush(table.in_service());
            self.complete("a flush").await?;
            self.has_flushed = true;
        }
        submit(&mut self.ports, &mut self.buffer, &table);
        self.complete("a write of its superblock").await?;
        let mut state = self.shared.state();
        for member in each(table.in_service()) {
            let slot = &mut state.table.slots[member];
            slot.seen = slot.seen.max(table.commit);
        }
        if table.quorum.is_some_and(|quorum| table.in_service().count_ones() as usize >= quorum) {
            state.table.confirmed = table.commit;
        }
        Some(table)
    }

    async fn complete(&mut self, what: &str) -> Option<()> {
        let mut succeeded = true;
        let report = |outcome: Outcome<'_>| {
            if let Err(error) = outcome.result {
                self.shared.fail_request(outcome.device, what, error);
                succeeded = false;
            }
        };
        if self.ports.gather(&mut self.viewer, Stake::Writes, report).await != 0 {
            succeeded = false;
            if let Err(error) = self.buffer.relocate() {
                self.shared.stop(&mut self.shared.state(), format!("it has no memory: {error}"));
            }
        }
        succeeded.then_some(())
    }
}
