//! Preparing a new connection for requests. The reconnector checks that the disk is still ours, and
//! makes the unflushed changes again.

use std::io;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::Shared;
use super::handshake::{BlockingStream, ExportParams, not_nbd};
use super::history::{Change, Neighbours, ProbeResults, Verdict};
use crate::Error;
use crate::wire::{Order, SimpleReply, can, command, errno, magic};

/// The requests in flight. Their headers, and the replies to changes, fit in any socket's buffer.
const DEPTH: usize = 32;

/// How long a reply is waited for. Another connection would only bring a slow server the same work.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

/// How a connection can be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resumed {
    Fully,
    /// The server has no space for the unflushed changes.
    WithoutSpace,
    /// The disk is not ours.
    Not(Verdict),
}

pub(super) struct Resume<'a> {
    pub(super) shared: &'a Shared,
    pub(super) peer: &'a mut BlockingStream,
    pub(super) params: ExportParams,
}

fn unsaved(error: io::Error) -> Error {
    let cause = format!("cannot remove the saved copy of its unflushed writes: {error}");
    Error::new(cause, "check the state directory")
}

impl Resume<'_> {
    pub(super) fn run(&mut self) -> Result<Resumed, Error> {
        let reads = self.shared.link().history.probes();
        let results = self.probe(reads)?;
        let suspect = self.shared.link().history.samples_if_all_differ(&results);
        if let Some(neighbours) = suspect.as_deref().map(Neighbours::of)
            && neighbours.recognise(&self.probe(neighbours.probes())?)
        {
            self.shared.link().history.refuse_other_disks();
        }
        let mut link = self.shared.link();
        link.forget_given_up();
        match link.history.judge(&results).map_err(unsaved)? {
            Verdict::Same => {}
            verdict => return Ok(Resumed::Not(verdict)),
        }
        let (changes, is_inherited) =
            (link.history.unflushed.changes(), link.history.is_inherited());
        drop(link);
        // With nothing to flush none is counted, or it would stand for those that are waiting.
        let is_needed = is_inherited || !changes.is_empty();
        let error = if is_needed { self.replay(changes)? } else { 0 };
        let mut link = self.shared.link();
        if is_needed {
            link.history.end_replay(error == 0);
        }
        let resumed = match error {
            0 => Resumed::Fully,
            _ if is_inherited => Resumed::Fully,
            errno::NOSPC => Resumed::WithoutSpace,
            _ => {
                let error = io::Error::from_raw_os_error(error.cast_signed());
                let cause = format!("the server cannot store the unflushed writes: {error}");
                return Err(Error::new(cause, "check its storage"));
            }
        };
        link.history.drop_saved().map(|()| resumed).map_err(unsaved)
    }

    fn probe(&mut self, mut reads: Vec<Order>) -> Result<ProbeResults, Error> {
        let mut results = ProbeResults::new();
        let least = u64::from(self.params.least.max(1));
        reads.retain(|it| it.range().end <= self.params.size && it.offset.is_multiple_of(least));
        let reads: Vec<_> = reads.into_iter().map(|order| Change { order, data: vec![] }).collect();
        for batch in reads.chunks(DEPTH) {
            self.exchange(batch, &mut results)?;
        }
        Ok(results)
    }

    /// Returns the server's error number, or 0 once all is durable.
    fn replay(&mut self, changes: Vec<Change>) -> Result<u32, Error> {
        let block = self.shared.shape.info().block_size().bytes();
        let pieces = changes.into_iter().flat_map(|change| change.cut(self.params, block));
        let (discards, writes): (Vec<_>, Vec<_>) =
            pieces.partition(|piece| piece.order.command == command::TRIM);
        let flush =
            self.params.has(can::FLUSH).then(|| Change { order: Order::FLUSH, data: vec![] });
        for batch in writes.chunks(DEPTH).chain(discards.chunks(DEPTH)).chain([flush.as_slice()]) {
            self.shared.link().has_abandoned_writes = true;
            let error = self.exchange(batch, &mut ProbeResults::new())?;
            self.shared.link().has_abandoned_writes = false;
            if error != 0 {
                return Ok(error);
            }
        }
        Ok(0)
    }

    /// Sends all of `batch` and takes its replies. Returns the highest error number among them.
    fn exchange(&mut self, batch: &[Change], results: &mut ProbeResults) -> Result<u32, Error> {
        for (cookie, Change { order, data }) in (0..).zip(batch) {
            if self.shared.is_closed() {
                return Err(Error::closed());
            }
            self.peer.deadline = Instant::now() + REPLY_TIMEOUT;
            self.peer.send(order.header(cookie).as_bytes())?;
            self.peer.send(data)?;
        }
        let mut error = 0;
        for _ in batch {
            let reply: SimpleReply = self.peer.receive()?;
            let sent = usize::try_from(reply.cookie.get()).ok().and_then(|it| batch.get(it));
            let sent = sent.filter(|_| reply.magic == magic::SIMPLE_REPLY);
            let order = sent.ok_or_else(not_nbd)?.order;
            if reply.error == errno::SHUTDOWN {
                return Err(Error::ending());
            } else if reply.error == 0 && order.command == command::READ {
                let mut data = vec![0; order.yields()];
                self.peer.fill(&mut data)?;
                results.insert((order.offset, order.len), data);
            }
            error = error.max(reply.error.get());
        }
        Ok(error)
    }
}
