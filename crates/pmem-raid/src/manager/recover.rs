//! Finishing what the logs hold, after a crash or for a transaction that was cut short.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use bdev::{IoError, Op};

use crate::Error;
use crate::format::record::{Entry, Kind, Record};
use crate::geometry::{Mask, ROW, bit, each};
use crate::kernels::{Kernels, field};
use crate::shared::{AGAIN, RETRY_INTERVAL, RowId, Shared, StripeGuard};
use crate::stripe::buffer::Buffer;
use crate::stripe::{RepairMode, RepairStats, StripeBatch};

/// One member's part of a transaction.
pub(super) struct Part {
    member: usize,
    lane: usize,
    record: Record,
    entries: Vec<Entry>,
}

/// Replays the logs at a start. This writes nothing if they are empty.
pub(super) async fn recover(stripes: &mut StripeBatch) -> Result<(), Error> {
    stripes.follow();
    let mut recovered = recover_lanes(stripes, 0..stripes.geometry().lanes).await;
    if matches!(recovered, Err(Error::Io(IoError::WritesLost))) {
        // The array keeps that error for its own first flush.
        stripes.follow();
        recovered = recover_lanes(stripes, 0..stripes.geometry().lanes).await;
    }
    let stopped = stripes.shared.state().stopped.clone();
    match stopped.map_or(recovered, |cause| Err(Error::Stopped(cause))) {
        Err(Error::Io(IoError::NoSpace)) => defer(stripes).await?,
        recovered => recovered?,
    }
    stripes.shared.state().kept_cache = 0;
    Ok(())
}

/// Makes orphans of the logged writes, so that the array can serve its other rows until there is
/// space to finish those.
async fn defer(stripes: &mut StripeBatch) -> Result<(), Error> {
    stripes.follow();
    let parts = read_logs(stripes, 0..stripes.geometry().lanes).await?.unwrap_or_default();
    if !stripes.shared.replays_writes() || parts.iter().any(|it| it.record.kind == Kind::Intent) {
        return Err(IoError::NoSpace.into());
    }
    for lane in 0..stripes.geometry().lanes {
        let mut guard = StripeGuard::new(&stripes.shared).preferring(lane);
        for part in parts.iter().filter(|part| part.lane == lane) {
            guard.is_live = guard.claim_lane();
            let group = part.member / stripes.geometry().width();
            let rows = part.entries.iter().flat_map(|entry| entry.rows());
            rows.for_each(|row| _ = guard.try_lock(RowId { group, row }));
        }
        guard.abandon();
    }
    Ok(())
}

/// Finishes each [`Orphan`](crate::shared::Orphan), and never returns. An orphan that meets a
/// transient error keeps its rows, and is tried again. This also retires transactions for those
/// who wait and have no flush of their own to make.
pub(super) async fn finish_orphans(mut stripes: StripeBatch) {
    let (shared, mut timer) = (stripes.shared.clone(), stripes.channels.new_timer());
    loop {
        let orphan = poll_fn(|_| {
            // A stale view would keep a device open that has left.
            stripes.follow();
            let orphan = shared.state().orphans.pop_front();
            if orphan.is_none() {
                shared.set_stall(|state| &mut state.orphan_stall, None);
            }
            let has_work = orphan.is_some() || shared.unretired.take_urgency();
            if has_work { Poll::Ready(orphan) } else { Poll::Pending }
        });
        let Some(orphan) = orphan.await else {
            stripes.advance_retirement().await;
            continue;
        };
        stripes.guard.adopt(orphan);
        stripes.follow();
        let finished = finish_orphan(&mut stripes).await;
        match finished {
            // The next start finishes what is logged.
            _ if shared.state().stopped.is_some() => {}
            Ok(()) => {}
            Err(Error::Io(error)) => {
                stripes.guard.is_live = true;
                stripes.guard.abandon();
                shared.set_stall(|state| &mut state.orphan_stall, Some(error));
                timer.sleep(RETRY_INTERVAL).await;
            }
            Err(error) => {
                shared.stop(&mut shared.state(), format!("it could not finish a write: {error}"));
            }
        }
        stripes.guard.release();
    }
}

async fn finish_orphan(stripes: &mut StripeBatch) -> Result<(), Error> {
    let (shared, lane) = (stripes.shared.clone(), stripes.guard.lane());
    if shared.replays_writes() {
        // A header that reads as struck must stay so before its rows are unlocked.
        stripes.flush().await?;
        return recover_lanes(stripes, lane..lane + 1).await;
    }
    stripes.repair_rows(RepairMode::Resync, &mut RepairStats::default()).await?;
    if let Some(replicas) = &shared.replicas {
        let missed = shared.geometry.all() & !stripes.alive;
        stripes.guard.rows().iter().for_each(|id| replicas.miss(id.row, missed));
    }
    match stripes.settle_rows().await {
        // No one is waiting for a quorum.
        Err(AGAIN) => Ok(()),
        settled => Ok(settled?),
    }
}

