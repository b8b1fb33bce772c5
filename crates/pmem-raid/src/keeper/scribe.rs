//! Commits: the only writer of superblocks in a running array.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bdev::Op;

use crate::desk::buffer::Buffer;
use crate::desk::ports::{Outcome, Ports};
use crate::format::superblock::{self, SIZE};
use crate::format::table::Table;
use crate::geometry::each;
use crate::shared::Shared;

pub(super) struct Scribe {
    ports: Ports,
    buffer: Buffer,
    shared: Arc<Shared>,
    is_first: bool,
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
    pub(super) fn new(shared: &Arc<Shared>, ports: Ports) -> io::Result<Self> {
        let buffer = Buffer::new(shared.geometry.members() * SIZE)?;
        Ok(Self { ports, buffer, shared: shared.clone(), is_first: true })
    }

    /// Never ends.
    pub(super) async fn serve(mut self) {
        let shared = self.shared.clone();
        loop {
            let due = shared.until(|state| {
                let is_due = state.asked > state.written && state.stopped.is_none();
                is_due.then_some((state.asked, state.written < state.gate))
            });
            let (ticket, is_gate) = due.await;
            // Who is in service goes into both copies, so that losing one cannot undo it. That
            // also sets a member of this run apart from a copy made before it.
            if is_gate && self.commit().await.is_none() {
                continue;
            }
            if let Some(table) = self.commit().await {
                let mut state = shared.state();
                (state.written, state.changed) = (ticket, table.changed);
                shared.publish(&mut state);
            }
        }
    }

    /// Returns what it wrote, unless a member failed.
    async fn commit(&mut self) -> Option<Table> {
        let table = {
            let mut state = self.shared.state();
            // A member that is missing may have one more than the last that we know of.
            state.table.commit += if self.is_first { 2 } else { 1 };
            if state.is_whole() {
                state.table.changed.clear();
                state.changed.clear();
            }
            self.ports.follow(&state.view);
            state.table.clone()
        };
        if std::mem::take(&mut self.is_first) {
            // What was read at the start may have come from a cache that a killed daemon left.
            self.ports.flush(table.in_service());
            self.complete("a flush").await?;
        }
        submit(&mut self.ports, &mut self.buffer, &table);
        self.complete("a write of its superblock").await?;
        let mut state = self.shared.state();
        for member in each(table.in_service()) {
            let slot = &mut state.table.slots[member];
            slot.seen = slot.seen.max(table.commit);
        }
        Some(table)
    }

    async fn complete(&mut self, what: &str) -> Option<()> {
        let mut succeeded = true;
        let report = |outcome: Outcome<'_>| {
            if let Err(error) = outcome.result {
                self.shared.fail(outcome.device, &format!("{what} failed: {error}"));
                succeeded = false;
            }
        };
        self.ports.drain(report).await;
        succeeded.then_some(())
    }
}
