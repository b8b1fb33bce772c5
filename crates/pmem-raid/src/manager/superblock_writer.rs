//! The task that commits. It is the only writer of superblocks in a running array.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bdev::{IoError, Op};

use super::history::History;
use super::last_primary::LastPrimary;
use crate::format::superblock::{self, SIZE};
use crate::format::table::{RUN, Table};
use crate::geometry::each;
use crate::shared::{CachedView, Failures, RETRY_INTERVAL, Shared};
use crate::stripe::buffer::Buffer;
use crate::stripe::member_io::{MemberChannels, Outcome, WaitKind};

pub(super) struct SuperblockWriter {
    channels: MemberChannels,
    buffer: Buffer,
    shared: Arc<Shared>,
    cached: CachedView,
    last_primary: LastPrimary,
    history: History,
    is_first: bool,
    has_flushed: bool,
}

/// Submits `table` to its members in service, over the older copy on each.
pub(super) fn submit(channels: &mut MemberChannels, buffer: &mut Buffer, table: &Table) {
    for member in each(table.in_service()) {
        let range = member * SIZE..(member + 1) * SIZE;
        superblock::encode(table, member, &mut buffer[range.clone()]);
        let copy =
            channels.device(member).map_or(0, |device| device.next_copy.fetch_xor(1, Relaxed));
        channels.transfer(member, (Op::Write, (copy * SIZE) as u64), buffer, range);
    }
}

impl SuperblockWriter {
    pub(super) fn new(
        shared: &Arc<Shared>,
        channels: MemberChannels,
        last_primary: LastPrimary,
        history: History,
    ) -> io::Result<Self> {
        let buffer = Buffer::new(shared.geometry.members() * SIZE)?;
        let (channels, cached) =
            (channels.for_replicas(shared.replicas.is_some()), CachedView::new(shared, None));
        let shared = shared.clone();
        Ok(Self {
            channels,
            buffer,
            shared,
            cached,
            last_primary,
            history,
            is_first: true,
            has_flushed: false,
        })
    }

    /// Commits whenever a commit is requested. This never returns.
    pub(super) async fn serve(mut self) {
        let shared = self.shared.clone();
        loop {
            let due = shared.until(|state| {
                let is_due =
                    state.requested > state.written && state.stopped.is_none() && !state.is_cut_off;
                is_due.then_some((state.requested, state.written < state.barrier))
            });
            let (ticket, is_barrier) = due.await;
            if shared.state().is_contested {
                self.stall(Some(IoError::Unavailable)).await;
                continue;
            }
            // A change of membership goes into both copies, so that losing one cannot undo it. That
            // also sets a member of this run apart from a copy made before it.
            if is_barrier && self.commit().await.is_none() {
                continue;
            }
            if let Some(table) = self.commit().await {
                self.cached.refresh();
                let cache_epoch = shared.state().cache_epoch;
                self.history.note(&table, &self.cached.view, cache_epoch, is_barrier);
                let noted = self.last_primary.note(&table, self.cached.view.local);
                let mut state = shared.state();
                if let Err(error) = noted {
                    shared.stop(&mut state, format!("it cannot record its replicas: {error}"));
                }
                (state.written, state.changed) = (ticket, table.changed);
                shared.publish(&mut state);
            }
            self.cached.refresh();
        }
    }

    /// Commits the table once, and returns what it wrote, unless a member failed.
    async fn commit(&mut self) -> Option<Table> {
        let table = {
            let mut state = self.shared.state();
            let last = state.table.commit;
            state.table.commit = match (std::mem::take(&mut self.is_first), state.table.quorum) {
                (false, _) => last + 1,
                // A member that is missing may have a commit one higher than the last that we know
                // of.
                (true, None) => last + 2,
                (true, Some(_)) if state.continues_run => last + 2,
                (true, Some(_)) => (last + 1).next_multiple_of(RUN),
            };
            if state.is_whole() {
                state.table.changed.clear();
                state.changed.clear();
            }
            self.channels.follow(&state.view);
            state.table.clone()
        };
        if !self.has_flushed {
            // What was read at the start may have come from a cache that a killed daemon left.
            self.channels.flush(table.in_service());
            self.complete("a flush").await?;
            self.has_flushed = true;
        }
        submit(&mut self.channels, &mut self.buffer, &table);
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

    /// Waits for the submitted requests, and returns `Some` if all succeeded. After a transient
    /// error of a member that stays in service, it first pauses.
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
        if self.channels.gather(&mut self.cached, WaitKind::Writes, report).await != 0 {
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
            self.channels.new_timer().sleep(RETRY_INTERVAL).await;
        }
    }
}