async fn recover_lanes(stripes: &mut StripeBatch, lanes: Range<usize>) -> Result<(), Error> {
    let Some(parts) = read_logs(stripes, lanes.clone()).await? else { return Ok(()) };
    // After a kill, the records may be only in a cache.
    stripes.flush().await?;
    mark_changed(&stripes.shared, &parts);
    stripes.shared.commit().await?;
    for (index, part) in parts.iter().enumerate() {
        let is_peer = |other: &&Part| {
            (other.lane, other.record.transaction) == (part.lane, part.record.transaction)
                && other.record.kind == part.record.kind
        };
        if part.record.kind != Kind::Intent && !parts[..index].iter().any(|other| is_peer(&other)) {
            let parts: Vec<_> = parts.iter().filter(is_peer).collect();
            match part.record.kind {
                Kind::Zeros => replay_zeros(stripes, &parts).await?,
                _ => replay(stripes, &parts).await?,
            }
        }
    }
    for (group, rows) in intended(&parts) {
        let repaired = stripes
            .repair_range(group, rows, RepairMode::Resync, &mut RepairStats::default())
            .await;
        // If the array has stopped, the commit below says why.
        repaired
            .or_else(|error| if stripes.cached.view.is_stopped { Ok(()) } else { Err(error) })?;
    }
    mark_changed(&stripes.shared, &parts);
    clear_logs(stripes, lanes).await
}

/// The records on the members that are alive, or `None` if every header is blank.
pub(super) async fn read_logs(
    stripes: &mut StripeBatch,
    lanes: Range<usize>,
) -> Result<Option<Vec<Part>>, Error> {
    let (shared, len) = (stripes.shared.clone(), lanes.len() * 2 * ROW);
    let is_blank = |member: &usize| {
        let media = stripes.channels.device(*member).and_then(|device| device.media.as_ref());
        let mut headers = (0..2 * lanes.len()).map(|nth| shared.geometry.header(lanes.start, nth));
        media.is_some_and(|media| headers.all(|header| media.peek(header) == Some(0)))
    };
    let worth_reading: Mask =
        stripes.alive & !each(stripes.alive).filter(is_blank).map(bit).sum::<Mask>();
    let buffer = Buffer::new(shared.geometry.members() * len)?;
    for member in each(worth_reading) {
        let start = shared.geometry.header(lanes.start, 0);
        stripes.channels.transfer(
            member,
            (Op::Read, start),
            &buffer,
            member * len..(member + 1) * len,
        );
    }
    stripes.complete("reading its log").await?;
    let mut parts: Option<Vec<_>> = None;
    for member in each(worth_reading & stripes.alive) {
        let headers = buffer[member * len..][..len].chunks(ROW).enumerate();
        for (index, header) in headers.filter(|(_, header)| header[..8] != [0; 8]) {
            let part =
                |(record, entries)| Part { member, lane: lanes.start + index / 2, record, entries };
            parts
                .get_or_insert_default()
                .extend(Record::decode(header, &shared.geometry, member).map(part));
        }
    }
    Ok(parts)
}

/// Marks the records' rows as changed, for members that are not in sync. The marks are durable
/// after the next commit.
pub(super) fn mark_changed(shared: &Shared, parts: &[Part]) {
    let changed = &mut shared.state().table.changed;
    parts.iter().flat_map(|part| &part.entries).for_each(|entry| _ = changed.mark(entry.rows()));
}

/// Zeroes the log headers of `lanes`. All the data that their records cover must be durable.
pub(super) async fn clear_logs(
    stripes: &mut StripeBatch,
    lanes: Range<usize>,
) -> Result<(), Error> {
    stripes.cached.refresh();
    if !stripes.shared.state().is_whole() || stripes.cached.view.is_stopped {
        stripes.shared.commit().await?;
    }
    for member in each(stripes.alive) {
        let start = stripes.geometry().header(lanes.start, 0);
        stripes.channels.zero(member, start, (lanes.len() * 2 * ROW) as u64);
    }
    let before = stripes.alive;
    stripes.complete("clearing its log").await?;
    if stripes.alive == before { Ok(()) } else { stripes.shared.commit().await }
}

/// The rows of all intents by group, each once.
fn intended(parts: &[Part]) -> Vec<(usize, Range<u64>)> {
    let intents = parts.iter().filter(|part| part.record.kind == Kind::Intent);
    let entries = intents.flat_map(|part| &part.entries);
    let mut ranges: Vec<_> = entries.map(|entry| (entry.subject(), entry.rows())).collect();
    ranges.sort_unstable_by_key(|(group, rows)| (*group, rows.start));
    ranges.dedup_by(|(group, rows), (last_group, last)| {
        let joins = group == last_group && rows.start <= last.end;
        last.end = last.end.max(if joins { rows.end } else { 0 });
        joins
    });
    ranges
}

/// Where the payloads of one transaction are kept: each part's rows, then two spare ones.
struct Payloads {
    buffer: Buffer,
    rows: usize,
}

