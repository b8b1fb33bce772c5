//! Commits: the only writer of superblocks in a running array.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bdev::{IoError, Op};

use super::history::History;
use super::witness::Witness;
use crate::desk::buffer::Buffer;
use crate::desk::ports::{Outcome, Ports, Stake};
use crate::format::superblock::{self, SIZE};
use crate::format::table::{RUN, Table};
use crate::geometry::each;
use crate::shared::{Failures, RETRY_INTERVAL, Shared, Viewer};

pub(super) struct Scribe {
    ports: Ports,
    buffer: Buffer,
    shared: Arc<Shared>,
    viewer: Viewer,
    witness: Witness,
    history: History,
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
    pub(super) fn new(
        shared: &Arc<Shared>,
        ports: Ports,
        witness: Witness,
        history: History,
    ) -> io::Result<Self> {
        let buffer = Buffer::new(shared.geometry.members() * SIZE)?;
        let (ports, viewer) =
            (ports.for_replicas(shared.replicas.is_some()), Viewer::new(shared, None));
        let shared = shared.clone();
        Ok(Self {
            ports,
            buffer,
            shared,
            viewer,
            witness,
            history,
            is_first: true,
            has_flushed: false,
        })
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
            if shared.state().is_contested {
                self.stall(Some(IoError::Unavailable)).await;
                continue;
            }
            // Who is in service goes into both copies, so that losing one cannot undo it. That
            // also sets a member of this run apart from a copy made before it.
            if is_gate && self.commit().await.is_none() {
                continue;
            }
            if let Some(table) = self.commit().await {
                self.viewer.refresh();
                let cache_epoch = shared.state().cache_epoch;
                self.history.note(&table, &self.viewer.view, cache_epoch, is_gate);
                let noted = self.witness.note(&table, self.viewer.view.local);
                let mut state = shared.state();
                if let Err(error) = noted {
                    shared.stop(&mut state, format!("it cannot empty its witness: {error}"));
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
                (true, Some(_)) if state.continues_run => last + 2,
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

    /// After a transient error of a member that stays, this pauses before the next attempt.
    async fn complete(&mut self, what: &str) -> Option<()> {
        let (mut succeeded, mut failures) = (true, Failures::new(&self.shared, what));
        let report = |outcome: Outcome<'_>| {
            if let Err(error) = outcome.result {
                failures.add(&outcome, error);
                succeeded = false;
                // The same copy is written again, since it may be torn.
                outcome.device.next_copy.fetch_xor((outcome.op == Op::Write).into(), Relaxed);
            }
        };
        if self.ports.gather(&mut self.viewer, Stake::Writes, report).await != 0 {
            succeeded = false;
            if let Err(error) = self.buffer.relocate() {
                self.shared.stop(&mut self.shared.state(), format!("it has no memory: {error}"));
            }
        }
        self.stall(failures.resolve().err()).await;
        succeeded.then_some(())
    }

    async fn stall(&self, stall: Option<IoError>) {
        self.shared.set_stall(|state| &mut state.commit_stall, stall);
        if stall.is_some() {
            self.ports.new_timer().sleep(RETRY_INTERVAL).await;
        }
    }
}