impl Payloads {
    fn at(&self, part: usize, row: usize, len: usize) -> Range<usize> {
        let start = (part * self.rows + row) * ROW;
        start..start + len
    }
}

/// Finishes a transaction that may have begun to write in place. It cannot have begun if a peer
/// that is still in service lacks its part of the log.
async fn replay(stripes: &mut StripeBatch, parts: &[&Part]) -> Result<(), Error> {
    let (shared, rows) = (stripes.shared.clone(), stripes.geometry().lane_rows);
    let mut payloads = Payloads { buffer: Buffer::new((parts.len() * rows + 2) * ROW)?, rows };
    let whole = |index: usize| payloads.at(index, 0, parts[index].entries.len() * ROW);
    for (index, part) in parts.iter().enumerate() {
        if stripes.alive & bit(part.member) != 0 {
            let from = (Op::Read, shared.geometry.payload(part.lane));
            stripes.channels.transfer(part.member, from, &payloads.buffer, whole(index));
        }
    }
    stripes.complete("reading its log").await?;
    let is_intact = |&(index, part): &(usize, &&Part)| {
        part.record.kind == Kind::Partial
            || part.record.payload_checksum == crc32fast::hash(&payloads.buffer[whole(index)])
    };
    let intact =
        parts.iter().enumerate().filter(is_intact).fold(0, |all, (_, p)| all | bit(p.member));
    // A member that failed just now must not be believed after another crash.
    stripes.settle().await?;
    if parts[0].record.peers & stripes.alive & !intact != 0 {
        return Ok(());
    }
    for (index, part) in parts.iter().enumerate() {
        for (row, &entry) in part.entries.iter().enumerate() {
            if part.record.kind == Kind::Partial
                && !complete_parity(stripes, parts, (index, row), &mut payloads).await
            {
                continue;
            }
            if stripes.alive & intact & bit(part.member) != 0 {
                let (to, from) = (shared.geometry.data_start + entry.offset(), &payloads.buffer);
                let range = match part.record.kind {
                    Kind::Partial => payloads.at(parts.len(), 0, entry.len()),
                    _ => payloads.at(index, row, entry.len()),
                };
                stripes.channels.transfer(part.member, (Op::Write, to), from, range);
            }
            if part.record.kind == Kind::Partial {
                stripes.complete("a write").await?;
            }
        }
    }
    stripes.complete("a write").await?;
    Ok(())
}

/// Like [`replay`], for a record of zeros. All its peers have the same entries.
async fn replay_zeros(stripes: &mut StripeBatch, parts: &[&Part]) -> Result<(), Error> {
    let logged = parts.iter().fold(0, |all, part| all | bit(part.member));
    stripes.settle().await?;
    if parts[0].record.peers & stripes.alive & !logged == 0 {
        for &entry in &parts[0].entries {
            stripes.store_zeros(entry, logged, true).await?;
        }
    }
    Ok(())
}

/// Computes the parity from an entry's partial parity and the present data, into the first spare
/// row. If the data's member is gone, P defines the data, and only Q has to follow.
async fn complete_parity(
    stripes: &mut StripeBatch,
    parts: &[&Part],
    (index, row): (usize, usize),
    payloads: &mut Payloads,
) -> bool {
    let (entry, kernels) = (parts[index].entries[row], Kernels::best());
    let (roles, len) = (stripes.geometry().roles(entry.rows().start), entry.len());
    let (result, data) = (payloads.at(parts.len(), 0, len), payloads.at(parts.len(), 1, len));
    let is_q = parts[index].member != roles.parity(0);
    let of_p = parts.iter().position(|part| part.member == roles.parity(0)).and_then(|index| {
        Some(payloads.at(index, parts[index].entries.iter().position(|&e| e == entry)?, len))
    });
    let mut source = None;
    for member in [Some(entry.subject()), (is_q && of_p.is_some()).then(|| roles.parity(0))] {
        let readable: Mask = stripes.readable();
        if let Some(member) = member.filter(|&m| source.is_none() && readable & bit(m) != 0) {
            let from = (Op::Read, stripes.geometry().data_start + entry.offset());
            stripes.channels.transfer(member, from, &payloads.buffer, data.clone());
            source = stripes.channels.finish().await.ok().map(|()| member);
        }
    }
    let (Some(source), own) = (source, payloads.at(index, row, len)) else { return false };
    let (logged, spare) = payloads.buffer.split_at_mut(result.start);
    let (result, data) = spare.split_at_mut(ROW);
    let (result, data) = (&mut result[..len], &mut data[..len]);
    if let Some(of_p) = of_p.filter(|_| source != entry.subject()) {
        kernels.add_multiple(data, &logged[of_p], 1);
    }
    result.copy_from_slice(&logged[own]);
    let weight = field::power(if is_q { roles.unit(entry.subject()) } else { 0 });
    kernels.add_multiple(result, data, weight);
    true
}
